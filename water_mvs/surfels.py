"""Surfels, and their z-buffered visibility and colours in each photo."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from water_core.arrays import Array, Float32, Float64
from water_core.camera import rotate_to_camera
from water_core.camera_table import build_plane_table, get_pixel_index, get_plane, project_point, project_straight
from water_core.kernels import inline_kernel, parallel_kernel, serial_kernel
from water_core.optics import decode_srgb
from water_core.photo_store import NO_DATA, PhotoStore
from water_core.photo_views import build_store_cameras
from water_core.water import Water

_LINEAR_FROM_BYTE = decode_srgb(np.arange(256, dtype=np.float32) / 255)
_RANGE_DOWNSCALE = 2


class Surfels(NamedTuple):
    """Rectangles of the surface, in the local frame."""

    centres_m: Float64
    """[n, 3]"""
    sides_m: Float64
    """Two perpendicular sides, whose cross product points out of the surface: [n, 2, 3]."""
    is_floodable: NDArray[np.bool_]
    """False for a surfel that is dry even below the water level, [n]."""
    ranges_m: Float64
    """From the photo that created it; 0 if it comes from all photos together. [n]"""

    @classmethod
    def concatenate_rows(cls, parts: Iterable[Surfels]) -> Surfels:
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    def select_rows(self, selection: Array) -> Surfels:
        return Surfels._make(values[selection] for values in self)

    @property
    def normals(self) -> Float64:
        return normalize_vectors(np.cross(self.sides_m[:, 0], self.sides_m[:, 1]))


def normalize_vectors(vectors: Float64) -> Float64:
    return vectors / np.sqrt(np.einsum("...i,...i", vectors, vectors) + 1e-30)[..., None]


def compute_limited_slopes(values: Float64, axis: int) -> Float64:
    """Central differences, limited to twice the smaller one-sided difference so that a step edge has no slope."""
    steps = np.diff(values, axis=axis, prepend=values.take([0], axis), append=values.take([-1], axis))
    before, after = np.delete(steps, -1, axis), np.delete(steps, 0, axis)
    limit = 2 * np.minimum(np.abs(before), np.abs(after))
    return ((before + after) / 2).clip(-limit, limit)


def make_surfels(
    centres_m: Float64, normals: Float64, view_directions: Float64, spacing_m: Array, is_floodable: Array = True
) -> Surfels:
    """Surfels that appear square, `spacing_m` [n] wide, along the unit `view_directions` [n, 3] or [3]."""
    tangents = normalize_vectors(np.cross(normals, view_directions + np.array([1e-6, 2e-6, 0])))
    elongation = 1 / np.abs((normals * view_directions).sum(1)).clip(0.15)
    sides_m = np.stack([tangents, np.cross(normals, tangents) * elongation[:, None]], 1)
    is_floodable = np.broadcast_to(is_floodable, len(centres_m))
    return Surfels(centres_m, sides_m * np.reshape(spacing_m, (-1, 1, 1)), is_floodable, np.zeros(len(centres_m)))


@inline_kernel
def _project_surfel(camera: Array, x: float, y: float, z: float, planes: Float64, k: int) -> tuple[float, float]:
    """`planes` is empty for a submerged camera."""
    return project_point(camera, x, y, z, get_plane(planes, k)) if planes.size else project_straight(camera, x, y, z)


@inline_kernel
def _compute_range(camera: Array, x: float, y: float, z: float) -> float:
    return np.sqrt((x - camera.centre_m[0]) ** 2 + (y - camera.centre_m[1]) ** 2 + (z - camera.centre_m[2]) ** 2)


@serial_kernel
def _render_ranges(camera: Array, centres: Float64, sides: Float64, planes: Float64) -> tuple[Float32, Array]:
    ranges = np.full((int(camera.height), int(camera.width)), np.inf, np.float32)
    is_in_frame, origin = np.zeros(len(centres), np.bool_), camera.centre_m
    for k in range(len(centres)):
        x, y, z = centres[k, 0] - origin[0], centres[k, 1] - origin[1], centres[k, 2] - origin[2]
        range_sq, depth = x * x + y * y + z * z, rotate_to_camera(camera.rotation, (x, y, z))[2]
        if depth * abs(depth) * (1 + 2 * camera.max_radius_sq) < range_sq:  # Far faster than projecting.
            continue
        u, v = _project_surfel(camera, centres[k, 0], centres[k, 1], centres[k, 2], planes, k)
        if u < 0:
            continue
        is_in_frame[k], du, dv = True, 0.0, 0.0
        for side in range(2):
            x, y, z = rotate_to_camera(camera.rotation, (sides[k, side, 0], sides[k, side, 1], sides[k, side, 2]))
            du += (x * camera.fx - z * (u - camera.cx)) ** 2
            dv += (y * camera.fy - z * (v - camera.cy)) ** 2
        du, dv = 0.45 * np.sqrt(du) / depth, 0.45 * np.sqrt(dv) / depth
        for row in range(max(int(v - dv), 0), min(int(v + dv) + 1, len(ranges))):
            for column in range(max(int(u - du), 0), min(int(u + du) + 1, ranges.shape[1])):
                ranges[row, column] = min(ranges[row, column], np.sqrt(range_sq))
    return ranges, np.flatnonzero(is_in_frame)


@parallel_kernel
def _sample_colours(
    cameras: Array, pixels: Array, ranges: Float32, centres: Array, sides: Array, planes: Array, offsets: Float64
) -> Float32:
    """NaN for a surfel with any sample occluded or without data."""
    colours = np.zeros((len(centres), 6), np.float32)
    for k in prange(len(centres)):
        camera, size = cameras[0], np.sqrt(sides[k, 1, 0] ** 2 + sides[k, 1, 1] ** 2 + sides[k, 1, 2] ** 2)
        for sample in range(offsets.shape[1]):
            x = centres[k, 0] + sides[k, 0, 0] * offsets[0, sample] + sides[k, 1, 0] * offsets[1, sample]
            y = centres[k, 1] + sides[k, 0, 1] * offsets[0, sample] + sides[k, 1, 1] * offsets[1, sample]
            z = centres[k, 2] + sides[k, 0, 2] * offsets[0, sample] + sides[k, 1, 2] * offsets[1, sample]
            u, v = _project_surfel(camera, x, y, z, planes, k)
            row = min(int(v) // _RANGE_DOWNSCALE, len(ranges) - 1)
            column = min(int(u) // _RANGE_DOWNSCALE, ranges.shape[1] - 1)
            range_m = _compute_range(camera, x, y, z)
            is_visible = u > 0 and range_m < ranges[row, column] + 3 * size + 5 * _RANGE_DOWNSCALE * range_m / camera.fx
            pixel = get_pixel_index(camera, u, v) if is_visible else 0
            for band in range(3):
                light = _LINEAR_FROM_BYTE[pixels[pixel, band]] if is_visible and pixels[pixel, 3] != NO_DATA else np.nan
                colours[k, band] += light / offsets.shape[1]
                colours[k, 3 + band] = min(colours[k, 3 + band], light) if sample else light
            if not is_visible:
                break
    return colours


@serial_kernel
def _find_near_surfels(camera: Array, centres: Float64, ranges: Float64) -> Array:
    is_near = np.empty(len(centres), np.bool_)
    for k in range(len(centres)):
        is_near[k] = 2 * _compute_range(camera, centres[k, 0], centres[k, 1], centres[k, 2]) < ranges[k]
    return np.flatnonzero(is_near)


@serial_kernel
def _is_unoccluded(camera: Array, ranges: Float32, points: Float64) -> Array:
    mask = np.empty(len(points), np.bool_)
    for k, (x, y, z) in enumerate(points):
        u, v = project_straight(camera, x, y, z)
        mask[k] = u > 0 and _compute_range(camera, x, y, z) < 1.2 * ranges[int(v), int(u)]
    return mask


class SurfelVisibility:
    """`water` is None for submerged cameras. `index` selects a photo of `store`."""

    def __init__(self, surfels: Surfels, store: PhotoStore, water: Water | None) -> None:
        self._pixels, self._water = store.pixels, water
        self._cameras, self._range_cameras = (build_store_cameras(store, water, f) for f in (1, _RANGE_DOWNSCALE))
        self.set_surfels(surfels)

    def set_surfels(self, surfels: Surfels) -> None:
        self.surfels, self._planes = surfels, np.empty((5, 0))
        self._centres_m, self._sides_m = np.ascontiguousarray(surfels.centres_m), np.ascontiguousarray(surfels.sides_m)
        if self._water:
            refractive_index = np.where(surfels.is_floodable, self._water.refractive_index, 1.0)
            self._planes = build_plane_table(
                self._water, self._centres_m[:, 0], self._centres_m[:, 1], refractive_index
            )

    def render_ranges(self, index: int) -> tuple[Float32, Array]:
        """The z-buffer of ranges, at half the photo's size and infinite in gaps; and the surfels in the frame."""
        return _render_ranges(self._range_cameras[index], self._centres_m, self._sides_m, self._planes)

    def find_superseded(self, index: int) -> Array:
        """The surfels that the photo sees from under half their `ranges_m`, so that its own are far more accurate."""
        camera = self._range_cameras[index]
        if not len(near := _find_near_surfels(camera, self._centres_m, self.surfels.ranges_m)):
            return near
        return near[_is_unoccluded(camera, self.render_ranges(index)[0], self._centres_m[near])]

    def sample_colours(self, index: int, offsets: Float64, mask: Array = None) -> tuple[Array, Float32]:
        """The visible surfels in `mask`; their mean and minimum linear light [n, 6] at `offsets` [2, k], in sides."""
        ranges_m, indices = self.render_ranges(index)
        indices = indices if mask is None else indices[mask[indices]]
        planes = self._planes.take(indices, 1) if self._water else self._planes
        surfels = self._centres_m[indices], self._sides_m[indices], planes
        colours = _sample_colours(self._cameras[index : index + 1], self._pixels, ranges_m, *surfels, offsets)
        is_visible = np.isfinite(colours[:, 0])
        return indices[is_visible], colours[is_visible]
