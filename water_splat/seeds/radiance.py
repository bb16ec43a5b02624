"""Samples of the light from the same surface patches in several photos, and from open water."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from water_core.optics import decode_srgb, encode_srgb
from water_core.photo_store import NO_DATA, PhotoStore
from water_mvs.stereo.patch_match import DISC_SAMPLES
from water_mvs.surfels import Surfels, SurfelVisibility
from water_splat.medium import Medium
from water_splat.render import compute_background
from water_splat.views import View, ViewGeometry, compute_view_geometry

_SAMPLE_COUNT, _MIN_SAMPLES_PER_PHOTO, _OPEN_WATER_SAMPLES_PER_PHOTO = 30_000, 300, 60
_PATCH_RADIUS_SURFELS = 6.0
_MAX_TEXTURE_SRGB, _MAX_VEIL_ERROR_SRGB = 0.006, 0.1


class RadianceSamples(NamedTuple):
    light: Float[Tensor, "3 n"]
    min_light: Float[Tensor, "3 n"]
    patch_indices: Int[Tensor, " n"]
    camera_indices: Int[Tensor, " n"]
    geometry: ViewGeometry


def concatenate_samples(parts: Sequence[RadianceSamples]) -> RadianceSamples:
    """The patches are renumbered from 0."""
    light, min_light, patches, cameras, geometries = zip(*parts, strict=True)
    fields = (torch.cat(f, -1) if isinstance(f[0], Tensor) else f[0] for f in zip(*geometries, strict=True))
    indices = torch.cat(patches).unique(return_inverse=True)[1], torch.cat(cameras)
    return RadianceSamples(torch.cat(light, 1), torch.cat(min_light, 1), *indices, ViewGeometry._make(fields))


def to_planar_tensor(values: np.ndarray) -> Float[Tensor, "k n"]:
    return torch.from_numpy(values.T.astype(np.float32, "C"))


def compute_surfel_geometry(surfels: Surfels, view: View) -> ViewGeometry:
    points_m, normals = to_planar_tensor(surfels.centres_m), to_planar_tensor(surfels.normals)
    return compute_view_geometry(view, points_m, normals, torch.from_numpy(surfels.is_floodable))


def compute_srgb_derivative(light: Tensor) -> Tensor:
    """By linear light, so that errors can be measured as the photos encode them."""
    return 0.44 * light.clamp(min=0.003) ** -0.58


def sample_patches(visibility: SurfelVisibility, views: Sequence[View]) -> Iterator[RadianceSamples]:
    """Around a random subset of the surfels. Every photo averages the same area, so blur is not mistaken for haze."""
    total_count = 4 * sum(len(visibility.render_ranges(index)[1]) for index in range(0, len(views), 4))
    fraction = max(_SAMPLE_COUNT, _MIN_SAMPLES_PER_PHOTO * len(views)) / max(total_count, 1)
    mask = np.random.default_rng(0).random(len(visibility.surfels.centres_m)) < fraction
    for index, view in enumerate(views):
        indices, colours = visibility.sample_colours(index, _PATCH_RADIUS_SURFELS * DISC_SAMPLES.astype(float), mask)
        is_unclipped = colours.max(1) < 0.9
        light, patches = torch.from_numpy(colours[is_unclipped].T), torch.from_numpy(indices[is_unclipped])
        geometry = compute_surfel_geometry(visibility.surfels.select_rows(indices[is_unclipped]), view)
        yield RadianceSamples(light[:3], light[3:], patches, torch.full_like(patches, index), geometry)


@torch.no_grad()
def sample_open_water(
    store: PhotoStore, visibility: SurfelVisibility, views: Sequence[View], medium: Medium
) -> Iterator[RadianceSamples]:
    """Where a photo has no surfel and no texture, and about the colour that `medium` predicts. All are patch -1."""
    for index, view in enumerate(views):
        predicted, geometry = compute_background(medium, view)
        _, rows, columns = predicted.shape
        pixels = torch.from_numpy(store.get_image(index)).permute(2, 0, 1)
        quarters = adaptive_avg_pool2d(pixels[:3] / 255, (2 * rows, 2 * columns)).view(3, rows, 2, columns, 2)
        masks = torch.from_numpy(np.isfinite(visibility.render_ranges(index)[0])), pixels[3] == NO_DATA
        is_empty = sum(adaptive_avg_pool2d(mask[None].float(), (rows, columns))[0] for mask in masks) == 0
        is_smooth, observed = quarters.std((2, 4)).amax(0) < _MAX_TEXTURE_SRGB, quarters.mean((2, 4))
        is_veil = (observed - encode_srgb(predicted)).abs().amax(0) < _MAX_VEIL_ERROR_SRGB
        cells = (is_empty & is_smooth & is_veil).flatten().nonzero()[:, 0]
        cells = cells[:: len(cells) // _OPEN_WATER_SAMPLES_PER_PHOTO + 1]
        geometry = ViewGeometry._make(part[..., cells] if isinstance(part, Tensor) else part for part in geometry)
        light = decode_srgb(observed.flatten(1)[:, cells])
        yield RadianceSamples(light, torch.ones_like(light), 0 * cells - 1, 0 * cells + index, geometry)
