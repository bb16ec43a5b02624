"""Wat3R's losses (Ren et al., section 3.3), in the forms of its released trainer."""

import torch
from jaxtyping import Float
from scipy.spatial.transform import Rotation
from torch import Tensor

from water_recon import geometry
from water_recon.geometry import Mask, Points, ScalarMaps
from water_recon.nets.dense import ALL_PIXELS
from water_recon.nets.wat3r import Wat3ROutput
from water_recon.training.batch import Geometry, compute_masked_mean

_MAX_ERROR, _MIN_PIXELS = 100.0, 100
_BORDER_PX, _RELATIVE_DEPTH_TOLERANCE = 4, 0.05


def encode_cameras(labels: Geometry) -> Float[Tensor, "B S 9"]:
    """The inverse of `decode_cameras`, for a centred principal point."""
    poses = geometry.invert_poses(labels.world_from_cameras)
    quaternions = Rotation.from_matrix(poses[..., :3, :3].cpu().numpy()).as_quat(canonical=True)
    focal, centre = labels.intrinsics.chunk(2, -1)
    return torch.cat([poses[..., :3, 3], poses.new_tensor(quaternions), 2 * (centre / focal).atan().flip(-1)], -1)


def compute_camera_loss(codes: Float[Tensor, "iterations B S 9"], label: Float[Tensor, "B S 9"]) -> Tensor:
    errors = (codes - label).abs().clamp(max=_MAX_ERROR)
    translation, rotation, field_of_view = (component.mean((1, 2, 3)) for component in errors.split([3, 4, 2], -1))
    iteration_weights = 0.6 ** torch.arange(len(codes), device=label.device).flip(0)
    return ((translation + rotation + 0.5 * field_of_view) * iteration_weights).mean()


def _compute_trimmed_mean(values: Float[Tensor, " n"]) -> Tensor:
    if len(values) <= 1000:
        return values.mean()
    values = values.clamp(max=_MAX_ERROR)
    return compute_masked_mean(values, values <= values.detach().kthvalue(round(0.98 * len(values))).values)


def _compute_regression_loss(errors: ScalarMaps, confidence: ScalarMaps, is_valid: Mask) -> Tensor:
    errors, confidence = errors[is_valid], confidence[is_valid]
    return _compute_trimmed_mean(errors) + _compute_trimmed_mean(confidence * errors - 0.2 * confidence.log())


def compute_depth_loss(depth: ScalarMaps, confidence: ScalarMaps, label: ScalarMaps, is_valid: Mask) -> Tensor:
    if is_valid.sum() < _MIN_PIXELS:
        return 0 * depth.sum()
    residuals = depth - label
    loss = _compute_regression_loss(residuals.abs(), confidence, is_valid)
    for stride in 1, 2, 4, 8:
        errors, mask = residuals[..., ::stride, ::stride], is_valid[..., ::stride, ::stride]
        x_gradients = errors.diff(dim=-1).abs().clamp(max=_MAX_ERROR) * (mask[..., 1:] & mask[..., :-1])
        y_gradients = errors.diff(dim=-2).abs().clamp(max=_MAX_ERROR) * (mask[..., 1:, :] & mask[..., :-1, :])
        loss = loss + (x_gradients.sum() + y_gradients.sum()) / mask.sum().clamp(min=1) / 4
    return loss


def _gather_neighbours(maps: Tensor) -> tuple[Tensor, Tensor]:
    """The interior pixels, and on a new first axis their neighbours above, left, below and right."""
    neighbours = maps[..., :-2, 1:-1], maps[..., 1:-1, :-2], maps[..., 2:, 1:-1], maps[..., 1:-1, 2:]
    return maps[..., 1:-1, 1:-1], torch.stack(neighbours)


def _compute_normals(points: Points, stride: int) -> tuple[Tensor, Tensor, Tensor]:
    """x, y and z of four unit normals at each interior pixel."""
    interior, neighbours = _gather_neighbours(points.movedim(-1, 0)[..., ::stride, ::stride].contiguous())
    offsets = neighbours - interior
    (ax, ay, az), (bx, by, bz) = offsets.unbind(1), offsets.roll(-1, 0).unbind(1)
    x, y, z = ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx
    scale = (x * x + y * y + z * z + 1e-16).rsqrt()
    return x * scale, y * scale, z * scale


def compute_point_loss(points: Points, confidence: ScalarMaps, label: Points, is_valid: Mask) -> Tensor:
    if is_valid.sum() < _MIN_PIXELS:
        return 0 * points.sum()
    loss = _compute_regression_loss((points - label).norm(dim=-1), confidence, is_valid)
    for stride in 1, 2, 4:
        predicted, true = _compute_normals(points, stride), _compute_normals(label, stride)
        interior, neighbours = _gather_neighbours(is_valid[..., ::stride, ::stride])
        cosines = predicted[0] * true[0] + predicted[1] * true[1] + predicted[2] * true[2]
        loss = loss + compute_masked_mean(1 - cosines, interior & neighbours & neighbours.roll(-1, 0)) / 3
    return loss


def compute_view_losses(output: Wat3ROutput, labels: Geometry, pixels: slice = ALL_PIXELS) -> dict[str, Tensor]:
    """The supervised or per-view losses. `labels` are in the first camera's frame; `output` has only `pixels`."""
    assert output.points is not None and output.point_confidence is not None
    subset = labels.select_pixels(pixels)
    true_points = geometry.transform_points(subset.world_from_cameras, subset.camera_points)
    return {
        "camera": 5 * compute_camera_loss(output.pose_codes, encode_cameras(labels)),
        "depth": compute_depth_loss(output.depth, output.depth_confidence, subset.depth, subset.depth > 0),
        "points": compute_point_loss(output.points, output.point_confidence, true_points, subset.depth > 0),
    }


def _compute_foreground_mask(depth: ScalarMaps) -> Mask:
    """The nearer of two k-means clusters of each frame's depths."""
    values = depth.flatten(-2)
    near, far = values.quantile(values.new_tensor([0.01, 0.99]), -1, keepdim=True)
    values = values.clamp(near, far)
    for _ in range(20):
        is_near = values <= (near + far) / 2
        near = compute_masked_mean(values, is_near, (-1,))[..., None]
        far = torch.maximum(compute_masked_mean(values, ~is_near, (-1,))[..., None], near)
    return depth < 0.9 * (near + far)[..., None] / 2


def compute_static_mask(teacher: Geometry) -> Mask:
    """Foreground whose depth is consistent in all frames but two, and in at least one besides its own."""
    view_count, height, width = teacher.depth.shape[1:]
    pixels, z = geometry.reproject_points(teacher.camera_points, teacher.world_from_cameras, teacher.intrinsics)
    corners = (pixels - 0.5).floor() + 0.5
    is_consistent = torch.zeros_like(z, dtype=torch.bool)
    for offset in corners.new_tensor([[0, 0], [0, 1], [1, 0], [1, 1]]):
        sampled_z = geometry.sample_maps(teacher.depth[:, :, None], corners + offset, "nearest")[:, :, :, 0]
        is_consistent |= (z - sampled_z).abs() < _RELATIVE_DEPTH_TOLERANCE * torch.minimum(z, sampled_z)
    votes = (is_consistent & geometry.is_inside_image(corners, height, width, _BORDER_PX)).sum(2)
    return _compute_foreground_mask(teacher.depth) & (votes >= max(2, view_count - 2))


def compute_cross_view_loss(depth: ScalarMaps, confidence: ScalarMaps, teacher: Geometry, static: Mask) -> Tensor:
    """The student's `depth` in each frame, against the teacher's as reprojected from every other frame."""
    view_count, height, width = depth.shape[1:]
    pixels, z = geometry.reproject_points(teacher.camera_points, teacher.world_from_cameras, teacher.intrinsics)
    is_valid = geometry.sample_maps(static[:, :, None].float(), pixels, "nearest")[:, :, :, 0] > 0
    is_valid &= static[:, :, None] & (z > 0) & geometry.is_inside_image(pixels, height, width)
    is_valid &= geometry.make_off_diagonal_mask(view_count, z.device)[..., None, None]
    depth, confidence = geometry.sample_maps(torch.stack([depth, confidence], 2), pixels).unbind(3)
    losses = [compute_depth_loss(depth[:, i], confidence[:, i], z[:, i], is_valid[:, i]) for i in range(view_count)]
    return torch.stack(losses).mean()
