//! The built-in classifier, and its recipe.

use std::fmt::Write;

use serde_json::Value;

use crate::support::{Sandbox, noise, number};

/// A hillside `side` metres wide with so many points a square metre, as a PLY. Every 40 m has a house (6) and a tree (5)
/// on its ground (2). Every hundredth point is written as a bridge's (17). `brightness` 0 gives no intensities.
fn hillside(side: f64, density: f64, brightness: f64) -> String {
    let count = (side * side * density) as usize;
    let properties = ["x", "y", "z", "intensity"].map(|name| format!("property double {name}\n")).concat();
    let mut text = format!(
        "ply\nformat ascii 1.0\nelement vertex {count}\n{properties}property int label\nend_header\n"
    );
    for (index, draws) in noise(5, 4 * count).chunks(4).enumerate() {
        let [x, y, depth, shade] = [0, 1, 2, 3].map(|axis| f64::from(draws[axis] + 1.0) / 2.0);
        let (x, y) = (x * side, y * side);
        let (across, along, ground) = (x % 40.0, y % 40.0, |x: f64| 0.2 * x);
        let crown = 25.0 - (across - 28.0).powi(2) - (along - 26.0).powi(2);
        let (class, z) = match (across, along) {
            (6.0..16.0, 8.0..22.0) => (6, ground(x - across + 11.0) + 8.0 - 0.5 * (across - 11.0).abs()),
            _ if crown > 0.0 && depth < 0.85 => (5, ground(x) + 9.0 + crown.sqrt() * (1.0 - 2.0 * depth)),
            _ => (2, ground(x) + 0.03 * depth),
        };
        let intensity = brightness * (300.0 + 100.0 * shade).round();
        writeln!(text, "{x:.2} {y:.2} {z:.2} {intensity} {}", if index % 100 == 0 { 17 } else { class })
            .unwrap();
    }
    text
}

fn least_iou(score: &Value) -> f64 {
    ["2", "5", "6"].map(|class| number(&score["iou"][class])).into_iter().fold(1.0, f64::min)
}

#[test]
fn the_built_in_classifier_takes_any_density_and_any_scale_of_intensity_or_none() {
    let sandbox = Sandbox::new();
    let score = |side, density, brightness| {
        sandbox.write("tile.ply", hillside(side, density, brightness));
        let (score, log) = sandbox.expect(0, "evaluate pvcnn-aerial --data tile.ply");
        assert!(!log.contains("unlike"), "{log}");
        score
    };
    let [plain, bright, dark] = [1.0, 256.0, 0.0].map(|brightness| score(40.0, 15.0, brightness));
    assert_eq!(plain["confusion"], bright["confusion"]);
    for found in [plain, dark, score(200.0, 0.6, 1.0)] {
        assert!(least_iou(&found) > 0.9, "{found}");
    }
}

#[test]
fn a_class_whose_votes_count_for_more_gets_more_points() {
    let sandbox = Sandbox::new();
    sandbox.write("tile.ply", hillside(40.0, 10.0, 1.0));
    let line = "segment tile.ply --out out.ply";
    let [usual, eager] = ["[1,1,1,1,1]", "[1,1,1,1,1e6]"].map(|weights| {
        number(&sandbox.run(&format!("{line} --set model.vote_weights={weights}"))["classes"]["6"])
    });
    assert!(0.0 < usual && usual < eager, "{usual} and {eager}");
    sandbox.refused(&format!("{line} --set model.vote_weights=[1,2]"), &["model.vote_weights"]);
}

#[test]
fn segment_needs_no_model_and_spares_classes_above_6_unless_told_otherwise() {
    let sandbox = Sandbox::new();
    sandbox.write("tile.ply", hillside(40.0, 10.0, 1.0));
    let line = "segment tile.ply --out out.ply";
    let spared = sandbox.run(line);
    assert_eq!([&spared["kept_points"], &spared["classes"]["17"]], [160, 160]);
    let all = sandbox.run("segment pvcnn-aerial tile.ply --out out.ply --relabel-all");
    assert!(all["kept_points"] == 0 && all["classes"]["17"].is_null(), "{all}");
    #[cfg(target_os = "linux")]
    crate::memory::within_smallest_budget(&sandbox, line);

    sandbox.write("dense.ply", hillside(16.0, 200.0, 1.0));
    let (_, log) = sandbox.expect(0, "segment dense.ply --out out.ply");
    assert!(log.contains("dense.ply: this is unlike") && log.contains("points a square metre"), "{log}");
}

#[test]
fn the_recipe_fine_tunes_on_varied_and_simulated_tiles_within_its_forecast_and_resumes_exactly() {
    let sandbox = Sandbox::new();
    sandbox.write("tile.ply", hillside(40.0, 10.0, 0.0));
    let train = "train --config pvcnn-aerial.toml --set model.weights=pvcnn-aerial --set data.path=tile.ply --set train.batch=2 \
                 --set train.steps=6";
    let report = sandbox.run(&format!("{train} --set train.out=whole"));
    #[cfg(target_os = "linux")]
    assert!(number(&report["peak_rss_bytes"]) <= number(&report["predicted_peak_bytes"]), "{report}");
    sandbox.run(&format!("{train} --set train.out=parts --stop-after 3"));
    sandbox.run("train --resume parts");
    assert_eq!(sandbox.losses("whole"), sandbox.losses("parts"));
    sandbox.refused("train --config lidar.toml --set data.simulated=true", &["data.simulated", "[0, 1, 2]"]);
}
