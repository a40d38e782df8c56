//! The kernels on Flex: which algorithm serves which geometry, and what they share.

mod depthwise;
mod direct;
mod patches;
mod positions;
mod reader;
mod strided_winograd;
mod transform;
mod winograd;

use std::ops::Range;

use burn::backend::TensorMetadata;
use burn_flex::{Flex, FlexTensor};
use reader::Reader;

use super::{ConvKernels, ConvOps, Geometry, Product, WeightCache};
use crate::ops::deferred::cpu::power_sums;
use crate::ops::deferred::{Activation, Input};
use crate::ops::kernel::{Dense, Isa, PAD, Packed, Scratch, for_each, padded, to_flex, unfilled};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Algorithm {
    Depthwise,
    Winograd,
    StridedWinograd,
    /// A matmul over gathered patches.
    Gather,
    /// From coarse to fine: a matmul whose rows are added to their patches.
    Scatter,
}

impl Algorithm {
    /// For the product that goes from coarse to fine if it `is_transposed`, or else for either of the other two.
    fn choose(geometry: &Geometry, is_transposed: bool) -> Self {
        // Otherwise most taps of the mirrored kernel would fall on zeros, or most lanes of its output on padding.
        let fills_lanes =
            geometry.taps() == 1 || geometry.fine.channels >= geometry.coarse.channels.min(PAD / 2);
        let is_reversible = geometry.stride == [1; 3] && geometry.coarse.volume() > 1 && fills_lanes;
        match geometry {
            _ if geometry.is_depthwise => Self::Depthwise,
            _ if strided_winograd::serves(geometry) => Self::StridedWinograd,
            _ if is_transposed && !is_reversible => Self::Scatter,
            _ if winograd::serves(geometry) => Self::Winograd,
            _ => Self::Gather,
        }
    }

    /// Whether it goes from coarse to fine as a convolution with the kernel mirrored.
    fn reverses(self, is_transposed: bool) -> bool {
        is_transposed && matches!(self, Self::Winograd | Self::Gather)
    }
}

/// What one call of a CPU kernel takes.
pub(crate) struct Needs {
    /// Besides its output, and with `lasting_bytes`.
    pub(crate) scratch_bytes: usize,
    /// Of the packed weight, or of the sums of a weight's gradient.
    pub(crate) lasting_bytes: usize,
    /// In its matmuls, padded channels included.
    pub(crate) multiplications: f64,
    /// The values that it gathers or transforms on either side of those.
    pub(crate) moved_values: f64,
}

pub(crate) fn needs(geometry: &Geometry, product: Product, threads: usize) -> Needs {
    let for_weights = product == Product::WeightGradient;
    let is_transposed = !for_weights && (product == Product::Output) == geometry.is_transposed;
    let algorithm = Algorithm::choose(geometry, is_transposed);
    let geometry = &if algorithm.reverses(is_transposed) { geometry.reversed() } else { *geometry };
    let [lasting_bytes, running_bytes] = match algorithm {
        Algorithm::Depthwise => depthwise::scratch_bytes(geometry, is_transposed, threads),
        Algorithm::Winograd => winograd::scratch_bytes(geometry, for_weights, threads),
        Algorithm::StridedWinograd => strided_winograd::scratch_bytes(geometry, for_weights, threads),
        Algorithm::Gather if for_weights => direct::weight_scratch_bytes(geometry, threads),
        Algorithm::Gather => direct::conv_scratch_bytes(geometry, threads),
        Algorithm::Scatter => direct::transposed_scratch_bytes(geometry, threads),
    };
    let [fine, coarse] = [geometry.fine, geometry.coarse]
        .map(|side| (geometry.samples * side.volume()) as f64 * padded(side.channels) as f64);
    let (terms, patches) = (geometry.terms() as f64, geometry.rows() as f64 * geometry.terms() as f64);
    let (multiplications, moved_values) = match algorithm {
        Algorithm::Depthwise => (2.0 * terms * if is_transposed { fine } else { coarse }, fine + coarse),
        Algorithm::Winograd => winograd::work(geometry).into(),
        Algorithm::StridedWinograd => (coarse * terms * 25.0 / 64.0, (fine + coarse) * 25.0 / 16.0),
        Algorithm::Gather => (coarse * terms, patches + coarse),
        Algorithm::Scatter => (patches * geometry.coarse.channels as f64, patches + coarse),
    };
    Needs { scratch_bytes: lasting_bytes + running_bytes, lasting_bytes, multiplications, moved_values }
}

/// `all` in pieces of `len`, and a shorter last one.
fn ranges(all: Range<usize>, len: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    all.clone().step_by(len).map(move |first| first..all.end.min(first + len))
}

/// PyTorch's weight, as it applies to a geometry or to its reverse.
#[derive(Clone, Copy)]
struct Weights<'a> {
    values: &'a [f32],
    fine_stride: usize,
    coarse_stride: usize,
    /// Of a mirrored kernel.
    last_tap: Option<usize>,
}

impl<'a> Weights<'a> {
    fn new(values: &'a [f32], geometry: &Geometry) -> Self {
        Self { values, fine_stride: geometry.taps(), coarse_stride: geometry.terms(), last_tap: None }
    }

    fn reversed(self) -> Self {
        let Self { values, fine_stride, coarse_stride, .. } = self;
        Self {
            values,
            fine_stride: coarse_stride,
            coarse_stride: fine_stride,
            last_tap: Some(fine_stride - 1),
        }
    }

    /// Where the weight of coarse channel 0 lies.
    fn offset(&self, tap: usize, fine_channel: usize) -> usize {
        fine_channel * self.fine_stride + self.last_tap.map_or(tap, |last| last - tap)
    }
}

/// A weight as an algorithm reads it. Any geometry with the same kernel, stride and channels can use it.
pub(super) enum PackedWeight {
    Matrices(Algorithm, Vec<Packed>),
    Depthwise(Scratch),
}

impl PackedWeight {
    fn new(isa: Isa, weight: FlexTensor, geometry: &Geometry, is_transposed: bool) -> Self {
        let (weight, algorithm) = (Dense::<f32>::new(weight), Algorithm::choose(geometry, is_transposed));
        let weights = Weights::new(&weight, geometry);
        let (geometry, weights) = if algorithm.reverses(is_transposed) {
            (&geometry.reversed(), weights.reversed())
        } else {
            (geometry, weights)
        };
        let matrices = match algorithm {
            Algorithm::Depthwise => {
                return Self::Depthwise(depthwise::pack(geometry, &weight, is_transposed));
            }
            Algorithm::Winograd => winograd::pack(isa, geometry, weights),
            Algorithm::StridedWinograd => strided_winograd::pack(isa, geometry, weights, is_transposed),
            Algorithm::Gather => direct::pack(isa, geometry, weights, false),
            Algorithm::Scatter => direct::pack(isa, geometry, weights, true),
        };
        Self::Matrices(algorithm, matrices)
    }
}

/// The coarse grid from the fine one, or with `is_transposed` the other way. `bias` has the output's channels.
fn product(
    input: &Reader,
    weight: FlexTensor,
    bias: &[f32],
    geometry: &Geometry,
    is_transposed: bool,
    cache: WeightCache,
) -> FlexTensor {
    let cache = cache.0.unwrap_or_default();
    let packed = cache.on_cpu.get_or_init(|| PackedWeight::new(input.isa, weight, geometry, is_transposed));
    let side = if is_transposed { geometry.fine } else { geometry.coarse };
    let (mut values, mut bias) = (unfilled(side.len(geometry.samples)), bias.to_vec());
    bias.resize(padded(side.channels), 0.0);
    let (output, mirrored) = (&mut values[..], &if is_transposed { geometry.reversed() } else { *geometry });
    match packed {
        PackedWeight::Depthwise(taps) => {
            depthwise::product(geometry, input, taps, &bias, is_transposed, output)
        }
        PackedWeight::Matrices(Algorithm::Winograd, matrices) => {
            winograd::conv(mirrored, input, matrices, &bias, output)
        }
        PackedWeight::Matrices(Algorithm::StridedWinograd, taps) => {
            strided_winograd::product(geometry, input, taps, &bias, is_transposed, output)
        }
        PackedWeight::Matrices(Algorithm::Scatter, groups) => {
            direct::transposed_conv(geometry, input, groups, &bias, output)
        }
        PackedWeight::Matrices(_, groups) => direct::conv(mirrored, input, groups, &bias, output),
    }
    to_flex(values, side.shape(geometry.samples))
}

/// A weight's gradient as an algorithm sums it. Any geometry with the same kernel, stride and channels can add to it.
pub(super) struct WeightSums {
    algorithm: Algorithm,
    geometry: Geometry,
    sums: Vec<Scratch>,
    /// The coarse positions so far.
    pub(super) rows: usize,
}

impl WeightSums {
    pub(super) fn zeros(geometry: &Geometry) -> Self {
        let algorithm = Algorithm::choose(geometry, false);
        let sums = match algorithm {
            Algorithm::Depthwise => depthwise::weight_sums(geometry),
            Algorithm::Winograd => winograd::weight_sums(geometry),
            Algorithm::StridedWinograd => strided_winograd::weight_sums(geometry),
            Algorithm::Gather | Algorithm::Scatter => direct::weight_sums(geometry),
        };
        Self { algorithm, geometry: *geometry, sums, rows: 0 }
    }

    pub(super) fn add(&mut self, gradient: FlexTensor, inputs: Vec<Input<Flex>>, geometry: &Geometry) {
        let (input, gradient) = (Reader::deferred(inputs), Reader::plain(gradient));
        let (fine, coarse) = if geometry.is_transposed { (&gradient, &input) } else { (&input, &gradient) };
        let kernel = match self.algorithm {
            Algorithm::Depthwise => depthwise::add_weight_sums,
            Algorithm::Winograd => winograd::add_weight_sums,
            Algorithm::StridedWinograd => strided_winograd::add_weight_sums,
            Algorithm::Gather | Algorithm::Scatter => direct::add_weight_sums,
        };
        kernel(geometry, fine, coarse, &mut self.sums);
        self.rows += geometry.rows();
    }

    /// Flat, in PyTorch's order.
    pub(super) fn finish(self) -> FlexTensor {
        let Self { algorithm, geometry, sums, .. } = self;
        let values = match algorithm {
            Algorithm::Depthwise => depthwise::weight_gradient(&geometry, &sums),
            Algorithm::Winograd => winograd::weight_gradient(Isa::current(), &geometry, &sums),
            Algorithm::StridedWinograd => strided_winograd::weight_gradient(&geometry, &sums),
            Algorithm::Gather | Algorithm::Scatter => direct::weight_gradient(&geometry, &sums),
        };
        to_flex(values, [geometry.weights()])
    }
}

/// A weight in PyTorch's order. For a fine channel, `taps` gives each tap's values for the coarse channels from one on.
fn in_weight_order(geometry: &Geometry, taps: impl Fn(usize, usize, &mut [[f32; PAD]]) + Sync) -> Vec<f32> {
    let (count, terms, mut weight) = (geometry.taps(), geometry.terms(), unfilled(geometry.weights()));
    // At least a cache line's worth of terms at a time, since the channels' lines may share a cache set.
    let together = PAD.div_ceil(count);
    for_each(
        weight.chunks_mut(PAD * terms).enumerate(),
        || vec![[0.0; PAD]; together * count],
        |found, (block, weight)| {
            for channels in ranges(0..geometry.fine.channels, together) {
                for (channel, found) in channels.clone().zip(found.chunks_exact_mut(count)) {
                    taps(channel, block * PAD, found);
                }
                for (lane, weight) in weight.chunks_exact_mut(terms).enumerate() {
                    let own = &mut weight[channels.start * count..channels.end * count];
                    own.iter_mut().zip(&*found).for_each(|(value, row)| *value = row[lane]);
                }
            }
        },
    );
    weight
}

/// Of `inputs` with their channels joined.
pub(super) fn output(
    inputs: Vec<Input<Flex>>,
    weight: FlexTensor,
    bias: Option<FlexTensor>,
    geometry: &Geometry,
    cache: WeightCache,
) -> FlexTensor {
    let (input, bias) = (Reader::deferred(inputs), bias.map(Dense::<f32>::new));
    product(&input, weight, bias.as_deref().unwrap_or_default(), geometry, geometry.is_transposed, cache)
}

impl ConvOps for Flex {
    fn deferred_conv(
        raw: FlexTensor,
        coefficients: FlexTensor,
        weight: FlexTensor,
        bias: FlexTensor,
        _: bool,
        activation: Option<Activation>,
        geometry: Geometry,
        cache: WeightCache,
    ) -> FlexTensor {
        output(vec![Input { raw, coefficients, activation }], weight, Some(bias), &geometry, cache)
    }
}

impl ConvKernels for Flex {
    fn input_gradient(
        gradient: FlexTensor,
        weight: FlexTensor,
        geometry: Geometry,
        cache: WeightCache,
    ) -> FlexTensor {
        product(&Reader::plain(gradient), weight, &[], &geometry, !geometry.is_transposed, cache)
    }

    fn weight_gradient(
        gradient: FlexTensor,
        raw: FlexTensor,
        coefficients: FlexTensor,
        activation: Option<Activation>,
        geometry: Geometry,
    ) -> FlexTensor {
        let mut sums = WeightSums::zeros(&geometry);
        sums.add(gradient, vec![Input { raw, coefficients, activation }], &geometry);
        sums.finish()
    }

    fn bias_gradient(gradient: FlexTensor) -> FlexTensor {
        let channels = gradient.shape()[4];
        let [sums, _] = power_sums(&Dense::<f32>::new(gradient), channels);
        to_flex(sums.into_iter().map(|sum| sum as f32).collect(), [channels])
    }
}
