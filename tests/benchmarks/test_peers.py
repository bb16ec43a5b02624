import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from benchmarks.peers_corrections import correct_depths_per_camera
from benchmarks.peers_stereo import MatchingOptions, match_dense_points
from benchmarks.simulation.coast import Coast
from benchmarks.simulation.coast_flight import CoastFlight
from water_core.lens import Lens

LENS = Lens(1000, 1000, 400, 400, 500, 500)


def make_nadir_poses(*centres_m):
    poses = np.tile(np.diag([1.0, -1, -1, 1]), (len(centres_m), 1, 1))
    poses[:, :3, 3] = centres_m
    return poses


@pytest.mark.parametrize("water_deg", [0, 10, 25])
def test_the_per_camera_correction_is_exact_for_symmetric_cameras(water_deg):
    """By symmetry their straight rays meet on its vertical, at the depth that Snell's law gives."""
    water, depth_m = np.radians(water_deg + 1e-6), 3.0
    air = np.arcsin(1.34 * np.sin(water))
    distance_m, apparent_m = (
        20 * np.tan(air) + depth_m * np.tan(water),
        np.array([depth_m * np.tan(water) / np.tan(air)]),
    )
    poses = make_nadir_poses((distance_m, 0, 20), (-distance_m, 0, 20), (0, distance_m, 20))
    corrected_m = correct_depths_per_camera(np.array([[0, 0, -apparent_m[0]]]), apparent_m, LENS, poses, 1.34)
    assert corrected_m == pytest.approx([depth_m])


def test_photos_in_which_the_point_is_not_visible_are_ignored():
    poses, point_m = make_nadir_poses((0, 0, 20), (40, 0, 20), (3, 0, 20)), np.array([[0, 0, -1.0]])
    poses[2, :3, :3] = Rotation.from_euler("y", 100, degrees=True).as_matrix()
    assert correct_depths_per_camera(point_m, np.ones(1), LENS, poses, 1.34) == pytest.approx([1.34])
    assert np.isnan(correct_depths_per_camera(point_m, np.ones(1), LENS, poses[1:], 1.34)).all()


def test_ordinary_matching_maps_dry_ground():
    flight = CoastFlight(Coast(depth_m=1.0, structures=False, grain_m=0.4), width=240, samples=1, level_m=-20.0)
    photo_indices = [7, 9, 19, 21]
    images = [np.ascontiguousarray(flight.render_photo(photo_index)[0][..., 1]) for photo_index in photo_indices]
    points_m = match_dense_points(images, flight.lens, flight.compute_poses()[photo_indices], MatchingOptions())
    errors_m = flight.site.compute_distance_m(points_m)
    assert len(points_m) > 4000
    # A pixel of disparity is 40 cm here.
    assert np.abs(errors_m).mean() < 0.07
    assert abs(np.median(errors_m)) < 0.02
