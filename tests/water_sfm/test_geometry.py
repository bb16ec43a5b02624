"""Triangulation, pair selection and similarity fits, against known values."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.water_sfm.observations import FLIGHT, SEA, make_true_survey, observe_site
from water_core.camera import Camera
from water_core.frames import transform_points
from water_core.survey import Marker, Observation
from water_sfm.adjustment.block import scale_focal_length
from water_sfm.markers import compute_reprojection_errors_px, triangulate_marker
from water_sfm.matching.matcher import find_neighbour_pairs
from water_sfm.similarity import fit_poses_to_positions, fit_similarity, make_affine, replace_poses
from water_sfm.tracks import Tracks, intersect_rays, triangulate_tracks

SIMILARITY = make_affine(2.5 * Rotation.from_rotvec([0.4, -1.0, 2.0]).as_matrix(), np.array([30.0, -7.0, 12.0]))


def test_two_rays_give_their_intersection_and_their_angle():
    directions = np.array([[np.sin(0.05), 0, -np.cos(0.05)], [-np.sin(0.05), 0, -np.cos(0.05)]])
    points_m, parallax_rad = intersect_rays(np.zeros(2, int), [1, 2, 3] - 20 * directions, directions)
    assert points_m[0] == pytest.approx([1, 2, 3]) and parallax_rad[0] == pytest.approx(0.1, rel=1e-3)


def test_refracted_rays_intersect_at_the_submerged_points():
    survey = make_true_survey()
    tracks, expected_m = observe_site(survey, noise_px=0)
    assert expected_m[:, 2].min() < -1
    assert triangulate_tracks(survey, tracks, SEA)[0] == pytest.approx(expected_m, abs=1e-5)
    assert triangulate_tracks(survey, tracks, SEA, False)[0] == pytest.approx(triangulate_tracks(survey, tracks)[0])


def test_each_observation_uses_its_own_lens():
    survey = make_true_survey()
    photos = survey.photos[0], replace(survey.photos[1], lens_index=1)
    survey = replace(survey, photos=photos, lenses=(FLIGHT.lens, scale_focal_length(FLIGHT.lens, 1.2)))
    expected_m = survey.local_from_cameras[:, :3, 3].mean(0) * [1, 1, 0]
    pixels = np.array([Camera.from_survey(survey, index).project_points(expected_m).pixels for index in range(2)])
    points_m = triangulate_tracks(survey, Tracks(np.zeros(2, int), np.arange(2), pixels))[0]
    assert points_m[0] == pytest.approx(expected_m, abs=1e-5)


def test_a_marker_minimizes_angles_so_a_distant_camera_takes_the_error():
    centres_m = np.array([[-2.0, 0, 10], [2, 0, 10], [0, 0, 300]])
    poses = np.array([make_affine(np.diag([1.0, -1, -1]), centre_m) for centre_m in centres_m])
    survey = replace_poses(make_true_survey().select_photos(range(3)), poses)
    pixels = Camera.from_survey(survey, np.arange(3)).project_points(np.zeros(3)).pixels
    pixels[2, 1] += 2
    marker = Marker("m", None, observations=tuple(Observation(index, *pixel) for index, pixel in enumerate(pixels)))
    point_m = triangulate_marker(survey, marker)
    assert compute_reprojection_errors_px(survey, marker, point_m) == pytest.approx([0, 0, 2], abs=0.05)
    assert triangulate_marker(survey, replace(marker, observations=marker.observations[:1] * 2)) is None


def test_a_similarity_ignores_outliers():
    source = np.random.default_rng(0).normal(0, 10, (12, 3))
    target_m = transform_points(SIMILARITY, source)
    target_m[:3] += 5
    matrix, note = fit_similarity(source, target_m, Path("gcp_list.txt"), "control points")
    assert matrix == pytest.approx(SIMILARITY) and "9 of 12 control points" in note


def test_the_vertical_sets_the_roll_of_collinear_positions():
    poses = np.tile(np.eye(4), (10, 1, 1))
    poses[:, :3, 3] = np.outer(np.arange(10), [1, 2, 0.5])
    measured_m = transform_points(SIMILARITY, poses[:, :3, 3])
    measured_m[2], measured_m[7] = np.nan, 500
    assert fit_poses_to_positions(poses, measured_m, -SIMILARITY[2, :3] / 2.5) == pytest.approx(SIMILARITY, abs=1e-6)


def test_the_pair_count_is_linear_and_distant_flight_lines_are_connected():
    positions_m = np.array([(2.0 * station, 25.0 * line) for line in range(10) for station in range(100)])
    pairs = find_neighbour_pairs(positions_m, 5)
    assert len(pairs) < 6 * len(positions_m)
    assert {a for a, b in pairs if b // 100 == a // 100 + 1} >= set(range(900))


def test_a_repeated_fix_counts_once():
    poses = np.tile(np.eye(4), (20, 1, 1))
    poses[:, :3, 3] = np.random.default_rng(0).uniform(-5, 5, (20, 3))
    measured_m = (SIMILARITY @ poses)[:, :3, 3]
    measured_m[7:] = measured_m[7]
    assert fit_poses_to_positions(poses, measured_m, -SIMILARITY[2, :3] / 2.5) == pytest.approx(SIMILARITY, abs=1e-6)
