"""WAT3R's losses (Xu et al., appendix B). Only the terms within one loss are weighted here."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from water_core.studio.metrics import compute_ssim_terms
from water_recon import geometry
from water_recon.geometry import Images, Intrinsics, Mask, Points, Poses, ScalarMaps
from water_recon.nets.encoder import Encoder, standardise_images
from water_recon.training.batch import compute_masked_mean
from water_recon.training.synthesis import apply_water

_TRANSLATION_WEIGHT, _HUBER_DELTA = 10.0, 0.1
"""The paper gives neither. With these, a translation of the scene's size costs as much as a radian."""


def _average_3x3(x: Tensor) -> Tensor:
    padded = functional.pad(x.reshape(-1, *x.shape[-2:]), (1, 1, 1, 1), "reflect")
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]).view(x.shape) / 9


def _compute_dssim(a: Images, b: Images) -> Images:
    """(1 - SSIM) / 2 at each pixel, over 3 x 3 windows, as in Godard et al. 2019."""
    return ((1 - torch.mul(*compute_ssim_terms(a, b, _average_3x3))) / 2).clamp(0, 1)


def compute_restoration_loss(restored: Images, clear: Images, perceptual_encoder: Encoder) -> Tensor:
    """Equation 15. The perceptual term compares a frozen encoder's features of each clip's first frame."""
    predicted, true = (perceptual_encoder(standardise_images(images[:, 0]))[-1] for images in (restored, clear))
    perceptual = (1 - functional.cosine_similarity(predicted, true, -1)).mean()
    return 0.8 * (restored - clear).abs().mean() + 0.1 * perceptual + 0.2 * _compute_dssim(restored, clear).mean()


def compute_formation_loss(images: Images, restored: Images, points: Points, water: Float[Tensor, "B S 3 3"]) -> Tensor:
    """The L1 error of `images` as rendered from `restored` with the predicted water and range."""
    path = points.norm(dim=-1) / geometry.compute_typical_depth(points[..., 2])[:, None, None, None]
    return (apply_water(restored, path, water) - images).abs().mean()


def fit_scale(points: Points, label: Points) -> Float[Tensor, " B"]:
    """Each clip's factor that minimises equation 17: a weighted median. Its gradient keeps the loss scale-invariant."""
    typical_depth = geometry.compute_typical_depth(points[..., 2])
    with torch.no_grad():
        stride = max(1, round((points[0].numel() / 3 / 1024) ** 0.5))
        predicted, true = points[:, :, ::stride, ::stride], label[:, :, ::stride, ::stride]
        weights = (predicted.abs() / true[..., 2:]).where(true[..., 2:] > 0, 0).flatten(1)
        ratios, order = (true / predicted).nan_to_num(0, 0, 0).flatten(1).sort()
        cumulative = weights.gather(1, order).cumsum(1)
        scale = ratios.gather(1, torch.searchsorted(cumulative, cumulative[:, -1:] / 2))[:, 0].abs()
    return scale * typical_depth.detach() / typical_depth


def compute_point_errors(points: Points, label: Points) -> ScalarMaps:
    """Equation 17 at each pixel, for `points` that are already scaled. Meaningless where `label` has no depth."""
    return (points - label).abs().sum(-1) / label[..., 2].where(label[..., 2] > 0, 1)


def compute_confidence_loss(logits: ScalarMaps, errors: ScalarMaps, is_valid: Mask) -> Tensor:
    """Not in the paper, which leaves confidence untrained. The target is 1/e at a relative error of 0.2."""
    return functional.binary_cross_entropy_with_logits(logits, (-5 * errors.detach()).exp() * is_valid)


def compute_camera_loss(poses: Poses, scale: Float[Tensor, " B"], label: Poses) -> Tensor:
    """Equation 18, over all ordered pairs."""
    pairs = geometry.make_off_diagonal_mask(poses.shape[1], poses.device)
    predicted, true = geometry.compute_relative_poses(poses)[:, pairs], geometry.compute_relative_poses(label)[:, pairs]
    # From the chordal distance, since the gradient of an arccosine is infinite at zero error.
    chords = (predicted[..., :3, :3] - true[..., :3, :3]).flatten(-2).norm(dim=-1)
    angles = 2 * (chords / 8**0.5).clamp(max=1 - 1e-6).asin()
    huber = functional.huber_loss(scale[:, None, None] * predicted[..., :3, 3], true[..., :3, 3], delta=_HUBER_DELTA)
    return angles.mean() + _TRANSLATION_WEIGHT * huber


def compute_reprojection_errors(
    images: Images, points: Points, poses: Poses, intrinsics: Intrinsics
) -> tuple[ScalarMaps, Mask]:
    """Equations 19 to 21: each pixel's minimum error over the other frames, and where it is below the unwarped error.

    Both errors use one metric, as in Godard et al. Against equation 20's plain L1, the SSIM term masks most pixels.
    """
    view_count, _, height, width = images.shape[1:]
    pixels, z = geometry.reproject_points(points, poses, intrinsics)
    off_diagonal = geometry.make_off_diagonal_mask(view_count, z.device)

    def remove_diagonal(pairs: Tensor) -> Tensor:
        return pairs[:, off_diagonal].unflatten(1, (view_count, view_count - 1))

    def compute_errors(pairs: Images) -> ScalarMaps:
        sources, targets = remove_diagonal(pairs), images[:, :, None]
        return (0.85 * _compute_dssim(sources, targets) + 0.15 * (sources - targets).abs()).mean(3)

    is_visible = remove_diagonal(geometry.is_inside_image(pixels, height, width) & (z > 0))
    min_errors = compute_errors(geometry.sample_maps(images, pixels)).where(is_visible, 1).amin(2)
    return min_errors, min_errors < compute_errors(images[:, None].expand(-1, view_count, -1, -1, -1, -1)).amin(2)


def compute_reprojection_loss(images: Images, points: Points, poses: Poses, intrinsics: Intrinsics) -> Tensor:
    """Equation 22."""
    return compute_masked_mean(*compute_reprojection_errors(images, points, poses, intrinsics))
