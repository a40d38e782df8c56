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


@dataclass
class GraphCase:
    """A step of a model that leanburn gets as a .pt2 file."""

    name: str
    title: str
    # As in reference/peer.py and export.py.
    peer: str
    variants: list[str]
    shape: str
    # Sizes, or shares of the peer's peak.
    budgets: list[str | float]
    # The arguments of reference/user_parity.py for the same model without dropout, whose masks would differ.
    check: str
    loss: str = "cross-entropy"
    # As in Case, where export.py's count does not hold.
    gflop: float = 0.0
    runs: int = 1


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
UNLIMITED = "1TiB"
# The peer's `checkpoint` is left out: it does the work of `channels-last`, and the forward pass again.
LAYOUTS = ["channels-last", "contiguous"]
# The layers run forward once. Before the last, they run for each norm's statistics and are recomputed going back.
POINTNET_STEP = chain(3, 64, 128, 1024) + 5 * (chain(3, 64) + chain(3, 64, 128)) + 3 * (64**2 + 128**2)
GRAPHS = [
    GraphCase("resnet-step", "ResNet-18, 256 images of 224²", "resnet-step", LAYOUTS, "256,3,224,224", [UNLIMITED, "1GiB"], "user_models.ResNet"),
    GraphCase("unet-step", "3D U-Net, 2 volumes of 96³", "unet-step", LAYOUTS, "2,1,96,96,96", [UNLIMITED, "1.5GiB"], "user_models.UNet3d"),
    GraphCase(
        "pointnet-step",
        "PointNet, 256 clouds of 1024",
        "pointnet-step",
        ["contiguous"],
        "256,3,1024",
        ["128MiB"],
        'user_models.PointNet --keywords {"dropout":0}',
        gflop=2e-9 * 256 * 1024 * POINTNET_STEP,
        runs=2,
    ),
    GraphCase(
        "ppf-graph-step",
        "PPF-FoldNet, 128 patches",
        "ppf-step",
        ["zoo"],
        "128,1024,4",
        ["128MiB"],
        "models.PpfFoldNet --loss chamfer",
        loss="chamfer",
        gflop=2e-9 * 128 * 1024 * PPF_STEP,
        runs=4,
    ),
    GraphCase(
        "mobilenet-step",
        "MobileNetV2, 128 images of 224²",
        "mobilenet-step",
        LAYOUTS,
        "128,3,224,224",
        [UNLIMITED],
        'torchvision.models.mobilenet_v2 --keywords {"dropout":0}',
    ),
    GraphCase("resnet50-step", "ResNet-50, 128 images of 224²", "resnet50-step", LAYOUTS, "128,3,224,224", [1 / 6, 1 / 10], "torchvision.models.resnet50"),
]
# By the names of reference/peer.py.
FROM_PYTHON = {
    "ppf-step": "PPF-FoldNet step, 2048 patches in 256 MiB",
    "resnet-step": "ResNet-18 step, 256 images in 1 GiB",
    "stream-max": "`list_max` of 100 maps",
    "window-count": "`window_count` of 1600 channels",
}
# They split the batch, so their BatchNorm is not the whole batch's; or they update its statistics twice.
INEXACT = {("ppf-step", variant) for variant in ("onednn", "accumulate", "compile", "checkpoint")}
