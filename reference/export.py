"""Export the model of one of peer.py's cases as a .pt2 file. Prints the multiply-adds of one sample's step, as JSON.

    python export.py resnet-step net.pt2

The count is that of leanburn's convolutions and linear layers, where Winograd does a quarter of a 3x3 kernel's.
"""

import argparse
import json
from collections.abc import Callable

import torch
from torch import Tensor, nn

from models import PpfFoldNet
from peer import torchvision_model
from user_models import PointNet, ResNet, UNet3d

MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "resnet-step": (ResNet, (3, 224, 224)),
    "unet-step": (UNet3d, (1, 96, 96, 96)),
    "pointnet-step": (PointNet, (3, 1024)),
    "ppf-step": (PpfFoldNet, (1024, 4)),
    "mobilenet-step": (lambda: torchvision_model("mobilenet_v2"), (3, 224, 224)),
    "resnet50-step": (lambda: torchvision_model("resnet50"), (3, 224, 224)),
}


def multiply_adds(model: nn.Module, example: Tensor) -> float:
    counts = []

    def count(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        coarse = inputs[0] if getattr(layer, "transposed", False) else output
        weight = layer.weight
        is_winograd = weight.shape[2:] in [(3, 3), (3, 3, 3)] and set(layer.stride) == {1} and min(weight.shape[:2]) >= 8
        products = 3 if inputs[0].requires_grad else 2
        counts.append(products * coarse[0].numel() * weight[0].numel() / (4 if is_winograd else 1))

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd)]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    model(example)
    for hook in hooks:
        hook.remove()
    return sum(counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=MODELS)
    parser.add_argument("file")
    args = parser.parse_args()
    build, shape = MODELS[args.case]
    model, example = build().train(), torch.randn(2, *shape)
    torch.export.save(torch.export.export(model, (example,)), args.file)
    print(json.dumps({"multiply_adds": multiply_adds(model, example)}))


if __name__ == "__main__":
    main()
