"""The second stage of alignment: find the water, adjust through it, and choose between those poses and the given."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from water_core.errors import SurveyError
from water_core.medium_labels import MediumLabels
from water_core.photo_cache import DownscaledPhotoCache
from water_core.photo_reader import PhotoReader
from water_core.progress import Progress, map_in_threads
from water_core.survey import Survey
from water_core.water import Water
from water_core.water_priors import WaterPriors, create_dry_surface
from water_sfm.adjustment import covariance
from water_sfm.adjustment.block import FIXED_SIGMA, NO_WATER, WATER_ROW, Block
from water_sfm.adjustment.bundle import adjust_block, reject_outliers
from water_sfm.adjustment.priors import add_control_points, has_only_consumer_gnss, reweight_antennas
from water_sfm.flight import level, patches, reconcile, shoreline, validation
from water_sfm.flight.initial import InitialAlignment
from water_sfm.matching.incremental import drop_unaligned_photos
from water_sfm.tracks import Mask, Tracks

_MIN_OBSERVATIONS, _WEIR_RADIUS_PX, _STAGE, _STEP_COUNT = 8, 25, "Adjusting through the water", 5


def _get_max_level_sigma_m(block: Block) -> float:
    """The largest sigma of a level that counts as determined. The bed moves by a third of it."""
    return max(0.1, block.pixel_m)


@dataclass(frozen=True)
class _WaterFinder:
    reader: PhotoReader
    cache: DownscaledPhotoCache
    priors: WaterPriors
    progress: Progress

    def remeasure_tracks(self, block: Block, stage: str) -> Block:
        """By patch matching. A point with no planar patch, as in a tree, keeps its track."""
        tracks, is_measured = patches.measure_tracks(block, self.cache, stage, self.progress)
        tracks += block.tracks.select_points(~is_measured)
        order = np.argsort(~is_measured, kind="stable")
        block = block.set_points(tracks, block.points_m[order], block.is_floodable[order])
        return reject_outliers(reweight_antennas(adjust_block(block, 5, 1e-2)))

    def _get_given_wet_mask(self, block: Block) -> Mask | None:
        """The points that the user's masks or polygon put under water; None if there are neither."""
        survey, tracks, polygon = block.initial_survey, block.tracks, self.priors.polygon
        if not survey.photos[0].mask:
            return None if polygon is None else polygon.contains_points(*block.points_m.T[:2])
        votes, groups = np.zeros(len(tracks.pixels)), tracks.group_by_photo(len(survey.photos))

        def sample_mask(index: int) -> None:
            photo, lens = survey.photos[index], survey.get_lens(survey.photos[index])
            assert photo.mask is not None
            column, row = tracks.pixels[groups[index]].astype(np.int64).clip(0, [lens.width - 1, lens.height - 1]).T
            votes[groups[index]] = self.reader.read_mask(photo.mask, lens)[row, column]

        list(map_in_threads(sample_mask, range(len(groups)), max_workers=8))
        return tracks.sum_by_point(votes) > tracks.track_lengths / 2

    def set_fixed_surface(self, block: Block, water: Water) -> Block:
        if water.get_depth_m(block.poses[:, :3, 3]).max() >= 0:
            remedy = "give its level in the photos' own heights"
            raise SurveyError(self.priors.error_source, "the water lies above a camera", remedy)
        return block.set_water_surface(water, block.is_floodable).fix_parameters(WATER_ROW)

    def adjust_under_surface(self, block: Block, water: Water) -> Block:
        if (is_wet := self._get_given_wet_mask(block)) is not None:
            return adjust_block(self.set_fixed_surface(replace(block, is_floodable=is_wet), water), 4, 1e-2)
        block = adjust_block(self.set_fixed_surface(block, water), 4, 1e-2)
        # The water is given, so only the basins that are significantly dry are excluded.
        return block.set_floodable_mask(level.classify_basins(block)[1] >= 0)

    def estimate_from_refraction(self, dry_block: Block) -> tuple[Block | None, bool]:
        """The block under the water that refraction shows, if any; and whether it determines the level."""
        self.progress("Finding the water's level", 0, None)
        priors, is_wet = self.priors, self._get_given_wet_mask(dry_block)
        if priors.no_water or priors.base_surface.refractive_index == 1 or (is_wet is not None and not is_wet.any()):
            return None, False
        block, is_significant = level.estimate_level_from_refraction(dry_block, priors.base_surface, is_wet)
        if block is None:
            return None, False
        block = self.remeasure_tracks(block, "Measuring tie points under water")
        self.progress(_STAGE, 0, _STEP_COUNT)
        sigma_m = covariance.estimate_uncertainty(block, FIXED_SIGMA).level_m
        water = replace(block.initial_water, source="refraction in the photos", sigma_m=sigma_m)
        block = replace(block, initial_water=water)
        if not is_significant or sigma_m > _get_max_level_sigma_m(block):
            return block, False
        step_m, tide_m = level.estimate_step_and_tide_m(block)
        if max(step_m, tide_m) > 1.5 * _get_max_level_sigma_m(block):
            change = f"steps by {step_m:.1f} m" if step_m > tide_m else f"moves during the flight by {tide_m:.1f} m"
            remedy = "give `water_points` along both banks, or `tide`"
            raise SurveyError(priors.error_source, f"the photos show water that {change} or more", remedy)
        return block, True

    def estimate_from_shoreline(self, block: Block, tracks: Tracks) -> tuple[shoreline.Shoreline | None, bool]:
        """The shoreline, if it determines the level; and whether the photos appear to show water."""
        surface = self.priors.base_surface
        full_block = reject_outliers(block.set_water_surface(NO_WATER).triangulate_tracks(tracks))
        datum = Water(0.0, curvature_per_m=surface.curvature_per_m)
        if (is_wet := self._get_given_wet_mask(full_block)) is None:
            shore, shows_water = shoreline.estimate_level_from_open_water(full_block, datum, self.cache)
        else:
            shore, shows_water = shoreline.estimate_level_from_outline(full_block, datum, is_wet), bool(is_wet.any())
        is_level = not surface.offset_grid and not any(surface.slope)  # One height cannot define any other surface.
        return shore if shore and is_level and shore.sigma_m < 3 * _get_max_level_sigma_m(block) else None, shows_water


def _matches_refraction(shore: shoreline.Shoreline, block: Block, refracted: Block) -> bool:
    """Whether a shoreline of `block` is at the level of `refracted`. An edge of weed or gravel is not."""
    surface = Water(shore.level_m, curvature_per_m=refracted.water.curvature_per_m)
    points_m, refracted_m = (item.set_water_surface(NO_WATER).points_m for item in (block, refracted))
    offset_m = np.median(surface.get_depth_m(points_m)) - np.median(refracted.water.get_depth_m(refracted_m))
    return bool(abs(offset_m) < 3 * np.hypot(shore.sigma_m, refracted.water.sigma_m))


def _label_media(block: Block, shore: shoreline.Shoreline | None) -> MediumLabels:
    ground_m = block.points_m[block.tracks.is_long]
    if shore:
        return MediumLabels(shore.wet_xy_m, np.ones(len(shore.wet_xy_m)), ground_m)
    labels = np.zeros(len(block.tracks)) if block.initial_survey.photos[0].mask else level.classify_basins(block)[1]
    return MediumLabels(block.points_m[labels != 0, :2], labels[labels != 0], ground_m)


def align_through_water(
    initial: InitialAlignment,
    cache: DownscaledPhotoCache,
    priors: WaterPriors,
    error_source: Path,
    progress: Progress,
    reader: PhotoReader,
) -> tuple[Survey, MediumLabels]:
    """The survey with its final poses and water, and its tie points' wet or dry labels."""
    block, poses_given, given = initial.block, initial.poses_given, priors.given_surface
    finder, fallback = _WaterFinder(reader, cache, priors, progress), priors.get_fallback_surface(block.initial_survey)
    x_m, y_m, _ = block.points_m.T
    # A point near a weir is seen through both of its levels, and through the fall between them.
    is_at_weir = priors.base_surface.is_near_fall(x_m, y_m, _WEIR_RADIUS_PX * block.pixel_m)
    block = finder.remeasure_tracks(block.select_points(~is_at_weir), "Measuring tie points")
    refracted, has_level = finder.estimate_from_refraction(block)
    progress(_STAGE, 1, _STEP_COUNT)
    block = refracted if refracted and has_level else block
    block = reweight_antennas(adjust_block(add_control_points(block), 10, 1e-3))
    progress(_STAGE, 2, _STEP_COUNT)
    if fallback and not has_only_consumer_gnss(block, poses_given):
        if not has_level:
            block = finder.adjust_under_surface(block, fallback)
        elif given:
            block = reconcile.add_level_prior(block, given)
    block, fixed_lenses = covariance.fix_undetermined_focal_lengths(block)
    block = converged = covariance.fix_insignificant_parameters(reweight_antennas(adjust_block(block, 8, 1e-3)))
    progress(_STAGE, 3, _STEP_COUNT)
    if not (is_adjusted := not poses_given or validation.improves_held_out_error(block)):
        block = adjust_block(validation.restore_given_poses(block))
    progress(_STAGE, 4, _STEP_COUNT)
    is_consumer = has_only_consumer_gnss(converged, poses_given)
    needs_focal = len(fixed_lenses) == len(block.initial_survey.lenses) and not is_consumer
    shore, shows_water = None, False
    if not has_level and not priors.no_water and (fallback is None or needs_focal or is_consumer):
        shore, shows_water = finder.estimate_from_shoreline(block, initial.tracks)
        shore = shore if shore and (refracted is None or _matches_refraction(shore, block, refracted)) else None
    if shore:
        # Refraction that is too weak to measure is too weak to have biased the poses.
        water = replace(priors.base_surface, level_m=shore.level_m, source="the shoreline", sigma_m=shore.sigma_m)
        block = block.set_water_surface(water).fix_parameters(WATER_ROW)
    if has_level or shore:
        if needs_focal and given and (calibrated := reconcile.calibrate_focal_from_level(block, given)):
            block, is_adjusted = calibrated, True
        block, water = reconcile.resolve_water_surface(block, priors, poses_given)
    elif fallback:
        caveat = ", so it must be in the photos' own GPS heights" if is_consumer else ""
        block = finder.set_fixed_surface(block, water := fallback)
        block = block.add_notes(f"The photos cannot confirm the water level{caveat}.")
    elif shows_water or refracted:
        remedy = "give `water_level` or `water_points`, or `no_water` if there is none"
        raise SurveyError(error_source, "the photos seem to show water, but not its level", remedy)
    else:
        water = create_dry_surface(block.points_m, block.poses[:, :3, 3])
    survey = replace(validation.summarize_alignment(block, converged, is_adjusted, poses_given), water=water)
    # A photo with too few observations has not followed the adjustment of the others.
    is_aligned = np.bincount(block.tracks.photo_index, minlength=len(block.poses)) >= _MIN_OBSERVATIONS * is_adjusted
    return drop_unaligned_photos(survey, np.flatnonzero(is_aligned).tolist()), _label_media(block, shore)
