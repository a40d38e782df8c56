//! A convolution with the norm and activation after it: what convolutional models are made of.

use std::ops::Range;

use burn::module::{Module, Param};
use burn::tensor::activation::{leaky_relu, relu};
use burn::tensor::{Device, Tensor, TensorData};

use crate::chunk::{BatchNorm, Flow, Pass};
use crate::memory::plan::Strategy;
use crate::ops::conv::{self, Geometry, Side};
use crate::ops::gate::Gated;
use crate::random::Key;

/// A unit as plain data. Each part has its name in the model's PyTorch twin.
#[derive(Clone, Debug)]
pub(in crate::models) struct UnitSpec {
    pub(in crate::models) name: String,
    /// Of space: 3 for grids, 2 for images, and 1 for a linear layer on points.
    pub(in crate::models) axes: usize,
    /// In, then out.
    pub(in crate::models) channels: [usize; 2],
    pub(in crate::models) kernel: usize,
    pub(in crate::models) stride: usize,
    pub(in crate::models) padding: usize,
    pub(in crate::models) is_transposed: bool,
    pub(in crate::models) has_bias: bool,
    /// With its epsilon. A norm is always followed by an activation.
    pub(in crate::models) norm: Option<(String, f64)>,
    /// Of the initial weights; `None` is PyTorch's default.
    pub(in crate::models) deviation: Option<f32>,
    /// The norm's initial weight.
    pub(in crate::models) gain: f32,
    /// With its slope below zero.
    pub(in crate::models) activation: Option<(String, f32)>,
}

/// Which depth slices of a grid a unit reads and writes, if a chunk is less than a grid.
#[derive(Clone)]
pub(in crate::models) struct Slab {
    pub(in crate::models) first_input: usize,
    pub(in crate::models) outputs: Range<usize>,
    /// The outputs that count towards the norm's statistics. The rest are halo.
    pub(in crate::models) own: Range<usize>,
}

/// A batch's shape with three axes of space.
pub(super) fn widened(shape: &[usize]) -> [usize; 5] {
    let mut wide = [shape[0], 1, 1, 1, 1];
    wide[6 - shape.len()..].copy_from_slice(&shape[1..]);
    wide
}

impl UnitSpec {
    /// Keeps the size of its input, and has a bias.
    pub(in crate::models) fn same_size(
        name: String,
        axes: usize,
        channels: [usize; 2],
        kernel: usize,
    ) -> Self {
        let (stride, padding, norm, activation) = (1, kernel / 2, None, None);
        Self {
            name,
            axes,
            channels,
            kernel,
            stride,
            padding,
            is_transposed: false,
            has_bias: true,
            deviation: None,
            gain: 1.0,
            norm,
            activation,
        }
    }

    /// `value` on each axis of space that the unit has, and `otherwise` on the first ones.
    fn on_axes(&self, value: usize, otherwise: usize) -> [usize; 3] {
        [0, 1, 2].map(|axis| if axis + self.axes < 3 { otherwise } else { value })
    }

    pub(super) fn geometry(
        &self,
        [samples, depth, height, width, _]: [usize; 5],
        slab: Option<&Slab>,
    ) -> Geometry {
        let (kernel, stride, mut before) =
            (self.on_axes(self.kernel, 1), self.on_axes(self.stride, 1), self.on_axes(self.padding, 0));
        let input = Side { size: [depth, height, width], channels: self.channels[0] };
        let mut size = [0, 1, 2].map(|axis| match self.is_transposed {
            true => (input.size[axis] - 1) * stride[axis] + kernel[axis] - 2 * before[axis],
            false => (input.size[axis] + 2 * before[axis] - kernel[axis]) / stride[axis] + 1,
        });
        if let Some(slab) = slab {
            (size[0], before[0]) = (slab.outputs.len(), slab.first_input + self.padding - slab.outputs.start);
        }
        let output = Side { size, channels: self.channels[1] };
        let (fine, coarse) = if self.is_transposed { (output, input) } else { (input, output) };
        Geometry { samples, fine, coarse, kernel, stride, before, is_transposed: self.is_transposed }
    }

    /// In PyTorch.
    pub(super) fn weight_shape(&self) -> Vec<usize> {
        let [inputs, outputs] = self.channels;
        let channels = if self.is_transposed { [inputs, outputs] } else { [outputs, inputs] };
        channels.into_iter().chain(vec![self.kernel; if self.axes == 1 { 0 } else { self.axes }]).collect()
    }
}

#[derive(Module, Debug)]
pub(super) struct Unit {
    /// Flat, in PyTorch's order.
    weight: Param<Tensor<1>>,
    bias: Option<Param<Tensor<1>>>,
    norm: Option<BatchNorm>,
    #[module(skip)]
    pub(super) spec: UnitSpec,
}

impl Unit {
    pub(super) fn new(spec: UnitSpec, key: Key, device: &Device) -> Self {
        let shape = spec.weight_shape();
        let inputs = shape[1..].iter().product::<usize>() as f32;
        let bound = spec.deviation.map_or(inputs.sqrt().recip(), |deviation| deviation * 3f32.sqrt());
        let draw = |purpose: usize, count: usize| {
            let key = key.with_name(&spec.name).with(purpose);
            let values = (0..count).map(|index| bound * (2.0 * key.with(index).unit() - 1.0));
            Param::from_data(TensorData::new(values.collect(), [count]), device)
        };
        Self {
            weight: draw(0, shape.iter().product()),
            bias: spec.has_bias.then(|| draw(1, spec.channels[1])),
            norm: spec.norm.as_ref().map(|(_, epsilon)| {
                BatchNorm::new(spec.channels[1], device).with_epsilon(*epsilon).with_weight(spec.gain)
            }),
            spec,
        }
    }

    /// Only `fused` leaves a gate on its output.
    pub(super) fn forward(
        &self,
        input: Gated,
        slab: Option<&Slab>,
        strategy: Strategy,
        pass: &mut Pass,
    ) -> Flow<Gated> {
        let geometry = self.spec.geometry(input.raw.dims(), slab);
        let (weight, bias) = (self.weight.val(), self.bias.as_ref().map(Param::val));
        let Side { size: [depth, height, width], channels } = geometry.output();
        let rows = match slab.filter(|slab| slab.own != slab.outputs) {
            Some(Slab { outputs, own, .. }) => {
                (own.start - outputs.start) * height * width..(own.end - outputs.start) * height * width
            }
            None => 0..geometry.samples * depth * height * width,
        };
        let slope = self.spec.activation.as_ref().map(|(_, slope)| *slope);
        if strategy == Strategy::Fused {
            let raw = conv::conv(input, weight, bias, geometry);
            return Ok(match (&self.norm, slope) {
                (Some(norm), Some(slope)) => norm.gate(raw, rows, slope, pass)?,
                (_, Some(slope)) => Gated::leaky_relu(raw, slope),
                _ => raw.into(),
            });
        }
        let mut output = match self.spec.axes {
            1 => {
                let product =
                    input.raw.flatten::<2>(0, 3).matmul(weight.reshape([channels as i64, -1]).transpose());
                bias.into_iter().fold(product, |product, bias| product + bias.unsqueeze())
            }
            _ => conv::reference(input.raw, weight, bias, geometry).flatten(0, 3),
        };
        if let Some(norm) = &self.norm {
            output = norm.forward_within(output, rows, pass)?;
        }
        let output = match slope {
            None => output,
            Some(0.0) => relu(output),
            Some(slope) => leaky_relu(output, slope.into()),
        };
        Ok(output.reshape(geometry.output().shape(geometry.samples)).into())
    }
}
