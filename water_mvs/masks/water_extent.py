"""The water's extent on the map: ground below its level, minus dry hollows, plus water whose bed is not visible."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from water_core.arrays import Array, Float32, Float64
from water_core.map_grid import MapGrid
from water_core.medium_labels import MediumLabels
from water_core.photo_cache import DownscaledPhotoCache
from water_core.progress import Progress
from water_core.sparse_grid import SparseGrid
from water_core.survey import Survey
from water_core.water import Water
from water_core.water_priors import WaterPolygon
from water_mvs import footprints
from water_mvs.mosaic import build_mosaic

type Mask = NDArray[np.bool_]
_EXAMPLES_PER_CLASS, _NEIGHBOUR_COUNT, _QUERY_BATCH_SIZE = 1500, 7, 500_000
_FEATURE_WEIGHTS = np.array([3.0, 3.0, 1.0, 1.0])
"""Water changes hue more than it changes brightness or contrast."""


class CoarseSurfaceMap(NamedTuple):
    """A flight's `HeightMap` on the chunks of `grid`, at about a third of a degree between nodes."""

    grid: SparseGrid
    height_m: Float32
    is_matched: NDArray[np.bool_]
    view_counts: NDArray[np.uint8]
    appearance: NDArray[np.float16]
    """The mosaic of the appearance features; NaN where no photo has data."""


def map_surface(survey: Survey, cache: DownscaledPhotoCache, ground_m: Float32, progress: Progress) -> CoarseSurfaceMap:
    assert survey.water is not None and survey.bounds is not None
    bounds, factor, cell_m = survey.bounds, cache.appearance_factor, cache.appearance_factor * survey.bounds.pixel_m
    margin_m = footprints.HEIGHT_MARGIN * np.median(footprints.compute_flying_heights_m(survey))
    boxes_m = footprints.compute_coverage_boxes_m(survey)
    grid = SparseGrid(MapGrid.from_corners(bounds.low_m, bounds.high_m, cell_m), boxes_m)
    layouts = (np.nan, np.float32), (0, bool), (0, np.uint8), (np.nan, np.float16, 4)
    layers = [grid.create_values(*layout) for layout in layouts]

    def get_limits_m(block_grid: MapGrid, water_m: Float64) -> tuple[float, float]:
        heights_m = footprints.select_heights_over_grid(ground_m, block_grid)
        low_m, high_m = (heights_m if len(heights_m) else water_m).min(), heights_m.max(initial=water_m.max())
        return tuple(np.clip([low_m - margin_m, high_m + margin_m], bounds.low_m[2], bounds.high_m[2]))

    blocks = footprints.sweep_blocks(survey, cache, grid, factor, get_limits_m, "Mapping the water", progress)
    for block, surface, photo_indices, cameras in blocks:
        if not surface.is_matched.any():  # Open water, with no shore or bed nearby to interpolate from.
            surface = surface._replace(height_m=survey.water.get_height_m(*block.grid.compute_nodes_m()) - cell_m)
        images = (cache.read_appearance(survey.photos[index]) for index in photo_indices)
        appearance = build_mosaic(cameras, images, block.grid, surface.to_point_table(survey.water))
        results = surface.height_m, surface.is_matched, surface.view_counts.clip(0, 255), appearance
        for layer, dense in zip(layers, results, strict=True):
            grid.write_window(layer, block, dense)
    return CoarseSurfaceMap(grid, *layers)


def estimate_water_probability(appearance: Array, wet: list[Mask], dry: list[Mask], is_queried: Mask) -> Float32:
    """A nearest-neighbour classifier of the queried nodes. Each mask in `wet` or `dry` gives equally many examples."""
    is_valid, features = np.isfinite(appearance[..., 0]), appearance.reshape(-1, 4)
    classes = [[np.flatnonzero(m & is_valid) for m in masks if (m & is_valid).sum() >= 100] for masks in (wet, dry)]
    if not all(classes):
        return np.full(is_valid.shape, bool(classes[0]), np.float32)
    rng = np.random.default_rng(0)
    examples = [rng.choice(nodes, _EXAMPLES_PER_CLASS // len(groups)) for groups in classes for nodes in groups]
    tree = KDTree(features[np.concatenate(examples)] * _FEATURE_WEIGHTS)
    probability, nodes = np.zeros(is_valid.size, np.float32), np.flatnonzero(is_queried & is_valid)
    for batch in np.split(nodes, range(_QUERY_BATCH_SIZE, len(nodes), _QUERY_BATCH_SIZE)):
        neighbours = tree.query(features[batch] * _FEATURE_WEIGHTS, _NEIGHBOUR_COUNT, eps=1)[1]
        probability[batch] = (neighbours < _EXAMPLES_PER_CLASS).mean(1)
    return probability.reshape(is_valid.shape)


def _average_labels(basins: NDArray[np.int32], grid: SparseGrid, ties: MediumLabels) -> Float64:
    """The mean label in each basin; 0 where there are fewer than three, and outside the basins."""
    nodes, is_inside = grid.find_nodes(ties.xy_m)
    counts, sums = (np.bincount(basins[nodes], weights, basins.max() + 1) for weights in (None, ties.labels[is_inside]))
    counts[0] = 0
    return np.where(counts >= 3, sums / np.maximum(counts, 1), 0.0)


def _mark_adjacent_nodes(grid: SparseGrid, xy_m: Float64) -> Mask:
    mask = grid.create_values(0, bool)
    mask[grid.find_nodes(xy_m)[0]] = True
    return grid.apply_filter(ndimage.binary_dilation, bool, mask)


def _smooth_probability(probability: Float32, is_queried: Mask) -> Float64:
    return ndimage.gaussian_filter(probability, 2) / ndimage.gaussian_filter(1.0 * is_queried, 2).clip(1e-3)


def find_water_extent(surface: CoarseSurfaceMap, water: Water, ties: MediumLabels, area: WaterPolygon | None) -> Mask:
    """The nodes over which the water surface is open to the sky, inside `area` if the user gave one."""
    grid, high_tide_m = surface.grid, max(water.tide_m, default=0)
    is_low = surface.height_m < grid.evaluate_at_nodes(water.get_height_m, np.float32) + high_tide_m
    if area:
        return grid.evaluate_at_nodes(area.contains_points, bool) & (is_low | ~surface.is_matched)
    # Interpolated heights bridge small gaps in the matching. Scattered matches, as in a forest, are chance.
    has_height = grid.apply_filter(lambda mask: ndimage.uniform_filter(1.0 * mask, 9) > 0.5, bool, surface.is_matched)
    is_basin, is_land = has_height & is_low, has_height & ~is_low
    basins = grid.label_components(is_basin)
    votes = _average_labels(basins, grid, ties)
    has_wet_tie = _mark_adjacent_nodes(grid, ties.xy_m[ties.labels > 0]) & ~is_land
    if not has_wet_tie.any() and is_basin.any():
        # The user gave the level, so there is water: in the largest basin that is not labelled dry.
        areas = np.bincount(basins[is_basin], minlength=len(votes)) * (votes == 0)
        votes[areas.argmax()] = areas.max() > 0
    is_wet, is_dry = (votes > 0)[basins], (votes < 0)[basins]
    if (is_mixed := ((votes != 0) & (np.abs(votes) < 0.8))[basins]).any():
        # A dyke too narrow for the height map joins a pit to the water.
        nearest_labels = ties.labels[KDTree(ties.xy_m).query(grid.get_positions_m(is_mixed))[1]]
        is_wet[is_mixed], is_dry[is_mixed] = nearest_labels > 0, nearest_labels < 0
    is_wet |= has_wet_tie & ~is_basin
    wet_examples, dry_examples = [is_wet & has_height, is_wet & ~has_height], [is_land | is_dry]
    if ties.ground_m is not None:  # Trees have tie points where they have no heights.
        emerged_m = ties.ground_m[water.get_depth_m(ties.ground_m) < -high_tide_m]
        dry_examples.append(_mark_adjacent_nodes(grid, emerged_m[:, :2]) & ~has_height)
    is_undecided, is_unmatched = is_basin & ~is_wet & ~is_dry, ~has_height & np.isfinite(surface.appearance[..., 0])
    is_queried = is_undecided | is_unmatched
    probability = estimate_water_probability(surface.appearance, wet_examples, dry_examples, is_queried)
    probability = grid.apply_filter(_smooth_probability, np.float32, probability, is_queried)
    votes = np.bincount(basins[is_undecided], probability[is_undecided] - 0.5, len(votes))
    is_wet |= is_undecided & (votes > 0)[basins]
    # Water with no bed to match must look like water, and be connected to water that has one.
    extent = grid.select_connected(is_wet | (is_unmatched & (probability > 0.5)), is_wet)
    is_border = ~grid.apply_filter(ndimage.binary_erosion, bool, grid.create_values(1, bool))
    return extent | (~grid.select_connected(~extent, is_border) & is_unmatched & is_low)
