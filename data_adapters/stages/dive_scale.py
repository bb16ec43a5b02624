"""A dive's scale, from a given factor or from one known distance."""

import re
from dataclasses import dataclass, replace

import numpy as np

from data_adapters.photos.names import NameIndex
from water_core.arrays import Float64
from water_core.camera import Camera
from water_core.depth_files import PointCloud
from water_core.errors import SurveyError
from water_core.survey import Survey
from water_sfm.dive.georeferencing import Scene, scale_scene
from water_sfm.dive.scene import compute_median_range_m

_NEIGHBOUR_COUNT = 12
_SEARCH_RADIUS = 0.05  # As a fraction of the photo's long side.


def parse_endpoint(survey: Survey, endpoint: str) -> tuple[int, Float64 | None]:
    """The photo index of NAME or NAME@COLUMN,ROW, and the pixel if there is one."""
    match = re.fullmatch(r"(.+)@\s*(\d+(?:\.\d*)?)\s*,\s*(\d+(?:\.\d*)?)", endpoint)
    name = match[1] if match else endpoint
    if len(photo_indices := NameIndex(photo.name for photo in survey.photos).find_matches(name)) != 1:
        remedy = f"name a photo that has a pose, or a pixel of it, as in {survey.photos[0].name}@120,80"
        raise SurveyError("`distance`", f"{name!r} names {len(photo_indices) or 'no'} photos", remedy)
    return photo_indices[0], np.array([float(match[2]), float(match[3])]) if match else None


def locate_endpoint(survey: Survey, points_m: Float64, endpoint: str, downscale_factor: int) -> Float64:
    """A camera centre, or the point at a pixel on a plane fitted to the nearest of `points_m` [n, 3]."""
    photo_index, pixel = parse_endpoint(survey, endpoint)
    camera = Camera.from_survey(survey, photo_index)
    if pixel is None:
        return camera.centre_m
    pixel, size = pixel / downscale_factor, (camera.lens.width, camera.lens.height)
    pixels, depths_m, is_visible = camera.project_points(points_m, margin_px=-_SEARCH_RADIUS * max(size))
    offsets = (pixels - pixel) / max(size)
    distances = np.where(is_visible, np.linalg.norm(offsets, axis=1), np.inf)
    indices = np.argsort(distances)[:_NEIGHBOUR_COUNT]
    indices = indices[distances[indices] < _SEARCH_RADIUS]
    if len(indices) < 3 or not ((pixel > 0) & (pixel < size)).all():
        raise SurveyError("`distance`", f"no ground was measured at {endpoint}", "choose near, textured ground")
    indices = indices[depths_m[indices] < 1.15 * np.quantile(depths_m[indices], 0.25)]  # The others are occluded.
    design = np.column_stack([offsets[indices], np.ones(len(indices))])  # A plane's inverse depth is linear in these.
    weighted = design.T / (distances[indices] + 0.003) ** 2
    plane = np.linalg.solve(weighted @ design + np.diag([0.01, 0.01, 0]), weighted @ (1 / depths_m[indices]))
    return camera.unproject_pixels(pixel[None], 1 / plane[2:])[0]


@dataclass(frozen=True)
class ScaleInputs:
    factor: float | None = None
    distance: tuple[str, str, float] | None = None
    """Two endpoints, with pixels of the photos before downscaling, and the metres between them."""

    def apply_to_scene(self, survey: Survey, points: PointCloud, downscale_factor: int) -> Scene:
        factor = self.factor
        if self.distance:
            ends_m = [locate_endpoint(survey, points.positions_m, end, downscale_factor) for end in self.distance[:2]]
            length = float(np.linalg.norm(ends_m[0] - ends_m[1]))
            if length < 0.02 * compute_median_range_m(survey, points.positions_m):
                raise SurveyError("`distance`", "its endpoints nearly coincide", "choose endpoints further apart")
            factor = self.distance[2] / length
        if factor:
            note = f"Scaled by {factor:.6g}, from the given {'distance' if self.distance else 'scale'}."
            survey = replace(survey.clear_assumed_georeference().add_notes(note), scaled=True)
            return scale_scene(survey, points, factor)
        if not survey.scaled:
            note = "Nothing gives a scale, so lengths are not metres; `distance` gives one."
            survey = survey.clear_assumed_georeference().add_notes(note)
        return survey, points
