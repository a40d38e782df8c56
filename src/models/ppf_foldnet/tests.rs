use std::ops::Range;

use burn::tensor::activation::relu;
use burn::tensor::{DType, Device, Tensor, TensorData};

use super::*;
use crate::chunk::Split;
use crate::data::Synthetic;
use crate::graph::{Graph, SquaredError, TensorSpec, whole};
use crate::models::state::State;
use crate::random::{Key, Purpose};
use crate::schedule::plan::Storage;
use crate::schedule::{Executor, Scheduler, Setting, StepState, Target};
use crate::testing::{assert_close, relative_error, uniform, values};

const SHAPE: [usize; 3] = [5, 80, FEATURES];
/// What each value of a codeword is to be.
const TARGET: f32 = 0.3;

fn config() -> Config {
    Config { hidden: 32, ..Config::read(&mut Settings::default()).unwrap() }
}

#[test]
fn the_burn_module_computes_what_the_graph_does() {
    for final_relu in [false, true] {
        let (config, device) = (Config { grid: 7, final_relu, ..config() }, Device::flex());
        let mut model = Model::of(&config, 3, &device);
        model.edit(&mut |entry, tensor| {
            let shifts = uniform(entry.name.len() as u64, tensor.len());
            tensor.iter_mut().zip(shifts).for_each(|(value, shift)| *value += 0.02 * shift);
        });
        let source = Synthetic::new(&config.schema(Work::Score), vec![SHAPE[1..].into()], SHAPE[0], 0);
        let mut batch =
            Batch::begun(&source, SHAPE[0], 1, &Plan::lean(Strategy::Plain, SHAPE[0], 1), &device);
        let module = PpfFoldNet::holding(&config, &model, &device);
        let codewords = module.encode(batch.load(0..SHAPE[0]).unwrap());
        let found = [values(codewords.clone()), values(module.decode(codewords))];
        for (found, part) in found.iter().zip([Part::Encoder, Part::Whole]) {
            let expected = model.infer(part, &mut batch, 0..SHAPE[0], Strategy::Plain).unwrap();
            assert_close(found, &values(expected), 1e-5, part.name());
        }
    }
}

/// From an index and a value between 0 and 1 to an input.
type Change = fn(usize, f32) -> f32;

fn patches(seed: u64, change: Change) -> Tensor<3> {
    let draws = uniform(seed, SHAPE.iter().product()).into_iter().enumerate();
    let values = draws.map(|(index, draw)| change(index, (draw + 1.0) / 2.0)).collect();
    Tensor::from_data(TensorData::new(values, SHAPE), &Device::flex())
}

/// The loss in f64, with the norms' initial weights. Each level has seven `tensors`.
fn exact_loss(tensors: &[Tensor<1>], patches: Tensor<3>) -> Tensor<1> {
    let linear = |first: usize, input: Tensor<3>| {
        let [weight, bias] = [first, first + 1].map(|place| tensors[place].clone().cast(DType::F64));
        input.matmul(weight.reshape([1, bias.dims()[0] as i64, -1]).transpose()) + bias.unsqueeze()
    };
    let mut levels = vec![patches.cast(DType::F64)];
    for level in 0..3 {
        let raw = linear(7 * level, levels[level].clone());
        let centred = raw.clone() - raw.mean_dim(1).mean_dim(0);
        levels.push(relu(centred.clone() / (centred.square().mean_dim(1).mean_dim(0) + 1e-5).sqrt()));
    }
    levels.push(levels[3].clone().max_dim(1).repeat_dim(1, SHAPE[1]));
    let hidden = relu(linear(21, Tensor::cat(levels[1..].into(), 2)));
    (relu(linear(23, hidden)).max_dim(1) - TARGET).square().mean()
}

/// Those of the levels' weights: in f64, by `plain`, and by `fused` in chunks.
fn level_gradients(seed: u64, patches: &Tensor<3>) -> [Vec<f32>; 3] {
    let (config, mut graph, device) = (config(), Graph::default(), Device::flex());
    let [input, target] = [0, 1].map(|array| graph.input(array));
    let codewords = config.encode(&mut graph, input);
    graph.add_loss("", SquaredError, &[codewords, target]);
    let (key, end, weights) = (Key::new(seed, Purpose::Weights), graph.loss(""), [0, 7, 14]);
    let initial = |spec: &TensorSpec| Tensor::<1>::from_floats(&spec.initial_values(key)[..], &device);
    let mut state = StepState::new(graph.tensors.iter().map(initial).collect());
    let shapes = [SHAPE[1..].to_vec(), vec![1, config.codeword]];
    let load = |array: usize, samples: Range<usize>| match array {
        0 => patches.clone().slice_dim(0, samples),
        _ => Tensor::full([samples.len(), 1, config.codeword], TARGET, &device),
    };

    let by_autodiff = |loss: &dyn Fn(&[Tensor<1>]) -> Tensor<1>| {
        let leaves: Vec<_> =
            state.tensors.iter().map(|tensor| tensor.clone().autodiff().require_grad()).collect();
        let found = loss(&leaves).backward();
        weights.iter().flat_map(|&place| values(leaves[place].grad(&found).unwrap())).collect()
    };
    let exact = by_autodiff(&|leaves| exact_loss(leaves, patches.clone()));
    let whole_batch = |array| Ok(load(array, 0..SHAPE[0]).unsqueeze_dims(&[1, 2]));
    let plain = by_autodiff(&|leaves| {
        whole::loss(&graph, end, leaves, (SHAPE[0], &shapes), key, whole_batch).unwrap().0
    });

    let (split, kernels) = (Split::by_samples(SHAPE[0], 2), Plan::lean(Strategy::Fused, 2, 1).kernels(false));
    let target = Target { loss: end, trained: "", follows_another: false, shares_outputs: false };
    let (schedule, _) =
        Scheduler::new(graph).training(target, Setting { shapes: &shapes, split, kernels }, Storage::REPLAY);
    let load = &mut |array, samples, _| Ok(load(array, samples).flatten(0, 2));
    Executor::new(&schedule, &mut state, split, load, None).loss().unwrap();
    [exact, plain, weights.iter().flat_map(|&place| values(state.gradients[place].take().unwrap())).collect()]
}

#[test]
fn plain_and_fused_gradients_are_accurate_on_heavy_tailed_input() {
    let cases: [(&str, f64, Change); 4] = [
        ("one value of 1e3", 3e-5, |index, value| if index == 804 { 1e3 } else { value }),
        ("one value of 1e5", 1e-3, |index, value| if index == 804 { 1e5 } else { value }),
        ("a power law", 3e-5, |_, value| (value + 1e-3).powi(-2)),
        ("one distant patch", 1e-4, |index, value| if index < 320 { value + 100.0 } else { value }),
    ];
    for (name, tolerance, change) in cases {
        let errors = [0, 1, 2, 3, 4].map(|seed| {
            let [exact, found @ ..] = level_gradients(seed, &patches(seed, change));
            found.map(|found| relative_error(&found, &exact))
        });
        assert!(errors.as_flattened().iter().all(|error| error.is_finite()), "{name}: {errors:?}");
        // The median, since in either strategy a near-tie of a ReLU or a max may fall the other way.
        for strategy in [0, 1] {
            let mut own = errors.map(|both| both[strategy]);
            own.sort_by(f64::total_cmp);
            assert!(own[2] < tolerance, "{name}: plain and fused are off by {errors:?}");
        }
    }
}
