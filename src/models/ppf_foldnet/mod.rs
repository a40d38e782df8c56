//! PPF-FoldNet (Deng, Birdal and Ilic 2018): an autoencoder of patches of point-pair features.

mod config;
mod contrast;
mod decoder;
mod dry_run;
mod encoder;
mod onnx;
mod preview;

use std::ops::Range;
use std::path::Path;

use burn::module::{Module, Param};
use burn::nn::Linear;
use burn::tensor::{Device, Tensor, TensorData};
pub(super) use config::Config;
use config::Loss;
use decoder::Decoder;
use encoder::Encoder;

use super::state::{Layout, StateDict};
use super::{Model, Part, Step, Update, stored};
use crate::chunk::{self, Chunks, Flow, Pass, Split};
use crate::data::Batch;
use crate::error::Result;
use crate::ops::chamfer;
use crate::ops::point_mlp::{PointLayer, small_linear};
use crate::random::{Key, Purpose};
use crate::schedule::plan::Strategy;

/// PPF-FoldNet as a Burn module, with 1,017,096 parameters at its default sizes.
///
/// It runs on the fused kernels. [`PpfFoldNetConfig`](super::PpfFoldNetConfig) makes one afresh.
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
    /// Of the contrastive loss, if that is its loss.
    #[module(skip)]
    temperature: Option<f64>,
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
        let path = path.as_ref();
        let mut settings = stored::carried_settings(path)?.unwrap_or_default();
        let mut model = Self::new(&Config::read(&mut settings)?, 0, device);
        stored::load(&mut model, path, Part::Whole)?;
        Ok(model)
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
        self.encoder.forward(patches, Strategy::Fused, pass)
    }

    /// Codewords `[patches, codeword]` to reconstructions `[patches, grid², 4]`.
    ///
    /// # Panics
    /// If there is no codeword, or the last axis is not `model.codeword`.
    pub fn decode(&self, codewords: Tensor<2>) -> Tensor<3> {
        self.decoder.forward(codewords, Strategy::Fused)
    }

    pub(super) fn new(config: &Config, seed: u64, device: &Device) -> Self {
        let start = Start { key: Key::new(seed, Purpose::Weights), device };
        Self {
            encoder: Encoder::new(config, &start),
            decoder: Decoder::new(config, &start),
            temperature: (config.loss == Loss::Contrastive).then_some(config.temperature),
        }
    }

    /// The sum of these patches' Chamfer distances to their reconstructions.
    fn summed_loss(&self, patches: Tensor<3>, strategy: Strategy, pass: &mut Pass) -> Flow<Tensor<1>> {
        let rebuilt = self.decoder.forward(self.encoder.forward(patches.clone(), strategy, pass)?, strategy);
        let distance = if strategy == Strategy::Fused { chamfer::fused } else { chamfer::reference };
        Ok(distance(rebuilt, patches).sum())
    }
}

impl StateDict for PpfFoldNet {
    fn pytorch_name(&self, path: &[String]) -> (String, Layout) {
        let weight_is = |tensor: &str, layout| if tensor == "weight" { layout } else { Layout::Same };
        match path.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["encoder", list @ ("conv" | "bn"), index, tensor] => {
                let layout = match list {
                    "conv" => weight_is(tensor, Layout::Pointwise),
                    _ if tensor == "num_batches_tracked" => Layout::Counter,
                    _ => Layout::Same,
                };
                (format!("encoder.{list}{}.{tensor}", number(index) + 1), layout)
            }
            // PyTorch's `Sequential` counts the ReLUs too.
            ["decoder", fold, index, tensor] => (
                format!("decoder.{fold}.{}.{tensor}", 2 * number(index)),
                weight_is(tensor, Layout::Pointwise),
            ),
            _ => (path.join("."), weight_is(&path[path.len() - 1], Layout::Linear)),
        }
    }
}

fn number(index: &str) -> usize {
    index.parse().expect("Burn names a list's items by number")
}

impl Model for PpfFoldNet {
    fn differentiate(&self, batch: &mut Batch, Step { strategy, dropout, .. }: Step) -> Result<Update> {
        let split = Split { is_whole: strategy == Strategy::Plain, ..batch.split }.shared(batch.split.share);
        let chunks = Chunks::declared(split, self.encoder.levels(), dropout.bits());
        let outcome = match self.temperature {
            Some(temperature) => chunks.outputs(
                self,
                |model, samples, pass| model.encoder.forward(batch.load(samples)?, strategy, pass),
                |all| contrast::loss(all, temperature),
            ),
            None => chunks.sum(self, |model, samples, pass| {
                Ok(model.summed_loss(batch.load(samples)?, strategy, pass)? / split.samples as f64)
            }),
        };
        Ok(Update { outcome: outcome?, buffers: Default::default() })
    }

    fn score(&self, batch: &mut Batch, strategy: Strategy) -> Result<(f64, f64)> {
        let split = batch.split;
        if let Some(temperature) = self.temperature {
            return Ok((
                contrast::loss(contrast::codewords(self, batch, strategy)?, temperature).into_scalar(),
                split.samples as f64,
            ));
        }
        let sum = chunk::evaluate(self, split, |model, samples, pass| {
            model.summed_loss(batch.load(samples)?, strategy, pass)
        })?;
        Ok((sum / split.samples as f64, split.samples as f64))
    }

    fn infer(
        &self,
        part: Part,
        batch: &mut Batch,
        samples: Range<usize>,
        strategy: Strategy,
    ) -> Result<Tensor<2>> {
        let (model, patches) = (self.valid(), batch.load(samples)?);
        let codewords = Pass::infallible(|pass| model.encoder.forward(patches, strategy, pass));
        Ok(match part {
            Part::Encoder => codewords,
            _ => model.decoder.forward(codewords, strategy).flatten(1, 2),
        })
    }
}

/// Draws initial weights.
struct Start<'a> {
    key: Key,
    device: &'a Device,
}

impl Start<'_> {
    /// He's scale times `gain`. With PyTorch's default scale, a short run learns only the mean patch.
    fn linear(&self, name: &str, inputs: usize, outputs: usize, gain: f32) -> Linear {
        let draw = |purpose: usize, count: usize, bound: f32| {
            let key = self.key.with_name(name).with(purpose);
            (0..count).map(|index| bound * (2.0 * key.with(index).unit() - 1.0)).collect::<Vec<_>>()
        };
        let weight = TensorData::new(
            draw(0, inputs * outputs, gain * (6.0 / inputs as f32).sqrt()),
            [inputs, outputs],
        );
        let bias = TensorData::new(draw(1, outputs, gain / (inputs as f32).sqrt()), [outputs]);
        Linear {
            weight: Param::from_data(weight, self.device),
            bias: Some(Param::from_data(bias, self.device)),
        }
    }
}

/// What keys the initial weights of the layer at `index` of a chain: its width, and how often that came before.
fn width_key(widths: &[usize], index: usize) -> String {
    match widths[..index].iter().filter(|&&earlier| earlier == widths[index]).count() {
        0 => widths[index].to_string(),
        repeats => format!("{}.{repeats}", widths[index]),
    }
}

/// `[1, outputs]`.
fn bias(layer: &Linear) -> Tensor<2> {
    layer.bias.as_ref().expect("every layer here has a bias").val().unsqueeze()
}

fn point_layer(layer: &Linear, relu: bool) -> PointLayer {
    PointLayer { weight: layer.weight.val(), bias: bias(layer), reads: 1, relu }
}

/// A layer that reads each point's own inputs and, in the weight's rows `shared_rows`, a vector
/// `[patches, _]` that all points of a patch share. The vector becomes a bias for each patch.
fn with_shared_input(
    layer: &Linear,
    shared: Tensor<2>,
    shared_rows: Range<usize>,
    reads: usize,
) -> PointLayer {
    let weight = layer.weight.val();
    let own_rows =
        if shared_rows.start == 0 { shared_rows.end..weight.dims()[0] } else { 0..shared_rows.start };
    let bias = small_linear(shared, weight.clone().slice_dim(0, shared_rows), bias(layer));
    PointLayer { weight: weight.slice_dim(0, own_rows), bias, reads, relu: true }
}
