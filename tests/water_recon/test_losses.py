"""Each loss is zero on true geometry, increases with a perturbation, and has the intended invariances."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.spatial.transform import Rotation
from torch.nn import functional
from torch.testing import assert_close

from tests.water_recon.scenes import NORMAL, OFFSET, perturb_geometry, render_slope
from tests.water_recon.seeded import build_seeded_network, make_tiny_architecture
from water_core.jerlov import compute_jerlov_optics
from water_recon.geometry import (
    compute_typical_depth,
    decode_cameras,
    is_inside_image,
    reproject_points,
    sample_maps,
    transform_points,
)
from water_recon.nets.blocks import SPECIAL_TOKEN_COUNT
from water_recon.nets.wat3r import Wat3ROutput
from water_recon.training import wat3r_losses, xu_losses
from water_recon.training.augment import jitter_colours, reframe_clips, rotate_frames
from water_recon.training.batch import Batch, Geometry
from water_recon.training.matching import (
    BlockCall,
    compute_attention_loss,
    compute_motion_loss,
    compute_pose_hint_loss,
    compute_true_matches,
)
from water_recon.training.synthesis import add_jerlov_water, add_random_water

IMAGES, TRUTH = render_slope()
UNIT_CONFIDENCE = torch.ones_like(TRUTH.depth)
MOVER_REGION = np.s_[26:36, 20:32]


def compute_world_points(geometry):
    return transform_points(geometry.world_from_cameras, geometry.camera_points)


def compute_per_view_loss(geometry):
    codes = wat3r_losses.encode_cameras(geometry).expand(4, -1, -1, -1)
    return sum(
        wat3r_losses.compute_view_losses(
            Wat3ROutput(codes, geometry.depth, UNIT_CONFIDENCE, compute_world_points(geometry), UNIT_CONFIDENCE), TRUTH
        ).values()
    )


def compute_masked_cross_view_loss(geometry):
    return wat3r_losses.compute_cross_view_loss(
        TRUTH.depth, UNIT_CONFIDENCE, geometry, wat3r_losses.compute_static_mask(TRUTH)
    )


def compute_xu_geometry_loss(geometry):
    scale = xu_losses.fit_scale(geometry.camera_points, TRUTH.camera_points)
    points = xu_losses.compute_point_errors(scale * geometry.camera_points, TRUTH.camera_points).mean()
    return points + xu_losses.compute_camera_loss(geometry.world_from_cameras, scale, TRUTH.world_from_cameras)


def compute_photometric_loss(geometry):
    return xu_losses.compute_reprojection_loss(IMAGES, geometry.camera_points, *geometry[1:])


@pytest.mark.parametrize("component", ["depth", "rotation", "translation"])
@pytest.mark.parametrize(
    ("compute_loss", "tolerance"),
    [
        (compute_per_view_loss, 1e-5),
        (compute_xu_geometry_loss, 1e-5),
        (compute_masked_cross_view_loss, 3e-3),
        (compute_photometric_loss, 0.01),
    ],
)
def test_geometric_losses_are_zero_at_the_truth_and_increase_with_error(compute_loss, tolerance, component):
    # The last two tolerances are the error of interpolating between pixels.
    values = [compute_loss(perturb_geometry(TRUTH, component, amount)).item() for amount in (0, 0.02, 0.05, 0.1)]
    assert values[0] < tolerance and values[-1] > 2 * values[0]
    assert values == sorted(set(values))


def test_pose_codes_round_trip():
    decoded = decode_cameras(wat3r_losses.encode_cameras(TRUTH), *TRUTH.depth.shape[-2:])
    assert_close(decoded, tuple(TRUTH[1:]))


def test_later_camera_iterations_have_more_weight():
    codes, iterations = torch.zeros(1, 2, 9), torch.zeros(4, 1, 2, 9)
    iterations[1, ..., :3] = 1
    assert wat3r_losses.compute_camera_loss(iterations, codes).item() == pytest.approx(0.6**2 / 4)


def test_optimal_confidence_is_a_fifth_divided_by_the_error():
    def compute_loss(confidence):
        return wat3r_losses.compute_depth_loss(
            TRUTH.depth + 0.05, confidence * UNIT_CONFIDENCE, TRUTH.depth, UNIT_CONFIDENCE > 0
        ).item()

    assert minimize_scalar(compute_loss, bounds=(1, 20)).x == pytest.approx(4, rel=0.02)


def test_outlier_and_unknown_depths_give_no_gradient():
    depth, label, is_valid = (TRUTH.depth + 0.01).requires_grad_(), TRUTH.depth.clone(), UNIT_CONFIDENCE > 0
    label[0, 0, :9], is_valid[0, 0, :9] = 0, False
    label[0, 1, 5, 5] = 1e6
    wat3r_losses.compute_depth_loss(depth, UNIT_CONFIDENCE, label, is_valid).backward()
    assert not depth.grad[0, 0, :9].any() and depth.grad[0, 1, 5, 5] == 0 and depth.grad[0, 2].any()
    assert wat3r_losses.compute_depth_loss(depth, UNIT_CONFIDENCE, label, is_valid & False) == 0


def test_the_static_mask_rejects_a_moving_object_and_the_background():
    depth = TRUTH.depth.clone()
    depth[0, 1][MOVER_REGION] *= 0.7
    original_mask, mover_mask = (
        wat3r_losses.compute_static_mask(TRUTH._replace(depth=d)) for d in (TRUTH.depth, depth)
    )
    assert original_mask[0, 1][MOVER_REGION].all() and not mover_mask[0, 1][MOVER_REGION].any()
    assert not original_mask[0, :, :5].any()
    assert mover_mask[0, 3].sum() > 0.7 * original_mask[0, 3].sum()
    masked_loss, unmasked_loss = (
        wat3r_losses.compute_cross_view_loss(TRUTH.depth, UNIT_CONFIDENCE, TRUTH._replace(depth=depth), mask)
        for mask in (mover_mask, original_mask)
    )
    assert masked_loss < 3e-3 and unmasked_loss > 10 * masked_loss


def test_auto_masking_rejects_what_moves_with_the_camera():
    images = IMAGES.clone()
    images[(..., *MOVER_REGION)] = torch.rand(3, 10, 12, generator=torch.Generator().manual_seed(0))
    _, auto_mask = xu_losses.compute_reprojection_errors(images, TRUTH.camera_points, *TRUTH[1:])
    assert not auto_mask[..., 27:35, 21:31].any() and auto_mask[..., 5:20, 8:-8].float().mean() > 0.9


def test_the_minimum_reprojection_error_ignores_an_occluded_frame():
    images = IMAGES.clone()
    images[0, 1] = 0
    min_errors, _ = xu_losses.compute_reprojection_errors(images, TRUTH.camera_points, *TRUTH[1:])
    assert min_errors[0, 2, 4:-4, 8:-8].mean() < 0.01


def test_xu_losses_ignore_scale_and_the_world_frame():
    poses = TRUTH.world_from_cameras.clone()
    poses[..., :3, 3] *= 3
    assert compute_xu_geometry_loss(Geometry(3 * TRUTH.depth, poses[:, 2:3] @ poses, TRUTH.intrinsics)) < 1e-5


def test_the_fitted_scale_matches_a_numerical_search():
    points, true = (g.camera_points[:, :1, ::2, ::2] for g in (perturb_geometry(TRUTH, "depth", 0.1), TRUTH))
    optimum = minimize_scalar(
        lambda s: xu_losses.compute_point_errors(s * points.double(), true).mean().item(), (0.5, 2)
    )
    assert xu_losses.fit_scale(points, true).item() == pytest.approx(optimum.x, rel=1e-3)


def test_gradients_are_finite_at_zero_error():
    depth, poses = (component.clone().requires_grad_() for component in TRUTH[:2])
    predicted = Geometry(depth, poses, TRUTH.intrinsics)
    (
        compute_xu_geometry_loss(predicted)
        + compute_photometric_loss(predicted)
        + wat3r_losses.compute_point_loss(
            compute_world_points(predicted), UNIT_CONFIDENCE, compute_world_points(TRUTH), UNIT_CONFIDENCE > 0
        )
    ).backward()
    assert depth.grad.isfinite().all() and poses.grad.isfinite().all()


def test_formation_loss_is_zero_only_for_the_true_water_and_range():
    observed, water = add_jerlov_water(IMAGES, TRUTH, ["III"], np.random.default_rng(0))
    true = xu_losses.compute_formation_loss(observed, IMAGES, 7 * TRUTH.camera_points, water)
    assert true < 0.3 / 255
    assert (
        xu_losses.compute_formation_loss(observed, IMAGES, perturb_geometry(TRUTH, "depth", 0.1).camera_points, water)
        > 3 * true
    )
    assert xu_losses.compute_formation_loss(observed, IMAGES, TRUTH.camera_points, 1.2 * water) > 3 * true


def test_restoration_loss_increases_with_colour_cast_and_noise():
    encoder, noise = (
        build_seeded_network(make_tiny_architecture("wat3r-xu")).encoder,
        torch.randn(IMAGES.shape, generator=torch.Generator().manual_seed(0)),
    )
    for perturbation in torch.tensor([-1.0, 0, 0.5])[:, None, None], noise:
        values = [
            xu_losses.compute_restoration_loss(IMAGES + size * perturbation, IMAGES, encoder).item()
            for size in (0, 0.02, 0.1)
        ]
        assert values[0] < 1e-5 and values == sorted(set(values))


def test_the_confidence_target_decreases_with_the_error():
    logits = torch.zeros(3, requires_grad=True)
    xu_losses.compute_confidence_loss(
        logits, torch.tensor([0.01, 1, 0.01]), torch.tensor([True, True, False])
    ).backward()
    assert logits.grad.sign().tolist() == [-1, 1, 1]


def test_matching_targets_follow_a_camera_rotation():
    # At a focal length of 1000 px, this rotation shifts the image by one patch.
    poses = torch.eye(4).repeat(1, 2, 1, 1)
    poses[0, 1, :3, :3] = torch.tensor(Rotation.from_rotvec([0, 0.014, 0]).as_matrix())
    labels = Geometry(TRUTH.depth[:, :2], poses, torch.tensor([[[1000.0, 1000, 28, 21]] * 2]))
    matches = compute_true_matches(labels, ~torch.eye(2, dtype=torch.bool))
    flow = torch.tensor([[-1.0, 0], [1, 0]])[:, None].expand(2, 12, 2)
    assert_close(matches.flow[0], flow, atol=0.01, rtol=0)
    assert matches.attention[0, 0, 6, 12 + 5] > 0.99 and not matches.attention[0, 0, 4].any()

    tokens = functional.pad(torch.cat([matches.positions.expand(2, -1, -1), flow], -1), (0, 0, SPECIAL_TOKEN_COUNT, 0))
    assert (
        compute_motion_loss(BlockCall(tokens, None, tokens), matches)
        < 0.01
        < 0.4
        < compute_motion_loss(BlockCall(tokens, None, 0 * tokens), matches)
    )
    keys = functional.pad(10 * torch.eye(24).view(2, 12, 1, 24), (0, 0, 0, 0, SPECIAL_TOKEN_COUNT, 0))
    matching_queries = functional.pad(10 * matches.attention[0, :, :, None], (0, 0, 0, 0, SPECIAL_TOKEN_COUNT, 0))
    assert compute_attention_loss(matching_queries, keys, matches) < 0.1 and compute_attention_loss(
        keys, keys, matches
    ) > np.log(24)


def test_the_pose_hint_gradient_points_towards_the_pose():
    codes, tokens = wat3r_losses.encode_cameras(TRUTH), torch.zeros(4, SPECIAL_TOKEN_COUNT + 3, 16, requires_grad=True)
    compute_pose_hint_loss(tokens, codes).backward()
    assert (-tokens.grad[1:, 0, 4:10] * codes[0, 1:, :6] > 0).all() and not tokens.grad[:, 1:SPECIAL_TOKEN_COUNT].any()


def test_jerlov_water_has_measured_ratios_and_veils_pixels_without_depth():
    images, depth = (
        IMAGES.expand(200, -1, -1, -1, -1)[:, :1, :, :8, :8],
        TRUTH.depth[:, :1, :8, :8].repeat(200, 1, 1, 1),
    )
    depth[..., 0, 0] = 0
    geometry = Geometry(depth, *(component[:, :1] for component in TRUTH[1:]))
    observed, water = add_jerlov_water(images, geometry, ["3C"], np.random.default_rng(0))
    measured = torch.tensor(compute_jerlov_optics("3C", (0, 0, 0)).attenuation_per_m)
    assert_close((water[:, 0, 0] / water[:, 0, 0, 1:2]).median(0).values, measured / measured[1], rtol=0.05, atol=0)
    assert_close(observed[:, 0, :, 0, 0], 1.055 * water[:, 0, 2] ** (1 / 2.4) - 0.055, atol=0.01, rtol=0)
    assert compute_typical_depth(torch.tensor([[[1.0, 0]]])) == 2


def test_random_water_attenuates_distant_pixels_and_red_most():
    depth = TRUTH.depth[:, :1].expand(50, -1, -1, -1)
    white, black = (
        add_random_water(torch.full((50, 1, 3, 42, 56), v), depth, np.random.default_rng(0)) for v in (0.4, 0.0)
    )
    contrast = (white - black).mean((0, 1, 4))
    assert (contrast[:, -1] > 2 * contrast[:, 0]).all() and contrast[0, 30] < contrast[1, 30] < contrast[2, 30]


def compute_colour_error(images, geometry):
    """The mean colour difference between each pixel and its reprojections."""
    pixels, _ = reproject_points(geometry.camera_points, *geometry[1:])
    is_visible = is_inside_image(pixels, *images.shape[-2:], 2) & (geometry.depth > 0)[:, :, None]
    return (sample_maps(images, pixels) - images[:, :, None]).abs().mean(3)[is_visible].mean()


@pytest.mark.parametrize("seed", range(4))
def test_reframing_keeps_labels_consistent(seed):
    batch = reframe_clips(Batch(IMAGES, *TRUTH), 1.4, np.random.default_rng(seed))
    geometry = Geometry(*batch[1:4])
    assert_close(torch.linalg.det(geometry.world_from_cameras), torch.ones(1, 4))
    assert compute_colour_error(batch.images, geometry) < 0.015 < (batch.images - IMAGES).abs().mean()


@pytest.mark.parametrize("size", [(42, 56), (56, 42)])
def test_rotating_frames_keeps_labels_consistent(size):
    images, geometry = rotate_frames(IMAGES, TRUTH, np.array([[1, 4, 3, 2]]), size)
    assert images.shape[-2:] == size and compute_colour_error(images, geometry) < 0.02
    assert (compute_world_points(geometry) @ torch.tensor(NORMAL).float() - OFFSET).abs().mean() < 0.015


def test_a_clip_shares_its_colour_jitter():
    images = IMAGES[:, :1].expand(8, 2, -1, -1, -1)
    jittered = jitter_colours(images, np.random.default_rng(0))
    assert_close(jittered[:, 0], jittered[:, 1])
    assert jittered.std(0).mean() > 0.05


def test_a_pixel_subset_unprojects_to_the_same_points():
    pixels = slice(2, None, 3)
    assert_close(TRUTH.select_pixels(pixels).camera_points, TRUTH.camera_points[:, :, pixels, pixels])


def test_normalised_labels_are_the_first_camera_s_points_at_a_mean_distance_of_one():
    expected = compute_world_points(TRUTH)
    transformed = TRUTH._replace(world_from_cameras=TRUTH.world_from_cameras[:, 2:3] @ TRUTH.world_from_cameras)
    assert_close(compute_world_points(transformed.normalise_frame()), expected / expected.norm(dim=-1).mean())


def test_the_relative_camera_loss_is_the_rotation_angle_in_radians():
    identities = torch.eye(4).repeat(1, 2, 1, 1)
    poses = identities.clone()
    poses[0, 1, :3, :3] = torch.tensor(Rotation.from_rotvec([0, 0.3, 0.4]).as_matrix())
    assert xu_losses.compute_camera_loss(poses, torch.ones(1), identities).item() == pytest.approx(0.5)


def test_restoration_loss_of_constant_images_has_its_closed_form():
    restored, clear = (torch.full((1, 1, 3, 4, 4), value) for value in (0.25, 0.5))
    ssim = (2 * 0.25 * 0.5 + 1e-4) / (0.25**2 + 0.5**2 + 1e-4)
    loss = xu_losses.compute_restoration_loss(restored, clear, lambda _: [torch.ones(1, 1, 2)])
    assert loss.item() == pytest.approx(0.8 * 0.25 + 0.2 * (1 - ssim) / 2, rel=1e-4)


def test_reframing_keeps_a_frontal_plane_at_its_distance():
    # Nearest-neighbour sampling is exact on constant depth, so the tolerance is that of float32.
    batch = Batch(IMAGES, torch.full_like(TRUTH.depth, 2.0), torch.eye(4).repeat(1, 4, 1, 1), TRUTH.intrinsics)
    labels = Geometry(*reframe_clips(batch, 1.4, np.random.default_rng(0))[1:4])
    distances = compute_world_points(labels)[..., 2][labels.depth > 0]
    assert len(distances) > 0.9 * labels.depth.numel()
    assert_close(distances, torch.full_like(distances, 2.0))
