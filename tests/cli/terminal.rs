//! What the commands print for people, against the snapshots beside this file.

use std::path::Path;

use crate::support::{Sandbox, TINY, noise};

/// The words of `text`, without the times, sizes and errors that differ between machines. Counts and shapes stay.
fn stable_words(text: &str) -> Vec<&str> {
    let words: Vec<_> = text.split_whitespace().collect();
    let is_unit =
        |word: &str| ["B", "KiB", "MiB", "GiB", "s"].contains(&word.trim_end_matches([',', '.', ';', ')']));
    let is_count =
        |word: &str| word.contains([',', 'x']) && word.chars().all(|letter| "0123456789,x".contains(letter));
    let is_figure =
        |word: &str| word.trim_start_matches(['(', '±']).starts_with(|first: char| first.is_ascii_digit());
    words.into_iter().filter(|word| !is_unit(word) && (is_count(word) || !is_figure(word))).collect()
}

#[track_caller]
fn assert_snapshot(sandbox: &Sandbox, name: &str, line: &str) {
    // With one instruction set, the kernels' scratch ranks the layers alike on every machine.
    let output = sandbox.command(line).env("LEANBURN_ISA", "portable").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let (text, path) = (
        String::from_utf8(output.stdout).unwrap(),
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/snapshots").join(name),
    );
    if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
        std::fs::write(&path, &text).unwrap();
    }
    assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
    assert!(
        stable_words(&text) == stable_words(&std::fs::read_to_string(path).unwrap()),
        "{name} is now:\n{text}"
    );
}

#[test]
fn a_zoo_models_reports_read_as_their_snapshots() {
    let sandbox = Sandbox::new();
    assert_snapshot(&sandbox, "gan-summary.txt", "summary --config gan.toml --set threads=1");
    assert_snapshot(&sandbox, "ppf-bench.txt", &format!("bench {TINY} --set threads=1 --chunks 2 --runs 1"));
    sandbox.run(&format!("train {TINY} --set train.out=run"));
    sandbox.save("x.npy", "<f4", &[3, 16, 4], &noise(0, 3 * 16 * 4));
    assert_snapshot(&sandbox, "ppf-evaluate.txt", "evaluate run --data x.npy");
    assert_snapshot(&sandbox, "ppf-info.txt", "info run");
}

#[test]
fn resnet_18s_reports_read_as_their_snapshots() {
    let (sandbox, model) =
        (Sandbox::new(), "--config resnet.toml --set model.width=64 --set model.classes=2 --set threads=1");
    assert_snapshot(&sandbox, "resnet-summary.txt", &format!("summary {model} --input 32,3,224,224"));
    assert_snapshot(
        &sandbox,
        "resnet-bench.txt",
        &format!("bench {model} --input 2,3,33,33 --strategies plain,fused --chunks 2 --runs 1 --inference"),
    );
    sandbox.save("input.npy", "<f4", &[2, 3, 33, 33], &noise(0, 2 * 3 * 33 * 33));
    sandbox.save("target.npy", "<i8", &[2], &[0.0, 1.0]);
    sandbox.zip("data.npz", &["input.npy", "target.npy"], false);
    sandbox.run(&format!("train {model} --set data.path=data.npz --set train.steps=1 --set train.out=run"));
    assert_snapshot(&sandbox, "resnet-evaluate.txt", "evaluate run --data data.npz");
    assert_snapshot(&sandbox, "resnet-info.txt", "info run");

    let info = sandbox.run("info run");
    let head = info["modules"].as_array().unwrap().iter().find(|module| module["name"] == "fc").unwrap();
    assert_eq!(head["bytes"], 4 * (512 * 2 + 2));
    assert_eq!(
        info["bytes"],
        info["arrays"].as_array().unwrap().iter().map(|array| array["bytes"].as_u64().unwrap()).sum::<u64>()
    );
}

#[test]
fn summary_folds_to_any_depth_and_takes_the_shapes_of_training_arrays() {
    let sandbox = Sandbox::new();
    let text = |line: &str| String::from_utf8(sandbox.command(line).output().unwrap().stdout).unwrap();
    let has_row = |text: &str, name: &str| text.lines().any(|line| line.starts_with(&format!("{name} ")));
    let [shallow, deep] =
        ["--depth 1", "--depth 9 --wide"].map(|view| text(&format!("summary --config resnet.toml {view}")));
    assert!(
        has_row(&shallow, "layer1")
            && !has_row(&shallow, "layer1.0")
            && has_row(&deep, "layer1.0.conv1")
            && deep.contains("optimizer")
    );
    for (line, input) in [
        ("pointcloud.toml --input 3,32,256,4", "[96,256,4]"),
        ("voxel.toml --set model.in_channels=8 --input 8,6,6,6", "[1,8,6,6,6]"),
        ("unet.toml --input 2,4,16,16,16", "[2,4,16,16,16]"),
    ] {
        assert_eq!(sandbox.run(&format!("summary --config {line}"))["input"].to_string(), input);
    }
}
