"""The bundle adjustment on synthetic observations."""

from dataclasses import replace

import numpy as np
import pytest

from tests.water_sfm.observations import (
    FLIGHT,
    SEA,
    adjust_without_water,
    make_block,
    make_true_survey,
    observe_points,
    observe_site,
)
from water_core.lens import project_direction
from water_core.survey import Marker, Observation
from water_core.water import Water
from water_core.water_priors import WaterPriors
from water_sfm.adjustment import covariance
from water_sfm.adjustment.block import FIXED_SIGMA, GNSS_ROW, LEVEL, SLOPE, scale_focal_length
from water_sfm.adjustment.bundle import Linearization, adjust_block
from water_sfm.adjustment.priors import add_control_points, compute_marker_errors, reweight_antennas
from water_sfm.flight.level import estimate_level_from_refraction
from water_sfm.flight.reconcile import calibrate_focal_from_level, resolve_water_surface
from water_sfm.flight.validation import improves_held_out_error, summarize_alignment
from water_sfm.similarity import make_affine, transform_poses

NO_WATER = Water(-50.0)


def adjust_through_water(dry_block):
    block, is_significant = estimate_level_from_refraction(dry_block, Water(0.0), None)
    assert is_significant
    block = reweight_antennas(adjust_block(add_control_points(block)))
    return covariance.fix_insignificant_parameters(reweight_antennas(adjust_block(block)))


@pytest.mark.parametrize("lens_count", [1, 2])
def test_jacobians_match_differences_of_the_whole_model(lens_count):
    survey, rng = make_true_survey(), np.random.default_rng(0)
    tracks = observe_site(survey)[0]
    photos = tuple(replace(photo, lens_index=index % lens_count) for index, photo in enumerate(survey.photos))
    survey = replace(survey, photos=photos, lenses=(FLIGHT.lens, scale_focal_length(FLIGHT.lens, 1.01))[:lens_count])
    block = make_block(survey, tracks, True, Water(0.1, (0.01, 0.0)))
    rows, by_parameter, by_point = block.compute_jacobians()
    step, point_step_m = (1e-7 * rng.normal(size=values.shape) for values in (block.parameter_offsets, block.points_m))
    predicted = np.matvec(by_parameter, step[rows]).sum(1) + np.matvec(by_point, point_step_m[tracks.point_index])
    actual = replace(block, parameter_offsets=step, points_m=block.points_m + point_step_m).errors_px - block.errors_px
    assert predicted == pytest.approx(actual, abs=1e-4 * np.abs(actual).max())


def test_the_noise_estimate_matches_the_added_noise():
    survey = make_true_survey()
    block = adjust_block(make_block(survey, observe_site(survey, noise_px=0.3)[0], True, SEA), 3)
    # The estimate is a little low: the redundancy ignores the cameras, and a robust fit lowers the median error.
    assert block.noise_px == pytest.approx(0.3, rel=0.1)


def test_changing_the_water_surface_preserves_the_apparent_positions():
    survey = make_true_survey()
    tracks, points_m = observe_site(survey, noise_px=0)
    dry_block, depths_m = make_block(survey, tracks, True), -points_m[:, 2].clip(None, 0)
    errors_m = (dry_block.set_water_surface(SEA).points_m - points_m)[depths_m > 1, 2]
    # The conversion is paraxial, and oblique rays make the bed appear shallower still.
    assert 0 < np.median(errors_m / depths_m[depths_m > 1]) < 0.15
    assert dry_block.set_water_surface(SEA).set_water_surface(NO_WATER).points_m == pytest.approx(dry_block.points_m)


def test_straight_ray_poses_put_the_bed_too_deep_and_the_adjustment_corrects_them():
    survey = make_true_survey(replace(FLIGHT, gps_sigma_m=0.01))
    tracks, points_m = observe_site(survey)
    biased = adjust_without_water(survey, tracks).survey
    assert np.median((make_block(biased, tracks, True, SEA).points_m - points_m)[points_m[:, 2] < -1, 2]) < -0.15
    pixels = tracks.pixels.copy()
    pixels[::23] += np.random.default_rng(1).normal(0, 8, pixels[::23].shape)
    block = adjust_through_water(adjust_without_water(biased, replace(tracks, pixels=pixels), poses_given=True))
    assert improves_held_out_error(block)
    assert np.median(np.abs(block.points_m - points_m)) < 0.01 and abs(block.water.level_m) < 0.03
    assert block.survey.lenses[0].fy == pytest.approx(FLIGHT.lens.fy, rel=1e-3)


def test_exact_poses_are_kept():
    survey = make_true_survey(replace(FLIGHT, gps_sigma_m=0.02))
    block = adjust_through_water(adjust_without_water(survey, observe_site(survey)[0], poses_given=True))
    assert not improves_held_out_error(block)
    assert block.survey.lenses == survey.lenses and block.water.slope == (0, 0)
    assert not block.parameter_offsets[GNSS_ROW].any()


def test_a_slope_and_a_lever_arm_are_estimated():
    survey = make_true_survey(replace(FLIGHT, gps_sigma_m=0.005, antenna_m=(0.05, -0.2, 0.0)))
    river = Water(0.2, (0.0, 0.006))
    block = adjust_through_water(adjust_without_water(survey, observe_site(survey, river)[0]))
    assert block.parameter_offsets[GNSS_ROW, :2] == pytest.approx([0.05, -0.2], abs=0.01)
    assert block.water.slope == pytest.approx(river.slope, abs=0.002)
    assert block.poses[:, :3, 3] == pytest.approx(survey.local_from_cameras[:, :3, 3], abs=0.02)


def test_dry_ground_shows_no_water():
    survey = make_true_survey(replace(FLIGHT, gps_sigma_m=0.02))
    block = adjust_without_water(survey, observe_site(survey, NO_WATER)[0])
    assert estimate_level_from_refraction(block, SEA, None) == (None, False)


def test_the_stated_uncertainty_of_the_level_covers_its_scatter():
    survey, z_scores = make_true_survey(), []
    for seed in range(8):
        block = make_block(survey, observe_site(survey, seed=seed)[0], True, SEA)
        block = adjust_block(reweight_antennas(block).set_prior_sigma(LEVEL, 10.0), 4)
        z_scores.append(block.water.level_m / covariance.estimate_uncertainty(block, FIXED_SIGMA).level_m)
    # Stated sigmas are twice the formal ones, which are those of white noise.
    assert 0.2 < np.sqrt(np.mean(np.square(z_scores))) < 1


def test_control_georeferences_a_block_with_consumer_gnss_and_a_blunder_is_named():
    survey = make_true_survey(replace(FLIGHT, gps_sigma_m=0.5, gps_bias_m=(3.0, -2.0, 25.0)))
    tracks, points_m = observe_site(survey)
    xy_m = np.array([[-9, -6], [-8, 6], [10, -5], [9, 6], [0, 0], [-4, 3], [3, -4.0]])
    targets_m = np.column_stack([xy_m, FLIGHT.site.sample_height_m(*xy_m.T)])
    marker_tracks, markers = observe_points(survey, targets_m, SEA, 0.3)[0], []
    targets_m[4, 2] += 1
    for index, target_m in enumerate(targets_m):
        rows = np.flatnonzero(marker_tracks.point_index == index)
        observations = tuple(Observation(marker_tracks.photo_index[row], *marker_tracks.pixels[row]) for row in rows)
        markers.append(Marker(f"t{index}", target_m, None, index > 4, observations))
    survey = transform_poses(replace(survey, markers=tuple(markers)), make_affine(np.eye(3), np.array([3, -2, 25])))
    block = adjust_through_water(adjust_without_water(survey, tracks))
    assert np.median(np.abs(block.points_m[: len(points_m)] - points_m)) < 0.015
    assert max(np.linalg.norm(error.error_m) for error in compute_marker_errors(block) if error.is_check) < 0.04
    result = summarize_alignment(block, block, True, False)
    assert any("do not fit: t4 (" in note for note in result.notes) and result.alignment.height_sigma_m < 0.05


def test_a_flat_nadir_flight_fixes_its_focal_length_until_a_gauge_determines_it():
    survey = make_true_survey(replace(FLIGHT, gps_sigma_m=0.01), is_nadir=True)
    tracks = observe_site(survey, NO_WATER)[0]

    def adjust_with_focal_scale(scale):
        block = make_block(replace(survey, lenses=(scale_focal_length(FLIGHT.lens, scale),)), tracks)
        block = reweight_antennas(adjust_block(block.fix_parameters(block.focal_index)))
        return covariance.fix_undetermined_focal_lengths(block)

    expected_m = adjust_with_focal_scale(1.0)[0].points_m
    block, fixed_lenses = adjust_with_focal_scale(1.02)
    assert fixed_lenses == [0] and covariance.estimate_uncertainty(block, 0.03).relative_depth_sigma > 0.02
    assert 18 - block.points_m[:, 2] == pytest.approx(1.02 * (18 - expected_m[:, 2]), abs=0.01)
    # A surface at -4 m, below all of these points, would have been displaced with them.
    block = calibrate_focal_from_level(block.set_water_surface(Water(18 - 1.02 * 22)), Water(-4.0))
    assert block.survey.lenses[0].fy == pytest.approx(FLIGHT.lens.fy, rel=1e-3)
    assert block.water.level_m == pytest.approx(-4)
    # Such a block determines its ground to 4 cm at best; the uncalibrated error is 38 cm.
    assert block.points_m == pytest.approx(expected_m, abs=0.05)


def test_the_uncertainty_of_the_level_is_twice_its_formal_sigma():
    """With the cameras fixed, the level relative to the ground is the level itself."""
    survey = make_true_survey()
    block = make_block(survey, observe_site(survey)[0], True, SEA).fix_parameters(...).set_prior_sigma(LEVEL, 10.0)
    block = adjust_block(block, 2)
    formal_sigma_m = np.sqrt(Linearization(block).compute_covariance(LEVEL).item())
    # Oblique rays move the bed more than the paraxial factor does, which adds about a tenth.
    assert covariance.estimate_uncertainty(block, FIXED_SIGMA).level_m / formal_sigma_m == pytest.approx(2.2, abs=0.25)


def test_a_scaled_focal_length_keeps_the_distortion_in_pixels():
    lens = replace(FLIGHT.lens, skew=0.5, k1=0.1, k2=-0.05, k3=0.02, k4=0.01, p1=0.003, p2=-0.002)
    pixel = project_direction(scale_focal_length(lens, 1.25), 0.5 / 1.25, -0.3 / 1.25)
    assert pixel == pytest.approx(project_direction(lens, 0.5, -0.3))


def test_an_estimated_slope_tilts_the_given_surface_about_the_submerged_points():
    survey = make_true_survey()
    block = make_block(survey, observe_site(survey)[0], True, SEA).set_offsets(SLOPE, [0.004, 0.0])
    water = resolve_water_surface(block, WaterPriors(SEA, "level", SEA), True)[1]
    x_m, y_m, _ = block.points_m[block.is_submerged].mean(0)
    assert abs(x_m) > 1 and water.slope == (0.004, 0) and water.get_height_m(x_m, y_m) == pytest.approx(0, abs=1e-9)
