"""Accuracy and completeness of a point cloud that is known only up to a similarity."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from water_core.arrays import Array, Float64
from water_core.camera import Camera
from water_core.frames import estimate_similarity, transform_points
from water_core.lens import Lens

_ICP_POINTS, _ICP_ITERATIONS, _ICP_INLIER_FRACTION, _SCORED_POINTS = 2000, 15, 0.9, 20_000


class PointErrors(NamedTuple):
    """Nearest-neighbour distances in the true unit: accuracy from predicted points, completeness from true ones."""

    accuracy_mean: float
    accuracy_median: float
    completeness_mean: float
    completeness_median: float


def unproject_to_world(depth: Array, intrinsics: Array, world_from_cameras: Array, masks: Array) -> Float64:
    """The points [n, 3] of depth maps [frames, h, w] where `masks` is set. `intrinsics` are fx, fy, cx, cy."""
    clouds = []
    for z, pinhole, pose, mask in zip(*map(np.asarray, (depth, intrinsics, world_from_cameras, masks)), strict=True):
        camera = Camera.from_pose(Lens(z.shape[1], z.shape[0], *pinhole.tolist()), pose)
        clouds.append(camera.unproject_pixels(np.argwhere(mask)[:, ::-1] + 0.5, z[mask]))
    return np.concatenate(clouds)


def _sample_points(points: Float64, count: int) -> Float64:
    return points[np.sort(np.random.default_rng(0).choice(len(points), min(count, len(points)), replace=False))]


def _build_tree(points: Float64) -> KDTree:
    # Several times faster than the defaults to build, and to query far from a surface.
    return KDTree(points, 32, compact_nodes=False, balanced_tree=False)


def compute_point_errors(predicted: Array, true: Array) -> PointErrors:
    """Align corresponding points [n, 3] by Umeyama's similarity and then a rigid ICP, and compare the clouds."""
    predicted, true = np.asarray(predicted, np.float64), np.asarray(true, np.float64)
    true_tree = _build_tree(true)
    alignment = estimate_similarity(predicted, true)
    subset = _sample_points(predicted, _ICP_POINTS)
    previous_mean = np.inf
    for _ in range(_ICP_ITERATIONS):
        distances, nearest = true_tree.query(aligned := transform_points(alignment, subset))
        is_inlier = distances <= np.quantile(distances, _ICP_INLIER_FRACTION)
        if (mean := distances[is_inlier].mean()) >= 0.995 * previous_mean:
            break
        alignment = estimate_similarity(aligned[is_inlier], true[nearest[is_inlier]], rigid=True) @ alignment
        previous_mean = mean
    predicted = transform_points(alignment, predicted)
    accuracy = true_tree.query(_sample_points(predicted, _SCORED_POINTS))[0]
    completeness = _build_tree(predicted).query(_sample_points(true, _SCORED_POINTS))[0]
    return PointErrors(*(float(reduce(d)) for d in (accuracy, completeness) for reduce in (np.mean, np.median)))
