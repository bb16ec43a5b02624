"""The first stage of alignment: match the photos, pose them if need be, and adjust them without refraction."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from water_core.arrays import Float64
from water_core.errors import SurveyError
from water_core.photo_cache import MAX_SIDE
from water_core.photo_reader import PhotoReader
from water_core.progress import Progress
from water_core.survey import Survey
from water_sfm.adjustment.block import Block, scale_focal_length
from water_sfm.adjustment.bundle import adjust_block, reject_outliers
from water_sfm.adjustment.covariance import fix_undetermined_focal_lengths
from water_sfm.adjustment.priors import make_antenna_priors, reweight_antennas
from water_sfm.dive import depth_priors, network, refinement, tracking
from water_sfm.matching.incremental import apply_reconstruction, drop_unaligned_photos, run_incremental_sfm
from water_sfm.matching.matcher import Matcher, find_neighbour_pairs
from water_sfm.similarity import fit_poses_to_positions, stack_vectors, transform_poses
from water_sfm.tracks import Tracks, filter_tracks, triangulate_tracks

type FocalLengths = dict[int, float | None]  # In pixels, by lens index.
_CELL_COUNT, _MIN_POINTS, _STAGE = 150, 30, "Adjusting with straight rays"
_OVERLAP_REMEDY = "fly with at least 70 % overlap"
FOCAL_TOLERANCE = 0.06
"""The largest relative error of EXIF's focal length: a 35 mm equivalent is rounded, and nominal values are inexact."""


@dataclass(frozen=True)
class InitialAlignment:
    block: Block  # With an even sample of `tracks`.
    tracks: Tracks
    poses_given: bool

    def downscale_observations(self, survey: Survey, factor: float) -> Self:
        """For `survey`, which is the block's with its photos downscaled by `factor`."""
        sample, tracks = (replace(item, pixels=item.pixels / factor) for item in (self.block.tracks, self.tracks))
        return replace(self, block=replace(self.block, initial_survey=survey, tracks=sample), tracks=tracks)


def _georeference_by_geotags(survey: Survey, error_source: Path) -> Survey:
    measured_m = stack_vectors(photo.measured_m for photo in survey.photos)
    if len(np.unique(measured_m[np.isfinite(measured_m[:, 0])], axis=0)) < 3:
        cause = "fewer than three photos with different positions could be aligned"
        raise SurveyError(error_source, cause, f"{_OVERLAP_REMEDY}, and keep some shore or bed in every photo")
    poses = survey.local_from_cameras
    return transform_poses(survey, fit_poses_to_positions(poses, measured_m, poses[:, :3, 2].mean(0)))


def _find_footprint_centres_m(survey: Survey, tracks: Tracks) -> Float64:
    """The map position at which each optical axis reaches the tie points' median height."""
    poses, ground_z_m = survey.local_from_cameras, np.median(triangulate_tracks(survey, tracks)[0][:, 2])
    return poses[:, :2, 3] + poses[:, :2, 2] * (poses[:, 2:3, 3] - ground_z_m) / np.maximum(-poses[:, 2:3, 2], 0.4)


def _restore_exif_focal_lengths(survey: Survey, exif: FocalLengths) -> Survey:
    lenses = list(survey.lenses)
    for index, focal_px in exif.items():
        if focal_px and abs(focal_px / lenses[index].fy - 1) > FOCAL_TOLERANCE:
            survey = survey.add_notes(
                f"The flight cannot determine the focal length, so EXIF's {focal_px:.0f} px replaces the "
                f"given {lenses[index].fy:.0f} px; `keep_poses` keeps the given one."
            )
            lenses[index] = scale_focal_length(lenses[index], focal_px / lenses[index].fy)
    return replace(survey, lenses=tuple(lenses))


def _has_enough_points(tracks: Tracks, poses_given: bool, error_source: Path) -> bool:
    if len(tracks) < _MIN_POINTS and not poses_given:
        raise SurveyError(error_source, "the photos have too few points in common", _OVERLAP_REMEDY)
    return len(tracks) >= _MIN_POINTS


def align_without_refraction(
    survey: Survey, poses_given: bool, error_source: Path, progress: Progress, reader: PhotoReader, exif: FocalLengths
) -> InitialAlignment | None:
    """From matched features. None if there are too few tie points to check the given poses."""
    matcher = Matcher(survey, reader, MAX_SIDE, progress)
    pairs = find_neighbour_pairs(survey.local_from_cameras[:, :3, 3], 2 if poses_given else 8)
    matcher.match_pairs(pairs, "Matching neighbours")
    if not poses_given:
        # A flat flight cannot calibrate its focal length.
        survey, photo_indices = apply_reconstruction(run_incremental_sfm(survey, matcher, False, progress), survey)
        survey = _georeference_by_geotags(drop_unaligned_photos(survey, photo_indices), error_source)
        matcher.retain_photos(photo_indices)
    tracks = filter_tracks(survey, matcher.build_tracks()[0])
    if not _has_enough_points(tracks, poses_given, error_source):
        return None
    matcher.match_pairs(find_neighbour_pairs(_find_footprint_centres_m(survey, tracks), 5), "Matching overlaps")
    tracks = matcher.build_tracks()[0]
    del matcher
    initial = _adjust_straight_rays(survey, tracks, poses_given, exif, progress)
    return initial if _has_enough_points(initial.block.tracks, poses_given, error_source) else None


def align_by_network(
    survey: Survey, weights: Path, error_source: Path, progress: Progress, reader: PhotoReader
) -> InitialAlignment | None:
    """As `align_without_refraction`, from the poses that a feed-forward network predicts."""
    with tempfile.TemporaryDirectory() as scratch:
        predicted = network.predict_survey(survey, reader, weights, Path(scratch), progress).survey
        predicted = replace(predicted, lenses=survey.lenses)
        priors = depth_priors.make_depth_priors(predicted, None)
    block = refinement.make_block(predicted, priors, refinement.FIXED_FOCAL_SIGMAS, refinement.UNMEASURED_PRIOR_SCALE)
    fit = refinement.refine_poses(block, tracking.build_pyramid(survey, reader), priors, progress)
    if fit is None or fit.connected_count < len(survey.photos) / 2:
        raise SurveyError(error_source, "the photos do not confirm the network's poses", _OVERLAP_REMEDY)
    tracks = fit.block.tracks.filter_observations(fit.is_connected[fit.block.tracks.photo_index])[0]
    tracks = replace(tracks, photo_index=(np.cumsum(fit.is_connected) - 1)[tracks.photo_index])
    survey = depth_priors.drop_depth_maps(fit.block.survey).add_notes("A network gave the first poses.")
    survey = drop_unaligned_photos(survey, np.flatnonzero(fit.is_connected).tolist())
    initial = _adjust_straight_rays(_georeference_by_geotags(survey, error_source), tracks, False, {}, progress)
    return initial if _has_enough_points(initial.block.tracks, False, error_source) else None


def _adjust_straight_rays(
    survey: Survey, tracks: Tracks, poses_given: bool, exif: FocalLengths, progress: Progress
) -> InitialAlignment:
    progress(_STAGE, 0, 2)
    tracks = filter_tracks(survey, tracks)
    sample = tracks.select_points(tracks.sample_evenly(survey, _CELL_COUNT))
    if len(sample.pixels) < 2 * _CELL_COUNT * len(survey.photos):  # With little overlap, tracks are short.
        sample = tracks.select_points(tracks.sample_evenly(survey, 4 * _CELL_COUNT))
    block = Block.from_survey(survey, make_antenna_priors(survey, poses_given)).triangulate_tracks(sample)
    block = reweight_antennas(adjust_block(block.fix_parameters(block.focal_index), 3))
    block, fixed_lenses = fix_undetermined_focal_lengths(block)
    progress(_STAGE, 1, 2)
    # Undo a self-calibration that the block cannot have determined. Any surveyed marker would determine it.
    if poses_given and not survey.markers:
        focals_px = {index: exif.get(index) for index in fixed_lenses}
        block = replace(block, initial_survey=_restore_exif_focal_lengths(survey, focals_px))
    block = reject_outliers(adjust_block(block.triangulate_tracks(sample), 5, 1e-2))
    return InitialAlignment(adjust_block(reweight_antennas(block), 5, 1e-2), tracks, poses_given)
