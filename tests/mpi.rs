//! Training under `mpirun`, against one process.

#[expect(dead_code, reason = "it serves the other tests too")]
#[path = "cli/support.rs"]
mod support;

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use serde_json::Value;
use support::{MIB, MODELS, Sandbox, TINY, assert_near, noise, number, reply, scan};

const TRAIN: &str = env!("CARGO_BIN_EXE_train");

impl Sandbox {
    /// `line` is split at spaces, and `train` in it is the binary.
    fn mpirun(&self, line: &str) -> Command {
        let mut command = Command::new("mpirun");
        command.current_dir(self.path("")).args([
            "--oversubscribe",
            "--allow-run-as-root",
            "--timeout",
            "200",
        ]);
        command.args(line.split_whitespace().map(|word| if word == "train" { TRAIN } else { word }));
        command
    }

    #[track_caller]
    fn on_ranks(&self, ranks: usize, line: &str) -> Value {
        reply(0, self.mpirun(&format!("-n {ranks} {line} --json")).output().unwrap()).0
    }

    /// Once it has logged three steps.
    fn running(&self, line: &str) -> Child {
        let mut child = self.mpirun(line).stderr(Stdio::piped()).spawn().unwrap();
        self.wait_for_steps(&mut child, 3);
        child
    }

    /// Every float of a run's weights and statistics.
    fn floats(&self, run: &str) -> Vec<f32> {
        let bytes = self.read(&format!("{run}/model.safetensors"));
        let mut tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.retain(|(_, tensor)| tensor.dtype() == safetensors::Dtype::F32);
        tensors.sort_by(|a, b| a.0.cmp(&b.0));
        tensors
            .iter()
            .flat_map(|(_, tensor)| bytemuck::pod_collect_to_vec::<u8, f32>(tensor.data()))
            .collect()
    }
}

/// Sends a signal to one of the launcher's ranks.
fn signal(launcher: &Child, rank: usize, signal: i32) {
    let children = Command::new("pgrep").args(["-P", &launcher.id().to_string()]).output().unwrap().stdout;
    let process = String::from_utf8(children).unwrap().lines().nth(rank).unwrap().parse().unwrap();
    // SAFETY: the signal goes to a process that this test started.
    assert_eq!(unsafe { libc::kill(process, signal) }, 0);
}

#[test]
fn every_model_gives_one_processs_result_on_uneven_shares_and_on_more_ranks_than_samples() {
    let contrastive = format!("{TINY} --set model.loss=contrastive --set model.temperature=0.5");
    for model in MODELS.into_iter().chain([&*contrastive]) {
        let sandbox = Sandbox::with_spill_folder();
        let train =
            format!("train {model} --set optimizer.kind=sgd --set optimizer.lr=0.01 --set train.steps=3");
        sandbox.run(&format!("{train} --set train.out=alone"));
        // The checkpoint moves from three ranks to five, and then to two.
        let spilling = "--set memory.chunk=1 --set memory.boundaries=spill --set memory.spill=spill";
        sandbox.on_ranks(3, &format!("{train} {spilling} --set train.out=run --stop-after 1"));
        sandbox.on_ranks(
            5,
            "train --resume run --set memory.strategy=chunked --set memory.boundaries=keep --stop-after 2",
        );
        assert_eq!(sandbox.on_ranks(2, "train --resume run --set memory.strategy=plain")["ranks"], 2);
        assert_near(&sandbox.losses("run"), &sandbox.losses("alone"), 1e-5);
        assert_near(&sandbox.floats("run"), &sandbox.floats("alone"), 1e-5);
    }
}

#[test]
fn validation_is_shared_too_and_each_rank_keeps_its_budget() {
    let sandbox = Sandbox::new();
    sandbox.save("held.npy", "<f4", &[5, 9, 4], &noise(3, 180));
    let train = format!(
        "train {TINY} --set optimizer.kind=sgd --set data.validation=held.npy --set train.validate_every=1"
    );
    let (alone, shared) = (sandbox.run(&train), sandbox.on_ranks(2, &train));
    assert_near(
        &[number(&shared["best_validation_loss"]) as f32],
        &[number(&alone["best_validation_loss"]) as f32],
        1e-5,
    );
    assert_eq!(sandbox.path("runs").read_dir().unwrap().count(), 2);
    let (peak, predicted) = (number(&shared["peak_rss_bytes"]), number(&shared["predicted_peak_bytes"]));
    assert!(peak <= predicted && predicted < peak + (16 * MIB) as f64, "{shared}");
    // The stop, three norms forward and back, the loss, and four buckets of gradients.
    assert_eq!(sandbox.metric(shared["out"].as_str().unwrap(), "all_reduces"), [12.0; 2]);
}

#[test]
fn a_users_model_with_a_whole_batch_loss_gives_the_same_losses() {
    let (sandbox, example) = (Sandbox::new(), Path::new(TRAIN).with_file_name("examples").join("ranks"));
    let losses = |ranks: usize| {
        let output = sandbox.mpirun(&format!("-n {ranks}")).arg(&example).output().unwrap();
        assert!(
            output.status.success(),
            "build it with --example ranks: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        let text = String::from_utf8(output.stdout).unwrap();
        text.lines().map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect::<Vec<f32>>()
    };
    let alone = losses(1);
    assert!(alone.len() == 4 && alone[3] < 0.95 * alone[0], "{alone:?}");
    assert_near(&losses(3), &alone, 1e-5);
}

#[test]
fn ranks_that_differ_are_refused_before_the_folder_is_made() {
    let sandbox = Sandbox::new();
    sandbox.write("a.ply", scan(0, 3000, 3.0, [0.0; 2]));
    sandbox.write("b.ply", scan(1, 3000, 3.0, [0.0; 2]));
    let train = format!("-n 1 train {TINY} --set data.path=a.ply");
    for (other, cause) in [
        ("optimizer.lr=0.5", "and rank 1 has 0.5"),
        ("data.path=b.ply", "data.path: rank 0 has 1 file"),
        ("data.path=c.ply", "rank 1: c.ply: no such file"),
    ] {
        let output = sandbox.mpirun(&format!("{train} : {train} --set {other}")).output().unwrap();
        let notes = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(2) && notes.contains(cause), "{notes}");
        assert!(!sandbox.path("runs").exists());
    }
}

#[test]
fn a_rank_that_is_killed_or_stopped_ends_the_job_and_the_run_resumes() {
    let train = format!(
        "train {TINY} --set train.pictures=false --set optimizer.schedule=constant --set train.save_every=2"
    );
    for (rank, sent, status) in [(1, libc::SIGKILL, 137), (0, libc::SIGKILL, 137), (1, libc::SIGTERM, 130)] {
        let sandbox = Sandbox::new();
        let job = sandbox.running(&format!("-n 2 {train} --set train.steps=100000 --set train.out=run"));
        let start = Instant::now();
        signal(&job, rank, sent);
        let output = job.wait_with_output().unwrap();
        // Far from the launcher's own limit, which would end a job that hangs.
        assert!(output.status.code() == Some(status) && start.elapsed().as_secs() < 100, "{output:?}");
        let steps = sandbox.text("run/metrics.jsonl").lines().count() + 2;
        assert!(
            number(
                &sandbox.on_ranks(2, &format!("train --resume run --set train.steps={steps}"))["resumed_from"]
            ) >= 2.0
        );
        sandbox.on_ranks(2, &format!("{train} --set train.steps={steps} --set train.out=whole"));
        assert!(sandbox.read("run/model.safetensors") == sandbox.read("whole/model.safetensors"));
        assert_eq!(sandbox.losses("run"), sandbox.losses("whole"));
    }
}
