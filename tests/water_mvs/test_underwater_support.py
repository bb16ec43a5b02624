"""Surface samples from cameras in the water."""

import tracemalloc
from copy import copy
from dataclasses import astuple, replace

import cv2
import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr

from tests.water_mvs.dives import RenderedDive, compute_errors_m
from water_core.optics import Optics
from water_core.photo_store import NO_DATA
from water_core.survey import Alignment, Bounds
from water_core.water import Water
from water_mvs.support.sampling import compute_bounds_m
from water_mvs.support.underwater import RangeView, warp_view


def compute_ranges_m(dive, samples):
    return cdist(samples.points_m, dive.poses[:, :3, 3]).min(1)


@pytest.mark.parametrize("stride", [1, 2])
def test_the_true_surface_is_supported_with_its_normals_and_restored_colours(dive, rendered_dive, stride):
    samples, is_near = rendered_dive.sample_surface(stride=stride), rendered_dive.range_m[8] < 6
    assert np.quantile(compute_errors_m(dive, samples.points_m), 0.99) < 0.01 and samples.views.min() >= 3
    distances_m, nearest = KDTree(samples.points_m).query(rendered_dive.to_points_m(rendered_dive.range_m)[8][is_near])
    assert (distances_m < 2 * rendered_dive.survey.bounds.pixel_m).mean() > 0.8
    assert np.median(np.abs(samples.rgb[nearest] - rendered_dive.frames[8].clear[is_near].astype(int))) < 8
    assert np.quantile(compute_errors_m(dive, samples.points_m + 0.05 * samples.normals), 0.1) > 0.04
    assert np.median(samples.normals[:, 2]) > 0.9


def test_an_upside_down_dive_gives_the_same_samples(dive, rendered_dive, dive_samples):
    upside_down = np.diag([1.0, -1, -1, 1])
    rotated = copy(rendered_dive)
    rotated.to_points_m = lambda range_m: rendered_dive.to_points_m(range_m) * [1, -1, -1]
    corners_m = np.sort(
        np.array([rendered_dive.survey.bounds.low_m, rendered_dive.survey.bounds.high_m]) * [1, -1, -1], 0
    )
    box = Bounds(*corners_m, rendered_dive.survey.bounds.pixel_m)
    store = replace(rendered_dive.store, local_from_cameras=upside_down @ dive.poses)
    ceiling = rotated.sample_surface(store=store, survey=replace(rendered_dive.survey, bounds=box))
    assert (
        len(ceiling.wet) == pytest.approx(len(dive_samples.wet), rel=0.01) and np.median(ceiling.normals[:, 2]) < -0.9
    )
    assert np.median(ceiling.uncertainty_m) == pytest.approx(np.median(dive_samples.uncertainty_m), rel=0.01)


def test_the_bounds_hold_on_a_wavy_surface_and_follow_its_errors(dive, rendered_dive, dive_samples):
    samples = rendered_dive.sample_surface(rendered_dive.perturb_ranges_m(0.02))
    errors_m = compute_errors_m(dive, samples.points_m)
    assert len(errors_m) > 0.6 * len(dive_samples.wet) and (errors_m < samples.uncertainty_m).mean() > 0.95
    # Normal errors would give a ratio of 3. The factors allow for trained surfaces, whose errors have longer tails.
    assert np.median(samples.uncertainty_m) < 8 * np.median(errors_m)
    assert spearmanr(errors_m, samples.uncertainty_m)[0] > 0.4


def test_a_false_surface_is_not_delivered(dive, rendered_dive, dive_samples):
    # A horizontal plane, such as a model fits to the veiling light. Every photo hits it at the same height.
    plane_m = np.quantile(dive_samples.points_m[:, 2], 0.9) + 0.6
    to_plane_m = (plane_m - dive.poses[:, 2, 3, None, None]) / rendered_dive.directions[..., 2]
    samples = rendered_dive.sample_surface(np.where(to_plane_m > 0, to_plane_m, np.nan))
    assert (compute_errors_m(dive, samples.points_m) > 0.3).sum() < 0.002 * len(dive_samples.wet)


def test_veiled_ground_is_not_delivered_even_where_the_surface_is_right(dive, dive_samples):
    turbid = replace(dive, optics=Optics((0.6,) * 3, (0.6,) * 3, (0.1, 0.2, 0.2)), noise=1.5)
    # From 8 m on, under 1 % of the bed's contrast is left: less than the noise of four pixels together.
    assert (
        3 < compute_ranges_m(dive, RenderedDive(turbid).sample_surface()).max() < 8
        and (compute_ranges_m(dive, dive_samples) > 8).sum() > 500
    )


def test_blurred_photos_are_verified_at_a_coarser_scale(dive, rendered_dive, dive_samples):
    store, rng = replace(rendered_dive.store, pixels=rendered_dive.store.pixels.copy()), np.random.default_rng(0)
    for image in map(store.get_image, range(len(store))):
        image[..., :3] = rng.normal(cv2.GaussianBlur(image, (0, 0), 2.0)[..., :3], 2.5).clip(0, 255)
    assert (compute_ranges_m(dive, rendered_dive.sample_surface(store=store)) < 4).sum() > 0.5 * (
        compute_ranges_m(dive, dive_samples) < 4
    ).sum()


@pytest.mark.parametrize("missing", ["texture", "data", "hits"])
def test_there_is_no_support_without_texture_data_or_hits(rendered_dive, missing):
    pixels = rendered_dive.store.pixels.copy()
    if missing == "texture":
        pixels[:, :3] = np.random.default_rng(0).normal(100, 2, (len(pixels), 3))
    if missing == "data":
        pixels[rendered_dive.store.pixel_offsets[2] :, 3] = NO_DATA
    range_m = rendered_dive.range_m * (np.nan if missing == "hits" else 1)
    assert not len(rendered_dive.sample_surface(range_m, 2, replace(rendered_dive.store, pixels=pixels)).wet)


def test_a_huge_box_costs_no_memory(rendered_dive):
    survey = replace(rendered_dive.survey, bounds=Bounds((-2000.0,) * 3, (2000.0,) * 3, 0.04))
    tracemalloc.start()
    samples = rendered_dive.sample_surface(stride=2, survey=survey)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(samples.wet) > 5000 and peak < 50e6


def test_the_warp_derivative_matches_a_finite_difference(rendered_dive):
    views = []
    for index in (8, 9):
        camera, image = (
            rendered_dive.store.get_camera(index),
            cv2.GaussianBlur(rendered_dive.store.get_image(index), (0, 0), 2.0),
        )
        views.append(
            RangeView(
                camera, np.float32(rendered_dive.range_m[index, ..., None] * rendered_dive.directions[index]), image, 1
            )
        )
    reference, source = views
    _, slope, offset = warp_view(source, reference)
    nearer, further = (
        warp_view(source, reference._replace(rays_m=reference.rays_m * scale))[0] for scale in (0.98, 1.02)
    )
    is_valid = np.isfinite(slope + nearer + further)
    assert np.polyfit(slope[is_valid], (further - nearer)[is_valid] / 0.04, 1)[0] == pytest.approx(1, abs=0.15)
    assert np.nanmedian(np.abs(offset)) < 1e-3


def test_a_dive_adds_the_datum_the_scale_and_the_level_to_its_bounds(rendered_dive):
    survey = replace(
        rendered_dive.survey, water=Water(9.0, sigma_m=0.12), alignment=Alignment(True, 9, 0.3, 2.0, 0.02, 0.02)
    )
    points_m = np.array([[0, 0, survey.local_from_cameras[:, 2, 3].mean() - 2]])
    bounds_m = compute_bounds_m(0.04, points_m, True, None, survey)
    assert bounds_m[:, 0] / 1.96 == pytest.approx([0.06, np.hypot(0.06, 0.12)])


def test_the_bounds_scale_with_the_unit_of_length(rendered_dive, dive_samples):
    poses, scaled = rendered_dive.dive.poses.copy(), copy(rendered_dive)
    poses[:, :3, 3] *= 4
    scaled.to_points_m = lambda range_m: 4 * rendered_dive.to_points_m(range_m)
    survey = replace(
        rendered_dive.survey, bounds=Bounds(*(np.multiply(4, v) for v in astuple(rendered_dive.survey.bounds)))
    )
    samples = scaled.sample_surface(store=replace(rendered_dive.store, local_from_cameras=poses), survey=survey)
    assert np.median(samples.uncertainty_m) == pytest.approx(4 * np.median(dive_samples.uncertainty_m), rel=0.01)
