"""Sampling, support and uncertainty, from rays cast at a simulated site or at a perturbed copy of it."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr

from data_adapters.simulator.flight import Flight
from data_adapters.simulator.ground import Box
from data_adapters.simulator.site import Site
from water_core.lens import compute_pixel_directions
from water_core.photo_store import LAND, NO_DATA, WATER, PhotoStore
from water_core.surface_samples import PhotoHits
from water_core.survey import Alignment, Bounds, Survey
from water_core.water import Water
from water_mvs.support.neighbours import build_point_index, fit_planes, sum_neighbours
from water_mvs.support.open_water import add_open_water_samples
from water_mvs.support.sampling import compute_bounds_m, sample_surface
from water_mvs.support.voxels import VoxelSums

FLIGHT = Flight(Site(seed=4, size_m=7.0), height_m=11.0, lines=3, photos_per_line=4, width=288)
FALSE_BOX = Box((-3.5, 2.5, -2.6), (0.9, 0.9, 1.2))
WATER_SURFACE = Water(0.0).specify_refractive_index(1.34, "given")


@dataclass(frozen=True)
class PerturbedSite(Site):
    """The site with the errors of a trained model."""

    amplitude_m: float = 0.0
    false_boxes: tuple = ()

    @cached_property
    def heights_m(self):
        return Site.heights_m.func(self) + self.amplitude_m * self._generate_noise(99, 3.0)

    @cached_property
    def boxes(self):
        return FLIGHT.site.boxes + self.false_boxes if self.structures else ()


def render_photos(flight):
    indices = range(flight.photo_count)
    store = PhotoStore.allocate_pixels([flight.lens] * len(indices), flight.compute_poses(), indices)
    for index, (rgb, is_wet) in enumerate(map(flight.render_photo, indices)):
        store.get_image(index)[:] = np.dstack([rgb, LAND + is_wet])
    return store


@cache
def intersect_site(site):
    """For each photo of `FLIGHT`, the points that every second ray hits, and whether they are submerged."""
    results = []
    for pose in FLIGHT.compute_poses():
        directions = compute_pixel_directions(FLIGHT.lens)[1::2, 1::2] @ pose[:3, :3].T
        origins_m = np.broadcast_to(pose[:3, 3], directions.shape)
        rays, distance_m = WATER_SURFACE.kink_rays(origins_m, directions), site.intersect_rays(origins_m, directions)[0]
        is_wet = distance_m > rays.surface_distance[..., 0]
        entry_m = rays.get_points(rays.surface_distance)[is_wet]
        water_path_m = site.intersect_rays(entry_m, rays.water_directions[is_wet])[0]
        distance_m[is_wet] = rays.surface_distance[is_wet, 0] + water_path_m
        results.append((rays.get_points(distance_m[..., None]), is_wet))
    return results


def sample_site(store, site=FLIGHT.site):
    """The samples of a model whose surface is `site`."""
    hits = (
        PhotoHits(np.dstack([points_m, store.get_image(index)[1::2, 1::2, :3] / 255, is_wet]).astype(np.float32), 2)
        for index, (points_m, is_wet) in enumerate(intersect_site(site))
    )
    bounds = Bounds((-14.0, -14.0, -20.0), (14.0, 14.0, 5.0), FLIGHT.height_m / FLIGHT.lens.fy)
    return sample_surface(hits, store, WATER_SURFACE, Survey(FLIGHT.frames, (), (), (), WATER_SURFACE, bounds))


@pytest.fixture(scope="module")
def store():
    return render_photos(FLIGHT)


@pytest.fixture(scope="module")
def exact(store):
    return sample_site(store)


def invalidate_photos(store, indices):
    store = replace(store, pixels=store.pixels.copy())
    for index in indices:
        store.get_image(index)[..., 3] = NO_DATA
    return store


def crop_to_flight(samples):
    return samples.select_rows((np.abs(samples.points_m[:, :2]) < [6, 4]).all(1))


def test_the_true_surface_is_supported_evenly_with_its_normals_and_media(exact):
    # Beside an edge the photos show different things, so some true ground is lost there.
    samples, site = crop_to_flight(exact), FLIGHT.site
    is_open = np.min([box.compute_distance_m(samples.points_m) for box in site.boxes], 0) > 1.2
    assert np.isfinite(samples.uncertainty_m)[is_open].mean() > 0.93
    points_m, normals, _, is_wet, *_ = samples.select_supported()
    assert np.quantile(np.abs(site.compute_distance_m(points_m)), 0.95) < 0.005
    assert np.median(KDTree(points_m).query(points_m, 3)[0][:, 2]) == pytest.approx(0.1, abs=0.015)
    assert (is_wet == (points_m[:, 2] < 0))[np.abs(points_m[:, 2]) > 0.05].all()
    steps_m = site.compute_distance_m(points_m + 0.05 * normals) - site.compute_distance_m(points_m)
    assert np.quantile(steps_m, 0.05) > 0.045
    on_wreck, on_jetty = (np.abs(box.compute_distance_m(points_m)) < 0.02 for box in site.boxes)
    assert (on_wreck & (np.abs(normals[:, 2]) < 0.3)).sum() > 100 and on_jetty.sum() > 600


def test_fewer_views_widen_the_bounds_and_two_give_no_support(store, exact):
    supported = exact.select_supported()
    halved = crop_to_flight(sample_site(invalidate_photos(store, range(0, 12, 2))).select_supported())
    nearest = KDTree(supported.points_m).query(halved.points_m)[1]
    assert np.median(halved.uncertainty_m / supported.uncertainty_m[nearest]) > 2**0.5
    assert (exact.views == 2).sum() > 1000 and supported.views.min() == 3


def test_a_displaced_surface_gets_wider_bounds_or_no_support(store):
    samples = crop_to_flight(sample_site(store, PerturbedSite(4, 7.0, amplitude_m=0.3)))
    errors_m, is_supported = (
        np.abs(FLIGHT.site.compute_distance_m(samples.points_m)),
        np.isfinite(samples.uncertainty_m),
    )
    assert (errors_m > 0.25).mean() > 0.05 and is_supported[errors_m > 0.25].mean() < 0.2
    assert is_supported[errors_m < 0.03].mean() > 0.8 and (errors_m < samples.uncertainty_m)[is_supported].mean() > 0.9
    assert spearmanr(errors_m[is_supported], samples.uncertainty_m[is_supported])[0] > 0.4


def test_a_false_wall_loses_support_and_the_ground_beside_it_does_not(store):
    samples = sample_site(store, PerturbedSite(4, 7.0, false_boxes=(FALSE_BOX,)))
    distance_m, is_supported = FALSE_BOX.compute_distance_m(samples.points_m), np.isfinite(samples.uncertainty_m)
    is_false = (distance_m < 0.02) & (FLIGHT.site.compute_distance_m(samples.points_m) > 0.25)
    assert is_false.sum() > 500 and is_supported[is_false].mean() < 0.03
    assert is_supported[(distance_m > 0.5) & (distance_m < 1)].mean() > 0.8


def test_a_bed_too_deep_to_see_gets_no_depth():
    flight = replace(FLIGHT, site=Site(4, 7.0, 5.0, structures=False), attenuation_per_m=(1.2, 0.9, 1.0))
    samples = crop_to_flight(sample_site(render_photos(flight), flight.site))
    depth_m, is_supported = -samples.points_m[:, 2], np.isfinite(samples.uncertainty_m)
    assert (depth_m > 3.5).sum() > 1000 and not is_supported[depth_m > 3.5].any()
    assert is_supported[depth_m < 0.7].mean() > 0.95


def test_open_water_fills_a_gap_in_the_water_but_not_one_on_land(store, exact):
    gaps_m = np.array([[-4.0, 2.5], [8.0, 0.0]])
    assert (np.sign(FLIGHT.site.sample_height_m(*gaps_m.T)) == [-1, 1]).all()
    samples = exact.select_rows(KDTree(gaps_m).query(exact.points_m[:, :2])[0] > 0.8)
    all_water = replace(store, pixels=store.pixels.copy())
    all_water.pixels[:, 3] = WATER
    bounds = Bounds((-6.0, -4.0, -20.0), (10.0, 4.0, 5.0), FLIGHT.height_m / FLIGHT.lens.fy)
    added = add_open_water_samples(samples, all_water, Water(0.0), bounds).select_rows(np.s_[len(samples.wet) :])
    in_water, on_land = (np.linalg.norm(added.points_m[:, :2] - gap_m, axis=1) < 0.6 for gap_m in gaps_m)
    assert in_water.sum() * (2 * bounds.pixel_m) ** 2 == pytest.approx(np.pi * 0.6**2, rel=0.05) and not on_land.any()
    assert added.wet.all() and not added.points_m[:, 2].any() and np.isinf(added.depth_uncertainty_m).all()


def test_rejected_pixels_give_no_support(store):
    assert not len(sample_site(invalidate_photos(store, range(2, 12))).select_supported().wet)


def test_the_level_moves_depths_most_and_the_datum_moves_only_heights():
    def compute_sigmas_m(depth_m, water, alignment=None):
        survey = Survey(FLIGHT.frames, (), (), alignment=alignment)
        return compute_bounds_m(0.0, np.array([[0, 0, -depth_m]]), True, water, survey)[:, 0] / 1.96

    assert compute_sigmas_m(0.0, replace(WATER_SURFACE, sigma_m=0.1)) == pytest.approx([0, 0])
    assert compute_sigmas_m(1e-9, replace(WATER_SURFACE, sigma_m=0.1)) == pytest.approx([0.034, 0.134])
    assert compute_sigmas_m(5.0, WATER_SURFACE, Alignment(True, 9, 0.3, 2.0, 3.0, 0.02)) == pytest.approx(
        [3, 0.1], 2e-3
    )
    assert compute_sigmas_m(13.4, WATER_SURFACE) == pytest.approx([0.01, 0.01])
    assert compute_sigmas_m(13.4, Water(0.0)) == pytest.approx([0.03, 0.03])


@pytest.mark.parametrize("seed", range(3))
def test_neighbour_sums_agree_with_brute_force(seed):
    rng = np.random.default_rng(seed)
    axes = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    index, _ = build_point_index(rng.uniform(-1, 1, (900, 2)) @ axes[1:], np.full(3, -2.0), 0.1)
    normals, roughness_m = fit_planes(index, np.tile(axes[0] + 0.5 * axes[1], (900, 1)))
    assert np.median(normals @ axes[0]) > 0.9999 and np.median(roughness_m) < 1e-3
    values, distances_m = rng.random((900, 2), np.float32), cdist(index.points_m, index.points_m)
    is_nearby = cdist(index.cell_indices, index.cell_indices, "chebyshev") <= 3
    weights = (1 - (distances_m / 0.37) ** 2).clip(0) * (2 * normals @ normals.T - 1).clip(0) * is_nearby
    assert sum_neighbours(index, normals, values, 3) == pytest.approx(weights @ values, rel=1e-4)


def test_voxel_means_agree_with_brute_force_despite_hash_collisions():
    rng = np.random.default_rng(0)
    rows, weights = rng.uniform(-2, 2, (3000, 4)), rng.uniform(0.1, 2, 3000)
    voxels = VoxelSums(np.zeros(3), 0.5, np.array([[-1.0, -2], [2, 1]]), 4, 10)
    for part in np.split(np.arange(3000), 3):
        voxels.add_rows(rows[part], weights[part])
    means, is_inside = voxels.finalize_means(), (rows[:, 0] > -1) & (rows[:, 1] < 1)
    assert len(means) == len(np.unique(rows[is_inside, :3] // 0.5, axis=0))
    for mean in means:
        assert mean == pytest.approx(np.average(rows, 0, weights * (rows[:, :3] // 0.5 == mean[:3] // 0.5).all(1)))
