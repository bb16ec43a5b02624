from itertools import pairwise

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from benchmarks.refinement import measure_window_errors
from water_sfm.dive.windows import FramePrediction, merge_windows, split_into_windows


@pytest.mark.parametrize("window", [2, 3, 8, 32])
def test_windows_cover_every_frame_and_overlap(window):
    for count in range(1, 120):
        windows = split_into_windows(count, window)
        assert windows[0].start == 0 and windows[-1].stop == count and max(map(len, windows)) <= window
        assert all(a.start < b.start <= a.stop - min(2, window - 1) for a, b in pairwise(windows))


@pytest.mark.parametrize(("window", "path"), [(6, "wander"), (32, "transect")])
def test_500_exact_frames_are_merged_to_a_relative_error_of_1e_3(window, path):
    position_error, depth_error = measure_window_errors(window, path)
    assert position_error < 1e-3 and depth_error < 1e-3


def test_a_camera_that_only_rotates_keeps_its_scale_and_its_water():
    poses = np.tile(np.eye(4), (20, 1, 1))
    poses[:, :3, :3] = Rotation.from_euler("y", 0.1 * np.arange(20)[:, None]).as_matrix()
    ones = np.ones((4, 4), np.float32)

    def predict_window(window):
        unit = 1 + window.start
        water = np.ones((3, 3)) * [[unit], [unit], [1]]
        return [
            FramePrediction(np.linalg.inv(poses[window.start]) @ poses[n], ones[0], ones / unit, ones, None, water)
            for n in window
        ]

    frames = list(merge_windows(20, 6, predict_window))
    np.testing.assert_allclose([frame.pose for frame in frames], poses, atol=1e-6)
    np.testing.assert_allclose([frame.depth for frame in frames], 1, rtol=1e-5)
    np.testing.assert_allclose([frame.water for frame in frames], 1, rtol=1e-5)
