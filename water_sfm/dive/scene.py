"""A dive's sparse points and their bounding box."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from water_core.arrays import Array, Float64
from water_core.camera import Camera
from water_core.depth_files import PointCloud, load_depth
from water_core.errors import SurveyError
from water_core.lens import Lens
from water_core.photo_reader import PhotoReader
from water_core.photo_windows import set_survey_bounds
from water_core.survey import Bounds, Survey
from water_sfm.matching.features import read_photo
from water_sfm.tracks import Tracks

MIN_POINTS, _MAX_DEPTH_POINTS = 30, 100_000


def sample_nearest(grid: Array, lens: Lens, pixels: Float64) -> Array:
    """At `pixels` [n, 2], from a `grid` [rows, columns, ...] that spans the photo at any resolution."""
    size = np.array(grid.shape[1::-1])
    column, row = (pixels * size / [lens.width, lens.height]).astype(np.int64).clip(0, size - 1).T
    return grid[row, column]


def _sample_colours(survey: Survey, reader: PhotoReader, photo_index: int, pixels: Float64) -> Array:
    photo = survey.photos[photo_index]
    return sample_nearest(read_photo(survey, photo, reader), survey.get_lens(photo), pixels)[:, :3]


def colour_tie_points(survey: Survey, tracks: Tracks, points_m: Float64, reader: PhotoReader) -> PointCloud:
    """Each point takes its colour from the nearest camera that observes it."""
    offsets_m = points_m[tracks.point_index] - survey.local_from_cameras[tracks.photo_index, :3, 3]
    nearest = np.lexsort((np.linalg.norm(offsets_m, axis=1), tracks.point_index))[tracks.first_rows]
    rgb = np.zeros((len(tracks), 3), np.uint8)
    for index in np.unique(tracks.photo_index[nearest]):
        mask = tracks.photo_index[nearest] == index
        rgb[mask] = _sample_colours(survey, reader, index, tracks.pixels[nearest[mask]])
    return PointCloud(points_m, rgb)


def concatenate_points(*clouds: PointCloud) -> PointCloud:
    return PointCloud._make(map(np.vstack, zip(*clouds, strict=True)))


def sample_depth_points(survey: Survey, reader: PhotoReader) -> PointCloud:
    """A uniform random sample of the depth maps."""
    rng, clouds = np.random.default_rng(0), []
    paths = {index: photo.depth for index, photo in enumerate(survey.photos) if photo.depth}
    for index, path in paths.items():
        camera, depth_m = Camera.from_survey(survey, index), load_depth(path)
        cells = np.flatnonzero(depth_m > 0)
        cells = rng.choice(cells, min(len(cells) // 4, _MAX_DEPTH_POINTS // len(paths)), replace=False)
        centres = np.column_stack(np.unravel_index(cells, depth_m.shape)[::-1]) + 0.5
        pixels = centres * [camera.lens.width, camera.lens.height] / depth_m.shape[::-1]
        points_m = camera.unproject_pixels(pixels, depth_m.ravel()[cells])
        clouds.append(PointCloud(points_m, _sample_colours(survey, reader, index, pixels)))
    return concatenate_points(*clouds)


def iterate_visible_points(survey: Survey, points_m: Float64) -> Iterator[Float64]:
    """For a sample of the photos: a sample of the visible `points_m` [n, 3], in the camera frame."""
    sample_m = points_m[:: len(points_m) // 5000 + 1]
    for index in range(0, len(survey.photos), len(survey.photos) // 100 + 1):
        camera = Camera.from_survey(survey, index)
        if (is_visible := camera.project_points(sample_m).is_visible).any():
            yield camera.transform_points(sample_m[is_visible])


def compute_median_range_m(survey: Survey, points_m: Float64) -> float:
    """From a camera to its visible `points_m` [n, 3]; NaN if no camera has any."""
    ranges_m = [np.median(np.linalg.norm(visible_m, axis=1)) for visible_m in iterate_visible_points(survey, points_m)]
    return float(np.median(ranges_m or np.nan))


def set_scene_bounds(survey: Survey, points_m: Float64, error_source: Path) -> Survey:
    """Set the box that holds `points_m` [n, 3] except outliers, and the scene frame that follows from it."""
    pixel_m = compute_median_range_m(survey, points_m) / np.median([survey.get_lens(p).fy for p in survey.photos])
    if len(points_m) < MIN_POINTS or np.isnan(pixel_m):
        raise SurveyError(error_source, "the photos do not agree on any ground", "check that the cameras are theirs")
    low_m, high_m = np.quantile(points_m, [0.005, 0.995], axis=0)
    margin_m = 0.05 * (high_m - low_m).max()
    bounds = Bounds(tuple((low_m - margin_m).tolist()), tuple((high_m + margin_m).tolist()), float(pixel_m))
    return set_survey_bounds(survey, bounds)
