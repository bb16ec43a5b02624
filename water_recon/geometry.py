"""Pinhole geometry on B clips of S frames, in OpenCV axes, with the first pixel's centre at 0.5.

Intrinsics are fx, fy, cx, cy. Unlike `water_core.camera.Camera`, this is float32 and differentiable in them.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

type Poses = Float[Tensor, "*batch 4 4"]
type Rotations = Float[Tensor, "*batch 3 3"]
type Intrinsics = Float[Tensor, "*batch 4"]
type Points = Float[Tensor, "*batch H W 3"]
type Pixels = Float[Tensor, "*batch 2"]
type ScalarMaps = Float[Tensor, "*batch H W"]
type Mask = Bool[Tensor, "*batch H W"]
type Images = Float[Tensor, "*batch 3 H W"]
_FIELD_OF_VIEW_LIMITS_RAD = 0.05, 3.0
"""A network can predict 0, which is an infinite focal length."""


def build_poses(rotations: Rotations, translations: Float[Tensor, "*batch 3"]) -> Poses:
    upper_rows = torch.cat([rotations, translations[..., None]], -1)
    return torch.cat([upper_rows, upper_rows.new_tensor([0, 0, 0, 1]).expand(*upper_rows.shape[:-2], 1, 4)], -2)


def invert_poses(poses: Poses) -> Poses:
    inverse_rotations = poses[..., :3, :3].mT
    return build_poses(inverse_rotations, -(inverse_rotations @ poses[..., :3, 3:])[..., 0])


def to_first_camera_frame(world_from_cameras: Poses) -> Poses:
    return invert_poses(world_from_cameras[..., :1, :, :]) @ world_from_cameras


def compute_relative_poses(world_from_cameras: Poses) -> Float[Tensor, "B S S 4 4"]:
    """Entry i, j transforms points from camera i's frame to camera j's."""
    return invert_poses(world_from_cameras)[:, None] @ world_from_cameras[:, :, None]


class _NearestRotation(torch.autograd.Function):
    """The polar factor's gradient divides by sums of singular values; an SVD's by differences, 0 at a rotation."""

    @staticmethod
    def forward(context: torch.autograd.function.FunctionCtx, matrices: Rotations) -> Rotations:
        u, singular_values, vt = torch.linalg.svd(matrices)
        signs = functional.pad(torch.linalg.det(u @ vt)[..., None].sign(), (2, 0), value=1.0)
        u = u * signs[..., None, :]
        context.save_for_backward(u, singular_values * signs, vt)
        return u @ vt

    @staticmethod
    def backward(context: torch.autograd.function.FunctionCtx, *gradients: Tensor) -> Tensor:
        u, singular_values, vt = context.saved_tensors  # type: ignore[attr-defined]
        inner = u.mT @ gradients[0] @ vt.mT
        pair_sums = singular_values[..., None] + singular_values[..., None, :]
        return u @ ((inner - inner.mT) / pair_sums.clamp(min=1e-3)) @ vt


find_nearest_rotation = _NearestRotation.apply


def decode_cameras(codes: Float[Tensor, "*batch 9"], height: int, width: int) -> tuple[Poses, Intrinsics]:
    """World-from-camera poses and intrinsics from Wat3R's pose codes.

    A code is the camera-from-world translation and xyzw quaternion, then the vertical and horizontal fields of view.
    """
    x, y, z, w = functional.normalize(codes[..., 3:7], dim=-1).unbind(-1)
    zero = torch.zeros_like(w)
    skew = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
    rotations = torch.eye(3, device=w.device) + 2 * w[..., None, None] * skew + 2 * skew @ skew
    centre = codes.new_tensor([width / 2, height / 2]).expand(*codes.shape[:-1], 2)
    focal = centre / (codes[..., 7:].flip(-1).clamp(*_FIELD_OF_VIEW_LIMITS_RAD) / 2).tan()
    return invert_poses(build_poses(rotations, codes[..., :3])), torch.cat([focal, centre], -1)


def make_pixel_centres(height: int, width: int, device: torch.device) -> Pixels:
    x, y = (torch.arange(side, device=device) + 0.5 for side in (width, height))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)


def fit_intrinsics(points: Points, weights: ScalarMaps) -> Intrinsics:
    """Fit a centred pinhole to points in their camera's frame, by weighted least squares."""
    height, width = weights.shape[-2:]
    centre = points.new_tensor([width / 2, height / 2])
    offsets = make_pixel_centres(height, width, points.device) - centre
    weighted = weights[..., None] * offsets
    inverse_focal = (weighted * (points[..., :2] / points[..., 2:])).sum((-3, -2)) / (weighted * offsets).sum((-3, -2))
    focal = 1 / inverse_focal.clamp(*(points.new_tensor(fov / 2).tan() / centre for fov in _FIELD_OF_VIEW_LIMITS_RAD))
    return torch.cat([focal, centre.expand_as(focal)], -1)


def project_points(points_camera: Points, intrinsics: Intrinsics) -> Pixels:
    focal, centre = intrinsics[..., None, None, :].chunk(2, -1)
    return points_camera[..., :2] / points_camera[..., 2:].clamp(min=1e-4) * focal + centre


def unproject_depth(depth: ScalarMaps, intrinsics: Intrinsics) -> Points:
    """Each pixel's point in its camera's frame."""
    focal, centre = intrinsics[..., None, None, :].chunk(2, -1)
    slopes = (make_pixel_centres(depth.shape[-2], depth.shape[-1], depth.device) - centre) / focal
    return torch.cat([slopes * depth[..., None], depth[..., None]], -1)


def transform_points(poses: Poses, points: Points) -> Points:
    transformed = points.flatten(-3, -2) @ poses[..., :3, :3].mT + poses[..., None, :3, 3]
    return transformed.unflatten(-2, points.shape[-3:-1])


def reproject_points(points: Points, world_from_cameras: Poses, intrinsics: Intrinsics) -> tuple[Pixels, ScalarMaps]:
    """Entry i, j of each [B, S, S, ...] is the pixel and depth, in frame j, of points given in camera i's frame."""
    transformed = transform_points(compute_relative_poses(world_from_cameras), points[:, :, None])
    return project_points(transformed, intrinsics[:, None]), transformed[..., 2]


def sample_maps(maps: Float[Tensor, "B S C H W"], pixels: Pixels, mode: str = "bilinear") -> Tensor:
    """Entry i, j of [B, S, S, C, h, w] is frame j's map at entry i, j of `pixels`, clamped to the border."""
    clip_count, view_count, _, height, width = maps.shape
    grid = pixels.transpose(1, 2).flatten(2, 3).flatten(0, 1) * pixels.new_tensor([2 / width, 2 / height]) - 1
    samples = functional.grid_sample(maps.flatten(0, 1), grid, mode, "border", align_corners=False)
    return samples.unflatten(2, (view_count, -1)).unflatten(0, (clip_count, view_count)).permute(0, 3, 1, 2, 4, 5)


def is_inside_image(pixels: Pixels, height: int, width: int, margin: float = 0) -> Mask:
    x, y = pixels.unbind(-1)
    return (x >= margin) & (x < width - margin) & (y >= margin) & (y < height - margin)


def make_off_diagonal_mask(view_count: int, device: torch.device) -> Bool[Tensor, "S S"]:
    return ~torch.eye(view_count, dtype=torch.bool, device=device)


def compute_typical_depth(depth: Float[Tensor, "*batch S H W"]) -> Float[Tensor, "*batch"]:
    """A clip's harmonic mean, which is insensitive to distant points. A depth of 0 counts as infinite."""
    return 1 / torch.where(depth > 0, 1 / depth.clamp(min=1e-9), 0).mean((-3, -2, -1)).clamp(min=1e-9)
