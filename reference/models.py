"""The zoo's models in plain PyTorch: the definition that leanburn's results are checked against.

State-dict names and layouts here are the names and layouts of leanburn's exported weights.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PatchEncoder(nn.Module):
    """[patches, points, 4] -> [patches, 512]."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        for i, (cin, cout) in enumerate([(4, 64), (64, 128), (128, 256)], start=1):
            self.add_module(f"conv{i}", nn.Conv1d(cin, cout, 1))
            self.add_module(f"bn{i}", nn.BatchNorm1d(cout))
        self.fc1 = nn.Linear(64 + 128 + 256 + 256, hidden)
        self.fc2 = nn.Linear(hidden, 512)

    def forward(self, patches: Tensor) -> Tensor:
        levels = [patches.mT]
        for i in (1, 2, 3):
            conv, norm = self.get_submodule(f"conv{i}"), self.get_submodule(f"bn{i}")
            levels.append(norm(conv(levels[-1])).relu())
        pooled = levels[-1].max(dim=2, keepdim=True).values.expand_as(levels[-1])
        joined = torch.cat([*levels[1:], pooled], dim=1).mT
        return self.fc2(self.fc1(joined).relu()).relu().max(dim=1).values


def fold(cin: int, final_relu: bool) -> nn.Sequential:
    widths = [cin, 256, 128, 64, 32, 4]
    layers = [m for a, b in pairwise(widths) for m in (nn.Conv1d(a, b, 1), nn.ReLU())]
    return nn.Sequential(*(layers if final_relu else layers[:-1]))


class FoldingDecoder(nn.Module):
    """[patches, 512] -> [patches, grid * grid, 4], folding a regular grid over the unit square twice."""

    def __init__(self, grid: int, final_relu: bool) -> None:
        super().__init__()
        self.grid = grid
        self.mlp1 = fold(512 + 2, final_relu)
        self.mlp2 = fold(512 + 4, final_relu)

    def forward(self, codes: Tensor) -> Tensor:
        axis = torch.linspace(0, 1, self.grid, dtype=codes.dtype, device=codes.device)
        sheet = torch.cartesian_prod(axis, axis).T.expand(len(codes), -1, -1)
        codes = codes[:, :, None].expand(-1, -1, self.grid**2)
        for mlp in (self.mlp1, self.mlp2):
            sheet = mlp(torch.cat([codes, sheet], dim=1))
        return sheet.mT


class PpfFoldNet(nn.Module):
    """1,017,096 parameters with the defaults."""

    def __init__(self, hidden: int = 512, grid: int = 32, final_relu: bool = False) -> None:
        super().__init__()
        self.encoder = PatchEncoder(hidden)
        self.decoder = FoldingDecoder(grid, final_relu)

    def forward(self, patches: Tensor) -> Tensor:
        return self.decoder(self.encoder(patches))


def chamfer(a: Tensor, b: Tensor) -> Tensor:
    """Squared distance to the nearest point of the other set, averaged over each set, both directions added."""
    squared = torch.baddbmm(a.square().sum(2)[:, :, None] + b.square().sum(2)[:, None, :], a, b.mT, alpha=-2)
    return squared.min(dim=2).values.mean() + squared.min(dim=1).values.mean()


class VoxelBlock(nn.Module):
    """[batch, cin, D, H, W] -> [batch, cout, D, H, W]."""

    def __init__(self, cin: int, cout: int, kernel: int = 3) -> None:
        super().__init__()
        self.voxel_layers = nn.Sequential()
        for width in (cin, cout):
            self.voxel_layers.append(nn.Conv3d(width, cout, kernel, padding=kernel // 2))
            self.voxel_layers.append(nn.BatchNorm3d(cout, eps=1e-4))
            self.voxel_layers.append(nn.LeakyReLU(0.1, inplace=True))

    def forward(self, grid: Tensor) -> Tensor:
        return self.voxel_layers(grid)


def voxelize(features: Tensor, positions: Tensor, side: int) -> Tensor:
    """[blocks, points, channels] -> [blocks, channels, side, side, side]: the mean of the points in each voxel."""
    z, y, x = (positions * side).floor().clamp(0, side - 1).long().unbind(2)
    voxels = ((z * side + y) * side + x)[:, :, None].expand_as(features)
    grid = features.new_zeros(len(features), side**3, features.shape[2])
    return grid.scatter_reduce(1, voxels, features, "mean", include_self=False).mT.unflatten(2, (side,) * 3)


def devoxelize(grid: Tensor, positions: Tensor) -> Tensor:
    """Back to [blocks, points, channels], trilinearly between the voxels' centres."""
    places = 2 * positions.flip(2)[:, None, None] - 1
    return F.grid_sample(grid, places, padding_mode="border", align_corners=False)[:, :, 0, 0].mT


class PointLayer(nn.Sequential):
    """[blocks, points, cin] -> [blocks, points, cout]."""

    def __init__(self, cin: int, cout: int) -> None:
        super().__init__(nn.Linear(cin, cout, bias=False), nn.BatchNorm1d(cout), nn.ReLU())

    def forward(self, points: Tensor) -> Tensor:
        return super().forward(points.flatten(0, 1)).unflatten(0, points.shape[:2])


class PointVoxelLevel(nn.Module):
    def __init__(self, cin: int, cout: int, side: int) -> None:
        super().__init__()
        self.block, self.point, self.side = VoxelBlock(cin, cout), PointLayer(cin, cout), side

    def forward(self, features: Tensor, positions: Tensor) -> Tensor:
        return devoxelize(self.block(voxelize(features, positions, self.side)), positions) + self.point(features)


class Pvcnn(nn.Module):
    """[blocks, points, inputs] -> [blocks, points, classes] logits. A point starts with its z, y and x in 0..1."""

    def __init__(self, inputs: int, classes: int, widths: list[int], resolutions: list[int], hidden: int) -> None:
        super().__init__()
        self.stem = PointLayer(inputs, widths[0])
        self.levels = nn.ModuleList(map(PointVoxelLevel, [widths[0], *widths], widths, resolutions))
        self.head = PointLayer(widths[0] + sum(widths), hidden)
        self.classifier = nn.Linear(hidden, classes)

    def forward(self, points: Tensor) -> Tensor:
        found = [self.stem(points)]
        for level in self.levels:
            found.append(level(found[-1], points[:, :, :3]))
        return self.classifier(self.head(torch.cat(found, dim=2)))


class Dcgan(nn.Module):
    """generator: [batch, latent, 1, 1] -> [batch, channels, size, size]; discriminator: images -> [batch, 1, 1, 1] logits."""

    def __init__(self, size: int = 32, channels: int = 1, width: int = 64, latent: int = 100) -> None:
        super().__init__()
        widths = [width << i for i in range((size // 8).bit_length())]
        up: list[nn.Module] = []
        for i, (a, b) in enumerate(zip([latent, *widths[::-1]], widths[::-1])):
            up += [nn.ConvTranspose2d(a, b, 4, 2 if i else 1, 1 if i else 0, bias=False), nn.BatchNorm2d(b), nn.ReLU()]
        self.generator = nn.Sequential(*up, nn.ConvTranspose2d(width, channels, 4, 2, 1, bias=False), nn.Tanh())
        down: list[nn.Module] = [nn.Conv2d(channels, width, 4, 2, 1, bias=False), nn.LeakyReLU(0.2)]
        for a, b in pairwise(widths):
            down += [nn.Conv2d(a, b, 4, 2, 1, bias=False), nn.BatchNorm2d(b), nn.LeakyReLU(0.2)]
        self.discriminator = nn.Sequential(*down, nn.Conv2d(widths[-1], 1, 4, bias=False))


def window_count(mask: Tensor, window: tuple[int, int]) -> Tensor:
    """[batch, channels, H, W] of 0 and 1 -> per window position, how many channels hold a 1 in it."""
    return F.max_pool2d(mask.float(), window, stride=1).sum(dim=1)
