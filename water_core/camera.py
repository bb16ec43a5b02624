"""The one model of how a point meets a photo: a lens, a pose, and the interfaces that a ray crosses.

Projection runs sight line → camera frame → lens, and ray casting runs the reverse. Each step is arithmetic on
components, which `Camera` applies to NumPy arrays and torch tensors, and `camera_table` to scalars in numba kernels.
A further interface, such as a flat port, belongs between the camera frame and the lens. Rays carry their own origins,
so that the pose may vary with the pixel's row.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from array_api_compat import array_namespace

from water_core.arrays import Array, Vector
from water_core.lens import Lens, gather_lenses, project_direction, unproject_pixel
from water_core.refraction import NO_INTERSECTION, KinkedRays, compute_sight_line
from water_core.survey import Survey
from water_core.water import Water


def rotate_to_camera(rotation: Array, vector: Vector) -> Vector:
    """From local axes. `rotation` is local_from_camera, [3, 3, ...]."""
    x, y, z = vector
    return (
        rotation[0, 0] * x + rotation[1, 0] * y + rotation[2, 0] * z,
        rotation[0, 1] * x + rotation[1, 1] * y + rotation[2, 1] * z,
        rotation[0, 2] * x + rotation[1, 2] * y + rotation[2, 2] * z,
    )


def rotate_to_local(rotation: Array, vector: Vector) -> Vector:
    """The inverse of `rotate_to_camera`."""
    x, y, z = vector
    return (
        rotation[0, 0] * x + rotation[0, 1] * y + rotation[0, 2] * z,
        rotation[1, 0] * x + rotation[1, 1] * y + rotation[1, 2] * z,
        rotation[2, 0] * x + rotation[2, 1] * y + rotation[2, 2] * z,
    )


def project_through_lens(lens: Lens, point: Vector, margin_px: float) -> tuple[Array, Array, Array]:
    """The pixel (u, v) of a point in the camera frame, and whether that is over `margin_px` inside the image."""
    is_in_front = point[2] > 0
    inverse_z = 1 / (point[2] * is_in_front + (point[2] <= 0))
    x, y = point[0] * inverse_z, point[1] * inverse_z
    u, v = project_direction(lens, x, y)
    is_inside = (u > margin_px) & (v > margin_px) & (u < lens.width - margin_px) & (v < lens.height - margin_px)
    return u, v, is_in_front & (x * x + y * y < lens.max_radius_sq) & is_inside


def cast_through_lens(lens: Lens, u: Array, v: Array) -> Vector:
    """The unit direction, in the camera frame, through a float64 pixel."""
    x, y = unproject_pixel(lens, u, v)
    z = (x * x + y * y + 1) ** -0.5
    return x * z, y * z, z


def _split_components(vectors: Array) -> Vector:
    return vectors[..., 0], vectors[..., 1], vectors[..., 2]


def _stack_components(components: tuple[Array, ...]) -> Array:
    return array_namespace(*components).stack(components, axis=-1)


class Projection(NamedTuple):
    pixels: Array
    """(u, v), [..., 2]. Finite but meaningless for a point behind the camera."""
    depth_m: Array
    """The apparent point's z in the camera frame, [...]."""
    is_visible: Array
    """In front of the camera and inside the image, [...]. Occlusion is not considered."""


@dataclass(frozen=True)
class Camera:
    """One camera, or a batch whose shape [...] broadcasts against that of the points or pixels.

    Points are in the local frame. `may_refract` [...] is false for dry points below the water level, as in a pit.
    """

    lens: Lens
    rotation: Array
    """local_from_camera, [..., 3, 3]. Camera axes are x right, y down, z forward."""
    centre_m: Array
    """[..., 3]"""
    water: Water | None = None
    """The surface that the camera looks through from above. None gives straight rays, as for a submerged camera."""
    photo_index: Array = None
    """Into `Survey.photos`, [...]: it selects the tide. None gives the mean tide."""

    @classmethod
    def from_pose(cls, lens: Lens, pose: Array, water: Water | None = None, photo_index: Array = None) -> Self:
        """`pose` is local_from_camera, [..., 4, 4] or [..., 3, 4]."""
        return cls(lens, pose[..., :3, :3], pose[..., :3, 3], water, photo_index)

    @classmethod
    def from_survey(cls, survey: Survey, photo_index: Array, water: Water | None = None) -> Self:
        """The camera of one photo, or a batch for an array of indices. It is cropped to each photo's window."""
        if np.ndim(photo_index) == 0:
            photo = survey.photos[photo_index]
            return cls.from_pose(survey.get_lens(photo), photo.local_from_camera, water, photo_index)
        used_indices, inverse = np.unique(photo_index, return_inverse=True)
        photos = [survey.photos[index] for index in used_indices]
        poses = np.reshape([photo.local_from_camera for photo in photos], (-1, 4, 4))
        lenses: dict[Lens, int] = {}
        lens_indices = np.array([lenses.setdefault(survey.get_lens(photo), len(lenses)) for photo in photos], int)
        lens = gather_lenses(list(lenses) or survey.lenses, lens_indices[inverse])
        return cls.from_pose(lens, poses[inverse], water, photo_index)

    @property
    def _rotation_terms(self) -> Array:
        return array_namespace(self.rotation).moveaxis(self.rotation, (-2, -1), (0, 1))

    def compute_sight_lines(self, point_m: Vector, may_refract: Array = True) -> Vector:
        """The vectors, in local axes, from the centre to where points appear."""
        centre_m = _split_components(self.centre_m)
        if self.water is None:
            return point_m[0] - centre_m[0], point_m[1] - centre_m[1], point_m[2] - centre_m[2]
        plane = self.water.get_entry_plane(centre_m, point_m, self.photo_index)
        return compute_sight_line(centre_m, point_m, plane, may_refract)

    def _transform_components(self, points_m: Array, may_refract: Array) -> Vector:
        sight_lines_m = self.compute_sight_lines(_split_components(points_m), may_refract)
        return rotate_to_camera(self._rotation_terms, sight_lines_m)

    def transform_points(self, points_m: Array, may_refract: Array = True) -> Array:
        """Where points [..., 3] appear, in the camera frame."""
        return _stack_components(self._transform_components(points_m, may_refract))

    def project_points(self, points_m: Array, may_refract: Array = True, margin_px: float = 0.0) -> Projection:
        """The pixels of points [..., 3]. A point within `margin_px` of the image's border is not visible."""
        apparent_m = self._transform_components(points_m, may_refract)
        u, v, is_visible = project_through_lens(self.lens, apparent_m, margin_px)
        return Projection(_stack_components((u, v)), apparent_m[2], is_visible)

    def cast_rays(self, pixels: Array, may_refract: Array = True) -> KinkedRays:
        """The local rays through pixels (u, v), [..., 2]: the inverse of `project_points`."""
        xp = array_namespace(pixels)
        pixels = xp.astype(pixels, xp.float64)
        directions = _stack_components(cast_through_lens(self.lens, pixels[..., 0], pixels[..., 1]))
        return self.cast_directions(xp.astype(directions, self.rotation.dtype), may_refract)

    def cast_directions(self, directions_camera: Array, may_refract: Array = True) -> KinkedRays:
        """As `cast_rays`, from unit directions [..., 3] in the camera frame, which a caller can cache for a lens."""
        xp = array_namespace(directions_camera)
        directions = _stack_components(rotate_to_local(self._rotation_terms, _split_components(directions_camera)))
        origins_m = xp.broadcast_to(self.centre_m, directions.shape)
        if self.water is None:
            return KinkedRays(origins_m, directions, directions, xp.full_like(directions[..., :1], NO_INTERSECTION))
        may_refract, photo_index = (
            v[..., None] if getattr(v, "ndim", 0) else v for v in (may_refract, self.photo_index)
        )
        return self.water.kink_rays(origins_m, directions, may_refract, photo_index)

    def unproject_pixels(self, pixels: Array, depth_m: Array) -> Array:
        """The local points [..., 3] at a camera-frame z of `depth_m` [...] along straight rays through `pixels`."""
        xp = array_namespace(pixels)
        pixels = xp.astype(pixels, xp.float64)
        x, y = unproject_pixel(self.lens, pixels[..., 0], pixels[..., 1])
        offsets_m = rotate_to_local(self._rotation_terms, (x * depth_m, y * depth_m, depth_m))
        return self.centre_m + _stack_components(offsets_m)
