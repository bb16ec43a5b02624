"""Whether the adjusted poses replace the given ones, and the statistics that are reported for them."""

from dataclasses import replace

import numpy as np

from water_core.errors import SurveyError
from water_core.survey import Alignment, MarkerError, Survey
from water_sfm.adjustment.block import FIXED_SIGMA, LENS_SIGMAS, LEVER_ARM, WATER_ROW, Block
from water_sfm.adjustment.bundle import adjust_block, compute_point_costs
from water_sfm.adjustment.covariance import estimate_uncertainty
from water_sfm.adjustment.priors import compute_marker_errors, has_only_consumer_gnss

_HOLD_OUT_STRIDE, _MIN_IMPROVEMENT = 5, 0.05
_CALIBRATED_FOCAL_SIGMA = 0.005  # The relative sigma of a given focal length that the block cannot determine.
_CONSUMER_GNSS_BIAS_M = (3.0, 10.0)  # In plan and in height: the error that all the positions of a flight share.


def restore_given_poses(block: Block) -> Block:
    """Reset and fix every parameter but the water's, and drop the control points."""
    rows = np.delete(np.arange(len(block.prior_sigma)), WATER_ROW)
    return block.fix_parameters(rows).set_offsets(rows, 0).select_points(~block.is_control)


def improves_held_out_error(block: Block) -> bool:
    """Whether poses adjusted to most points fit the rest, or the control, significantly better than the given do."""
    is_held_out = (np.arange(len(block.tracks)) % _HOLD_OUT_STRIDE == 0) & ~block.is_control
    trained, held_out = adjust_block(block.select_points(~is_held_out), 3), block.select_points(is_held_out)
    adjusted = replace(held_out, initial_survey=trained.survey, initial_water=trained.water)
    adjusted = adjust_block(adjusted.set_offsets(..., 0).fix_parameters(...), 3)
    given_costs = compute_point_costs(adjusted, adjust_block(restore_given_poses(held_out), 5).errors_px)
    gains = given_costs - compute_point_costs(adjusted, adjusted.errors_px)
    if gains.sum() > max(3 * np.linalg.norm(gains), _MIN_IMPROVEMENT * given_costs.sum()):
        return True
    errors = map(compute_marker_errors, (block, restore_given_poses(block)))
    adjusted_m, given_m = ([np.linalg.norm(e.error_m) for e in markers if not e.is_check] for markers in errors)
    return bool(adjusted_m) and bool(np.median(given_m) > 2 * np.median(adjusted_m) + block.pixel_m)


def _describe_marker_errors(errors: tuple[MarkerError, ...], tolerance_m: float) -> list[str]:
    notes = []
    for kind, is_check in (("control", False), ("check", True)):
        if errors_m := {e.name: float(np.linalg.norm(e.error_m)) for e in errors if e.is_check == is_check}:
            outliers = [f"{name} ({error_m:.2f} m)" for name, error_m in errors_m.items() if error_m > tolerance_m]
            if not is_check and 2 * len(outliers) >= len(errors_m):
                cause = f"the photos contradict {len(outliers)} of the {len(errors_m)} control points"
                raise SurveyError(", ".join(outliers[:3]), cause, "check their coordinates and their image positions")
            rms_m = np.sqrt(np.mean(np.square(list(errors_m.values()))))
            notes += [f"{len(errors_m)} {kind} points have an RMS error of {rms_m:.3f} m."]
            notes += [f"These {kind} points do not fit: {', '.join(outliers)}."] if outliers else []
    return notes


def summarize_alignment(block: Block, converged: Block, is_adjusted: bool, poses_given: bool) -> Survey:
    """The survey of `block`, with notes, and with the uncertainties of the full adjustment `converged`."""
    sigmas = estimate_uncertainty(converged, _CALIBRATED_FOCAL_SIGMA if poses_given else LENS_SIGMAS["f"])
    is_consumer, depth_sigma = has_only_consumer_gnss(converged, poses_given), sigmas.relative_depth_sigma
    plan_m, height_m = np.hypot([sigmas.plan_m, sigmas.height_m], _CONSUMER_GNSS_BIAS_M if is_consumer else 0).tolist()
    errors = compute_marker_errors(block)
    alignment = Alignment(is_adjusted, len(block.tracks), block.noise_px, plan_m, height_m, depth_sigma, errors)
    outcome = "The poses are adjusted through the water" if is_adjusted else "The given poses are kept"
    notes = [f"{outcome}: {len(block.tracks)} tie points fit to {block.noise_px:.2f} px."]
    has_fixed_focal = (block.prior_sigma[block.focal_index] <= FIXED_SIGMA).any()
    if is_adjusted and has_fixed_focal and depth_sigma > _CALIBRATED_FOCAL_SIGMA:
        notes += [f"The flight cannot determine the focal length, so it is fixed; depths may be {depth_sigma:.0%} off."]
    if is_consumer:
        notes += [
            f"Only consumer GPS georeferences the survey: it may be metres off, and its depths {depth_sigma:.0%}."
        ]
    if (lever_arm_m := np.linalg.norm(block.parameter_offsets[LEVER_ARM])) > 0:
        notes += [f"The GNSS antenna is taken to be {lever_arm_m:.2f} m to the side of the camera."]
    notes += _describe_marker_errors(errors, 0.05 + 3 * block.pixel_m)
    return replace(block.survey, alignment=alignment).add_notes(*notes)
