//! Errors, by the kind of exception that fits them.

use std::io;

use crate::error::Error as Own;
use crate::ops::OpError;
use crate::size::{Bytes, MIB};

/// What went wrong.
#[derive(Debug)]
pub enum Kind {
    /// An argument's value, or a file's content.
    Value,
    /// An argument's element type.
    Type,
    /// Reading or writing a file.
    Io(io::ErrorKind),
    /// The work needs so many bytes, and may not have them.
    Memory(usize),
    /// The caller has asked to stop.
    Interrupted,
    /// The work itself.
    Failed,
}

/// Why a call was refused, or failed.
#[derive(Debug)]
pub struct Error {
    /// Decides the exception's class.
    pub kind: Kind,
    /// For the user.
    pub message: String,
}

pub(super) type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(super) fn value(message: impl Into<String>) -> Self {
        Self { kind: Kind::Value, message: message.into() }
    }

    /// The same error, of the `argument` with this name.
    pub(super) fn of(self, argument: &str) -> Self {
        Self { message: format!("{argument}: {}", self.message), ..self }
    }
}

impl From<Own> for Error {
    fn from(error: Own) -> Self {
        let (kind, message) = match &error {
            // The argument has the last word of the key as its name, and no line set it.
            Own::Setting { key, problem, .. } => {
                (Kind::Value, format!("{}: {problem}", key.strip_prefix("memory.").unwrap_or(key)))
            }
            &Own::Budget { needed, allowed, limit: "memory.budget", .. } => {
                let smallest = format!("the smallest that works is \"{} MiB\"", needed.div_ceil(MIB));
                (Kind::Memory(needed), format!("budget: {} is too small; {smallest}", Bytes(allowed)))
            }
            &Own::Budget { needed, .. } => (Kind::Memory(needed), error.to_string()),
            Own::File { path, .. } if !path.exists() => {
                (Kind::Io(io::ErrorKind::NotFound), error.to_string())
            }
            Own::Write { source, .. } => (Kind::Io(source.kind()), error.to_string()),
            Own::Usage(message) => (Kind::Value, message.strip_prefix("memory.").unwrap_or(message).into()),
            Own::File { .. } | Own::Newer { .. } => (Kind::Value, error.to_string()),
            Own::Interrupted => (Kind::Interrupted, error.to_string()),
            Own::NotFinite { .. } | Own::Failed(_) | Own::Device(_) | Own::Stopped { .. } => {
                (Kind::Failed, error.to_string())
            }
        };
        Self { kind, message }
    }
}

impl From<OpError> for Error {
    fn from(error: OpError) -> Self {
        Self::value(error.to_string())
    }
}
