//! Training, running and refusing models that PyTorch exported.

use std::io::{Cursor, Write};

use crate::exported_cases::{CASES, PLANS, SGD, fixture, members};
use crate::support::{Sandbox, assert_near, number};

fn zipped(members: impl IntoIterator<Item = (String, Vec<u8>)>) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in members {
        let options =
            zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
        archive.start_file(name, options).unwrap();
        archive.write_all(&bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// `images.pt2` with the first `old` in the member that ends in `member` replaced.
fn edited(member: &str, old: &str, new: &str) -> Vec<u8> {
    zipped(members(&fixture("images.pt2")).into_iter().map(|(name, bytes)| {
        if !name.ends_with(member) {
            return (name, bytes);
        }
        let text = String::from_utf8(bytes).unwrap();
        assert!(text.contains(old), "{name} has no {old}");
        (name, text.replacen(old, new, 1).into_bytes())
    }))
}

#[test]
fn every_operator_takes_pytorchs_step_in_every_plan() {
    for (case, loss) in CASES {
        let (sandbox, expected) = Sandbox::with_case(case, loss);
        sandbox.assert_pytorchs_step(case, "input.npy", &expected, "cpu");
    }
}

#[test]
fn a_gan_of_two_files_takes_pytorchs_step_and_draws() {
    let sandbox = Sandbox::new();
    let expected = sandbox.unpack("gan", ["images.npy", "noise.npy"]);
    ["generator.pt2", "discriminator.pt2"].into_iter().for_each(|name| sandbox.write(name, fixture(name)));
    let model =
        "[model]\nkind = \"pytorch\"\ngenerator = \"generator.pt2\"\ndiscriminator = \"discriminator.pt2\"\n";
    sandbox.write("net.toml", format!("{model}[data]\npath = \"data.npz\"\n{SGD}batch = 7\n"));
    sandbox.assert_pytorchs_step("gan", "noise.npy", &expected, "cpu");
    sandbox.run("sample run --out grid.png --count 4");
    sandbox.run("export run --part generator --out generator.safetensors");
    assert!(sandbox.tensors_in("generator.safetensors").contains_key("0.weight"));
    sandbox.refused("train --config net.toml --set model.discriminator=generator.pt2", &["[5]", "[1, 8, 8]"]);
    sandbox.refused("train --config net.toml --set model.file=generator.pt2", &["either model.file"]);
}

#[test]
fn a_run_and_its_weights_need_the_file_no_more() {
    let (sandbox, _) = Sandbox::with_case("images", "cross-entropy");
    let train =
        "train --config net.toml --set train.steps=4 --set train.batch=3 --set optimizer.momentum=0.9";
    sandbox.run(&format!("{train} --set train.out=whole"));
    sandbox.run(&format!("{train} --set train.out=run --stop-after 2"));
    sandbox.write("net.pt2", fixture("evalmode.pt2"));
    sandbox.refused("train --resume run", &["model.file", "another graph"]);
    std::fs::remove_file(sandbox.path("net.pt2")).unwrap();
    sandbox.run("train --resume run");
    assert_eq!(sandbox.read("run/model.safetensors"), sandbox.read("whole/model.safetensors"));

    sandbox.run("infer run --input input.npy --out expected.npy");
    for file in ["net.safetensors", "net.npz", "net.bpk"] {
        sandbox.run(&format!("export run --out {file}"));
        sandbox.run(&format!("infer {file} --input input.npy --out found.npy"));
        assert_eq!(sandbox.read("found.npy"), sandbox.read("expected.npy"), "{file}");
    }
    sandbox.run("export run --out net.onnx");
    sandbox.run("train --config pytorch.toml --set model.weights=net.npz --set data.path=data.npz --set train.steps=1");
}

#[test]
fn frozen_layers_stay_and_reset_layers_come_from_the_file() {
    let (sandbox, _) = Sandbox::with_case("images", "cross-entropy");
    let start = sandbox.initial_weights();
    sandbox.run("train --config net.toml --set train.out=first --set model.freeze=stem.,gate.1.bias --set optimizer.weight_decay=0.1");
    let first = sandbox.tensors_in("first/model.safetensors");
    for name in start.keys().filter(|name| name.ends_with("weight") || name.ends_with("bias")) {
        assert_eq!(first[name] == start[name], name.starts_with("stem.") || name == "gate.1.bias", "{name}");
    }
    let again = "train --config net.toml --set model.weights=first/model.safetensors --set optimizer.lr=0";
    sandbox.run(&format!("{again} --set train.out=second --set model.reset=fc"));
    let second = sandbox.tensors_in("second/model.safetensors");
    assert_eq!(
        (&second["fc.weight"], &second["block.0.weight"]),
        (&start["fc.weight"], &first["block.0.weight"])
    );
    sandbox.refused(
        "summary net.pt2 --set model.freeze=layer1",
        &["model.freeze", "layer1", "stem, block, gate, fc"],
    );
    sandbox.refused(
        "train --config net.toml --set model.freeze=stem,block,gate,fc",
        &["model.freeze", "no parameter"],
    );
}

#[test]
fn a_model_in_eval_mode_trains_with_frozen_norms_and_says_so() {
    let (sandbox, _) = Sandbox::with_case("images", "cross-entropy");
    sandbox.write("net.pt2", fixture("evalmode.pt2"));
    let (start, (_, notes)) =
        (sandbox.initial_weights(), sandbox.expect(0, "train --config net.toml --set train.out=run"));
    assert!(notes.contains("eval mode") && notes.contains("2 norms"), "{notes}");
    let found = sandbox.tensors_in("run/model.safetensors");
    assert_eq!(
        (&found["stem.1.running_var"], &found["stem.1.num_batches_tracked"]),
        (&vec![1.0; 6], &vec![0.0])
    );
    assert_ne!(found["stem.1.weight"], start["stem.1.weight"]);
}

#[test]
fn masks_have_their_rates_whatever_the_chunk_and_are_off_in_inference() {
    let (sandbox, samples) = (Sandbox::new(), 4000);
    sandbox.write("net.pt2", fixture("random.pt2"));
    sandbox.save("input.npy", "<f4", &[samples, 1, 6, 6], &vec![1.0; samples * 36]);
    sandbox.save("target.npy", "<f4", &[samples, 4, 6, 6], &vec![0.0; samples * 4 * 36]);
    sandbox.zip("data.npz", &["input.npy", "target.npy"], false);
    let model =
        "[model]\nkind = \"pytorch\"\nfile = \"net.pt2\"\nloss = \"mse\"\n[data]\npath = \"data.npz\"\n";
    sandbox.write("net.toml", format!("{model}{SGD}batch = {samples}\n"));
    let gains = |plan: &str| {
        sandbox.run(&format!("train --config net.toml --set train.out=run --overwrite {plan}"));
        sandbox.tensors_in("run/model.safetensors").remove("gain").unwrap()
    };
    let plain = gains(PLANS[0]);
    // The mean square of a mask that keeps a share `p` is 1 / p, and each gain has a quarter of the loss.
    let squares: Vec<_> = plain.iter().map(|gain| (1.0 - gain) / 0.1 * 2.0).collect();
    assert_near(&squares, &[1.0 / 0.8, 1.0 / 0.4, 1.0 / 0.75, 1.0 / 0.5], 0.04);
    assert_near(&gains("--set memory.strategy=fused --set memory.chunk=333"), &plain, 1e-5);
    sandbox.run("infer run --input input.npy --out found.npy");
    let expected: Vec<_> = (0..samples * 4 * 36).map(|index| plain[index / 36 % 4]).collect();
    assert_near(&sandbox.load::<f32>("found.npy").1, &expected, 1e-4);
}

#[test]
fn summary_and_bench_need_no_config_and_take_other_sizes() {
    let sandbox = Sandbox::new();
    ["images.pt2", "points.pt2", "norms.pt2"].into_iter().for_each(|name| sandbox.write(name, fixture(name)));
    let shape_of = |summary: &serde_json::Value, name: &str| {
        summary["layers"].as_array().unwrap().iter().find(|layer| layer["name"] == name).unwrap()["shape"]
            .to_string()
    };
    let summary = sandbox.run("summary images.pt2 --input 64,3,96,80 --measure");
    assert_eq!(
        (shape_of(&summary, "stem.0"), shape_of(&summary, "fc")),
        ("[64,6,48,40]".into(), "[64,4]".into())
    );
    assert_eq!(summary["parameters"], 598);
    assert!(number(&summary["measured_peak_bytes"]) <= number(&summary["peak_bytes"]));
    assert_eq!(shape_of(&sandbox.run("summary points.pt2 --input 9,3,100"), "bn"), "[9,6,100]");
    assert_eq!(sandbox.run("summary images.pt2")["input"].to_string(), "[2,3,21,18]");
    sandbox.run("bench images.pt2 --input 8,3,32,32 --chunks 4 --runs 1");
    sandbox.refused("summary images.pt2 --input 8,1,32,32", &["stem.0", "3 channels"]);
    sandbox.refused("summary norms.pt2 --input 8,3,5,9", &["norms.6"]);
}

#[test]
fn all_that_stands_in_the_way_is_listed_at_once() {
    let sandbox = Sandbox::new();
    sandbox.write("net.pt2", fixture("unsupported.pt2"));
    let causes = [
        "net.pt2",
        "fold (im2col.default)",
        "mean (mean.dim): it mixes the samples",
        "cumsum (cumsum.default)",
    ];
    sandbox.refused("summary net.pt2", &causes);
    sandbox.refused("train --config pytorch.toml", &["model.file", "torch.export.save"]);
}

#[test]
fn other_and_damaged_files_are_refused_with_the_cure() {
    let (sandbox, _) = Sandbox::with_case("images", "cross-entropy");
    sandbox.run("train --config net.toml --set train.out=run");
    sandbox.run("export run --out net.onnx");
    let archive = |names: &[&str]| zipped(names.iter().map(|name| (format!("net/{name}"), vec![0x80])));
    let (whole, cure) =
        (zipped(members(&fixture("images.pt2"))), "torch.export.save(torch.export.export(model.train()");
    let mut flipped = whole.clone();
    flipped[whole.windows(6).position(|bytes| bytes == b"conv2d").unwrap()] = b'k';
    for (bytes, causes) in [
        (sandbox.read("net.onnx"), ["ONNX", cure]),
        (sandbox.read("run/model.safetensors"), ["no graph", cure]),
        (archive(&["data.pkl"]), ["no graph", cure]),
        (archive(&["data.pkl", "constants.pkl"]), ["TorchScript", cure]),
        (whole[..whole.len() / 2].to_vec(), ["damaged", cure]),
        (flipped, ["damaged", "model.json"]),
        (edited("model.json", "\"major\": 8", "\"major\": 9"), ["schema version 9", "upgrade"]),
        (
            edited(
                "model.json",
                "\"arg\": {\"as_tensor\": {\"name\": \"conv2d\"",
                "\"arg\": {\"as_tensor\": {\"name\": \"linear\"",
            ),
            ["cycle", "linear"],
        ),
        (
            edited("weights_config.json", "\"as_int\": 6", "\"as_int\": 6000000000"),
            ["stem.0.weight claims", "holds 1800"],
        ),
    ] {
        sandbox.write("bad.pt2", bytes);
        sandbox.refused("summary bad.pt2", &[&["bad.pt2"], &causes[..]].concat());
    }
    sandbox.refused("summary net.pt2 --plot net.pt2", &["also an input"]);
}
