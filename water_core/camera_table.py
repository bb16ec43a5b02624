"""`Camera` for numba kernels: a record array of cameras, a table of surface planes, and one flat array of pixels."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields

import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

from water_core.arrays import Array, Float32, Float64, Vector, is_all_true
from water_core.camera import Camera, cast_through_lens, project_through_lens, rotate_to_camera, rotate_to_local
from water_core.kernels import inline_kernel, register_for_kernels
from water_core.lens import Lens, project_direction, unproject_pixel
from water_core.refraction import SurfacePlane, compute_apparent_depth, compute_kink, compute_sight_line
from water_core.water import MAX_SLOPE, Water

register_for_kernels(project_direction, unproject_pixel, compute_apparent_depth, compute_kink, compute_sight_line)
register_for_kernels(rotate_to_camera, rotate_to_local, project_through_lens, cast_through_lens)
overload(is_all_true)(lambda mask: lambda mask: mask)  # In a kernel, every mask is a scalar.

_CAMERA_DTYPE = np.dtype(
    [(name, "f8") for name in (*(field.name for field in fields(Lens)), "max_radius_sq", "max_valid_radius")]
    + [("centre_m", "f8", 3), ("rotation", "f8", (3, 3)), ("tide_m", "f8"), ("max_water_slope", "f8")]
    + [("frustum_normals", "f8", (4, 3)), ("pixel_offset", "i8")]
)


def _get_lens_fields(lens: Lens, downscale_factor: int) -> dict[str, Array]:
    # The margin covers the bulge of the border between its samples.
    border = lens.sample_border_directions()
    (left, top), (right, bottom) = np.min(border, 1) - 0.003, np.max(border, 1) + 0.003
    inward_normals = [[1, 0, -left], [-1, 0, right], [0, 1, -top], [0, -1, bottom]]
    limits = {"max_radius_sq": lens.max_radius_sq, "max_valid_radius": lens.max_valid_radius}
    return asdict(lens.downscale_intrinsics(downscale_factor)) | limits | {"frustum_normals": inward_normals}


def _assign_pixel_offsets(table: Array) -> Array:
    pixel_counts = (table["width"] * table["height"]).astype(np.int64)
    table["pixel_offset"] = np.cumsum(pixel_counts) - pixel_counts
    return table


def build_camera_table(cameras: Sequence[Camera], downscale_factor: int = 1) -> Array:
    """One record for each single camera, for its photo downscaled by `downscale_factor`."""
    table: Array = np.zeros(len(cameras), _CAMERA_DTYPE)
    lens_fields = {lens: _get_lens_fields(lens, downscale_factor) for lens in {camera.lens for camera in cameras}}
    for record, camera in zip(table, cameras, strict=True):
        for name, value in lens_fields[camera.lens].items():
            record[name] = value
        record["centre_m"], record["rotation"] = camera.centre_m, camera.rotation
        if water := camera.water:
            record["tide_m"] = (
                water.tide_m[camera.photo_index] if water.tide_m and camera.photo_index is not None else 0
            )
            record["max_water_slope"] = np.abs(water.slope).sum() + 2 * MAX_SLOPE * (not water.is_planar)
    table["frustum_normals"] = table["frustum_normals"] @ table["rotation"].transpose(0, 2, 1)
    return _assign_pixel_offsets(table)


def crop_camera_table(table: Array, windows: NDArray[np.int64]) -> Array:
    """For a `Window` of each photo, [photos, 4]."""
    table = table.copy()
    table["cx"] -= windows[:, 0]
    table["cy"] -= windows[:, 1]
    table["width"], table["height"] = windows[:, 2:].T
    return _assign_pixel_offsets(table)


def pack_images(table: Array, images: Iterable[Array], *channels: int) -> Float32:
    """Concatenate one image for each camera into [pixels, *channels]."""
    ends = table["pixel_offset"] + (table["width"] * table["height"]).astype(np.int64)
    packed = np.empty((ends[-1], *channels), np.float32)
    for start, end, image in zip(table["pixel_offset"], ends, images, strict=True):
        packed[start:end] = image.reshape(-1, *channels)
    return packed


def build_plane_table(water: Water, x_m: Float64, y_m: Float64, refractive_index: Array) -> Float64:
    """The fields of `SurfacePlane` at mean tide, [5, ...], at positions [...]. A dry position has an index of 1."""
    plane = water.get_tangent_plane(x_m, y_m)._replace(refractive_index=refractive_index)
    return np.array([np.broadcast_to(term, np.shape(x_m)) for term in plane], np.float64)


@inline_kernel
def get_plane(planes: Float64, index: int) -> SurfacePlane:
    """From a table [5, positions]."""
    return SurfacePlane(planes[0, index], planes[1, index], planes[2, index], planes[3, index], planes[4, index])


@inline_kernel
def _apply_tide(camera: Array, plane: SurfacePlane) -> SurfacePlane:
    normal_x, normal_y, normal_z, offset, refractive_index = plane
    return SurfacePlane(normal_x, normal_y, normal_z, offset + camera.tide_m * normal_z, refractive_index)


@inline_kernel
def _project_sight_line(camera: Array, sight_line_m: Vector) -> tuple[float, float]:
    # The margin keeps all four neighbours of a bilinear sample inside the image.
    u, v, is_visible = project_through_lens(camera, rotate_to_camera(camera.rotation, sight_line_m), 0.5)
    return (u if is_visible else -1.0), v


@inline_kernel
def project_point(camera: Array, x: float, y: float, z: float, plane: SurfacePlane) -> tuple[float, float]:
    """As `Camera.project_points`, through the tangent plane at the point. u is -1 if it is not visible."""
    return _project_sight_line(camera, compute_sight_line(camera.centre_m, (x, y, z), _apply_tide(camera, plane), True))


@inline_kernel
def project_straight(camera: Array, x: float, y: float, z: float) -> tuple[float, float]:
    """As `project_point`, without refraction."""
    return _project_sight_line(camera, (x - camera.centre_m[0], y - camera.centre_m[1], z - camera.centre_m[2]))


@inline_kernel
def cast_ray(camera: Array, u: float, v: float, plane: SurfacePlane) -> tuple[Vector, Vector, float]:
    """As `Camera.cast_rays`: the directions in air and in water, and the surface distance."""
    nx, ny, nz, offset, refractive_index = _apply_tide(camera, plane)
    x, y, z = rotate_to_local(camera.rotation, cast_through_lens(camera, u, v))
    height = camera.centre_m[0] * nx + camera.centre_m[1] * ny + camera.centre_m[2] * nz - offset
    distance, a, b = compute_kink(height, -(x * nx + y * ny + z * nz), refractive_index, True)
    return (x, y, z), (a * x + b * nx, a * y + b * ny, a * z + b * nz), distance


@inline_kernel
def may_see_box(camera: Array, low_m: Vector, high_m: Vector, max_water_height_m: float) -> bool:
    """False only if no point of a box is visible. `max_water_height_m` is over the box, at mean tide."""
    # A submerged point appears between itself and the surface, along the surface's normal.
    surface_m = max_water_height_m + camera.tide_m
    margin_m = max(surface_m - low_m[2], 0.0) * camera.max_water_slope
    west, east = low_m[0] - margin_m - camera.centre_m[0], high_m[0] + margin_m - camera.centre_m[0]
    south, north = low_m[1] - margin_m - camera.centre_m[1], high_m[1] + margin_m - camera.centre_m[1]
    bottom, top = low_m[2] - camera.centre_m[2], max(high_m[2], surface_m) - camera.centre_m[2]
    normals = camera.frustum_normals
    is_inside = True
    for side in range(4):
        x, y, z = normals[side, 0], normals[side, 1], normals[side, 2]
        is_inside &= max(x * west, x * east) + max(y * south, y * north) + max(z * bottom, z * top) >= 0
    return is_inside


@inline_kernel
def get_pixel_index(camera: Array, u: float, v: float) -> int:
    """Into the array that `pack_images` returns."""
    return camera.pixel_offset + int(v) * int(camera.width) + int(u)


@inline_kernel
def sample_bilinear(image: Float32, camera: Array, u: float, v: float) -> float:
    """At a pixel that `project_point` found visible."""
    u, v = u - 0.5, v - 0.5
    top_left = get_pixel_index(camera, u, v)
    bottom_left = top_left + int(camera.width)
    u_fraction, v_fraction = u - int(u), v - int(v)
    upper = (1 - u_fraction) * image[top_left] + u_fraction * image[top_left + 1]
    lower = (1 - u_fraction) * image[bottom_left] + u_fraction * image[bottom_left + 1]
    return (1 - v_fraction) * upper + v_fraction * lower
