"""Synthetic water for clips that were taken in air. Pixels without depth become open water."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from scipy.ndimage import gaussian_filter
from torch import Tensor
from torch.nn import functional

from water_core.jerlov import compute_absorption_and_scattering, compute_jerlov_optics
from water_core.optics import apply_water_optics, decode_srgb, encode_srgb
from water_recon.geometry import Images, ScalarMaps, compute_typical_depth
from water_recon.training.batch import Geometry

_OPEN_WATER_PATH = 1e3
_TYPICAL_DEPTH_RANGE_M = 1.5, 7.0
"""A clip's typical depth is rescaled into this range, so its labels may have any unit and any scene size."""


def _quantize_images(images: Images) -> Images:
    return (255 * images.clamp(0, 1)).round() / 255


def _sample_smooth_noise(rng: np.random.Generator, like: Images) -> Images:
    """In [-1, 1]. One Gaussian on a coarse grid approximates three blurs, each 5 % of the short side wide."""
    height, width = like.shape[-2:]
    grid_shape = [max(2, round(side * 40 / min(height, width))) for side in (height, width)]
    noise = gaussian_filter(rng.standard_normal((like.shape[:2].numel(), 3, *grid_shape), np.float32), (0, 0, 0.9, 0.9))
    noise /= np.abs(noise).max((1, 2, 3), keepdims=True)
    return functional.interpolate(like.new_tensor(noise), (height, width), mode="bilinear").view(like.shape)


def add_random_water(images: Images, depth: ScalarMaps, rng: np.random.Generator) -> Images:
    """Ren et al.'s model: it acts on sRGB values, has any hue, and normalises each frame's depth range separately."""
    per_clip, per_channel = (len(images), 1, 1, 1, 1), (len(images), 1, 3, 1, 1)
    beta = rng.uniform(0, 1, per_clip) * np.reshape([1.5, 1, 0.7], (3, 1, 1)) * rng.normal(1, 0.1, per_channel)
    veil = (rng.uniform(0, 1, per_channel) + rng.normal(0, 0.08, per_channel)).clip(0, 1)
    uniforms = (rng.uniform(low, high, per_clip) for low, high in ((0.6, 0.9), (0.3, 2), (10, 40)))
    attenuation, veiling_light, backscatter_ratio, near_m, far_m = map(images.new_tensor, (beta, veil, *uniforms))
    depth = depth.where(depth > 0, torch.nan)[:, :, None]
    low, high = depth[..., ::4, ::4].flatten(-2).nanquantile(depth.new_tensor([0.02, 0.98]), -1)[..., None, None]
    path_m = near_m + (far_m - near_m) * ((depth - low) / (high - low + 1e-6)).clamp(0, 1).nan_to_num(1)
    noise_scale = images.new_tensor(rng.uniform(0.05, 0.3, (*images.shape[:2], 1, 1, 1)))
    attenuation = (attenuation * (1 + noise_scale * _sample_smooth_noise(rng, images))).clamp(min=1e-4)
    veiling_light = veiling_light * (1 + noise_scale / 2 * _sample_smooth_noise(rng, images))
    backscatter = backscatter_ratio * attenuation
    return _quantize_images(apply_water_optics(images, path_m, attenuation, backscatter, veiling_light))


def _sample_jerlov_optics(types: Sequence[str], rng: np.random.Generator) -> np.ndarray:
    """Rows of attenuation, backscatter and veiling light, which is singly scattered daylight at a random depth."""
    name = types[int(rng.integers(len(types)))]
    optics = compute_jerlov_optics(name, (0, 0, 0))
    _, scattering = compute_absorption_and_scattering(name)
    attenuation = np.array(optics.attenuation_per_m) * rng.lognormal(0, 0.15) * rng.lognormal(0, 0.08, 3)
    backscatter = np.array(optics.backscatter_per_m) * rng.lognormal(0, 0.15) * rng.lognormal(0, 0.08, 3)
    veil = scattering / attenuation * np.exp(-attenuation * rng.uniform(0, 5)) * rng.lognormal(0, 0.15, 3)
    return np.array([attenuation, backscatter, veil / veil.max() * rng.uniform(0.08, 0.45)])


def apply_water(clear: Images, path: ScalarMaps, water: Float[Tensor, "B S 3 3"]) -> Images:
    """sRGB to sRGB, with the water acting on linear light."""
    return encode_srgb(apply_water_optics(decode_srgb(clear), path[:, :, None], *water[..., None, None].unbind(2)))


def add_jerlov_water(
    images: Images, labels: Geometry, types: Sequence[str], rng: np.random.Generator
) -> tuple[Images, Float[Tensor, "B S 3 3"]]:
    """Xu et al.'s model: one measured water type per clip. Its coefficients are per `compute_typical_depth`."""
    optics = np.array([_sample_jerlov_optics(types, rng) for _ in images])
    optics[:, :2] *= np.exp(rng.uniform(*np.log(_TYPICAL_DEPTH_RANGE_M), size=(len(images), 1, 1)))
    water = images.new_tensor(optics)[:, None].expand(*images.shape[:2], 3, 3)
    path = labels.camera_points.norm(dim=-1) / compute_typical_depth(labels.depth)[:, None, None, None]
    return _quantize_images(apply_water(images, path.where(labels.depth > 0, _OPEN_WATER_PATH), water)), water
