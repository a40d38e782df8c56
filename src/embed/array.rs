//! Arrays that the caller lends, and those that it is given.

use std::ops::Range;

use burn::backend::TensorMetadata;
use burn::tensor::{AllocationProperty, BoolStore, Bytes, DType, Device, Tensor, TensorData};
use burn_flex::{Flex, FlexTensor, Layout};

use super::error::{Error, Kind, Result};
use crate::graph::widened;
use crate::ops::kernel::{PAD, RUN, for_each, unfilled};
use crate::size::MIB;
use crate::system::process;

/// NumPy's names, without the byte order.
const TYPES: [(&str, DType); 12] = [
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
    ("b1", DType::Bool(BoolStore::Native)),
];

/// Refuses what the machine cannot hold, since an allocation that fails would end the caller's process.
pub(super) fn check_room(bytes: usize) -> Result<()> {
    if bytes > 256 * MIB {
        process::check_available(bytes, "Use smaller arrays, or free some memory.")?;
    }
    Ok(())
}

/// The caller's memory, which is never written: an op that would work in place gets a copy.
#[derive(Clone)]
pub struct Array {
    /// The argument's.
    name: String,
    pub(super) tensor: FlexTensor,
}

impl Array {
    /// `memory` starts at the first element and ends after the last. `strides` count bytes.
    ///
    /// # Errors
    /// If the `element` is unknown, or the layout is not aligned or does not fit the memory.
    pub fn new(
        name: String,
        memory: impl AsRef<[u8]> + Send + 'static,
        element: &str,
        shape: Vec<usize>,
        strides: &[usize],
    ) -> Result<Self> {
        let Some(&(_, dtype)) = TYPES.iter().find(|(known, _)| *known == element) else {
            return Err(Error {
                kind: Kind::Type,
                message: format!("{name}: expected real numbers, found {element}"),
            });
        };
        if shape.contains(&0) {
            return Err(Error::value(format!("{name}: the shape {shape:?} has no elements")));
        }
        let (size, bytes) = (dtype.size(), memory.as_ref());
        let last: usize = shape.iter().zip(strides).map(|(len, stride)| (len - 1) * stride).sum();
        let is_aligned = strides.iter().chain([&bytes.as_ptr().addr()]).all(|step| step.is_multiple_of(size));
        if !is_aligned || shape.len() != strides.len() || last + size != bytes.len() {
            return Err(Error::value(format!("{name}: its elements are not aligned; copy it")));
        }
        let strides = strides.iter().map(|stride| (stride / size) as isize).collect();
        let mut layout = Layout::new(shape.clone().into(), strides, 0);
        if layout.is_contiguous() {
            layout = Layout::contiguous(if shape.is_empty() { vec![1] } else { shape }.into());
        }
        let bytes = Bytes::from_shared(bytes::Bytes::from_owner(memory), AllocationProperty::Other);
        Ok(Self { name, tensor: FlexTensor::new(bytes, layout, dtype) })
    }

    /// An array without axes has one of length 1.
    pub(super) fn shape(&self) -> Vec<usize> {
        self.tensor.shape().to_vec()
    }

    /// Of a dense copy.
    pub(super) fn bytes(&self) -> usize {
        self.shape().iter().fold(self.tensor.dtype().size(), |bytes, &len| bytes.saturating_mul(len))
    }

    pub(super) fn refuse(&self, problem: impl Into<String>) -> Error {
        Error::value(problem).of(&self.name)
    }

    /// Refuses an element type that does not `fit`.
    pub(super) fn check_type(&self, expected: &str, fits: impl Fn(DType) -> bool) -> Result<()> {
        let found = self.tensor.dtype();
        if fits(found) {
            return Ok(());
        }
        Err(Error { kind: Kind::Type, ..self.refuse(format!("expected {expected}, found {}", found.name())) })
    }

    pub(super) fn check_floats(&self) -> Result<()> {
        self.check_type("floats", |dtype| dtype.is_float())
    }

    /// Refuses all but f32 in this `shape`.
    pub(super) fn check(&self, shape: &[usize]) -> Result<()> {
        self.check_type("float32", |dtype| dtype == DType::F32)?;
        match self.shape() {
            found if found == shape || shape.is_empty() && found == [1] => Ok(()),
            found => Err(self.refuse(format!("expected the shape {shape:?}, found {found:?}"))),
        }
    }

    /// With leading axes of length 1, up to this rank. Nothing is copied.
    pub(super) fn padded(&self, rank: usize) -> FlexTensor {
        let (layout, added) = (self.tensor.layout(), rank - self.shape().len());
        let shape = [vec![1; added], self.shape()].concat();
        self.tensor.clone().with_layout(match layout.is_contiguous() {
            true => Layout::contiguous(shape.into()),
            false => Layout::new(shape.into(), [&vec![0; added], layout.strides()].concat(), 0),
        })
    }

    /// Of floats, in row-major order. Only a strided array is copied.
    pub(super) fn flat(&self) -> Tensor<1> {
        Tensor::from_primitive::<Flex>(self.tensor.reshape([self.tensor.shape().num_elements()].into()))
    }

    /// Some `slices` of some `samples` of a batch of f32 in PyTorch's order, as a graph has them.
    pub(super) fn load(&self, samples: Range<usize>, slices: Range<usize>, device: &Device) -> Tensor<1> {
        let shape = self.shape();
        let order = crate::import::array_order(shape.len());
        let (mut dims, mut strides) = ([1; 5], [0; 5]);
        for (place, axis) in [(0, 0)].into_iter().chain((5 - order.len()..).zip(order.iter().copied())) {
            (dims[place], strides[place]) = (shape[axis], self.tensor.layout().strides()[axis] as usize);
        }
        let sliced = 5 - order.len().max(1);
        (dims[0], dims[sliced]) = (samples.len(), slices.len());
        let all =
            &self.tensor.storage::<f32>()[samples.start * strides[0] + slices.start * strides[sliced]..];
        let values = gather(all, dims, strides);
        let len = values.len();
        Tensor::from_data(TensorData::new(values, [len]), device)
    }
}

/// A strided array in row-major order.
fn gather(all: &[f32], dims: [usize; 5], strides: [usize; 5]) -> Vec<f32> {
    let ([_, depth, height, width, channels], mut values) = (dims, unfilled(dims.iter().product()));
    let lines = RUN.div_ceil(width * channels);
    let work = |(): &mut (), (piece, values): (usize, &mut [f32])| {
        for (line, index) in values.chunks_mut(width * channels).zip(piece * lines..) {
            let place = [index / (depth * height), index / height % depth, index % height];
            let source =
                &all[place.iter().zip(strides).map(|(index, stride)| index * stride).sum::<usize>()..];
            if strides[4] == 1 {
                for (x, position) in line.chunks_mut(channels).enumerate() {
                    position.copy_from_slice(&source[x * strides[3]..][..channels]);
                }
                continue;
            }
            for channel in 0..channels {
                let source = &source[channel * strides[4]..];
                for x in 0..width {
                    line[x * channels + channel] = source[x * strides[3]];
                }
            }
        }
    };
    for_each(values.chunks_mut(lines * width * channels).enumerate(), || (), work);
    values
}

/// A whole batch in PyTorch's order, which a graph's chunks fill.
pub(super) struct Collector {
    /// Of one sample, as the graph has it.
    sample: Vec<usize>,
    values: Vec<f32>,
}

impl Collector {
    pub(super) fn new(samples: usize, sample: &[usize]) -> Self {
        Self { sample: sample.into(), values: unfilled(widened(samples, sample).iter().product()) }
    }

    /// Takes some `slices` of some `samples`.
    pub(super) fn put(&mut self, samples: Range<usize>, slices: Range<usize>, chunk: &[f32]) {
        let (len, channels) = (self.sample.iter().product::<usize>(), self.sample[self.sample.len() - 1]);
        let own = &mut self.values[samples.start * len..samples.end * len];
        if !crate::data::Layout::ChannelsFirst.moves_channels(self.sample.len()) {
            return own.copy_from_slice(chunk);
        }
        let (plane, positions) = (len / channels, chunk.len() / samples.len() / channels);
        let first = slices.start * plane / self.sample[0];
        // A piece of work has a cache line's worth of channels.
        let mut pieces = Vec::new();
        for (own, chunk) in own.chunks_mut(len).zip(chunk.chunks(positions * channels)) {
            pieces.extend(
                own.chunks_mut(PAD * plane).zip((0..).step_by(PAD)).map(|(own, at)| (own, &chunk[at..])),
            );
        }
        let work = |(): &mut (), (planes, chunk): (&mut [f32], &[f32])| {
            for start in (0..positions).step_by(64) {
                for (channel, plane) in planes.chunks_mut(plane).enumerate() {
                    for position in start..positions.min(start + 64) {
                        plane[first + position] = chunk[position * channels + channel];
                    }
                }
            }
        };
        for_each(pieces.into_iter(), || (), work);
    }

    pub(super) fn finish(self, shape: Vec<usize>) -> Values {
        Values(TensorData::new(self.values, shape))
    }
}

/// A result, in row-major order.
pub struct Values(pub(super) TensorData);

impl Values {
    pub(super) fn of<const D: usize>(tensor: Tensor<D>, shape: Vec<usize>) -> Self {
        let (bytes, _, dtype) = tensor.into_data().into_parts();
        Self(TensorData::from_bytes(bytes, shape, dtype))
    }

    /// Its memory, which nothing else holds, NumPy's name of its elements, and its shape.
    pub fn into_parts(self) -> (Bytes, &'static str, Vec<usize>) {
        let (bytes, shape, dtype) = self.0.into_parts();
        let (element, _) =
            TYPES.iter().find(|(_, known)| *known == dtype).expect("a result has a type of NumPy's");
        (bytes, element, shape.to_vec())
    }
}
