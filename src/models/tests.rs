//! What holds for every model of the zoo.

use std::path::Path;

use super::state::{State, values};
use super::*;
use crate::data::Synthetic;
use crate::formats::weights::Note;
use crate::schedule::plan::Storage;
use crate::schedule::planner::Job;
use crate::testing::{assert_close, relative_error, with_threads};
use crate::train::{RunConfig, Session, Workload};

/// Small, ragged settings and a batch's shape. A model without a line here fails every test.
fn cases() -> impl Iterator<Item = (RunConfig, Vec<usize>)> {
    let of_kind = |kind: &Kind| {
        match kind.name {
            "ppf-foldnet" => [
                ("hidden = 50\ngrid = 5", vec![7, 41, 4]),
                ("encoder = [9, 9]\nhidden = 16\ncodeword = 21\ndecoder = [40, 23, 4]\ngrid = 3\nfinal_relu = true", vec![5, 150, 4]),
            ],
            "voxel-block" => [
                ("in_channels = 5\nout_channels = 19", vec![2, 5, 7, 6, 9]),
                ("in_channels = 3\nout_channels = 2\nkernel = 5", vec![1, 3, 8, 3, 5]),
            ],
            "pvcnn" => [
                ("widths = [5, 18]\nresolutions = [5, 2]\nhidden = 7", vec![5, 61, 13]),
                ("widths = [4]\nresolutions = [3]\nclasses = [0, 7]\nfeatures = []", vec![4, 30, 9]),
            ],
            "dcgan" => [
                ("size = 16\nwidth = 5\nlatent = 7", vec![7, 1, 16, 16]),
                ("size = 32\nchannels = 3\nwidth = 3\nlatent = 20", vec![5, 3, 32, 32]),
            ],
            "resnet" => [
                ("width = 3\nclasses = 4", vec![7, 3, 70, 47]),
                ("width = 2\nclasses = 1\nloss = \"binary-cross-entropy\"", vec![5, 3, 65, 67]),
            ],
            "unet" => [
                ("channels = 2\nwidth = 5\nlevels = 2", vec![3, 2, 8, 6, 10]),
                ("width = 3\nlevels = 3\nloss = \"cross-entropy\"", vec![2, 1, 12, 8, 8]),
            ],
            "pytorch" => [
                ("file = \"tests/cli/exported/images.pt2\"\nloss = \"cross-entropy\"", vec![7, 3, 21, 18]),
                ("file = \"tests/cli/exported/points.pt2\"\nloss = \"mse\"", vec![5, 3, 37]),
            ],
            other => panic!("add small settings for {other}"),
        }
        .map(|(keys, shape)| {
            // At the larger rate the two networks of a GAN swing, and rounding grows with every step.
            let lr = if kind.name == "dcgan" { 0.001 } else { 0.01 };
            let text =
                format!("[model]\nkind = \"{}\"\n{keys}\n[optimizer]\nkind = \"sgd\"\nlr = {lr}", kind.name);
            (RunConfig::read(Settings::from_text(Path::new("case"), &text).unwrap()).unwrap(), shape)
        })
    };
    Kind::ALL.iter().flat_map(of_kind)
}

#[derive(Debug, Default, PartialEq)]
struct Trace {
    losses: Vec<f64>,
    /// Of the first step, by tensor.
    gradients: Vec<(String, Vec<f64>)>,
    /// How far the steps moved the parameters.
    movement: Vec<f32>,
    statistics: Vec<f32>,
}

fn flat(model: &Model, is_trained: bool) -> Vec<f32> {
    let chosen =
        model.tensors().into_iter().filter(|(entry, _)| entry.is_trained == is_trained && entry.len() > 1);
    chosen.flat_map(|(_, tensor)| values(tensor)).collect()
}

fn train(config: &RunConfig, shape: &[usize], plan: Plan, steps: usize) -> Trace {
    with_threads(plan.threads, || {
        let mut session =
            Session::open(config, config.source(Some(shape), Work::Train).unwrap(), plan).unwrap();
        let (mut trace, start) = (Trace::default(), flat(session.model(), true));
        for step in 1..=steps {
            let stepped = session.step(step, &mut |model, update| {
                let entries = model.tensors().into_iter().filter(|(entry, _)| step == 1 && entry.is_trained);
                trace.gradients.extend(entries.filter_map(|(entry, _)| {
                    Some((entry.name, update.gradients.of(entry.id)?.values().to_vec()))
                }));
                Ok(())
            });
            trace.losses.extend(stepped.unwrap().objectives.iter().map(|objective| objective.0));
        }
        trace.movement =
            flat(session.model(), true).iter().zip(start).map(|(now, start)| now - start).collect();
        Trace { statistics: flat(session.model(), false), ..trace }
    })
}

/// What chunks count in a batch of this shape.
fn units(config: &RunConfig, shape: &[usize]) -> usize {
    Workload::new(config, &*config.source(Some(shape), Work::Train).unwrap(), Work::Train).units()
}

/// Nothing else has no gradient.
fn stands_before_a_norm(name: &str) -> bool {
    let layers = ["encoder.conv", "voxel_layers.0.", "voxel_layers.3."];
    let in_unet_block = (name.starts_with("down.") || name.starts_with("merge."))
        && (name.ends_with(".0.bias") || name.ends_with(".3.bias"));
    in_unet_block || name.ends_with("bias") && layers.iter().any(|layer| name.contains(layer))
}

fn chunked_plans(config: &RunConfig, batch: usize) -> impl Iterator<Item = Plan> + use<> {
    let kept_chunks = usize::from(config.model.kind == "ppf-foldnet");
    let kept = Storage::KEEP;
    let plans = move |strategy| {
        [(1, Storage::REPLAY), (3, Storage::REPLAY), (3, kept), (batch / 2 + 1, kept), (batch, kept)]
            .map(|(chunk, storage)| Plan { kept_chunks, storage, ..Plan::lean(strategy, chunk, 2) })
    };
    [Strategy::Chunked, Strategy::Fused].into_iter().flat_map(plans)
}

#[test]
fn strategies_agree_in_loss_gradients_and_statistics() {
    for (config, shape) in cases() {
        let expected = train(&config, &shape, Plan::lean(Strategy::Plain, units(&config, &shape), 2), 1);
        let size = |gradient: &[f64]| gradient.iter().map(|value| value * value).sum::<f64>().sqrt();
        let largest = expected.gradients.iter().map(|(_, gradient)| size(gradient)).fold(0.0, f64::max);
        for plan in chunked_plans(&config, units(&config, &shape)) {
            let found = train(&config, &shape, plan, 1);
            assert_close(&found.losses, &expected.losses, 1e-6, &format!("loss, {plan}"));
            assert_close(&found.statistics, &expected.statistics, 1e-6, &format!("statistics, {plan}"));
            for ((name, found), (_, expected)) in found.gradients.iter().zip(&expected.gradients) {
                if stands_before_a_norm(name) {
                    assert!(
                        size(found) < 1e-5 * largest,
                        "{name} stands before a norm, and has no gradient: {plan}"
                    );
                } else {
                    assert!(size(expected) > 1e-5 * largest, "{name} learns nothing");
                    assert_close(found, expected, 1e-4, &format!("{name}, {plan}"));
                }
            }
        }
    }
}

#[test]
fn the_contrastive_loss_is_exact_in_chunks_that_part_a_pair() {
    let text = "model = { hidden = 20, loss = \"contrastive\", temperature = 0.1 }\noptimizer.kind = \"sgd\"";
    let config = RunConfig::read(Settings::from_text(Path::new("case"), text).unwrap()).unwrap();
    let step = |plan| {
        let trace = train(&config, &[10, 33, 4], plan, 1);
        (trace.losses, trace.gradients.into_iter().flat_map(|(_, gradient)| gradient).collect::<Vec<_>>())
    };
    let expected = step(Plan::lean(Strategy::Plain, 10, 2));
    assert!(expected.1.iter().any(|&slope| slope != 0.0));
    for (plan, (loss, gradients)) in chunked_plans(&config, 10).map(|plan| (plan, step(plan))) {
        assert_close(&loss, &expected.0, 1e-6, &format!("loss, {plan}"));
        assert_close(&gradients, &expected.1, 1e-4, &format!("gradients, {plan}"));
    }
}

/// A ReLU at a near-tie may fall either way, on a seed that depends on the processor. A narrow ResNet then takes
/// another path: on a third of the seeds, in Burn's kernels as in ours. A fault would show on all seeds.
#[test]
fn strategies_agree_over_twenty_sgd_steps() {
    for (config, shape) in cases() {
        let mut tried = Vec::new();
        let seeds = if config.model.kind == "resnet" { 8 } else { 1 };
        let agrees_on_a_seed = (0..seeds).any(|seed| {
            let config = RunConfig { seed, ..config.clone() };
            let expected = train(&config, &shape, Plan::lean(Strategy::Plain, units(&config, &shape), 2), 20);
            [Strategy::Chunked, Strategy::Fused].into_iter().all(|strategy| {
                let found = train(&config, &shape, Plan::lean(strategy, 3, 2), 20);
                let errors @ [losses, statistics, weights] = [
                    relative_error(&found.losses, &expected.losses),
                    relative_error(&found.statistics, &expected.statistics),
                    relative_error(&found.movement, &expected.movement),
                ];
                tried.push((seed, strategy, errors));
                // In the other models such a tie only moves the weights, by about 1e-3.
                losses <= 1e-4 && statistics <= 1e-4 && weights <= 1e-2
            })
        });
        assert!(agrees_on_a_seed, "{shape:?}: the errors of losses, statistics and weights are {tried:?}");
    }
}

#[test]
fn threads_and_what_is_kept_change_no_bit() {
    for (config, mut shape) in cases() {
        shape[0] = 40;
        let (all, kept_chunks) =
            (units(&config, &shape), if config.model.kind == "ppf-foldnet" { 2 } else { 0 });
        for (strategy, chunk) in
            [(Strategy::Plain, all), (Strategy::Chunked, 17), (Strategy::Fused, 17), (Strategy::Fused, all)]
        {
            let (one, many) =
                (Plan::lean(strategy, chunk, 1), Plan { kept_chunks, ..Plan::lean(strategy, chunk, 16) });
            let many = Plan { storage: Storage::KEEP, ..many };
            assert!(train(&config, &shape, one, 2) == train(&config, &shape, many, 2), "{strategy:?}");
        }
    }
}

#[test]
fn strategies_agree_in_eval_mode_and_weights_survive_a_file() {
    for (mut config, shape) in cases() {
        let all = units(&config, &shape);
        let (folder, plan) = (tempfile::tempdir().unwrap(), Plan::lean(Strategy::Fused, all, 1));
        let mut session =
            Session::open(&config, config.source(Some(&shape), Work::Train).unwrap(), plan).unwrap();
        assert!(session.step(1, &mut |_, _| Ok(())).is_ok());
        let path = config.model.weights.insert(folder.path().join("weights")).clone();
        stored::save(session.model(), &path, &Note::new(String::new())).unwrap();
        let loaded = config.model.build(1, Part::Whole, &config.device()).unwrap();

        for &part in config.model.architecture.parts() {
            let schema = config.model.architecture.schema(Work::Infer(part));
            let shapes = schema.shapes(&shape[1..], Default::default()).unwrap_or(schema.smallest_shapes());
            let source = Synthetic::new(&schema, shapes, shape[0], 0);
            let mut batch = Batch::begun(&source, shape[0], all / shape[0], &plan, &config.device());
            let mut infer =
                |model: &Model, strategy| values(model.infer(part, &mut batch, 0..all, strategy).unwrap());
            let fused = infer(session.model(), Strategy::Fused);
            assert_eq!(infer(&loaded, Strategy::Fused), fused);
            assert_close(&fused, &infer(&loaded, Strategy::Plain), 1e-5, part.name());
        }
    }
}

#[test]
fn the_dry_run_has_the_real_ones_parameters_and_more_samples_never_take_less() {
    for (mut config, mut shape) in cases() {
        shape[0] = 64;
        let source = config.source(Some(&shape), Work::Train).unwrap();
        config.train.pictures = false;
        let workload = Workload::new(&config, &*source, Work::Train);
        let model = config.model.build(0, Part::Whole, &config.device().autodiff()).unwrap();
        let trained = model.tensors().into_iter().filter(|(entry, _)| entry.is_trained);
        assert_eq!(workload.parameters(""), trained.map(|(entry, _)| entry.len()).sum::<usize>());
        for &strategy in Strategy::ALL {
            let (slices, peak) =
                (workload.slices(), |chunk| workload.peak_bytes(&Plan::lean(strategy, chunk, 2)));
            // A chunk of 1 sums its gradients in another way, and a batch in one chunk may too.
            let peaks = [2, 3, 4, 5, 6, 63].map(|samples| peak(samples * slices));
            assert!(peaks.is_sorted(), "{strategy:?}: {peaks:?}");
            // A slab that ends inside a pooling's window can take more than a thicker one, and so can Burn's convolution.
            if strategy == Strategy::Fused && config.model.kind == "voxel-block" {
                assert!((1..slices).map(peak).is_sorted());
            }
            // `plain` takes the whole batch, whatever the chunk.
            assert!(peak(1) < peak(63 * slices) || strategy == Strategy::Plain, "{strategy:?}: {peaks:?}");
        }
    }
}
