"""Interpolation into gaps, block by block."""

from collections.abc import Callable, Collection

import numpy as np
from rasterio.fill import fillnodata
from scipy.ndimage import binary_dilation, label

from exports.context import ExportContext
from exports.options import Layer
from exports.pieces import pad_box
from exports.rasters.grid import RasterGrid
from exports.rasters.tiled_file import NO_DATA, TiledRasterFile
from water_core.arrays import Array, Float32, Float64
from water_core.chunks import Chunk, connect_labels, crop_to_span, get_borders

FILL_INPUTS = "water-surface", "elevation", "depth", "max-depth"

type BlockMask = Callable[[Chunk], Array]


def _label_gaps(mask: Array, block_size: int) -> tuple[Array, int]:
    return label(~np.pad(mask, [(0, block_size - size) for size in mask.shape]))


def include_holes(grid: RasterGrid, blocks: Collection[Chunk], read_mask: BlockMask) -> BlockMask:
    """Add the gaps that do not connect to the grid's border to a mask that is false outside `blocks`."""
    # Each empty block is labelled whole. A ring of them surrounds the grid, so label 1 is the outside.
    is_empty = np.ones(-(-np.array(grid.shape) // grid.block_size) + 2, bool)
    is_empty[tuple(np.array(list(blocks)).T + 1)] = False
    block_labels, label_count = label(is_empty)
    empty_neighbours = np.argwhere(is_empty & binary_dilation(~is_empty))
    borders = [np.full((4, grid.block_size), block_labels[row, column]) for row, column in empty_neighbours]
    offsets = {}
    for block in blocks:
        labels, count = _label_gaps(read_mask(block), grid.block_size)
        borders.append(np.where(border := get_borders(labels), border + label_count, 0))
        offsets[block] = label_count
        label_count += count
    components = connect_labels(np.vstack([empty_neighbours - 1, *blocks]), np.array(borders), label_count)
    is_enclosed = components != components[1]

    def read_filled_mask(block: Chunk) -> Array:
        if block not in offsets:
            return is_enclosed[block_labels[block[0] + 1, block[1] + 1]]
        labels, _ = _label_gaps(mask := read_mask(block), grid.block_size)
        return mask | is_enclosed[labels[: len(mask), : mask.shape[1]] + offsets[block]]

    return read_filled_mask


def _interpolate_span(source: TiledRasterFile, span: Array, is_fillable: Array, radius: float) -> Float64:
    """The values of `source`, interpolated up to `radius` cells into its gaps where `is_fillable`."""
    values = source.read_span(span).astype(np.float64)
    if not (is_gap := np.isnan(values) & is_fillable).any():
        return values
    padded = source.read_span(padded_span := source.grid.clip_span(pad_box(span, int(radius) + 2)))
    is_valid = np.isfinite(padded)
    padded[~is_valid] = NO_DATA
    filled = crop_to_span(fillnodata(padded, is_valid.astype(np.uint8), radius), padded_span, span)
    return np.where(is_gap & (filled != NO_DATA), filled, values)


def fill_gaps(
    context: ExportContext,
    rasters: dict[str, TiledRasterFile],
    blocks: Collection[Chunk],
    targets: dict[Layer, TiledRasterFile],
) -> None:
    """Write two bands to each target: the filled elevation or depth, and 1 where it is interpolated.

    In water the elevation follows from the depth, because interpolating it would carry banks and trees over the bed.
    `rasters` has `FILL_INPUTS`, of which "max-depth" is the limit that a gap's own points set.
    """
    grid, unit_m, datum = rasters["depth"].grid, context.frames.system.height_unit_m, context.options.chart_datum
    radius = min(context.options.fill_gaps / context.cell_m, sum(grid.shape))

    def read_layers(block: Chunk, *names: str) -> list[Float32]:
        return [rasters[name].read_span(grid.get_block_span(block)) for name in names]

    read_mask = include_holes(grid, blocks, lambda block: np.isfinite(read_layers(block, *FILL_INPUTS[:2])).any(0))
    for block in grid.find_blocks(*(pad_box(grid.get_block_span(block), int(radius) + 2) for block in blocks)):
        water, elevation, depth_m, max_depth_m = np.array(read_layers(block, *FILL_INPUTS), np.float64)
        span, is_water, is_mapped = grid.get_block_span(block), np.isfinite(water), read_mask(block)
        heights = _interpolate_span(rasters["elevation"], span, is_mapped & ~is_water, radius)
        bed_m = _interpolate_span(rasters["depth"], span, is_mapped if context.survey.underwater else is_water, radius)
        # The height of zero depth. A dive's holes have no water surface, but both interpolations imply it.
        zero = np.where(is_water, water, heights + bed_m / unit_m) if datum is None else datum
        water_m, top_m = (zero - water) * unit_m, (zero - elevation) * unit_m
        # A measured top that is submerged is the bed.
        limited_m = np.where(top_m > water_m, top_m, np.fmax(np.fmin(bed_m, max_depth_m), water_m))
        bed_m = np.where(np.isnan(depth_m) & np.isfinite(bed_m), limited_m, depth_m)
        heights = np.where(np.isnan(elevation) & np.isfinite(bed_m), zero - bed_m / unit_m, heights)
        for layer, target in targets.items():
            values, measured = (bed_m, depth_m) if layer == "depth" else (heights, elevation)
            target.write_span(span, np.stack([values, np.where(np.isnan(values), np.nan, np.isnan(measured))]))
    for target in targets.values():
        target.finish_writing()
