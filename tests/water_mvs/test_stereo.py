"""The geometry of PatchMatch stereo against `Camera`, and the choice of source views."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from water_core.lens import Lens
from water_core.photo_store import PhotoStore
from water_core.photo_views import build_store_cameras
from water_mvs.source_views import rank_source_views
from water_mvs.stereo.multi_view import create_plane_surfels, upsample_planes
from water_mvs.stereo.patch_match import compute_pixel_maps

LENS = Lens(64, 48, 50.0, 55.0, 30.0, 25.0)


def create_store(centres_m, rotation_vectors=(0.0, 0.0, 0.0)):
    poses = np.tile(np.eye(4), (len(centres_m), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = Rotation.from_rotvec(rotation_vectors).as_matrix(), centres_m
    return PhotoStore.allocate_pixels([LENS] * len(poses), poses, range(len(poses)))


def compute_planes(lens, normal):
    """The plane normal · p = 1 at the nodes of `lens`."""
    v, u = 2 * np.indices((lens.height // 2, lens.width // 2)) + 1
    inverse_depth = normal[0] * (u - lens.cx) / lens.fx + normal[1] * (v - lens.cy) / lens.fy + normal[2]
    return np.dstack(np.broadcast_arrays(inverse_depth, normal[0] / lens.fx, normal[1] / lens.fy)).astype(np.float32)


def test_pixel_maps_agree_with_the_camera():
    store = create_store(*np.random.default_rng(0).normal(0, 0.2, (2, 3, 3)))
    point_m = store.get_camera(0).unproject_pixels(np.array([20.0, 31.0]), 4.0)
    mapped = compute_pixel_maps(build_store_cameras(store, None, 1)) @ [20, 31, 1, 1 / 4]
    expected = store.get_camera(np.array([1, 2])).project_points(point_m).pixels
    assert mapped[:, :2] / mapped[:, 2:] == pytest.approx(expected, abs=1e-4)


def test_upsampled_planes_and_their_surfels_lie_on_the_same_plane():
    normal, rotation = np.array([0.1, -0.05, 0.3]), Rotation.from_rotvec([0.3, 0.2, 0.1]).as_matrix()
    planes = upsample_planes(compute_planes(LENS.downscale_intrinsics(2), normal))
    assert np.allclose(planes, compute_planes(LENS, normal), atol=1e-6)
    surfels = create_plane_surfels(planes, LENS, rotation, np.ones(planes.shape[:2], bool))
    assert np.allclose(surfels.centres_m @ rotation @ normal, 1, atol=1e-5)
    assert np.allclose(surfels.normals @ rotation, -normal / np.linalg.norm(normal), atol=1e-5)


def test_source_views_are_ranked_by_parallax_and_must_show_the_points():
    offsets_m = 10 * np.tan(np.radians([0, 2, 25, 12, 70]))
    store = create_store(offsets_m[:, None] * [1, 0, 0])
    assert rank_source_views(store, 0, np.array([[0.0, 0, 10]]), 5).tolist() == [3, 2, 1]
