"""Each metric against a closed form."""

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from water_recon.evaluation.depth import compute_depth_errors, fit_fixed_depth_map
from water_recon.evaluation.images import compute_image_errors
from water_recon.evaluation.points import compute_point_errors, unproject_to_world
from water_recon.evaluation.poses import (
    PairErrors,
    compute_pair_errors,
    compute_pose_auc,
    compute_trajectory_errors,
)


def make_poses(rotation_vectors_deg, positions):
    matrices = np.tile(np.eye(4), (len(positions), 1, 1))
    matrices[:, :3, :3] = Rotation.from_rotvec(rotation_vectors_deg, degrees=True).as_matrix()
    matrices[:, :3, 3] = positions
    return matrices


def apply_random_similarity(matrices, seed=0):
    """A network's poses have an arbitrary frame and unit."""
    rng = np.random.default_rng(seed)
    transformed = make_poses(rng.normal(0, 60, (1, 3)), rng.normal(0, 5, (1, 3))) @ matrices
    transformed[:, :3, 3] *= rng.uniform(0.1, 10)
    return transformed.astype(np.float32)


def test_each_alignment_removes_only_its_own_degrees_of_freedom():
    true = np.random.default_rng(0).uniform(1, 9, (3, 8, 8))
    assert compute_depth_errors(0.3 * true, true, "scale") == pytest.approx((0, 1, 0, 0), abs=1e-9)
    assert compute_depth_errors(0.3 * true + 2, true, "scale_shift") == pytest.approx((0, 1, 0, 0), abs=1e-9)
    assert compute_depth_errors(0.3 * true + 2, true, "scale").abs_rel > 0.2
    assert compute_depth_errors(true * [[[1]], [[2]], [[4]]], true, "scale").abs_rel > 0.3, "a clip has one scale"


def test_depth_errors_of_one_outlier_in_ten_ignore_unknown_pixels():
    true, predicted = np.array([2.0] * 10 + [0] * 5), 7 * np.array([2.0] * 9 + [3] + [99] * 5)
    assert compute_depth_errors(predicted, true, "scale") == pytest.approx((0.05, 0.9, 0.1**0.5, np.log10(1.5) / 10))


def test_a_constant_prediction_aligns_to_the_mean_depth():
    assert compute_depth_errors(np.ones(2), np.array([1.0, 3]), "scale_shift").abs_rel == pytest.approx((1 + 1 / 3) / 2)


def test_the_fixed_depth_map_is_the_majority_shape_at_any_scale():
    rng = np.random.default_rng(0)
    shape = np.linspace(1, 5, 12).reshape(3, 4)
    clips = [scale * np.stack([*[shape] * 9, rng.uniform(1, 5, (3, 4))]) for scale in (0.1, 1, 3, 50)]
    clips[1][0, 0] = 0
    ratios = fit_fixed_depth_map(clips) / shape
    assert ratios == pytest.approx(np.full((3, 4), ratios[0, 0]))


@pytest.mark.parametrize("seed", range(5))
def test_pose_errors_are_invariant_to_a_similarity(seed):
    rng = np.random.default_rng(seed)
    true = make_poses(rng.normal(0, 50, (6, 3)), rng.normal(0, 2, (6, 3)))
    assert np.max(compute_pair_errors(apply_random_similarity(true, seed), true)) < 1e-3
    assert compute_trajectory_errors(apply_random_similarity(true, seed), true) == pytest.approx((0, 0, 0), abs=1e-4)


def test_pair_errors_equal_the_injected_angles():
    true = make_poses(np.zeros((2, 3)), [[0, 0, 0], [1, 0, 0]])
    errors = compute_pair_errors(
        apply_random_similarity(make_poses([[0, 0, 0], [0, 7, 0]], [[0, 0, 0], [3**0.5, 1, 0]])), true
    )
    assert np.ravel(errors) == pytest.approx([7, 30], abs=1e-3)
    assert compute_pair_errors(make_poses(np.zeros((2, 3)), np.zeros((2, 3))), true).translation_deg == [90]
    reversed_baseline = make_poses(np.zeros((2, 3)), [[0, 0, 0], [-1, 0, 0]])
    assert compute_pair_errors(reversed_baseline, true).translation_deg == [0], "the protocol ignores the sign"


def test_auc_uses_the_larger_error_of_each_pair():
    errors = PairErrors(np.array([0.5, 2.5, 1, 40]), np.array([0.2, 1, 3.5, 0]))
    assert compute_pose_auc(errors, 5) == pytest.approx((5 + 3 + 2 + 0) / 20)


def test_ate_and_rpe_of_a_square_with_alternating_height_errors():
    square, height = np.array([[1.0, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0]]), 0.2
    perturbed = square + np.outer([1, -1, 1, -1], [0, 0, height])
    errors = compute_trajectory_errors(
        apply_random_similarity(make_poses(np.zeros((4, 3)), perturbed)), make_poses(np.zeros((4, 3)), square)
    )
    scale = 1 / (1 + height * height)
    assert errors == pytest.approx(
        (height * scale**0.5, np.hypot(2**0.5 * (1 - scale), 2 * height * scale), 0), abs=1e-4
    )


def test_rpe_of_a_steady_drift_along_a_straight_path():
    line = np.outer(range(5), [0, 0, 1.0])
    assert compute_trajectory_errors(make_poses(2 * line, line), make_poses(0 * line, line)) == pytest.approx(
        (0, 0, 2), abs=1e-6
    )


def test_evo_prints_nothing_and_writes_nothing_to_the_home_directory(tmp_path):
    code = (
        "import numpy as np; from water_recon.evaluation.poses import compute_trajectory_errors as f;"
        "p = np.tile(np.eye(4), (3, 1, 1)); p[:, :3, 3] = np.eye(3); f(p, p)"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"HOME": str(tmp_path)}, capture_output=True
    )
    assert (process.returncode, process.stdout, process.stderr, list(tmp_path.iterdir())) == (0, b"", b"", [])


def test_unprojection_uses_pixel_centres():
    pose, mask = make_poses([[0, 0, 90]], [[10, 0, 0]]), np.array([[[False, True]]])
    assert unproject_to_world(np.full((1, 1, 2), 4.0), [[2, 2, 1, 0.5]], pose, mask) == pytest.approx(
        np.array([[10, 1, 4]])
    )


def test_point_errors_equal_alternating_offsets_from_a_plane():
    x, y = np.mgrid[:30, :30].reshape(2, -1)
    true = np.column_stack([x, y, 0 * x])
    noisy = true + np.outer((-1) ** (x + y), [0, 0, 0.1])
    transformed = 3 * Rotation.from_rotvec([1, 2, 3]).apply(noisy) + 5
    assert compute_point_errors(transformed, true) == pytest.approx((0.1,) * 4, abs=2e-3)


def test_outliers_affect_accuracy_but_not_completeness():
    x, y = np.mgrid[:40, :40].reshape(2, -1)
    true = np.repeat(np.column_stack([x, y, np.sin(x / 5) * np.cos(y / 7)]), 2, 0)
    predicted = true.copy()
    predicted[::38, 2] += 2
    errors = compute_point_errors(predicted, true)
    # Umeyama's fit alone leaves every point 0.05 too low; ICP removes that bias.
    assert errors.completeness_mean < 0.01
    assert errors.accuracy_mean == pytest.approx(2 / 38, abs=0.01)


def test_psnr_and_ssim_of_constant_images_use_only_masked_pixels():
    clear, masks = np.full((2, 24, 24, 3), 0.5), np.ones((2, 24, 24), bool)
    assert compute_image_errors(clear + 0.1, clear, masks) == pytest.approx(
        (20, (0.6 + 1e-4) / (0.61 + 1e-4)), abs=1e-3
    )
    corrupted = clear + 0.01
    corrupted[:, :8], masks[:, :8] = 1, False
    assert compute_image_errors(corrupted, clear, masks) == pytest.approx((40, 1), abs=1e-3)
