//! Safetensors, and the sealed kind that checkpoints are: its last tensor is the CRC-32 of all bytes before it.

use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::{Contents, Entry, NOTE_KEY, Note, Stored};
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::formats::element::Element;
use crate::formats::{BUFFER_BYTES, checksum, cut_off};
use crate::size::MIB;

const LARGEST_HEADER: u64 = 4 * MIB as u64;
const SEAL: &str = "crc32";
const TYPES: [(Dtype, Element); 7] = [
    (Dtype::F16, Element::F16),
    (Dtype::BF16, Element::Bf16),
    (Dtype::F32, Element::F32),
    (Dtype::F64, Element::F64),
    (Dtype::I32, Element::I32),
    (Dtype::I64, Element::I64),
    (Dtype::U32, Element::U32),
];

pub(super) fn open(
    path: &Path,
    mut file: impl Read + Seek + Send + 'static,
    length: u64,
) -> Result<Contents> {
    let foreign = |detail: &dyn std::fmt::Display| {
        let advice = "write it with safetensors.torch.save_file";
        Error::file(path, format_args!("this is not a safetensors file ({detail}); {advice}"))
    };
    let mut size = [0; 8];
    file.rewind().and_then(|()| file.read_exact(&mut size)).map_err(Error::reading(path))?;
    let size = u64::from_le_bytes(size);
    if size > LARGEST_HEADER {
        return Err(foreign(&"its header is over 4 MiB"));
    }
    let mut header = vec![0; size as usize];
    file.read_exact(&mut header).map_err(Error::reading(path))?;
    let metadata: Metadata = serde_json::from_slice(&header).map_err(|error| foreign(&error))?;
    let data_start = 8 + size;
    if metadata.data_len() as u64 > length - data_start {
        return Err(cut_off(path, metadata.data_len(), length - data_start));
    }
    let describe = |name: String| {
        let TensorInfo { dtype, shape, data_offsets } = metadata.info(&name).expect("a listed name").clone();
        let element =
            TYPES.iter().find(|known| known.0 == dtype).map(|known| known.1).ok_or(dtype.to_string());
        (Entry { name, shape, element, dictionary: 0 }, data_start + data_offsets.0 as u64)
    };
    let (entries, starts): (_, Vec<_>) = metadata.offset_keys().into_iter().map(describe).unzip();
    let path = path.to_path_buf();
    let reader = move |index: usize, element: Element, values: &mut [f32]| {
        let mut buffer = vec![0; BUFFER_BYTES];
        file.seek(SeekFrom::Start(starts[index])).map_err(Error::reading(&path))?;
        for values in values.chunks_mut(BUFFER_BYTES / element.size()) {
            let bytes = &mut buffer[..values.len() * element.size()];
            file.read_exact(bytes).map_err(Error::reading(&path))?;
            element.decode_into(bytes, false, values);
        }
        Ok(())
    };
    let note = metadata.metadata().as_ref().and_then(|notes| notes.get(NOTE_KEY)).cloned();
    Ok(Contents { entries, note, reader: Box::new(reader) })
}

pub(super) fn write(mut file: AtomicFile, tensors: Vec<Stored>, note: &Note) -> Result<()> {
    write_body(&mut file, tensors, note, false)?;
    file.commit()
}

pub(crate) fn write_sealed(mut file: AtomicFile, tensors: Vec<Stored>, note: &Note) -> Result<()> {
    let seal = write_body(&mut file, tensors, note, true)?;
    file.finish_with(seal.to_le_bytes())
}

/// Returns the checksum of what it wrote.
fn write_body(file: &mut AtomicFile, mut tensors: Vec<Stored>, note: &Note, is_sealed: bool) -> Result<u32> {
    // Wider elements first, so that each is aligned in a mapped file.
    tensors.sort_by(|a, b| (b.element.size(), &a.name).cmp(&(a.element.size(), &b.name)));
    let mut end = 0;
    let describe = |(name, element, shape): (&str, Element, &[usize])| {
        let (dtype, start) = (TYPES.iter().find(|known| known.1 == element).expect("a type of ours").0, end);
        end += shape.iter().product::<usize>() * element.size();
        (name.into(), TensorInfo { dtype, shape: shape.into(), data_offsets: (start, end) })
    };
    let listed = tensors.iter().map(|tensor| (&*tensor.name, tensor.element, &*tensor.shape));
    let listed = listed.chain(is_sealed.then_some((SEAL, Element::U32, &[][..]))).map(describe).collect();
    let metadata = Metadata::new(Some(HashMap::from([(NOTE_KEY.into(), note.to_json())])), listed);
    let mut header = serde_json::to_vec(&metadata.expect("offsets follow the shapes")).expect("plain data");
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut hasher = crc32fast::Hasher::new();
    let mut append = |bytes: &[u8]| {
        hasher.update(bytes);
        file.append(bytes)
    };
    append(&(header.len() as u64).to_le_bytes())?;
    append(&header)?;
    tensors.iter().try_for_each(|tensor| append(&tensor.bytes()?))?;
    Ok(hasher.finalize())
}

pub(crate) fn check_seal(path: &Path) -> Result<()> {
    // The CRC-32 of any bytes that are followed by their own.
    const RESIDUE: u32 = 0x2144_df1c;
    let mut hasher = crc32fast::Hasher::new();
    checksum(path, &mut hasher)?;
    if hasher.finalize() == RESIDUE { Ok(()) } else { Err(Error::file(path, "its checksum does not match")) }
}
