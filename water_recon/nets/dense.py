"""The dense prediction head (DPT, Ranftl et al. 2021) in VGGT's form: from four sets of patch tokens to a map."""

from collections.abc import Sequence
from functools import lru_cache
from math import hypot
from typing import cast

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from water_recon.architecture import PATCH_SIZE, Architecture
from water_recon.nets.blocks import Tokens, make_frequencies, map_frame_chunks

type Maps = Float[Tensor, "F C rows columns"]
ALL_PIXELS = slice(None)


def to_maps(patches: Tokens, rows: int) -> Maps:
    """A view in channels-last memory order, in which convolutions are faster."""
    return patches.unflatten(1, (rows, -1)).permute(0, 3, 1, 2)


def resize_maps(maps: Maps, size: Sequence[int]) -> Maps:
    # CUDA's autocast would promote the network's largest maps to float32.
    with torch.autocast(maps.device.type, enabled=False):
        return functional.interpolate(maps, tuple(size), mode="bilinear", align_corners=True)


@lru_cache(maxsize=16)
def make_coordinate_grid(rows: int, columns: int, device: torch.device) -> Float[Tensor, "2 rows columns"]:
    """x and y of each cell's centre, relative to the image centre, in half diagonals."""
    y, x = ((2 * torch.arange(n, device=device) + 1 - n) / hypot(rows, columns) for n in (rows, columns))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"))


@lru_cache(maxsize=16)
def _make_position_embedding(channels: int, rows: int, columns: int, device: torch.device, dtype: torch.dtype) -> Maps:
    coordinates = make_coordinate_grid(rows, columns, device).permute(1, 2, 0)
    angles = coordinates[..., None] * make_frequencies(channels // 4, device)
    return (0.1 * torch.stack([angles.sin(), angles.cos()], 3)).flatten(2).to(dtype)[None].permute(0, 3, 1, 2)


def _add_position_embedding(maps: Maps) -> Maps:
    return maps + _make_position_embedding(*maps.shape[1:], maps.device, maps.dtype)


class _ResidualUnit(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, x: Maps) -> Maps:
        # The released weights were trained with the rectified input on the skip connection, unlike the standard unit.
        x = x.relu()
        return x + self.conv2(self.conv1(x).relu_())


class _FusionBlock(nn.Module):
    def __init__(self, width: int, is_coarsest: bool) -> None:
        super().__init__()
        if not is_coarsest:
            self.resConfUnit1 = _ResidualUnit(width)
        self.resConfUnit2, self.out_conv = _ResidualUnit(width), nn.Conv2d(width, width, 1)

    def forward(self, coarser: Maps | None, level: Maps, size: Sequence[int]) -> Maps:
        x = level if coarser is None else coarser + self.resConfUnit1(level)
        # A 1 x 1 convolution commutes with the upsampling, and costs a quarter as much before it.
        return resize_maps(self.out_conv(self.resConfUnit2(x)), size)


def _convolve_pixel_subset(conv: nn.Conv2d, x: Maps, pixels: slice) -> Maps:
    """`conv(x).relu()[..., pixels, pixels]` for a 3 x 3 kernel, without computing the other pixels."""
    start, _, stride = pixels.indices(x.shape[-1])
    rows, columns = (len(range(side)[pixels]) for side in x.shape[-2:])
    # Extra padding shifts the strided outputs onto `pixels`, preceded by one output outside the image.
    x = functional.conv2d(x, conv.weight, conv.bias, stride, 1 + -start % stride).relu_()
    offset = int(start > 0)
    return x[..., offset : offset + rows, offset : offset + columns]


class DenseHead(nn.Module):
    def __init__(self, arch: Architecture, width: int, out_channels: int) -> None:
        super().__init__()
        widths, fused_width = arch.dense_widths, arch.dense_fused
        self.norm = nn.LayerNorm(width)
        self.projects = nn.ModuleList(nn.Conv2d(width, level_width, 1) for level_width in widths)
        upsamplers = nn.ConvTranspose2d(widths[0], widths[0], 4, 4), nn.ConvTranspose2d(widths[1], widths[1], 2, 2)
        self.resize_layers = nn.ModuleList([*upsamplers, nn.Identity(), nn.Conv2d(widths[3], widths[3], 3, 2, 1)])
        self.scratch = nn.ModuleDict()
        for level, level_width in enumerate(widths, 1):
            self.scratch[f"layer{level}_rn"] = nn.Conv2d(level_width, fused_width, 3, padding=1, bias=False)
            self.scratch[f"refinenet{level}"] = _FusionBlock(fused_width, is_coarsest=level == 4)
        self.scratch["output_conv1"] = nn.Conv2d(fused_width, fused_width // 2, 3, padding=1)
        hidden = nn.Conv2d(fused_width // 2, arch.dense_hidden, 3, padding=1)
        self.scratch["output_conv2"] = nn.Sequential(hidden, nn.ReLU(), nn.Conv2d(arch.dense_hidden, out_channels, 1))

    def forward(self, taps: Sequence[Tokens], height: int, width: int, pixels: slice = ALL_PIXELS) -> Tensor:
        """From patch tokens to float32 [F, H, W, out_channels], with no activation.

        `pixels` selects the rows and columns to compute. Its start must be less than its step, and it has no stop.
        """
        rows, columns = height // PATCH_SIZE, width // PATCH_SIZE
        hidden, _, last = cast(Sequence[nn.Conv2d], self.scratch["output_conv2"])

        def decode_chunk(*taps: Tokens) -> tuple[Tensor]:
            levels = []
            for index, tap in enumerate(taps):
                projected = _add_position_embedding(self.projects[index](to_maps(self.norm(tap), rows)))
                levels.append(self.scratch[f"layer{index + 1}_rn"](self.resize_layers[index](projected)))
            x = None
            for index in 3, 2, 1, 0:
                size = levels[index - 1].shape[-2:] if index else (8 * rows, 8 * columns)
                x = self.scratch[f"refinenet{index + 1}"](x, levels[index], size)
            x = _add_position_embedding(resize_maps(self.scratch["output_conv1"](x), (height, width)))
            x = _convolve_pixel_subset(hidden, x, pixels).permute(0, 2, 3, 1)
            # In bfloat16 the last layer would quantize depth in steps of 0.5 %.
            with torch.autocast(x.device.type, enabled=False):
                return (functional.linear(x.float(), last.weight.flatten(1), last.bias),)

        return map_frame_chunks(decode_chunk, rows * columns, *taps)[0]
