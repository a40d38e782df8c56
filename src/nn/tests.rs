//! Each module against Burn's own ops, in a plain loop, in chunks and in stages.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::tensor::activation::{leaky_relu, relu};
use burn::tensor::module::conv3d;
use burn::tensor::ops::ConvOptions;
use burn::tensor::{Device, Tensor, TensorData};
use proptest::prelude::*;

use super::*;
use crate::chunk::{Chunks, Flow, Pass};
use crate::models::{DcganConfig, PpfFoldNetConfig, PvcnnConfig, VoxelBlockConfig};
use crate::testing::{assert_close, uniform, values};

const SAMPLES: usize = 5;

fn device() -> Device {
    Device::flex().autodiff()
}

/// Later samples lie further out, so statistics taken per chunk are wrong.
fn batch<const D: usize>(seed: u64, shape: [usize; D]) -> Tensor<D> {
    let len: usize = shape.iter().product();
    let draws = uniform(seed, len)
        .into_iter()
        .zip(0..)
        .map(|(draw, index)| 0.25 * (draw + 1.0) + 0.5 * index as f32 / len as f32);
    Tensor::from_data(TensorData::new(draws.collect(), shape), &device())
}

/// Burn's own generator is shared with the other tests.
fn with_seeded_weights<M: Module>(module: M, seed: u64) -> M {
    struct Seeder(u64);

    impl ModuleMapper for Seeder {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            self.0 = self.0.wrapping_add(1);
            let drawn = TensorData::new(uniform(self.0, param.shape().num_elements()), param.dims());
            if param.is_require_grad() {
                param.map(|_| Tensor::from_data(drawn, &device()).require_grad())
            } else {
                param
            }
        }
    }

    module.map(&mut Seeder(seed))
}

/// All of a module's gradients in a row.
fn flat(module: &impl Module, given: GradientsParams) -> Vec<f32> {
    struct Collector(GradientsParams, Vec<f32>);

    impl ModuleVisitor for Collector {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.1.extend(self.0.get::<D>(param.id).into_iter().flat_map(values));
        }
    }

    let mut collector = Collector(given, Vec::new());
    module.visit(&mut collector);
    assert!(collector.1.iter().any(|&value| value != 0.0));
    collector.1
}

fn loss<const D: usize>(output: Tensor<D>) -> Tensor<1> {
    (output - 0.3).square().mean()
}

type Forward<'a, M, const I: usize, const O: usize> = &'a dyn Fn(&M, Tensor<I>, &mut Pass) -> Flow<Tensor<O>>;

/// The gradients of `fused` in a plain loop, in chunks and in a stage all equal those of `reference` in a plain loop.
fn check<M: Module, const I: usize, const O: usize>(
    module: &M,
    input: Tensor<I>,
    fused: Forward<M, I, O>,
    reference: Forward<M, I, O>,
) {
    let [whole, expected] = [fused, reference].map(|forward| {
        let output = Pass::train(|pass| forward(module, input.clone(), pass)).unwrap();
        (values(output.clone()), flat(module, GradientsParams::from_grads(loss(output).backward(), module)))
    });
    assert_close(&whole.0, &expected.0, 1e-4, "output");
    let (chunks, load) = (Chunks::new(SAMPLES, 2), |samples| input.clone().slice_dim(0, samples));
    let chunked = chunks.mean(module, |module, samples, pass| Ok(loss(fused(module, load(samples), pass)?)));
    let staged = chunks
        .stages(module, |samples| Ok(load(samples)))
        .then(fused)
        .mean(|_, output, _, _| Ok(loss(output)));
    let [chunked, staged] = [chunked, staged].map(|outcome| flat(module, outcome.unwrap().finish(module)));
    for (found, what) in [(whole.1, "a plain loop"), (chunked, "chunks"), (staged, "a stage")] {
        assert_close(&found, &expected.1, 1e-3, what);
    }
}

/// Two blocks, the second with the first's output as its skip.
fn check_blocks<const D: usize>(config: &ConvBlockConfig, input: [usize; D], seed: u64) {
    let second = ConvBlockConfig { channels: [config.channels[1]; 2], stride: 1, ..config.clone() };
    let blocks = with_seeded_weights(vec![config.init::<D>(&device()), second.init(&device())], seed);
    let normalised = |block: &ConvBlock<D>, input: Tensor<D>, stride: usize, pass: &mut Pass| {
        let widen = |tensor: Tensor<D>| {
            let dims = tensor.dims();
            tensor.reshape(std::array::from_fn::<_, 5, _>(|axis| dims.get(axis).copied().unwrap_or(1)))
        };
        let padding =
            [0, 1, 2].map(|axis| config.kernel.get(axis).map_or(0, |kernel| kernel / 2 * config.dilation));
        let options = ConvOptions::new([stride; 3], padding, [config.dilation; 3], 1);
        let raw =
            conv3d(widen(input), widen(block.weight.val()), block.bias.as_ref().map(Param::val), options);
        let raw = raw.clone().reshape(std::array::from_fn::<_, D, _>(|axis| raw.dims()[axis]));
        block.norm.iter().try_fold(raw, |raw, norm| norm.forward(raw, pass))
    };
    check(
        &blocks,
        batch(seed, input),
        &|blocks, input, pass| {
            let hidden = blocks[0].forward(input, pass)?;
            blocks[1].forward_residual(hidden.clone(), hidden, pass)
        },
        &|blocks, input, pass| {
            let hidden = leaky_relu(normalised(&blocks[0], input, config.stride, pass)?, config.slope.into());
            Ok(leaky_relu(normalised(&blocks[1], hidden.clone(), 1, pass)? + hidden, config.slope.into()))
        },
    );
}

proptest! {
    #![proptest_config(crate::testing::seeded_cases(12))]

    #[test]
    fn conv_blocks_equal_burns_own_layers(
        (axes, side, channels) in (1..=3usize, 4..7usize, [1..12usize, 2..12usize]),
        (kernel, stride, dilation) in (prop_oneof![Just(1usize), Just(3)], 1..3usize, 1..3usize),
        (norm, slope, seed) in (any::<bool>(), prop_oneof![Just(0f32), Just(0.2), Just(1.0)], any::<u64>()),
    ) {
        let config = ConvBlockConfig { stride, dilation, norm, slope, ..ConvBlockConfig::new(channels, vec![kernel; axes]) };
        match axes {
            1 => check_blocks(&config, [SAMPLES, channels[0], side], seed),
            2 => check_blocks(&config, [SAMPLES, channels[0], side, 5], seed),
            _ => check_blocks(&config, [SAMPLES, channels[0], 3, side, 4], seed),
        }
    }

    #[test]
    fn the_point_mlp_equals_burns_own_layers(
        (points, widths) in (2..9usize, prop::collection::vec(6..12usize, 1..4)),
        (norm, final_relu, has_max, seed) in any::<(bool, bool, bool, u64)>(),
    ) {
        let mlp = with_seeded_weights(PointMlpConfig { norm, final_relu, ..PointMlpConfig::new(3, widths) }.init(&device()), seed);
        check(
            &mlp,
            batch(seed, [SAMPLES, points, 3]),
            &|mlp, points, pass| if has_max { Ok(mlp.forward_max(points, pass)?.unsqueeze_dim(1)) } else { mlp.forward(points, pass) },
            &|mlp, mut rows, pass| {
                for (index, layer) in mlp.layers.iter().enumerate() {
                    rows = layer.forward(rows);
                    rows = mlp.norms.get(index).into_iter().try_fold(rows.swap_dims(1, 2), |rows, norm| norm.forward(rows, pass))?.swap_dims(1, 2);
                    rows = if final_relu || index + 1 < mlp.layers.len() { relu(rows) } else { rows };
                }
                Ok(if has_max { rows.max_dim(1) } else { rows })
            },
        );
    }
}

#[test]
fn the_zoos_modules_train_afresh_in_chunks_as_in_a_plain_loop() {
    let block = with_seeded_weights(VoxelBlockConfig::new(2, 3).init(&device()), 1);
    let forward = |block: &crate::models::VoxelBlock, grids, pass: &mut Pass| block.forward_in(grids, pass);
    check(&block, batch(0, [SAMPLES, 2, 3, 4, 5]), &forward, &forward);

    let gan =
        with_seeded_weights(DcganConfig::new().with_size(16).with_width(2).with_latent(3).init(&device()), 1);
    let forward = |gan: &crate::models::Dcgan, noise, pass: &mut Pass| {
        gan.discriminate_in(gan.generate_in(noise, pass)?, pass)
    };
    check(&gan, batch(0, [SAMPLES, 3, 1, 1]), &forward, &forward);
    assert_eq!(gan.parameters().map(|ids| ids.len()), [7, 5]);

    let config = PvcnnConfig::new().with_widths(vec![4]).with_resolutions(vec![3]).with_hidden(4);
    let forward = |model: &crate::models::Pvcnn, blocks, pass: &mut Pass| model.forward_in(blocks, pass);
    check(&with_seeded_weights(config.init(&device()), 1), batch(0, [SAMPLES, 9, 13]), &forward, &forward);

    let config =
        PpfFoldNetConfig::new().with_encoder(vec![4, 5]).with_hidden(6).with_codeword(7).with_grid(2);
    let forward = |model: &crate::models::PpfFoldNet, patches, pass: &mut Pass| {
        Ok(model.decode(model.encode_in(patches, pass)?))
    };
    check(
        &with_seeded_weights(config.with_decoder(vec![5]).init(&device()), 1),
        batch(0, [SAMPLES, 9, 4]),
        &forward,
        &forward,
    );
}

#[test]
fn a_plain_loop_updates_the_running_statistics_at_once() {
    let block: ConvBlock1d =
        with_seeded_weights(ConvBlockConfig::new([1, 2], vec![1]).with_slope(1.0).init(&device()), 1);
    let input = batch(0, [SAMPLES, 1, 400]);
    let train = || values(Pass::train(|pass| block.forward(input.clone(), pass)).unwrap());
    let trained = train();
    (0..200).for_each(|_| drop(train()));
    assert_close(
        &values(Pass::eval(|pass| block.forward(input.clone(), pass)).unwrap()),
        &trained,
        1e-3,
        "eval mode",
    );
}

#[test]
#[should_panic(expected = "model.kernel")]
fn a_config_out_of_range_is_refused_by_its_key() {
    VoxelBlockConfig::new(2, 2).with_kernel(4).init(&device());
}
