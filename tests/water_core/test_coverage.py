import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from water_core.coverage import compute_coverage
from water_core.frames import Frames
from water_core.lens import Lens
from water_core.survey import Photo, Survey


def create_strip(tilt_deg):
    """Photos 10 m apart and 30 m high. A nadir footprint is 40 m long."""
    poses = np.tile(np.eye(4), (20, 1, 1))
    poses[:, :3, :3] = Rotation.from_euler("x", 180 + tilt_deg, degrees=True).as_matrix()
    poses[:, 0, 3], poses[:, 2, 3] = 10 * np.arange(20), 30
    photos = tuple(Photo("", 0, pose) for pose in poses)
    return Survey(Frames(None, (0, 0, 0)), (Lens(400, 300, 300, 300, 200, 150),), photos)


def test_overlap_of_a_nadir_strip():
    coverage = compute_coverage(create_strip(0), 0.0)
    assert (coverage.pixel_m, coverage.overlap, coverage.photos_per_point) == pytest.approx((0.1, 0.75, 4))


def test_the_pixel_size_follows_the_slant_range():
    coverage = compute_coverage(create_strip(60), 12.0)
    assert (coverage.flying_height_m, coverage.pixel_m) == pytest.approx((18, 2 * 18 / 300))
