//! What the commands do, besides training. Each returns a report and prints nothing.

pub(crate) mod bench;
pub(crate) mod infer;
pub(crate) mod init;
pub(crate) mod patches;
pub(crate) mod summary;

use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::Serialize;

use crate::data::Source;
use crate::error::{Error, Result};
use crate::memory::process;
use crate::models::Work;
use crate::train::RunConfig;

/// The report of a command that writes one array.
#[derive(Serialize)]
pub(crate) struct ArrayReport {
    pub(crate) shape: Vec<usize>,
    pub(crate) seconds: f64,
    pub(crate) peak_rss_bytes: Option<usize>,
    pub(crate) out: PathBuf,
}

impl ArrayReport {
    fn new(shape: Vec<usize>, start: Instant, out: &Path) -> Self {
        Self {
            shape,
            seconds: start.elapsed().as_secs_f64(),
            peak_rss_bytes: process::peak_rss(),
            out: out.into(),
        }
    }
}

/// What `summary` and `bench` look at.
#[derive(Clone)]
pub(crate) struct Subject {
    pub(crate) config: RunConfig,
    /// The shape of a batch of random values, in place of the config's data.
    pub(crate) input: Option<Vec<usize>>,
    pub(crate) inference: bool,
}

impl Subject {
    fn work(&self) -> Work {
        if self.inference { Work::Infer(self.config.model.architecture.default_part()) } else { Work::Train }
    }

    fn source(&self) -> Result<Box<dyn Source>> {
        self.config.source(self.input.as_deref())
    }
}

/// Refuses to write over an input: the rename would replace it for good.
fn check_apart(input: &Path, out: &Path) -> Result<()> {
    match (input.canonicalize(), out.canonicalize()) {
        (Ok(input), Ok(same)) if input == same => {
            Err(Error::file(out, "this is also an input; name another output"))
        }
        _ => Ok(()),
    }
}
