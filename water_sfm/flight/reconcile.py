"""Reconciliation of the given water surface with the one estimated from the photos."""

from dataclasses import replace

import numpy as np

from water_core.arrays import Float64
from water_core.errors import SurveyError
from water_core.water import Water
from water_core.water_priors import GAUGE_SIGMA_M, WaterPriors
from water_sfm.adjustment.block import LEVEL, SLOPE, Block, scale_focal_length
from water_sfm.adjustment.bundle import adjust_block
from water_sfm.adjustment.priors import has_only_consumer_gnss
from water_sfm.flight.initial import FOCAL_TOLERANCE

_GIVEN_TOLERANCE_M, _CANDIDATE_TOLERANCE_M = 0.15, 0.03
"""Beyond the estimated level's own uncertainty: for a given level, and for a plane of markers that may be control."""


def _compute_height_offsets_m(block: Block, water: Water) -> Float64:
    """The height of `water` above the block's own, at its submerged points or else at all."""
    points_m = block.points_m[block.is_submerged] if block.is_submerged.any() else block.points_m
    return water.get_depth_m(points_m) - block.water.get_depth_m(points_m)


def _add_estimated_slope(given: Water, block: Block) -> Water:
    """`given`, tilted about the submerged points' centroid by the block's significant slope."""
    if not (tilt := block.parameter_offsets[SLOPE]).any():
        return given
    level_m = given.level_m - float(tilt @ block.points_m[block.is_submerged, :2].mean(0))
    source = f"{given.source}, sloped as the photos show"
    return replace(given, level_m=level_m, slope=tuple((given.slope + tilt).tolist()), source=source)


def add_level_prior(block: Block, given: Water) -> Block:
    """Make the given level an observation, if it is within tolerance. It constrains the focal length."""
    if abs(np.median(_compute_height_offsets_m(block, given))) > _GIVEN_TOLERANCE_M:
        return block
    block = block.set_offsets(LEVEL, block.water.level_m - given.level_m)
    block = replace(block, initial_water=replace(block.initial_water, level_m=given.level_m))
    return block.set_prior_sigma(LEVEL, max(given.sigma_m, GAUGE_SIGMA_M))


def calibrate_focal_from_level(block: Block, given: Water) -> Block | None:
    """The block with the focal length that brings its water to `given`; None if that is insignificant or implausible.

    A nadir flight fits any focal length, and the distance to its ground scales in proportion. A tide table is
    not used, since it may have another zero.
    """
    offset_m, centres_m = float(np.median(_compute_height_offsets_m(block, given))), block.poses[:, :3, 3]
    change = offset_m / float(np.mean(block.water.get_depth_m(centres_m)))
    is_significant = abs(offset_m) >= _CANDIDATE_TOLERANCE_M + 2 * block.water.sigma_m
    if given.tide_m or not is_significant or abs(change) > FOCAL_TOLERANCE:
        return None
    lenses = tuple(scale_focal_length(lens, 1 + change) for lens in block.survey.lenses)
    water = replace(block.initial_water, level_m=block.initial_water.level_m + offset_m)
    points_m = block.points_m + (block.points_m - centres_m.mean(0)) * [0, 0, change]
    block = replace(block, initial_survey=replace(block.initial_survey, lenses=lenses), initial_water=water)
    block = replace(block, points_m=points_m).set_offsets(block.lens_rows, 0).fix_parameters(block.focal_index)
    note = f"The flight cannot determine the focal length, so it is changed by {change:+.1%} to meet the water level."
    return adjust_block(block, 5).add_notes(note)


def resolve_water_surface(block: Block, priors: WaterPriors, poses_given: bool) -> tuple[Block, Water]:
    """The block and its final surface, which is the user's unless the photos contradict it."""
    given = priors.given_surface
    if (water := _add_estimated_slope(given, block) if given else priors.candidate_surface) is None:
        return block, block.water
    offsets_m = _compute_height_offsets_m(block, water)
    if given and has_only_consumer_gnss(block, poses_given):
        shift_m = np.array([0, 0, np.median(offsets_m)])
        block = block.add_notes(f"The photos' heights are moved by {shift_m[2]:+.2f} m to meet the given water level.")
        block = replace(block, antennas=block.antennas._replace(mean_m=block.antennas.mean_m + shift_m))
        return block.translate_scene(shift_m), replace(water, sigma_m=block.water.sigma_m)
    offset_m = float(offsets_m[np.argsort(np.abs(offsets_m))[len(offsets_m) * 9 // 10]])
    if abs(offset_m) < (_GIVEN_TOLERANCE_M if given else _CANDIDATE_TOLERANCE_M) + 4 * block.water.sigma_m:
        return block, water
    if given and not water.tide_m:
        side = "lower" if offset_m > 0 else "higher"
        cause = f"the photos show the water {abs(offset_m):.2f} m {side} than {given.source} does"
        raise SurveyError(priors.error_source, cause, "check its height system, or leave it to the photos")
    cause = "The tide table has another zero" if given else "The markers are not on the waterline"
    return block.add_notes(f"{cause}: {offset_m:+.2f} m from the water in the photos, which is used."), block.water
