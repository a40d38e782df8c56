"""Record one SGD step of PPF-FoldNet in f64, so that the Rust tests can check against PyTorch without it.

    python reference/golden.py > tests/cli/ppf_step.json

Every number that goes in comes from `noise`, which tests/cli/support.rs repeats.
"""

import copy
import json
import math

import numpy as np
import torch
from torch import Tensor, nn

from models import PpfFoldNet, chamfer

HIDDEN, GRID, LR, SHAPE, PROBES = 48, 3, 0.1, (5, 9, 4), 3
# f32 may put a nearer tie on its other side, which changes the gradient by a thousandth.
MARGIN = 5e-5


def noise(seed: int, count: int) -> Tensor:
    """Uniform in -1..1 and exact in f32: SplitMix64 of the seed and the index."""
    bits = np.arange(count, dtype=np.uint64) + np.uint64((seed << 32) + 0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy(((bits ^ (bits >> np.uint64(31))) >> np.uint64(40)) / 2**23 - 1)


def fingerprint(values: Tensor) -> list[float]:
    """Products with a few noise vectors: any misplaced element changes them."""
    flat = values.detach().flatten().double()
    return [float(f"{flat @ noise(1000 + probe, len(flat)):.9g}") for probe in range(PROBES)]


def offset_and_scale(name: str, tensor: Tensor) -> tuple[float, float]:
    if name.endswith("num_batches_tracked"):
        return 3, 0
    if tensor.dim() > 1:
        return 0, 2.0 ** round(math.log2(6 / tensor.shape[1]) / 2)
    return (1, 0.5) if name.endswith(("weight", "running_var")) else (0, 0.25)


def patches_of(seed: int) -> Tensor:
    """Each patch lies in a range of its own, so that statistics taken per chunk fail."""
    return ((noise(seed, math.prod(SHAPE)).reshape(SHAPE).float() + torch.arange(SHAPE[0]).reshape(-1, 1, 1)) / 4).double()


def nearest_tie(model: PpfFoldNet, patches: Tensor) -> float:
    """How close any ReLU, max or nearest point comes to deciding otherwise."""
    model = copy.deepcopy(model)
    outputs: dict[str, Tensor] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, (nn.BatchNorm1d, nn.Linear)) or (isinstance(layer, nn.Conv1d) and name.startswith("decoder")):
            layer.register_forward_hook(lambda _layer, _input, output, name=name: outputs.__setitem__(name, output))
    nearness = -torch.cdist(model(patches), patches).square()
    contests = [(outputs["encoder.bn3"], 2), (outputs["encoder.fc2"], 1), (nearness, 1), (nearness, 2)]
    gaps = [values.topk(2, dim=axis).values.diff(dim=axis) for values, axis in contests]
    return min(values.abs().min().item() for values in [*outputs.values(), *gaps])


def main() -> None:
    model = PpfFoldNet(HIDDEN, GRID).double()
    start = {}
    for seed, (name, tensor) in enumerate(model.state_dict().items(), start=1):
        offset, scale = offset_and_scale(name, tensor)
        start[name] = (offset + scale * noise(seed, tensor.numel())).float().reshape(tensor.shape)
    model.load_state_dict(start)
    input_seed = next(seed for seed in range(2000, 20_000) if nearest_tie(model, patches_of(seed)) > MARGIN)
    patches = patches_of(input_seed)

    loss = chamfer(model(patches), patches)
    loss.backward()
    torch.optim.SGD(model.parameters(), LR).step()
    tensors = []
    for name, tensor in model.state_dict().items():
        offset, scale = offset_and_scale(name, tensor)
        change = fingerprint(tensor - start[name])
        tensors.append({"name": name, "shape": list(tensor.shape), "offset": offset, "scale": scale, "change": change})
    model.load_state_dict(start)
    model.eval()
    outputs = {"encoder": fingerprint(model.encoder(patches)), "whole": fingerprint(model(patches))}
    head = {"hidden": HIDDEN, "grid": GRID, "lr": LR, "shape": SHAPE, "input_seed": input_seed, "loss": loss.item(), "outputs": outputs}
    print(json.dumps(head)[:-1] + ', "tensors": [\n' + ",\n".join(map(json.dumps, tensors)) + "\n]}")


if __name__ == "__main__":
    main()
