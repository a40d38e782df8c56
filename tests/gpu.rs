//! The binaries on a GPU: the first that `leanburn devices` lists, or the one that `LEANBURN_TEST_DEVICE` names.

#[path = "cli/exported_cases.rs"]
mod exported_cases;
#[expect(dead_code, reason = "it serves the other tests too")]
#[path = "cli/support.rs"]
mod support;

use std::sync::LazyLock;

use support::{MIB, MODELS, Sandbox, TINY, assert_near, noise, number, sample};

static GPU: LazyLock<String> = LazyLock::new(|| {
    let first = || {
        Sandbox::new().run("devices")["devices"][1]["device"]
            .as_str()
            .expect("no GPU adapter was found")
            .into()
    };
    std::env::var("LEANBURN_TEST_DEVICE").unwrap_or_else(|_| first())
});

#[test]
fn the_small_models_train_as_on_the_cpu_and_resume_on_the_other_device() {
    assert_train_as_on_the_cpu(&MODELS[..4]);
}

/// A software driver takes minutes to compile their kernels.
#[test]
fn the_deep_models_train_as_on_the_cpu_and_resume_on_the_other_device() {
    assert_train_as_on_the_cpu(&MODELS[4..]);
}

fn assert_train_as_on_the_cpu(models: &[&str]) {
    for model in models {
        let (sandbox, gpu) = (Sandbox::new(), &*GPU);
        // With so large an epsilon, Adam does not magnify the rounding of a gradient that should be zero.
        let train =
            format!("train {model} --set train.steps=5 --set optimizer.eps=1e-3 --set memory.chunk=3");
        sandbox.run(&format!("{train} --set train.out=cpu"));
        sandbox.run(&format!("{train} --set train.out=both --stop-after 1"));
        let report =
            sandbox.run(&format!("train --resume both --device {gpu} --set memory.chunk=3 --stop-after 3"));
        assert!(number(&report["peak_device_bytes"]) <= number(&report["predicted_peak_bytes"]), "{report}");
        sandbox.run("train --resume both --device cpu");
        assert_near(&sandbox.losses("both"), &sandbox.losses("cpu"), 1e-4);
    }
}

#[test]
fn every_operator_takes_pytorchs_step_in_every_plan() {
    // Side by side, since most of the time goes to compiling kernels on one core.
    std::thread::scope(|scope| {
        for (case, loss) in exported_cases::CASES {
            scope.spawn(move || {
                let (sandbox, expected) = Sandbox::with_case(case, loss);
                sandbox.assert_pytorchs_step(case, "input.npy", &expected, &GPU);
            });
        }
    });
}

/// The tolerance is for f16 and TF32, which both keep 11 bits.
#[test]
#[ignore = "it needs a device with tensor cores"]
fn tensor_cores_train_as_f32_does_to_their_rounding() {
    let wide = "--config voxel.toml --set data.grid=6 --set train.batch=2 --set model.out_channels=64";
    for model in [TINY, wide, MODELS[3]] {
        let sandbox = Sandbox::new();
        let [exact, rounded] = ["f32", "tensor-core"].map(|precision| {
            let settings =
                format!("--device {} --set precision={precision} --set memory.strategy=fused", *GPU);
            sandbox.run(&format!("bench-worker {model} {settings} --runs 0 --result gradient"));
            let bytes = sandbox.read("gradient");
            bytes.as_chunks().0.iter().map(|&value| f64::from_ne_bytes(value) as f32).collect::<Vec<_>>()
        });
        assert!(exact != rounded, "{model} did not use tensor cores");
        assert_near(&rounded, &exact, 5e-2);
    }
}

#[test]
fn boundaries_that_go_to_the_host_give_the_bits_of_those_that_stay() {
    let sandbox = Sandbox::new();
    let train = format!("train {} --device {} --set train.steps=2 --set memory.chunk=3", MODELS[1], *GPU);
    let spilled = ["keep", "spill"].map(|rule| {
        let report = sandbox.run(&format!("{train} --set memory.boundaries={rule} --set train.out={rule}"));
        assert!(number(&report["peak_device_bytes"]) <= number(&report["predicted_peak_bytes"]), "{report}");
        number(&report["spilled_bytes"]) > 0.0
    });
    assert_eq!(spilled, [false, true]);
    assert!(sandbox.read("keep/model.safetensors") == sandbox.read("spill/model.safetensors"));
}

#[test]
fn the_pool_stays_under_the_budget_and_is_flat() {
    let sandbox = Sandbox::new();
    let train = format!(
        "train {TINY} --device {} --set data.points=512 --set train.pictures=false --overwrite --set train.out=run",
        *GPU
    );
    let mut chunks = Vec::new();
    for (budget, batch, steps) in [(56, 24, 1), (56, 9, 1), (80, 24, 1), (80, 9, 1), (56, 1, 60)] {
        let report = sandbox.run(&format!(
            "{train} --set memory.budget={budget}MiB --set train.batch={batch} --set train.steps={steps}"
        ));
        let reserved = sandbox.metric("run", "device_bytes");
        assert!(number(&report["peak_device_bytes"]) <= (budget * MIB) as f64, "{report}");
        // The pool may take another page in the first steps.
        assert!(
            reserved.len() == steps && reserved.iter().skip(10).all(|&bytes| bytes == reserved[9]),
            "{reserved:?}"
        );
        chunks.push(number(&report["chunk"]));
    }
    assert!(chunks[0] < chunks[2], "the budget decides nothing: {chunks:?}");
    sandbox.refused(&format!("{train} --set memory.budget=10MiB"), &["memory.budget", "smallest budget"]);
    sandbox.refused(&format!("{train} --set memory.host_budget=30MiB"), &["memory.host_budget"]);
    sandbox.refused(
        &format!("train {TINY} --device {}:99", &GPU[..4]),
        &["not on this machine", &format!("cpu, {}", &GPU[..4])],
    );
}

#[test]
fn a_models_commands_give_the_cpus_results() {
    let (sandbox, gpu) = (Sandbox::new(), &*GPU);
    sandbox.write("scan.ply", sample("lidar-target.ply"));
    sandbox.run(&format!("train {TINY} --set train.out=run"));
    sandbox.run(&format!("patches scan.ply {TINY} --device {gpu} --out x.npy"));
    for device in ["cpu", gpu] {
        sandbox.run(&format!(
            "infer run --input x.npy --part whole --device {device} --out {}.npy",
            &device[..3]
        ));
    }
    assert_near(&sandbox.load(&format!("{}.npy", &gpu[..3])).1, &sandbox.load("cpu.npy").1, 1e-5);
    let scores = ["cpu", gpu].map(|device| {
        number(&sandbox.run(&format!("evaluate run --data x.npy --device {device}"))["loss"]) as f32
    });
    assert_near(&scores[..1], &scores[1..], 1e-5);
    assert!(
        number(
            &sandbox.run(&format!("describe run scan.ply --out described --keypoints 9 --device {gpu}"))["peak_device_bytes"]
        ) > 0.0
    );
    let bench = sandbox.run(&format!("bench {TINY} --device {gpu} --strategies fused --chunks 2 --runs 1"));
    assert!(
        number(&bench["rows"][0]["error"]) < 1e-2 && number(&bench["rows"][0]["launches"]) > 0.0,
        "{bench}"
    );
}

#[test]
fn the_array_commands_give_the_cpus_results() {
    let sandbox = Sandbox::new();
    let sparse: Vec<_> = noise(0, 2 * 35 * 9 * 11).iter().map(|&draw| f32::from(draw > 0.9)).collect();
    sandbox.save("mask.npy", "|u1F", &[2, 35, 9, 11], &sparse);
    sandbox.save("maps.npy", "<f4", &[2, 35, 9, 11], &noise(1, sparse.len()));
    let [expected, found] = ["cpu", &GPU].map(|device| {
        sandbox.run(&format!("window-count mask.npy --window 4x3 --out counts.npy --device {device}"));
        sandbox
            .run(&format!("max maps.npy --mask mask.npy --out max.npy --argmax which.npy --device {device}"));
        (sandbox.load::<i64>("counts.npy"), sandbox.load::<f32>("max.npy"), sandbox.load::<i64>("which.npy"))
    });
    assert!(found == expected);
    sandbox.save("wide.npy", "<f8", &[2, 2], &[0.0; 4]);
    sandbox.refused(&format!("max wide.npy --out max.npy --device {}", *GPU), &["f64", "--device cpu"]);
}
