"""The max of 100 feature maps, with its gradient. Each `torch.maximum` saves both its inputs, so memory grows with every map."""

from collections.abc import Callable, Iterable
from functools import reduce

import torch
from torch import Tensor, nn

import leanburn
from _compare import compare


def training(maximum: Callable[[Iterable[Tensor]], Tensor]) -> Callable[[], float]:
    torch.manual_seed(0)
    layer, views = nn.Conv2d(3, 128, 1), torch.randn(100, 1, 3, 128, 128)

    def step() -> float:
        layer.zero_grad()
        maximum(layer(view) for view in views).square().mean().backward()
        return layer.weight.grad.norm().item()

    return step


def usual() -> Callable[[], float]:
    return training(lambda maps: reduce(torch.maximum, maps))


def ours() -> Callable[[], float]:
    return training(leanburn.ops.list_max)


if __name__ == "__main__":
    compare("gradient's norm", usual, ours)
