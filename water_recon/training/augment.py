"""Augmentations that keep a clip's labels consistent with its images."""

import numpy as np
import torch
from jaxtyping import Int
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2.functional import gaussian_blur

from water_recon.geometry import Images, build_poses, is_inside_image, project_points, transform_points, unproject_depth
from water_recon.training.batch import Batch, Geometry

_LUMA = np.array([0.299, 0.587, 0.114])
_ROTATED_FROM_ORIGINAL = np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]])
"""The change of camera axes when an image is rotated by 90° anticlockwise."""


def shuffle_frames(batch: Batch, rng: np.random.Generator) -> Batch:
    order = rng.permutation(batch.images.shape[1]).tolist()
    return Batch._make(tensor if tensor is None else tensor[:, order] for tensor in batch)


def reframe_clips(batch: Batch, max_zoom: float, rng: np.random.Generator) -> Batch:
    """Randomly zoom and mirror each clip, and rotate each camera within the margin that the zoom leaves."""
    images, depth, poses, intrinsics, static, clear = batch
    assert depth is not None and poses is not None and intrinsics is not None
    clip_count, _, _, height, width = images.shape
    zooms = rng.uniform(1, max_zoom, (clip_count, 1, 1))
    mirrors = np.tile(np.eye(3), (clip_count, 1, 1, 1))
    mirrors[:, 0, 0, 0] = rng.choice([-1, 1], clip_count)
    focal, centre = intrinsics.chunk(2, -1)
    slopes = (centre / focal).cpu().numpy()
    margins_rad = (np.arctan(slopes) - np.arctan(slopes / zooms))[..., [1, 0, 1]] * [0.7, 0.7, 0.5]
    rotations = Rotation.from_rotvec(margins_rad * rng.uniform(-1, 1, margins_rad.shape)).as_matrix()
    old_from_new = build_poses(poses.new_tensor(rotations @ mirrors), poses.new_zeros(rotations.shape[:-1]))
    world_mirror = build_poses(poses.new_tensor(mirrors), poses.new_zeros(mirrors.shape[:-1]))
    zoomed_intrinsics = torch.cat([focal * focal.new_tensor(zooms), centre], -1)
    rays = transform_points(old_from_new, unproject_depth(torch.ones_like(depth), zoomed_intrinsics))
    pixels = project_points(rays, intrinsics)
    grid = pixels.flatten(0, 1) * pixels.new_tensor([2 / width, 2 / height]) - 1

    def warp_maps(maps: Tensor, mode: str) -> Tensor:
        warped = functional.grid_sample(maps.reshape(len(grid), -1, height, width), grid, mode, "border", False)
        return warped.view(maps.shape)

    images = warp_maps(images, "bicubic").clamp(0, 1)
    depth = warp_maps(depth, "nearest") / rays[..., 2] * is_inside_image(pixels, height, width)
    static = None if static is None else warp_maps(static.float(), "nearest") > 0
    clear = None if clear is None else warp_maps(clear, "bicubic").clamp(0, 1)
    return Batch(images, depth, world_mirror @ poses @ old_from_new, zoomed_intrinsics, static, clear)


def jitter_colours(images: Images, rng: np.random.Generator) -> Images:
    """Ren et al.'s jitter, greyscale and blur, each shared by a clip. Hue is a rotation about the grey axis."""
    clips = []
    for clip in images:
        brightness, contrast, saturation, hue = 1.0, 1.0, 1.0, 0.0
        if rng.random() < 0.8:
            brightness, contrast, saturation = rng.uniform(0.5, 1.5, 3)
            hue = rng.uniform(-0.1, 0.1)
        saturation *= rng.random() >= 0.2
        colour_matrix = (saturation * np.eye(3) + (1 - saturation) * _LUMA) * brightness
        colour_matrix = colour_matrix @ Rotation.from_rotvec(np.full(3, 2 * np.pi * hue / 3**0.5)).as_matrix()
        clip = (clip.new_tensor(colour_matrix) @ clip.flatten(2)).view(clip.shape)
        clip = torch.lerp(clip.mean(), clip, contrast).clamp(0, 1)
        clips.append(gaussian_blur(clip, [5, 5], [rng.uniform(0.1, 1)] * 2) if rng.random() < 0.2 else clip)
    return torch.stack(clips)


def rotate_frames(
    images: Images, labels: Geometry, quarter_turns: Int[np.ndarray, "B S"], size: tuple[int, int]
) -> tuple[Images, Geometry]:
    """Rotate each frame anticlockwise, then resize it to `size`, which is height and width."""
    frames = []
    flattened = (tensor.flatten(0, 1) for tensor in (images, *labels))
    for count, image, depth, pose, lens in zip(quarter_turns.ravel().tolist(), *flattened, strict=True):
        for _ in range(count % 4):
            lens = torch.stack([lens[1], lens[0], lens[3], depth.shape[1] - lens[2]])
            image, depth = image.rot90(1, (1, 2)), depth.rot90()
            pose = pose @ build_poses(pose.new_tensor(_ROTATED_FROM_ORIGINAL.T), pose.new_zeros(3))
        lens = lens * lens.new_tensor([size[1] / depth.shape[1], size[0] / depth.shape[0]] * 2)
        image = functional.interpolate(image[None], size, mode="bilinear", antialias=True)[0]
        frames.append((image, functional.interpolate(depth[None, None], size, mode="nearest-exact")[0, 0], pose, lens))
    images, *fields = (torch.stack(field).unflatten(0, quarter_turns.shape) for field in zip(*frames, strict=True))
    return images, Geometry(*fields)
