"""Cloud-optimised GeoTIFFs and contours, all from one pass over the samples."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from exports.context import ExportContext
from exports.options import RASTER_LAYERS, Layer
from exports.pieces import pad_box
from exports.rasters.filling import FILL_INPUTS, fill_gaps
from exports.rasters.grid import LayerStack, RasterGrid
from exports.rasters.gridding import Rasterizer
from exports.rasters.tiled_file import TiledRasterFile, configure_gdal
from exports.source import ExportSource
from water_core.arrays import Array
from water_core.chunks import Chunk, compute_span
from water_core.crs import has_height_axis
from water_core.frames import Frames

type BlockCallback = Callable[[Array, LayerStack], None]
"""Receives each block's span and all its layers."""


def _get_map_wkt(frames: Frames, with_heights: bool) -> str:
    """Only a layer of heights gets a vertical datum. GeoTIFF cannot declare ellipsoidal heights, so a tag does."""
    system = frames.system
    is_plan_only = has_height_axis(system.crs) and not (with_heights and system.vertical)
    return (system.plan if is_plan_only else system.crs).to_wkt()


def _get_band_units(context: ExportContext, layer: str) -> dict[str, str]:
    """By the bands' descriptions."""
    unit_m = abs(context.frames.system.height_unit_m)
    unit = {1.0: "metre", 0.3048: "foot", 0.3048006: "US survey foot"}.get(round(unit_m, 7), f"{unit_m:g} m")
    unit, metre = (unit, "metre") if context.survey.scaled else ("", "")
    depth_bound = {} if "depth" in context.missing_layers else {"95 % bound of depth": metre}
    return {
        "elevation": {"elevation": unit},
        "depth": {f"depth below {context.depth_reference}": "metre"},
        "max-depth": {"maximum depth of a gap": "metre"},
        "uncertainty": {"95 % bound of elevation": metre} | depth_bound,
        "water-surface": {"water surface at mid-survey": unit},
        "orthophoto": dict.fromkeys(("red", "green", "blue", "alpha"), ""),
    }[layer]


def _create_raster(root: Path, grid: RasterGrid, context: ExportContext, layer: str, filled: bool) -> TiledRasterFile:
    units = _get_band_units(context, layer) | ({"filled: 1 if interpolated": ""} if filled else {})
    raster = TiledRasterFile(root / f"{layer}{'-filled' * filled}.tif", grid, len(units), layer == "orthophoto")
    if context.survey.scaled:  # Even a local CRS would declare metres.
        raster.dataset.crs = _get_map_wkt(context.frames, layer in ("elevation", "water-surface"))
    raster.dataset.descriptions, raster.dataset.units = tuple(units), tuple(units.values())
    raster.dataset.update_tags(layer=layer, **context.tags)
    return raster


def _rasterize_blocks(
    source: ExportSource, grid: RasterGrid, rasters: dict[str, TiledRasterFile], on_block: BlockCallback | None
) -> tuple[list[Chunk], Array]:
    """Return the blocks that have samples, and the minimum and maximum depth of each."""
    rasterizer = Rasterizer(source, grid, RASTER_LAYERS if on_block else rasters)
    spans = (pad_box(compute_span(grid.to_grid(box)[:, ::-1]), 1) for box in source.statistics.map_boxes)
    blocks, depths_m = [], []
    for block in source.track_progress("Gridding", grid.find_blocks(*spans)):
        if (stack := rasterizer.rasterize_span(span := grid.get_block_span(block))) is None:
            continue
        blocks.append(block)
        for layer, raster in rasters.items():
            raster.write_span(span, stack.layers[layer][: raster.dataset.count])
        if "depth" in rasters:
            depths_m += [extreme.reduce(stack.depth_m, None) for extreme in (np.fmin, np.fmax)]
        if on_block:
            on_block(span, stack)
    for raster in rasters.values():
        raster.finish_writing()
    return blocks, np.array(depths_m)


def write_maps(source: ExportSource, paths: dict[Layer, Path], on_block: BlockCallback | None = None) -> None:
    """Write rasters and contours. Temporary files of about the same size are created beside the first path."""
    grid = RasterGrid.from_boxes(source.statistics.map_boxes, source)
    filled_layers: list[Layer] = [name for name in paths if source.options.fill_gaps and name in ("elevation", "depth")]
    layers: set[str] = {"depth" if layer == "contours" else layer for layer in paths}
    layers |= set(FILL_INPUTS) if filled_layers else set()
    with configure_gdal(), ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(dir=next(iter(paths.values())).parent)))

        def open_raster(layer: str, filled: bool = False) -> TiledRasterFile:
            return stack.enter_context(closing(_create_raster(directory, grid, source, layer, filled)))

        measured = {layer: open_raster(layer) for layer in layers}
        blocks, depths_m = _rasterize_blocks(source, grid, measured, on_block)
        if "contours" in paths:
            from exports.rasters.contours import choose_levels_m, trace_contours, write_contours

            levels_m = choose_levels_m(depths_m, source.options.contour_interval)
            contours = trace_contours(grid, blocks, measured["depth"].read_span, levels_m)
            write_contours(paths["contours"], contours, _get_map_wkt(source.frames, with_heights=False), source)
        if filled := {layer: open_raster(layer, filled=True) for layer in filled_layers}:
            fill_gaps(source, measured, blocks, filled)
        # Some programs cannot read a file with omitted tiles, so none is omitted if every block has samples.
        is_sparse = len(blocks) < len(grid.find_blocks(grid.span))
        for layer in source.track_progress("Writing rasters", [layer for layer in paths if layer != "contours"]):
            filled.get(layer, measured[layer]).save_cog(paths[layer], is_sparse)
