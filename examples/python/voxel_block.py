"""Two 3D convolutions on one grid. A batch of one cannot be split, so the wrapped block takes slabs of the grid."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import leanburn
from _compare import compare

CHANNELS, SIDE = 64, 80


def training(prepare: Callable[[nn.Module, Tensor], nn.Module]) -> Callable[[], float]:
    torch.manual_seed(0)
    layers = [layer for _ in range(2) for layer in (nn.Conv3d(CHANNELS, CHANNELS, 3, padding=1), nn.BatchNorm3d(CHANNELS), nn.LeakyReLU(0.1, True))]
    grid = torch.randn(1, CHANNELS, SIDE, SIDE, SIDE)
    block = prepare(nn.Sequential(*layers, nn.Conv3d(CHANNELS, 1, 1)), grid)

    def step() -> float:
        block.zero_grad()
        loss = (block(grid) - grid[:, :1]).square().mean()
        loss.backward()
        return loss.item()

    return step


def usual() -> Callable[[], float]:
    return training(lambda block, _: block)


def ours() -> Callable[[], float]:
    return training(lambda block, grid: leanburn.wrap(block, grid, budget="300 MiB"))


if __name__ == "__main__":
    compare("loss", usual, ours)
