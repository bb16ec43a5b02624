"""Initial poses by COLMAP's incremental structure from motion. Its identifiers are our indices plus one."""

import tempfile
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from water_core.progress import Progress
from water_core.survey import Survey
from water_sfm.matching.matcher import Matcher


def _write_database(path: Path, survey: Survey, matcher: Matcher) -> None:
    import pycolmap

    database: Any = pycolmap.Database.open(path)
    for camera_id, lens in enumerate(survey.lenses, 1):
        camera = pycolmap.Camera(model="RADIAL", width=lens.width, height=lens.height, camera_id=camera_id)
        camera.params, camera.has_prior_focal_length = [lens.fy, lens.cx, lens.cy, 0, 0], True
        database.write_camera(camera, use_camera_id=True)
    for image_id, (photo, features) in enumerate(zip(survey.photos, matcher.features, strict=True), 1):
        image = pycolmap.Image(name=str(image_id), camera_id=photo.lens_index + 1, image_id=image_id)
        database.write_image(image, use_image_id=True)
        database.write_keypoints(image_id, features.pixels.astype(np.float32))
    config = pycolmap.TwoViewGeometryConfiguration.CALIBRATED
    # A sample of the points orients the photos as well as all of them, several times faster.
    for (a, b), matches in matcher.sample_matches(survey).items():
        geometry = pycolmap.TwoViewGeometry(config=config, inlier_matches=matches.astype(np.uint32))
        database.write_matches(a + 1, b + 1, geometry.inlier_matches)
        database.write_two_view_geometry(a + 1, b + 1, geometry)
    database.close()


def run_incremental_sfm(
    survey: Survey, matcher: Matcher, refine_focal: bool, progress: Progress, first_photo: int | None = None
) -> Any:
    """The largest `pycolmap.Reconstruction`, or None. It grows from the photo index `first_photo`, if that is given."""
    import pycolmap

    options = pycolmap.IncrementalPipelineOptions(extract_colors=False, random_seed=0, num_threads=1, min_model_size=3)
    options.ba_refine_focal_length = options.mapper.abs_pose_refine_focal_length = refine_focal
    # Few iterations suffice, because our own adjustment follows.
    options.ba_local_max_num_iterations, options.ba_local_max_refinements = 5, 1
    options.ba_global_max_num_iterations, options.ba_global_max_refinements = 15, 1
    options.ba_global_frames_ratio = options.ba_global_points_ratio = 1.5
    # The default, a global adjustment after every 500 photos, takes quadratic time.
    options.ba_global_frames_freq = options.ba_global_points_freq = 10**9
    options.mapper.init_min_num_inliers, options.mapper.abs_pose_min_num_inliers = 50, 15
    options.mapper.init_min_tri_angle = 4.0 if survey.underwater else 8.0
    if survey.underwater:  # A vehicle often looks along its path.
        options.mapper.init_max_forward_motion = 1.0
    else:  # A flight is well conditioned, so its global adjustments converge in a few iterations.
        options.ba_global_function_tolerance = 0.01
    if first_photo is not None:
        options.init_image_id1 = first_photo + 1
    counter = count()

    def report_progress() -> None:
        progress("Orienting the photos", min(next(counter), len(survey.photos)), len(survey.photos))

    report_progress()
    with tempfile.TemporaryDirectory() as scratch:
        _write_database(path := Path(scratch) / "matches.db", survey, matcher)
        models = pycolmap.incremental_mapping(path, scratch, scratch, options, next_image_callback=report_progress)
    return max(models.values(), key=lambda model: model.num_reg_images(), default=None)


def apply_reconstruction(model: Any, survey: Survey) -> tuple[Survey, list[int]]:
    """The survey with the poses and lenses of a COLMAP model, and the indices of the registered photos."""
    photo_indices = sorted(image_id - 1 for image_id in model.reg_image_ids()) if model else []
    photos, lenses = list(survey.photos), list(survey.lenses)
    for index in photo_indices:
        image, lens_index = model.images[index + 1], photos[index].lens_index
        pose = np.vstack([image.cam_from_world().inverse().matrix(), [0, 0, 0, 1]])
        photos[index] = replace(photos[index], local_from_camera=pose)
        focal_px, _, _, k1, k2 = image.camera.params.tolist()
        lenses[lens_index] = replace(lenses[lens_index], fx=focal_px, fy=focal_px, k1=k1, k2=k2)
    return replace(survey, photos=tuple(photos), lenses=tuple(lenses)), photo_indices


def drop_unaligned_photos(survey: Survey, aligned_indices: list[int]) -> Survey:
    names = [survey.photos[index].name for index in sorted(set(range(len(survey.photos))) - set(aligned_indices))]
    notes = [f"{len(names)} photos did not align and are left out: {', '.join(names)}."] if names else []
    return survey.select_photos(aligned_indices).add_notes(*notes)
