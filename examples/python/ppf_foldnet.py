"""A point-pair autoencoder. PyTorch takes 28 MiB for each patch of the batch, and the wrapped model a fixed budget."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

import leanburn
from _compare import compare

PATCHES, POINTS, GRID = 48, 1024, 32


def fold(inputs: int) -> nn.Sequential:
    return nn.Sequential(*[layer for a, b in pairwise([inputs, 256, 128, 64, 32, 4]) for layer in (nn.Conv1d(a, b, 1), nn.ReLU())][:-1])


class PpfFoldNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.levels = nn.ModuleList(nn.Sequential(nn.Conv1d(a, b, 1), nn.BatchNorm1d(b), nn.ReLU()) for a, b in pairwise([4, 64, 128, 256]))
        self.code = nn.Sequential(nn.Conv1d(704, 512, 1), nn.ReLU(), nn.Conv1d(512, 512, 1), nn.ReLU())
        self.folds = nn.ModuleList([fold(514), fold(516)])

    def forward(self, patches: Tensor) -> Tensor:
        levels = [patches.mT]
        for level in self.levels:
            levels.append(level(levels[-1]))
        pooled = levels[-1].max(2, keepdim=True).values.expand_as(levels[-1])
        codes = self.code(torch.cat([*levels[1:], pooled], 1)).max(2, keepdim=True).values.expand(-1, -1, GRID**2)
        sheet = torch.cartesian_prod(*[torch.linspace(0, 1, GRID)] * 2).T.expand(len(patches), -1, -1)
        for mlp in self.folds:
            sheet = mlp(torch.cat([codes, sheet], 1))
        return sheet.mT


def training(prepare: Callable[[nn.Module, Tensor], nn.Module], chamfer: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], float]:
    torch.manual_seed(0)
    patches = torch.rand(PATCHES, POINTS, 4)
    net = prepare(PpfFoldNet(), patches)
    optimizer = torch.optim.Adam(net.parameters())

    def step() -> float:
        optimizer.zero_grad()
        loss = chamfer(net(patches), patches)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def usual() -> Callable[[], float]:
    def chamfer(a: Tensor, b: Tensor) -> Tensor:
        squared = torch.cdist(a, b).square()
        return squared.min(2).values.mean() + squared.min(1).values.mean()

    return training(lambda model, _: model, chamfer)


def ours() -> Callable[[], float]:
    return training(lambda model, patches: leanburn.wrap(model, patches, budget="64 MiB"), leanburn.ops.chamfer)


if __name__ == "__main__":
    compare("first loss", usual, ours)
