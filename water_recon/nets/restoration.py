"""What WAT3R (Xu et al.) adds for water: the degradation adaptation module (its appendix B.1) and the water head."""

from collections.abc import Sequence
from itertools import pairwise
from math import gcd

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from water_recon.architecture import PATCH_SIZE, Architecture
from water_recon.nets.blocks import Mlp, Tokens
from water_recon.nets.dense import Maps, make_coordinate_grid, resize_maps, to_maps

_GUIDE_CHANNELS = 5


def _build_conv_unit(in_channels: int, out_channels: int, kernel_size: int = 3) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    return nn.Sequential(conv, nn.GroupNorm(gcd(8, max(1, out_channels // 8)), out_channels), nn.GELU())


def _append_guide_channels(maps: Maps, images: Maps) -> Maps:
    """Equation 10: concatenate the two coordinates and the resized image's three colours to `maps`."""
    rows, columns = maps.shape[-2:]
    coordinates = make_coordinate_grid(rows, columns, maps.device).expand(len(maps), -1, -1, -1)
    colours = functional.interpolate(images, (rows, columns), mode="bilinear", antialias=True)
    channels_last = [tensor.permute(0, 2, 3, 1).to(maps.dtype) for tensor in (maps, coordinates, colours)]
    return torch.cat(channels_last, -1).permute(0, 3, 1, 2)


class Restorer(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        projected_width, *widths = arch.restorer_widths
        self.encoder_taps = sorted({(arch.encoder_blocks * quarter - 1) // 4 for quarter in (1, 2, 3, 4)})
        self.projects = nn.ModuleList(nn.Linear(arch.encoder_width, projected_width) for _ in self.encoder_taps)
        self.aggregate = _build_conv_unit(len(self.encoder_taps) * projected_width, 2 * projected_width, 1)
        stages = pairwise([2 * projected_width, *widths])
        self.before = nn.ModuleList(_build_conv_unit(in_width + _GUIDE_CHANNELS, width) for in_width, width in stages)
        self.after = nn.ModuleList(_build_conv_unit(width, width) for width in widths)
        # A hidden layer lets the residual be a gain on the image, which undoing attenuation requires.
        self.hidden = nn.Conv2d(widths[-1] + _GUIDE_CHANNELS, 2 * widths[-1], 1)
        self.last = nn.Conv2d(2 * widths[-1], 3, 1)

    def forward(self, taps: Sequence[Tokens], images: Maps) -> Maps:
        projected = torch.cat([projection(tap) for projection, tap in zip(self.projects, taps, strict=True)], -1)
        x = self.aggregate(to_maps(projected, images.shape[-2] // PATCH_SIZE))
        for before, after in zip(self.before, self.after, strict=True):
            x = before(_append_guide_channels(x, images))
            x = after(resize_maps(x, [2 * side for side in x.shape[-2:]]))
        x = self.hidden(_append_guide_channels(resize_maps(x, images.shape[-2:]), images))
        return (images + self.last(functional.gelu(x))).clamp(0, 1)


class WaterHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(width), Mlp(width, width // 4, 9)

    def forward(self, registers: Tokens) -> Float[Tensor, "F 3 3"]:
        with torch.autocast(registers.device.type, enabled=False):
            logits = self.mlp(self.norm(registers.mean(1))).unflatten(-1, (3, 3))
        return torch.cat([functional.softplus(logits[:, :2]), logits[:, 2:].sigmoid()], 1)
