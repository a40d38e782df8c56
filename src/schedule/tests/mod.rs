//! Random plans on random graphs with skips, against Burn's autodiff on the whole batch.

mod case;
mod graphs;

use std::sync::Arc;

use case::{Case, assert_like_plain};
use graphs::Network;
use proptest::prelude::*;

use super::plan::{Boundaries, Storage};
use super::program::Program;
use super::spill::SpillFile;
use super::*;
use crate::graph::{Concat, Function, Graph, LossKind};
use crate::memory::Profiler;
use crate::memory::ledger::Ledger;
use crate::random::mix;
use crate::system::ranks::Share;
use crate::testing::{assert_close, assert_same, with_threads};

/// Each value is held at each stage with a chance of `eighths`, and spilled with one of a half.
fn random_schedule(
    program: &Arc<Program>,
    split: Split,
    seed: u64,
    eighths: u64,
    may_spill: bool,
) -> (Schedule, Estimate) {
    let draw = |index: usize| mix(mix(seed) ^ index as u64);
    let mut draft = scheduler::draft(program, split, None);
    for value in 0..program.steps.len() {
        for stage in 0..draft.stages {
            draft.allow(
                value,
                stage..stage + 1,
                draw(2 * (stage * program.steps.len() + value)) % 8 < eighths,
            );
        }
        draft.spill(value, may_spill && draw(2 * value + 1) % 2 == 0);
    }
    draft.settle();
    let mut schedule = Schedule::new(program.clone(), &draft.placement().holds, split);
    let estimate = schedule
        .fit(split, Storage { room: if seed.is_multiple_of(2) { usize::MAX } else { 0 }, ..Storage::REPLAY });
    (schedule, estimate)
}

/// Any file system will do here, since only the values are checked.
fn spill_file(bytes: usize) -> SpillFile {
    SpillFile::create(std::env::current_exe().unwrap().parent().unwrap(), bytes).unwrap()
}

/// The sides of an image or a grid.
fn space() -> impl Strategy<Value = Vec<usize>> {
    ([1..12usize, 2..6usize, 3..7usize], 2..=3usize).prop_map(|(sides, axes)| sides[..axes].into())
}

proptest! {
    #![proptest_config(crate::testing::seeded_cases(128))]

    #[test]
    fn any_plan_gives_plains_result_and_only_the_chunk_changes_a_bit(
        (seed, nodes) in (any::<u64>(), 1..12usize),
        (samples, space) in (1..4usize, space()),
        (chunk, eighths) in (prop_oneof![1..4usize, 1..24usize], 0..9u64),
        is_fused: bool,
    ) {
        let case = Case::new(Network::random(seed, nodes, &space), samples);
        let split = case.split(chunk);
        let step = |threads, eighths, may_spill, has_file: bool| with_threads(threads, || {
            let (schedule, estimate) = random_schedule(&case.program(split, is_fused, threads), split, seed, eighths, may_spill);
            case.step(&schedule, split, has_file.then(|| spill_file(estimate.file_bytes)).as_ref()).unwrap()
        });
        let kept = step(1, 8, false, false);
        assert_like_plain(&kept, &case.plain());
        assert_same(&step(5, 8, true, true).concat(), &kept.concat());
        for has_file in [true, false] {
            let mixed = step(2, eighths, true, has_file);
            // Burn's own convolution rounds by the size of its input, which a recomputed halo changes.
            if is_fused || chunk >= space[0] {
                assert_same(&mixed.concat(), &kept.concat());
            }
            mixed.iter().zip(&kept).for_each(|(found, expected)| assert_close(found, expected, 1e-4, "recomputed"));
        }
    }

    #[test]
    fn a_loss_that_the_caller_takes_gives_plains_result_in_any_plan(
        (seed, nodes) in (any::<u64>(), 1..12usize),
        (samples, space) in (1..4usize, space()),
        (chunk, eighths) in (prop_oneof![1..4usize, 1..24usize], 0..9u64),
    ) {
        let Network { graph: network, shapes, .. } = Network::random(seed, nodes, &space);
        let mut graph = Graph::default();
        let input = graph.input(0);
        let output = graph.append(&network, network.output(""), "", input);
        graph.add_output("", output);
        let (end, squares) = (graph.add_handover(&[output], vec![false]), graph.function("", Function::Power(2.0), output));
        graph.add_loss_of(LossKind::Mean, squares, &[], None).unwrap();
        let case = Case::new(Network { graph, shapes, classes: None }, samples);
        let (split, target) = (case.split(chunk), Target { loss: end, ..case.target() });
        let program = Program::new(case.graph.clone(), end, Some(target), case.setting(split, true, 2)).into();
        let (schedule, _) = random_schedule(&program, split, seed, eighths, true);
        assert_like_plain(&case.step_by_handover(&schedule, split), &case.plain());
    }

    #[test]
    fn evaluation_in_any_chunks_equals_that_of_whole_samples(
        (seed, nodes) in (any::<u64>(), 1..12usize),
        (samples, space, chunk) in (1..4usize, space(), prop_oneof![1..4usize, 1..24usize]),
        is_fused: bool,
    ) {
        let case = Case::new(Network::random(seed, nodes, &space), samples);
        let whole = case.evaluate(Split::by_samples(samples, samples), false);
        for (found, expected) in case.evaluate(case.split(chunk), is_fused).iter().zip(whole) {
            assert_close(found, &expected, 1e-5, "eval mode");
        }
    }

    #[test]
    fn point_chains_give_plains_result_in_any_plan(
        (seed, layers, points) in (any::<u64>(), 1..7usize, prop_oneof![32..40usize, Just(140)]),
        (samples, chunk, eighths) in (1..5usize, 1..5usize, 0..9u64),
    ) {
        let case = Case::new(Network::of_points(seed, layers, points), samples);
        let split = Split::by_samples(samples, chunk);
        let step = |threads, eighths| with_threads(threads, || {
            let (schedule, _) = random_schedule(&case.program(split, true, threads), split, seed, eighths, true);
            case.step(&schedule, split, None).unwrap()
        });
        let kept = step(1, 8);
        assert_like_plain(&kept, &case.plain());
        assert_same(&step(16, eighths).concat(), &kept.concat());
        for (found, expected) in case.evaluate(split, true).iter().zip(case.evaluate(split, false)) {
            assert_close(found, &expected, 1e-5, "eval mode");
        }
    }

    /// A rank reads no slice that it has not stored, wherever its share ends.
    #[test]
    fn each_rank_holds_the_halos_that_it_reads(
        (seed, nodes, eighths) in (any::<u64>(), 1..12usize, 0..9u64),
        (samples, depth, chunk, ranks) in (1..4usize, 2..20usize, 1..12usize, 2..6usize),
    ) {
        let case = Case::new(Network::random(seed, nodes, &[depth, 2, 2]), samples);
        for split in (0..ranks).map(|rank| case.split(chunk).shared(Share { rank, ranks })).filter(|split| !split.is_idle()) {
            let (schedule, estimate) = random_schedule(&case.program(split, true, 1), split, seed, eighths, true);
            // With no other rank to join, the sums are those of the share, whatever is held.
            let held = case.step(&schedule, split, Some(&spill_file(estimate.file_bytes)));
            match (held, case.step(&Schedule::new(schedule.program.clone(), &[], split), split, None)) {
                (Ok(held), Ok(replayed)) => assert_same(&held.concat(), &replayed.concat()),
                // By itself, a share can have too few values for a norm.
                (held, replayed) => assert_eq!(held.unwrap_err().to_string(), replayed.unwrap_err().to_string()),
            }
        }
    }

    #[test]
    fn a_larger_room_is_never_slower_and_the_largest_is_one_pass(seed: u64, nodes in 4..14usize, chunk in 1..13usize) {
        let case = Case::new(Network::random(seed, nodes, &[6, 32, 32]), 8);
        let (split, scheduler) = (case.split(chunk), Scheduler::new(case.graph.clone()));
        let setting = case.setting(split, true, 2);
        let plan = |rule, room| scheduler.training(case.target(), setting, Storage { rule, room, spill: None, threads: 2 }).1;
        let (least, most) = (plan(Boundaries::Auto, 0), plan(Boundaries::Keep, usize::MAX));
        prop_assert!(least.peak_bytes <= plan(Boundaries::Replay, 0).peak_bytes);
        let mut slowest = least.time;
        for room in (0..=8).map(|eighths| least.peak_bytes + (most.peak_bytes - least.peak_bytes) * eighths / 8) {
            let found = plan(Boundaries::Auto, room);
            prop_assert!(found.peak_bytes <= room && found.time <= slowest, "{found:?} in {room}, after {slowest}");
            slowest = found.time;
        }
        // With slabs, computing a value again can be faster than joining its pieces.
        prop_assert!(slowest == most.time || split.has_slabs() && slowest < most.time);
    }
}

#[test]
fn the_point_networks_of_the_tests_have_chains_of_every_kind() {
    let mut counts = [0; 3];
    for seed in 0..100 {
        let program = Case::new(Network::of_points(seed, 5, 32), 2).program(Split::by_samples(2, 2), true, 1);
        program.chains.iter().for_each(|chain| counts[chain.reduce as usize] += 1);
    }
    assert!(counts.iter().all(|&count| count >= 25), "{counts:?}");
}

#[test]
fn a_unet_stores_no_concatenation() {
    let case = Case::new(Network::unet(&[8, 8], 16, true), 2);
    let program = case.program(Split::by_samples(2, 2), true, 1);
    assert!(program.steps.iter().all(|step| program.graph.nodes[step.node].layer::<Concat>().is_none()));
}

#[test]
fn a_unet_in_slabs_gives_plains_result() {
    for (space, has_batch_norm) in [(&[20, 8, 4][..], true), (&[12, 4, 8], false), (&[28, 12], true)] {
        let case = Case::new(Network::unet(space, 3, has_batch_norm), 2);
        assert_eq!(case.graph.slices(&[space, &[2]].concat()), space[0]);
        let (plain, [_, whole]) = (case.plain(), case.evaluate(Split::by_samples(2, 2), false));
        for (chunk, eighths) in [(1, 8), (3, 6), (4, 7), (7, 0)] {
            let split = case.split(chunk);
            let (schedule, estimate) =
                random_schedule(&case.program(split, true, 2), split, 0, eighths, true);
            assert_like_plain(
                &case.step(&schedule, split, Some(&spill_file(estimate.file_bytes))).unwrap(),
                &plain,
            );
            assert_close(&case.evaluate(split, true)[1], &whole, 1e-5, "inference");
        }
    }
}

#[test]
fn inference_in_slabs_keeps_what_spares_it_the_reach_of_the_whole_unet() {
    let case = Case::new(Network::unet(&[128, 128, 128], 32, true), 3);
    let scheduler = Scheduler::new(case.graph.clone());
    let [slabs, whole] = [8, 128].map(|chunk| {
        let evaluation =
            scheduler.evaluation(case.graph.output(""), case.setting(case.split(chunk), true, 2));
        (evaluation_peak(&evaluation), evaluation.arithmetic())
    });
    assert!(3 * slabs.0 < whole.0 && slabs.1 < 3.0 * whole.1, "{slabs:?} against {whole:?}");
}

fn evaluation_peak(evaluation: &Evaluation) -> usize {
    let ledger = Ledger::new("", false);
    drop(evaluation.forecast(&ledger, 0, 0));
    ledger.forecast().peak_bytes()
}

/// The allocator counts the whole process, so this runs the test below by itself.
#[test]
fn peaks_stay_under_the_forecast() {
    let arguments = ["--ignored", "--exact", "schedule::tests::peaks_in_a_process_of_their_own"];
    let output =
        std::process::Command::new(std::env::current_exe().unwrap()).args(arguments).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
}

#[test]
#[ignore = "another test runs it alone"]
fn peaks_in_a_process_of_their_own() {
    // Tensors' handles, a norm's coefficients, and the slice that the test's own loader draws at a time.
    const SMALL_CHANGE: usize = 96 << 10;
    crate::memory::gemm::keep_matmuls_on_their_threads();
    for seed in 0..90 {
        let draw = |salt: u64, count: usize| mix(mix(seed) ^ !salt) as usize % count;
        let (case, split, is_fused) = if seed < 60 {
            let network = Network::random(seed, 2 + draw(0, 10), &[2 + draw(2, 12), 48, 48]);
            let case = Case::new(network, 1 + draw(1, 3));
            let split = case.split([1, 2, 3, 5, 10, 30][draw(3, 6)]);
            (case, split, draw(4, 3) > 0)
        } else {
            (
                Case::new(Network::of_points(seed, 1 + draw(0, 6), 1000), 30),
                Split::by_samples(30, 1 + draw(3, 30)),
                true,
            )
        };
        let (schedule, estimate) =
            random_schedule(&case.program(split, is_fused, 2), split, seed, draw(5, 9) as u64, true);
        let evaluation = Scheduler::new(case.graph.clone())
            .evaluation(case.graph.output(""), case.setting(split, is_fused, 2));
        let forecasts = [estimate.peak_bytes, evaluation_peak(&evaluation)].map(|bytes| bytes + SMALL_CHANGE);
        let (mut state, file, profiler) =
            (case.state(), spill_file(estimate.file_bytes), Profiler::new().unwrap());
        let peaks = with_threads(2, move || {
            crate::memory::gemm::settle_residue();
            profiler.measure("step", || _ = case.run(&schedule, &mut state, split, Some(&file)).unwrap());
            profiler.measure("inference", || case.infer(&evaluation, &state.tensors, split, drop));
            [0, 1].map(|index| profiler.measurements()[index].peak_bytes)
        });
        assert!(
            peaks[0] <= forecasts[0] && peaks[1] <= forecasts[1],
            "seed {seed}: {peaks:?} against {forecasts:?}"
        );
    }
}
