"""Depth contours, traced block by block and merged, as a GeoPackage."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path

import contourpy
import numpy as np
import pyogrio.errors
import pyogrio.raw
import shapely
from scipy.ndimage import gaussian_filter

from exports.context import ExportContext, round_up
from exports.pieces import pad_box
from exports.rasters.grid import RasterGrid
from water_core.arrays import Array, Float32, Float64
from water_core.chunks import Chunk, crop_to_span
from water_core.errors import OutputError

_MAX_LEVELS, _MIN_VERTICES, _SMOOTHING_MARGIN, _BATCH_VERTICES = 1000, 12, 4, 1_000_000

type Contour = tuple[float, Float64]
"""A depth, and a line [n, 2]."""
type SpanReader = Callable[[Array], Float32]


def choose_levels_m(depths_m: Array, interval_m: float | None) -> Float64:
    """Between the minimum and the maximum of `depths_m`, which may contain NaN."""
    if not np.isfinite(depths_m).any():
        return np.empty(0)
    low_m, high_m = np.nanmin(depths_m), np.nanmax(depths_m)
    interval_m = interval_m or round_up(max(float(high_m - low_m) / 14, 0.1), (1, 2, 2.5, 5, 10))
    if (high_m - low_m) / interval_m > _MAX_LEVELS:
        raise OutputError("`contour_interval`", f"{interval_m:g} m gives over {_MAX_LEVELS} levels", "increase it")
    return np.arange(np.ceil(low_m / interval_m), high_m / interval_m) * interval_m + 0.0


def _trace_span(grid: RasterGrid, span: Array, read_depth_m: SpanReader, levels_m: Float64) -> Iterator[Contour]:
    """Between the centres of the span's cells, as columns and rows of `grid`."""
    depth_m = read_depth_m(padded_span := grid.clip_span(pad_box(span, _SMOOTHING_MARGIN)))
    if not (is_valid := np.isfinite(depth_m)).any() or (span[1] - span[0]).min() < 2:
        return
    # Smooth with a sigma of one cell, or noise on a flat bed would give many spurious lines.
    sums, weights = (gaussian_filter(image, 1.0) for image in (np.nan_to_num(depth_m), is_valid.astype(np.float32)))
    smooth_m = crop_to_span(sums / np.where(is_valid, weights, np.nan), padded_span, span)
    tracer = contourpy.contour_generator(np.arange(*span[:, 1]), np.arange(*span[:, 0]), smooth_m, line_type="Separate")
    for level_m in levels_m[(levels_m >= np.nanmin(depth_m)) & (levels_m <= np.nanmax(depth_m))]:
        yield from ((round(float(level_m), 6), np.asarray(line)) for line in tracer.lines(level_m))


def _trace_blocks(grid: RasterGrid, blocks: list[Chunk], reader: SpanReader, levels_m: Array) -> Iterator[Contour]:
    """Merge lines across blocks. Only those that continue into the next row of blocks stay in memory."""
    open_lines: dict[float, list[shapely.LineString]] = defaultdict(list)
    for _, block_row in chain(groupby(blocks, lambda block: block[0]), [(0, iter(()))]):
        last_row = None
        for block in block_row:
            span = grid.clip_span(grid.get_block_span(block) + np.array([[0], [1]]))  # Neighbours overlap by one cell.
            seams, last_row = (span - [[0], [1]])[:, ::-1], span[1, 0] - 1
            seams = np.where((seams == 0) | (grid.get_block_span(block)[:, ::-1] == grid.shape[::-1]), -1, seams)
            for level_m, line in _trace_span(grid, span, reader, levels_m):
                ends = line[[0, -1]].round(5)  # Both blocks find the same point, up to rounding.
                if (ends[:, None] == seams).any() and (ends[0] != ends[1]).any():
                    line[[0, -1]] = ends
                    open_lines[level_m].append(shapely.LineString(line))
                else:
                    yield level_m, line
        for level_m in list(open_lines):
            lines = shapely.line_merge(shapely.MultiLineString(open_lines.pop(level_m)), directed=True)
            for merged in shapely.get_parts(lines):
                line = shapely.get_coordinates(merged)
                if last_row in line[[0, -1], 1] and not merged.is_closed:
                    open_lines[level_m].append(merged)
                else:
                    yield level_m, line


def _is_around_shoal(line: Float64) -> bool:
    """contourpy circles smaller values anticlockwise, on a grid whose rows run south."""
    return len(line) > 3 and bool((line[0] == line[-1]).all()) and not shapely.LinearRing(line - line[0]).is_ccw


def trace_contours(grid: RasterGrid, blocks: list[Chunk], reader: SpanReader, levels_m: Array) -> Iterator[Contour]:
    """In the CRS. `blocks` are in row-major order, and `reader` returns depths. Lines end where those are NaN."""
    for level_m, line in _trace_blocks(grid, blocks, reader, levels_m):
        if len(line) >= _MIN_VERTICES or _is_around_shoal(line):  # Short lines are noise, but a shoal is a hazard.
            yield level_m, grid.to_map(line + 0.5)


def _append_contours(path: Path, contours: list[Contour], total: int, crs_wkt: str, context: ExportContext) -> None:
    lines = shapely.simplify([shapely.LineString(line) for _, line in contours], context.cell_size.min() / 10)
    values = [np.array([depth_m for depth_m, _ in contours]), np.full(len(contours), context.depth_reference, object)]
    options = {"layer": "depth_contours", "driver": "GPKG", "geometry_type": "LineString", "append": path.exists()}
    # Older GIS warn about later versions of GeoPackage.
    options |= {"crs": crs_wkt, "layer_metadata": context.tags, "dataset_options": {"VERSION": "1.2"}}
    try:
        pyogrio.raw.write(path, shapely.to_wkb(np.array(lines, object)), values, ["depth_m", "reference"], **options)
        # GDAL only logs a write that fails while it closes a file, which is when it adds the spatial index.
        info = pyogrio.read_info(path)
        if info["features"] != total or not info["capabilities"]["fast_spatial_filter"]:
            raise OSError("the write was incomplete")
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise OSError(str(error)) from error


def write_contours(path: Path, contours: Iterable[Contour], crs_wkt: str, context: ExportContext) -> None:
    batch, vertex_count, total = [], 0, 0
    for total, contour in enumerate(contours, 1):
        batch.append(contour)
        vertex_count += len(contour[1])
        if vertex_count > _BATCH_VERTICES:
            _append_contours(path, batch, total, crs_wkt, context)
            batch, vertex_count = [], 0
    _append_contours(path, batch, total, crs_wkt, context)
