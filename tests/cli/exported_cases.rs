//! Models that PyTorch exported, and its own results in f64. reference/exported.py wrote the files.

use std::collections::BTreeMap;
use std::io::{Cursor, Read};

use safetensors::{Dtype, SafeTensors};

use crate::support::{Sandbox, assert_near, in_source};

pub const CASES: [(&str, &str); 10] = [
    ("images", "cross-entropy"),
    ("points", "l1"),
    ("convolutions", "mse"),
    ("volumes", "dice+cross-entropy"),
    ("norms", "mse"),
    ("activations", "mse"),
    ("resampling", "mse"),
    ("shapes", "mse"),
    ("arithmetic", "mse"),
    ("attention", "binary-cross-entropy"),
];
pub const PLANS: [&str; 4] = [
    "--set memory.strategy=plain",
    "--set memory.strategy=chunked --set memory.chunk=2",
    "--set memory.strategy=fused --set memory.chunk=1 --set memory.boundaries=replay",
    "--set memory.strategy=fused --set memory.chunk=2 --set memory.boundaries=keep",
];
pub const SGD: &str = "[optimizer]\nkind = \"sgd\"\nlr = 0.1\n[train]\nsteps = 1\npictures = false\n";

type Tensors = BTreeMap<String, Vec<f32>>;

pub fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(in_source("tests/cli/exported").join(name)).unwrap()
}

pub fn members(archive: &[u8]) -> Vec<(String, Vec<u8>)> {
    let mut archive = zip::ZipArchive::new(Cursor::new(archive)).unwrap();
    let names: Vec<String> = archive.file_names().flatten().map(Into::into).collect();
    let read = |name: String| {
        let mut bytes = Vec::new();
        archive.by_name(&name).unwrap().read_to_end(&mut bytes).unwrap();
        (name, bytes)
    };
    names.into_iter().map(read).collect()
}

impl Sandbox {
    /// Unpacks a case's arrays, and writes `data.npz` with those that are named.
    pub fn unpack(&self, case: &str, data: [&str; 2]) -> Tensors {
        let mut arrays = Tensors::new();
        for (name, bytes) in members(&fixture(&format!("{case}.npz"))) {
            self.write(&name, bytes);
            arrays.insert(name.trim_end_matches(".npy").into(), self.load::<f32>(&name).1);
        }
        self.zip("data.npz", &data, false);
        arrays
    }

    /// With `net.pt2`, its batch, and `net.toml` for one step. Returns PyTorch's results too.
    pub fn with_case(case: &str, loss: &str) -> (Self, Tensors) {
        let sandbox = Self::new();
        let arrays = sandbox.unpack(case, ["input.npy", "target.npy"]);
        let batch = sandbox.load::<f32>("input.npy").0[0];
        sandbox.write("net.pt2", fixture(&format!("{case}.pt2")));
        let model = format!("[model]\nkind = \"pytorch\"\nfile = \"net.pt2\"\nloss = \"{loss}\"\n");
        sandbox.write("net.toml", format!("{model}[data]\npath = \"data.npz\"\n{SGD}batch = {batch}\n"));
        (sandbox, arrays)
    }

    pub fn tensors_in(&self, file: &str) -> Tensors {
        let bytes = self.read(file);
        let values = |view: safetensors::tensor::TensorView| match view.dtype() {
            Dtype::I64 => {
                view.data().as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes) as f32).collect()
            }
            _ => view.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
        };
        SafeTensors::deserialize(&bytes)
            .unwrap()
            .tensors()
            .into_iter()
            .map(|(name, view)| (name, values(view)))
            .collect()
    }

    /// The tensors of `net.toml`'s model before any step.
    pub fn initial_weights(&self) -> Tensors {
        self.run("train --config net.toml --set optimizer.lr=0 --set train.out=still");
        self.tensors_in("still/model.safetensors")
    }

    /// Holds each plan's step, and then inference on `input`, to PyTorch's. Both run on `device`.
    pub fn assert_pytorchs_step(&self, case: &str, input: &str, expected: &Tensors, device: &str) {
        let start = self.initial_weights();
        let change = |tensors: &Tensors, name: &String| -> Vec<f32> {
            let is_statistic = name.contains("running_") || name.ends_with("tracked");
            tensors[name]
                .iter()
                .zip(&start[name])
                .map(|(now, start)| if is_statistic { *now } else { now - start })
                .collect()
        };
        let is_tensor = |name: &&String| {
            !["input", "target", "images", "noise", "loss", "output"].contains(&name.as_str())
        };
        for plan in PLANS {
            println!("{case}: {plan}");
            self.run(&format!(
                "train --config net.toml --set train.out=run --overwrite --device {device} {plan}"
            ));
            assert_near(&self.losses("run"), &expected["loss"], 1e-5);
            let found = self.tensors_in("run/model.safetensors");
            assert!(found.keys().eq(expected.keys().filter(is_tensor)), "{:?}", found.keys());
            for name in found.keys() {
                // Storing a weight in f32 rounds it by about 1e-7 of its size.
                let rounding =
                    4e-7 * expected[name].iter().map(|value| value * value).sum::<f32>().sqrt() + 1e-7;
                let (ours, theirs) = (change(&found, name), change(expected, name));
                let error = ours.iter().zip(&theirs).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
                let size = theirs.iter().map(|value| value * value).sum::<f32>().sqrt();
                assert!(error <= 2e-4 * size + rounding, "{name} is off by {error} in {size}");
            }
            self.run(&format!(
                "infer run --input {input} --out found.npy --device {device} {}",
                plan.split(" --set memory.b").next().unwrap()
            ));
            let (shape, output) = self.load::<f32>("found.npy");
            assert_eq!(shape, self.load::<f32>("output.npy").0);
            assert_near(&output, &expected["output"], 1e-4);
        }
    }
}
