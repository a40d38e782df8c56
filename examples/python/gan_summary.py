"""A GAN's memory by layer. The usual way is to run a batch, and count what autograd saves. `summary` needs only its shape."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

import leanburn
from _compare import compare

NOISE, WIDTHS = (512, 100, 1, 1), [64, 128, 256, 512]


def gan() -> nn.Sequential:
    generator, discriminator = nn.Sequential(), nn.Sequential(nn.Conv2d(3, 64, 4, 2, 1), nn.LeakyReLU(0.2, True))
    for a, b in pairwise([100, *reversed(WIDTHS)]):
        generator.extend([nn.ConvTranspose2d(a, b, 4, *((1, 0) if a == 100 else (2, 1))), nn.BatchNorm2d(b), nn.ReLU(True)])
    for a, b in pairwise(WIDTHS):
        discriminator.extend([nn.Conv2d(a, b, 4, 2, 1), nn.BatchNorm2d(b), nn.LeakyReLU(0.2, True)])
    generator.extend([nn.ConvTranspose2d(64, 3, 4, 2, 1), nn.Tanh()])
    both = nn.Sequential()
    both.generator, both.discriminator = generator, discriminator.append(nn.Conv2d(512, 1, 4))
    return both


def usual() -> Callable[[], float]:
    model = gan()
    weights = {tensor.data_ptr() for tensor in model.state_dict().values()}

    def count() -> float:
        saved: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            saved[tensor.data_ptr()] = 0 if tensor.data_ptr() in weights else tensor.nbytes
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(torch.randn(NOISE))
        return sum(saved.values()) / 2**20

    return count


def ours() -> Callable[[], float]:
    model = gan()
    print(leanburn.summary(model, torch.empty(NOISE), budget="512 MiB"), end="\n\n")
    return lambda: leanburn.summary(model, torch.empty(NOISE)).pytorch_saved_bytes / 2**20


if __name__ == "__main__":
    compare("MiB that PyTorch saves", usual, ours)
