"""A tiled run as one model: its coarse overview everywhere, and the tiles' own models where the view is close."""

from collections import deque
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from bathyfacto.nerf.geometry import RayLimits, intersect_box
from bathyfacto.nerf.surface.field import SurfaceField
from bathyfacto.nerf.surface.seed import make_column_layout
from bathyfacto.nerf.two_media import Rendering, TwoMediaModel
from bathyfacto.viewer.surface import Readings, SupportedSurface
from bathyfacto.viewer.tile_cache import TileCache
from exports.pieces import compute_bounding_box, is_inside_box, pad_box
from exports.surface import Surface
from water_core.arrays import Array, Float64
from water_core.map_grid import MapGrid
from water_core.refraction import KinkedRays
from water_mvs.seed.solid import CELL_PIXELS

_OVERLAP_PIXELS = 8  # How far beyond its core a tile is rendered, so that no ray passes between two tiles.
_OVERVIEW_ERROR_CELLS = 3  # The maximum distance from a ray's hit on the overview to its hit on a tile.


class TiledSurface(SupportedSurface):
    """Its `samples` are the overview's. They serve only for frames, and only where no tile is loaded."""

    def __init__(self, surface: Surface, overview: Surface, tiles: TileCache) -> None:
        self._coarse, self._surface, self.tiles = overview.read_samples(), surface, tiles
        super().__init__(self._coarse, overview.provenance.survey, surface.provenance.steps)
        self.pieces, self.survey, cell_m = surface.pieces, surface.provenance.survey, self.spacing_m
        low_m, high_m = compute_bounding_box(self._coarse.points_m)
        self._grid = MapGrid.from_corners((low_m // cell_m - 1) * cell_m, high_m + cell_m, cell_m)
        self._coarse_indices = np.full((self._grid.rows, self._grid.columns), -1, np.int32)
        self._coarse_indices[self._find_nodes(self._coarse.points_m)] = np.arange(len(self._coarse.wet))
        is_supported = np.isfinite(self._coarse.uncertainty_m)
        sample_indices = np.append(np.where(is_supported, is_supported.cumsum() - 1, -1), -1)
        self._sample_indices = sample_indices.astype(np.int32)[self._coarse_indices]

    def _find_nodes(self, points_m: Float64) -> tuple[Array, Array]:
        """Rows and columns. Points outside the grid go to its border, which is empty."""
        grid = self._grid
        column, row = np.rint((points_m[:, :2] - (grid.west_m, grid.south_m)) / grid.cell_m).astype(np.intp).T
        return row.clip(0, grid.rows - 1), column.clip(0, grid.columns - 1)

    def is_covered(self, points_m: Float64) -> Array:
        return self._coarse_indices[self._find_nodes(points_m)] >= 0

    def build_overview_field(self) -> SurfaceField:
        """Each node has the height and colour of the nearest sample."""
        nearest = ndimage.distance_transform_edt(self._coarse_indices < 0, return_distances=False, return_indices=True)
        indices, grid = self._coarse_indices[tuple(nearest)], self._grid
        heights_m = self._coarse.points_m[:, 2].astype(np.float32)[indices]
        layout = make_column_layout(heights_m, heights_m, grid.cell_m)
        field = SurfaceField(grid.cell_m / CELL_PIXELS)
        field.shape.set_table(grid, grid.cell_m, layout, heights_m.reshape(-1, 1))
        field.colour.set_table(grid, grid.cell_m, layout, self._coarse.rgb[indices.ravel()] / np.float32(255))
        box_m = compute_bounding_box(self._coarse.points_m) + np.outer([-1, 1], [0, 0, 3 * grid.cell_m])
        field.box_m.copy_(torch.from_numpy(box_m))
        return field

    def _find_nearest(self, points_m: Float64) -> Array:
        return self._sample_indices[self._find_nodes(points_m)]

    def read_points(self, points_m: Float64) -> Readings:
        values = np.array(super().read_points(points_m))
        for tile in self.tiles.get_loaded_tiles():
            is_inside = is_inside_box(points_m, tile.core_m)
            values[:, is_inside] = tile.surface.read_points(points_m[is_inside])
        return Readings(*values)

    def measure_point(self, point_m: Float64) -> Readings:
        samples = self._surface.read_samples(pad_box(np.tile(point_m[:2], (2, 1)), self.spacing_m))
        return SupportedSurface(samples, self.survey, self.steps).measure_point(point_m)


class TiledModel(TwoMediaModel):
    def __init__(self, *args: Any, surface: TiledSurface, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        assert self.viewer_hook is not None
        self.viewer_hook.surface = self._surface = surface
        self.tiles, self._overview = surface.tiles, surface.build_overview_field()
        self._recent_views: deque[tuple[list[float], float]] = deque(maxlen=16)

    def _render_overview(self, rays: KinkedRays, limits_m: RayLimits | None = None) -> Rendering:
        rgb, distance_m, opacity = self._overview(rays, self._overview.find_crossings(rays, limits_m))
        is_covered = self._surface.is_covered(rays.get_points(distance_m).cpu().numpy())
        opacity = opacity * opacity.new_tensor(is_covered)[:, None]
        return Rendering(rgb * opacity, distance_m, opacity, {}, rgb)

    def _intersect_overview(self, rays: KinkedRays) -> tuple[Float64, Float64]:
        """The points [rays, 3], NaN for a miss, and their distances [rays]."""
        rendering = self._render_overview(rays)
        points_m = rays.get_points(rendering.distance_m).masked_fill(rendering.opacity < 0.5, torch.nan)
        return points_m.cpu().numpy(), rendering.distance_m[:, 0].cpu().numpy()

    def prefetch_visible_tiles(self, rays: KinkedRays, weights: Tensor, pose: list[float], pixel_angle: float) -> None:
        """Request tiles by their sum of `weights` [rays], over rays whose pixel is finer than the overview."""
        # Loading a tile re-renders every client's frame, coarsely at first. Those frames must not change the request.
        if any(pose == recent_pose and pixel_angle >= angle for recent_pose, angle in self._recent_views):
            return
        self._recent_views.append((pose, pixel_angle))
        points_m, distances_m = self._intersect_overview(rays)
        is_finer = distances_m * pixel_angle < self._surface.spacing_m
        priorities = (weights.cpu().numpy() * is_finer) @ self.tiles.is_near_cores(points_m)
        self.tiles.request_tiles(np.argsort(-priorities)[: np.count_nonzero(priorities)])

    def wait_for_tiles(self, rays: KinkedRays) -> None:
        """Load the tiles in which `rays` may end."""
        self._recent_views.clear()
        margin_m = _OVERVIEW_ERROR_CELLS * self._surface.spacing_m
        is_near = self.tiles.is_near_cores(self._intersect_overview(rays)[0], margin_m)
        for future in self.tiles.request_tiles(np.flatnonzero(is_near.any(0))):
            future.result()

    def render_rays(self, rays: KinkedRays, cameras: Tensor | None, limits_m: RayLimits | None = None) -> Rendering:
        merged, tiles = self._render_overview(rays, limits_m), self.tiles.get_loaded_tiles()
        # The overview occludes a tile only with ground that is clearly nearer, and that no loaded tile contains.
        points_m, occludes = rays.get_points(merged.distance_m).cpu().numpy(), merged.opacity >= 0.5
        for tile in tiles:
            occludes &= ~occludes.new_tensor(is_inside_box(points_m, tile.core_m))[:, None]
        max_m = torch.where(occludes, merged.distance_m + _OVERVIEW_ERROR_CELLS * self._surface.spacing_m, torch.inf)
        for core_m, model, _ in tiles:
            box_m = model.field.box_m.clone()
            box_m[:, :2] = box_m.new_tensor(pad_box(core_m, _OVERLAP_PIXELS * model.field.pixel_m))
            near_m, far_m = intersect_box(rays, box_m, limits_m)
            if not len(indices := ((near_m < far_m) & (near_m < max_m))[:, 0].nonzero()[:, 0]):
                continue
            # A crossing is detected only some distance beyond it, so the march continues into the tile's margin.
            end_m = limits_m[1][indices] if limits_m else torch.full_like(far_m[indices], torch.inf)
            fine = model.render_rays(KinkedRays(*(part[indices] for part in rays)), None, (near_m[indices], end_m))
            is_hit = ((fine.opacity >= 0.5) & (fine.distance_m < torch.minimum(far_m, max_m)[indices]))[:, 0]
            max_m[indices[is_hit]] = fine.distance_m[is_hit]
            for target, source in zip(merged, fine, strict=True):
                if isinstance(target, Tensor) and isinstance(source, Tensor):
                    target[indices[is_hit]] = source[is_hit]
        return merged
