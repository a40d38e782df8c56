//! Files of named tensors, read and written a tensor at a time. Their kind is told by their content.

mod archive;
mod burnpack;
mod exported;
mod pytorch;
mod safe;

use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};

pub(crate) use safe::{check_seal, write_sealed};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::atomic::AtomicFile;
use super::element::{Element, Number, with_element};
use crate::error::{Error, Result};
use crate::pretrained;

const FORMAT_VERSION: u32 = 1;
/// Our one key in a file's metadata. With two, a hash map's order would make equal runs differ in bytes.
pub(crate) const NOTE_KEY: &str = "leanburn";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Container {
    Safetensors,
    /// Its tensors have the names and layouts of Burn's layers, where all others have PyTorch's.
    Burnpack,
    Npz,
    /// Only read.
    Pytorch,
}

/// What we store beside the tensors.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Note {
    format: u32,
    /// The model's and its data preparation's settings, as TOML.
    #[serde(default)]
    pub(crate) settings: String,
    /// Of a file that holds less than the model. Its names lack this prefix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) part: Option<String>,
    /// What the trainer adds.
    #[serde(flatten)]
    pub(crate) more: Map<String, Value>,
}

impl Note {
    pub(crate) fn new(settings: String) -> Self {
        Self { format: FORMAT_VERSION, settings, part: None, more: Map::new() }
    }

    pub(crate) fn with(mut self, key: &str, value: impl Serialize) -> Self {
        self.more.insert(key.into(), serde_json::json!(value));
        self
    }

    pub(crate) fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    fn parse(path: &Path, text: &str) -> Result<Self> {
        let damaged = |error| Error::file(path, format_args!("its stored settings are damaged: {error}"));
        let note: Value = serde_json::from_str(text).map_err(damaged)?;
        Error::check_version(path, note["format"].as_u64().unwrap_or(0), FORMAT_VERSION)?;
        serde_json::from_value(note).map_err(damaged)
    }
}

pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    /// Or the name of a type that is not read.
    pub(crate) element: Result<Element, String>,
    /// Equal for the tensors of one dictionary. Only a PyTorch file has several.
    pub(crate) dictionary: usize,
}

/// Fills a slice with the values of the entry at an index, which has that element.
type Reader = Box<dyn FnMut(usize, Element, &mut [f32]) -> Result<()> + Send>;

struct Contents {
    entries: Vec<Entry>,
    note: Option<String>,
    reader: Reader,
}

pub(crate) struct WeightsFile {
    pub(crate) path: PathBuf,
    pub(crate) container: Container,
    pub(crate) entries: Vec<Entry>,
    /// `None` in a file from another program.
    pub(crate) note: Option<Note>,
    reader: Reader,
}

impl WeightsFile {
    /// `path` may also name a pretrained model.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let (container, Contents { entries, note, reader }) = match pretrained::find(path) {
            Some(model) => {
                let bytes = model.weights.bytes();
                (Container::Safetensors, safe::open(path, Cursor::new(bytes), bytes.len() as u64)?)
            }
            None => Self::contents(path)?,
        };
        let note = note.map(|text| Note::parse(path, &text)).transpose()?;
        Ok(Self { path: path.into(), container, entries, note, reader })
    }

    fn contents(path: &Path) -> Result<(Container, Contents)> {
        let (file, length) = super::open(path)?;
        let mut start = Vec::new();
        (&file).take(9).read_to_end(&mut start).map_err(Error::reading(path))?;
        Ok(match start[..] {
            [_, _, _, _, 0, 0, 0, 0, b'{'] => (Container::Safetensors, safe::open(path, file, length)?),
            [b'N', b'R', b'U', b'B', ..] => (Container::Burnpack, burnpack::open(path)?),
            [b'P', b'K', ..] if super::pt2::is_one(path) => (Container::Pytorch, exported::open(path)?),
            [b'P', b'K', ..] if archive::holds_arrays(path) => (Container::Npz, archive::open(path)?),
            [b'P', b'K', ..] => (Container::Pytorch, pytorch::open_zip(path, file)?),
            // A pickle's first opcode, or the start of PyTorch's magic number in protocol 1.
            [0x80, ..] | [b'L', b'1', b'1', b'9', ..] => {
                (Container::Pytorch, pytorch::open_legacy(path, file, length)?)
            }
            _ if super::has_extension(path, "onnx") => {
                let advice = "use the run folder that it came from, or export that as .safetensors";
                return Err(Error::file(path, format_args!("ONNX is written but not read; {advice}")));
            }
            _ if start.starts_with(b"version h") => {
                return Err(Error::file(
                    path,
                    "this is a Git LFS pointer; fetch the file with `git lfs pull`",
                ));
            }
            _ => {
                let advice = "write it with safetensors.torch.save_file or torch.save";
                let problem = "this is not a safetensors file, nor a .bpk, .npz, .pt or .pth";
                return Err(Error::file(path, format_args!("{problem}; {advice}")));
            }
        })
    }

    pub(crate) fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.name == name)
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        self.entry(name).map(|entry| &entry.shape[..])
    }

    /// A tensor whose name and shape the caller has checked.
    pub(crate) fn read(&mut self, name: &str) -> Result<Vec<f32>> {
        let index = self.entries.iter().position(|entry| entry.name == name).expect("a checked name");
        let Entry { shape, element, .. } = &self.entries[index];
        let element = match element {
            Ok(element)
                if element.is_float() || name.ends_with("num_batches_tracked") || shape.is_empty() =>
            {
                *element
            }
            _ => return Err(Error::file(&self.path, self.entries[index].unreadable())),
        };
        let mut values = vec![0.0; shape.iter().product()];
        (self.reader)(index, element, &mut values).map(|()| values)
    }
}

impl Entry {
    pub(crate) fn type_name(&self) -> String {
        self.element.clone().map_or_else(|other| other.to_lowercase(), Element::name)
    }

    /// What to say of an entry whose type cannot be read as weights.
    pub(crate) fn unreadable(&self) -> String {
        format!("{} is stored as {}; save it as f32", self.name, self.type_name())
    }
}

/// A tensor to save. Its values are asked for when their turn comes.
pub(crate) struct Stored<'a> {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) element: Element,
    pub(crate) values: Box<dyn Fn() -> Vec<f32> + 'a>,
}

impl Stored<'_> {
    pub(crate) fn byte_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.element.size()
    }

    /// Little-endian. A finite value that the element cannot hold is refused.
    pub(crate) fn bytes(&self) -> Result<Vec<u8>> {
        let values = (self.values)();
        let mut bytes = Vec::with_capacity(self.byte_len());
        with_element!(self.element, T => for value in values {
            let narrow = T::narrow(value.into());
            if value.is_finite() && !narrow.widen().is_finite() {
                let (name, element) = (&self.name, self.element.name());
                return Err(Error::Usage(format!(
                    "--dtype: {name} holds {value}, which is too large for {element}; use bf16 or f32"
                )));
            }
            bytes.extend(narrow.to_le_bytes());
        });
        Ok(bytes)
    }
}

pub(crate) fn write(file: AtomicFile, container: Container, tensors: Vec<Stored>, note: &Note) -> Result<()> {
    match container {
        Container::Safetensors => safe::write(file, tensors, note),
        Container::Burnpack => burnpack::write(file, tensors, note),
        Container::Npz => archive::write(file, tensors, note),
        Container::Pytorch => unreachable!("PyTorch reads safetensors"),
    }
}

#[cfg(test)]
mod tests;
