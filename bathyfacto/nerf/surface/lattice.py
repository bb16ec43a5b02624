"""A 3-D grid that uses memory only where the scene is 3-D, and its operations in torch. `cpu` has them in numba.

Each node of a map grid is a column of values along z. On open terrain a column has one value, valid at every height;
beside walls and under overhangs it has many. Interpolation is trilinear, and clamps to a column's end values.
A shape's table holds heights H, and f = z - H(x, y, z) is a signed distance, positive in open air or water.
"""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from bathyfacto.nerf.geometry import RayLimits
from water_core.refraction import KinkedRays


class Lattice(NamedTuple):
    """The positions, in the local frame, of the rows of a table [nodes, channels]."""

    columns: Int[Tensor, "rows columns 3"]
    """Per column: its first row in the table, the level of that value, and its value count."""
    spacing: Float[Tensor, "4"]
    """West, south, the distance between columns, and the distance dz between levels. Level k is at z = k · dz."""

    def get_node_indices(self, row: Tensor, column: Tensor, level: Tensor) -> Tensor:
        cells = row * self.columns.shape[1] + column
        layout = self.columns.view(-1, 3).index_select(0, cells.flatten()).view(*cells.shape, 3)
        first_node, first_level, level_count = layout.unbind(-1)
        return first_node + (level - first_level).clamp(min=0).minimum(level_count - 1)


class Crossings(NamedTuple):
    """Distances along each ray, [rays, 1]; negative where there is none."""

    solid: Tensor
    """The root of f after which f falls below -band."""
    edge: Tensor
    """The first local minimum of f within ±band before that."""


def _find_corners(lattice: Lattice, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The eight nodes around each point, their weights, and the weights' derivatives along `directions`: [..., 8]."""
    west, south, cell, level_step = lattice.spacing.unbind()
    rows, columns, _ = lattice.columns.shape
    x, y, z = points.detach().split(1, -1)
    x, y, z = ((x - west) / cell).clamp(0, columns - 1), ((y - south) / cell).clamp(0, rows - 1), z / level_step
    column, row, level = x.long().clamp(0, columns - 2), y.long().clamp(0, rows - 2), z.floor().long()
    corner = torch.arange(8, device=points.device)
    east, north, up = corner % 2, corner // 2 % 2, corner // 4
    fractions = (east, x - column), (north, y - row), (up, z - level)
    wx, wy, wz = (torch.where(side == 1, fraction, 1 - fraction) for side, fraction in fractions)
    dx, dy, dz = directions.split(1, -1)
    horizontal = ((2 * east - 1) * dx * wy + (2 * north - 1) * dy * wx) * wz / cell
    vertical = (2 * up - 1) * dz * wx * wy / level_step
    return lattice.get_node_indices(row + north, column + east, level + up), wx * wy * wz, horizontal + vertical


def interpolate_table(table: Tensor, lattice: Lattice, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Values [..., channels], and their derivatives along `directions`. Gradients flow only from values to `table`."""
    nodes, weights, derivatives = _find_corners(lattice, points, directions)
    # index_select's backward pass is an atomic add; that of table[nodes] sorts first.
    values = table.index_select(0, nodes.flatten()).view(*nodes.shape, table.shape[1])
    return (values * weights[..., None]).sum(-2), (values * derivatives[..., None]).sum(-2).detach()


def scatter_values(totals: Tensor, lattice: Lattice, points: Tensor, values: Float[Tensor, "n channels"]) -> None:
    """Add the adjoint of `interpolate_table` to `totals`."""
    nodes, weights, _ = _find_corners(lattice, points, points)
    totals.index_add_(0, nodes.flatten(), (weights[..., None] * values[:, None]).flatten(0, 1))


def _find_first_step(mask: Bool[Tensor, "rays steps"], steps: Tensor) -> Tensor:
    return torch.where(mask, steps, mask.shape[1] + 2).amin(1, keepdim=True)


def march_rays(
    heights: Tensor, lattice: Lattice, rays: KinkedRays, limits: RayLimits, band: float, step_count: int
) -> Crossings:
    """Evaluate f at `step_count` points on each ray, one cell apart, in parallel."""
    near, far = limits
    cell, steps = lattice.spacing[2], torch.arange(step_count, device=near.device)
    distances = near + steps * cell
    points = KinkedRays(*(part[:, None] for part in rays)).get_points(distances[..., None])
    f = points[..., 2] - interpolate_table(heights, lattice, points, points)[0][..., 0]
    in_range = distances <= far
    first_deep = _find_first_step((f < -band) & in_range, steps)
    last_outside = torch.where((f > 0) & (steps < first_deep) & in_range, steps, -1).amax(1, keepdim=True)
    has_root = (first_deep < step_count) & (last_outside >= 0)
    before, after = f.gather(1, last_outside.clamp(min=0)), f.gather(1, (last_outside + 1).clamp(max=step_count - 1))
    solid = torch.where(has_root, near + (last_outside + before / (before - after)) * cell, -1.0)
    is_minimum = (f[:, 1:-1] < f[:, :-2]) & (f[:, 1:-1] <= f[:, 2:]) & (f[:, 1:-1] < band) & in_range[:, 2:]
    first_minimum = _find_first_step(is_minimum, steps[1:-1])
    return Crossings(solid, torch.where(first_minimum < last_outside, near + first_minimum * cell, -1.0))
