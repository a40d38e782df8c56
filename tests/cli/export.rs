use burn::module::Module;
use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::tensor::activation::relu;
use burn::tensor::{Device, Tensor, TensorData};
use serde_json::json;

use crate::support::{MODELS, Sandbox, TINY, assert_near, noise, number};

#[test]
fn every_models_weights_come_back_from_every_format() {
    for model in MODELS {
        let sandbox = Sandbox::new();
        sandbox.run(&format!("train {model} --set train.steps=2 --set train.out=run"));
        for format in ["safetensors", "bpk", "NPZ"] {
            sandbox.run(&format!("export run --out there.{format}"));
            sandbox.run(&format!("export there.{format} --out back.safetensors"));
            assert!(sandbox.read("back.safetensors") == sandbox.read("run/model.safetensors"), "{format}");
            sandbox.run(&format!("train {model} --set train.steps=1 --set model.weights=there.{format}"));
        }
        sandbox.run("export run --out graph.onnx");
        sandbox.refused("export graph.onnx --out back.npz", &["ONNX is written but not read"]);
    }
}

fn encoded(sandbox: &Sandbox, model: &str) -> Vec<f32> {
    sandbox.save("x.npy", "<f4", &[3, 9, 4], &noise(0, 108));
    sandbox.run(&format!("infer {model} --input x.npy --out y.npy"));
    sandbox.load("y.npy").1
}

#[test]
fn a_part_at_half_precision_is_half_the_file_and_runs_alone() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("train {TINY} --set train.out=run"));
    let whole = encoded(&sandbox, "run");
    for (format, dtype) in [("safetensors", "bf16"), ("bpk", "bf16"), ("npz", "f16"), ("onnx", "f16")] {
        let [full, half] = ["f32", dtype]
            .map(|dtype| number(&sandbox.run(&format!("export run --part encoder --dtype {dtype} --out {dtype}.{format}"))["bytes"]));
        assert!((0.5..0.52).contains(&(half / full)), "{format}: {half} of {full}");
        if format != "onnx" {
            assert_eq!(encoded(&sandbox, &format!("f32.{format}")), whole);
            assert_near(&encoded(&sandbox, &format!("{dtype}.{format}")), &whole, 1e-2);
        }
    }
    let listed = &sandbox.run("info f16.npz")["arrays"][0];
    assert_eq!(
        *listed,
        json!({ "name": "conv1.weight", "shape": [64, 4, 1], "type": "f16", "bytes": 64 * 4 * 2 })
    );
    sandbox.refused("infer f32.bpk --part whole --input x.npy --out y.npy", &["only the encoder"]);
    sandbox.refused(&format!("train {TINY} --set model.weights=f32.bpk"), &["only the encoder"]);
    sandbox.refused("export run --dtype bf16 --out x.npz", &["NumPy has no bf16"]);
    sandbox.refused("export run --part generator --out x.npz", &["has no generator"]);
    sandbox.refused("export run --out x.pt", &[".safetensors, .bpk, .npz or .onnx"]);
    sandbox.refused("export run --out run/model.safetensors", &["also an input"]);
}

/// `PatchEncoder` of reference/models.py, as any Burn program would write it.
#[derive(Module, Debug)]
struct Encoder {
    conv1: Conv1d,
    conv2: Conv1d,
    conv3: Conv1d,
    bn1: BatchNorm,
    bn2: BatchNorm,
    bn3: BatchNorm,
    fc1: Linear,
    fc2: Linear,
}

#[test]
fn burns_own_layers_load_a_bpk_as_it_is() {
    let (sandbox, device) = (Sandbox::new(), Device::flex());
    // Only values show whether a square weight was transposed.
    sandbox.run(&format!("train {TINY} --set model.hidden=512 --set train.out=run"));
    sandbox.run("export run --part encoder --out encoder.bpk");
    let [conv1, conv2, conv3] =
        [[4, 64], [64, 128], [128, 256]].map(|[from, to]| Conv1dConfig::new(from, to, 1).init(&device));
    let [bn1, bn2, bn3] = [64, 128, 256].map(|width| BatchNormConfig::new(width).init(&device));
    let [fc1, fc2] = [704, 512].map(|inputs| LinearConfig::new(inputs, 512).init(&device));
    let model =
        Encoder { conv1, conv2, conv3, bn1, bn2, bn3, fc1, fc2 }.load_file(sandbox.path("encoder.bpk"));

    let patches = Tensor::<3>::from_data(TensorData::new(noise(0, 108), [3, 9, 4]), &device).swap_dims(1, 2);
    let first = relu(model.bn1.forward(model.conv1.forward(patches)));
    let second = relu(model.bn2.forward(model.conv2.forward(first.clone())));
    let third = relu(model.bn3.forward(model.conv3.forward(second.clone())));
    let joined = Tensor::cat(vec![first, second, third.clone(), third.max_dim(2).repeat_dim(2, 9)], 1);
    let codewords = relu(model.fc2.forward(relu(model.fc1.forward(joined.swap_dims(1, 2))))).max_dim(1);
    assert_near(codewords.to_data().as_slice().unwrap(), &encoded(&sandbox, "run"), 1e-5);
}

#[test]
fn every_format_names_each_tensor_that_does_not_fit() {
    let sandbox = Sandbox::new();
    let gan = format!("train {}", crate::gan::SMALL);
    sandbox.run(&format!("{gan} --set train.out=run"));
    for format in ["safetensors", "bpk", "npz"] {
        sandbox.run(&format!("export run --out w.{format}"));
        sandbox.refused(
            &format!("{gan} --set model.size=32 --set model.weights=w.{format}"),
            &[
                "generator.0.weight is [5, 8, 4, 4] in the file and [5, 16, 4, 4] in the model",
                "generator.9.weight [4, 1, 4, 4] is missing",
            ],
        );
    }
}

#[test]
fn a_pickle_is_never_run() {
    let sandbox = Sandbox::new();
    // {"a": os.mkdir("ran")}
    sandbox.write("model.pt", b"\x80\x02}X\x01\0\0\0acos\nmkdir\nX\x03\0\0\0ran\x85Rs.");
    sandbox.refused(&format!("train {TINY} --set model.weights=model.pt"), &["model.pt", "torch.save"]);
    assert!(!sandbox.path("ran").exists());
}
