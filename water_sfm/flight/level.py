"""The water level from refraction alone, and which basins below that level hold water.

A submerged point appears shallower from the side than from above, so its straight rays have a residual that grows with
its depth. The surface is where that residual vanishes.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array, csgraph
from scipy.spatial import Delaunay

from water_core.arrays import Array, Float64
from water_core.sparse_grid import group_equal_rows
from water_core.water import MAX_SLOPE, Water
from water_sfm.adjustment.block import LEVEL, SLOPE, Block
from water_sfm.adjustment.bundle import Linearization, adjust_block, compute_point_costs
from water_sfm.adjustment.priors import reweight_antennas
from water_sfm.tracks import Indices, Mask

_LEVEL_SIGMA_M, _SLOPE_SIGMA = 10.0, 0.005
_MIN_POINTS, _TRIAL_COUNT, _SEPARATE_TRIAL_COUNT, _PHOTOS_PER_BASIN = 5, 12, 4, 4
_MIN_RIVER_SPREAD = 2.0
"""A survey whose points have a standard deviation of this many flying heights may follow a river's slope."""
_MIN_Z_SCORE, _MIN_COST_REDUCTION = 4.0, 0.15
"""Water must be significant, and remove this fraction of the submerged points' cost: with enough points, any flaw in a
real camera is significant, and water would absorb a few percent of it."""


def find_neighbour_edges(block: Block) -> Indices:
    """Pairs of points that are neighbours on the map, [n, 2]."""
    triangles = Delaunay(block.points_m[:, :2], qhull_options="QJ").simplices
    edges = np.column_stack([triangles.ravel(), np.roll(triangles, 1, 1).ravel()])
    # The long edges on the hull would connect a pit to the river past the end of its dyke.
    lengths_m = np.linalg.norm(np.diff(block.points_m[edges, :2], axis=1)[:, 0], axis=1)
    return edges[lengths_m < 3 * np.median(lengths_m)]


def _find_basins(edges: Indices, is_below: Mask, max_count: int) -> list[Indices]:
    """The largest connected components of the points in `is_below`."""
    edges = edges[is_below[edges].all(1)]
    graph = coo_array((np.ones(len(edges)), edges.T), (len(is_below),) * 2)
    labels = csgraph.connected_components(graph, directed=False)[1]
    sizes, order = np.bincount(labels, is_below), np.argsort(labels, kind="stable")
    starts = np.searchsorted(labels[order], np.arange(len(sizes) + 1))
    return [order[starts[k] : starts[k + 1]] for k in np.argsort(-sizes)[:max_count] if sizes[k] >= _MIN_POINTS]


def _compute_z_score(gains: Float64) -> float:
    return float(gains.sum() / np.sqrt(np.square(gains).sum() + 1e-9))


def classify_basins(block: Block) -> tuple[Block, Float64]:
    """Mark as dry the basins that fit straight rays better. Also each point's label: 1 wet, -1 dry, 0 unknown."""
    linearization, labels, is_floodable = Linearization(block), np.zeros(len(block.tracks)), block.is_floodable.copy()
    costs = linearization.predict_point_costs(block.errors_px)
    max_count = max(_TRIAL_COUNT, len(block.poses) // _PHOTOS_PER_BASIN)
    basins = _find_basins(find_neighbour_edges(block), block.water.get_depth_m(block.points_m) > 0, max_count)
    # A trial solves the whole block. Small basins hardly affect each other, so all but the largest share trials.
    for k in range(min(len(basins), _TRIAL_COUNT)):
        trial_basins = [basins[k]] if k < _SEPARATE_TRIAL_COUNT else basins[k :: _TRIAL_COUNT - _SEPARATE_TRIAL_COUNT]
        trial_mask = block.is_floodable.copy()
        for basin in trial_basins:
            trial_mask[basin] = block.is_floodable[basin].mean() <= 0.5
        losses = linearization.predict_point_costs(block.set_floodable_mask(trial_mask).errors_px) - costs
        for basin in trial_basins:
            z_score = _compute_z_score(losses[basin]) * (-1 if trial_mask[basin[0]] else 1)
            is_floodable[basin], labels[basin] = z_score > 0, np.sign(z_score) * (abs(z_score) > _MIN_Z_SCORE / 2)
    return block.set_floodable_mask(is_floodable), labels


def _propose_slopes(block: Block, surface: Water) -> Iterator[Water]:
    """`surface`; and, in a long survey, that surface tilted like the lowest ground, as a river would be."""
    yield surface
    xy_m, heights_m = block.points_m[:, :2], -surface.get_depth_m(block.points_m)
    cells = [cell for cell in group_equal_rows(xy_m // (2 * block.median_depth_m)) if len(cell) >= 4 * _MIN_POINTS]
    if surface.offset_grid or len(cells) < 3:
        return
    low_points = [cell[np.argsort(heights_m[cell])[len(cell) // 10]] for cell in cells]
    offsets_m = xy_m[low_points] - xy_m[low_points].mean(0)
    variances_m2, axes = np.linalg.eigh(np.cov(offsets_m.T))
    axes = axes[:, variances_m2 > (_MIN_RIVER_SPREAD * block.median_depth_m) ** 2]
    tilt = axes @ np.linalg.pinv(offsets_m @ axes) @ heights_m[low_points]
    if 0 < np.hypot(*tilt) < MAX_SLOPE:
        yield replace(surface, slope=tuple((surface.slope + tilt).tolist()))


def _propose_levels(block: Block, surface: Water) -> Iterator[Water]:
    """`surface` at levels among the points, and between them and the lowest camera."""
    heights_m, camera_m = -surface.get_depth_m(block.points_m), -surface.get_depth_m(block.poses[:, :3, 3]).max()
    *among_m, top_m = np.quantile(heights_m, [0.01, 0.02, 0.04, 0.07, *np.arange(0.1, 1, 0.075), 0.99])
    above_m = top_m + (camera_m - top_m) * np.array([0, 0.02, 0.05, 0.1, 0.2, 0.4])
    limit_m = camera_m - 0.05 * abs(camera_m - np.median(heights_m)) - max(surface.tide_m, default=0)
    return (replace(surface, level_m=surface.level_m + float(z_m)) for z_m in (*among_m, *above_m) if z_m < limit_m)


def _search_levels(dry_block: Block, surface: Water, is_wet: Mask | None) -> tuple[float, Block]:
    """The z-score of the best candidate surface against no water, and the block under it."""
    linearization, edges = Linearization(dry_block), find_neighbour_edges(dry_block)
    costs, best = linearization.predict_point_costs(dry_block.errors_px), (0.0, 0.0, dry_block)
    for water in (w for tilted in _propose_slopes(dry_block, surface) for w in _propose_levels(dry_block, tilted)):
        is_below = water.get_depth_m(dry_block.points_m) > 0
        basins = (np.bincount(basin, minlength=len(is_below)) > 0 for basin in _find_basins(edges, is_below, 2))
        # Points above this level stay floodable, since they may lie under the true one.
        for mask in [basin | ~is_below for basin in (is_below, *basins)] if is_wet is None else [is_wet]:
            block = dry_block.set_water_surface(water, mask)
            gains = costs - linearization.predict_point_costs(block.errors_px)
            if gains.sum() > best[0]:
                best = gains.sum(), _compute_z_score(gains), block
    return best[1:]


def estimate_level_from_refraction(dry_block: Block, surface: Water, is_wet: Mask | None) -> tuple[Block | None, bool]:
    """The block adjusted for the level and slope of `surface`, if water is likely; and whether it is significant."""
    z_score, block = _search_levels(dry_block, surface, is_wet)
    if z_score < _MIN_Z_SCORE:
        return None, False
    # The tilt becomes a parameter offset, so that it is reset like any other if it proves insignificant.
    tilt = np.subtract(block.water.slope, surface.slope)
    block = replace(block, initial_water=replace(block.water, slope=surface.slope)).set_offsets(SLOPE, tilt)
    block = block.set_prior_sigma(LEVEL, _LEVEL_SIGMA_M).set_prior_sigma(SLOPE, _SLOPE_SIGMA)
    for _ in range(2):
        block = reweight_antennas(adjust_block(block, 6, 1e-3))
        block = classify_basins(block)[0] if is_wet is None else block
    if block.is_submerged.sum() < 4 * _MIN_POINTS:
        return None, False
    wet_cost, dry_cost = (compute_point_costs(block, b.errors_px)[block.is_submerged].sum() for b in (block, dry_block))
    is_significant = bool(wet_cost < (1 - _MIN_COST_REDUCTION) * dry_cost)
    return block if is_significant or z_score > 2 * _MIN_Z_SCORE else None, is_significant


def estimate_step_and_tide_m(block: Block) -> tuple[float, float]:
    """Lower confidence bounds on the largest step in the surface, and on a change of level during the flight."""
    linearization, water, delta_m = Linearization(block), block.water, 0.01 * block.median_depth_m
    costs = linearization.predict_point_costs(block.errors_px)

    def compute_lower_bound_m(errors_px: list[Float64]) -> float:
        lower, higher = map(linearization.predict_point_costs, errors_px)
        gradients = (higher - lower) / 2
        significant_gradient = max(abs(gradients.sum()) - _MIN_Z_SCORE * np.linalg.norm(gradients), 0)
        return float(delta_m * significant_gradient / max((higher + lower - 2 * costs).sum(), 1.0))

    def compute_errors_px(**changes: Array) -> Float64:
        return block.set_water_surface(replace(water, **changes), block.is_floodable).errors_px

    shifted_px, steps_m = [compute_errors_px(level_m=water.level_m + sign * delta_m) for sign in (-1, 1)], []
    for angle in np.arange(4) * np.pi / 4:
        along_m = block.points_m[:, :2] @ [np.cos(angle), np.sin(angle)]
        for line_m in np.quantile(along_m[block.is_submerged], [0.15, 0.3, 0.5, 0.7, 0.85]):
            is_beyond = (along_m > line_m)[block.tracks.point_index, None]
            steps_m.append(compute_lower_bound_m([np.where(is_beyond, side, block.errors_px) for side in shifted_px]))
    ramp_m = delta_m * np.linspace(-0.5, 0.5, len(block.poses))  # Photos are in the order of capture.
    tides_m = (tuple(np.add(water.tide_m or 0, sign * ramp_m).tolist()) for sign in (-1, 1))
    return max(steps_m), compute_lower_bound_m([compute_errors_px(tide_m=tide_m) for tide_m in tides_m])
