"""The scene as one coloured surface, and its rendering along kinked rays. Lengths are local metres.

Density is logistic in the signed distance f (Wang et al. 2021). Its integral along a ray has a closed form: a near miss
has opacity sigmoid(-f / softness) at its minimum, and a true crossing is opaque. Two samples for each ray suffice.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from bathyfacto.nerf.geometry import RayLimits, intersect_box
from bathyfacto.nerf.surface import cpu, lattice
from bathyfacto.nerf.surface.lattice import Crossings, Lattice
from bathyfacto.nerf.surface.seed import compute_seed_heights, make_column_layout
from water_core.map_grid import MapGrid
from water_core.refraction import KinkedRays
from water_core.studio import backend
from water_mvs.seed.solid import CELL_PIXELS, Seed

_SOFTNESS_PX, _BAND_PX = 0.3, 1.0
"""In ground pixels: the blur of an edge, and the distance within which a ray has a near miss."""
_MAX_MARCH_SAMPLES = 1 << 25


class Hits(NamedTuple):
    nadir_rgb: Float[Tensor, "rays 3"]
    distance_m: Float[Tensor, "rays 1"]
    opacity: Float[Tensor, "rays 1"]


class Grid(nn.Module):
    """A trained table on a `Lattice`. It takes its size from the seed or the checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(0))
        self.columns: Tensor = nn.Buffer(torch.empty(0, dtype=torch.int32))
        self.spacing: Tensor = nn.Buffer(torch.empty(4))

    @property
    def lattice(self) -> Lattice:
        return Lattice(self.columns, self.spacing)

    def set_table(self, grid: MapGrid, level_step_m: float, layout: np.ndarray, table: np.ndarray) -> None:
        spacing = torch.tensor([grid.west_m, grid.south_m, grid.cell_m, level_step_m])
        self.load_state_dict({"table": torch.as_tensor(table), "columns": torch.as_tensor(layout), "spacing": spacing})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name, tensor in ("table", self.table), ("columns", self.columns):
            tensor.data = tensor.new_empty(state_dict.get(prefix + name, tensor).shape)
        super()._load_from_state_dict(state_dict, prefix, *args)
        # The CPU kernels index the table without bounds checks.
        first_nodes, _, counts = self.columns.view(-1, 3).T
        is_contiguous = torch.equal(first_nodes + counts, counts.cumsum(0).int())
        if not (is_contiguous and (counts > 0).all() and counts.sum() == len(self.table)):
            raise RuntimeError("the columns do not partition the table")

    def forward(self, points_m: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        operations = cpu if backend.is_on_cpu(points_m) else lattice
        return operations.interpolate_table(self.table, self.lattice, points_m, directions)

    def scatter_values(self, totals: Tensor, points_m: Tensor, values: Tensor) -> None:
        (cpu if backend.is_on_cpu(points_m) else lattice).scatter_values(totals, self.lattice, points_m, values)


class SurfaceField(nn.Module):
    def __init__(self, pixel_m: float) -> None:
        super().__init__()
        self.pixel_m = pixel_m
        self.shape, self.colour = Grid(), Grid()
        self.box_m: Tensor = nn.Buffer(torch.zeros(2, 3))

    def initialize_from_seed(self, seed: Seed) -> None:
        """Take the seed's shape, in grey."""
        grid, cell_m = seed.grid, seed.grid.cell_m
        layout = make_column_layout(seed.low_m, seed.high_m, cell_m)
        self.shape.set_table(grid, cell_m, layout, compute_seed_heights(layout, seed.top_m, seed.ground_m, cell_m))
        low_m = grid.west_m, grid.south_m, seed.low_m.min() - 5 * cell_m
        high_m = (*(axis.max() for axis in grid.compute_nodes_m()), seed.high_m.max() + 5 * cell_m)
        self.box_m.copy_(torch.tensor([low_m, high_m]))
        fine_grid = MapGrid.from_corners(low_m, high_m, cell_m / CELL_PIXELS)
        ends_m = [grid.interpolate_values(z_m, *fine_grid.compute_nodes_m(), 0) for z_m in (seed.low_m, seed.high_m)]
        # Walls are seen at a grazing angle from above, so their colour needs a lower resolution than the ground's.
        layout = make_column_layout(ends_m[0], ends_m[1], 1.5 * cell_m)
        self.colour.set_table(fine_grid, 1.5 * cell_m, layout, np.full((layout[..., 2].sum(), 3), 0.5, np.float32))

    @torch.no_grad()
    def find_crossings(self, rays: KinkedRays, limits_m: RayLimits | None = None) -> Crossings:
        near, far = intersect_box(rays, self.box_m, limits_m)
        cell_m, band_m = CELL_PIXELS * self.pixel_m, _BAND_PX * self.pixel_m
        if self.training:
            near = near + cell_m * torch.rand_like(near)
        shape = self.shape.table.detach(), self.shape.lattice
        if backend.is_on_cpu(near):
            return cpu.march_rays(*shape, rays, (near, far), band_m)
        step_count = max(int((far - near).max() / cell_m), 0) + 3
        chunks = zip(*(part.split(_MAX_MARCH_SAMPLES // step_count or 1) for part in (*rays, near, far)), strict=True)
        march_rays = backend.compile_function(lattice.march_rays)
        results = [march_rays(*shape, KinkedRays(*chunk[:4]), chunk[4:], band_m, step_count) for chunk in chunks]
        return Crossings(*map(torch.cat, zip(*results, strict=True)))

    def forward(self, rays: KinkedRays, crossings: Crossings) -> Hits:
        has_solid, has_edge = crossings.solid >= 0, crossings.edge >= 0
        solid_m = crossings.solid.clamp(min=0)
        edge_m = torch.where(has_edge, crossings.edge, solid_m)
        points = torch.cat([rays.get_points(solid_m).T, rays.get_points(edge_m).T], 1).T
        # Most rays pass no edge, and the CPU kernel skips a point whose direction is zero.
        directions = torch.cat([rays.get_directions(solid_m).T, (rays.get_directions(edge_m) * has_edge).T], 1).T
        heights, height_derivatives = self.shape(points, directions)
        colours, colour_derivatives = self.colour(points, directions)
        f_solid, f_edge = (points[:, 2:] - heights).chunk(2)
        solid_colour, edge_colour = colours.chunk(2)
        # One Newton step to the root, whose gradient is the crossing's derivative by the heights. The clamp limits
        # grazing rays, because the step is valid only within the cell.
        shift = f_solid / (height_derivatives - directions[:, 2:]).chunk(2)[0].clamp(min=0.25)
        solid_colour = solid_colour + colour_derivatives.chunk(2)[0] * shift
        # Rescaled to reach 0 and 1 at ±band, so that alpha is continuous where a ray leaves the band.
        floor = 1 / (1 + math.exp(_BAND_PX / _SOFTNESS_PX))
        alpha = (torch.sigmoid(-f_edge / (_SOFTNESS_PX * self.pixel_m)) - floor) / (1 - 2 * floor)
        alpha = alpha.clamp(0, 1) * has_edge
        distance_m = torch.where((alpha > 0.5) | ~has_solid, edge_m, solid_m + shift).detach()
        colour = torch.lerp(solid_colour, edge_colour, torch.where(has_solid, alpha, 1.0))
        return Hits(colour, distance_m, torch.where(has_solid, 1.0, alpha).detach())
