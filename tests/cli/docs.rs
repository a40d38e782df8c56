//! The commands of the README and the guides, on small files of the names that they use.

use std::path::Path;

use crate::classes::write_photos;
use crate::support::{Sandbox, noise, sample};

fn read(path: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

/// Each command of ours on a page, with the output that the page shows for it.
fn commands(page: &str) -> Vec<(String, String)> {
    let (text, mut found) = (String::from_utf8(read(page)).unwrap(), Vec::<(String, String)>::new());
    for block in text.split("```").skip(1).step_by(2) {
        let (language, lines) = block.split_once('\n').unwrap();
        for line in lines.lines() {
            match (language, line.strip_prefix("$ ")) {
                ("sh", _) => found.push((
                    line.split(" #").next().unwrap().replace("cargo run --release --bin train --", "train"),
                    String::new(),
                )),
                ("console", Some(command)) => found.push((command.into(), String::new())),
                ("console", None) => found.last_mut().unwrap().1 += &format!("{line}\n"),
                _ => {}
            }
        }
    }
    found.retain(|(command, _)| !command.starts_with("cargo "));
    found
}

/// Every command must succeed, and print each word that the page shows. Training is cut to two steps.
fn follow(page: &str, sandbox: &Sandbox) {
    let all = commands(page);
    assert!(all.len() >= 2, "{page} has lost its commands");
    for (command, shown) in all {
        let mut line = command.trim_start_matches("leanburn ").replace("maps/*.npy", "maps/0.npy maps/1.npy");
        if line.starts_with("train ") {
            line += " --set train.steps=2";
        }
        let output = sandbox.command(&line).output().unwrap();
        let printed = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
        assert!(output.status.success(), "{page}: {line}\n{printed}");
        // Numbers and their units differ, and so do the layers of a model that stands for the reader's own.
        let is_fixed = |word: &&str| word.len() > 3 && word.chars().all(char::is_alphabetic);
        for word in shown.split_whitespace().filter(is_fixed) {
            assert!(
                printed.contains(word.trim_end_matches('s')),
                "{page} shows `{word}` for {command}, which prints\n{printed}"
            );
        }
    }
}

fn with_scans() -> Sandbox {
    let sandbox = Sandbox::new();
    for name in ["lidar-source.ply", "lidar-target.ply"] {
        sandbox.write(name, sample(name));
        sandbox.write(&format!("scans/{name}"), sample(name));
    }
    sandbox.run("register lidar-source.ply lidar-target.ply --out tile.laz");
    sandbox
}

#[test]
fn the_readme() {
    let sandbox = with_scans();
    write_photos(&sandbox, "photos", 40);
    follow("README.md", &sandbox);
}

#[test]
fn the_budget_guide() {
    follow("docs/guides/budget.md", &Sandbox::new());
}

#[test]
fn the_pytorch_guide() {
    let sandbox = Sandbox::new();
    sandbox.write("net.pt2", read("tests/cli/exported/images.pt2"));
    write_photos(&sandbox, "photos", 40);
    follow("docs/guides/pytorch.md", &sandbox);
}

#[test]
fn the_scans_guide() {
    follow("docs/guides/scans.md", &with_scans());
}

#[test]
fn the_arrays_guide() {
    let sandbox = Sandbox::new();
    for map in 0..2 {
        sandbox.save(&format!("maps/{map}.npy"), "<f4", &[3, 4], &noise(map, 12));
    }
    sandbox.save("mask.npy", "|u1", &[1, 2, 50, 50], &[1.0; 5000]);
    follow("docs/guides/arrays.md", &sandbox);
}
