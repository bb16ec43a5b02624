"""A textured slope, rendered for a few cameras. Its depths and colours are computed in closed form, with NumPy only."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from water_recon.training.batch import Geometry

HEIGHT, WIDTH, FOCAL = 42, 56, 50.0
NORMAL, OFFSET = np.array([0.1, 0.8, 0.6]), 2.0
"""The slope is where NORMAL . x = OFFSET."""


def render_slope(view_count=4, seed=0, step=0.15):
    """Images [1, S, 3, H, W] and their geometry. The first camera's frame is the world."""
    rng = np.random.default_rng(seed)
    poses = np.tile(np.eye(4), (view_count, 1, 1))
    poses[1:, :3, :3] = Rotation.from_rotvec(rng.normal(0, 0.015, (view_count - 1, 3))).as_matrix()
    poses[:, 0, 3] = step * np.arange(view_count)
    v, u = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    rays = np.dstack([(u - WIDTH / 2) / FOCAL, (v - HEIGHT / 2) / FOCAL, np.ones_like(u)])
    rays = np.einsum("sij,hwj->shwi", poses[:, :3, :3], rays)
    depth = (OFFSET - poses[:, :3, 3] @ NORMAL)[:, None, None] / (rays @ NORMAL)
    points = poses[:, None, None, :3, 3] + depth[..., None] * rays
    reference_slopes = points / points[..., 2:]
    images = 0.5 + 0.4 * np.sin(reference_slopes @ rng.normal(0, 12, (3, 3))).transpose(0, 3, 1, 2)
    intrinsics = np.tile([FOCAL, FOCAL, WIDTH / 2, HEIGHT / 2], (view_count, 1))
    images, *geometry = (torch.tensor(component[None]).float() for component in (images, depth, poses, intrinsics))
    return images, Geometry(*geometry)


def perturb_geometry(geometry, component, amount):
    """Warp the depth, or rotate or translate every camera but the first."""
    depth, poses = geometry.depth, geometry.world_from_cameras.clone()
    if component == "depth":
        depth = depth * (1 + 3 * amount * torch.linspace(-1, 1, depth.shape[-1]))
    for index in range(1, poses.shape[1]):
        if component == "rotation":
            poses[0, index, :3, :3] @= torch.tensor(
                Rotation.from_rotvec([index * amount / 2, 0, 0]).as_matrix()
            ).float()
        if component == "translation":
            poses[0, index, 1, 3] += index * amount
    return Geometry(depth, poses, geometry.intrinsics)
