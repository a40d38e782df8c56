//! The zoo's graphs as Burn modules, for use in other programs.

use std::path::Path;
use std::sync::Arc;

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{Device, Tensor};

use super::gan::{DISCRIMINATOR, GENERATOR};
use super::state::{self, State};
use super::{Architecture, Model, Part, dcgan, pvcnn, stored, voxel_block};
use crate::chunk::{BatchNorm, Flow, Pass};
use crate::config::{Choice, Settings};
use crate::error::Result;
use crate::graph::{Graph, Op, Role, whole};

/// The voxel block as a Burn module, on the fused kernels. [`VoxelBlockConfig`](super::VoxelBlockConfig) makes one afresh.
///
/// ```no_run
/// use burn::tensor::{Device, Tensor};
/// use leanburn::models::VoxelBlock;
///
/// let device = Device::flex();
/// let block = VoxelBlock::load("runs/voxel/model.safetensors", &device)?;
/// let completed = block.forward(Tensor::zeros([1, 27, 20, 30, 40], &device));
/// assert_eq!(completed.dims(), [1, 27, 20, 30, 40]);
/// # Ok::<(), Box<dyn std::error::Error + Send + Sync>>(())
/// ```
#[derive(Module, Debug)]
pub struct VoxelBlock {
    pub(super) network: Network,
}

impl VoxelBlock {
    /// From a `.safetensors`, `.bpk`, `.npz` or `.pt` file. One that leanburn did not write must have the default sizes.
    ///
    /// # Errors
    /// If the file cannot be read, or does not hold exactly this model's tensors.
    pub fn load(
        path: impl AsRef<Path>,
        device: &Device,
    ) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        Ok(Self { network: Network::load(path.as_ref(), device, voxel_block::Config::read)? })
    }

    /// `[grids, in_channels, depth, height, width]` to the same with `out_channels`, in eval mode.
    ///
    /// The kernels work with channels last. The output is a permuted view of such a tensor, and an input
    /// that is one is not copied.
    ///
    /// # Panics
    /// If an axis is empty, or the channels are not the block's.
    pub fn forward(&self, grids: Tensor<5>) -> Tensor<5> {
        Pass::infallible(|pass| self.forward_in(grids, pass))
    }

    /// [`forward`](Self::forward) in any pass, for training.
    ///
    /// # Errors
    /// If the pass was run only for a norm's statistics. Hand that on with `?`.
    pub fn forward_in(&self, grids: Tensor<5>, pass: &mut Pass) -> Flow<Tensor<5>> {
        Ok(self.network.run(Part::Whole, grids.permute([0, 2, 3, 4, 1]), 4, pass)?.permute([0, 4, 1, 2, 3]))
    }
}

/// The DCGAN as a Burn module, on the fused kernels. [`DcganConfig`](super::DcganConfig) makes one afresh.
///
/// ```no_run
/// use burn::tensor::{Device, Distribution, Tensor};
/// use leanburn::models::Dcgan;
///
/// let device = Device::flex();
/// let gan = Dcgan::load("runs/gan/model.safetensors", &device)?;
/// let images = gan.generate(Tensor::random([8, 100, 1, 1], Distribution::Normal(0.0, 1.0), &device));
/// assert_eq!(gan.discriminate(images).dims(), [8, 1, 1, 1]);
/// # Ok::<(), Box<dyn std::error::Error + Send + Sync>>(())
/// ```
#[derive(Module, Debug)]
pub struct Dcgan {
    pub(super) network: Network,
}

impl Dcgan {
    /// From a `.safetensors`, `.bpk`, `.npz` or `.pt` file. One that leanburn did not write must have the default sizes.
    ///
    /// # Errors
    /// If the file cannot be read, or does not hold exactly this model's tensors.
    pub fn load(
        path: impl AsRef<Path>,
        device: &Device,
    ) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        Ok(Self { network: Network::load(path.as_ref(), device, dcgan::read)? })
    }

    /// Noise `[images, latent, 1, 1]` to images `[images, channels, size, size]` from -1 to 1, in eval mode.
    ///
    /// # Panics
    /// If an axis is empty, or the second is not the model's `latent`.
    pub fn generate(&self, noise: Tensor<4>) -> Tensor<4> {
        Pass::infallible(|pass| self.generate_in(noise, pass))
    }

    /// [`generate`](Self::generate) in any pass, for training.
    ///
    /// # Errors
    /// If the pass was run only for a norm's statistics. Hand that on with `?`.
    pub fn generate_in(&self, noise: Tensor<4>, pass: &mut Pass) -> Flow<Tensor<4>> {
        self.run(Part::Generator, noise, pass)
    }

    /// Images to logits `[images, 1, 1, 1]`, which are high for those that it takes to be real. In eval mode.
    ///
    /// # Panics
    /// If the images have other channels than the model's, or are smaller.
    pub fn discriminate(&self, images: Tensor<4>) -> Tensor<4> {
        Pass::infallible(|pass| self.discriminate_in(images, pass))
    }

    /// [`discriminate`](Self::discriminate) in any pass, for training.
    ///
    /// # Errors
    /// If the pass was run only for a norm's statistics. Hand that on with `?`.
    pub fn discriminate_in(&self, images: Tensor<4>, pass: &mut Pass) -> Flow<Tensor<4>> {
        self.run(Part::Discriminator, images, pass)
    }

    /// The parameters of the generator, and those of the discriminator, for an optimiser each. See Burn's
    /// `GradientsParams::from_params`.
    pub fn parameters(&self) -> [Vec<ParamId>; 2] {
        [GENERATOR, DISCRIMINATOR].map(|network| {
            let all = self.network.graph.tensors.iter().zip(self.network.tensors());
            all.filter(|(spec, _)| spec.is_trained() && spec.name.starts_with(network))
                .map(|(_, (id, _))| id)
                .collect()
        })
    }

    fn run(&self, part: Part, input: Tensor<4>, pass: &mut Pass) -> Flow<Tensor<4>> {
        let output = self.network.run(part, input.permute([0, 2, 3, 1]).unsqueeze_dim(1), 3, pass)?;
        Ok(output.squeeze_dim::<4>(1).permute([0, 3, 1, 2]))
    }
}

/// The point-voxel classifier as a Burn module, on the fused kernels. [`PvcnnConfig`](super::PvcnnConfig) makes one afresh.
///
/// ```
/// use burn::tensor::{Device, Distribution, Tensor};
/// use leanburn::models::PvcnnConfig;
///
/// let device = Device::flex();
/// let classifier = PvcnnConfig::new().init(&device);
/// let logits = classifier.forward(Tensor::random([2, 500, 13], Distribution::Default, &device));
/// assert_eq!(logits.dims(), [2, 500, 5]);
/// ```
#[derive(Module, Debug)]
pub struct Pvcnn {
    pub(super) network: Network,
}

impl Pvcnn {
    /// From a `.safetensors`, `.bpk`, `.npz` or `.pt` file. One that leanburn did not write must have the default sizes.
    ///
    /// # Errors
    /// If the file cannot be read, or does not hold exactly this model's tensors.
    pub fn load(
        path: impl AsRef<Path>,
        device: &Device,
    ) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        Ok(Self { network: Network::load(path.as_ref(), device, pvcnn::Config::read)? })
    }

    /// Blocks `[blocks, points, inputs]` to logits `[blocks, points, classes]`, in eval mode. A point's first three inputs
    /// are its position in the block, from 0 to 1.
    ///
    /// # Panics
    /// If an axis is empty, or the inputs are not the model's.
    pub fn forward(&self, blocks: Tensor<3>) -> Tensor<3> {
        Pass::infallible(|pass| self.forward_in(blocks, pass))
    }

    /// [`forward`](Self::forward) in any pass, for training.
    ///
    /// # Errors
    /// If the pass was run only for a norm's statistics. Hand that on with `?`.
    pub fn forward_in(&self, blocks: Tensor<3>, pass: &mut Pass) -> Flow<Tensor<3>> {
        Ok(self.network.run(Part::Whole, blocks.unsqueeze_dims(&[1, 2]), 2, pass)?.flatten(0, 2))
    }
}

/// A graph's tensors, in the graph's order. Burn's records name them by these fields, which therefore stay.
#[derive(Module, Debug)]
pub(super) struct Network {
    units: Vec<Unit>,
    #[module(skip)]
    graph: Arc<Graph>,
}

/// A convolution, and any norm after it.
#[derive(Module, Debug)]
struct Unit {
    /// Flat, in PyTorch's order.
    weight: Param<Tensor<1>>,
    bias: Option<Param<Tensor<1>>>,
    norm: Option<BatchNorm>,
}

impl Network {
    /// From a weights file, with the settings that it carries or else the defaults.
    fn load<A: Architecture>(
        path: &Path,
        device: &Device,
        read: fn(&mut Settings) -> Result<A>,
    ) -> Result<Self> {
        let architecture = read(&mut stored::carried_settings(path)?.unwrap_or_default())?;
        let mut model = Model::of(&architecture, 0, device);
        stored::load(&mut model, path, Part::Whole)?;
        Ok(Self::holding(&model, device))
    }

    /// With the model's values.
    pub(super) fn holding(model: &Model, device: &Device) -> Self {
        let graph = model.graph().clone();
        let (mut units, mut first) = (Vec::<Unit>::new(), 0);
        for layer in graph.tensors.chunk_by(|a, b| a.layer() == b.layer()) {
            let node = graph.nodes.iter().find(|node| node.tensors.first() == Some(&first));
            let mut zeros = layer.iter().map(|spec| Param::from_tensor(Tensor::zeros([spec.len()], device)));
            match (node.map(|node| &node.op), units.last_mut()) {
                (Some(Op::Norm(norm)), Some(unit)) => {
                    unit.norm = Some(BatchNorm::new(norm.channels, device).with_epsilon(norm.epsilon));
                }
                _ => units.extend(zeros.next().map(|weight| Unit { weight, bias: zeros.next(), norm: None })),
            }
            first += layer.len();
        }
        state::filled(&Self { units, graph }, &mut model.tensors().into_iter().map(|(_, tensor)| tensor))
    }

    /// Flat, in the graph's order.
    fn tensors(&self) -> Vec<(ParamId, Tensor<1>)> {
        struct Collector(Vec<(ParamId, Tensor<1>)>);

        impl ModuleVisitor for Collector {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0.push((param.id, param.val().flatten(0, D - 1)));
            }
        }

        let mut tensors = Collector(Vec::new());
        self.visit(&mut tensors);
        tensors.0
    }

    /// A sample of `input` has `axes` axes.
    fn run(&self, part: Part, input: Tensor<5>, axes: usize, pass: &mut Pass) -> Flow<Tensor<5>> {
        let tensors: Vec<_> = self.tensors().into_iter().map(|(_, tensor)| tensor).collect();
        let norms: Vec<_> = self.units.iter().flat_map(|unit| &unit.norm).collect();
        whole::fused_output(
            &self.graph,
            self.graph.output(part.name()),
            &tensors,
            (input, axes),
            |node, raw, axes| {
                // Each norm has one counter, as its last tensor.
                let earlier =
                    self.graph.tensors[..node.tensors[0]].iter().filter(|spec| spec.role == Role::Counter);
                norms[earlier.count()].of_channels_last(raw, axes - 1, pass)
            },
        )
    }
}
