"""Rasterising 2-D Gaussians: with stock gsplat on CUDA, and with numba kernels on a CPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from water_splat.raster import cpu

_TILE_PX = 16


class Splats(NamedTuple):
    """Gaussians in an image whose first pixel's centre is (0.5, 0.5)."""

    centres_px: Float[Tensor, "2 n"]
    conics: Float[Tensor, "3 n"]
    """The inverse covariance's uu, uv and vv."""
    opacities: Float[Tensor, " n"]
    depths: Float[Tensor, " n"]
    """Positive. Only their order matters."""


class Raster(NamedTuple):
    image: Float[Tensor, "channels height width"]
    alpha: Float[Tensor, "height width"]
    """The sum of the compositing weights."""
    get_absolute_gradients: Callable[[], Float[Tensor, "2 n"]]
    """After the backward pass: each centre's sum of |gradient| over the pixels (AbsGS; Ye et al. 2024)."""


class _CpuRasterization(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, splats: Tensor, depths: Tensor, width: int, height: int, absolute_sums: Tensor) -> Tensor:
        ctx.absolute_sums = absolute_sums
        ctx.bins, ctx.offsets = cpu.sort_into_tiles(splats.detach().numpy(), depths.detach().numpy(), width, height)
        ctx.image = cpu.composite_tiles(*ctx.bins, width, height)
        return torch.from_numpy(ctx.image)

    @staticmethod
    def backward(ctx: Any, image_gradient: Tensor) -> tuple[Tensor | None, ...]:
        pair_gradients = cpu.compute_pair_gradients(*ctx.bins, ctx.image, image_gradient.contiguous().numpy())
        gradients = torch.from_numpy(cpu.sum_pairs(pair_gradients, ctx.offsets))
        ctx.absolute_sums.copy_(gradients[-2:])
        return gradients[:-2], None, None, None, None


def _rasterize_on_cpu(splats: Splats, channels: Tensor, width: int, height: int) -> Raster:
    opacities, absolute_sums = splats.opacities[None], torch.zeros_like(splats.centres_px)
    rows = torch.cat([splats.centres_px, splats.conics, opacities, channels, torch.ones_like(opacities)])
    image, alpha = _CpuRasterization.apply(rows, splats.depths, width, height, absolute_sums).split([len(channels), 1])
    return Raster(image, alpha[0], lambda: absolute_sums)


def _rasterize_with_gsplat(splats: Splats, channels: Tensor, width: int, height: int) -> Raster:
    import gsplat

    centres, conics, colours = (part.T.contiguous()[None] for part in (splats.centres_px, splats.conics, channels))
    with torch.no_grad():
        uu, uv, vv = splats.conics
        radii_sq = 2 * (splats.opacities / cpu.MIN_ALPHA).log() * torch.maximum(uu, vv) / (uu * vv - uv * uv)
        radii = radii_sq.sqrt().nan_to_num(0, 0).clamp(max=1e6).ceil().int()[None]
        tile_counts = -(-width // _TILE_PX), -(-height // _TILE_PX)
        _, keys, entries = gsplat.isect_tiles(centres, radii, splats.depths[None], _TILE_PX, *tile_counts)
        tiles = _TILE_PX, gsplat.isect_offset_encode(keys, 1, *tile_counts), entries
    inputs = centres, conics, colours, splats.opacities[None]
    image, alpha = gsplat.rasterize_to_pixels(*inputs, width, height, *tiles, absgrad=True)
    return Raster(image[0].permute(2, 0, 1), alpha[0, ..., 0], lambda: centres.absgrad[0].T)  # type: ignore[attr-defined]


def rasterize_splats(splats: Splats, channels: Float[Tensor, "channels n"], width: int, height: int) -> Raster:
    """Alpha-composite `channels` front to back."""
    return (_rasterize_with_gsplat if channels.is_cuda else _rasterize_on_cpu)(splats, channels, width, height)
