//! Samples read from `.npy` and `.npz` files as they are needed.

use std::path::{Path, PathBuf};

use super::epochs::Epochs;
use super::transpose::{Slab, reading_bytes};
use super::{Footprint, Layout, Piece, Schema, Source, Values, listing_bytes};
use crate::error::{Error, Result};
use crate::formats::npy::{NpyFile, NpyReader};
use crate::formats::npz::{NpzFile, UNPACKING_BYTES};
use crate::formats::{BUFFER_BYTES, has_extension};
use crate::schedule::plan::Plan;
use crate::size::FLOAT;

/// A header's list of axes, the holes that parsing it leaves, and an archive's path.
const SHAPE_BYTES: usize = 256;

pub(crate) struct Arrays {
    /// Each file's arrays, with the index of its first sample among all files' samples.
    files: Vec<(usize, Vec<NpyFile>)>,
    schema: Schema,
    layout: Layout,
    shapes: Vec<Vec<usize>>,
    epochs: Epochs,
}

/// The schema's arrays in one file.
pub(super) fn open_arrays(path: &Path, schema: &Schema) -> Result<Vec<NpyFile>> {
    let names: Vec<_> = schema.arrays.iter().map(|array| array.name).collect();
    let lacking = |found: String| {
        Error::file(
            path,
            format_args!("{found}; expected an .npz with the arrays {names:?}, as numpy.savez writes it"),
        )
    };
    // Without a target, the input is the target. It cannot stand for labels.
    let takes_one_array =
        names.len() == 1 || schema.rule.is_some() && !matches!(schema.arrays[1].values, Values::Classes(_));
    if !has_extension(path, "npz") {
        return if takes_one_array {
            Ok(vec![NpyFile::open(path)?; names.len()])
        } else {
            Err(lacking("it holds one array".into()))
        };
    }
    let mut archive = NpzFile::open(path)?;
    let found = archive.names();
    // One array where one will do needs no particular name.
    let chosen =
        |name: &'static str| if takes_one_array && found.len() == 1 { found[0].as_str() } else { name };
    names
        .iter()
        .map(|name| archive.array(chosen(name))?.ok_or_else(|| lacking(format!("it holds {found:?}"))))
        .collect()
}

/// Whether the file is an archive with noise of its own.
pub(super) fn has_noise(path: &Path) -> Result<bool> {
    Ok(has_extension(path, "npz") && NpzFile::open(path)?.names().iter().any(|name| name == "noise"))
}

/// Hands `check` every value. Its error says what is expected.
pub(super) fn check_values(file: &NpyFile, mut check: impl FnMut(f32) -> Result<(), String>) -> Result<()> {
    let (mut reader, mut buffer) = (file.reader()?, vec![0.0f32; BUFFER_BYTES / FLOAT]);
    for start in (0..file.len()).step_by(buffer.len()) {
        let count = buffer.len().min(file.len() - start);
        reader.read_as(start, &mut buffer[..count])?;
        for (place, &value) in (start..).zip(&buffer[..count]) {
            let refuse = |rule| {
                Error::file(
                    &file.path,
                    format_args!("it holds {value} at {:?}; {rule}", file.index_of(place)),
                )
            };
            check(value).map_err(refuse)?;
        }
    }
    Ok(())
}

/// Refuses a target that lacks the `expected` sample shape, as users see it. Axes of 1 may be there or not.
fn check_target(arrays: &[NpyFile], counts: &[usize], expected: &[usize], values: Values) -> Result<()> {
    let (input, target) = (&arrays[0], &arrays[1]);
    let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&axis| axis != 1).collect::<Vec<_>>();
    if target.len() > 0
        && target.shape.strip_prefix(counts).is_some_and(|sample| squeezed(sample) == squeezed(expected))
    {
        return Ok(());
    }
    let (sample, meaning) = match values {
        Values::Classes(_) => (squeezed(expected), "class indices for the model's output"),
        _ => (expected.into(), "to match the model's output"),
    };
    let (found, expected) = (&target.shape, [counts, &sample].concat());
    let problem = match input.path == target.path {
        true => format!(
            "with no target the input of {found:?} is the target, which must be {expected:?}; \
             use an .npz with `input` and `target`"
        ),
        false => format!("its shape is {found:?}; expected {expected:?}, {meaning}"),
    };
    Err(Error::file(&target.path, problem))
}

impl Arrays {
    /// All samples as one batch, in order.
    pub(crate) fn in_order(paths: &[PathBuf], schema: Schema, layout: Layout) -> Result<Self> {
        let mut files = Vec::<(usize, Vec<NpyFile>)>::with_capacity(paths.len());
        let (mut samples, mut shapes) = (0, Vec::<Vec<usize>>::new());
        let refuse = |file: &NpyFile, expected: String| {
            Error::file(&file.path, format_args!("its shape is {:?}; expected {expected}", file.shape))
        };
        for path in paths {
            let arrays = open_arrays(path, &schema)?;
            let input = &arrays[0];
            let leading = schema.leading_axes(&input.shape);
            let (counts, shape) = input.shape.split_at(leading);
            let mut found = schema.shapes(shape, layout).map_err(|expected| refuse(input, expected))?;
            if let (Some(rule), Some(target)) = (&schema.rule, arrays.get(1))
                && rule.has_free_target_length
                && let Some(&points @ 1..) = target.shape.get(leading)
            {
                found[1][0] = points;
            }
            if input.len() == 0 {
                return Err(refuse(input, "at least one sample".into()));
            }
            if let Some((_, first)) = files.first().filter(|_| found != shapes) {
                let array = usize::from(found[0] == shapes[0]);
                let (sample, other) = (layout.outer(&shapes[array]), first[array].path.display());
                return Err(refuse(&arrays[array], format!("samples of {sample:?}, as in {other}")));
            }
            for (index, (array, shape)) in arrays.iter().zip(&found).enumerate() {
                let expected = [counts, &layout.outer(shape)].concat();
                if schema.rule.is_some() && index > 0 {
                    check_target(&arrays, counts, &layout.outer(shape), schema.arrays[index].values)?;
                } else if array.shape != expected {
                    return Err(refuse(
                        array,
                        format!("{expected:?}, which is {}", schema.describe(index, layout)),
                    ));
                }
            }
            let count: usize = counts.iter().product();
            shapes = found;
            files.push((samples, arrays));
            samples += count;
        }
        Ok(Self { files, schema, layout, shapes, epochs: Epochs::in_order(samples) })
    }

    /// In batches, and every epoch in a new order.
    pub(super) fn shuffled(self, seed: u64, batch: usize) -> Self {
        Self { epochs: self.epochs.shuffled(seed, batch), ..self }
    }

    /// The first file's axes before a sample's own.
    pub(crate) fn leading_shape(&self) -> &[usize] {
        let shape = &self.files[0].1[0].shape;
        &shape[..shape.len() - self.shapes[0].len()]
    }
}

impl Source for Arrays {
    fn shapes(&self) -> &[Vec<usize>] {
        &self.shapes
    }

    fn smallest_batch(&self) -> usize {
        self.epochs.last_batch()
    }

    fn drop_lone_sample(&mut self) {
        self.epochs.drops_lone_sample = true;
    }

    fn batch(&self) -> usize {
        self.epochs.batch
    }

    fn steps_per_epoch(&self) -> usize {
        self.epochs.steps()
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        let arrays = self.files.iter().flat_map(|(_, arrays)| arrays);
        let listed: usize =
            arrays.clone().map(|array| listing_bytes::<(usize, NpyFile)>(&array.path) + SHAPE_BYTES).sum();
        // The folder's listing goes back to the system before the work starts.
        let resident = listed - arrays.map(|array| super::path_bytes(&array.path)).sum::<usize>();
        let filling = self.shapes.iter().map(|shape| reading_bytes(shape, self.layout, plan.threads)).max();
        Footprint {
            opening: listed + UNPACKING_BYTES,
            resident,
            beginning: resident,
            filling: filling.unwrap_or(0),
        }
    }

    fn open(&mut self, _: &Plan) -> Result<()> {
        for (_, arrays) in &mut self.files {
            for (index, spec) in self.schema.arrays.iter().enumerate() {
                // An input that is its own target is unpacked once.
                if arrays[index].path == arrays[0].path {
                    arrays[index] = arrays[0].clone();
                }
                arrays[index].unpack()?;
                check_values(&arrays[index], |value| spec.values.check(value))?;
            }
        }
        self.epochs.announce(&self.layout.outer(&self.shapes[0]), self.files.len());
        Ok(())
    }

    fn begin(&mut self, step: usize) -> Result<usize> {
        Ok(self.epochs.begin(step))
    }

    fn fill(&self, piece: &Piece, values: &mut [f32]) -> Result<()> {
        let (shape, mut open) = (&self.shapes[piece.array], None::<(usize, NpyReader)>);
        for (place, sample) in
            piece.samples.clone().zip(values.chunks_exact_mut(values.len() / piece.samples.len()))
        {
            let index = self.epochs.sample(place);
            let (first, arrays) = &self.files[self.files.partition_point(|(first, _)| *first <= index) - 1];
            let (_, reader) = match &mut open {
                Some(current) if current.0 == *first => current,
                other => {
                    arrays[piece.array].check_unchanged()?;
                    other.insert((*first, arrays[piece.array].reader()?))
                }
            };
            let slab =
                Slab { shape, layout: self.layout, sample: index - first, slices: piece.slices.clone() };
            slab.read(&arrays[piece.array], reader, sample)?;
        }
        self.schema.arrays[piece.array].values.translate(values);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::{ArraySpec, Axis};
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
        let len = arrays.sample_shape()[0];
        let mut values = vec![0.0; samples * len];
        arrays.fill(&Piece { array: 0, samples: 0..samples, slices: 0..len }, &mut values).unwrap();
        values
    }

    fn rows(files: &[PathBuf]) -> Arrays {
        let array =
            ArraySpec { name: "rows", axes: vec![Axis::Free("values", 1..=9)], values: Values::Finite };
        Arrays::in_order(
            files,
            Schema { samples: "rows", is_paired: false, arrays: vec![array], rule: None },
            Layout::default(),
        )
        .unwrap()
    }

    #[test]
    fn an_epoch_serves_every_sample_of_every_file_once_and_ends_in_a_short_batch() {
        let folder = tempfile::tempdir().unwrap();
        let files = [
            write(&folder, "a", &[3, 1], false, &[0, 1, 2]),
            write(&folder, "b", &[2, 2, 1], false, &[3, 4, 5, 6]),
        ];
        let mut arrays = rows(&files).shuffled(0, 3);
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
        let mut arrays = rows(&[file]);
        assert_eq!(batch(&mut arrays, 1), (0..12u8).map(f32::from).collect::<Vec<_>>());
    }
}
