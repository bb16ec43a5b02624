"""Errors of a cloud against a simulated coast's closed form. Points are in the flight's local frame, water at z = 0."""

from pathlib import Path

import laspy
import numpy as np
from scipy.spatial import KDTree

from benchmarks.flights import get_scored_half_size_m, triangulate_boxes_m
from benchmarks.measuring import Metrics
from benchmarks.simulation.coast import Coast
from benchmarks.simulation.coast_flight import CoastFlight
from water_core.arrays import Float64
from water_core.refraction import NO_INTERSECTION

_CELL_M = 0.25


def read_scored_points_m(cloud: Path, flight: CoastFlight) -> Float64:
    """Every point over the scored area, [n, 3]."""
    coast, frames, chunks = flight.site, flight.frames, []
    with laspy.open(cloud) as reader:
        for chunk in reader.chunk_iterator(1_000_000):
            points_m = frames.from_crs(np.column_stack([chunk.x, chunk.y, chunk.z]))
            chunks.append(points_m[(np.abs(points_m @ coast.axes[:2].T) < get_scored_half_size_m(coast)).all(1)])
    return np.concatenate(chunks)


def compute_signed_errors_m(coast: Coast, points_m: Float64) -> Float64:
    """Signed distance to the nearest surface, positive outside it: [n]. The terrain is taken as flat near a point."""
    (x, y, z), finite_difference_step_m = points_m.T, 0.01
    ground_m = coast.sample_height_m(x, y)
    slope = (
        np.hypot(
            coast.sample_height_m(x + finite_difference_step_m, y) - ground_m,
            coast.sample_height_m(x, y + finite_difference_step_m) - ground_m,
        )
        / finite_difference_step_m
    )
    nearest_m = (z - ground_m) / np.hypot(1, slope)
    for box in coast.boxes:
        to_box_m = box.compute_distance_m(points_m)
        nearest_m = np.where(np.abs(to_box_m) < np.abs(nearest_m), to_box_m, nearest_m)
    return nearest_m


def _compute_area_statistics(points_m: Float64, values: Float64, *quantiles: float) -> list[float]:
    """The mean and some quantiles, with equal weight for each occupied cell of the map."""
    columns, rows = np.floor((points_m[:, :2] / _CELL_M).T).astype(np.int64)
    _, cell, cell_counts = np.unique(rows * 2**32 + columns, return_inverse=True, return_counts=True)
    order = values.argsort()
    ranked, weights = values[order], 1 / (cell_counts[cell[order]] * len(cell_counts))
    return [float(ranked @ weights), *np.interp(quantiles, weights.cumsum(), ranked).tolist()]


def _sample_top_surface_m(coast: Coast, spacing_m: float = 0.1) -> Float64:
    across, along = (
        np.arange(_CELL_M - half_m, half_m - _CELL_M, spacing_m) for half_m in get_scored_half_size_m(coast)
    )
    above_m = np.stack(np.broadcast_arrays(across, along[:, None], 10.0), -1).reshape(-1, 3) @ coast.axes
    down = np.broadcast_to([0.0, 0.0, -1.0], above_m.shape)
    return above_m + coast.intersect_rays(above_m, down)[0][:, None] * down


def _sample_structures_m(coast: Coast) -> Float64:
    """Random points on the boxes' tops, and on those of their sides that see the sky 30 degrees from the vertical."""
    triangles_m, rng = triangulate_boxes_m(coast), np.random.default_rng(0)
    normals = np.cross(*np.diff(triangles_m, axis=1).transpose(1, 0, 2))
    sizes = np.linalg.norm(normals, axis=1, keepdims=True)
    triangle_indices = np.repeat(np.arange(len(sizes)), rng.poisson(100 * sizes[:, 0]))
    points_m = (rng.dirichlet(np.ones(3), len(triangle_indices))[:, None] @ triangles_m[triangle_indices])[:, 0]
    normals = (normals / sizes)[triangle_indices]
    outside_m, skyward = points_m + 0.01 * normals, np.tan(np.radians(30)) * normals + [0, 0, 1]
    is_unoccluded = np.all([box.intersect_rays(outside_m, skyward) == NO_INTERSECTION for box in coast.boxes], 0)
    return points_m[is_unoccluded & (normals[:, 2] > -0.5) & (coast.compute_distance_m(outside_m) > 0)]


def compute_accuracy(coast: Coast, points_m: Float64, signed_m: Float64, pixel_m: float) -> Metrics:
    """From the scored points [n, 3] and their signed errors [n]."""
    is_submerged, tree, top_m = points_m[:, 2] < 0, KDTree(points_m, balanced_tree=False), _sample_top_surface_m(coast)
    bed_mean_m, bed_p95_m = _compute_area_statistics(points_m[is_submerged], np.abs(signed_m[is_submerged]), 0.95)
    lengths_m = {
        "bed_mean": bed_mean_m,
        "bed_p95": bed_p95_m,
        "bed_signed_median": _compute_area_statistics(points_m[is_submerged], signed_m[is_submerged], 0.5)[1],
        "land_mean": _compute_area_statistics(points_m[~is_submerged], np.abs(signed_m[~is_submerged]))[0],
    }
    metrics: Metrics = {"bed_points": int(is_submerged.sum())}
    for name, length_m in lengths_m.items():
        metrics |= {f"{name}_m": length_m, f"{name}_px": length_m / pixel_m}
    regions = {
        "bed": top_m[top_m[:, 2] < 0],
        "land": top_m[top_m[:, 2] >= 0],
        "structures": _sample_structures_m(coast),
    }
    radii_m = {"20cm": 0.2, "10cm": 0.1, "2px": 2 * pixel_m}
    for name, truth_m in regions.items():
        distances_m = tree.query(truth_m, distance_upper_bound=max(radii_m.values()), workers=-1)[0]
        metrics |= {f"{name}_complete_{label}": (distances_m < radius_m).mean() for label, radius_m in radii_m.items()}
    return metrics


def measure_seam_steps_m(
    xy_m: Float64, signed_m: Float64, cores_m: Float64, strip_m: float, tile_fraction: float = 1.0
) -> Float64:
    """The step in the mean error across the tiles' seams, for each metre of seam.

    `xy_m` [n, 2] and `cores_m` [tiles, 4] (west, south, east, north) are in the run's frame. The lines lie at
    `tile_fraction` of each tile's width, so a value below 1 gives control lines that are not seams.
    """
    step_sizes_m = []
    for core_m in cores_m.reshape(-1, 2, 2):
        # A core may reach far beyond the scored area.
        low_m, high_m = core_m.clip(xy_m.min(0), xy_m.max(0))
        for across, along in ((0, 1), (1, 0)):
            line_m = low_m[across] + tile_fraction * (high_m[across] - low_m[across])
            near_indices = np.flatnonzero(np.abs(xy_m[:, across] - line_m) < strip_m)
            count = int(high_m[along] - low_m[along])
            segment_indices = np.floor(xy_m[near_indices, along] - low_m[along]).astype(int)
            near_indices, segment_indices = (
                values[(segment_indices >= 0) & (segment_indices < count)] for values in (near_indices, segment_indices)
            )
            strip = 2 * segment_indices + (xy_m[near_indices, across] > line_m)
            sums_m, point_counts = (
                np.bincount(strip, weights, 2 * count).reshape(-1, 2) for weights in (signed_m[near_indices], None)
            )
            has_both_sides = (point_counts >= 5).all(1)
            step_sizes_m.append(np.abs(np.diff(sums_m[has_both_sides] / point_counts[has_both_sides])[:, 0]))
    return np.concatenate(step_sizes_m)
