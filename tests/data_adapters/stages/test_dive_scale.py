import numpy as np
import pytest

from data_adapters.stages.dive_scale import ScaleInputs
from water_core.depth_files import PointCloud
from water_core.frames import Frames
from water_core.lens import Lens
from water_core.survey import Photo, Survey


def test_a_distance_between_pixels_is_measured_on_the_nearest_surface():
    """The plane z = 2 + x / 2 occludes a second one at 1.5 times its range. The photo is downscaled by 2."""
    x, y = np.random.default_rng(0).uniform(-1.5, 1.5, (2, 20_000))
    plane_m = np.column_stack([x, y, 2 + x / 2])
    points_m = np.vstack([plane_m, 1.5 * plane_m[::4], -plane_m])
    survey = Survey(Frames(None, (0.0, 0.0, 0.0)), (Lens(200, 100, 200, 200, 100, 50),), (Photo("a", 0, np.eye(4)),))
    # The ray x / z = 0.4 meets the plane at (1, 0, 2.5), and the optical axis meets it at (0, 0, 2).
    inputs = ScaleInputs(distance=("a@200,100", "a@360,100", 3 * np.hypot(1, 0.5)))
    _, scaled = inputs.apply_to_scene(survey, PointCloud(points_m, np.zeros_like(points_m, np.uint8)), 2)
    assert scaled.positions_m[0] == pytest.approx(3 * points_m[0], rel=2e-3)
