//! The file that boundaries are spilled to, and the thread that moves them while the others compute.
//!
//! The file has no name, so it goes with the process however that ends. It bypasses the page cache, which is
//! memory too, although outside the RSS.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

use super::plan::Spill;
use crate::error::{Error, Result};
use crate::ops::kernel::{Dense, matmul_rate};
use crate::size::{Bytes, FLOAT, KIB, MIB};
use crate::system::device::Processor;
use crate::system::disk;

/// Offsets, lengths and addresses of direct transfers are multiples of this.
pub(super) const BLOCK: usize = 4 * KIB;
/// The most in one transfer through the buffer.
const TRANSFER: usize = 2 * MIB;
/// What spilling adds to the process: the aligned buffer and the thread.
pub(crate) const RESIDENT_BYTES: usize = TRANSFER + 128 * KIB;
/// What is written and read to time a disk.
const PROBE_BYTES: usize = 48 * MIB;
/// The share of a small matmul's best rate that a whole step keeps up.
const SUSTAINED: f64 = 0.6;

/// How many of `len` bytes can move between an `address` and an `offset` in the file with no copy. Large tensors
/// start on a page, so this is usually all of them.
fn direct_len(address: usize, offset: usize, len: usize) -> usize {
    if address.is_multiple_of(BLOCK) && offset.is_multiple_of(BLOCK) { len / BLOCK * BLOCK } else { 0 }
}

/// The file, and an aligned buffer for what cannot move directly.
struct DirectFile {
    file: File,
    buffer: Vec<u8>,
}

impl DirectFile {
    fn create(folder: &Path) -> io::Result<Self> {
        let file = tempfile::tempfile_in(folder)?;
        disk::bypass_cache(&file)?;
        Ok(Self { file, buffer: vec![0; TRANSFER + BLOCK] })
    }

    /// Moves to `offset`, and gives the file with room for at least `len` bytes.
    fn at(&mut self, offset: usize, len: usize) -> io::Result<(&mut File, &mut [u8])> {
        self.file.seek(SeekFrom::Start(offset as u64))?;
        let start = self.buffer.as_ptr().align_offset(BLOCK);
        Ok((&mut self.file, &mut self.buffer[start..][..len.next_multiple_of(BLOCK)]))
    }

    /// `offset` starts a block, and the rest of the last block is overwritten too.
    fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let (direct, rest) = bytes.split_at(direct_len(bytes.as_ptr().addr(), offset, bytes.len()));
        self.file.seek(SeekFrom::Start(offset as u64))?;
        self.file.write_all(direct)?;
        for (index, part) in rest.chunks(TRANSFER).enumerate() {
            let (file, buffer) = self.at(offset + direct.len() + index * TRANSFER, part.len())?;
            buffer[..part.len()].copy_from_slice(part);
            file.write_all(buffer)?;
        }
        Ok(())
    }

    /// Appends the bytes of a `span` to `values`.
    fn read(&mut self, mut span: Range<usize>, values: &mut Vec<f32>) -> io::Result<()> {
        let direct = direct_len(values.as_ptr_range().end.addr(), span.start, span.len());
        span.start += disk::append_floats(&self.file, span.start, direct / FLOAT, values)? * FLOAT;
        for offset in (span.start / BLOCK * BLOCK..span.end).step_by(TRANSFER) {
            let len = TRANSFER.min(span.end - offset);
            let (file, buffer) = self.at(offset, len)?;
            file.read_exact(buffer)?;
            values.extend_from_slice(bytemuck::cast_slice(&buffer[span.start.saturating_sub(offset)..len]));
        }
        Ok(())
    }

    /// Bytes a second, writing and reading, over so many `bytes`.
    fn rates(&mut self, bytes: usize) -> io::Result<[usize; 2]> {
        // Some disks and file systems skip zeros or compress.
        for (word, index) in self.buffer.as_chunks_mut().0.iter_mut().zip(0..) {
            *word = crate::random::mix(index).to_ne_bytes();
        }
        let mut rates = [0; 2];
        for (is_reading, rate) in [false, true].into_iter().zip(&mut rates) {
            let start = Instant::now();
            for offset in (0..bytes).step_by(TRANSFER) {
                let (file, buffer) = self.at(offset, TRANSFER.min(bytes - offset))?;
                if is_reading { file.read_exact(buffer) } else { file.write_all(buffer) }?;
            }
            *rate = (bytes as f64 / start.elapsed().as_secs_f64()).ceil() as usize;
        }
        Ok(rates)
    }
}

/// Checks a folder, and times its disk and the processor. The error says what is wrong with the folder.
pub(crate) fn measure(folder: &Path, budget: Option<usize>, device: Processor) -> Result<Spill, String> {
    if !folder.is_dir() {
        return Err("is not a folder that exists".into());
    }
    if disk::is_in_memory(folder) {
        return Err("is on a tmpfs, which is memory".into());
    }
    let limit = budget.or(disk::free_bytes(folder).map(|free| free / 2)).unwrap_or(usize::MAX);
    let probed = PROBE_BYTES.min(limit).min(disk::free_bytes(folder).unwrap_or(usize::MAX) / 2).max(BLOCK);
    let rates = DirectFile::create(folder).and_then(|mut file| file.rates(probed));
    let rates = rates.map_err(|error| format!("cannot be written past the page cache: {error}"))?;
    let speed = if device.is_gpu() { Spill::GPU_SPEED } else { (SUSTAINED * matmul_rate() as f64) as usize };
    Ok(Spill { rates, speed, limit, is_on_host: false })
}

/// Refuses a folder for a `problem`, with the bytes that a step would hold there.
pub(crate) fn refusal(folder: &Path, problem: &str, needed: usize) -> Error {
    Error::Usage(format!(
        "memory.spill: {} {problem}; name a folder on a disk with room for {} ({needed} bytes), or unset it",
        folder.display(),
        Bytes(needed)
    ))
}

type Transfer = Box<dyn FnOnce(&mut DirectFile) + Send>;

/// Transfers run in the order in which they are asked for.
pub(crate) struct SpillFile {
    folder: PathBuf,
    transfers: Sender<Transfer>,
}

/// A transfer that has been asked for.
pub(super) struct Pending<T> {
    folder: PathBuf,
    outcome: Receiver<io::Result<T>>,
}

impl<T> Pending<T> {
    pub(super) fn wait(self) -> Result<T> {
        let outcome = self.outcome.recv().unwrap_or_else(|gone| Err(io::Error::other(gone)));
        outcome.map_err(Error::writing(&self.folder))
    }
}

impl SpillFile {
    /// Takes its `bytes` of the disk now, where the file system allows that.
    pub(crate) fn create(folder: &Path, bytes: usize) -> Result<Self> {
        let refuse =
            |error: io::Error| refusal(folder, &format!("cannot hold the spill file: {error}"), bytes);
        let (mut file, (transfers, queue)) =
            (DirectFile::create(folder).map_err(refuse)?, channel::<Transfer>());
        disk::reserve(&file.file, bytes).map_err(refuse)?;
        let thread = std::thread::Builder::new().name("spill".into());
        let started = thread.spawn(move || queue.into_iter().for_each(|transfer| transfer(&mut file)));
        started.map_err(|error| Error::Failed(format!("cannot start the thread that spills: {error}")))?;
        Ok(Self { folder: folder.into(), transfers })
    }

    fn submit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut DirectFile) -> io::Result<T> + Send + 'static,
    ) -> Pending<T> {
        let (done, outcome) = channel();
        // If either side has gone, the one that waits learns of it from its own channel.
        drop(self.transfers.send(Box::new(move |file| drop(done.send(work(file))))));
        Pending { folder: self.folder.clone(), outcome }
    }

    pub(super) fn write(&self, offset: usize, values: Dense<f32>) -> Pending<()> {
        self.submit(move |file| file.write(offset, bytemuck::cast_slice(&values)))
    }

    /// Appends the bytes of these spans to `values`.
    pub(super) fn read(&self, spans: Vec<Range<usize>>, mut values: Vec<f32>) -> Pending<Vec<f32>> {
        self.submit(move |file| {
            spans.into_iter().try_for_each(|span| file.read(span, &mut values)).map(|()| values)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A vector with room for `len` more values, the first of which lands `shift` values after the start of a block.
    fn ending_at(shift: usize, len: usize) -> Vec<f32> {
        let mut values = Vec::<f32>::with_capacity(len + shift + BLOCK / FLOAT);
        values.resize(values.as_ptr().align_offset(BLOCK) + shift, 0.0);
        values
    }

    #[test]
    fn values_come_back_whatever_their_alignment() {
        let mut file = DirectFile::create(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let block = BLOCK / FLOAT;
        for (round, len) in [1, block, 3 * block + 5, TRANSFER / FLOAT + block + 1].into_iter().enumerate() {
            for shift in [0, 3] {
                let mut written = ending_at(shift, len);
                let start = written.len();
                written.extend((0..len).map(|index| (index + round + shift) as f32));
                file.write(BLOCK, bytemuck::cast_slice(&written[start..])).unwrap();
                for (skipped, shift) in [(0, 0), (0, 3), (1, 0), (block, 0)] {
                    let (skipped, mut read) = (skipped.min(len), ending_at(shift, len));
                    let known = read.len();
                    file.read(BLOCK + skipped * FLOAT..BLOCK + len * FLOAT, &mut read).unwrap();
                    assert!(read[known..] == written[start + skipped..], "{len} from {skipped}");
                }
            }
        }
    }
}
