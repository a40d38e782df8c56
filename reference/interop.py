"""Check leanburn's files with the programs that they are for: PyTorch, onnxruntime, TensorBoard and a schema validator.

    python interop.py [--bin target/release]

Each model is trained for a few steps. Errors are relative L2 norms against `leanburn infer`.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
import onnx
import onnxruntime
import tomllib
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import Tensor, nn

import operator_models
from models import Dcgan, PpfFoldNet, Pvcnn, VoxelBlock
from parity import relative

TOLERANCE = {"f32": 1e-4, "f16": 1e-2, "bf16": 1e-1}


@dataclass
class Case:
    preset: str
    settings: list[str]
    build: Callable[[], nn.Module]
    # For each part, inputs that differ along every dynamic axis.
    inputs: dict[str, list[tuple[int, ...]]]


PATCHES: list[tuple[int, ...]] = [(3, 50, 4), (1, 131, 4)]
NOISE: list[tuple[int, ...]] = [(5, 20, 1, 1), (1, 20, 1, 1)]
CASES = [
    Case("pointcloud", ["model.grid=7", "data.points=64", "train.batch=8"], lambda: PpfFoldNet(grid=7), {"encoder": PATCHES, "whole": PATCHES}),
    Case("voxel", ["data.grid=6"], lambda: VoxelBlock(27, 27), {"whole": [(2, 27, 5, 6, 7), (1, 27, 9, 4, 3)]}),
    Case(
        "lidar",
        ["model.widths=8,12", "model.resolutions=9,4", "model.features=[]", "data.points=256"],
        lambda: Pvcnn(9, 3, [8, 12], [9, 4], 64),
        {"whole": [(2, 301, 9), (3, 40, 9)]},
    ),
    Case(
        "gan",
        ["model.width=8", "model.latent=20", "model.channels=3"],
        lambda: Dcgan(channels=3, width=8, latent=20),
        {"generator": NOISE, "discriminator": [(5, 3, 32, 32), (1, 3, 32, 32)], "whole": NOISE},
    ),
]


@dataclass
class Leanburn:
    binary: Path
    folder: Path

    def __call__(self, *words: object, status: int = 0) -> Any:
        done = subprocess.run([self.binary, *map(str, words), "--json"], cwd=self.folder, capture_output=True, text=True, check=False)
        require(done.returncode == status, f"{words} exited with {done.returncode}:\n{done.stderr}")
        return json.loads(done.stdout)

    def export(self, name: str, *flags: str) -> Path:
        self("export", "run", "--out", name, *flags)
        return self.folder / name

    def infer(self, model: object, inputs: Tensor, *flags: object) -> Tensor:
        np.save(self.folder / "x.npy", inputs.numpy())
        self("infer", model, "--input", "x.npy", "--out", "y.npy", *flags)
        return torch.from_numpy(np.load(self.folder / "y.npy")).double()


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {problem}")


def sets(*settings: str) -> list[str]:
    return [word for setting in settings for word in ("--set", setting)]


def runners(leanburn: Leanburn, case: Case, part: str, dtype: str) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    """The part as each other program runs it."""
    flags = ("--part", part, "--dtype", dtype)
    states = {"safetensors": load_file(leanburn.export("w.safetensors", *flags))}
    if dtype != "bf16":
        states["npz"] = {name: torch.from_numpy(value) for name, value in np.load(leanburn.export("w.npz", *flags)).items()}
    for name, state in states.items():
        module = case.build().eval().get_submodule("" if part == "whole" else part)
        module.load_state_dict(state, strict=True)
        yield name, nn.Sequential(module.generator, module.discriminator) if isinstance(module, Dcgan) else module
    yield "onnx", in_onnxruntime(leanburn.export("w.onnx", *flags))


def in_onnxruntime(graph: Path) -> Callable[[Tensor], Tensor]:
    onnx.checker.check_model(graph, full_check=True)
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(session.run(["output"], {"input": inputs.numpy()})[0])


def check_exports(leanburn: Leanburn, case: Case) -> None:
    for part, shapes in case.inputs.items():
        # Some of a block's points lie outside its cube.
        inputs = [torch.rand(shape) * 1.1 - 0.1 for shape in shapes]
        wanted = [leanburn.infer("run", batch, "--part", part) for batch in inputs]
        for dtype, tolerance in TOLERANCE.items():
            with torch.no_grad():
                errors = {name: max(map(relative, map(run, inputs), wanted)) for name, run in runners(leanburn, case, part, dtype)}
            print(f"{case.preset:11}{part:14}{dtype:5}", ", ".join(f"{name} {error:.1e}" for name, error in errors.items()))
            require(all(error <= tolerance for error in errors.values()), f"over {tolerance}")
        if len(shapes[0]) > 3:
            last = in_onnxruntime(leanburn.export("last.onnx", "--part", part, *sets("data.layout=channels-last")))
            require(relative(last(inputs[0].movedim(1, -1)), wanted[0].movedim(1, -1)) <= TOLERANCE["f32"], "channels last")


def check_imports(leanburn: Leanburn, case: Case) -> None:
    model, ours = case.build(), leanburn.folder / "run/model.safetensors"
    model.load_state_dict(load_file(ours), strict=True)
    state, parallel = model.state_dict(), nn.DataParallel(model).state_dict()
    optimizer = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
    strided = {name: value.mT.contiguous().mT if value.dim() > 1 else value for name, value in state.items()}
    spellings = {
        "bare.pt": state,
        "parallel.pth": parallel,
        "wrapped.pt": {"epoch": 3, "state_dict": state, "optimizer": optimizer},
        "both.pth": {"model_state_dict": parallel, "loss": torch.tensor(0.5), "arguments": argparse.Namespace(lr=0.1)},
        "strided.pt": strided,
        "double.pt": {name: value.double() for name, value in state.items()},
        "legacy.pt": state,
    }
    for name, saved in spellings.items():
        torch.save(saved, leanburn.folder / name, _use_new_zipfile_serialization=name != "legacy.pt")
    np.savez_compressed(leanburn.folder / "arrays.npz", **{name: value.numpy() for name, value in strided.items()})
    for name in [*spellings, "arrays.npz"]:
        leanburn("export", name, "--config", "run/config.toml", "--out", "back.safetensors")
        require((leanburn.folder / "back.safetensors").read_bytes() == ours.read_bytes(), f"{name} does not give the same weights")

    first, second, *rest = state
    torch.save({"state_dict": {first: torch.ones(2, 1), "spare": torch.ones(7), **{name: state[name] for name in rest}}}, leanburn.folder / "bad.pt")
    error = leanburn("export", "bad.pt", "--config", "run/config.toml", "--out", "back.safetensors", status=2)["error"]
    causes = [f"{first} is [2, 1] in the file and {list(state[first].shape)}", f"{second} {list(state[second].shape)} is missing", "spare [7]"]
    require(all(cause in error for cause in causes), error)


def check_exported(leanburn: Leanburn) -> None:
    """Each operator's ONNX form, after a step from the .pt2 file, and at other sizes where the graph takes them."""
    other_sizes = {"images": (2, 3, 40, 33), "points": (2, 3, 90), "volumes": (1, 2, 4, 10, 8)}
    for name, (build, shape, loss) in operator_models.CASES.items():
        files = Path(__file__).resolve().parent.parent / "tests/cli/exported"
        arrays = np.load(files / f"{name}.npz")
        np.savez(leanburn.folder / "data.npz", input=arrays["input"], target=arrays["target"])
        settings = sets(f"model.file={files / name}.pt2", f"model.loss={loss}", "data.path=data.npz", "train.steps=2", "train.out=run")
        leanburn("train", "--config", "pytorch", *settings, "--overwrite")
        module, runtime = build().eval(), in_onnxruntime(leanburn.export("w.onnx"))
        module.load_state_dict(load_file(leanburn.folder / "run/model.safetensors"), strict=True)
        for batch in map(torch.rand, [shape, other_sizes.get(name, (1, *shape[1:]))]):
            wanted = module(batch).detach().double()
            errors = {"leanburn": relative(leanburn.infer("run", batch), wanted), "onnx": relative(runtime(batch), wanted)}
            print(f"{name:13}{list(batch.shape)!s:20}", ", ".join(f"{program} {error:.1e}" for program, error in errors.items()))
            require(all(error <= TOLERANCE["f32"] for error in errors.values()), f"over {TOLERANCE['f32']}")


def check_events(run: Path) -> None:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    read = [(event.step, event.value) for event in EventAccumulator(str(run)).Reload().Scalars("loss")]
    require(len(read) == 30 and read == [(line["step"], float(np.float32(line["loss"]))) for line in lines], f"TensorBoard reads {read}")


def check_schema(leanburn: Leanburn) -> None:
    schema = leanburn("schema")
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    for config in [leanburn.folder / "run/config.toml", *Path(__file__).parent.parent.glob("configs/*.toml")]:
        validator.validate(tomllib.loads(config.read_text()))
    for wrong in ["sead = 1", "train.steps = 0", "model.latent = 5", "model = {kind = 'dcgan', hidden = 5}", "optimizer.kind = 'lion'"]:
        require(not validator.is_valid(tomllib.loads(wrong)), f"the schema allows {wrong}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", type=Path, default=Path("target/release"), help="the folder with leanburn")
    binary = parser.parse_args().bin.resolve() / "leanburn"
    torch.manual_seed(0)
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            leanburn = Leanburn(binary, Path(folder))
            leanburn("train", "--config", case.preset, *sets(*case.settings, "train.steps=30", "train.out=run"), "--stop-after", 12)
            leanburn("train", "--resume", "run")
            check_events(leanburn.folder / "run")
            check_schema(leanburn)
            check_exports(leanburn, case)
            check_imports(leanburn, case)
    with tempfile.TemporaryDirectory() as folder:
        check_exported(Leanburn(binary, Path(folder)))
    print("PyTorch, onnxruntime, TensorBoard and jsonschema agree with leanburn")


if __name__ == "__main__":
    main()
