//! Described scans in a temporary file, so that any number of them fits the budget.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};

use super::describe::{Description, Size};
use crate::cloud::{Cloud, Vector};
use crate::error::{Error, Result};
use crate::system::temporary;

pub(super) struct Store {
    file: File,
    /// Of a descriptor.
    width: usize,
    /// Where each scan starts, and its keypoints.
    entries: Vec<(u64, usize)>,
}

impl Store {
    /// For descriptors of this `width`, and about so many `bytes` in all.
    pub(super) fn new(width: usize, bytes: usize) -> Result<Self> {
        let file = temporary::file(bytes as u64).map_err(Error::writing(temporary::folder()))?;
        Ok(Self { file, width, entries: Vec::new() })
    }

    pub(super) fn push(&mut self, description: &Description, cloud: Option<&Cloud>) -> Result<()> {
        let mut write = || -> io::Result<()> {
            let mut output = BufWriter::new(&self.file);
            self.entries.push((output.seek(SeekFrom::End(0))?, description.keypoints.len()));
            for keypoint in &description.keypoints {
                output.write_all(bytemuck::cast_slice(keypoint.as_slice()))?;
            }
            output.write_all(bytemuck::cast_slice(&description.descriptors))?;
            cloud.map_or(Ok(()), |cloud| cloud.write(&mut output))?;
            output.flush()
        };
        write().map_err(Error::writing(temporary::folder()))
    }

    pub(super) fn description(&self, index: usize) -> Result<Description> {
        let (start, count) = self.entries[index];
        self.read_at(start, |input| {
            let (mut keypoints, mut descriptors) =
                (vec![Vector::zeros(); count], vec![0.0f32; count * self.width]);
            for keypoint in &mut keypoints {
                input.read_exact(bytemuck::cast_slice_mut(keypoint.as_mut_slice()))?;
            }
            input.read_exact(bytemuck::cast_slice_mut(&mut descriptors))?;
            Ok(Description { width: self.width, keypoints, descriptors })
        })
    }

    /// Of a scan that was pushed with one.
    pub(super) fn cloud(&self, index: usize) -> Result<Cloud> {
        let (start, keypoints) = self.entries[index];
        self.read_at(start + Size { keypoints, width: self.width }.bytes() as u64, |input| Cloud::read(input))
    }

    fn read_at<T>(&self, start: u64, read: impl FnOnce(&mut BufReader<&File>) -> io::Result<T>) -> Result<T> {
        let mut input = BufReader::new(&self.file);
        input
            .seek(SeekFrom::Start(start))
            .and_then(|_| read(&mut input))
            .map_err(Error::reading(temporary::folder()))
    }
}
