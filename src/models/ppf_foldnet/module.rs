//! The model as a Burn module, for use in other programs. Burn's records name its tensors by its fields, which
//! therefore stay.

use std::ops::Range;
use std::path::Path;

use burn::module::{Module, Param};
use burn::nn::Linear;
use burn::tensor::{Device, Tensor, TensorData};

use super::Config;
use super::network::{FLAT, sheet_points};
use crate::chunk::{BatchNorm, Flow, Pass};
use crate::models::state::{self, State};
use crate::models::{Model, Part, stored};
use crate::nn::push_normalised;
use crate::ops::point_mlp::{PointLayer, point_mlp, point_mlp_max, small_linear};

/// PPF-FoldNet as a Burn module, with 1,017,096 parameters at its default sizes.
///
/// It runs on the fused kernels. [`PpfFoldNetConfig`](crate::models::PpfFoldNetConfig) makes one afresh.
///
/// ```no_run
/// use burn::tensor::{Device, Tensor};
/// use leanburn::models::PpfFoldNet;
///
/// let device = Device::flex();
/// let model = PpfFoldNet::load("runs/pointcloud/model.safetensors", &device)?;
/// let codewords = model.encode(Tensor::zeros([8, 1024, 4], &device));
/// assert_eq!(codewords.dims(), [8, 512]);
/// # Ok::<(), Box<dyn std::error::Error + Send + Sync>>(())
/// ```
#[derive(Module, Debug)]
pub struct PpfFoldNet {
    encoder: Encoder,
    decoder: Decoder,
}

#[derive(Module, Debug)]
struct Encoder {
    conv: Vec<Linear>,
    bn: Vec<BatchNorm>,
    fc1: Linear,
    fc2: Linear,
}

#[derive(Module, Debug)]
struct Decoder {
    mlp1: Vec<Linear>,
    mlp2: Vec<Linear>,
    grid: usize,
    final_relu: bool,
}

impl PpfFoldNet {
    /// From a `.safetensors`, `.bpk`, `.npz` or `.pt` file. One that leanburn did not write must have the default sizes.
    ///
    /// # Errors
    /// If the file cannot be read, or does not hold exactly this model's tensors.
    pub fn load(
        path: impl AsRef<Path>,
        device: &Device,
    ) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let config = Config::read(&mut stored::carried_settings(path.as_ref())?.unwrap_or_default())?;
        let mut model = Model::of(&config, 0, device);
        stored::load(&mut model, path.as_ref(), Part::Whole)?;
        Ok(Self::holding(&config, &model, device))
    }

    /// Patches `[patches, points, 4]` to codewords `[patches, codeword]`. `model.codeword` is 512 by default. In eval mode.
    ///
    /// # Panics
    /// If an axis is empty, or the last is not 4.
    pub fn encode(&self, patches: Tensor<3>) -> Tensor<2> {
        Pass::infallible(|pass| self.encode_in(patches, pass))
    }

    /// [`encode`](Self::encode) in any pass, for training.
    ///
    /// # Errors
    /// If the pass was run only for a norm's statistics. Hand that on with `?`.
    pub fn encode_in(&self, patches: Tensor<3>, pass: &mut Pass) -> Flow<Tensor<2>> {
        let (Encoder { conv, bn, fc1, fc2 }, mut layers) = (&self.encoder, Vec::new());
        for (conv, norm) in conv.iter().zip(bn) {
            push_normalised(&mut layers, point_layer(conv, true), norm, &patches, pass)?;
        }
        let (pooled, joined) = (point_mlp_max(patches.clone(), &layers), fc1.weight.dims()[0]);
        let pooled_inputs = joined - pooled.dims()[1]..joined;
        layers.extend([with_shared_input(fc1, pooled, pooled_inputs, conv.len()), point_layer(fc2, true)]);
        Ok(point_mlp_max(patches, &layers))
    }

    /// Codewords `[patches, codeword]` to reconstructions `[patches, grid², 4]`.
    ///
    /// # Panics
    /// If there is no codeword, or the last axis is not `model.codeword`.
    pub fn decode(&self, codewords: Tensor<2>) -> Tensor<3> {
        let (Decoder { mlp1, mlp2, grid, final_relu }, [patches, width]) = (&self.decoder, codewords.dims());
        let flat = TensorData::new(sheet_points(*grid), [1, grid * grid, FLAT]);
        let mut sheet = Tensor::<3>::from_data(flat, &codewords.device().without_autodiff()).expand([
            patches,
            grid * grid,
            FLAT,
        ]);
        for fold in [mlp1, mlp2] {
            let mut layers = vec![with_shared_input(&fold[0], codewords.clone(), 0..width, 1)];
            for (index, layer) in fold.iter().enumerate().skip(1) {
                layers.push(point_layer(layer, *final_relu || index + 1 < fold.len()));
            }
            sheet = point_mlp(sheet, &layers);
        }
        sheet
    }

    /// With the values of a `model` of this `config`.
    pub(in crate::models) fn holding(config: &Config, model: &Model, device: &Device) -> Self {
        let tensors = &mut model.tensors().into_iter().map(|(_, tensor)| tensor);
        let level = |&width: &usize| {
            (next_linear(tensors, device), state::filled(&BatchNorm::new(width, device), tensors))
        };
        let (conv, bn) = config.encoder.iter().map(level).unzip();
        let [fc1, fc2] = [(); 2].map(|()| next_linear(tensors, device));
        let [mlp1, mlp2] =
            [(); 2].map(|()| (0..=config.decoder.len()).map(|_| next_linear(tensors, device)).collect());
        Self {
            encoder: Encoder { conv, bn, fc1, fc2 },
            decoder: Decoder { mlp1, mlp2, grid: config.grid, final_relu: config.final_relu },
        }
    }
}

/// From the next two `tensors`: a flat weight in PyTorch's order, and a bias.
fn next_linear(tensors: &mut impl Iterator<Item = Tensor<1>>, device: &Device) -> Linear {
    let [weight, bias] = [(); 2].map(|()| tensors.next().expect("the graph has this layer"));
    let weight = weight.reshape([bias.dims()[0] as i64, -1]).transpose();
    Linear {
        weight: Param::from_data(weight.into_data(), device),
        bias: Some(Param::from_data(bias.into_data(), device)),
    }
}

fn point_layer(layer: &Linear, relu: bool) -> PointLayer {
    let bias = layer.bias.as_ref().expect("every layer here has a bias").val().unsqueeze();
    PointLayer { weight: layer.weight.val(), bias, reads: 1, relu }
}

/// A layer that reads each point's own inputs and, in the weight's rows `shared_rows`, a vector
/// `[patches, _]` that all points of a patch share. The vector becomes a bias for each patch.
fn with_shared_input(
    layer: &Linear,
    shared: Tensor<2>,
    shared_rows: Range<usize>,
    reads: usize,
) -> PointLayer {
    let PointLayer { weight, bias, .. } = point_layer(layer, true);
    let own_rows =
        if shared_rows.start == 0 { shared_rows.end..weight.dims()[0] } else { 0..shared_rows.start };
    let bias = small_linear(shared, weight.clone().slice_dim(0, shared_rows), bias);
    PointLayer { weight: weight.slice_dim(0, own_rows), bias, reads, relu: true }
}
