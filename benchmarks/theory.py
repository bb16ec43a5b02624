"""The depth that straight rays give a submerged point. Written without the product's optics, to check them."""

import numpy as np
from numpy.typing import NDArray

from water_core.survey import Survey


def compute_straight_ray_depths_m(survey: Survey, points_m: NDArray[np.float64]) -> NDArray[np.float64]:
    """For true local points [n, 3] under level water: the depth that triangulating the unrefracted rays gives."""
    assert survey.water is not None
    level_m, refractive_index, poses = survey.water.level_m, survey.water.refractive_index, survey.local_from_cameras
    offsets_m = points_m[:, None, :2] - poses[:, :2, 3]
    distance_m, height_m, depth_m = (
        np.linalg.norm(offsets_m, axis=-1),
        poses[:, 2, 3] - level_m,
        level_m - points_m[:, 2:],
    )
    low, high = np.zeros_like(distance_m), np.full_like(distance_m, np.pi / 2)
    for _ in range(50):
        air_angle = (low + high) / 2
        is_short = (
            height_m * np.tan(air_angle) + depth_m * np.tan(np.arcsin(np.sin(air_angle) / refractive_index))
            < distance_m
        )
        low, high = np.where(is_short, air_angle, low), np.where(is_short, high, air_angle)
    slopes = offsets_m * (np.tan(air_angle) / distance_m)[..., None]
    in_camera = np.einsum("npi,pij->npj", np.dstack([slopes, -np.ones_like(air_angle)]), poses[:, :3, :3])
    lens = survey.lenses[0]
    half_view = np.array([lens.width / lens.fx, lens.height / lens.fy]) / 2
    is_visible = (np.abs(in_camera[..., :2]) < half_view * in_camera[..., 2:]).all(-1, keepdims=True)
    # Each photo gives two equations, linear in the point, whose residuals are in pixels.
    axes, image = poses[:, :3, :3].transpose(0, 2, 1), in_camera[..., :2] / in_camera[..., 2:]
    range_m = np.einsum("npi,pi->np", points_m[:, None] - poses[:, :3, 3], axes[:, 2])
    rows = (axes[:, :2] - image[..., None] * axes[:, 2:]) * (is_visible / range_m[..., None])[..., None]
    normal = np.einsum("npki,npkj->npij", rows, rows)
    return level_m - np.linalg.solve(normal.sum(1), (normal @ poses[:, :3, 3:]).sum(1))[:, 2, 0]
