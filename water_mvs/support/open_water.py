"""Samples where the masks show water. A model's surface is unconstrained over a bed that is not visible."""

import numpy as np
from scipy import ndimage

from water_core.arrays import Array, Float32
from water_core.map_grid import MapGrid
from water_core.photo_store import NO_DATA, WATER, PhotoStore, subsample_image
from water_core.photo_views import build_store_cameras
from water_core.surface_samples import SPACING_PIXELS, SurfaceSamples
from water_core.survey import Bounds
from water_core.water import Water
from water_mvs.mosaic import build_mosaic
from water_mvs.point_table import build_point_table

_FACTOR = 4
"""The downscale factor of the photos, and of the grid on which they are compared."""


def create_voxel_grid(bounds: Bounds, factor: int = 1) -> MapGrid:
    """The map positions of the centres of a flight's voxels, or of blocks of `factor` x `factor` of them."""
    cell_m = factor * SPACING_PIXELS * bounds.pixel_m
    columns, rows, _ = np.ceil(np.subtract(bounds.high_m, bounds.low_m) / cell_m).astype(int).tolist()
    return MapGrid(bounds.low_m[0] + cell_m / 2, bounds.low_m[1] + cell_m / 2, cell_m, rows, columns)


def add_open_water_samples(samples: SurfaceSamples, store: PhotoStore, water: Water, bounds: Bounds) -> SurfaceSamples:
    """Add an unsupported wet sample on the water surface where most photos show water and no sample is informative."""
    grid, coarse_grid = create_voxel_grid(bounds), create_voxel_grid(bounds, _FACTOR)
    cells = ((samples.points_m[:, 1::-1] - bounds.low_m[1::-1]) / grid.cell_m).astype(np.int32)
    rows, columns = cells.clip(0, np.subtract(grid.shape, 1)).T
    is_supported, is_wet = np.zeros((2, *grid.shape), bool)
    for mask, selection in (is_supported, np.isfinite(samples.uncertainty_m)), (is_wet, samples.wet):
        mask[rows[selection], columns[selection]] = True
    is_supported |= ndimage.binary_closing(is_supported)  # The rays miss isolated cells.

    def subsample_photo(index: int) -> Float32:
        image = subsample_image(store.get_image(index), _FACTOR)
        return np.where(image[..., 3:] == NO_DATA, np.float32("nan"), image)

    x_m, y_m = coarse_grid.compute_nodes_m()
    cameras, images = build_store_cameras(store, water, _FACTOR), map(subsample_photo, range(len(store)))
    points = build_point_table(water, x_m, y_m, water.get_height_m(x_m, y_m), 1.0)
    mosaic = build_mosaic(cameras, images, coarse_grid, points)
    is_open = (mosaic[..., 3] == WATER).repeat(_FACTOR, 0).repeat(_FACTOR, 1)[: grid.rows, : grid.columns]
    is_open &= ~is_supported & ~is_wet
    # Open water must connect to a wet sample or to the grid's border: a mask may mistake a dark tree for a pond.
    padded_labels = ndimage.label(np.pad(is_open | is_wet, 1, constant_values=True))[0]
    labels = padded_labels[1:-1, 1:-1]
    rows, columns = np.nonzero(is_open & np.isin(labels, np.append(labels[is_wet], padded_labels[0, 0]), kind="table"))
    x_m, y_m = grid.west_m + columns * grid.cell_m, grid.south_m + rows * grid.cell_m
    points_m = np.column_stack([x_m, y_m, water.get_height_m(x_m, y_m)])
    additions = points_m, [0, 0, 1], mosaic[rows // _FACTOR, columns // _FACTOR, :3], True, 0, np.inf, np.inf
    fields: Array = zip(samples, additions, strict=True)
    return SurfaceSamples._make(np.append(a, np.full((len(rows), *a.shape[1:]), b, a.dtype), 0) for a, b in fields)
