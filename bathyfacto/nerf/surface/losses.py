"""The negative log-likelihood of the photos, and the prior on the shape. Lengths are in ground pixels."""

from functools import cache

import torch
from torch import Tensor

from bathyfacto.nerf.surface.lattice import Lattice

PATCH_PX = 4
"""The side of the square patches in which rays are sampled."""
_SENSOR_NOISE, _CONTRAST_NOISE = 2 / 255, 0.2
"""A pixel's expected residual: the sensor's, and a fraction of the local contrast for aliasing and ripples."""
_MEAN_WEIGHT = 0.2
"""Of a patch's mean residual, which depends more on lighting and haze than on the shape."""
_CURVATURE_WEIGHT, _WALL_CURVATURE_WEIGHT, _EIKONAL_WEIGHT = 5.0, 0.5, 2.0
_CURVATURE_SCALE = 0.05
"""The penalty is quadratic below this second difference and linear above it, so that edges stay sharp."""


def compute_misfit(rendered: Tensor, observed: Tensor, weight: Tensor) -> Tensor:
    """Per pixel, for sRGB [rays, 3] and `weight` [rays, 1] in patches: quadratic within the noise, linear beyond it."""
    observed, weight = observed.T.reshape(3, -1, PATCH_PX**2), weight.view(-1, PATCH_PX**2)
    residual = (rendered.T.reshape(observed.shape) - observed) * weight
    residual = residual - (1 - _MEAN_WEIGHT**0.5) * residual.mean(-1, keepdim=True)
    contrast_sq = (observed - observed.mean(-1, keepdim=True)).square().mean(0).mean(-1, keepdim=True)
    variance = _SENSOR_NOISE**2 + _CONTRAST_NOISE**2 * contrast_sq
    return (weight * (1 + residual.square().mean(0) / variance).sqrt()).mean()


@cache
def get_stencil(device: torch.device) -> Tensor:
    """Offsets north, east and up, [3, 9, 1]: the node itself, four neighbours (x, y, z, xy), and the four opposite."""
    forward = torch.tensor([(0, 1, 0), (1, 0, 0), (0, 0, 1), (1, 1, 0)], device=device)
    return torch.cat([0 * forward[:1], forward, -forward]).T[..., None]


def compute_roughness(heights: Tensor, lattice: Lattice, stencil: Tensor, pixel_m: float, sample_count: int) -> Tensor:
    """Per node, from a stratified sample of `heights` [nodes, 1]: curvature, and beside walls an eikonal term."""
    rows, columns, _ = lattice.columns.shape
    jitter = torch.rand(sample_count, device=heights.device, dtype=torch.float64)
    strata = (torch.arange(sample_count, device=heights.device) + jitter) * (len(heights) / sample_count)
    nodes = strata.int().clamp(max=len(heights) - 1)
    cells = torch.searchsorted(lattice.columns[..., 0].flatten().contiguous(), nodes, right=True) - 1
    first_node, first_level, level_count = lattice.columns.view(-1, 3).index_select(0, cells).unbind(-1)
    row, column, level = cells // columns, cells % columns, first_level + nodes - first_node
    north, east, up = stencil.unbind()
    near_rows, near_columns = (row + north).clamp(0, rows - 1), (column + east).clamp(0, columns - 1)
    nodes = lattice.get_node_indices(near_rows, near_columns, level + up)
    h = heights.view(-1).index_select(0, nodes.flatten()).view(nodes.shape) / pixel_m
    cell = lattice.spacing[2] / pixel_m
    second_differences = h[1:5] + h[5:] - 2 * h[0]
    twist = (second_differences[3] - second_differences[0] - second_differences[1]) / 2
    curvature = (second_differences[:3].square().sum(0) + 2 * twist.square() + _CURVATURE_SCALE**2).sqrt()
    slope = (h[1:4] - h[5:8]) / (2 * cell)
    gradient_norm = (slope[0].square() + slope[1].square() + (1 - slope[2]).square() + 1e-6).sqrt()
    is_near_surface = (level * cell - h[0].detach()).abs() < 2 * cell
    wall_term = (_WALL_CURVATURE_WEIGHT * curvature + _EIKONAL_WEIGHT * (gradient_norm - 1).square()) * is_near_surface
    is_interior = (row > 0) & (row < rows - 1) & (column > 0) & (column < columns - 1)
    return (torch.where(level_count > 1, wall_term, _CURVATURE_WEIGHT * curvature) * is_interior).mean()
