"""PatchMatch stereo (Bleyer et al. 2011) between pinhole photos, with a slanted plane at every second pixel.

A plane is the inverse depth at its node, and the derivatives of that by u and v. Node (row, column) is at the corner
that four pixels share, (2 column + 1, 2 row + 1).
"""

import numpy as np

from water_core.arrays import Array, Float32
from water_core.kernels import inline_kernel, serial_kernel
from water_mvs.simd import LANE_COUNT, floor_lanes, gather_bytes, load_lanes, sum_lanes

_INDICES = np.arange(2 * LANE_COUNT)
_SPIRAL = np.sqrt((_INDICES + 0.5) / len(_INDICES)) * np.exp(1j * np.pi * (3 - np.sqrt(5)) * _INDICES)
DISC_SAMPLES = np.stack([_SPIRAL.real, _SPIRAL.imag]).astype(np.float32)
"""A Fibonacci lattice on the unit disc, [2, 32]."""
_PATCH_PX = DISC_SAMPLES * np.float32(4.5)
_ZERO, _ONE = np.float32(0), np.float32(1)
_MIN_CORRELATION = np.float32(0.3)
"""A source view with a lower correlation counts as occluded, and adds nothing to the score."""


def pack_neighbours(intensity: Float32) -> Array:
    """Each 2 x 2 block of pixels as the four bytes of one word, so that bilinear interpolation needs one read."""
    codes = np.pad((np.nan_to_num(intensity) * 36 + 128).clip(0, 255).astype(np.uint8), ((0, 1), (0, 1)), "edge")
    return np.stack([codes[:-1, :-1], codes[:-1, 1:], codes[1:, :-1], codes[1:, 1:]], -1).view("<u4").ravel()


def compute_pixel_maps(cameras: Array) -> Float32:
    """From (u, v, 1, inverse depth) in a camera table's first photo to homogeneous pixels in the rest, [n, 3, 4]."""
    intrinsics = np.array([[[c["fx"], 0, c["cx"]], [0, c["fy"], c["cy"]], [0, 0, 1]] for c in cameras])
    pixel_from_local = intrinsics @ cameras["rotation"].mT
    baselines_m = (cameras["centre_m"][0] - cameras["centre_m"][1:])[..., None]
    columns = pixel_from_local[1:] @ np.linalg.inv(pixel_from_local[0]), pixel_from_local[1:] @ baselines_m
    return np.concatenate(columns, 2).astype(np.float32)


@inline_kernel
def _sample_lanes(words: Array, camera: Array, u: Array, v: Array) -> Array:
    """Bilinear, and clamped to the frame."""
    u, v = min(max(u - 0.5, 0.0), camera.width - 1), min(max(v - 0.5, 0.0), camera.height - 1)
    left, top = floor_lanes(u), floor_lanes(v)
    origin, right, below, diagonal = gather_bytes(words, camera.pixel_offset, top * camera.width + left)
    upper, lower = origin + (right - origin) * (u - left), below + (diagonal - below) * (u - left)
    return upper + (lower - upper) * (v - top) - 128


@inline_kernel
def _expand_homography(maps: Float32, k: int, axis: int, u: float, v: float, plane: Array) -> Array:
    """One homogeneous coordinate of the node in source `k`, and its derivatives by u and v."""
    a, b, c, d = maps[k, axis, 0], maps[k, axis, 1], maps[k, axis, 2], maps[k, axis, 3]
    return a * u + b * v + c + d * plane[0], a + d * plane[1], b + d * plane[2]


@inline_kernel
def _warp_half_patch(words: Array, camera: Array, x: Array, y: Array, z: Array, start: int) -> Array:
    du, dv = load_lanes(_PATCH_PX, start), load_lanes(_PATCH_PX, start + 2 * LANE_COUNT)
    scale = 1 / (du * z[1] + dv * z[2] + z[0])
    return _sample_lanes(words, camera, (du * x[1] + dv * x[2] + x[0]) * scale, (du * y[1] + dv * y[2] + y[0]) * scale)


@inline_kernel
def _score_plane(words: Array, sources: Array, maps: Float32, patch: Array, u: float, v: float, plane: Array) -> Array:
    """The summed squares of the correlations above `_MIN_CORRELATION`. `patch` has zero mean and unit norm."""
    score = _ZERO
    for k in range(len(sources)):
        x, y = _expand_homography(maps, k, 0, u, v, plane), _expand_homography(maps, k, 1, u, v, plane)
        z = _expand_homography(maps, k, 2, u, v, plane)
        if 0 < x[0] < sources[k].width * z[0] and 0 < y[0] < sources[k].height * z[0]:
            first = _warp_half_patch(words, sources[k], x, y, z, 0)
            second = _warp_half_patch(words, sources[k], x, y, z, LANE_COUNT)
            squares = sum_lanes(first * first + second * second)
            norm = np.sqrt(squares - sum_lanes(first + second) ** 2 * np.float32(0.5 / LANE_COUNT) + np.float32(100))
            excess = sum_lanes(first * patch[0] + second * patch[1]) / norm - _MIN_CORRELATION
            score += excess * excess * (excess > 0)
    return score


@serial_kernel
def refine_planes(
    words: Array, cameras: Array, maps: Float32, planes: Float32, random_normals: Float32, max_inverse_depth: float
) -> Array:
    """Improve `planes` [rows, columns, 3] in place, and return their scores.

    `cameras` are the reference, then the sources of `maps`. `random_normals` is [passes, 1024, 3]. A positive
    `max_inverse_depth` adds two candidates: a distant neighbour's plane, and a random inverse depth up to that value.
    """
    (rows, columns, _), camera, sources = planes.shape, cameras[0], cameras[1:]
    scores = np.zeros((rows, columns), np.float32)
    inverse_depth_per_px = np.float32(len(maps) / np.sqrt((maps[:, :2, 3] ** 2).sum() * len(maps)))
    for iteration in range(len(random_normals)):
        upstream, scale = 2 * (iteration % 2) - 1, np.float32(0.5 ** (iteration % 3))
        for node in range(rows * columns):
            row, column = divmod(node if upstream < 0 else rows * columns - 1 - node, columns)
            u, v = np.float32(2 * column + 1), np.float32(2 * row + 1)
            x, y, z = (u, _ONE, _ZERO), (v, _ZERO, _ONE), (_ONE, _ZERO, _ZERO)  # The identity homography.
            first = _warp_half_patch(words, camera, x, y, z, 0)
            second = _warp_half_patch(words, camera, x, y, z, LANE_COUNT)
            mean = sum_lanes(first + second) / np.float32(2 * LANE_COUNT)
            first, second = first - mean, second - mean
            gain = 1 / np.sqrt(sum_lanes(first * first + second * second) + np.float32(100))
            patch, best = (first * gain, second * gain), planes[row, column]
            noise = random_normals[iteration, node * 7 % 1021 :]
            for trial in range(int(iteration > 0), 8 if max_inverse_depth > 0 else 6):
                inverse_depth, by_u, by_v = best[0], best[1], best[2]
                if trial in (1, 2, 6):  # Propagation.
                    step, sign = upstream * (1 if trial < 6 else 5), 1 if noise[3, 0] > 0 or trial < 6 else -1
                    r = min(max(row + step * (trial != 1), 0), rows - 1)
                    c = min(max(column + step * (trial != 2) * sign, 0), columns - 1)
                    inverse_depth, by_u, by_v = planes[r, c, 0], planes[r, c, 1], planes[r, c, 2]
                    inverse_depth += by_u * np.float32(2 * (column - c)) + by_v * np.float32(2 * (row - r))
                elif trial in (3, 5):
                    step_px = scale * np.float32(0.6 if trial == 3 else 0.2)
                    inverse_depth += noise[trial // 4, 0] * step_px * inverse_depth_per_px
                elif trial == 4:
                    slope_step = inverse_depth / np.float32(camera.fx) * scale
                    by_u, by_v = by_u + noise[0, 1] * slope_step, by_v + noise[0, 2] * slope_step
                elif trial == 7:
                    inverse_depth = np.float32(max_inverse_depth * (abs(noise[2, 0]) * 7 % 1))
                score = _score_plane(words, sources, maps, patch, u, v, (inverse_depth, by_u, by_v))
                if inverse_depth > 0 and score > scores[row, column]:
                    scores[row, column], best[0], best[1], best[2] = score, inverse_depth, by_u, by_v
    return scores
