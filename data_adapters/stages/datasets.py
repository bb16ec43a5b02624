"""Scenes with depth maps from data sets, as surveys to prepare: MIMIR-UW's tracks and Water3D's scenes."""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from data_adapters.cameras.colmap_workspace import attach_depth_maps, is_workspace
from data_adapters.cameras.mimir import Track, read_track
from data_adapters.photos.depth_formats import read_depth
from data_adapters.photos.names import to_natural_sort_key
from water_core.depth_files import save_depth
from water_core.errors import SurveyError
from water_core.frames import Frames
from water_core.survey import Georeference, Photo, Survey
from water_sfm.difficulty import compute_relative_motions

MAX_PHOTOS = 400  # A longer scene is subsampled to this many.
_MAX_VISIBLE_DEPTH_M = 30.0  # A renderer gives depths through any length of water, but no photo shows more than this.
_SAMPLED_MAP_COUNT = 24


def build_track_survey(track: Track) -> Survey:
    """Every frame, ordered by camera. Its depth maps are in the track's own format, for `read_depth`."""
    photos = tuple(
        Photo(f"{camera.name}/{view.image.name}", lens_index, pose, image=view.image, depth=view.depth)
        for lens_index, camera in enumerate(track.cameras)
        for view, pose in zip(camera.views, camera.local_from_cameras, strict=True)
    )
    lenses = tuple(camera.lens for camera in track.cameras)
    return Survey(Frames(None, (0.0, 0.0, 0.0)), lenses, photos, notes=track.notes, underwater=True)


def group_photos_by_camera(survey: Survey) -> list[list[int]]:
    """For each directory, its photo indices in natural name order."""
    groups = defaultdict(list)
    for index, photo in sorted(enumerate(survey.photos), key=lambda item: to_natural_sort_key(item[1].name)):
        groups[Path(photo.name).parent].append(index)
    return list(groups.values())


def estimate_median_depth(survey: Survey) -> float | None:
    """From a sample of the depth maps; None if they hold no valid depth."""
    paths = [photo.depth for photo in survey.photos if photo.depth]
    depth_maps = map(read_depth, paths[:: len(paths) // _SAMPLED_MAP_COUNT + 1])
    medians = [np.median(depth[depth > 0]) for depth in depth_maps if (depth > 0).any()]
    return float(np.median(medians)) if medians else None


def subsample_photos(survey: Survey, max_photos: int = MAX_PHOTOS) -> Survey:
    """At equal steps of image motion, so that hovering adds no photos and no rotation is skipped."""
    if len(survey.photos) <= max_photos:
        return survey
    poses, groups = survey.local_from_cameras, group_photos_by_camera(survey)
    depth = estimate_median_depth(survey) or float(np.ptp(poses[:, :3, 3], axis=0).max()) / 10 or 1.0
    motions, selected_indices = [], []
    for indices in groups:
        distances, angles = np.linalg.norm(compute_relative_motions(poses[[indices[0], *indices]]), axis=-1)
        motions.append(np.cumsum(distances / depth + angles + 1e-9))
    step = sum(motion[-1] for motion in motions) / max(max_photos - len(groups), 1)
    for camera_index, (indices, motion) in enumerate(zip(groups, motions, strict=True)):
        # The cameras alternate: a stereo pair shows little more at one instant than either camera alone.
        thresholds = np.arange(step * camera_index / len(groups), motion[-1], step)
        selected_indices += np.take(indices, np.unique(np.searchsorted(motion, thresholds))).tolist()
    note = f"{len(selected_indices)} of the {len(survey.photos):,} frames are kept, at equal steps of camera motion."
    return survey.select_photos(sorted(selected_indices)).add_notes(note)


def stage_track(directory: Path, scratch_directory: Path) -> Survey:
    """Subsample a track. Write masks of its moving objects, and depth maps of its visible static ones."""
    track = read_track(directory)
    survey, photos = subsample_photos(build_track_survey(track)), []
    scratch_directory = Path(tempfile.mkdtemp(dir=scratch_directory))
    views = {view.image: (camera, view) for camera in track.cameras for view in camera.views}
    for index, photo in enumerate(survey.photos):
        camera, view = views[Path(photo.image or "")]
        rejected = depth = None
        if (is_moving := camera.read_moving_mask(view)) is not None and is_moving.any():
            Image.fromarray(is_moving).save(rejected := scratch_directory / f"{index}.png", compress_level=1)
        if view.depth:
            if (depth_m := read_depth(view.depth)).shape != (camera.lens.height, camera.lens.width):
                raise SurveyError(view.depth, "is not of its camera's size", "copy it again from the archive")
            is_valid = (depth_m > 0) & (depth_m <= _MAX_VISIBLE_DEPTH_M) & (True if is_moving is None else ~is_moving)
            depth = save_depth(depth_m * is_valid, scratch_directory / f"{index}.npy") if is_valid.any() else None
        photos.append(replace(photo, rejected=rejected, depth=depth))
    if unused_count := sum(bool(old.depth) and not new.depth for old, new in zip(survey.photos, photos, strict=True)):
        survey = survey.add_notes(f"{unused_count} depth maps are not used: they are constant, or out of visual range.")
    return replace(survey, photos=tuple(photos))


def attach_dense_depths(survey: Survey, camera_file: Path) -> Survey:
    """Attach COLMAP's depth maps, if `camera_file` is in a dense workspace and `survey` is still in its unit."""
    workspace = camera_file.parent.parent
    has_depth_maps = is_workspace(workspace) and survey.georeference is Georeference.ASSUMED
    return attach_depth_maps(survey, workspace) if has_depth_maps else survey
