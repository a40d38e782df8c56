"""Every GPU check, and the benchmarks beside PyTorch, from the prebuilt kit of .ci/kit. The most telling come first.

    python leanburn-kit/benches/kit.py                 # on a CUDA card, in under nine minutes
    python leanburn-kit/benches/kit.py --device wgpu

It needs PyTorch, NumPy and safetensors. It adds a JSON line to --results as each part ends, and exits 0 if all passed.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import numpy as np

from cases import VOXEL
from graphs import SGD
from runner import ROOT, Row

BIN = ROOT / "bin"
# The relative L2 error of a step's gradient against the CPU's, at the size that is timed. Gradient accumulation has about 1.
TOLERANCE = {"f32": 3e-2, "tensor-core": 2e-1}
# The peer's precision that ours is compared with.
SAME_PRECISION = {"f32": "f32", "tensor-core": "tf32"}

# The last characters of a failed part's output, in the results file and on the screen.
KEPT_OUTPUT, SHOWN_OUTPUT = 500_000, 6000
# Commands, by their names.
Checks = dict[str, list[object]]


@dataclass
class Step:
    # As in reference/peer.py.
    case: str
    peer_options: str
    subject: str
    budget: str


STEPS = [
    Step("ppf-step", "--variant eager --size 2048", "--config pointcloud-full.toml --input 2048,1024,4", "1GiB"),
    Step("voxel-step", "--variant channels-last", VOXEL, "1GiB"),
    Step("resnet-step", "--variant channels-last", f"resnet.pt2 --input 256,3,224,224 --set model.loss=cross-entropy {SGD}", "1.5GiB"),
    Step("gan-step", "--variant eager", "--config gan.toml --input 128,1,32,32", "1GiB"),
]
OPS = {"window-count": "--variant separable", "stream-max": "--variant loop"}


@dataclass
class Kit:
    device: str
    deadline: float
    # So that one part that hangs leaves time for the others.
    most_seconds_for_a_part: float
    results: Path
    folder: Path
    rows: list[Row] = field(default_factory=list)
    postponed: Checks = field(default_factory=dict)

    def run(self, *words: object) -> Row:
        """Its `result` and its `output`. What runs out of time is stopped, with its children."""
        start = time.monotonic()
        if start >= self.deadline:
            return {"result": "out of time", "output": ""}
        # The tests find the binaries and the samples as they do under Cargo.
        paths = {"CARGO_BIN_EXE_leanburn": BIN / "leanburn", "CARGO_BIN_EXE_train": BIN / "train", "CARGO_MANIFEST_DIR": ROOT}
        environment = os.environ | {name: str(path) for name, path in paths.items()} | {"LEANBURN_TEST_DEVICE": self.device}
        # The parts share their compiled kernels, and leave none behind.
        environment["XDG_CACHE_HOME"] = str(self.folder)
        # leanburn finds NVRTC through this Python's PyTorch.
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment.get('PATH', '')}"
        command, pipe = [str(word) for word in words], subprocess.PIPE
        with subprocess.Popen(command, cwd=self.folder, env=environment, stdout=pipe, stderr=pipe, text=True, start_new_session=True) as child:
            try:
                output, notes = child.communicate(timeout=min(self.deadline - start, self.most_seconds_for_a_part))
                result = "FAILED" if child.returncode else "passed"
            except subprocess.TimeoutExpired:
                os.killpg(child.pid, signal.SIGKILL)
                (output, notes), result = child.communicate(), "out of time"
        return {"result": result, "took": round(time.monotonic() - start, 1), "output": output if result == "passed" else (output + notes)[-KEPT_OUTPUT:]}

    def report(self, *words: object) -> Row:
        """With the JSON on its last line in place of its output."""
        row = self.run(*words)
        if row["result"] == "passed":
            row |= json.loads(row.pop("output").splitlines()[-1])
        return row

    def record(self, name: str, row: Row) -> Row:
        named = {"name": name, **row}
        self.rows.append(named)
        with self.results.open("a") as file:
            file.write(json.dumps(named) + "\n")
        timing = f"{1e3 * row['median_seconds']:.2f} ms" if "median_seconds" in row else ""
        print(f"{name:56} {row['result']} {timing}", flush=True)
        if row["result"] == "FAILED":
            print(row.get("output", "")[-SHOWN_OUTPUT:] or row, flush=True)
        return row

    def check(self, checks: Checks) -> None:
        """Side by side, since most of their time goes to compiling kernels on one core."""

        def run_or_postpone(name: str) -> None:
            row = self.run(*checks[name])
            if row["result"] == "out of time" and time.monotonic() < self.deadline:
                self.postponed[name] = checks[name]
            else:
                self.record(name, row)

        with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
            list(pool.map(run_or_postpone, checks))

    def check_postponed(self) -> None:
        """With all the time that is left, and with the kernels that they have compiled already."""
        self.most_seconds_for_a_part = math.inf
        self.check(self.postponed)

    def parity(self, script: str, models: list[str]) -> Checks:
        options = ["--device", self.device, "--bin", BIN]
        return {f"{script} {model}": [sys.executable, ROOT / "reference" / script, model, *options] for model in models}

    def time_peer(self, case: str, options: str, precision: str, *more: str) -> Row:
        words = [case, *options.split(), "--device", "cuda", "--runs", "5", "--warmup", "2", "--precision", precision, *more]
        row = self.report(sys.executable, ROOT / "reference/peer.py", *words)
        if row["result"] == "passed":
            row["median_seconds"] = median(row["all_seconds"])
        elif "OutOfMemoryError" in row["output"]:
            row = {"result": "does not fit"}
        return self.record(" ".join([f"{case}, PyTorch, {precision}", *more]), row)

    def time_step(self, step: Step, precisions: list[str]) -> None:
        worker = [BIN / "leanburn", "bench-worker", "--json", *step.subject.split()]
        self.record(f"{step.case}, gradient on the CPU", self.run(*worker, "--runs", 0, "--result", "expected"))
        for precision in precisions:
            settings = ["--device", self.device, "--set", f"memory.budget={step.budget}", "--set", f"precision={precision}"]
            peer = self.time_peer(step.case, step.peer_options, SAME_PRECISION[precision]) if self.device == "cuda" else {}
            row = self.report(*worker, *settings, "--runs", 10, "--result", "found")
            if row["result"] == "passed" and (self.folder / "expected").exists():
                found, expected = (np.fromfile(self.folder / name) for name in ("found", "expected"))
                row |= {"median_seconds": median(row["seconds"]), "error": float(np.linalg.norm(found - expected) / np.linalg.norm(expected))}
                if not (row["error"] <= TOLERANCE[precision] and row["peak_device_bytes"] <= row["predicted_peak_bytes"]):
                    row["result"] = "FAILED"
                elif "median_seconds" in peer:
                    row["times_as_fast"] = peer["median_seconds"] / row["median_seconds"]
            self.record(f"{step.case}, leanburn, {precision}", row)
        (self.folder / "expected").unlink(missing_ok=True)

    def time_op(self, case: str) -> None:
        row = self.report(BIN / "kernels", case, self.device)
        self.record(f"{case}, leanburn", row | ({"median_seconds": median(row["seconds"])} if "seconds" in row else {}))
        if self.device == "cuda":
            self.time_peer(case, OPS[case], "f32")

    def run_all(self) -> None:
        listed = self.record("devices", self.report(BIN / "leanburn", "devices", "--json") | {"commit": (ROOT / "commit").read_text().strip()})
        # A device that cannot be used is refused with the reason.
        if self.record("a forecast", self.run(BIN / "leanburn", "summary", "--config", "voxel.toml", "--device", self.device))["result"] != "passed":
            return
        facts = next(found for found in listed["devices"] if found["device"] == self.device)
        has_cores, is_timed = facts["tensor_cores"] is not None, not facts["is_software"]
        kernels: Checks = {"kernels against their references": [BIN / "unit-tests", "ops::", "graph::tests", "--skip", "ops::kernel"]}
        self.check(kernels | self.parity("parity.py", ["ppf-foldnet", "voxel-block", "pvcnn", "dcgan"]))
        if is_timed:
            self.record("exporting ResNet-18", self.run(sys.executable, ROOT / "reference/export.py", "resnet-step", "resnet.pt2"))
            for step in STEPS:
                self.time_step(step, ["f32", "tensor-core"] if has_cores else ["f32"])
            for case in OPS:
                self.time_op(case)
        commands: Checks = {"commands, budgets and resuming": [BIN / "gpu"]}
        if has_cores:
            commands["tensor cores against f32"] = [BIN / "gpu", "--ignored"]
        self.check(commands | self.parity("user_parity.py", ["resnet", "unet", "pointnet", "ppf-foldnet"]))
        self.check_postponed()
        if is_timed and self.device == "cuda":
            for more in ([], ["--compile"]):
                for step in STEPS:
                    self.time_peer(step.case, step.peer_options, "bf16", *more)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "wgpu"], default="cuda")
    parser.add_argument("--results", type=Path, default=Path("results.jsonl"))
    parser.add_argument("--minutes", type=float, default=8.8, help="what is not done by then is out of time; a software driver needs more")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        seconds = 60 * args.minutes
        kit = Kit(args.device, time.monotonic() + seconds, seconds / 3, args.results, Path(folder))
        kit.run_all()
    # The peer's slowest variants may run out of time.
    sys.exit(any(row["result"] == "FAILED" or (row["result"] != "passed" and "PyTorch" not in row["name"]) for row in kit.rows))


if __name__ == "__main__":
    main()
