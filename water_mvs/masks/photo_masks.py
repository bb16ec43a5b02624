"""Each pixel's medium, from the water's extent and the height map; and a separate mask of the pixels to reject."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from water_core.appearance import to_rgb
from water_core.arrays import Array, Float32, Float64
from water_core.camera import Camera
from water_core.kernels import serial_kernel
from water_core.lens import Lens, compute_pixel_directions
from water_core.map_grid import MapGrid
from water_core.medium_labels import MediumLabels
from water_core.photo_cache import DownscaledPhotoCache
from water_core.photo_reader import count_decoding_threads
from water_core.photo_store import LAND
from water_core.progress import Progress, map_in_threads
from water_core.refraction import NO_INTERSECTION, KinkedRays
from water_core.sparse_grid import GridWindow, group_equal_rows
from water_core.survey import Photo, Survey
from water_core.water import Water
from water_core.water_priors import WaterPolygon, is_dry
from water_mvs.footprints import compute_coverage_boxes_m, compute_flying_heights_m
from water_mvs.masks import water_extent
from water_mvs.masks.water_extent import CoarseSurfaceMap, Mask, estimate_water_probability
from water_mvs.sweep import fill_gaps

type MaskWriter = Callable[[Photo, Literal["medium_masks", "rejected"], NDArray[np.uint8]], Path]
"""Stores a mask of 0 and 255 and returns its path. It is called from several threads."""
_EDGE_CELLS = 4
"""A larger height difference between neighbouring nodes is an edge, under which the geometry is unknown."""
_WATER_COLOUR_TOLERANCE, _LAND_COLOUR_TOLERANCE = 0.06, 0.2
"""How far a colour, from 0 to 1, may lie outside the range of the ground nearby. Grass varies with the view angle."""
_GROUP_NODES = 768
"""The photos over a square with this many nodes on each side share one `_SurfaceWindow`."""


@serial_kernel
def _march_rays(grid: MapGrid, heights: Float64, origins: Float64, directions: Float64, lengths: Float64) -> Float64:
    """The distance at which rays [n, 3] pass down through `heights`, or `NO_INTERSECTION` if not within `lengths`.

    A ray that meets a node from the side, where the heights are NaN, continues: a bridge is open underneath.
    """
    distances = np.full(len(origins), NO_INTERSECTION)
    for ray in range(len(origins)):
        x, y, z = origins[ray, 0] - grid.west_m, origins[ray, 1] - grid.south_m, origins[ray, 2]
        dx, dy, dz = directions[ray, 0], directions[ray, 1], directions[ray, 2]
        step_count, previous_clearance = int(lengths[ray] * (dx * dx + dy * dy) ** 0.5 / grid.cell_m) + 2, np.nan
        for step in range(step_count + 1):
            distance, clearance = lengths[ray] * step / step_count, np.nan
            u, v = (x + distance * dx) / grid.cell_m, (y + distance * dy) / grid.cell_m
            if 0 <= u < grid.columns - 1 and 0 <= v < grid.rows - 1:
                i, j, u_fraction, v_fraction = int(v), int(u), u - int(u), v - int(v)
                south = heights[i, j] * (1 - u_fraction) + heights[i, j + 1] * u_fraction
                north = heights[i + 1, j] * (1 - u_fraction) + heights[i + 1, j + 1] * u_fraction
                clearance = z + distance * dz - south * (1 - v_fraction) - north * v_fraction
            if previous_clearance > 0 and clearance <= 0:
                distances[ray] = distance + lengths[ray] / step_count * clearance / (previous_clearance - clearance)
                break
            previous_clearance = clearance
    return distances


class _SurfaceWindow:
    """Dense heights, water extent and colour ranges for the photos over one part of the map."""

    def __init__(
        self, surface: CoarseSurfaceMap, extent: Mask, window: GridWindow, water: Water, flying_height_m: float
    ) -> None:
        self.grid, read_window = window.grid, partial(surface.grid.read_window, window=window)
        water_m, edge_m = water.get_height_m(*self.grid.compute_nodes_m()), _EDGE_CELLS * self.grid.cell_m
        extent, is_matched, view_counts = map(read_window, (extent, surface.is_matched, surface.view_counts))
        appearance = read_window(surface.appearance, fill_value=np.nan).astype(np.float32)
        height_m = read_window(surface.height_m, fill_value=np.nan).astype(np.float64)
        if (is_missing := np.isnan(height_m)).any():
            height_m = water_m if is_missing.all() else fill_gaps(height_m, ~is_missing)
        is_edge = ndimage.morphological_gradient(height_m, 3) > edge_m
        # Matching widens a bridge. Labelling water as land is the harmful error: a ray refracts only at the surface.
        near_edge = ndimage.binary_dilation(is_edge, np.ones((3, 3)))
        examples = [extent & ~near_edge], [is_matched & ~extent & ~near_edge]
        is_ambiguous = near_edge & (estimate_water_probability(appearance, *examples, near_edge) > 0.3)
        tops_m = np.where(near_edge, ndimage.maximum_filter(height_m, 3), ndimage.gaussian_filter(height_m, 0.7))
        # Without a gap beside each top, the slope down from it would stop the rays that pass beneath.
        is_wall = ndimage.maximum_filter(tops_m, 3) - tops_m > edge_m
        self.tops_m = np.where(is_ambiguous | is_wall | (extent & ~is_matched), np.nan, tops_m)
        self.low_m, self.high_m = height_m.min() - 0.1, height_m.max() + 0.1
        # Water continues where no photo has data, and under a bridge or tree about as far as oblique rays reach.
        is_unseen = np.isnan(appearance[..., 0])
        extent = extent[tuple(ndimage.distance_transform_edt(is_unseen, return_distances=False, return_indices=True))]
        distance_m = ndimage.distance_transform_edt(~extent) * self.grid.cell_m if extent.any() else np.inf
        overhang_m = ndimage.maximum_filter(height_m - water_m, 5).clip(0, 0.1 * flying_height_m)
        self.may_be_water = (distance_m <= self.grid.cell_m + overhang_m).astype(np.float32)
        self.is_near_fall = water.is_near_fall(*self.grid.compute_nodes_m(), self.grid.cell_m).astype(np.float32)
        # The median of a few photos, or at a wrong height, is no reference for rejecting a pixel.
        is_reliable = ndimage.minimum_filter(is_matched & (view_counts >= 5) & ~is_edge, 7)[..., None]
        rgb = np.nan_to_num(to_rgb(appearance))
        self.median_rgb = np.where(is_reliable, rgb, np.nan)
        self.min_rgb = np.where(is_reliable, ndimage.minimum_filter(rgb, (5, 5, 1)), np.nan)
        self.max_rgb = np.where(is_reliable, ndimage.maximum_filter(rgb, (5, 5, 1)), np.nan)

    def _sample_nearest(self, points_m: Float64, *layers: Array) -> list[Array]:
        """Each layer at the nodes nearest to points [height, width, 3]."""
        uv = ((points_m[..., :2] - self.grid.corners_m[0]) / self.grid.cell_m).clip(-1, 30_000).astype(np.float32)
        return [cv2.remap(a, uv, np.empty(0), cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE) for a in layers]

    def _intersect_tops(self, origins_m: Float64, directions: Float64, lengths_m: Float64) -> Float64:
        rays = origins_m.reshape(-1, 3), directions.reshape(-1, 3), lengths_m.ravel()
        return _march_rays(self.grid, self.tops_m, *rays).reshape(lengths_m.shape)

    def trace_rays(self, rays: KinkedRays, may_refract: Mask) -> tuple[Mask, Mask, Float64]:
        """Which rays [height, width] reach the water, which reach a fall in it, and where each hits the heights."""
        origins_m, directions, water_directions, surface_m = rays
        descent = np.maximum(-directions[..., 2:], 0.1)
        start_m = np.minimum((origins_m[..., 2:] - self.high_m).clip(0) / descent, surface_m)
        end_m = np.where(may_refract[..., None], surface_m, NO_INTERSECTION)
        length_m = (np.minimum((origins_m[..., 2:] - self.low_m) / descent, end_m) - start_m).clip(0)
        air_m = start_m + self._intersect_tops(origins_m + start_m * directions, directions, length_m)
        entry_m = origins_m + surface_m * directions
        reaches_surface = ((air_m > surface_m) & (surface_m < NO_INTERSECTION))[..., 0]
        refracts = (reaches_surface & may_refract)[..., None]
        length_m = refracts * 1.6 * (entry_m[..., 2:] - self.low_m).clip(0)
        bed_m = entry_m + self._intersect_tops(entry_m, water_directions, length_m) * water_directions
        is_water, is_fall = self._sample_nearest(entry_m, self.may_be_water, self.is_near_fall)
        points_m = np.where(refracts, bed_m, origins_m + air_m * directions)
        return reaches_surface & (is_water > 0), reaches_surface & (is_fall > 0), points_m

    def find_outliers(self, rgb: Float32, points_m: Float64, is_water: Mask) -> Mask:
        """Patches of a photo whose colour lies outside the range that the other photos show nearby."""
        has_hit = np.abs(points_m[..., 2]) < NO_INTERSECTION / 100
        median_rgb, min_rgb, max_rgb = self._sample_nearest(points_m, self.median_rgb, self.min_rgb, self.max_rgb)
        gains = (rgb / median_rgb)[has_hit]
        if np.isnan(gains).any(1).sum() > len(gains) - 100:
            return np.zeros_like(has_hit)
        rgb = rgb / np.nanmedian(gains[:: len(gains) // 5000 + 1], 0)
        tolerance = np.where(is_water, _WATER_COLOUR_TOLERANCE, _LAND_COLOUR_TOLERANCE)
        is_outlier = has_hit & (np.maximum(min_rgb - rgb, rgb - max_rgb).max(-1) > tolerance)
        is_outlier = cv2.morphologyEx(is_outlier.view(np.uint8), cv2.MORPH_OPEN, np.ones((2, 2), np.uint8))
        return cv2.dilate(is_outlier, np.ones((3, 3), np.uint8)) > 0


def _upscale_mask(mask: Mask, factor: int, lens: Lens, sigma_px: float) -> NDArray[np.uint8]:
    """0 or 255, at the size of `lens`."""
    image = cv2.resize(cv2.GaussianBlur(255 * mask.view(np.uint8), (0, 0), sigma_px), None, fx=factor, fy=factor)
    image = cv2.threshold(image, 127, 255, cv2.THRESH_BINARY, image)[1]
    padding = 0, lens.height - len(image), 0, lens.width - image.shape[1]
    return np.asarray(cv2.copyMakeBorder(image, *padding, cv2.BORDER_REPLICATE))


def add_masks(
    survey: Survey,
    cache: DownscaledPhotoCache,
    ground_m: Float32,
    labels: MediumLabels,
    polygon: WaterPolygon | None,
    save_mask: MaskWriter,
    progress: Progress,
) -> Survey:
    """Add medium masks, unless the user gave them, and rejection masks. `ground_m` is from `bound_survey`."""
    assert survey.water is not None
    water, factor, has_masks = survey.water, cache.appearance_factor, survey.photos[0].mask
    surface = water_extent.map_surface(survey, cache, ground_m, progress)
    if is_dry(water) or has_masks:
        extent = surface.grid.create_values(0, bool)
    else:
        extent = water_extent.find_water_extent(surface, water, labels, polygon)
    photos = list(survey.photos)
    water_fractions, rejected_fractions = np.zeros((2, len(photos)))

    def mask_photo(window: _SurfaceWindow, directions: dict[int, Float64], index: int) -> None:
        photo, lens = photos[index], survey.lenses[photos[index].lens_index]
        rays = Camera.from_survey(survey, index, water).cast_directions(directions[photo.lens_index])
        may_refract, saturated = cache.read_media(photo, factor) != LAND, cache.read_saturation_mask(photo)
        is_water, is_fall, points_m = window.trace_rays(rays, may_refract)
        if photo.mask:
            is_water = may_refract
        else:
            medium = _upscale_mask(is_water, factor, lens, 1.0)
            photo = replace(photo, mask=save_mask(photo, "medium_masks", medium))
            water_fractions[index] = cv2.countNonZero(medium) / medium.size
            saturated = None if saturated is None else saturated & medium
        is_outlier = window.find_outliers(to_rgb(cache.read_appearance(photo)), points_m, is_water)
        rejected = _upscale_mask(is_outlier | (is_fall & is_water), factor, lens, 0.3)
        if saturated is not None:
            rejected |= np.asarray(cv2.dilate(255 * saturated, np.ones((5, 5), np.uint8)), np.uint8)
        rejected_fractions[index] = fraction = cv2.countNonZero(rejected) / rejected.size
        photos[index] = replace(photo, rejected=save_mask(photo, "rejected", rejected) if fraction else None)

    boxes_m, flying_height_m = compute_coverage_boxes_m(survey), float(np.median(compute_flying_heights_m(survey)))
    centres_m, completed = boxes_m.mean(1), 0
    progress("Making masks", 0, len(photos))
    for group in group_equal_rows((centres_m - centres_m.min(0)) // (_GROUP_NODES * surface.grid.grid.cell_m)):
        window = surface.grid.get_window(boxes_m[group, 0].min(0), boxes_m[group, 1].max(0))
        lens_indices = {photos[index].lens_index for index in group}
        directions = {k: compute_pixel_directions(survey.lenses[k].downscale_intrinsics(factor)) for k in lens_indices}
        task = partial(mask_photo, _SurfaceWindow(surface, extent, window, water, flying_height_m), directions)
        for _ in map_in_threads(task, group.tolist(), max_workers=count_decoding_threads(survey)):
            progress("Making masks", completed := completed + 1, len(photos))
    notes = [] if has_masks else [f"Water is found in {water_fractions.mean():.0%} of the pixels."]
    if rejected_fractions.mean() >= 0.0005:
        notes.append(f"{rejected_fractions.mean():.1%} of the pixels are ignored as glint, foam or moving objects.")
    return replace(survey, photos=tuple(photos)).add_notes(*notes)
