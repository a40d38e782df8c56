"""What compare.py times, and the work that each case is."""

from dataclasses import dataclass
from itertools import pairwise

PPF = "--config pointcloud-full.toml --set memory.budget=1TiB"
VOXEL = "--config voxel.toml --set model.in_channels=256 --set model.out_channels=256 --input 1,256,48,48,48"


@dataclass
class Case:
    # As in reference/peer.py.
    name: str
    title: str
    variants: list[str]
    # The arguments of `leanburn bench`; none for a case of kernels.rs.
    subject: str = ""
    # What our kernels multiply and add, which is less than the peer does; or else what they read.
    gflop: float = 0.0
    gigabytes: float = 0.0
    # Against `plain`, as in reference/parity.py: gradients allow for a ReLU or a max at a near-tie.
    tolerance: float = 1e-2
    runs: int = 2
    peer_runs: int = 1
    is_plotted: bool = False


def chain(*widths: int) -> int:
    return sum(a * b for a, b in pairwise(widths))


# Multiply-adds of one point. The normalised levels run once for their max, and again on the way to fc1.
LEVELS = chain(4, 64, 128, 256)
ENCODE = 2 * LEVELS + chain(448, 512, 512)
FOLDS = chain(2, 256, 128, 64, 32, 4) + chain(4, 256, 128, 64, 32, 4)
# The layers before the second and third norm with their scatter matrix, forward and then recomputed and back.
STATISTICS = 4 * (chain(4, 64) + chain(4, 64, 128)) + 2 * (64**2 + 128**2)
# Going back through the maxes is left out, since it depends on how many points win. The rate is thus a lower bound.
PPF_STEP = ENCODE + 4 * FOLDS + STATISTICS
# Winograd does a quarter of a 3x3x3 kernel's, and 25 of 64 of the GAN's two inner layers'.
CONVOLUTION = 48**3 * 256 * 256 * 27 / 4
GAN_NETWORK = 16 * (16 * 256 * 128 + 64 * 128 * 64) * 25 / 64 + 16 * 256 * 64

CASES = [
    Case(
        "ppf-step",
        "PPF-FoldNet step, 128 patches",
        ["onednn", "accumulate", "compile", "eager", "checkpoint"],
        f"{PPF} --input 128,1024,4",
        2e-9 * 128 * 1024 * PPF_STEP,
        is_plotted=True,
    ),
    Case(
        "ppf-encode",
        "PPF-FoldNet encode, 256 patches",
        ["onednn", "eager", "compile"],
        f"{PPF} --input 256,1024,4 --inference",
        2e-9 * 256 * 1024 * ENCODE,
        tolerance=1e-4,
    ),
    Case("voxel-infer", "Voxel block inference, 48³", ["channels-last", "contiguous"], f"{VOXEL} --inference", 2e-9 * 2 * CONVOLUTION, tolerance=1e-4),
    Case("voxel-step", "Voxel block step, 48³", ["channels-last", "contiguous"], VOXEL, 2e-9 * 5 * CONVOLUTION),
    # The two networks are about as large. They run forward five times, and there are seven products going back.
    Case("gan-step", "DCGAN step, 128 images", ["eager"], "--config gan.toml --input 128,1,32,32", 2e-9 * 128 * 12 * GAN_NETWORK, runs=25, peer_runs=15),
    Case("stream-max", "Max of 100 maps of `[128, 256, 256]`", ["loop"], gigabytes=4e-9 * 100 * 128 * 256 * 256, peer_runs=2),
    Case("window-count", "Channels in 40x40 windows of `[1, 1600, 512, 512]`", ["opencv"], gigabytes=4e-9 * 1600 * 512 * 512, peer_runs=5),
]
# They split the batch, so their BatchNorm is not the whole batch's; or they update its statistics twice.
INEXACT = {("ppf-step", variant) for variant in ("onednn", "accumulate", "compile", "checkpoint")}
