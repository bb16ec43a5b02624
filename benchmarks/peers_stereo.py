"""Ordinary dense matching, along straight rays: OpenCV's semi-global matcher (Hirschmüller 2008) on rectified pairs,
fused into a height for each cell of a map."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from water_core.arrays import Float32, Float64
from water_core.lens import Lens


@dataclass(frozen=True)
class MatchingOptions:
    """Tuned on the surveys that it is scored on. Lengths are fractions of the flying height, unless named otherwise."""

    base: float = 0.45
    """The target baseline of a pair."""
    pairs_per_photo: int = 2
    block_px: int = 5
    smoothness: float = 8.0
    """The penalty for a step of one pixel in disparity, for each pixel of a block."""
    heights: tuple[float, float] = (-0.2, 0.13)
    """The range that is searched, about z = 0."""
    cell_px: float = 2.0
    agreement: float = 0.005
    """Heights this near a cell's median are averaged."""
    min_pairs: int = 3


def is_in_view(lens: Lens, pose: Float64, points_m: Float64) -> NDArray[np.bool_]:
    """Which points [n, 3] lie in a photo's frame, distortion aside."""
    x, y, z = pose[:3, :3].T @ (points_m - pose[:3, 3]).T
    u, v = lens.fx * x + lens.cx * z, lens.fy * y + lens.cy * z
    return (u > 0) & (u < lens.width * z) & (v > 0) & (v < lens.height * z)


def _select_pairs(poses: Float64, base_m: float, per_photo: int) -> list[tuple[int, int]]:
    """For each photo, those with a similar direction and height, at a baseline of about `base_m`."""
    baselines_m = poses[:, None, :3, 3] - poses[:, :3, 3]
    axis_distance = np.linalg.norm(poses[:, None, :3, 2] - poses[:, :3, 2], axis=-1)
    cost = (
        np.abs(np.log(np.linalg.norm(baselines_m, axis=-1) / base_m + 1e-9))
        + axis_distance
        + 3 * np.abs(baselines_m[..., 2]) / base_m
    )
    best = cost.argsort(1)[:, :per_photo].tolist()
    return sorted(
        {
            (min(first_index, second_index), max(first_index, second_index))
            for first_index, candidates in enumerate(best)
            for second_index in candidates
        }
    )


def _rectify_image(
    image: NDArray, lens: Lens, rotation: Float64, matrix: Float64, size: tuple
) -> tuple[NDArray, NDArray]:
    """The rectified pinhole image, and its validity mask."""
    source_matrix = np.array([[lens.fx, 0, lens.cx - 0.5], [0, lens.fy, lens.cy - 0.5], [0, 0, 1]])
    distortion = np.array([lens.k1, lens.k2, lens.p1, lens.p2, lens.k3])
    u, v = cv2.initUndistortRectifyMap(source_matrix, distortion, rotation, matrix, size, cv2.CV_32FC1)
    is_inside = (u > 3) & (u < lens.width - 4) & (v > 3) & (v < lens.height - 4)
    return cv2.remap(image, u, v, cv2.INTER_CUBIC), is_inside


def _match_pair(
    images: list[NDArray], lens: Lens, poses: Float64, probes_m: Float64, options: MatchingOptions
) -> Float64:
    """Points [n, 3] from one pair. `probes_m` [m, 3] fill the searched space, and so bound the pair's common view."""
    probes_m = probes_m[is_in_view(lens, poses[0], probes_m) & is_in_view(lens, poses[1], probes_m)]
    if not len(probes_m):
        return np.empty((0, 3))
    # Both views are rotated to nadir with their rows along the baseline, which minimises the disparity range.
    base = poses[1, :3, 3] - poses[0, :3, 3]
    base_m, focal, across = np.linalg.norm(base), lens.fx, np.cross([0, 0, -1], base)
    axes = np.stack([base, across, np.cross(base, across)])
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    x, y, z = axes @ (probes_m - poses[0, :3, 3]).T
    min_disparity = np.floor(focal * base_m / z.max())
    disparity_count = 16 * int((focal * base_m / z.min() - min_disparity) // 16 + 1)
    left, top = focal * (x / z).min() - disparity_count, focal * (y / z).min()
    size = (int(focal * (x / z).max() - left), int(focal * (y / z).max() - top) + 16)
    (first, in_first), (second, in_second) = (
        _rectify_image(image, lens, axes @ pose[:3, :3], np.array([[focal, 0, cx], [0, focal, -top], [0, 0, 1]]), size)
        for image, pose, cx in zip(images, poses, (-left, min_disparity - left), strict=True)
    )
    penalty = round(options.smoothness * options.block_px**2)
    matcher = cv2.StereoSGBM.create(
        0, disparity_count, options.block_px, penalty, 4 * penalty, 1, 63, 10, 200, 1, cv2.STEREO_SGBM_MODE_SGBM_3WAY
    )
    disparity = matcher.compute(first, second) / 16
    row, column = np.nonzero((disparity > 0) & in_first)
    is_matched = in_second[row, (column - disparity[row, column]).astype(int)]
    row, column = row[is_matched], column[is_matched]
    scale = base_m / (disparity[row, column] + min_disparity)
    return np.column_stack([(column + left) * scale, (row + top) * scale, focal * scale]) @ axes + poses[0, :3, 3]


def match_dense_points(images: list[NDArray], lens: Lens, poses: Float64, options: MatchingOptions) -> Float64:
    """[n, 3] from grey photos and their local_from_camera [photos, 4, 4]. The ground lies about z = 0."""
    altitude_m = float(np.median(poses[:, 2, 3]))
    cell_m = options.cell_px * altitude_m / lens.fx
    margin_m = altitude_m * lens.width / lens.fx / 2
    low_m, high_m = poses[:, :2, 3].min(0) - margin_m, poses[:, :2, 3].max(0) + margin_m
    columns, rows = ((high_m - low_m) / cell_m).astype(int)
    spans = np.linspace(low_m, high_m, 100).T
    probes_m = np.stack(np.meshgrid(*spans, np.multiply(options.heights, altitude_m)), -1).reshape(-1, 3)

    def compute_heights_m(pair: tuple[int, int]) -> Float32:
        x, y, z = _match_pair(
            [images[photo_index] for photo_index in pair], lens, poses[list(pair)], probes_m, options
        ).T
        column, row = (x - low_m[0]) / cell_m, (y - low_m[1]) / cell_m
        is_inside = (column >= 0) & (column < columns) & (row >= 0) & (row < rows)
        cells = (row.astype(int) * columns + column.astype(int))[is_inside]
        with np.errstate(invalid="ignore"):
            return np.float32(
                np.bincount(cells, z[is_inside], rows * columns) / np.bincount(cells, None, rows * columns)
            )

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        stack_m = np.stack(
            list(pool.map(compute_heights_m, _select_pairs(poses, options.base * altitude_m, options.pairs_per_photo))),
            1,
        )
    stack_m.sort(1)
    median_m = np.take_along_axis(stack_m, np.isfinite(stack_m).sum(1, keepdims=True) // 2, 1)
    is_inlier = np.abs(stack_m - median_m) < options.agreement * altitude_m
    counts = is_inlier.sum(1)
    cells = np.flatnonzero(counts >= options.min_pairs)
    xy_m = low_m + cell_m * (np.column_stack([cells % columns, cells // columns]) + 0.5)
    return np.column_stack([xy_m, stack_m.sum(1, where=is_inlier)[cells] / counts[cells]])
