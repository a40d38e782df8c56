//! Safetensors files, a tensor at a time.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::{Deserialize, Serialize};

use super::BUFFER_BYTES;
use super::atomic::AtomicFile;
use super::element::Element;
use crate::error::{Error, Result};
use crate::size::MIB;

const FORMAT_VERSION: u32 = 1;
/// Our one key in the file's metadata. With two, a hash map's order would make equal runs differ in bytes.
const NOTE_KEY: &str = "leanburn";
const LARGEST_HEADER: u64 = 4 * MIB as u64;

#[derive(Serialize, Deserialize)]
struct Note {
    format: u32,
    /// The model's and its data preparation's settings, as TOML.
    #[serde(default)]
    settings: String,
}

pub(crate) struct WeightsFile {
    pub(crate) path: PathBuf,
    file: File,
    metadata: Metadata,
    data_start: u64,
}

impl WeightsFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let (mut file, length) = super::open(path)?;
        let foreign = |detail: &dyn std::fmt::Display| {
            Error::file(
                path,
                format_args!(
                    "this is not a safetensors file ({detail}); write it with safetensors.torch.save_file"
                ),
            )
        };
        let mut size = [0; 8];
        file.read_exact(&mut size).map_err(Error::reading(path))?;
        let size = u64::from_le_bytes(size);
        if size > LARGEST_HEADER {
            return Err(foreign(&"it does not start with a header's length"));
        }
        let mut header = vec![0; size as usize];
        file.read_exact(&mut header).map_err(Error::reading(path))?;
        let metadata: Metadata = serde_json::from_slice(&header).map_err(|error| foreign(&error))?;
        let data_start = 8 + size;
        if metadata.data_len() as u64 > length - data_start {
            return Err(super::cut_off(path, metadata.data_len(), length - data_start));
        }
        Ok(Self { path: path.into(), file, metadata, data_start })
    }

    /// The settings stored by [`save`]; `None` in a file from another program.
    pub(crate) fn settings(&self) -> Result<Option<String>> {
        let Some(note) = self.metadata.metadata().as_ref().and_then(|notes| notes.get(NOTE_KEY)) else {
            return Ok(None);
        };
        let note: Note = serde_json::from_str(note).map_err(|error| {
            Error::file(&self.path, format_args!("its stored settings are damaged: {error}"))
        })?;
        if note.format > FORMAT_VERSION {
            let versions =
                format!("format version {}, and this leanburn reads up to {FORMAT_VERSION}", note.format);
            return Err(Error::file(&self.path, format_args!("it has {versions}; upgrade leanburn")));
        }
        Ok(Some(note.settings))
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.metadata.offset_keys()
    }

    /// As the file names it, in lower case.
    pub(crate) fn element(&self, name: &str) -> Option<String> {
        self.metadata.info(name).map(|info| format!("{:?}", info.dtype).to_lowercase())
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        self.metadata.info(name).map(|info| &info.shape[..])
    }

    /// A tensor that the file has, as finite f32.
    pub(crate) fn read(&mut self, name: &str) -> Result<Vec<f32>> {
        let info = self.metadata.info(name).expect("the caller has checked the names");
        let element = match info.dtype {
            Dtype::F16 => Element::F16,
            Dtype::BF16 => Element::Bf16,
            Dtype::F32 => Element::F32,
            Dtype::F64 => Element::F64,
            Dtype::I32 => Element::I32,
            Dtype::I64 => Element::I64,
            other => {
                return Err(Error::file(
                    &self.path,
                    format_args!("{name} is stored as {other}; save it as F32"),
                ));
            }
        };
        let (mut values, mut buffer) = (vec![0.0f32; info.shape.iter().product()], vec![0; BUFFER_BYTES]);
        let start = SeekFrom::Start(self.data_start + info.data_offsets.0 as u64);
        self.file.seek(start).map_err(Error::reading(&self.path))?;
        for values in values.chunks_mut(BUFFER_BYTES / element.size()) {
            let bytes = &mut buffer[..values.len() * element.size()];
            self.file.read_exact(bytes).map_err(Error::reading(&self.path))?;
            element.decode_into(bytes, false, values);
        }
        match values.iter().find(|value| !value.is_finite()) {
            Some(value) => {
                Err(Error::file(&self.path, format_args!("{name} holds {value}; use other weights")))
            }
            None => Ok(values),
        }
    }
}

/// A tensor to save. Its values are asked for when their turn comes.
pub(crate) struct Stored<'a> {
    pub(crate) name: &'a str,
    pub(crate) shape: Vec<usize>,
    /// Written as I64 instead of F32.
    pub(crate) is_counter: bool,
    pub(crate) values: Box<dyn Fn() -> Vec<f32> + 'a>,
}

pub(crate) fn save(path: &Path, mut tensors: Vec<Stored>, settings: String) -> Result<()> {
    // Wider elements first, so that each is aligned in a mapped file.
    tensors.sort_by_key(|tensor| (!tensor.is_counter, tensor.name));
    let mut end = 0;
    let describe = |tensor: &Stored| {
        let (dtype, start) = (if tensor.is_counter { Dtype::I64 } else { Dtype::F32 }, end);
        end += tensor.shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (tensor.name.into(), TensorInfo { dtype, shape: tensor.shape.clone(), data_offsets: (start, end) })
    };
    let note = serde_json::json!(Note { format: FORMAT_VERSION, settings }).to_string();
    let metadata =
        Metadata::new(Some(HashMap::from([(NOTE_KEY.into(), note)])), tensors.iter().map(describe).collect());
    let mut header = serde_json::to_vec(&metadata.expect("offsets follow the shapes")).expect("plain data");
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut file = AtomicFile::create(path)?;
    file.append(&(header.len() as u64).to_le_bytes())?;
    file.append(&header)?;
    for tensor in tensors {
        for value in (tensor.values)() {
            match tensor.is_counter {
                true => file.append(&(value as i64).to_le_bytes())?,
                false => file.append(&value.to_le_bytes())?,
            }
        }
    }
    file.commit()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn saved(value: f32) -> Vec<u8> {
        let tensors = vec![
            Stored {
                name: "weight",
                shape: vec![1, 3],
                is_counter: false,
                values: Box::new(move || vec![value; 3]),
            },
            Stored { name: "count", shape: vec![], is_counter: true, values: Box::new(|| vec![7.0]) },
        ];
        let folder = tempfile::tempdir().unwrap();
        save(&folder.path().join("w"), tensors, "seed = 1".into()).unwrap();
        std::fs::read(folder.path().join("w")).unwrap()
    }

    fn load(bytes: &[u8]) -> Result<(Option<String>, Vec<f32>, Vec<f32>)> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let mut weights = WeightsFile::open(file.path())?;
        Ok((weights.settings()?, weights.read("weight")?, weights.read("count")?))
    }

    #[test]
    fn both_we_and_the_reference_crate_read_what_we_write() {
        let bytes = saved(0.5);
        assert_eq!(load(&bytes).unwrap(), (Some("seed = 1".into()), vec![0.5; 3], vec![7.0]));
        let count = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensor("count").unwrap();
        assert_eq!((count.dtype(), count.data()), (Dtype::I64, &7i64.to_le_bytes()[..]));
    }

    #[test]
    fn refuses_every_cut_a_nan_and_a_newer_version() {
        let mut bytes = saved(0.5);
        assert!((0..bytes.len()).all(|length| load(&bytes[..length]).is_err()));
        assert!(load(&saved(f32::NAN)).unwrap_err().to_string().contains("weight holds NaN"));
        let version = bytes.windows(3).position(|window| window == b"\":1").unwrap() + 2;
        bytes[version] = b'2';
        assert!(load(&bytes).unwrap_err().to_string().contains("format version 2"));
    }
}
