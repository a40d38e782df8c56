//! Training on labelled tiles, then `segment` and `evaluate`.

use serde_json::json;

use crate::scan_files::{Point, SURVEY_FOOT, las, relief, scaled};
use crate::support::{Sandbox, noise, number};

pub const SMALL: &str = "--config lidar.toml --set model.widths=8 --set model.resolutions=8 --set model.hidden=16 \
                         --set data.points=256 --set data.block=8 --set optimizer.warmup_steps=0";
const POINTS: usize = 4000;

/// Ground (2) with a roof (6) and a tree (5), 24 m wide. `rename` gives the label that is written.
pub fn tile(seed: u64, origin: [f64; 2], rename: fn(usize, i32) -> i32) -> String {
    let properties =
        "property double x\nproperty double y\nproperty double z\nproperty int label\nproperty float gps";
    let mut text = format!("ply\nformat ascii 1.0\nelement vertex {POINTS}\n{properties}\nend_header\n");
    for (index, draws) in noise(seed, 3 * POINTS).chunks(3).enumerate() {
        // Steps of 1/1024 are exact at any origin.
        let [x, y, z] = [0, 1, 2].map(|axis| (f64::from(draws[axis] + 1.0) * 12.0 * 1024.0).round() / 1024.0);
        let (label, z) = match (x, y) {
            (3.0..9.0, 3.0..15.0) => (6, 3.0),
            (14.0..20.0, 12.0..21.0) => (5, 4.5 + z / 8.0),
            _ => (2, z / 256.0),
        };
        text += &format!("{} {} {z} {} {index}.5\n", origin[0] + x, origin[1] + y, rename(index, label));
    }
    text
}

#[test]
fn a_model_learns_one_tile_and_classifies_another_alike_at_any_origin() {
    let (sandbox, far) = (Sandbox::new(), [770_500.0, 6_277_500.0]);
    sandbox.write("train.ply", tile(0, [0.0; 2], |_, label| label));
    sandbox.write("near.ply", tile(1, [0.0; 2], |_, label| label));
    sandbox.write("far.ply", tile(1, far, |_, label| label));
    sandbox
        .run(&format!("train {SMALL} --set data.path=train.ply --set train.steps=150 --set train.out=run"));
    assert!(sandbox.text("run/config.toml").contains("classes = [2, 5, 6]"));

    let [near, moved] = ["near", "far"].map(|name| sandbox.run(&format!("evaluate run --data {name}.ply")));
    assert!(number(&near["mean_iou"]) > 0.9 && near["points"] == POINTS, "{near}");
    assert_eq!(near["confusion"], moved["confusion"]);

    // One false return, 20 m under the middle of the tile.
    sandbox.write(
        "pit.ply",
        sandbox.text("near.ply").replace("vertex 4000", "vertex 4001") + "12 12 -20 -1 0\n",
    );
    assert!(
        number(&sandbox.run("evaluate run --data pit.ply")["mean_iou"]) > number(&near["mean_iou"]) - 0.02
    );

    sandbox.write("blank.ply", tile(1, far, |_, _| -1));
    let report = sandbox.run("segment run blank.ply --out classified.ply --png above.png");
    let (found, truth) = (sandbox.text("classified.ply"), sandbox.text("far.ply"));
    let wrong = found.lines().zip(truth.lines()).filter(|(found, truth)| found != truth).count();
    assert_eq!(found.len(), truth.len());
    assert_eq!(((1.0 - number(&near["accuracy"])) * POINTS as f64).round(), wrong as f64);
    assert_eq!(report["points"], POINTS);
    assert!(sandbox.picture("above.png").1.chunks(3).filter(|pixel| *pixel == [213, 94, 0]).count() > 10_000);
}

#[test]
fn unseen_classes_are_reported_and_tiles_without_labels_are_refused_by_name() {
    let sandbox = Sandbox::new();
    sandbox.write("tiles/good.ply", tile(0, [0.0; 2], |_, label| label));
    sandbox.write("tiles/blank.ply", tile(1, [0.0; 2], |_, _| -1));
    sandbox.write(
        "water.ply",
        tile(1, [0.0; 2], |index, label| if index < 30 { [9, -1, -1][index % 3] } else { label }),
    );
    let train = format!("train {SMALL} --set train.steps=1 --set train.out=run");
    sandbox.refused(&format!("{train} --set data.path=tiles"), &["blank.ply", "no labels"]);
    sandbox.refused(&format!("{train} --set data.path=water.ply --set model.classes=2,3"), &["class 3"]);
    sandbox.refused(
        &format!("{train} --set data.path=water.ply --set model.features=returns"),
        &["water.ply", "no returns"],
    );
    sandbox.refused(
        &format!("{train} --set data.path=water.ply --set data.block=0.1"),
        &["water.ply", "data.block"],
    );
    sandbox.refused(
        &format!("{train} --set data.path=water.ply --set data.block=1e5"),
        &["water.ply", "a speck"],
    );
    sandbox.run(&format!("{train} --set data.path=tiles/good.ply"));

    let score = sandbox.run("evaluate run --data water.ply");
    assert_eq!((&score["unseen_classes"], &score["unlabelled_points"]), (&json!({ "9": 10 }), &json!(20)));
    let shown =
        String::from_utf8(sandbox.command("evaluate run --data water.ply").output().unwrap().stdout).unwrap();
    assert!(shown.contains("10 points of class 9, which training never saw"), "{shown}");
    sandbox.refused("evaluate run --data tiles", &["blank.ply", "no labels"]);
    sandbox.refused("segment run water.ply --out water.ply", &["also an input"]);
    sandbox.refused("segment run water.ply --out water.laz", &["water.laz", ".ply"]);
    sandbox.refused("infer run --input x.npy --out y.npy --part encoder", &["pvcnn has no encoder"]);
}

#[test]
fn units_withheld_points_and_noise_change_no_score() {
    let (sandbox, points) = (Sandbox::new(), relief(0, POINTS, 24.0));
    let write =
        |name: &str, points: &[Point], keys: &[[u16; 2]]| sandbox.write(name, las("6.las", points, keys));
    let stray = |index: usize| Point {
        position: [index as f64 / 30.0 - 10.0, 0.0, [-30.0, 200.0, -9.0][index % 3]],
        class: [7, 18, 9][index % 3],
        is_withheld: index % 3 == 2,
    };
    write("clean.las", &points, &[]);
    write("noisy.las", &[points.clone(), (0..600).map(stray).collect()].concat(), &[]);
    write("feet.las", &scaled(&points, [1.0 / SURVEY_FOOT; 3]), &[[3072, 2263]]);
    write("heights.las", &scaled(&points, [1.0, 1.0, 1.0 / 0.3048]), &[[3076, 9001], [4099, 9002]]);
    for name in ["clean", "noisy"] {
        sandbox.run(&format!(
            "train {SMALL} --set data.path={name}.las --set model.features=[] --set train.steps=40 --set train.out={name}"
        ));
    }
    assert!(sandbox.read("clean/model.safetensors") == sandbox.read("noisy/model.safetensors"));

    let [clean, noisy, feet, heights] = ["clean", "noisy", "feet", "heights"]
        .map(|name| sandbox.run(&format!("evaluate clean --data {name}.las")));
    assert_eq!(
        (&noisy["confusion"], &noisy["unseen_classes"]),
        (&clean["confusion"], &json!({ "7": 200, "18": 200 }))
    );
    for (other, (truth, called)) in
        [feet, heights].iter().flat_map(|other| [(other, ("2", "2")), (other, ("6", "2"))])
    {
        // Rounding to the files' steps moves a few points to other cells.
        let gap = number(&other["confusion"][truth][called]) - number(&clean["confusion"][truth][called]);
        assert!(gap.abs() < 20.0, "{other} against {clean}");
    }

    let report = sandbox.run("segment clean noisy.las --out out.las");
    assert_eq!([&report["points"], &report["withheld_points"], &report["noise_points"]], [POINTS, 200, 400]);
    let strays = 375 + 30 * POINTS..;
    assert!(sandbox.read("out.las")[strays.clone()] == sandbox.read("noisy.las")[strays]);
}

/// The header of a [`tile`] with those of its lines that `is_in` a part, by x and y.
fn part(tile: &str, is_in: impl Fn(f64, f64) -> bool) -> String {
    let (header, body) = tile.split_once("end_header\n").unwrap();
    let is_in = |line: &&str| {
        let mut axes = line.split(' ').map(|axis| axis.parse().unwrap());
        is_in(axes.next().unwrap(), axes.next().unwrap())
    };
    let lines: Vec<_> = body.lines().filter(is_in).collect();
    format!("{}end_header\n{}\n", header.replace("4000", &lines.len().to_string()), lines.join("\n"))
}

#[test]
fn a_folder_of_tiles_is_classified_with_the_ground_of_their_neighbours_and_kept_classes_stay() {
    let sandbox = Sandbox::new();
    sandbox.write("train.ply", tile(0, [0.0; 2], |_, label| label));
    sandbox
        .run(&format!("train {SMALL} --set data.path=train.ply --set train.steps=150 --set train.out=run"));
    // One tile is all roof, so by itself it is level ground. Four others lie around it.
    let whole = tile(1, [0.0; 2], |index, _| if index % 100 == 0 { 17 } else { 1 });
    let name = |x: f64, y: f64| match (x, y) {
        (..3.0, _) => "west",
        (9.0.., _) => "east",
        (_, ..3.0) => "south",
        (_, 15.0..) => "north",
        _ => "roof",
    };
    for tile in ["west", "east", "south", "north", "roof"] {
        sandbox.write(&format!("tiles/{tile}.ply"), part(&whole, |x, y| name(x, y) == tile));
    }
    let share = |path: &str, class: &str| {
        let text = sandbox.text(path);
        let labels: Vec<_> = text
            .split_once("end_header\n")
            .unwrap()
            .1
            .lines()
            .map(|line| line.split(' ').nth(3).unwrap())
            .collect();
        labels.iter().filter(|label| **label == class).count() as f64 / labels.len() as f64
    };
    sandbox.run("segment run tiles/roof.ply --out alone.ply");
    assert!(share("alone.ply", "6") < 0.1 && share("alone.ply", "17") == 0.0);

    let line = "segment run tiles --out classified --png pictures --keep 9,16-18";
    let report = sandbox.run(line);
    assert_eq!(
        [&report["tiles"], &report["points"], &report["kept_points"], &report["classes"]["17"]],
        [5, POINTS, 40, 40]
    );
    assert!(share("classified/roof.ply", "6") > 0.9 && share("classified/west.ply", "2") > 0.9, "{report}");
    assert_eq!(share("classified/east.ply", "17"), share("tiles/east.ply", "17"));
    assert_eq!(sandbox.path("pictures").read_dir().unwrap().count(), 5);
    #[cfg(target_os = "linux")]
    crate::memory::within_smallest_budget(&sandbox, line);

    sandbox.refused("segment run tiles --out tiles", &["also an input"]);
    sandbox.refused("segment run tiles --out one.ply", &["one.ply", "name a folder"]);
    sandbox.refused("segment run tiles --out classified --keep 9-2", &["--keep", "64-67"]);
    sandbox.write("tiles/zz.ply", "ply\n");
    sandbox.refused("segment run tiles --out never", &["zz.ply"]);
    assert!(!sandbox.path("never/east.ply").exists());
}
