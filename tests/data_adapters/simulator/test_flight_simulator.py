from dataclasses import replace

import numpy as np
import pytest

from benchmarks.simulation.coast import Coast
from benchmarks.simulation.coast_flight import CoastFlight
from data_adapters.simulator.flight import Flight
from data_adapters.simulator.lattice import evaluate_on_lattice
from data_adapters.simulator.site import Site
from water_core.camera import Camera
from water_core.optics import decode_srgb
from water_core.water import Water

LONG = Coast(seed=5, plots=(2, 3), heading_rad=1.0)


def draw_xy_m(coast, count):
    return np.random.default_rng(0).uniform(-1, 1, (count, 2)) * coast.half_size_m @ coast.axes[:2, :2]


@pytest.mark.parametrize("step", [1, 3, 8])
def test_a_lattice_gives_a_ramp_and_an_edge_at_every_pixel(step):
    def compute_fields(u, v):
        return np.column_stack([2 * u - v, v]), (u + 0.7 * v > 60)[:, None] * 1.0

    u, v = np.meshgrid(np.arange(5, 66) + 0.5, np.arange(7, 50) + 0.5)
    ramp, edge = evaluate_on_lattice(compute_fields, (5, 7, 61, 43), step)
    np.testing.assert_allclose(ramp, np.dstack([2 * u - v, v]), atol=1e-4)
    np.testing.assert_allclose(edge[..., 0], u + 0.7 * v > 60, atol=1e-6)


@pytest.mark.parametrize(("ground", "half_size_m"), [(LONG, 45), (Site(seed=1, pit=True), 20)], ids=["coast", "site"])
def test_rays_end_on_the_first_surface(ground, half_size_m):
    rng = np.random.default_rng(1)
    origins_m = np.column_stack([rng.uniform(-half_size_m, half_size_m, (5000, 2)), np.full(5000, 30.0)])
    directions = np.column_stack([rng.uniform(-1.4, 1.4, (5000, 2)), -np.ones(5000)])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    ranges_m, is_on_box = ground.intersect_rays(origins_m, directions)
    to_box_m = np.min([box.intersect_rays(origins_m, directions) for box in ground.boxes], 0)
    assert is_on_box.sum() > 10
    np.testing.assert_allclose(ranges_m[is_on_box], to_box_m[is_on_box], atol=1e-6)
    assert (to_box_m[~is_on_box] > ranges_m[~is_on_box]).all()
    assert np.abs(ground.compute_distance_m(origins_m + ranges_m[:, None] * directions)).max() < 1e-4
    for before_m in np.geomspace(0.01, 3, 12):
        assert ground.compute_distance_m(origins_m + (ranges_m[:, None] - before_m) * directions).min() > 0


def test_a_site_interpolates_its_nodes_and_continues_its_border():
    site, half_m = Site(), Site().half_extent_m
    cell_m, heights_m = 2 * half_m / 1024, site.heights_m
    sampled_m = site.sample_height_m(np.array([2.25 * cell_m, 3 * half_m]), np.array([-half_m, 5 * cell_m]))
    assert sampled_m == pytest.approx([0.75 * heights_m[0, 514] + 0.25 * heights_m[0, 515], heights_m[517, -1]])


def test_a_coast_of_any_size_has_the_same_depths_and_land_fraction():
    small_m, large_m = (coast.sample_height_m(*draw_xy_m(coast, 20_000).T) for coast in (Coast(seed=1), LONG))
    np.testing.assert_allclose(*(np.quantile(each, [0.1, 0.5, 0.9]) for each in (small_m, large_m)), atol=0.2)
    assert (small_m > 0).mean() == pytest.approx((large_m > 0).mean(), abs=0.03)
    flight = CoastFlight(LONG)
    assert len(flight.compute_poses()) == flight.photo_count == 6 * 48
    assert np.abs(LONG.compute_distance_m(flight.sample_waterline_m())).max() < 0.002


def test_the_grain_does_not_repeat():
    xy_m = np.column_stack([np.arange(2**16) * 0.1, np.zeros(2**16)])
    grain = np.diff(LONG.sample_albedo(xy_m)[:, 1])
    correlation = np.fft.irfft(np.abs(np.fft.rfft(grain)) ** 2) / (grain @ grain)
    assert np.abs(correlation[20:-20]).max() < 0.05


def test_tracing_few_rays_takes_the_same_photo_as_tracing_all():
    flight = CoastFlight(width=280, height_m=9.0)
    (image, wet), (exact, exact_wet) = flight.render_photo(28), replace(flight, trace_every=1).render_photo(28)
    assert 0.1 < wet.mean() < 0.99
    np.testing.assert_array_equal(wet, exact_wet)
    assert (np.abs(image.astype(int) - exact) > 1).mean() < 1e-3


def test_the_bed_appears_where_refraction_puts_it():
    flight, photo_index = CoastFlight(Coast(structures=False), width=600, height_m=15.0, samples=1), 14
    pose, image = flight.compute_poses()[photo_index], decode_srgb(flight.render_photo(photo_index)[0][..., 1] / 255)
    xy_m = pose[:2, 3] + np.random.default_rng(0).uniform([-8, 3], [-5, 6], (2000, 2))
    bed_m = np.column_stack([xy_m, flight.site.sample_height_m(*xy_m.T)])

    def correlate_albedo(refractive_index):
        camera = Camera.from_pose(flight.lens, pose, Water(0.0, refractive_index=refractive_index))
        u, v = camera.project_points(bed_m).pixels.astype(int).T
        return np.corrcoef(image[v, u], flight.site.sample_albedo(xy_m)[:, 1])[0, 1]

    assert correlate_albedo(1.34) > max(0.95, correlate_albedo(1.32), correlate_albedo(1.36))


def test_light_is_attenuated_on_its_way_down_and_up_and_reflected_at_the_surface():
    flight, nadir_pose = Flight(Site(structures=False)), np.diag([1.0, -1, -1, 1])
    nadir_pose[:3, 3] = -8, 0, 18
    u, v = np.array([[flight.lens.cx], [flight.lens.cy]])
    _, transmittance, _, _ = flight._trace_rays(0, nadir_pose, flight.lens, u, v)
    depth_m, reflectance = -flight.site.sample_height_m(-8.0, 0.0), (0.34 / 2.34) ** 2
    expected = (1 - reflectance) * np.exp(-2 * depth_m * np.array(flight.attenuation_per_m))
    assert transmittance[0] == pytest.approx(expected, rel=1e-3)
