"""The window of each photo that shows one box of ground."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from water_core.arrays import Float64
from water_core.camera import Camera, cast_through_lens
from water_core.lens import Lens, Window
from water_core.survey import Bounds, Photo, Survey

MAX_TANGENT = 1.5
"""Ground more than 56 degrees from a camera's nadir is too foreshortened to map."""
_MIN_WINDOW_SIDE_PX = 24
"""The sweep's coarsest level needs a few pixels."""
Box = tuple[float, float, float, float, float, float]
"""West, south and bottom, then east, north and top, in the local frame."""


@lru_cache(64)
def compute_ray_lattice(lens: Lens) -> tuple[int, Float64]:
    """A step in pixels, and the unit directions [rows, columns, 3] through the centres of blocks of that size."""
    step = 8 * (max(lens.width, lens.height) // 1024 + 1)  # A multiple of 8 downscales to the same pixels in any tile.
    u, v = np.meshgrid(*((np.arange(0, size, step) + step / 2).clip(max=size) for size in (lens.width, lens.height)))
    return step, np.dstack(cast_through_lens(lens, u, v))


def compute_ray_slopes(photo: Photo, lens: Lens) -> Float64:
    """The lattice rays' x and y per metre of descent, [rows, columns, 2]; NaN beyond `MAX_TANGENT`."""
    rays = Camera.from_pose(lens, photo.local_from_camera).cast_directions(compute_ray_lattice(lens)[1]).air_directions
    is_steep = np.hypot(rays[..., 0], rays[..., 1]) < -MAX_TANGENT * rays[..., 2]
    return rays[..., :2] / np.where(is_steep, -rays[..., 2], np.nan)[..., None]


def _find_window(photo: Photo, lens: Lens, corners_m: Float64) -> Window | None:
    """Straight rays suffice: a refracted ray reaches each map position at a greater depth than the straight one."""
    low_m, high_m = corners_m - photo.local_from_camera[:3, 3]
    if np.linalg.norm(np.clip(0, low_m[:2], high_m[:2])) > -MAX_TANGENT * low_m[2]:
        return None
    slopes = compute_ray_slopes(photo, lens) + 1e-12
    drops_m = np.stack([low_m[:2] / slopes, high_m[:2] / slopes])
    hits_box = drops_m.min(0).max(-1).clip(max(-high_m[2], 0)) < drops_m.max(0).min(-1).clip(max=-low_m[2])
    if not hits_box.any():
        return None
    step = compute_ray_lattice(lens)[0]
    pixels = step * np.argwhere(hits_box)[:, ::-1]
    left, top = pixels.min(0).tolist()
    width, height = (np.minimum(pixels.max(0) + step, (lens.width, lens.height)) - (left, top)).tolist()
    return (left, top, width, height) if min(width, height) >= _MIN_WINDOW_SIDE_PX else None


def set_survey_bounds(survey: Survey, bounds: Bounds) -> Survey:
    """Also set the scene frame that follows from `bounds`."""
    centre_m, size_m = np.add(bounds.low_m, bounds.high_m) / 2, np.subtract(bounds.high_m, bounds.low_m)
    frames = replace(survey.frames, scene_centre_m=tuple(centre_m.tolist()), scene_unit_m=float(size_m.max() / 2))
    return replace(survey, frames=frames, bounds=bounds)


def crop_survey(survey: Survey, box_m: Box) -> tuple[Survey, list[int]]:
    """The survey bounded by `box_m`, and the photos that see the box, each through a window. No index changes."""
    assert survey.bounds is not None
    corners_m = np.reshape(box_m, (2, 3))
    photos = tuple(replace(p, window=_find_window(p, survey.lenses[p.lens_index], corners_m)) for p in survey.photos)
    survey = set_survey_bounds(replace(survey, photos=photos), Bounds(box_m[:3], box_m[3:], survey.bounds.pixel_m))
    return survey, [index for index, photo in enumerate(photos) if photo.window]
