"""The resolution and overlap with which a survey's photos cover level ground."""

from dataclasses import dataclass

import numpy as np

from water_core.camera import Camera
from water_core.survey import Survey

_SAMPLED_PHOTO_COUNT, _NEIGHBOUR_COUNT, _GRID_SIZE = 40, 400, 12


@dataclass(frozen=True)
class Coverage:
    """Medians over the survey."""

    flying_height_m: float
    pixel_m: float
    """At the image's centre."""
    overlap: float
    """The fraction of a photo that its best neighbour also shows."""
    photos_per_point: float


def compute_coverage(survey: Survey, ground_z_m: float) -> Coverage | None:
    """None if no photo faces that ground."""
    poses = survey.local_from_cameras
    centres_m, heights_m = poses[:, :3, 3], poses[:, 2, 3] - ground_z_m
    if not len(facing_indices := np.flatnonzero((poses[:, 2, 2] < -0.2) & (heights_m > 0))):
        return None
    grid = (np.indices((_GRID_SIZE, _GRID_SIZE)).reshape(2, -1).T + 0.5) / _GRID_SIZE
    samples = []
    for index in facing_indices[:: len(facing_indices) // _SAMPLED_PHOTO_COUNT + 1]:
        camera = Camera.from_survey(survey, index)
        directions = camera.cast_rays(grid * [camera.lens.width, camera.lens.height]).air_directions
        directions = directions[directions[:, 2] < -0.1]
        points_m = centres_m[index] - directions * heights_m[index] / directions[:, 2:]
        neighbours = np.argsort(np.linalg.norm(centres_m - centres_m[index], axis=1))[:_NEIGHBOUR_COUNT]
        is_visible = Camera.from_survey(survey, neighbours[:, None]).project_points(points_m).is_visible
        pixel_m = heights_m[index] / -poses[index, 2, 2] / camera.lens.fy
        samples.append((pixel_m, is_visible[neighbours != index].mean(1).max(initial=0), np.median(is_visible.sum(0))))
    return Coverage(float(np.median(heights_m[facing_indices])), *np.median(samples, axis=0).tolist())
