//! Why a command was refused or failed, and the exit status that goes with it.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use crate::size::Bytes;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{0}")]
    Usage(String),
    /// `origin` is the line of the file, or the flag, that set the key.
    #[error("{key}: {problem}\n  {origin}")]
    Setting { key: String, problem: String, origin: String },
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("this needs {} ({needed} bytes), but {limit} is {}. {advice}", Bytes(*needed), Bytes(*allowed))]
    Budget { needed: usize, allowed: usize, limit: &'static str, advice: String },
    #[error("cannot write {}: {source}{}", path.display(), remedy(source))]
    Write { path: PathBuf, source: io::Error },
    #[error("{}: it has format version {found}, and this leanburn reads up to {known}; upgrade leanburn", path.display())]
    Newer { path: PathBuf, found: u64, known: u32 },
    #[error("{what}. {advice}")]
    NotFinite { what: String, advice: &'static str },
    #[error("{0}")]
    Failed(String),
    /// A GPU failed, and what it holds is lost.
    #[error("{0}")]
    #[cfg_attr(not(feature = "gpu"), expect(dead_code, reason = "there is no GPU"))]
    Device(String),
    #[error("interrupted")]
    Interrupted,
    /// A run that ended on the way. `kept` says what its folder holds.
    #[error("{cause}\n  {kept}")]
    Stopped { cause: Box<Error>, kept: String },
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "; free some space",
        _ => "",
    }
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.into(), problem: problem.to_string() }
    }

    pub(crate) fn check_version(path: &Path, found: u64, known: u32) -> Result<()> {
        if found > known.into() { Err(Self::Newer { path: path.into(), found, known }) } else { Ok(()) }
    }

    /// For `map_err` on a read.
    pub(crate) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| match error.kind() {
            io::ErrorKind::NotFound => Self::file(path, "no such file or folder; check the path"),
            io::ErrorKind::UnexpectedEof => Self::file(path, "the file is cut off; copy or export it again"),
            _ => Self::file(path, format_args!("cannot read it: {error}")),
        }
    }

    /// For `map_err` on a write.
    pub(crate) fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Write { path: path.into(), source }
    }

    /// Whether every rank of a run stops with this, at the same point.
    pub(crate) fn is_of_all_ranks(&self) -> bool {
        let Self::Stopped { cause, .. } = self else { return false };
        match **cause {
            Self::NotFinite { .. } => true,
            Self::Interrupted => crate::system::interrupt::is_agreed(),
            _ => false,
        }
    }

    pub(crate) fn exit_status(&self) -> u8 {
        match self {
            Self::Usage(_)
            | Self::Setting { .. }
            | Self::File { .. }
            | Self::Newer { .. }
            | Self::Budget { .. } => 2,
            Self::Write { .. } | Self::NotFinite { .. } | Self::Failed(_) | Self::Device(_) => 1,
            Self::Interrupted => 130,
            Self::Stopped { cause, .. } if cause.exit_status() == 130 => 130,
            Self::Stopped { .. } => 1,
        }
    }
}
