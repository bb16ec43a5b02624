"""The water level from the shoreline: the height at which the ground's appearance changes."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from water_core.appearance import detect_open_water, has_water_tint
from water_core.arrays import Array, Float64
from water_core.camera import Camera
from water_core.photo_cache import DownscaledPhotoCache
from water_core.water import Water
from water_sfm.adjustment.block import Block
from water_sfm.flight.level import find_neighbour_edges
from water_sfm.tracks import Mask

_SEARCH_FRACTION = 0.2
"""The distance from open water within which its shoreline is sought, as a fraction of the photo's longer side."""
_MIN_POINTS, _MIN_PURITY, _FEATURE_SIGMA = 12, 0.85, 0.03
_MAX_POINTS = 5000  # With many more, those nearest the level would span too little height to show an onset.
_SWASH_SIGMA_M = 0.1  # The wet strip above a waterline resembles the shallows below it.


class Shoreline(NamedTuple):
    level_m: float
    sigma_m: float
    wet_xy_m: Float64  # Map positions on the water, [n, 2].


def _compute_log_density(features: Float64, samples: Float64) -> Float64:
    """Under a Gaussian fitted to `samples`, up to a constant."""
    covariance = np.cov(samples.T) + _FEATURE_SIGMA**2 * np.eye(samples.shape[1])
    offsets = features - samples.mean(0)
    return -0.5 * ((offsets @ np.linalg.inv(covariance) * offsets).sum(1) + np.linalg.slogdet(covariance)[1])


def _find_split_height_m(heights_m: Float64, features: Float64) -> float:
    """The height that splits the points into the two most compact Gaussian clusters."""
    order, counts = np.argsort(heights_m), np.arange(_MIN_POINTS, len(heights_m) - _MIN_POINTS + 1)

    def compute_prefix_costs(rows: Array) -> Float64:
        means = np.cumsum(rows, 0)[counts - 1] / counts[:, None]
        moments = np.cumsum(rows[:, :, None] * rows[:, None], 0)[counts - 1] / counts[:, None, None]
        covariances = moments - means[:, :, None] * means[:, None] + _FEATURE_SIGMA**2 * np.eye(rows.shape[1])
        return counts * np.linalg.slogdet(covariances)[1]

    best = counts[np.argmin(compute_prefix_costs(features[order]) + compute_prefix_costs(features[order[::-1]])[::-1])]
    return float(heights_m[order[best - 1 : best + 1]].mean())


def _fit_onset_height_m(heights_m: Float64, wetness: Float64, split_m: float) -> float:
    """The height below which `wetness` rises from 0: as a step at a wet edge, or exponentially with depth."""
    levels_m, decay_lengths_m = split_m + np.linspace(-0.1, 1, 56), np.geomspace(0.01, 1, 7)
    nearest = np.argsort(np.abs(heights_m - split_m))[:400]
    curves = 1 - np.exp(-(levels_m[:, None] - heights_m[nearest]).clip(0)[:, None] / decay_lengths_m[:, None])
    costs = np.abs(curves - wetness[nearest]).sum(-1)
    costs[:, 1:] *= 1.1  # Penalize a gradual onset, which dark rocks above a sharp edge would imitate.
    return float(levels_m[costs.min(1).argmin()])


def _fit_shoreline(block: Block, datum: Water, mask: Mask, features: Float64, water: Float64) -> Shoreline | None:
    """None unless height separates the `features` of the points in `mask`, with the lower ones resembling `water`.

    Heights are above `datum`, a level surface at zero that follows the earth's curvature.
    """
    all_heights_m, sample = -datum.get_depth_m(block.points_m), np.flatnonzero(mask)[:: mask.sum() // _MAX_POINTS + 1]
    heights_m, features = all_heights_m[sample], features[sample]
    if len(sample) < 3 * _MIN_POINTS:
        return None
    split_m = _find_split_height_m(heights_m, features)
    is_below, queries = heights_m < split_m, np.vstack([features, water])
    is_wet = _compute_log_density(queries, features[is_below]) > _compute_log_density(queries, features[~is_below])
    if not is_wet[-1] or min(is_wet[:-1][is_below].mean(), 1 - is_wet[:-1][~is_below].mean()) < _MIN_PURITY:
        return None
    wet, dry = np.median(features[is_below], 0), np.median(features[~is_below], 0)
    if features.shape[1] > 1 and has_water_tint(dry):
        return None
    wetness = ((features - dry) @ (wet - dry) / np.square(wet - dry).sum()).clip(0, 1)
    resamples = np.random.default_rng(0).integers(len(sample), size=(30, len(sample)))
    onsets_m = [_fit_onset_height_m(heights_m[rows], wetness[rows], split_m) for rows in resamples]
    low_m, level_m, high_m = np.quantile(onsets_m, [0.16, 0.5, 0.84]).tolist()
    sigma_m = float(np.hypot((high_m - low_m) / 2, _SWASH_SIGMA_M))
    return Shoreline(level_m, sigma_m, block.points_m[mask & (all_heights_m < split_m), :2])


def estimate_level_from_outline(block: Block, datum: Water, is_wet: Mask) -> Shoreline | None:
    """From the points on either side of the outline of the user's masks or polygon."""
    edges = find_neighbour_edges(block)
    is_near = np.bincount(edges[is_wet[edges[:, 0]] != is_wet[edges[:, 1]]].ravel(), minlength=len(is_wet)) > 0
    is_near[edges[is_near[edges].any(1)]] = True
    return _fit_shoreline(block, datum, is_near, is_wet[:, None].astype(np.float64), np.ones(1))


def estimate_level_from_open_water(
    block: Block, datum: Water, cache: DownscaledPhotoCache
) -> tuple[Shoreline | None, bool]:
    """From the points around featureless water; and whether the photos show anything that resembles water."""
    tracks, photos, factor = block.tracks, block.initial_survey.photos, cache.appearance_factor
    features, near_votes = np.zeros((len(tracks.pixels), 4)), np.zeros(len(tracks.pixels))
    water_features, water_pixels, tinted_fractions = [], {}, []
    for index, rows in enumerate(tracks.group_by_photo(len(photos))):
        appearance = cache.read_appearance(photos[index])
        column, row = (tracks.pixels[rows] / factor).astype(int).clip(0, np.array(appearance.shape[1::-1]) - 1).T
        features[rows] = appearance[row, column]
        tinted_fractions.append(has_water_tint(appearance).mean())
        if (is_water := detect_open_water(appearance, row, column)).any():
            water_features.append(appearance[is_water][:: len(photos) // 50 + 1].copy())
            water_pixels[index] = factor * (8 * np.argwhere(is_water[::8, ::8])[:, ::-1] + 0.5)
            distances = cv2.distanceTransform((~is_water).view(np.uint8), cv2.DIST_L2, 3)
            near_votes[rows] = distances[row, column] < _SEARCH_FRACTION * max(is_water.shape)
    if not water_features:
        return None, bool(np.quantile(tinted_fractions, 0.9) > 0.3)
    features = tracks.sum_by_point(features) / tracks.track_lengths[:, None]
    is_near = tracks.sum_by_point(near_votes) > 0
    if not (shore := _fit_shoreline(block, datum, is_near, features, np.median(np.vstack(water_features), 0))):
        return None, True
    surface = replace(datum, level_m=shore.level_m)
    rays = (Camera.from_survey(block.survey, i, surface).cast_rays(pixels) for i, pixels in water_pixels.items())
    wet_xy_m = [ray.get_points(ray.surface_distance)[:, :2] for ray in rays]
    return shore._replace(wet_xy_m=np.vstack([shore.wet_xy_m, *wet_xy_m])), True
