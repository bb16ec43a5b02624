"""The ground that each photo of a flight covers, and a sweep over it one block of the map at a time."""

from collections.abc import Callable, Iterator

import numpy as np

from water_core.arrays import Array, Float64
from water_core.camera import Camera
from water_core.map_grid import MapGrid
from water_core.photo_cache import DownscaledPhotoCache
from water_core.progress import Progress
from water_core.sparse_grid import GridWindow, SparseGrid
from water_core.survey import Survey
from water_mvs.sweep import HeightMap, sweep_level

HEIGHT_MARGIN = 0.15
"""In flying heights: above, for objects too narrow to match coarsely, and below, for a bed too faint to."""
_MAX_COVERAGE_TANGENT, _MAX_COVERAGE_HEIGHTS = 3.0, 5.0
"""A photo is unusable beyond 72 degrees from its nadir, or beyond this many median flying heights from it."""


def compute_flying_heights_m(survey: Survey) -> Float64:
    assert survey.water is not None
    return -survey.water.get_depth_m(survey.local_from_cameras[:, :3, 3])


def compute_footprints_m(survey: Survey, max_tangent: float) -> Float64:
    """South-west and north-east corners, [photos, 2, 2], of each photo's view of the water level."""
    borders = np.array([np.column_stack([*lens.sample_border_directions(), np.ones(64)]) for lens in survey.lenses])
    cameras = Camera.from_survey(survey, np.arange(len(survey.photos))[:, None])
    rays = cameras.cast_directions(borders[[photo.lens_index for photo in survey.photos]]).air_directions
    slopes = rays[..., :2] / np.maximum(-rays[..., 2], np.hypot(rays[..., 0], rays[..., 1]) / max_tangent)[..., None]
    xy_m = cameras.centre_m[..., :2] + compute_flying_heights_m(survey)[:, None, None] * slopes
    return np.stack([xy_m.min(1), xy_m.max(1)], 1)


def compute_coverage_boxes_m(survey: Survey) -> Float64:
    """As `compute_footprints_m`, enlarged to hold what lies between the camera and the water, and the bed below."""
    centres_m = survey.local_from_cameras[:, None, :2, 3]
    limit_m = _MAX_COVERAGE_HEIGHTS * float(np.median(compute_flying_heights_m(survey)))
    offsets_m = 1.1 * (compute_footprints_m(survey, _MAX_COVERAGE_TANGENT) - centres_m)
    return centres_m + offsets_m.clip([[-limit_m], [0.0]], [[0.0], [limit_m]])


def select_heights_over_grid(points_m: Array, grid: MapGrid) -> Float64:
    """The z of those points [n, 3] that lie over `grid`."""
    (west_m, south_m), (east_m, north_m) = grid.corners_m
    points_m = points_m[(points_m[:, 0] >= west_m) & (points_m[:, 0] <= east_m)]
    return points_m[(points_m[:, 1] >= south_m) & (points_m[:, 1] <= north_m), 2]


def sweep_blocks(
    survey: Survey,
    cache: DownscaledPhotoCache,
    sparse_grid: SparseGrid,
    downscale_factor: int,
    get_limits_m: Callable[[MapGrid, Float64], tuple[float, float]],
    stage: str,
    progress: Progress,
) -> Iterator[tuple[GridWindow, HeightMap, list[int], Array]]:
    """Each block with its height map, photo indices and camera table.

    `get_limits_m` maps a block's grid and water heights to the lowest and highest height to search.
    """
    assert survey.water is not None
    blocks, boxes_m = sparse_grid.list_blocks(), compute_coverage_boxes_m(survey)
    for completed, block in enumerate(blocks):
        progress(stage, completed, len(blocks))
        low_m, high_m = block.grid.corners_m + block.grid.cell_m * np.array([[-1], [1]])
        photo_indices = np.flatnonzero(((boxes_m[:, 1] >= low_m) & (boxes_m[:, 0] <= high_m)).all(1)).tolist()
        views = cache.read_views(survey, downscale_factor, photo_indices)
        limits_m = get_limits_m(block.grid, survey.water.get_height_m(*block.grid.compute_nodes_m()))
        yield block, sweep_level(views, block.grid, *limits_m, survey.water), photo_indices, views.cameras
    progress(stage, len(blocks), len(blocks))
