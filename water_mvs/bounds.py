"""The box that holds a flight's ground, found from its photos, and the resolution that fits in memory."""

import math
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from water_core.arrays import Float32, Float64
from water_core.errors import SurveyError
from water_core.map_grid import MapGrid
from water_core.photo_cache import DownscaledPhotoCache
from water_core.photo_windows import MAX_TANGENT, set_survey_bounds
from water_core.progress import Progress
from water_core.sparse_grid import SparseGrid
from water_core.survey import Bounds, Survey
from water_mvs import footprints

MAX_GROUND_PIXELS, MAX_PHOTO_PIXELS = 12e6, 400e6
"""The default capacity of one model: pixels over the mapped box, and in all photos together."""
MAX_PHOTOS, MAX_SPAN_M = 10_000, 50_000.0
_MAX_DEFAULT_PIXEL_M, _SIZE_TOLERANCE = 0.05, 1.05
"""The largest ground pixel that default downscaling gives, and the ratio within which two sizes count as equal."""
_MIN_TIE_POINTS = 30


def _compute_pixel_m(survey: Survey, heights_m: Float64 | None = None) -> float:
    """The median size of a pixel on ground `heights_m` below the cameras, by default at the water level."""
    heights_m = footprints.compute_flying_heights_m(survey) if heights_m is None else heights_m
    return float(np.median(heights_m / [survey.lenses[photo.lens_index].fy for photo in survey.photos]))


def _compute_covered_box_m(survey: Survey) -> tuple[Float64, Float64]:
    """South-west and north-east corners of the water level that at least three photos cover."""
    corners_m = footprints.compute_footprints_m(survey, MAX_TANGENT) * [[1], [-1]]
    low_m, negated_high_m = np.sort(corners_m, axis=0)[min(2, len(corners_m) - 1)]
    return low_m, -negated_high_m


def compute_min_downscale_factor(survey: Survey) -> float:
    """The smallest factor at which the survey fits in one model."""
    low_m, high_m = _compute_covered_box_m(survey)
    ground_pixels = np.abs(high_m - low_m).prod() / _compute_pixel_m(survey) ** 2
    return math.sqrt(max(ground_pixels / MAX_GROUND_PIXELS, sum(survey.pixel_counts) / MAX_PHOTO_PIXELS))


def choose_downscale_factor(survey: Survey, resolution_m: float | None, is_single_model: bool) -> tuple[float, float]:
    """The factor, and the ground pixel size that it gives. `survey.water` lies at about the ground's height."""
    native_m = _compute_pixel_m(survey)
    if resolution_m is None:
        max_factor = math.inf if is_single_model else math.floor(_SIZE_TOLERANCE * _MAX_DEFAULT_PIXEL_M / native_m)
        factor = min(math.ceil(compute_min_downscale_factor(survey)), max(max_factor, 1))
    else:
        factor = max(resolution_m / native_m, 1)
        if 1 / _SIZE_TOLERANCE < factor / round(factor) < _SIZE_TOLERANCE:
            factor = round(factor)  # An integer factor keeps the photos sharper.
        if min(min(lens.width, lens.height) for lens in survey.lenses) < 32 * factor:
            cause = f"{resolution_m:g} m leaves too little of photos whose pixels cover {native_m:.3f} m"
            raise SurveyError("`ground_resolution`", cause, "give a finer one, in metres")
    return factor, factor * native_m


def check_flight_size(survey: Survey, has_poses: bool, error_source: Path) -> None:
    """The span ignores two outlying cameras on each side, since ground needs three."""
    if len(survey.photos) > MAX_PHOTOS:
        cause = f"has {len(survey.photos):,} photos, and a flight may have {MAX_PHOTOS:,}"
        raise SurveyError(error_source, cause, "split it into parts")
    xy_m = np.sort(survey.local_from_cameras[:, :2, 3], axis=0)
    if has_poses and len(xy_m) > 5 and (span_m := (xy_m[-3] - xy_m[2]).max()) > MAX_SPAN_M:
        cause = f"its cameras span {span_m / 1e3:,.0f} km, and a flight may span {MAX_SPAN_M / 1e3:.0f} km"
        raise SurveyError(error_source, cause, "remove the outlying cameras, or split it into parts")


def bound_survey(
    survey: Survey, cache: DownscaledPhotoCache, ties_m: Float64 | None, error_source: Path, progress: Progress
) -> tuple[Survey, Float32]:
    """The survey with its bounds, and points on its ground [n, 3]. Tie points `ties_m` [m, 3] narrow the search."""
    assert survey.water is not None
    water, ties_m = survey.water, np.empty((0, 3)) if ties_m is None else ties_m
    low_m, high_m = _compute_covered_box_m(survey)
    if len(survey.photos) < 3 or (high_m <= low_m).any():
        raise SurveyError(error_source, "no ground is in three photos", "fly with at least 70 % overlap")
    camera_heights_m = footprints.compute_flying_heights_m(survey)
    flying_height_m = float(np.median(camera_heights_m))
    margin_m, cell_m = footprints.HEIGHT_MARGIN * flying_height_m, cache.coarse_factor * _compute_pixel_m(survey)

    def get_tie_range_m(grid: MapGrid) -> list[float]:
        heights_m = footprints.select_heights_over_grid(ties_m, grid)
        return np.quantile(heights_m, [0.005, 0.998]).tolist() if len(heights_m) >= _MIN_TIE_POINTS else []

    def get_limits_m(grid: MapGrid, water_m: Float64) -> tuple[float, float]:
        if range_m := get_tie_range_m(grid):
            return range_m[0] - margin_m, range_m[1] + margin_m
        return water_m.min() - flying_height_m, water_m.max() + 0.9 * flying_height_m

    grid = SparseGrid(MapGrid.from_corners(low_m, high_m, cell_m), footprints.compute_coverage_boxes_m(survey))
    stage = "Finding the ground"
    blocks = footprints.sweep_blocks(survey, cache, grid, cache.coarse_factor, get_limits_m, stage, progress)
    ground_parts_m, wet_heights_m, limits_m = [], [], []
    for block, (_, height_m, is_matched, refractive_index, _), _, _ in blocks:
        nodes_m, is_owned = np.dstack([*block.grid.compute_nodes_m(), height_m]), grid.get_owned_mask(block)
        depths_m, is_reliable = water.get_depth_m(nodes_m), ndimage.binary_opening(is_matched, iterations=2)
        wet_heights_m.append(-depths_m[is_owned & is_matched & (refractive_index > 1)])
        water_m = (height_m + depths_m)[is_owned]
        extremes_m = [water_m.min(), water_m.max(), *get_tie_range_m(block.grid)[1:]]  # Treetops seldom match densely.
        extremes_m += list(np.quantile(height_m[is_reliable], [0.002, 0.998])) if is_reliable.any() else []
        bottom_m, top_m = min(extremes_m) - margin_m, max(extremes_m) + margin_m
        limits_m += [bottom_m, top_m]
        ground_parts_m.append(nodes_m[is_reliable & is_owned & (height_m > bottom_m) & (height_m < top_m)])
    if not len(ground_m := np.vstack(ground_parts_m)):
        raise SurveyError(error_source, "the photos do not agree on any ground", "check that the cameras are theirs")
    wet_m = np.concatenate(wet_heights_m)
    if survey.photos[0].mask and len(wet_m) >= 100 and (above_m := np.quantile(wet_m, 0.25)) > cell_m:
        cause = f"what the masks call water lies {above_m:.1f} m or more above the water level"
        raise SurveyError(error_source, cause, "check the level's height system, and that masks are white on water")
    above_ground_m = np.maximum(camera_heights_m + np.median(water.get_depth_m(ground_m)), 0.1 * flying_height_m)
    low, high = map(tuple, np.column_stack([[low_m, high_m], [min(limits_m), max(limits_m)]]).tolist())
    if len(ties_m):  # A tie point without two more points nearby is a false match.
        tree = KDTree(np.vstack([ties_m, ground_m]))
        distances_m = tree.query(ties_m, [3], distance_upper_bound=0.1 * flying_height_m)[0][:, 0]
        ground_m = np.vstack([ground_m, ties_m[np.isfinite(distances_m)]])
    survey = set_survey_bounds(survey, Bounds(low, high, _compute_pixel_m(survey, above_ground_m)))
    return survey, ground_m[((ground_m >= low) & (ground_m <= high)).all(1)].astype(np.float32)
