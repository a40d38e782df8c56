//! The voxel block through the commands and the library.

use burn::tensor::{Device, Tensor, TensorData};
use leanburn::models::VoxelBlock;

use crate::support::{Sandbox, assert_near, noise, number};

const SMALL: &str =
    "--config voxel.toml --set model.in_channels=3 --set model.out_channels=5 --set train.steps=2";
const VOLUME: usize = 6 * 4 * 7;

/// Of `[2, channels, VOLUME]`.
fn channels_last(values: &[f32]) -> Vec<f32> {
    let channels = values.len() / 2 / VOLUME;
    let place =
        |at: usize| (at / channels / VOLUME * channels + at % channels) * VOLUME + at / channels % VOLUME;
    (0..values.len()).map(|at| values[place(at)]).collect()
}

/// The same two grids as `first.npz` and `first.npy`, and with channels last as `last.npz` and `input.npy`.
fn with_grids() -> Sandbox {
    let (sandbox, arrays) = (Sandbox::new(), [("input.npy", 3), ("target.npy", 5)]);
    for (name, channels) in arrays {
        sandbox.save(name, "<f4", &[2, channels, 6, 4, 7], &noise(channels as u64, 2 * channels * VOLUME));
    }
    sandbox.zip("first.npz", &["input.npy", "target.npy"], false);
    sandbox.write("first.npy", sandbox.read("input.npy"));
    for (name, channels) in arrays {
        let values = channels_last(&noise(channels as u64, 2 * channels * VOLUME));
        sandbox.save(name, ">f8F", &[2, 6, 4, 7, channels], &values);
    }
    sandbox.zip("last.npz", &["target.npy", "input.npy"], true);
    sandbox
}

#[test]
fn both_layouts_give_the_same_run_and_slabs_give_the_modules_output() {
    let sandbox = with_grids();
    sandbox.run(&format!("train {SMALL} --set data.path=first.npz --set train.out=a"));
    sandbox.run(&format!(
        "train {SMALL} --set data.path=last.npz --set data.layout=channels-last --set train.out=b"
    ));
    assert_eq!(sandbox.metric("a", "loss"), sandbox.metric("b", "loss"));

    let device = Device::flex();
    let input = Tensor::from_data(TensorData::new(noise(3, 6 * VOLUME), [2, 3, 6, 4, 7]), &device);
    let block = VoxelBlock::load(sandbox.path("a/model.safetensors"), &device).unwrap();
    let expected: Vec<f32> = block.forward(input).into_data().try_into_vec().unwrap();
    for plan in ["", "--set memory.chunk=4", "--set memory.chunk=1 --set memory.strategy=chunked"] {
        sandbox.run(&format!("infer a --input first.npy --out a.npy {plan}"));
        sandbox.run(&format!("infer b --input input.npy --out b.npy {plan}"));
        let (first, last) = (sandbox.load::<f32>("a.npy"), sandbox.load::<f32>("b.npy"));
        assert_eq!([first.0, last.0], [[2, 5, 6, 4, 7], [2, 6, 4, 7, 5]]);
        assert_near(&first.1, &expected, 1e-5);
        assert_near(&last.1, &channels_last(&expected), 1e-5);
    }
    let errors = expected.iter().zip(noise(5, 10 * VOLUME)).map(|(output, target)| (output - target).powi(2));
    let loss = number(&sandbox.run("evaluate a --data first.npz --set memory.chunk=5")["loss"]);
    assert_near(&[loss as f32], &[errors.sum::<f32>() / expected.len() as f32], 1e-5);
}

#[test]
fn the_preset_learns_to_complete_the_built_in_scan() {
    let sandbox = Sandbox::new();
    let report = sandbox.run("train --config voxel.toml --set data.grid=8 --set train.steps=250");
    assert!(number(&report["eval_iou"]) > 1.2 * number(&report["input_iou"]), "{report}");
    assert!(sandbox.picture("runs/voxel/grids.png").1.iter().any(|&value| value < 255));
}

#[test]
fn what_cannot_run_is_refused_before_the_run() {
    let sandbox = with_grids();
    for name in ["input.npy", "target.npy"] {
        sandbox.save(name, "<f4", &[3, 3, 1, 1, 1], &noise(0, 9));
    }
    sandbox.zip("specks.npz", &["input.npy", "target.npy"], false);
    sandbox.zip("half.npz", &["input.npy"], false);
    sandbox.write("cut.npz", &sandbox.read("first.npz")[..999]);
    for (settings, causes) in [
        ("model.kernel=4", &["model.kernel", "even", "3 or 5"][..]),
        ("data.path=first.npz --set model.in_channels=2", &["first.npz[input]", "2 from model.in_channels"]),
        (
            "data.path=first.npz --set model.out_channels=2",
            &["first.npz[target]", "2 from model.out_channels"],
        ),
        ("data.path=last.npz", &["last.npz[input]", "data.layout = \"channels-last\""]),
        ("data.path=specks.npz --set model.out_channels=3 --set train.batch=2", &["one value a channel"]),
        ("data.path=half.npz", &["half.npz", "target"]),
        ("data.path=cut.npz", &["cut.npz", "not a whole .npz"]),
        ("data.grid=8", &["model.in_channels", "a cube"]),
    ] {
        sandbox.refused(&format!("train {SMALL} --set {settings}"), causes);
    }
    sandbox.refused(&format!("summary {SMALL} --input 1,3,1,1,1"), &["--input", "one value a channel"]);
    assert!(!sandbox.path("runs").exists());
}
