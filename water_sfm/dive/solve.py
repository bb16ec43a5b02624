"""A dive's poses and points from the estimator's fits, and their georeferencing by GNSS."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from water_core.depth_files import PointCloud, load_depth, save_depth
from water_core.errors import SurveyError
from water_core.photo_reader import PhotoReader
from water_core.survey import Alignment, Survey
from water_sfm.dive import depth_maps, depth_priors, feature_poses, georeferencing
from water_sfm.dive.georeferencing import Scene, compute_camera_spread_m
from water_sfm.dive.network import describe_weight_sources
from water_sfm.dive.pose_estimator import PoseEstimator
from water_sfm.dive.refinement import PoseFit
from water_sfm.dive.scene import MIN_POINTS, colour_tie_points, sample_depth_points
from water_sfm.matching.incremental import drop_unaligned_photos
from water_sfm.similarity import fit_poses_to_positions, replace_poses, stack_vectors
from water_sfm.tracks import MIN_PARALLAX_RAD, triangulate_tracks

_MAX_GNSS_RESIDUAL = 0.25  # As a fraction of the cameras' spread.


def _create_unposed_error(posed_count: int, estimator: PoseEstimator, error_source: Path) -> SurveyError:
    cause = f"only {posed_count} of the {len(estimator.survey.photos)} photos share enough tie points to be posed"
    if estimator.network_estimate:
        return SurveyError(error_source, cause, "stay nearer the scene; `keep_poses` takes the poses unverified")
    return SurveyError(error_source, cause, f"a network tolerates more turbid water: {describe_weight_sources()}")


def _extract_scene(
    estimator: PoseEstimator, fit: PoseFit, is_adjusted: bool, error_source: Path, reader: PhotoReader
) -> Scene:
    """The registered photos, or all if the given poses are trusted; and the well-triangulated tie points."""
    block, survey = fit.block, estimator.survey
    photo_indices = np.array(estimator.get_photo_indices(block.initial_survey))
    posed_indices = photo_indices[fit.is_registered | fit.trusts_given_poses].tolist()
    if len(posed_indices) < max(3, min(len(survey.photos) / 2, 20)):
        raise _create_unposed_error(len(posed_indices), estimator, error_source)
    poses = survey.local_from_cameras
    poses[photo_indices] = block.poses
    outcome = "The poses are refined" if is_adjusted else "The given poses are kept"
    notes = [*block.initial_survey.notes, f"{outcome}: {len(block.tracks)} tie points fit to {block.noise_px:.2f} px."]
    if fit.trusts_given_poses and (unchecked_count := (~fit.is_registered).sum()):
        notes.append(f"{unchecked_count} of the photos have too few tie points to check their poses.")
    elif is_adjusted and (isolated_count := fit.is_registered.sum() - fit.connected_count):
        notes.append(f"No tie points connect {isolated_count} of the photos to the rest, so they are less accurate.")
    block = block.filter_observations(fit.is_registered[block.tracks.photo_index])
    is_reliable = triangulate_tracks(block.survey, block.tracks)[1] > MIN_PARALLAX_RAD
    is_reliable &= block.tracks.is_long
    if is_adjusted and is_reliable.sum() < MIN_POINTS:
        cause = "the camera hardly moved between the photos, so they show no parallax"
        raise SurveyError(error_source, cause, "move the camera past the scene, and do not only rotate it")
    alignment = Alignment(is_adjusted, len(block.tracks), block.noise_px, 0.0, 0.0, 0.0)
    survey = replace(replace_poses(survey, poses), lenses=block.survey.lenses, notes=tuple(notes), alignment=alignment)
    tracks = block.tracks.select_points(is_reliable)
    points = colour_tie_points(block.survey, tracks, block.points_m[is_reliable], reader)
    return drop_unaligned_photos(survey, posed_indices), points


def refine_given_poses(
    estimator: PoseEstimator, file_points: PointCloud | None, keep_poses: bool, error_source: Path, reader: PhotoReader
) -> tuple[Scene, PoseFit | None]:
    """Check a camera file's poses against the photos, and adjust them if needed, in the file's frame."""
    survey, fit, is_adjusted = estimator.survey, None, False
    file_points = file_points if file_points and len(file_points.rgb) >= MIN_POINTS else None
    has_depths = any(photo.depth for photo in survey.photos)
    points = file_points or (sample_depth_points if has_depths else feature_poses.triangulate_features)(survey, reader)
    if not keep_poses or estimator.network_estimate:
        fit, is_adjusted = estimator.check_given_poses(points.positions_m if points else None, keep_poses)
    if fit:
        scene = _extract_scene(estimator, fit, is_adjusted, error_source, reader)
        if is_adjusted:
            return georeferencing.register_to_camera_file(scene, survey, file_points, error_source), fit
        return (scene[0], points or scene[1]), fit
    if not points:
        raise SurveyError(error_source, "has no points, and the photos have too few in common", "export its points too")
    notes = [] if keep_poses else ["The photos have too few tie points to check the given poses."]
    return (survey.add_notes(*notes), points), None


def find_poses(
    estimator: PoseEstimator, keep_poses: bool, error_source: Path, reader: PhotoReader
) -> tuple[Scene, PoseFit | None]:
    """From the photos alone, in an arbitrary frame and unit."""
    if keep_poses and estimator.network_estimate:
        survey = estimator.network_estimate.survey.add_notes("The network's poses are kept, unverified by the photos.")
        return (depth_priors.drop_depth_maps(survey), sample_depth_points(survey, reader)), None
    if not (fit := estimator.estimate_poses(False)):
        raise _create_unposed_error(0, estimator, error_source)
    return _extract_scene(estimator, fit, True, error_source, reader), fit


def georeference_by_gnss(survey: Survey, points: PointCloud) -> Scene | None:
    """Fit the positions that a buoy or an acoustic system gave the photos; None if they do not follow the path."""
    measured_m = stack_vectors(photo.measured_m for photo in survey.photos)
    has_position = np.isfinite(measured_m[:, 0])
    if len(np.unique(measured_m[has_position], axis=0)) < 3:
        return None
    survey, points = georeferencing.align_with_gravity(survey, points)
    similarity = fit_poses_to_positions(survey.local_from_cameras, measured_m, np.array([0, 0, -1.0]))
    survey, points = georeferencing.transform_scene(survey, points, similarity)
    residuals_m = (survey.local_from_cameras[:, :3, 3] - measured_m)[has_position]
    spread_m = compute_camera_spread_m(survey)
    if (median_m := np.median(np.linalg.norm(residuals_m, axis=1))) > _MAX_GNSS_RESIDUAL * spread_m:
        return None
    note = f"Georeferenced and scaled by the positions in {len(residuals_m)} photos, which fit to {median_m:.2f} m."
    # Position errors are correlated in time, so a long dive has only a few independent ones.
    survey = georeferencing.set_georeferencing_sigmas(survey, residuals_m[:: len(residuals_m) // 6 + 1], spread_m)
    return replace(survey, scaled=True).add_notes(note), points


def scale_depth_maps(survey: Survey, scale: float) -> None:
    for path in (photo.depth for photo in survey.photos if photo.depth and scale != 1):
        save_depth(load_depth(path) * np.float32(scale), path)


def attach_network_depths(survey: Survey, predicted: Survey, fit: PoseFit | None) -> tuple[Survey, float]:
    """Convert the depth maps of `predicted` to the unit of `survey`, in place. Also returns the scale applied."""
    depth_paths = {photo.image: photo.depth for photo in predicted.photos}
    survey = replace(survey, photos=tuple(replace(photo, depth=depth_paths[photo.image]) for photo in survey.photos))
    source = fit.block.survey if fit else predicted
    source_indices = {photo.image: index for index, photo in enumerate(source.photos)}
    indices = [source_indices[photo.image] for photo in survey.photos]
    scale = compute_camera_spread_m(survey) / compute_camera_spread_m(source.select_photos(indices))
    if not fit:
        scale_depth_maps(survey, scale)
        return survey, scale
    observations = [(pixels, depths_m * scale) for pixels, depths_m in depth_priors.group_depths_by_photo(fit.block)]
    return survey, depth_maps.fit_depth_maps_to_points(survey, [observations[index] for index in indices])
