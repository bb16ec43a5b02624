"""A network's depth maps, fitted to the refined survey and filtered by consistency between photos."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from water_core.arrays import Float64
from water_core.camera import Camera
from water_core.depth_files import load_depth, save_depth
from water_core.survey import Survey
from water_sfm.dive.depth_priors import MIN_FIT_POINTS, fit_smooth_field, make_depth_priors, unproject_depth_map
from water_sfm.dive.scene import sample_nearest
from water_sfm.dive.tracking import select_target_photos

_MAX_DEPTH_RATIO, _RELATIVE_TOLERANCE = 1.25, 0.05


def fit_depth_maps_to_points(survey: Survey, observations: list[tuple[Float64, Float64]]) -> float:
    """Rewrite each map to fit its photo's `observations`, which are pixels and depths. Returns the median factor."""
    log_factors = []
    for photo, (pixels, depths_m) in zip(survey.photos, observations, strict=True):
        assert photo.depth is not None
        lens, map_m, max_depth_m = survey.get_lens(photo), load_depth(photo.depth), 0.0
        is_valid = ((predicted_m := sample_nearest(map_m, lens, pixels)) > 0) & (depths_m > 0)
        if is_valid.sum() >= MIN_FIT_POINTS:
            log_ratios = np.log(depths_m[is_valid] / predicted_m[is_valid])
            field = fit_smooth_field(lens, pixels[is_valid], log_ratios, (10, 4))
            map_m *= np.exp(cv2.resize(field, map_m.shape[::-1]))
            log_factors.append(np.median(log_ratios))
            # Well beyond the furthest tie point, the photo shows only water.
            max_depth_m = _MAX_DEPTH_RATIO * np.quantile(depths_m, 0.995)
        save_depth(map_m * (map_m < max_depth_m), photo.depth)
    return float(np.exp(np.median(log_factors or 0.0)))


def filter_depth_maps(survey: Survey, directory: Path) -> Survey:
    """Write maps to `directory` that keep only the depths that a neighbouring photo's map agrees with."""
    load_map, photos = lru_cache(16)(load_depth), []
    targets = select_target_photos(survey, make_depth_priors(survey, None), 3, 0)
    for photo, target_indices in zip(survey.photos, targets, strict=True):
        assert photo.image is not None
        map_m, source_from_local = load_map(photo.depth), np.linalg.inv(photo.local_from_camera)
        points_m = unproject_depth_map(survey.get_lens(photo), map_m).reshape(-1, 3)
        pending, is_consistent = np.flatnonzero(map_m), np.zeros(map_m.size, bool)
        for target in (survey.photos[index] for index in target_indices):
            camera = Camera.from_pose(survey.get_lens(target), source_from_local @ target.local_from_camera)
            pixels, depths_m, is_visible = camera.project_points(points_m[pending])
            target_m = sample_nearest(load_map(target.depth), camera.lens, pixels[is_visible])
            is_consistent[pending[is_visible]] = abs(target_m - depths_m[is_visible]) < _RELATIVE_TOLERANCE * target_m
            pending = pending[~is_consistent[pending]]
        path = save_depth(map_m * is_consistent.reshape(map_m.shape), directory / f"{photo.image.stem}.npy")
        photos.append(replace(photo, depth=path))
    return replace(survey, photos=tuple(photos))
