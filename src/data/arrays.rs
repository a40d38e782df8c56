//! Samples read from `.npy` files as they are needed.

use std::ops::Range;
use std::path::PathBuf;

use super::{Footprint, PREVIEW_STEP, SampleCheck, Source, listing_bytes};
use crate::error::{Error, Result};
use crate::formats::BUFFER_BYTES;
use crate::formats::npy::{NpyFile, NpyReader};
use crate::memory::plan::Plan;
use crate::random::{Key, Purpose};
use crate::size::{FLOAT, counted};

/// A header's list of axes, and the holes that parsing it leaves.
const SHAPE_BYTES: usize = 128;

pub(crate) struct Arrays {
    /// Each with the index of its first sample among all files' samples.
    files: Vec<(usize, NpyFile)>,
    sample_shape: Vec<usize>,
    samples: usize,
    batch: usize,
    /// `None` serves the samples in the files' order.
    shuffle: Option<Key>,
    epoch: usize,
    /// The current batch's place in its epoch.
    first: usize,
}

impl Arrays {
    /// All samples as one batch, in order. A file has one or two axes before a sample's own.
    pub(crate) fn in_order(paths: &[PathBuf], sample_axes: usize, check: SampleCheck) -> Result<Self> {
        let (mut files, mut samples, mut sample_shape) =
            (Vec::<(usize, NpyFile)>::with_capacity(paths.len()), 0, Vec::new());
        for path in paths {
            let file = NpyFile::open(path)?;
            let refuse = |expected| {
                Error::file(path, format_args!("its shape is {:?}; expected {expected}", file.shape))
            };
            let leading = file.shape.len().saturating_sub(sample_axes).clamp(1, 2).min(file.shape.len());
            let (counts, shape) = file.shape.split_at(leading);
            check(shape).map_err(refuse)?;
            if file.len() == 0 {
                return Err(refuse("at least one sample".into()));
            }
            if let Some((_, first)) = files.first().filter(|_| shape != sample_shape) {
                return Err(refuse(format!("samples of {sample_shape:?}, as in {}", first.path.display())));
            }
            let count: usize = counts.iter().product();
            sample_shape = shape.to_vec();
            files.push((samples, file));
            samples += count;
        }
        Ok(Self { files, sample_shape, samples, batch: samples, shuffle: None, epoch: 0, first: 0 })
    }

    /// Every epoch in a new order.
    pub(super) fn shuffled(
        paths: &[PathBuf],
        sample_axes: usize,
        check: SampleCheck,
        seed: u64,
        batch: usize,
    ) -> Result<Self> {
        let arrays = Self::in_order(paths, sample_axes, check)?;
        Ok(Self {
            batch: batch.min(arrays.samples),
            shuffle: Some(Key::new(seed, Purpose::EpochOrder)),
            ..arrays
        })
    }

    /// The first file's axes before a sample's own.
    pub(crate) fn leading_shape(&self) -> &[usize] {
        let shape = &self.files[0].1.shape;
        &shape[..shape.len() - self.sample_shape.len()]
    }

    /// Sample `index` of `file`, in row-major order.
    fn read(&self, file: &NpyFile, reader: &mut NpyReader, index: usize, sample: &mut [f32]) -> Result<()> {
        if !file.fortran_order {
            return reader.read_as(index * sample.len(), sample);
        }
        let strides = file.strides();
        for (element, value) in (index * sample.len()..).zip(sample) {
            let step = |(rest, position): (usize, usize), (axis, stride): (&usize, &usize)| {
                (rest / axis, position + rest % axis * stride)
            };
            let (_, position) = file.shape.iter().zip(&strides).rev().fold((element, 0), step);
            reader.read_as(position, std::slice::from_mut(value))?;
        }
        Ok(())
    }
}

impl Source for Arrays {
    fn sample_shape(&self) -> &[usize] {
        &self.sample_shape
    }

    fn batch(&self) -> usize {
        self.batch
    }

    fn steps_per_epoch(&self) -> usize {
        self.samples.div_ceil(self.batch)
    }

    fn footprint(&self, _: &Plan) -> Footprint {
        let resident = self
            .files
            .iter()
            .map(|(_, file)| listing_bytes::<(usize, NpyFile)>(&file.path) + SHAPE_BYTES)
            .sum();
        Footprint {
            opening: resident + 2 * BUFFER_BYTES,
            resident,
            beginning: resident,
            filling: BUFFER_BYTES,
        }
    }

    fn open(&mut self, _: &Plan) -> Result<()> {
        let mut buffer = vec![0.0f32; BUFFER_BYTES / FLOAT];
        for (_, file) in &self.files {
            let mut reader = file.reader()?;
            for start in (0..file.len()).step_by(buffer.len()) {
                let count = buffer.len().min(file.len() - start);
                reader.read_as(start, &mut buffer[..count])?;
                if let Some(bad) = buffer[..count].iter().position(|value| !value.is_finite()) {
                    let found = format!("it holds {} at {:?}", buffer[bad], file.index_of(start + bad));
                    return Err(Error::file(
                        &file.path,
                        format_args!("{found}; every value must be finite as a float32"),
                    ));
                }
            }
        }
        if self.shuffle.is_some() {
            let rest = match self.samples % self.batch {
                0 => String::new(),
                rest => format!("; the last batch of each epoch has only {rest}, and is trained on"),
            };
            let (samples, files) = (counted(self.samples, "sample"), counted(self.files.len(), "file"));
            log::info!(
                "data: {samples} of {:?} in {files}, in batches of {}{rest}",
                self.sample_shape,
                self.batch
            );
        }
        Ok(())
    }

    fn begin(&mut self, step: usize) -> Result<usize> {
        let steps = self.steps_per_epoch();
        (self.epoch, self.first) = if step == PREVIEW_STEP {
            (0, 0)
        } else {
            (1 + (step - 1) / steps, (step - 1) % steps * self.batch)
        };
        Ok(self.batch.min(self.samples - self.first))
    }

    fn fill(&self, samples: Range<usize>, values: &mut [f32]) -> Result<()> {
        let mut open: Option<(usize, NpyReader)> = None;
        for (place, sample) in samples.zip(values.chunks_exact_mut(self.sample_shape.iter().product())) {
            let place = self.first + place;
            let index = self.shuffle.map_or(place, |key| key.with(self.epoch).shuffled(place, self.samples));
            let (first, file) = &self.files[self.files.partition_point(|(first, _)| *first <= index) - 1];
            let (_, reader) = match &mut open {
                Some(current) if current.0 == *first => current,
                other => other.insert((*first, file.reader()?)),
            };
            self.read(file, reader, index - first, sample)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::element::Element;
    use crate::formats::npy;

    fn write(
        folder: &tempfile::TempDir,
        name: &str,
        shape: &[usize],
        fortran: bool,
        values: &[u8],
    ) -> PathBuf {
        let path = folder.path().join(name);
        npy::create(&path, Element::U8, shape, fortran).unwrap().finish_with(values).unwrap();
        path
    }

    fn batch(arrays: &mut Arrays, step: usize) -> Vec<f32> {
        let samples = arrays.begin(step).unwrap();
        let mut values = vec![0.0; samples * arrays.sample_shape.iter().product::<usize>()];
        arrays.fill(0..samples, &mut values).unwrap();
        values
    }

    #[test]
    fn an_epoch_serves_every_sample_of_every_file_once_and_ends_in_a_short_batch() {
        let folder = tempfile::tempdir().unwrap();
        let files = [
            write(&folder, "a", &[3, 1], false, &[0, 1, 2]),
            write(&folder, "b", &[2, 2, 1], false, &[3, 4, 5, 6]),
        ];
        let mut arrays = Arrays::shuffled(&files, 1, &|_| Ok(()), 0, 3).unwrap();
        let [first, second] = [[1, 2, 3], [4, 5, 6]].map(|steps| steps.map(|step| batch(&mut arrays, step)));
        assert_ne!(first, second);
        for epoch in [first, second] {
            assert_eq!(epoch.each_ref().map(Vec::len), [3, 3, 1]);
            let mut seen = epoch.concat();
            seen.sort_by(f32::total_cmp);
            assert_eq!(seen, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        }
    }

    #[test]
    fn fortran_order_gives_the_same_samples() {
        let folder = tempfile::tempdir().unwrap();
        let file = write(&folder, "a", &[2, 2, 3], true, &[0, 6, 3, 9, 1, 7, 4, 10, 2, 8, 5, 11]);
        let mut arrays = Arrays::in_order(&[file], 1, &|_| Ok(())).unwrap();
        assert_eq!(batch(&mut arrays, 1), (0..12u8).map(f32::from).collect::<Vec<_>>());
    }
}
