//! Convolutions, transposed convolutions and linear layers.

use burn::tensor::Tensor;

use super::onnx::{self, OnnxNode};
use super::{
    Call, Cost, Direction, Extent, GradientRule, Init, Kernels, Layer, Reach, Role, Saved, Shape, TensorSpec,
};
use crate::formats::onnx::{Attribute, Graph as OnnxGraph, Name};
use crate::memory::gemm::Left;
use crate::memory::reference::matmul_scratch;
use crate::memory::tape::{Op, Tape, Value};
use crate::memory::{convolution, gpu};
use crate::ops::conv::{self, Geometry, Product, Side, WeightCache, WeightGradient, reference};
use crate::ops::deferred::{self, Deferred};
use crate::size::FLOAT;

/// A window that slides along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sliding {
    pub(crate) kernel: usize,
    pub(crate) stride: usize,
    pub(crate) dilation: usize,
    /// Before and after. A transposed convolution's output padding is taken from the second.
    pub(crate) padding: [isize; 2],
}

impl Sliding {
    pub(crate) const POINT: Self = Self::new(1, 1, 0);

    pub(crate) const fn new(kernel: usize, stride: usize, padding: usize) -> Self {
        Self { kernel, stride, dilation: 1, padding: [padding as isize; 2] }
    }

    /// From its first tap to its last.
    pub(crate) fn span(self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// How far it can slide on an axis of this length.
    pub(super) fn travel(self, len: usize) -> Result<usize, String> {
        let travel = len.checked_add_signed(self.padding[0] + self.padding[1] - self.span() as isize);
        travel.ok_or_else(|| format!("a side of {len} is too short for a window of {}", self.span()))
    }

    pub(super) fn reach(self) -> Reach {
        Reach::Coarser { stride: self.stride, before: self.padding[0], span: self.span() }
    }
}

/// It slides along the last axes before the channels.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Conv {
    /// Of space: 3 for grids, 2 for images, 1 for sequences, and 0 for a linear layer.
    pub(crate) axes: usize,
    /// In, then out.
    pub(crate) channels: [usize; 2],
    /// For depth, height and width. That of an axis which it lacks is [`Sliding::POINT`].
    pub(crate) windows: [Sliding; 3],
    /// A linear layer's weight is then `[inputs, outputs]`.
    pub(crate) is_transposed: bool,
    pub(crate) has_bias: bool,
    /// Only a [`GroupedConv`](super::GroupedConv) makes such a one, for the fused kernels.
    pub(crate) is_depthwise: bool,
    /// Of the initial weights; `None` is PyTorch's default.
    pub(crate) initial_std: Option<f32>,
}

impl Conv {
    /// With a window for each axis of space, and a bias.
    pub(crate) fn new(channels: [usize; 2], own: &[Sliding]) -> Self {
        let mut windows = [Sliding::POINT; 3];
        windows[3 - own.len()..].copy_from_slice(own);
        Self {
            axes: own.len(),
            channels,
            windows,
            is_transposed: false,
            has_bias: true,
            is_depthwise: false,
            initial_std: None,
        }
    }

    /// With an odd `kernel` it keeps the size of its input.
    pub(crate) fn same_size(axes: usize, channels: [usize; 2], kernel: usize) -> Self {
        Self::new(channels, &[Sliding::new(kernel, 1, kernel / 2); 3][..axes])
    }

    pub(crate) fn linear(channels: [usize; 2]) -> Self {
        Self::new(channels, &[])
    }

    /// Whether Burn runs it as a matmul.
    pub(super) fn is_linear(&self) -> bool {
        self.windows == [Sliding::POINT; 3] && !self.is_transposed
    }

    fn output_side(&self, window: Sliding, side: usize) -> Result<usize, String> {
        if !self.is_transposed {
            return Ok(window.travel(side)? / window.stride + 1);
        }
        let reached = (side - 1).saturating_mul(window.stride).saturating_add(window.span());
        let side =
            reached.checked_add_signed(-window.padding[0] - window.padding[1]).filter(|&side| side > 0);
        side.ok_or_else(|| "its padding leaves no output".into())
    }

    /// The place among its windows of the one on a sample's first axis. `None` if that is the channels'.
    fn first_window(shape: &[usize]) -> Option<usize> {
        (shape.len() > 1).then(|| 4usize.saturating_sub(shape.len()))
    }

    pub(super) fn geometry(&self, call: &Call) -> Geometry {
        let side = |extent: Extent, channels| {
            let [_, depth, height, width, _] = extent.dims(1);
            (Side { size: [depth, height, width], channels }, extent.start as isize)
        };
        let (input, output) = (side(call.inputs[0], self.channels[0]), side(call.output, self.channels[1]));
        let ((fine, fine_start), (coarse, coarse_start)) =
            if self.is_transposed { (output, input) } else { (input, output) };
        let mut before = self.windows.map(|window| window.padding[0]);
        if let Some(axis) = Self::first_window(call.output.whole) {
            before[axis] += fine_start - coarse_start * self.windows[axis].stride as isize;
        }
        Geometry {
            samples: call.samples,
            fine,
            coarse,
            kernel: self.windows.map(|window| window.kernel),
            stride: self.windows.map(|window| window.stride),
            dilation: self.windows.map(|window| window.dilation),
            before,
            is_transposed: self.is_transposed,
            is_depthwise: self.is_depthwise,
            has_slabs: call.has_slabs,
        }
    }

    /// With channels in so many `groups`.
    pub(super) fn onnx_in_groups(&self, graph: &mut OnnxGraph, node: &OnnxNode, groups: usize) -> Name {
        let (axes, mut weight) = (node.shape.len() - 1, node.tensors[0].clone());
        if axes > self.axes {
            let leading: Vec<_> = (2..2 + (axes - self.axes) as i64).collect();
            weight = graph.op_on_lists("Unsqueeze", &weight, &[&leading]);
        }
        let each =
            |of: fn(&Sliding) -> isize| self.windows[3 - axes..].iter().map(move |window| of(window) as i64);
        let pads = each(|window| window.padding[0]).chain(each(|window| window.padding[1].max(0)));
        let mut attributes = vec![
            ("kernel_shape", Attribute::Ints(each(|window| window.kernel as isize).collect())),
            ("strides", Attribute::Ints(each(|window| window.stride as isize).collect())),
            ("dilations", Attribute::Ints(each(|window| window.dilation as isize).collect())),
            ("pads", Attribute::Ints(pads.collect())),
            ("group", Attribute::Int(groups as i64)),
        ];
        if self.is_transposed {
            attributes.push((
                "output_padding",
                Attribute::Ints(each(|window| -window.padding[1].min(0)).collect()),
            ));
        }
        let operands: Vec<_> =
            [&*node.inputs[0], &weight].into_iter().chain(node.tensors.get(1).map(String::as_str)).collect();
        graph.op_with(if self.is_transposed { "ConvTranspose" } else { "Conv" }, &operands, attributes)
    }

    /// What Burn's own ops allocate besides the product.
    pub(super) fn reference_scratch(&self, geometry: &Geometry, product: Product, threads: usize) -> usize {
        let (rows, [inputs, outputs]) = (geometry.rows(), self.channels);
        match product {
            _ if !self.is_linear() => convolution::scratch_bytes(geometry, product, threads),
            Product::Output => matmul_scratch(Left::RowMajor, [rows, inputs, outputs]),
            Product::InputGradient => matmul_scratch(Left::RowMajor, [rows, outputs, inputs]),
            Product::WeightGradient => matmul_scratch(Left::Transposed, [outputs, rows, inputs]),
        }
    }
}

/// Copies a strided view now, or each of its readers would.
fn dense(tensor: Tensor<5>) -> Tensor<5> {
    let shape = tensor.dims();
    tensor.flatten::<2>(0, 3).reshape(shape)
}

impl Layer for Conv {
    fn tensors(&self, name: &str) -> Vec<TensorSpec> {
        let [inputs, outputs] = self.channels;
        let mut shape = if self.is_transposed { vec![inputs, outputs] } else { vec![outputs, inputs] };
        shape.extend(self.windows[3 - self.axes..].iter().map(|window| window.kernel));
        let fan_in = shape[1..].iter().product::<usize>() as f32;
        let bound = self.initial_std.map_or(fan_in.sqrt().recip(), |std| std * 3f32.sqrt());
        let spec = |field, shape, stream| {
            TensorSpec::new(
                format!("{name}.{field}"),
                shape,
                Role::Parameter,
                Init::Uniform { bound, stream },
            )
        };
        [spec("weight", shape, 0)]
            .into_iter()
            .chain(self.has_bias.then(|| spec("bias", vec![outputs], 1)))
            .collect()
    }

    fn shape(&self, inputs: &[&[usize]]) -> Shape {
        let mut shape = inputs[0].to_vec();
        let (channels, space) = shape.split_last_mut().expect("a sample has an axis");
        if *channels != self.channels[0] {
            return Err(format!("it takes {} channels or features, and gets {channels}", self.channels[0]));
        }
        *channels = self.channels[1];
        for (side, &window) in space.iter_mut().rev().zip(self.windows.iter().rev()) {
            *side = self.output_side(window, *side)?;
        }
        Ok(shape)
    }

    fn reach(&self, _: &[&[usize]], output: &[usize]) -> Reach {
        match Self::first_window(output).map(|axis| self.windows[axis]) {
            None => Reach::Whole,
            Some(Sliding::POINT) => Reach::Same,
            Some(window) if self.is_transposed => {
                Reach::Finer { stride: window.stride, before: window.padding[0], span: window.span() }
            }
            Some(window) => window.reach(),
        }
    }

    fn reads_deferred(&self, _: &[usize], _: Kernels) -> bool {
        true
    }

    fn has_kernel(&self, _: Kernels) -> bool {
        true
    }

    fn reference(&self, mut inputs: Vec<Tensor<5>>, parameters: &[Tensor<1>], call: &Call) -> Tensor<5> {
        let (input, weight, bias) = (inputs.remove(0), parameters[0].clone(), parameters.get(1).cloned());
        if !self.is_linear() {
            return dense(reference::conv(input, weight, bias, self.geometry(call)));
        }
        let (dims, weight) = (
            self.geometry(call).coarse.shape(call.samples),
            weight.reshape([self.channels[1], self.channels[0]]),
        );
        let product = input.flatten::<2>(0, 3).matmul(weight.transpose());
        bias.into_iter().fold(product, |product, bias| product + bias.unsqueeze()).reshape(dims)
    }

    fn dry_run(&self, tape: &mut Tape, name: &str, mut inputs: Vec<Value>, call: &Call) -> Value {
        let geometry = self.geometry(call);
        let parameters = geometry.weights() + if self.has_bias { self.channels[1] } else { 0 };
        if self.is_linear() {
            return tape.linear(name, inputs.remove(0), self.channels[1], parameters);
        }
        let scratch = |product, is_needed| {
            if is_needed { self.reference_scratch(&geometry, product, tape.threads) } else { 0 }
        };
        let of_input = scratch(Product::InputGradient, inputs[0].is_tracked());
        let of_weight = scratch(Product::WeightGradient, tape.trains(name));
        let op = Op {
            forward_scratch: scratch(Product::Output, true),
            backward_scratch: of_input.max(of_weight).max(geometry.weights() * FLOAT),
            shape: call.output_shape(),
            parameters,
            saves_inputs: true,
            ..Op::default()
        };
        tape.apply(name, inputs, op)
    }

    fn forward(
        &self,
        mut inputs: Vec<Deferred>,
        parameters: &[Tensor<1>],
        call: &Call,
        cache: &WeightCache,
    ) -> Tensor<5> {
        if !call.kernels.is_fused {
            return self.reference(vec![inputs.remove(0).raw], parameters, call);
        }
        conv::conv(
            inputs.remove(0),
            parameters[0].clone(),
            parameters.get(1).cloned(),
            self.geometry(call),
            cache,
        )
    }

    fn tracked_forward(&self, inputs: Vec<Deferred>, parameters: &[Tensor<1>], call: &Call) -> Tensor<5> {
        self.forward(inputs, parameters, call, &WeightCache::default())
    }

    fn gradient_rule(&self, _: usize) -> GradientRule {
        GradientRule::Linear
    }

    fn input_gradient(
        &self,
        _: usize,
        mut operands: Vec<Tensor<5>>,
        parameters: &[Tensor<1>],
        call: &Call,
        cache: &WeightCache,
    ) -> Tensor<5> {
        let (gradient, weight) = (operands.remove(0), parameters[0].clone());
        if call.kernels.is_fused {
            conv::input_gradient(gradient, weight, self.geometry(call), cache)
        } else if self.is_linear() {
            let weight = weight.reshape([self.channels[1], self.channels[0]]);
            gradient.flatten::<2>(0, 3).matmul(weight).reshape(self.geometry(call).fine.shape(call.samples))
        } else {
            dense(reference::input_gradient(gradient, weight, self.geometry(call)))
        }
    }

    fn parameter_gradients(
        &self,
        gradient: Tensor<5>,
        mut inputs: Vec<Deferred>,
        parameters: &[Tensor<1>],
        call: &Call,
        sum: &mut WeightGradient,
    ) -> Vec<Option<Tensor<1>>> {
        let rows = |tensor: Tensor<5>| tensor.flatten::<2>(0, 3);
        let of_bias = self.has_bias.then(|| match call.kernels.is_fused {
            true => conv::bias_gradient(gradient.clone()),
            false => rows(gradient.clone()).sum_dim(0).squeeze_dim(0),
        });
        let of_weight = if call.kernels.is_fused {
            sum.add(gradient, inputs, self.geometry(call), call.is_last)
        } else if self.is_linear() {
            Some(rows(gradient).transpose().matmul(rows(inputs.remove(0).raw)).flatten(0, 1))
        } else {
            Some(reference::weight_gradient(
                gradient,
                inputs.remove(0).raw,
                parameters[0].clone(),
                self.geometry(call),
            ))
        };
        vec![of_weight, of_bias]
    }

    fn cost(&self, direction: Direction, call: &Call) -> Cost {
        let (geometry, kernels) = (self.geometry(call), call.kernels);
        let [inputs, outputs] = [geometry.input(), geometry.output()].map(|side| side.len(call.samples));
        let (product, result) = match direction {
            Direction::Forward => (Product::Output, outputs),
            Direction::InputGradient(_) => (Product::InputGradient, inputs),
            Direction::ParameterGradients => (Product::WeightGradient, geometry.weights()),
        };
        // A slab of the input's gradient is a convolution with a row for each position of the input.
        let keeps_size = |window: &Sliding| window.stride == 1 && window.travel(1) == Ok(0);
        let is_mirrored =
            product == Product::InputGradient && !self.is_transposed && self.windows.iter().all(keeps_size);
        let rows = if is_mirrored { geometry.samples * geometry.fine.volume() } else { geometry.rows() };
        let arithmetic = rows as f64 * geometry.weights() as f64;
        let sweeps = kernels.sweep_time(inputs + outputs + result);
        let cost = Cost { arithmetic, ..Cost::default() };
        if !kernels.is_fused {
            let scratch_bytes = self.reference_scratch(&geometry, product, kernels.threads);
            let unfolding = kernels.sweep_time(geometry.rows() * geometry.terms() + geometry.weights());
            return Cost { time: 2.0 * arithmetic + unfolding + 3.0 * sweeps, scratch_bytes, ..cost };
        }
        if kernels.is_on_gpu {
            let scratch_bytes = gpu::conv(&geometry)[usize::from(product == Product::WeightGradient)];
            let (time, reordering) = (3.0 * arithmetic + sweeps, kernels.sweep_time(geometry.weights()));
            return match product {
                // Its splits are summed, reordered, and added to those of the other chunks.
                Product::WeightGradient => Cost { time: time + 3.0 * reordering, scratch_bytes, ..cost },
                _ => Cost {
                    time,
                    scratch_bytes,
                    lasting_bytes: geometry.weights() * FLOAT,
                    setup_time: reordering,
                    ..cost
                },
            };
        }
        let needs = conv::needs(&geometry, product, kernels.threads);
        let of_norm_act = deferred::scratch_bytes(self.channels[0].max(self.channels[1]), kernels.threads);
        // Each call clears its scratch, and reads the packed weights at least once.
        let refilling = 2.0 * kernels.sweep_time(needs.scratch_bytes / FLOAT);
        Cost {
            time: 1.25 * needs.multiplications + 14.0 * needs.moved_values + sweeps + refilling,
            scratch_bytes: needs.scratch_bytes + of_norm_act,
            lasting_bytes: needs.lasting_bytes,
            setup_time: kernels.sweep_time(8 * geometry.weights() + 4 * needs.lasting_bytes / FLOAT),
            ..cost
        }
    }

    fn saved_by_pytorch(&self) -> Option<Saved> {
        Some(Saved::INPUTS)
    }

    fn onnx(&self, graph: &mut OnnxGraph, node: &OnnxNode) -> Name {
        if self.axes > 0 {
            return self.onnx_in_groups(graph, node, 1);
        }
        let rows = onnx::channels_last(graph, &node.inputs[0], node.shape.len());
        let weight = if self.is_transposed {
            node.tensors[0].clone()
        } else {
            graph.op("Transpose", &[&node.tensors[0]])
        };
        let product = graph.op("MatMul", &[&rows, &weight]);
        let output =
            node.tensors[1..].iter().fold(product, |product, bias| graph.op("Add", &[&product, bias]));
        onnx::channels_first(graph, &output, node.shape.len())
    }
}
