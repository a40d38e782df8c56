//! The log of a run's steps: `metrics.jsonl`, and TensorBoard's events and the loss curve, which follow from it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::curve::Curve;
use super::run_folder::RunFolder;
use crate::error::{Error, Result};
use crate::formats::BUFFER_BYTES;
use crate::formats::events::EventLog;
use crate::formats::run_files::{EVENTS_FILE, METRICS_FILE};
use crate::render::plot::short;
use crate::size::Bytes;

/// A line of `metrics.jsonl`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StepRecord {
    pub(super) step: usize,
    pub(super) loss: f64,
    pub(super) seconds: f64,
    pub(super) rss_bytes: Option<usize>,
    pub(super) samples: usize,
    /// Since 1970, in seconds.
    #[serde(default)]
    pub(super) time: f64,
    /// Numbers, by name.
    #[serde(flatten)]
    pub(super) others: Map<String, Value>,
}

impl StepRecord {
    pub(super) fn status(&self) -> String {
        let memory = self.rss_bytes.map_or(String::new(), |rss| format!(", {}", Bytes(rss)));
        let losses = match self.generator_loss() {
            Some(generator) => format!("losses D {:.4} and G {generator:.4}", self.loss),
            None => format!("loss {:.4}", self.loss),
        };
        format!("{losses}, {} samples/s{memory}", short(self.samples as f64 / self.seconds))
    }

    /// A GAN's. Its `loss` is the discriminator's.
    fn generator_loss(&self) -> Option<f64> {
        self.others.get("generator_loss")?.as_f64()
    }

    fn scalars(&self) -> impl Iterator<Item = (&str, f64)> {
        let own = [("loss", self.loss), ("seconds", self.seconds)].into_iter();
        let own = own.chain(self.rss_bytes.map(|bytes| ("rss_bytes", bytes as f64)));
        let others = self.others.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_f64()?)));
        own.chain(others)
    }
}

pub(super) fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0.0, |time| time.as_millis() as f64 / 1e3)
}

pub(super) struct Journal {
    folder: PathBuf,
    metrics: File,
    events: EventLog,
    pub(super) curve: Curve,
    /// The first step's and the latest one's.
    pub(super) losses: Option<[f64; 2]>,
    pub(super) generator_losses: Option<[f64; 2]>,
    lines: usize,
    seconds: f64,
}

/// Shows `visit` each whole line up to the step `last`, and returns where the last of them ends.
fn replay(folder: &RunFolder, last: usize, mut visit: impl FnMut(&StepRecord) -> Result<()>) -> Result<u64> {
    let path = folder.path.join(METRICS_FILE);
    let mut reader = BufReader::new(folder.metrics()?);
    reader.rewind().map_err(Error::reading(&path))?;
    let (mut line, mut read, mut end) = (Vec::new(), 0, 0);
    loop {
        line.clear();
        read += (&mut reader)
            .take(BUFFER_BYTES as u64)
            .read_until(b'\n', &mut line)
            .map_err(Error::reading(&path))?;
        match serde_json::from_slice::<StepRecord>(&line) {
            Ok(record) if record.step <= last && line.ends_with(b"\n") => {
                visit(&record)?;
                end = read;
            }
            Err(_) if !line.is_empty() => {}
            _ => return Ok(end as u64),
        }
    }
}

pub(super) fn last_step(folder: &RunFolder) -> Result<usize> {
    let mut last = 0;
    replay(folder, usize::MAX, |record| {
        last = record.step;
        Ok(())
    })?;
    Ok(last)
}

impl Journal {
    /// For a run of so many `steps`. What was logged after the step `kept` is dropped.
    pub(super) fn open(folder: &RunFolder, kept: usize, steps: usize) -> Result<Self> {
        let path = folder.path.join(EVENTS_FILE);
        let events = EventLog::open(folder.events()?, kept, now()).map_err(Error::writing(&path))?;
        let (metrics, curve) = (folder.metrics()?, Curve::new(steps));
        let mut journal = Self {
            folder: folder.path.clone(),
            metrics,
            events,
            curve,
            losses: None,
            generator_losses: None,
            lines: 0,
            seconds: 0.0,
        };
        let end = replay(folder, kept, |record| journal.follow(record))?;
        let cut = journal.metrics.set_len(end).and_then(|()| journal.metrics.seek(SeekFrom::Start(end)));
        cut.map_err(|error| journal.failed(METRICS_FILE, error))?;
        if journal.lines < kept {
            log::warn!("{METRICS_FILE} holds only {} of the run's first {kept} steps", journal.lines);
        }
        journal.flush().map(|()| journal)
    }

    /// One write a line, so that a reader never sees half of one.
    pub(super) fn log(&mut self, record: &StepRecord) -> Result<()> {
        let line = serde_json::json!(record).to_string() + "\n";
        self.metrics.write_all(line.as_bytes()).map_err(|error| self.failed(METRICS_FILE, error))?;
        self.follow(record).and_then(|()| self.flush())
    }

    /// A checkpoint may count on the lines so far.
    pub(super) fn sync(&self) -> Result<()> {
        self.metrics.sync_data().map_err(|error| self.failed(METRICS_FILE, error))
    }

    pub(super) fn seconds_per_step(&self) -> f64 {
        self.seconds / self.lines.max(1) as f64
    }

    fn follow(&mut self, record: &StepRecord) -> Result<()> {
        self.curve.add(record.step, record.loss, record.generator_loss());
        let ends = |known: Option<[f64; 2]>, latest: f64| [known.map_or(latest, |ends| ends[0]), latest];
        self.losses = Some(ends(self.losses, record.loss));
        self.generator_losses = record.generator_loss().map(|loss| ends(self.generator_losses, loss));
        (self.lines, self.seconds) = (self.lines + 1, self.seconds + record.seconds);
        self.events
            .add(record.time, record.step, record.scalars())
            .map_err(|error| self.failed(EVENTS_FILE, error))
    }

    fn flush(&mut self) -> Result<()> {
        self.events.flush().map_err(|error| self.failed(EVENTS_FILE, error))
    }

    fn failed(&self, file: &str, error: io::Error) -> Error {
        Error::writing(&self.folder.join(file))(error)
    }
}
