"""The CUDA build on a mock driver, which computes nothing. NVRTC and cuobjdump are NVIDIA's own, from their wheels.

.ci/run has the packages and the build, and .ci/long the kit.
The slow tests write the kernels' table of docs/gpu.md to kernels.md, beside the binaries.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections import Counter
from pathlib import Path

import pytest

BIN = Path(os.environ.get("CARGO_TARGET_DIR", "target")).resolve() / "unoptimised"
TOOLKIT = Path(sysconfig.get_path("purelib")) / "nvidia/cu13"
EXPORTED = Path(__file__).resolve().parents[1] / "cli/exported"
SMALL = "--config voxel.toml --set data.grid=4 --set train.batch=2"
BENCHMARKS = {
    "ppf": "--config pointcloud-full.toml --input 2048,1024,4 --set memory.budget=1GiB",
    "voxel": "--config voxel.toml --set model.in_channels=256 --set model.out_channels=256 --input 1,256,48,48,48 --set memory.budget=1GiB",
    "resnet": "--config resnet.toml --set model.width=64 --set model.classes=1000 --input 256,3,224,224 --set memory.budget=1.5GiB",
}
MOST_LAUNCHES = {"ppf": 1500, "voxel": 60, "resnet": 6000}
# For one block, by compute capability.
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}


class Machine:
    """An empty folder with the mock driver, where `python3` has NVIDIA's wheels as it would have PyTorch's."""

    def __init__(self, folder, arch=90):
        self.folder = folder
        shutil.copy(BIN / "examples/libmock_cuda.so", folder / "libcuda.so")
        self.environment = {"PATH": str(Path(sys.executable).parent), "LD_LIBRARY_PATH": str(folder), "MOCK_LOG": str(folder), "MOCK_ARCH": str(arch)}
        self.environment["XDG_CACHE_HOME"] = str(folder / "cache")

    def run(self, line, status=0, **environment):
        words = [BIN / "leanburn", *line.split(), "--json"]
        done = subprocess.run(words, cwd=self.folder, env=self.environment | environment, capture_output=True, text=True, check=False)
        assert done.returncode == status and "panicked" not in done.stderr, done.stderr
        return json.loads(done.stdout)

    def calls(self, kind):
        lines = (line.split() for line in (self.folder / "calls").read_text().splitlines())
        return [[int(word) for word in words] for first, *words in lines if first == kind]

    def steps(self, subject, count=1):
        """After one that compiles."""
        (self.folder / "calls").unlink(missing_ok=True)
        return self.run(f"bench-worker {subject} --device cuda --runs {count} --result result")

    def kernels(self):
        """The name, the registers, the bytes of the stack, where spills go, and the shared memory of each kernel that was launched."""
        for module, dynamic in {tuple(call) for call in self.calls("launch")}:
            words = [TOOLKIT / "bin/cuobjdump", "--dump-resource-usage", f"{module}.cubin"]
            report = subprocess.run(words, cwd=self.folder, capture_output=True, text=True, check=True).stdout
            # A variant's name ends in a hash, and before that in any types. Of those only TF32 is kept.
            found = re.search(r"Function (\w+?)(?:_[a-z]+_[fiu]\d\d?(?:_\w+)?|_[0-9a-f]{8})?:\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", report)
            registers, stack, static = map(int, found.groups()[1:])
            yield found[1], registers, stack, dynamic + static


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_what_is_missing_is_named_with_its_cure(machine):
    if any(Path(toolkit).exists() for toolkit in ("/usr/local/cuda", "/opt/cuda", "/dev/nvidiactl")):
        pytest.skip("this machine has CUDA")
    (machine.folder / "bare").mkdir()
    (machine.folder / "bare/lib").symlink_to(TOOLKIT / "lib")
    for environment, words in [
        ({"LD_LIBRARY_PATH": ""}, ["NVIDIA driver", "--gpus all"]),
        ({"PATH": ""}, ["NVRTC", "pip install"]),
        ({"PATH": "", "CUDA_PATH": str(machine.folder / "bare")}, ["headers", "CUDA_PATH"]),
    ]:
        error = machine.run(f"train {SMALL} --device cuda", 2, **environment)["error"]
        assert all(word in error for word in words), error


def test_a_card_without_tensor_cores_refuses_their_precision(machine):
    assert machine.run("devices")["devices"][1]["tensor_cores"] == "tf32"
    error = machine.run(f"summary {SMALL} --device cuda --set precision=tensor-core", 2, MOCK_ARCH="61")["error"]
    assert "tensor-core" in error and "mock card" in error


def test_a_small_step_takes_few_launches_and_read_backs(machine):
    counts = []
    for steps in (1, 2):
        report = machine.steps(SMALL, steps)
        counts.append(Counter({kind: len(machine.calls(kind)) for kind in ("launch", "read")}))
    step = counts[1] - counts[0]
    assert 0 < report["launches"] == step["launch"] <= 64 and 0 < step["read"] <= 3, step
    assert report["peak_device_bytes"] <= report["predicted_peak_bytes"]


def test_slabs_add_up_their_sums_on_the_card(machine):
    reads = []
    for chunk in (1, 8):
        machine.steps(f"--config unet.toml --set model.levels=2 --set data.size=8 --set memory.strategy=fused --set memory.chunk={chunk}")
        reads.append(len(machine.calls("read")))
    assert reads[0] == reads[1] > 0


def test_compiled_kernels_are_kept_and_a_damaged_one_is_compiled_again(machine):
    cache = Path(machine.environment["XDG_CACHE_HOME"]) / "leanburn/kernels"
    machine.steps(SMALL)
    kept = {file: (file.stat().st_ino, file.read_bytes()) for file in cache.iterdir()}
    damaged = min(kept)
    damaged.write_bytes(kept[damaged][1][:100])
    machine.steps(SMALL)
    assert len(kept) > 10 and set(cache.iterdir()) == set(kept)
    for file, (inode, content) in kept.items():
        assert file.read_bytes() == content and (file.stat().st_ino == inode) == (file != damaged)


def test_a_fault_of_the_card_ends_the_run_with_its_cause_and_its_checkpoint(machine):
    train = f"train {SMALL} --device cuda --set train.steps=50 --set train.save_every=2 --set train.pictures=false"
    error = machine.run(f"{train} --set train.out=full", 1, MOCK_FAULT="memory:1")["error"]
    assert "cuda ran out of memory" in error and "memory.budget" in error, error
    error = machine.run(f"{train} --set train.out=lost", 1, MOCK_FAULT="lost:400")["error"]
    assert "cuda failed or was lost" in error and "--resume" in error, error
    error = machine.run(f"{train} --set train.out=broken", 1, MOCK_FAULT="module:1")["error"]
    assert "cuda could not compile a kernel" in error, error
    assert machine.run("train --resume lost --device cuda")["steps"] == 50


@pytest.mark.slow
def test_the_benchmarks_kernels_compile_fit_and_are_few(tmp_path_factory):
    rows, launches, faults = {}, [], []
    for arch, room in SHARED_BYTES.items():
        for precision in ("f32", "tensor-core"):
            for case, subject in BENCHMARKS.items():
                machine = Machine(tmp_path_factory.mktemp(case), arch)
                report = machine.steps(f"{subject} --set precision={precision}")
                launches.append(f"{case}, {precision}, sm_{arch}: {report['launches']} launches")
                if report["launches"] > MOST_LAUNCHES.get(case, report["launches"]):
                    faults.append(launches[-1])
                assert report["peak_device_bytes"] <= report["predicted_peak_bytes"], (case, report)
                for name, registers, spilled, shared in machine.kernels():
                    if spilled > 0 or shared > room:
                        faults.append(f"{name} in {case}, {precision}, sm_{arch}: {spilled} bytes spilled, {shared} shared")
                    most = rows.setdefault(name, {}).setdefault(arch, [0, 0])
                    most[:] = max(most[0], registers), max(most[1], shared)
    lines = [f"| `{name}` | " + " | ".join(f"{value:,}" for pair in found.values() for value in pair) + " |" for name, found in sorted(rows.items())]
    (BIN / "kernels.md").write_text("\n".join([*lines, "", *launches, ""]))
    assert not faults, "\n".join(faults)


@pytest.mark.slow
def test_the_kernels_of_every_imported_operator_compile(machine):
    names, with_stack = set(), []
    for case in ("images", "convolutions", "norms", "activations", "resampling", "shapes", "arithmetic", "attention", "random"):
        report = machine.steps(f"{EXPORTED / case}.pt2 --set model.loss=mse --set memory.strategy=fused")
        assert report["peak_device_bytes"] <= report["predicted_peak_bytes"], (case, report)
        for name, _, stack, shared in machine.kernels():
            assert shared <= SHARED_BYTES[90], (case, name)
            names.add(name)
            with_stack += [(case, name, stack)] * (stack > 0)
    # CUDA's sine and cosine reduce a huge argument in an array on the stack.
    assert sorted(with_stack) == [("activations", "apply_function", 32)] * 2 + [("activations", "times_slope", 32)] * 2
    assert names >= {"depthwise", "depthwise_weights", "apply_function", "times_slope", "draw_mask", "max_of_taps", "sum_taps"}


@pytest.mark.slow
@pytest.mark.parametrize("case", ["window-count", "stream-max"])
def test_the_kits_timed_ops_find_nvrtc_in_the_wheels(machine, case):
    words = [BIN.parent / "leanburn-kit/bin/kernels", case, "cuda"]
    done = subprocess.run(words, cwd=machine.folder, env=machine.environment, capture_output=True, text=True, check=False)
    # The benchmark gets as far as checking its result, which the mock leaves at zero.
    assert done.stderr.count("panicked") == 1 and "the answer is wrong" in done.stderr and machine.calls("launch"), done.stderr
