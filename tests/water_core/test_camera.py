"""Properties of `Camera`: round trips, Snell's law, and agreement of NumPy, torch and numba."""

from dataclasses import replace

import numba
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation

from water_core import camera_table
from water_core.camera import Camera
from water_core.frames import Frames
from water_core.lens import Lens
from water_core.refraction import NO_INTERSECTION
from water_core.survey import Photo, Survey
from water_core.water import SurfaceOffsetGrid, Water

# A river whose mean plane is level, and whose offsets form the plane z = 1 + 0.025 x - 0.015 y.
RAMP = SurfaceOffsetGrid(-200.0, -200.0, 400.0, ((-2.0, 8.0), (-8.0, 2.0)))
WATERS = {
    "level": Water(1.0),
    "sloping": Water(1.0, (0.025, -0.015)),
    "river": Water(1.0, offset_grid=RAMP),
    "curved": Water(1.0, curvature_per_m=1 / 6_371_000),
    "tidal": Water(1.0, (0.002, 0.0), refractive_index=1.333, tide_m=(-0.4, 0.1, 0.3)),
}
for_each_water = pytest.mark.parametrize("water", WATERS.values(), ids=WATERS)


def make_camera(rng, water=None):
    distortion = rng.uniform(-1, 1, 7) * [1, 0.1, 0.02, 0.005, 0.001, 0.002, 0.002]
    lens = Lens(640, 480, *rng.uniform(500, 520, 2), *rng.uniform([310, 230], [330, 250]), *distortion)
    angles_deg = rng.uniform([165, -15, 0], [195, 15, 360])
    rotation = Rotation.from_euler("xyz", angles_deg, degrees=True).as_matrix()
    return Camera(lens, rotation, rng.uniform([-20, -20, 15], [20, 20, 60]), water, int(rng.integers(3)))


def make_pixels(rng, count=200):
    return rng.uniform(1, [639, 479], (count, 2))


def make_points(rng, camera, pixels):
    """On the rays through `pixels`, from 3 m before the surface to 10 m beyond it."""
    rays = camera.cast_rays(pixels)
    return rays.get_points(rays.surface_distance + rng.uniform(-3, 10, (len(pixels), 1)))


@for_each_water
def test_points_on_a_cast_ray_project_to_its_pixel(water):
    rng = np.random.default_rng(0)
    for _ in range(20):
        camera, pixels = make_camera(rng, water), make_pixels(rng)
        projection = camera.project_points(make_points(rng, camera, pixels))
        assert_allclose(projection.pixels, pixels, atol=1e-3 if water.curvature_per_m else 1e-5)
        assert projection.is_visible.all()


@pytest.mark.parametrize("name", ["sloping", "river"])
def test_rays_obey_snells_law_about_the_local_normal(name):
    rng = np.random.default_rng(1)
    normal = np.array([-0.025, 0.015, 1]) / np.linalg.norm([0.025, 0.015, 1])
    rays = make_camera(rng, WATERS[name]).cast_rays(make_pixels(rng))
    x_m, y_m, z_m = rays.get_points(rays.surface_distance).T
    assert_allclose(z_m, 1 + 0.025 * x_m - 0.015 * y_m, atol=1e-9)
    assert_allclose(1.34 * np.cross(rays.water_directions, normal), np.cross(rays.air_directions, normal), atol=1e-12)
    assert_allclose(np.linalg.norm(rays.water_directions, axis=1), 1)
    assert (rays.water_directions @ normal < 0).all()


@pytest.mark.parametrize("name", ["sloping", "river"])
def test_a_point_appears_along_fermats_shortest_optical_path(name):
    rng = np.random.default_rng(2)
    camera = make_camera(rng, WATERS[name])
    point_m = camera.centre_m * [1, 1, 0] + [6, -4, -5]

    def get_entry_m(xy_m):
        return np.array([*xy_m, 1 + 0.025 * xy_m[0] - 0.015 * xy_m[1]])

    def compute_optical_path_m(xy_m):
        entry_m = get_entry_m(xy_m)
        return np.linalg.norm(entry_m - camera.centre_m) + 1.34 * np.linalg.norm(point_m - entry_m)

    entry_m = get_entry_m(minimize(compute_optical_path_m, point_m[:2], tol=1e-10).x)
    expected = replace(camera, water=None).project_points(entry_m).pixels
    assert_allclose(camera.project_points(point_m).pixels, expected, atol=1e-3)


def test_a_camera_without_water_is_a_pinhole():
    camera = Camera(Lens(640, 480, 500, 400, 320, 240), np.diag([1.0, -1, -1]), np.array([2.0, 3, 10]))
    projection = camera.project_points(np.array([[4.0, 4, 0], [4, 4, 20], [30, 3, 0]]))
    assert_allclose(projection.pixels[0], [420, 200])
    assert_allclose(projection.depth_m, [10, -10, 10])
    assert projection.is_visible.tolist() == [True, False, False]
    assert_allclose(camera.unproject_pixels(np.array([420.0, 200]), np.array(10.0)), [4, 4, 0], atol=1e-12)
    assert camera.cast_rays(np.array([[420.0, 200]])).surface_distance == NO_INTERSECTION


def test_a_dry_point_below_the_water_level_is_not_refracted():
    rng = np.random.default_rng(3)
    camera, pixels = make_camera(rng, WATERS["sloping"]), make_pixels(rng)
    may_refract = rng.random(len(pixels)) < 0.5
    rays = camera.cast_rays(pixels, may_refract)
    assert_array_equal(rays.surface_distance[:, 0] == NO_INTERSECTION, ~may_refract)
    points_m = rays.get_points(np.full((len(pixels), 1), 90.0))
    assert_allclose(camera.project_points(points_m, may_refract).pixels, pixels, atol=1e-3)


def test_a_direction_that_the_distortion_folds_back_into_the_image_is_not_visible():
    camera = Camera(Lens(640, 480, 500, 500, 320, 240, k1=-0.1), np.eye(3), np.zeros(3))
    projection = camera.project_points(np.array([3.1, 0, 1]))
    assert 0 < projection.pixels[0] < 640 and not projection.is_visible


def test_a_batch_equals_its_single_cameras():
    rng, water = np.random.default_rng(4), WATERS["tidal"]
    cameras = [make_camera(rng) for _ in range(3)]
    poses = [np.block([[camera.rotation, camera.centre_m[:, None]], [np.eye(4)[3]]]) for camera in cameras]
    photos = Photo("a", 0, poses[0]), Photo("b", 1, poses[1]), Photo("c", 0, poses[2], window=(20, 10, 600, 400))
    survey = Survey(Frames(None, (0, 0, 0)), (cameras[0].lens, replace(cameras[1].lens, k1=-0.5)), photos)
    photo_indices, pixels = rng.integers(3, size=200), make_pixels(rng)
    batch = Camera.from_survey(survey, photo_indices, water)
    points_m = make_points(rng, batch, pixels)
    for index in range(3):
        camera, is_selected = Camera.from_survey(survey, index, water), photo_indices == index
        for actual, expected in zip(batch.cast_rays(pixels), camera.cast_rays(pixels), strict=True):
            assert_allclose(actual[is_selected], expected[is_selected], atol=1e-7)
        for actual, expected in zip(batch.project_points(points_m), camera.project_points(points_m), strict=True):
            assert_allclose(actual[is_selected], expected[is_selected])


@for_each_water
def test_torch_agrees_with_numpy_and_has_finite_gradients(water):
    rng = np.random.default_rng(5)
    camera, pixels = make_camera(rng, water), make_pixels(rng)
    points_m = np.vstack([make_points(rng, camera, pixels), camera.centre_m + np.outer([5, -70], [0, 0, 1])])
    twin = replace(
        camera, rotation=torch.tensor(camera.rotation).float(), centre_m=torch.tensor(camera.centre_m).float()
    )
    for actual, expected in zip(twin.cast_rays(torch.tensor(pixels).float()), camera.cast_rays(pixels), strict=True):
        assert actual.dtype == torch.float32
        assert_allclose(actual, expected, atol=1e-4)
    tensor_m = torch.tensor(points_m, dtype=torch.float32, requires_grad=True)
    actual, expected = twin.project_points(tensor_m), camera.project_points(points_m)
    assert_array_equal(actual.is_visible, expected.is_visible)
    assert_allclose(actual.pixels.detach()[expected.is_visible], expected.pixels[expected.is_visible], atol=2e-3)
    actual.pixels.sum().backward()
    assert tensor_m.grad.isfinite().all()


@numba.njit
def run_kernels(cameras, points_m, planes, pixels):
    results = np.empty((len(points_m), 12))
    for k in range(len(points_m)):
        point_m, plane = (points_m[k, 0], points_m[k, 1], points_m[k, 2]), camera_table.get_plane(planes, k)
        results[k, 0], results[k, 1] = camera_table.project_point(cameras[0], *point_m, plane)
        results[k, 2], results[k, 3] = camera_table.project_straight(cameras[0], *point_m)
        air, water, results[k, 4] = camera_table.cast_ray(cameras[0], pixels[k, 0], pixels[k, 1], plane)
        for axis in range(3):
            results[k, 5 + axis], results[k, 8 + axis] = air[axis], water[axis]
        height_m = (plane.offset - plane.normal_x * point_m[0] - plane.normal_y * point_m[1]) / plane.normal_z
        results[k, 11] = camera_table.may_see_box(cameras[0], point_m, point_m, height_m)
    return results


def run_table(camera, points_m, pixels):
    planes = camera_table.build_plane_table(camera.water, *points_m.T[:2], camera.water.refractive_index)
    return run_kernels(camera_table.build_camera_table([camera]), points_m, planes, pixels)


@for_each_water
def test_numba_agrees_with_numpy(water):
    rng = np.random.default_rng(6)
    camera, pixels = make_camera(rng, water), make_pixels(rng)
    points_m, rays = make_points(rng, camera, pixels), camera.cast_rays(pixels)
    results = run_table(camera, points_m, pixels)
    # The kernels use the tangent plane at the point, not at the ray's entry, which differs on curved water.
    assert_allclose(results[:, :2], pixels, atol=1e-3 if water.curvature_per_m else 1e-5)
    straight = replace(camera, water=None).project_points(points_m, margin_px=0.5)
    assert_allclose(results[:, 2], np.where(straight.is_visible, straight.pixels[:, 0], -1), atol=1e-8)
    expected = np.hstack([rays.surface_distance, rays.air_directions, rays.water_directions])
    assert_allclose(results[:, 4:11], expected, atol=1e-5 if water.curvature_per_m else 1e-8)


@for_each_water
def test_culling_keeps_every_visible_point_and_few_others(water):
    rng = np.random.default_rng(7)
    camera = make_camera(rng, water)
    camera = replace(camera, lens=camera.lens.crop_intrinsics((400, 300, 200, 150)))
    points_m = camera.centre_m * [1, 1, 0] + rng.uniform([-60, -60, -4], [60, 60, 4], (100_000, 3))
    results = run_table(camera, points_m, np.ones((len(points_m), 2)))
    is_visible, may_be_visible = results[:, 0] > 0, results[:, 11] > 0
    assert is_visible.sum() > 200 and may_be_visible[is_visible].all()
    assert may_be_visible.sum() < 1.6 * is_visible.sum()
