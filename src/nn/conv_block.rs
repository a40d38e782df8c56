//! A convolution with its BatchNorm and activation.

use burn::config::Config;
use burn::module::{Module, Param};
use burn::tensor::{Device, Distribution, Tensor};

use crate::chunk::{BatchNorm, Flow, Pass};
use crate::graph::{Activation, Call, Conv, Kernels, Layer, Sliding, deferred_activation, widened};
use crate::ops::conv::WeightCache;
use crate::ops::deferred::{Deferred, NormAct};

/// The sizes of a [`ConvBlock`].
#[derive(Config, Debug)]
pub struct ConvBlockConfig {
    /// In, then out.
    pub channels: [usize; 2],
    /// The kernel's length on each axis of space.
    pub kernel: Vec<usize>,
    /// On every axis.
    #[config(default = 1)]
    pub stride: usize,
    /// On every axis.
    #[config(default = 1)]
    pub dilation: usize,
    /// Zeros at both ends of every axis. Without it, an odd kernel at stride 1 keeps the size.
    pub padding: Option<usize>,
    /// Whether BatchNorm follows the convolution. If not, the convolution has a bias.
    #[config(default = true)]
    pub norm: bool,
    /// The activation's slope below zero: 0 is a ReLU, and 1 is no activation.
    #[config(default = 0.0)]
    pub slope: f32,
}

impl ConvBlockConfig {
    /// With PyTorch's initial weights. `D` is the rank of its input: 3 for sequences, 4 for images and 5 for grids.
    ///
    /// # Panics
    /// If the kernel does not have `D - 2` axes, a size is zero, or the slope is negative.
    pub fn init<const D: usize>(&self, device: &Device) -> ConvBlock<D> {
        let Self { channels: [inputs, outputs], stride, dilation, .. } = *self;
        let sizes = [&[outputs, inputs], &self.kernel[..]].concat();
        let shape = <[usize; D]>::try_from(&sizes[..]).ok().filter(|_| (3..=5).contains(&D));
        let shape = shape.unwrap_or_else(|| {
            panic!("ConvBlock: a kernel of {:?} does not fit inputs of rank {D}", self.kernel)
        });
        assert!(
            !shape.contains(&0) && stride * dilation > 0 && self.slope >= 0.0,
            "ConvBlock: {self} is not valid"
        );
        let bound = (shape[1..].iter().product::<usize>() as f64).sqrt().recip();
        let uniform = Distribution::Uniform(-bound, bound);
        let window = |&kernel: &usize| {
            let padding = self.padding.unwrap_or((kernel - 1) * dilation / 2);
            Sliding { dilation, ..Sliding::new(kernel, stride, padding) }
        };
        ConvBlock {
            weight: Param::from_tensor(Tensor::random(shape, uniform, device)),
            bias: (!self.norm).then(|| Param::from_tensor(Tensor::random([outputs], uniform, device))),
            norm: self.norm.then(|| BatchNorm::new(outputs, device)),
            conv: Conv::new(self.channels, &self.kernel.iter().map(window).collect::<Vec<_>>()),
            slope: self.slope,
        }
    }
}

/// A convolution, BatchNorm and a leaky ReLU, on inputs of rank `D`.
///
/// The kernels work with channels last. An output is a permuted view of such a tensor, and an input that is one is not
/// copied, so blocks follow each other at no cost.
#[derive(Module, Debug)]
pub struct ConvBlock<const D: usize> {
    /// `[out channels, in channels, ..kernel]`, as in PyTorch.
    pub weight: Param<Tensor<D>>,
    /// Only a block without a norm has one.
    pub bias: Option<Param<Tensor<1>>>,
    /// Between the convolution and the activation.
    pub norm: Option<BatchNorm>,
    #[module(skip)]
    conv: Conv,
    slope: f32,
}

/// On `[samples, channels, length]`.
pub type ConvBlock1d = ConvBlock<3>;
/// On `[samples, channels, height, width]`.
pub type ConvBlock2d = ConvBlock<4>;
/// On `[samples, channels, depth, height, width]`.
pub type ConvBlock3d = ConvBlock<5>;

impl<const D: usize> ConvBlock<D> {
    /// `[samples, in channels, ..]` to `[samples, out channels, ..]`.
    ///
    /// # Errors
    /// If the pass was run only for the norm's statistics. Hand that on with `?`.
    ///
    /// # Panics
    /// If the channels are not the block's, or an axis is too short for the kernel.
    pub fn forward(&self, input: Tensor<D>, pass: &mut Pass) -> Flow<Tensor<D>> {
        Ok(channels_first(self.normalised(input, Activation::leaky(self.slope), pass)?.activate()))
    }

    /// The end of a residual block: as [`forward`](Self::forward), with `skip` added before the activation.
    ///
    /// # Errors
    /// As [`forward`](Self::forward).
    ///
    /// # Panics
    /// Also if `skip` does not have the output's shape.
    pub fn forward_residual(&self, input: Tensor<D>, skip: Tensor<D>, pass: &mut Pass) -> Flow<Tensor<D>> {
        let (branch, skip) = (self.normalised(input, Activation::IDENTITY, pass)?, channels_last(skip));
        assert_eq!(
            skip.dims(),
            branch.raw.dims(),
            "ConvBlock: the skip and the output differ, with channels last"
        );
        let raw = branch.plus(skip.into());
        let norm_act = Some(deferred_activation(&raw, Activation::leaky(self.slope)));
        Ok(channels_first(Deferred { raw, norm_act }.activate()))
    }

    fn normalised(&self, input: Tensor<D>, activation: Activation, pass: &mut Pass) -> Flow<Deferred> {
        let input = channels_last(input);
        let (dims, kernels) = (input.dims(), Kernels { is_fused: true, is_on_gpu: false, threads: 1 });
        let sample = &dims[6 - D..];
        let output = self.conv.shape(&[sample]).unwrap_or_else(|problem| panic!("ConvBlock: {problem}"));
        let bias = self.bias.as_ref().map(Param::val);
        let parameters: Vec<_> = [self.weight.val().flatten(0, D - 1)].into_iter().chain(bias).collect();
        let call = Call::whole(dims[0], &[sample], &output, kernels);
        let raw = self.conv.forward(vec![input.into()], &parameters, &call, &WeightCache::default());
        let norm_act = match &self.norm {
            Some(norm) => {
                let [mean, scale, shift] = norm.of_channels_last(&raw, D - 2, pass)?;
                NormAct::new(mean, scale, shift, activation)
            }
            None => deferred_activation(&raw, activation),
        };
        Ok(Deferred { raw, norm_act: Some(norm_act) })
    }
}

/// With three axes of space, as the kernels take it.
fn channels_last<const D: usize>(tensor: Tensor<D>) -> Tensor<5> {
    let moved = tensor.permute(std::array::from_fn::<_, D, _>(|axis| match axis {
        0 => 0,
        _ if axis == D - 1 => 1,
        _ => axis + 1,
    }));
    let dims = moved.dims();
    moved.reshape(widened(dims[0], &dims[1..]))
}

fn channels_first<const D: usize>(tensor: Tensor<5>) -> Tensor<D> {
    let dims = tensor.dims();
    let own =
        tensor.reshape(std::array::from_fn::<_, D, _>(|axis| dims[if axis == 0 { 0 } else { axis + 5 - D }]));
    own.permute(std::array::from_fn::<_, D, _>(|axis| match axis {
        0 => 0,
        1 => D - 1,
        _ => axis - 1,
    }))
}
