"""For each 40x40 window of a mask, how many channels hold a 1. A max pool reads each window anew."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import leanburn
from _compare import compare

WINDOW = (40, 40)


def counting(count: Callable[[Tensor], Tensor]) -> Callable[[], float]:
    torch.manual_seed(0)
    mask = torch.empty(1, 16, 512, 512).bernoulli_(0.001)
    return lambda: count(mask).double().mean().item()


def usual() -> Callable[[], float]:
    return counting(lambda mask: F.max_pool2d(mask, WINDOW, stride=1).sum(1))


def ours() -> Callable[[], float]:
    return counting(lambda mask: leanburn.ops.window_count(mask, WINDOW))


if __name__ == "__main__":
    compare("mean count", usual, ours)
