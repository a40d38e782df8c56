//! `info`, `describe`, `register`, and `evaluate` on a scene.

use nalgebra::{Isometry3, Matrix4, Point3, Vector3};
use serde_json::{Value, json};

use crate::scan_files::{SURVEY_FOOT, encode, las, relief, scaled};
use crate::support::{Sandbox, assert_near, noise, number, sample, scan};

const TRAIN: &str = "train --config descriptors.toml --set model.hidden=32 --set data.points=96 --set train.batch=32 --set train.out=run";

/// A sweep's points under `change`, as XYZ.
fn sweep(name: &str, change: impl Fn(Point3<f64>) -> Point3<f64>) -> String {
    let bytes = sample(name);
    let start = bytes.windows(11).position(|window| window == b"end_header\n").unwrap() + 11;
    let stride = 4 * String::from_utf8_lossy(&bytes[..start]).matches("property float").count();
    let line = |record: &[u8]| {
        let point =
            change([0, 1, 2].map(|axis| f32::from_le_bytes(record.as_chunks().0[axis]).into()).into());
        format!("{} {} {}\n", point.x, point.y, point.z)
    };
    bytes[start..].chunks_exact(stride).map(line).collect()
}

fn numbers(values: &Value) -> Vec<f64> {
    values.as_array().map_or_else(|| vec![number(values)], |values| values.iter().flat_map(numbers).collect())
}

/// From `lidar-source.ply` to `lidar-target.ply`, as small_gicp gives it.
fn known_pose() -> Matrix4<f64> {
    let rows = [
        [0.999925, 0.0121483, -0.00177009, 0.488882],
        [-0.0121523, 0.999924, -0.00228657, 0.121214],
        [0.00174218, 0.00230791, 0.999996, -0.0253342],
        [0.0, 0.0, 0.0, 1.0],
    ];
    Matrix4::from_row_slice(rows.as_flattened())
}

#[test]
fn the_lidar_pair_is_aligned_from_any_rotation_and_in_other_units_and_strangers_are_not() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("{TRAIN} --set train.steps=40"));
    for (turn, unit) in [([0.0, 0.0, 3.0], 1.0), ([1.9, -0.7, 1.1], 1.0), ([0.4, 2.2, 0.0], 1000.0)] {
        let turn = Isometry3::rotation(Vector3::from(turn));
        sandbox.write("source.xyz", sweep("lidar-source.ply", |point| turn * point * unit));
        sandbox.write("target.xyz", sweep("lidar-target.ply", |point| point * unit));
        let report = sandbox.run("register run source.xyz target.xyz --out aligned.ply --png both.png");
        let found = Matrix4::from_row_slice(&numbers(&report["transform"]));
        let (rest, truth) = (found * turn.to_homogeneous(), known_pose());
        let shift = (rest.column(3).xyz() / unit - truth.column(3).xyz()).norm();
        let cosine = ((rest.fixed_view::<3, 3>(0, 0) * truth.fixed_view::<3, 3>(0, 0).transpose()).trace()
            - 1.0)
            / 2.0;
        assert!(shift < 0.1 && cosine > 1f64.to_radians().cos() && report.get("scale").is_none(), "{report}");

        let [before, after] = ["source.xyz", "aligned.ply"]
            .map(|name| Point3::from_slice(&numbers(&sandbox.run(&format!("info {name}"))["centroid"])));
        assert!((found.transform_point(&before) - after).norm() < 1e-6 * unit);
    }
    assert!(sandbox.picture("both.png").1.chunks(3).filter(|pixel| *pixel == [0, 114, 178]).count() > 1000);

    sandbox.write("target.ply", sample("lidar-target.ply"));
    sandbox.write("map.xyz", sweep("lidar-source.ply", |point| point + Vector3::new(7e5, 4.5e6, 300.0)));
    let found =
        Matrix4::from_row_slice(&numbers(&sandbox.run("register run map.xyz target.ply")["transform"]));
    assert!(
        (found.transform_point(&Point3::new(7e5, 4.5e6, 300.0)).coords - known_pose().column(3).xyz()).norm()
            < 0.1
    );

    sandbox.write("hills.ply", scan(0, 30_000, 12.0, [-6.0; 2]));
    let (reply, _) = sandbox.expect(1, "register run hills.ply target.ply --out never.ply");
    assert!(
        reply["error"].as_str().unwrap().contains("found no alignment")
            && !sandbox.path("never.ply").exists()
    );
}

#[test]
fn a_scene_of_one_scan_moved_is_matched_and_a_wrong_pose_is_not() {
    let (sandbox, pose) = (Sandbox::new(), Isometry3::rotation(Vector3::new(0.3, 1.0, -2.0)));
    sandbox.run(&format!("{TRAIN} --set train.steps=1"));
    for (index, pose) in [pose, Isometry3::identity()].into_iter().enumerate() {
        let points = sweep("lidar-target.ply", |point| pose * point);
        let properties = "property double x\nproperty double y\nproperty double z";
        sandbox.write(
            &format!("scene/cloud_bin_{index}.ply"),
            format!("ply\nformat ascii 1.0\nelement vertex 69088\n{properties}\nend_header\n{points}"),
        );
    }
    let entry = |pose: Isometry3<f64>| {
        format!(
            "0 1 2\n{}\n",
            pose.to_homogeneous().transpose().iter().map(f64::to_string).collect::<Vec<_>>().join("\t")
        )
    };
    sandbox.write("scene/gt.log", entry(pose) + &entry(pose.inverse()));
    let score = sandbox.run("evaluate run --data scene");
    assert_eq!(
        [&score["pairs"], &score["recall"], &score["registration_recall"]],
        [&json!(2), &json!(0.5), &json!(0.5)]
    );

    #[cfg(target_os = "linux")]
    for line in [
        "evaluate run --data scene",
        "describe run scene --out out",
        "register run scene/cloud_bin_0.ply scene/cloud_bin_1.ply --png both.png",
    ] {
        crate::memory::within_smallest_budget(&sandbox, &format!("{line} --keypoints 1500"));
    }
    sandbox.write("scene/gt.log", entry(pose) + "0 1 2 1 0 0");
    sandbox.refused("evaluate run --data scene", &["gt.log", "entry 2"]);
}

#[test]
fn describe_writes_the_codewords_of_the_patches_at_keypoints_of_the_scan() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("{TRAIN} --set train.steps=1"));
    sandbox.write("hills.ply", scan(0, 3000, 3.0, [100.0, -50.0]));
    sandbox.run("describe run hills.ply --out out --keypoints 20");
    let mut archive =
        zip::ZipArchive::new(std::fs::File::open(sandbox.path("out/hills.npz")).unwrap()).unwrap();
    archive.extract(sandbox.path("out")).unwrap();
    let ((shape, keypoints), (_, descriptors)) =
        (sandbox.load::<f64>("out/keypoints.npy"), sandbox.load::<f32>("out/descriptors.npy"));
    assert!(
        shape == [20, 3]
            && keypoints
                .chunks(3)
                .all(|point| (point[2] + 1.0 - (point[0] + point[1] - 50.0).sin() / 4.0).abs() < 1e-3)
    );

    sandbox.run("patches hills.ply --config run/config.toml --count 20 --out x.npy");
    sandbox.run("infer run --input x.npy --out y.npy");
    let codewords = sandbox.load::<f32>("y.npy").1;
    let unit = |row: &[f32]| {
        row.iter()
            .map(|value| value / row.iter().map(|value| value * value).sum::<f32>().sqrt())
            .collect::<Vec<_>>()
    };
    assert_near(&descriptors, &codewords.chunks(512).flat_map(unit).collect::<Vec<_>>(), 1e-6);

    assert_eq!(
        sandbox.run("info out/hills.npz")["arrays"][1],
        json!({ "name": "descriptors", "shape": [20, 512], "type": "f32", "bytes": 20 * 512 * 4 })
    );
    sandbox.write("other/hills.ply", sandbox.read("hills.ply"));
    sandbox.refused("describe run hills.ply other --out out", &["would replace those of hills.ply"]);
    sandbox.refused(&format!("{TRAIN} --overwrite --set train.batch=5"), &["train.batch", "even"]);
    sandbox.refused(&format!("{TRAIN} --overwrite --set data.path=x.npy"), &["x.npy", "from scans"]);
}

#[test]
fn the_patch_suits_the_scan_in_any_units_and_travels_with_the_weights() {
    let sandbox = Sandbox::new();
    let train = "train --config pointcloud.toml --set model.hidden=8 --set model.grid=2 --set train.steps=1";
    for (run, unit) in [("small", 1e-3), ("large", 1e2)] {
        let heights = noise(0, 3600);
        let lattice = (0..3600).flat_map(|index| {
            [(index / 60) as f32, (index % 60) as f32, heights[index] / 100.0].map(|axis| axis * unit)
        });
        sandbox.save("scan.npy", "<f4", &[3600, 3], &lattice.collect::<Vec<_>>());
        let (_, notes) =
            sandbox.expect(0, &format!("{train} --set data.path=scan.npy --set train.out={run}"));
        assert!(
            notes.contains(&format!("data.radius = {} and data.voxel = {unit}", (1e4 * unit).round() / 1e3)),
            "{notes}"
        );
    }
    sandbox.run(&format!(
        "{train} --set model.weights=large/model.safetensors --set data.path=scan.npy --set train.out=again"
    ));
    assert!(sandbox.text("again/config.toml").contains("radius = 1000.0\nvoxel = 100.0"));
}

#[test]
fn scans_that_differ_in_scale_or_unit_are_told_apart_from_those_that_do_not() {
    let (sandbox, source) = (Sandbox::new(), relief(1, 9000, 3.0));
    sandbox.write("target.las", las("6.las", &relief(0, 9000, 3.0), &[[3076, 9001]]));
    sandbox.run(&format!("{TRAIN} --set data.path=target.las --set train.steps=10"));
    let register = |status, factor: f64| {
        sandbox.write("source.xyz", encode("a.xyz", &scaled(&source, [factor; 3])));
        sandbox.expect(status, "register run source.xyz target.las --keypoints 600")
    };
    let (report, notes) = register(0, 1.0);
    assert!(report.get("scale").is_none() && !notes.contains("scale"), "{notes}");
    let (report, notes) = register(0, 1.05);
    assert!(
        (number(&report["scale"]) * 1.05 - 1.0).abs() < 0.003 && notes.contains("differ in scale"),
        "{notes}"
    );
    for (factor, unit) in [(1.0 / 0.3048, "feet"), (1000.0, "millimetres")] {
        let (_, notes) = register(1, factor);
        assert!(notes.contains("differ in scale") && notes.contains(&format!("unit were {unit}")), "{notes}");
    }

    // Units that the files state are converted, and the copy takes the target's.
    sandbox.write("feet.las", las("1.las", &scaled(&source, [1.0 / SURVEY_FOOT; 3]), &[[3076, 9003]]));
    let (report, notes) =
        sandbox.expect(0, "register run feet.las target.las --keypoints 600 --out moved.laz");
    assert!(
        (number(&report["scale"]) - SURVEY_FOOT).abs() < 1e-12
            && notes.contains("source is in US survey feet"),
        "{notes}"
    );
    sandbox.write("source.xyz", encode("a.xyz", &source));
    let [moved, right] = ["moved.laz", "source.xyz"].map(|name| sandbox.run(&format!("info {name}")));
    assert_eq!(moved["units"], json!({ "horizontal": 1.0, "vertical": 1.0 }));
    for key in ["min", "max"] {
        let gaps = numbers(&moved[key]).into_iter().zip(numbers(&right[key]));
        assert!(
            gaps.map(|(found, right)| (found - right).abs()).all(|gap| gap < 0.01),
            "{moved} against {right}"
        );
    }

    sandbox.run("describe run feet.las --out out --keypoints 50");
    zip::ZipArchive::new(std::fs::File::open(sandbox.path("out/feet.npz")).unwrap())
        .unwrap()
        .extract(sandbox.path("out"))
        .unwrap();
    assert!(
        sandbox.load::<f64>("out/keypoints.npy").1.chunks(3).all(|point| point[2] < -4.0),
        "keypoints are in feet"
    );
}

#[test]
fn a_plan_has_no_room_for_more_keypoints_than_points() {
    let sandbox = Sandbox::new();
    sandbox.write("a.xyz", encode("a.xyz", &relief(0, 500, 3.0)));
    sandbox.run(&format!("{TRAIN} --set data.path=a.xyz --set train.steps=1"));
    for line in ["describe run a.xyz --out out", "register run a.xyz a.xyz"] {
        let [few, many] = [500, 5_000_000].map(|count| {
            sandbox.refused(&format!("{line} --keypoints {count} --set memory.budget=1MiB"), &["budget"])
        });
        assert_eq!(few["needed_bytes"], many["needed_bytes"]);
    }
}

/// Strips of one relief, each overlapping the next by half, and each turned about its sensor at the origin.
fn strips(count: usize) -> Vec<(Isometry3<f64>, Vec<crate::scan_files::Point>)> {
    let strip = |index: usize| {
        let pose = Isometry3::rotation(Vector3::new(0.2, -0.1, 1.0) * index as f64);
        let (width, mut points) = (10.0 / (count + 1) as f64, relief(index as u64, 24_000, 5.0));
        let start = -2.5 + index as f64 * width / 2.0;
        points.retain(|point| (start..start + width).contains(&point.position[0]));
        points.iter_mut().for_each(|point| point.position = (pose * Point3::from(point.position)).into());
        (pose, points)
    };
    (0..count).map(strip).collect()
}

#[test]
fn merge_chains_scans_of_any_format_and_gives_a_stranger_no_place() {
    let (sandbox, strips) = (Sandbox::new(), strips(3));
    let names = ["text.ply", "6.laz", "a.csv"];
    names.iter().zip(&strips).for_each(|(name, (_, points))| sandbox.write(name, encode(name, points)));
    sandbox.write("stranger.ply", scan(0, 5000, 3.0, [-1.5; 2]));
    sandbox.run(&format!("{TRAIN} --set data.path=text.ply --set train.steps=20"));
    let line = format!("merge stranger.ply {} --model run --keypoints 1000", names.join(" "));

    let (report, notes) = sandbox.expect(0, &format!("{line} --out all.ply"));
    assert!(
        report["transforms"][0].is_null() && notes.contains("stranger.ply: it found no place"),
        "{report}"
    );
    for (index, (pose, _)) in strips.iter().enumerate() {
        let found = Matrix4::from_row_slice(&numbers(&report["transforms"][index + 1]));
        assert!((found * pose.to_homogeneous() - Matrix4::identity()).norm() < 0.03, "{report}");
    }
    let poses: Value = serde_json::from_str(&sandbox.text("all.poses.json")).unwrap();
    assert_eq!(
        [&poses["format"], &poses["scans"][1], &poses["transforms"]],
        [&json!(1), &json!("text.ply"), &report["transforms"]]
    );
    assert!(sandbox.picture("all.png").1.chunks(3).filter(|pixel| *pixel == [0, 158, 115]).count() > 1000);
    // The relief is 5 wide, and the scans have no other field in common.
    let merged = sandbox.run("info all.ply");
    assert_eq!(merged["points"], strips.iter().map(|(_, points)| points.len()).sum::<usize>());
    assert_eq!(merged["fields"], json!(["x", "y", "z", "scan"]));
    assert!(numbers(&merged["max"])[..2].iter().all(|axis| (axis - 2.5).abs() < 0.05), "{merged}");

    #[cfg(target_os = "linux")]
    crate::memory::within_smallest_budget(&sandbox, &format!("{line} --out all.laz"));
    sandbox.refused("merge text.ply --model run --out one.ply", &["found 1 scan"]);
    sandbox.refused(&format!("{line} --out text.ply"), &["also an input"]);
    let (reply, _) =
        sandbox.expect(1, "merge stranger.ply text.ply --model run --keypoints 300 --out never.ply");
    assert!(
        reply["error"].as_str().unwrap().contains("found no alignment")
            && !sandbox.path("never.png").exists()
    );
}

#[test]
fn the_benchmark_counts_all_of_register_on_pairs_that_are_not_consecutive() {
    let (sandbox, strips) = (Sandbox::new(), strips(2));
    for (number, points) in [(0, &strips[0].1), (1, &strips[1].1), (2, &strips[1].1), (3, &strips[1].1)] {
        sandbox.write(&format!("scene/cloud_bin_{number}.ply"), encode("binary.ply", points));
    }
    sandbox.write("scene/cloud_bin_4.ply", scan(0, 3000, 2.0, [-1.0; 2]));
    sandbox.run(&format!("{TRAIN} --set data.path=scene/cloud_bin_0.ply --set train.steps=20"));
    let entry = |source: usize, values: &[f64]| {
        format!("0 {source} 5\n{}\n", values.iter().map(f64::to_string).collect::<Vec<_>>().join(" "))
    };
    // Fragment 1 is consecutive, 2 is right, 3 has a wrong truth, and 4 is a stranger.
    let [right, wrong] = [strips[1].0.inverse(), strips[1].0].map(|pose| pose.to_homogeneous().transpose());
    let poses = [right, right, wrong, right];
    sandbox.write(
        "truth/gt.log",
        (1..5).map(|source| entry(source, poses[source - 1].as_slice())).collect::<String>(),
    );
    let information = |source| entry(source, nalgebra::Matrix6::<f64>::identity().as_slice());
    sandbox.write("truth/gt.info", (1..5).map(information).collect::<String>());
    let line = "evaluate run --data scene --pairs truth --keypoints 600";
    let score = sandbox.run(line);
    assert_eq!([&score["pairs"], &score["benchmark_pairs"], &score["wrong_poses"]], [4, 3, 1], "{score}");
    assert_eq!(score["benchmark_recall"], 1.0 / 3.0);
    sandbox.write("truth/gt.info", information(2));
    sandbox.refused(line, &["gt.info", "the pair 0 3"]);
}

#[test]
fn the_built_in_descriptors_align_the_lidar_pair_in_any_units_and_serve_by_name() {
    let sandbox = Sandbox::new();
    let turn = Isometry3::rotation(Vector3::new(0.0, 0.0, 2.0));
    for unit in [1.0, 1000.0] {
        sandbox.write("source.xyz", sweep("lidar-source.ply", |point| turn * point * unit));
        sandbox.write("target.xyz", sweep("lidar-target.ply", |point| point * unit));
        let report = sandbox.run("register source.xyz target.xyz");
        let mut found = Matrix4::from_row_slice(&numbers(&report["transform"])) * turn.to_homogeneous();
        found.fixed_view_mut::<3, 1>(0, 3).unscale_mut(unit);
        assert!((found - known_pose()).norm() < 0.1, "{report}");
    }
    let listed = sandbox.run("models");
    assert_eq!(listed["models"][0]["name"], "ppf-descriptors");
    assert!(sandbox.run("info ppf-descriptors")["arrays"].as_array().unwrap().len() > 10);

    // Its recipe goes on from it, on simulated scans, and a run that is resumed sees the same ones.
    let train = "train --config ppf-descriptors.toml --set model.weights=ppf-descriptors --set train.batch=32 --set train.steps=6";
    sandbox.run(&format!("{train} --set train.out=whole"));
    sandbox.run(&format!("{train} --set train.out=parts --stop-after 4"));
    sandbox.run("train --resume parts");
    assert_eq!(sandbox.losses("whole"), sandbox.losses("parts"));
    assert!(sandbox.losses("whole").iter().all(|&loss| loss < 2.5), "chance is ln 31 = 3.4");
    assert!(sandbox.text("whole/config.toml").contains("weights = \"ppf-descriptors\""));
    #[cfg(target_os = "linux")]
    crate::memory::within_smallest_budget(&sandbox, train);

    // A file of that name comes first.
    sandbox.write("ppf-descriptors", "no weights");
    sandbox.refused("register source.xyz target.xyz", &["ppf-descriptors", "not a safetensors file"]);
}
