"""From the ray hits of a trained model to surface samples with their bounds."""

from collections.abc import Iterable

import numpy as np

from water_core.arrays import Array, Float32, Float64
from water_core.photo_store import PhotoStore
from water_core.surface_samples import COVERAGE_FACTOR, WALL_NORMAL_Z, PhotoHits, SurfaceSamples
from water_core.survey import Survey
from water_core.water import IndexOrigin, Water
from water_mvs.support.aerial import fuse_aerial_rays
from water_mvs.support.open_water import add_open_water_samples
from water_mvs.support.underwater import fuse_underwater_rays

_INDEX_SIGMAS = {IndexOrigin.SPECIFIED: 0.001, IndexOrigin.DEFAULT: 0.003}
"""The default refractive index must cover both fresh water and the sea."""


def compute_bounds_m(sigma_m: Array, points_m: Float64, is_wet: Array, water: Water | None, survey: Survey) -> Float32:
    """95 % bounds of heights and of depths, [2, n], from the vertical `sigma_m` and the survey's common errors."""
    alignment = survey.alignment
    datum_sigma_m, relative_sigma = (alignment.height_sigma_m, alignment.depth_sigma) if alignment else (0.0, 0.0)
    if survey.underwater:  # No ray refracts. The level is a height in the CRS, so a depth inherits the height's error.
        drop_m = survey.local_from_cameras[:, 2, 3].mean() - points_m[:, 2]
        variance = sigma_m**2 + datum_sigma_m**2 + (relative_sigma * drop_m) ** 2
        variances = [variance, variance + (survey.water.sigma_m if survey.water else np.nan) ** 2]
    else:
        assert water is not None
        n, depth_m = water.refractive_index, water.get_depth_m(points_m).clip(0) * is_wet
        variance = sigma_m**2 + ((_INDEX_SIGMAS[water.index_origin] / n) ** 2 + relative_sigma**2) * depth_m**2
        level_variance = water.sigma_m**2 * (depth_m > 0)
        variances = [variance + (n - 1) ** 2 * level_variance + datum_sigma_m**2, variance + n**2 * level_variance]
    return (COVERAGE_FACTOR * np.sqrt(variances)).astype(np.float32)


def sample_surface(
    hits: Iterable[PhotoHits], store: PhotoStore, water: Water | None, survey: Survey, noise_floor_px: float = 0.0
) -> SurfaceSamples:
    """One sample for each voxel that rays hit. `hits` are in the order of `store`, and start at its poses.

    A flight keeps its unsupported samples, which show where the water continues; a dive does not. `noise_floor_px` is
    the error of a method's surface in a flight, at a scale too fine for the photos to show.
    """
    bounds = survey.bounds
    assert bounds is not None
    if survey.underwater:
        points_m, normals, rgb, view_counts, sigma_m = fuse_underwater_rays(hits, store, bounds)
        is_wet, noise_floor_px, water = np.ones(len(points_m), bool), 0.0, None
    else:
        assert water is not None
        points_m, normals, rgb, view_counts, sigma_m, is_wet = fuse_aerial_rays(hits, store, water, bounds)
    normal_z = np.abs(normals[:, 2]) if survey.underwater else normals[:, 2]  # A flight sees no ceiling.
    sigma_m = np.hypot(sigma_m / normal_z.clip(WALL_NORMAL_Z), noise_floor_px * bounds.pixel_m)
    fields = normals.astype(np.float32), rgb.round().astype(np.uint8), is_wet, view_counts.round().astype(np.uint16)
    samples = SurfaceSamples(points_m, *fields, *compute_bounds_m(sigma_m, points_m, is_wet, water, survey))
    return add_open_water_samples(samples, store, water, bounds) if water else samples
