"""The water surface from points on the waterline."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from scipy.interpolate import LinearNDInterpolator
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import Delaunay, KDTree
from scipy.special import stdtrit

from water_core.arrays import Array, Float64
from water_core.errors import SurveyError
from water_core.water import MAX_SLOPE, SurfaceOffsetGrid, Water

_PRIOR_SIGMA_M, _PRIOR_WEIGHT = 0.01, 4
"""The usual error of a waterline point, and the degrees of freedom that this prior counts for."""
_FALSE_SLOPE_RATE, _MAX_SCATTER_M, _MIN_RIVER_POINTS = 0.001, 0.1, 6
_SIDE_NODES, _MAX_CELL_M, _MAX_NODES = 200, 1.0, 250_000
"""An offset grid's nodes along its longer side, unless that makes its cells too large; and its nodes in total."""


def _select_plane_inliers(points_m: Float64) -> Float64:
    """By least median of squares, among the flattest planes through 1, 2 or 3 points."""
    if len(points_m) < 3:
        return points_m
    rng, inliers_m, best_cost = np.random.default_rng(0), points_m, np.inf
    for size in range(1, min(3, (len(points_m) + 1) // 2) + 1):
        for _ in range(300):
            sample = rng.choice(len(points_m), size, replace=False)
            offsets_m = points_m - points_m[sample].mean(0)
            slope = np.linalg.lstsq(offsets_m[sample, :2], offsets_m[sample, 2], rcond=1e-6)[0]
            residuals_m = np.abs(offsets_m[:, :2] @ slope - offsets_m[:, 2])
            median_m = max(np.sort(residuals_m)[min((len(points_m) + size) // 2, len(points_m) - 1)], _PRIOR_SIGMA_M)
            # Penalize each degree of freedom, or the plane would tilt to include an outlier.
            if np.hypot(*slope) <= MAX_SLOPE and median_m * 2**size < best_cost:
                inliers_m, best_cost = points_m[residuals_m <= 4 * median_m], median_m * 2**size
    return inliers_m


def fit_water_plane(points_m: Float64, curvature_per_m: float, error_source: Path) -> Water:
    """The plane through local points [n, 3], level in each direction in which they show no significant slope."""
    curvature_drop_m = np.outer(np.square(points_m[:, :2]).sum(1), [0, 0, curvature_per_m / 2])
    inliers_m = _select_plane_inliers(points_m + curvature_drop_m)
    centre_m = inliers_m.mean(0)
    xy_m, z_m = (inliers_m - centre_m)[:, :2], (inliers_m - centre_m)[:, 2]
    eigenvalues, axes = np.linalg.eigh(xy_m.T @ xy_m)
    slopes = np.where(eigenvalues > 1e-6, axes.T @ xy_m.T @ z_m / np.maximum(eigenvalues, 1e-6), 0.0)
    redundancy = max(len(inliers_m) - 3, 0) + _PRIOR_WEIGHT
    noise_m = np.sqrt((np.square(z_m - xy_m @ axes @ slopes).sum() + _PRIOR_WEIGHT * _PRIOR_SIGMA_M**2) / redundancy)
    t_statistics = np.abs(slopes) * np.sqrt(np.abs(eigenvalues)) / noise_m
    slope = axes @ (slopes * (t_statistics > stdtrit(redundancy, 1 - _FALSE_SLOPE_RATE / 2)))
    scatter_m = np.sqrt(np.mean((z_m - xy_m @ slope) ** 2))
    if scatter_m > _MAX_SCATTER_M or np.hypot(*slope) > MAX_SLOPE:
        cause = f"its {len(points_m)} points do not lie on one water surface"
        raise SurveyError(error_source, cause, "keep only waterline points, or give `water_level`")
    source = f"{len(inliers_m)} of {len(points_m)} waterline points, {scatter_m * 100:.1f} cm RMS"
    level_m = float(centre_m[2] - slope @ centre_m[:2])
    sigma_m = float(max(noise_m, scatter_m) / np.sqrt(len(inliers_m)))
    return Water(level_m, tuple(slope.tolist()), source, sigma_m=sigma_m, curvature_per_m=curvature_per_m)


def _trace_banks(xy_m: Float64) -> tuple[Delaunay, Array]:
    """The Delaunay triangulation of positions [n, 2], and the edges [2, n - 1] of its minimum spanning tree."""
    triangles = Delaunay(xy_m, qhull_options="QJ")  # Joggled, because the points of a straight bank are collinear.
    edges = np.unique(np.sort([triangles.simplices.ravel(), np.roll(triangles.simplices, 1, 1).ravel()], 0), axis=1)
    lengths_m = np.linalg.norm(xy_m[edges[0]] - xy_m[edges[1]], axis=-1) + 1e-6
    return triangles, np.array(minimum_spanning_tree(coo_array((lengths_m, edges), (len(xy_m),) * 2)).nonzero())


def _sample_segments(ends: Float64, count: int) -> Float64:
    """`count` points inside each of the segments [2, n, 3]."""
    fractions = (np.arange(count)[:, None, None] + 0.5) / count
    return (fractions * ends[0] + (1 - fractions) * ends[1]).reshape(-1, 3)


def _add_weir_points(points_m: Float64) -> Float64:
    """Add points along each step's crest and foot, from bank to bank, so that no triangle smooths the step."""
    edges = _trace_banks(points_m[:, :2])[1]
    steps_m = points_m[edges[0]] - points_m[edges[1]]
    is_steep = np.abs(steps_m[:, 2]) > 4 * _PRIOR_SIGMA_M + MAX_SLOPE * np.linalg.norm(steps_m[:, :2], axis=1)
    ends_m = points_m[np.unique(edges[:, is_steep])]
    distances_m = np.linalg.norm(ends_m[:, None] - ends_m, axis=-1)
    distances_m[(np.abs(ends_m[:, None, 2] - ends_m[:, 2]) > 5 * _PRIOR_SIGMA_M) | (distances_m == 0)] = np.inf
    # The edge from bank to bank may cross the weir too, so the nearest end need not be the opposite one.
    nearest = ((a, b) for a, row in enumerate(distances_m) for b in row.argsort()[:3] if np.isfinite(row[b]))
    pairs = {tuple(sorted(pair)) for pair in nearest}
    return np.vstack([points_m, *(_sample_segments(ends_m[list(pair), None], 30) for pair in pairs)])


def interpolate_offset_grid(xy_m: Float64, offsets_m: Float64) -> SurfaceOffsetGrid:
    """Linear between the positions [n, 2]; outside their hull, the offset of the nearest bank."""
    extent_m, margin = np.ptp(xy_m, axis=0), _SIDE_NODES // 8
    min_cell_m = max(np.sqrt(extent_m.prod() / _MAX_NODES), 2 * margin * extent_m.max() / _MAX_NODES, 0.25)
    cell_m = float(max(min(extent_m.max() / _SIDE_NODES, _MAX_CELL_M), min_cell_m))
    west_m, south_m = (xy_m.min(0) - margin * cell_m).tolist()
    columns, rows = (extent_m // cell_m).astype(int) + 2 + 2 * margin
    nodes_m = np.stack(np.meshgrid(west_m + cell_m * np.arange(columns), south_m + cell_m * np.arange(rows)), -1)
    triangles, edges = _trace_banks(xy_m)
    banks_m = _sample_segments(np.column_stack([xy_m, offsets_m])[edges], 10)
    values_m = LinearNDInterpolator(triangles, offsets_m)(nodes_m)
    is_outside = np.isnan(values_m)
    values_m[is_outside] = banks_m[KDTree(banks_m[:, :2]).query(nodes_m[is_outside])[1], 2]
    return SurfaceOffsetGrid(west_m, south_m, cell_m, tuple(map(tuple, values_m.round(4).tolist())))


def fit_water_surface(points_m: Float64, curvature_per_m: float, error_source: Path) -> Water:
    """A plane through local points [n, 3] if they fit one; otherwise a surface that follows them down a river."""
    if len(points_m) < _MIN_RIVER_POINTS:
        return fit_water_plane(points_m, curvature_per_m, error_source)
    distances_m, neighbours = KDTree(points_m[:, :2]).query(points_m[:, :2], [2, 3, 4])
    # Even at a weir a point agrees with one of its neighbours; an outlier agrees with none.
    steps_m = np.abs(points_m[neighbours, 2] - points_m[:, 2:])
    slope = min(float(np.median(steps_m / distances_m.clip(0.1))), MAX_SLOPE / 2)
    is_inlier = (steps_m < 4 * _PRIOR_SIGMA_M + 2 * slope * distances_m).any(1)
    if is_inlier.mean() < 0.75:
        return fit_water_plane(points_m, curvature_per_m, error_source)
    noise_m = _PRIOR_SIGMA_M
    with suppress(SurveyError):
        plane = fit_water_plane(points_m, curvature_per_m, error_source)
        residuals_m = plane.get_depth_m(points_m)
        # A residual minus the mean of its two neighbours' is noise; 1.21 converts its median to a sigma.
        differences_m = np.abs(residuals_m[neighbours[:, :2]].mean(1) - residuals_m)
        noise_m = max(1.21 * float(np.median(differences_m[is_inlier])), _PRIOR_SIGMA_M)
        if np.sqrt(np.mean(residuals_m[is_inlier] ** 2)) < 2.5 * noise_m:
            return plane
    # Heights are interpolated without detrending, because a pool is level whatever the river's mean slope.
    level_m = float(np.median(points_m[is_inlier, 2]))
    source = f"{is_inlier.sum()} of {len(points_m)} waterline points, on a surface that varies"
    points_m = _add_weir_points(points_m[is_inlier])
    offset_grid = interpolate_offset_grid(points_m[:, :2], points_m[:, 2] - level_m)
    return Water(level_m, source=source, sigma_m=noise_m, offset_grid=offset_grid)
