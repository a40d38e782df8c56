//! What the commands do, besides training. Each returns a report and prints nothing.

pub(crate) mod accuracy;
pub(crate) mod bench;
mod bits;
mod classifier;
pub(crate) mod describe;
pub(crate) mod evaluate;
pub(crate) mod export;
pub(crate) mod infer;
pub(crate) mod info;
pub(crate) mod init;
mod matching;
pub(crate) mod max;
pub(crate) mod merge;
pub(crate) mod patches;
pub(crate) mod register;
pub(crate) mod sample;
pub(crate) mod scene;
pub(crate) mod segment;
pub(crate) mod segment_volume;
mod store;
pub(crate) mod summary;
pub(crate) mod window_count;

use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::Serialize;

use crate::data::Source;
use crate::error::{Error, Result};
use crate::models::Work;
use crate::render::heat_map::HeatMap;
use crate::system::process;
use crate::train::RunConfig;

/// The report of a command that writes one array.
#[derive(Serialize)]
pub(crate) struct ArrayReport {
    pub(crate) shape: Vec<usize>,
    pub(crate) seconds: f64,
    pub(crate) peak_rss_bytes: Option<usize>,
    #[serde(serialize_with = "crate::system::paths::lossy")]
    pub(crate) out: PathBuf,
    #[serde(flatten)]
    pub(crate) picture: Option<Picture>,
}

#[derive(Serialize)]
pub(crate) struct Picture {
    #[serde(serialize_with = "crate::system::paths::lossy")]
    pub(crate) png: PathBuf,
    /// The values at the two ends of its colours.
    pub(crate) png_range: [f64; 2],
}

impl ArrayReport {
    fn new(shape: Vec<usize>, start: Instant, out: &Path) -> Self {
        Self {
            shape,
            seconds: start.elapsed().as_secs_f64(),
            peak_rss_bytes: process::peak_rss(),
            out: out.into(),
            picture: None,
        }
    }

    fn with_picture(self, heat_map: Option<HeatMap>, path: Option<&Path>) -> Result<Self> {
        let picture = heat_map
            .map(HeatMap::commit)
            .transpose()?
            .zip(path)
            .map(|(png_range, path)| Picture { png: path.into(), png_range });
        Ok(Self { picture, peak_rss_bytes: process::peak_rss(), ..self })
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
        if self.inference { Work::Infer(self.config.model.architecture.parts()[0]) } else { Work::Train }
    }

    fn source(&self) -> Result<Box<dyn Source>> {
        self.config.source(self.input.as_deref(), self.work())
    }
}

fn overflow(input: &Path) -> Error {
    let advice = "check the scale of its values, and that training did not diverge";
    Error::Failed(format!("the model overflows on {}; {advice}", input.display()))
}
