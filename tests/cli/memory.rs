//! Forecasts and budgets against the real peak RSS.

use serde_json::json;

use crate::support::{MIB, Sandbox, TINY, noise, number, scan};
use crate::{gan, lidar};

#[test]
fn summary_sizes_the_full_batch_and_one_of_terabytes() {
    let sandbox = Sandbox::new();
    let summary = sandbox.run("summary --config pointcloud-full.toml --input 2048,1024,4 --plot memory.png");
    assert_eq!(
        (&summary["parameters"], &summary["strategy"], &summary["fits"]),
        (&json!(1_017_096), &json!("fused"), &json!(true))
    );
    let layers = summary["layers"].as_array().unwrap();
    let output = |name: &str| {
        number(&layers.iter().find(|layer| layer["name"] == name).unwrap()["output_bytes"]) / MIB as f64
    };
    assert_eq!(
        ["encoder.conv1", "encoder.conv3", "encoder.fc1", "decoder.mlp2.8"].map(output),
        [512.0, 2048.0, 4096.0, 32.0]
    );
    assert_eq!(layers.iter().map(|layer| number(&layer["parameters"])).sum::<f64>(), 1_017_096.0);
    assert_eq!(sandbox.picture("memory.png").0, [1400, 960]);

    // The whole zoo's code and samples must leave room for this.
    assert_eq!(sandbox.run("summary --config pointcloud-full.toml --set memory.budget=64MiB")["fits"], true);

    let huge = sandbox
        .run("summary --config pointcloud-full.toml --input 1000000,1024,4 --set memory.strategy=plain");
    assert!(number(&huge["peak_bytes"]) > 30e12 && huge["fits"] == false, "{}", huge["peak_bytes"]);
}

#[test]
fn the_predicted_peak_is_within_a_tenth_of_the_measured_one_and_never_under() {
    let sandbox = Sandbox::new();
    for strategy in ["plain", "chunked", "fused"] {
        for case in [
            "--input 4,1024,4 --set threads=2",
            "--input 9,300,4 --set threads=3 --set model.hidden=2000 --set model.grid=7 --set optimizer.kind=sgd",
            "--input 3,100,4 --set threads=1 --set model.hidden=40 --set model.grid=50 --set optimizer.amsgrad=true",
            "--input 2,200,4 --set threads=64",
            "--input 1200,8,4 --set threads=2 --set model.hidden=64 --set model.loss=contrastive",
            "--input 40,700,4 --set threads=2 --inference",
        ] {
            let line = format!(
                "summary --config pointcloud-full.toml --set memory.budget=2g --set memory.strategy={strategy} {case} --measure"
            );
            measured_as_predicted(&sandbox, &line);
        }
    }
}

/// Returns the measured peak.
#[track_caller]
fn measured_as_predicted(sandbox: &Sandbox, line: &str) -> f64 {
    let summary = sandbox.run(line);
    let ratio = number(&summary["peak_bytes"]) / number(&summary["measured_peak_bytes"]);
    assert!((1.0..=1.1).contains(&ratio), "{line}: {ratio}");
    number(&summary["measured_peak_bytes"])
}

#[test]
fn the_forecast_holds_with_validation_data_larger_than_the_training_data() {
    let sandbox = Sandbox::new();
    sandbox.save("held.npy", "<f4", &[4, 3000, 4], &noise(0, 48_000));
    measured_as_predicted(
        &sandbox,
        &format!("summary {TINY} --set memory.strategy=plain --set data.validation=held.npy --measure"),
    );
}

#[test]
fn the_forecast_holds_for_convolutional_models() {
    let sandbox = Sandbox::new();
    for plan in ["plain", "chunked --set memory.chunk=3", "fused --set memory.chunk=3", "fused"] {
        for case in [
            "voxel.toml --set model.in_channels=20 --set model.out_channels=40 --input 1,20,11,40,40",
            "voxel.toml --set model.in_channels=9 --set model.out_channels=4 --set model.kernel=5 --input 2,9,11,40,30",
            "lidar.toml --set model.widths=16,24 --set model.resolutions=12,4 --input 4,5000,13",
            "gan.toml --set model.width=24 --set model.channels=3 --set train.batch=40",
        ] {
            for mode in ["", "--inference"] {
                let line = format!(
                    "summary --config {case} --set threads=2 --set memory.strategy={plan} {mode} --measure"
                );
                measured_as_predicted(&sandbox, &line);
            }
        }
    }
}

#[test]
fn the_voxel_blocks_peak_follows_the_grid() {
    let sandbox = Sandbox::new();
    let block = "summary --config voxel.toml --set model.in_channels=256 --set model.out_channels=256 --set threads=2";
    let peaks = [16, 17, 24, 32].map(|side: u64| {
        let peak = measured_as_predicted(
            &sandbox,
            &format!("{block} --input 1,256,{side},{side},{side} --inference --measure"),
        );
        assert!(peak <= (2 * side.pow(3) * 256 * 4 + 128 * MIB) as f64, "{peak} at {side}");
        peak
    });
    assert!(peaks.is_sorted(), "{peaks:?}");
    for (side, budget) in [(48, "640MiB"), (80, "2.5GiB")] {
        let summary =
            sandbox.run(&format!("{block} --input 1,256,{side},{side},{side} --set memory.budget={budget}"));
        assert_eq!((&summary["fits"], &summary["chunk"]), (&json!(true), &json!(side)), "in a single pass");
    }
}

#[test]
fn images_far_larger_than_the_budget_are_streamed() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "huge.png",
        gan::halves([6000, 4000], png::ColorType::Rgb, png::BitDepth::Eight, [&[9; 3], &[200; 3]]),
    );
    assert!(
        within_smallest_budget(&sandbox, &format!("train {} --set data.path=huge.png", gan::SMALL)).0
            <= 40 * MIB
    );
    within_smallest_budget(&sandbox, "sample runs/gan --count 4096 --out grid.png");
    let large = sandbox
        .run("summary --config gan.toml --input 2048,1,64,64 --set model.size=64 --set memory.budget=384MiB");
    assert_eq!(large["fits"], true);
}

#[test]
fn tiles_and_grids_stay_within_the_smallest_budget() {
    let sandbox = Sandbox::new();
    sandbox.write("tile.ply", lidar::tile(0, [0.0; 2], |_, label| label));
    within_smallest_budget(
        &sandbox,
        &format!("train {} --set data.path=tile.ply --set train.steps=2", lidar::SMALL),
    );
    within_smallest_budget(&sandbox, "segment runs/lidar tile.ply --out out.ply --png out.png");
    (0..40).for_each(|index| sandbox.write(&format!("many/{index}.ply"), sandbox.read("tile.ply")));
    sandbox.write("many/z.ply", crate::support::sample("aerial.ply"));
    within_smallest_budget(&sandbox, "evaluate runs/lidar --data many");
    within_smallest_budget(&sandbox, "train --config voxel.toml --set train.steps=1 --set train.batch=2");
    sandbox.save("x.npy", "<f4", &[27, 30, 50, 50], &noise(0, 27 * 75_000));
    within_smallest_budget(&sandbox, "infer runs/voxel --input x.npy --out y.npy");
}

/// Asks for the smallest budget of a command, and checks that it works and that a MiB less does not.
pub fn within_smallest_budget(sandbox: &Sandbox, line: &str) -> (u64, serde_json::Value, String) {
    let needed = sandbox.refused(&format!("{line} --set memory.budget=1MiB"), &["memory.budget is 1 MiB"])["needed_bytes"].as_u64().unwrap();
    sandbox.refused(&format!("{line} --set memory.budget={}", needed - MIB), &["smallest budget"]);
    let (report, notes) = sandbox.expect(0, &format!("{line} --set memory.budget={needed}"));
    assert!(report["peak_rss_bytes"].as_u64().unwrap() <= needed, "{report} in {needed}");
    (needed, report, notes)
}

#[test]
fn the_smallest_budget_works_and_every_budget_gives_the_same_loss() {
    let (sandbox, line) =
        (Sandbox::new(), "train --config pointcloud-full.toml --set train.batch=100 --set train.steps=1");
    let (smallest, tight, _) = within_smallest_budget(&sandbox, line);
    assert_eq!(sandbox.path("runs").read_dir().unwrap().count(), 1, "a refusal leaves no folder");
    for budget in [smallest + 6 * MIB, 1024 * MIB] {
        let report = sandbox.run(&format!("{line} --set memory.budget={budget}"));
        assert!(report["peak_rss_bytes"].as_u64().unwrap() <= budget, "{report}");
        assert!(
            (number(&report["loss"]) / number(&tight["loss"]) - 1.0).abs() < 1e-5,
            "{report} against {tight}"
        );
    }
}

#[test]
fn arrays_far_larger_than_the_budget_are_streamed() {
    let sandbox = Sandbox::new();
    sandbox.save("x.npy", "<f4", &[100_000, 256, 4], &noise(0, 4096));
    // The rest of the file is a hole, which reads as zeros.
    std::fs::File::options().write(true).open(sandbox.path("x.npy")).unwrap().set_len(400 * MIB).unwrap();
    assert!(within_smallest_budget(&sandbox, &format!("train {TINY} --set data.path=x.npy")).0 <= 40 * MIB);

    sandbox.save("few.npy", "<f4", &[200, 50, 4], &noise(1, 40_000));
    within_smallest_budget(&sandbox, "infer runs/pointcloud --input few.npy --out y.npy --part whole");
}

#[test]
fn scans_that_do_not_fit_together_give_the_same_run() {
    let sandbox = Sandbox::new();
    (0..6).for_each(|seed| sandbox.write(&format!("scans/{seed}.ply"), scan(seed, 60_000, 40.0, [0.0; 2])));
    let line = format!(
        "train {TINY} --set data.path=scans --set data.voxel=0.03 --set train.steps=8 --set memory.chunk=4 --set memory.strategy=fused"
    );
    let (_, _, notes) = within_smallest_budget(&sandbox, &line);
    assert!(notes.contains("are read again"), "{notes}");
    sandbox.run(&line);
    assert!(
        sandbox.read("runs/pointcloud/model.safetensors")
            == sandbox.read("runs/pointcloud-2/model.safetensors")
    );
    within_smallest_budget(&sandbox, "patches scans --count 500 --out x.npy");
}

#[test]
fn thousands_of_small_files_with_long_paths_are_in_the_forecast() {
    let (sandbox, folder) = (Sandbox::new(), ["d".repeat(200), "e".repeat(200), "f".repeat(200)].join("/"));
    for index in 0..3000 {
        sandbox.write(&format!("{folder}/scans/{index}.ply"), scan(index, 200, 2.0, [0.0; 2]));
        sandbox.save(&format!("{folder}/arrays/{index}.npy"), "<f4", &[1, 2, 4], &[0.5; 8]);
    }
    for kind in ["scans", "arrays"] {
        let report = sandbox.run(&format!("train {TINY} --set data.path={folder}/{kind} --set data.voxel=0"));
        let ratio = number(&report["predicted_peak_bytes"]) / number(&report["peak_rss_bytes"]);
        assert!((1.0..=1.1).contains(&ratio), "{kind}: {ratio}");
    }
}

#[test]
fn memory_does_not_creep_over_two_thousand_steps() {
    let sandbox = Sandbox::new();
    let report = sandbox.run(&format!("train {TINY} --set train.steps=2000 --set train.save_every=50"));
    let rss = sandbox.metric("runs/pointcloud", "rss_bytes");
    // It may fall, when the kernel takes back pages of the program that are no longer used.
    assert!(rss[1999] < 1.03 * rss[99], "{} at step 100, {} at the end", rss[99], rss[1999]);
    assert!(number(&report["peak_rss_bytes"]) <= number(&report["predicted_peak_bytes"]), "{report}");
}

#[test]
fn bench_measures_every_variant_against_plain() {
    let sandbox = Sandbox::new();
    for mode in ["", "--inference"] {
        let bench = sandbox.run(&format!("bench {TINY} --chunks 3,64,100 --runs 2 --plot bench.svg {mode}"));
        let rows = bench["rows"].as_array().unwrap();
        let variants: Vec<_> = rows
            .iter()
            .map(|row| format!("{} {}", row["strategy"].as_str().unwrap(), row["chunk"]))
            .collect();
        assert_eq!(variants, ["plain 4", "chunked 3", "chunked 4", "fused 3", "fused 4"]);
        for row in rows {
            assert!(
                number(&row["error"]) < 1e-2
                    && number(&row["peak_rss_bytes"]) <= number(&row["predicted_peak_bytes"]),
                "{row}"
            );
            assert!(
                [&row["seconds_min"], &row["seconds"], &row["seconds_max"]].map(number).is_sorted(),
                "{row}"
            );
        }
        assert!(
            number(&rows[3]["error"]) > 0.0,
            "fused rounds differently, so an error of zero was never compared"
        );
        assert!(sandbox.text("bench.svg").contains("chunked"));
    }
}

#[test]
fn bench_skips_what_no_machine_can_hold() {
    // One layer's output for one chunk is 4 TiB.
    let line = "bench --config pointcloud.toml --input 32,1048576,4 --set model.hidden=65536 --strategies plain,chunked --chunks 16";
    let bench = Sandbox::new().run(line);
    let rows = bench["rows"].as_array().unwrap();
    assert!(
        rows.len() == 2
            && rows.iter().all(|row| row["skipped"] == true && number(&row["predicted_peak_bytes"]) > 4e12),
        "{bench}"
    );
}

#[test]
fn a_run_lends_its_budget_to_later_commands_unless_that_was_a_gpus() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("train {TINY} --set train.out=run"));
    sandbox.save("x.npy", "<f4", &[2, 16, 4], &noise(0, 128));
    sandbox.write("run/config.toml", "device = \"cpu\"\n[memory]\nbudget = \"1 MiB\"\n");
    sandbox.refused("infer run --input x.npy --out y.npy", &["memory.budget"]);
    sandbox.write("run/config.toml", "device = \"cuda\"\n[memory]\nbudget = \"1 MiB\"\n");
    sandbox.run("infer run --input x.npy --out y.npy");
}
