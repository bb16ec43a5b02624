"""A raster of any size on disk, in which only the tiles that have data take space or time."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.enums import Resampling
from rasterio.windows import Window

from exports.rasters.grid import RasterGrid
from water_core.arrays import Array
from water_core.chunks import Chunk, compute_span, crop_to_span, find_chunks, get_chunk_span

NO_DATA, TILE_SIZE, _CACHE_BYTES = -9999.0, 512, 64 << 20


@contextmanager
def configure_gdal() -> Iterator[None]:
    """Raise its errors as OSError, and limit its cache, which defaults to 5 % of the machine's memory."""
    try:
        with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES):
            yield
    except CPLE_BaseError as error:
        raise OSError(str(error)) from error


def to_window(span: Array) -> Window:
    return Window.from_slices(*span.T.tolist())


def get_tile_end(dataset: Any, tile: Chunk, overview: int | None = None) -> int:
    """The file offset at which the tile's bytes end; 0 if it was omitted."""
    keys = (f"BLOCK_{item}_{tile[1]}_{tile[0]}" for item in ("OFFSET", "SIZE"))
    return sum(int(dataset.get_tag_item(key, "TIFF", 1, overview) or 0) for key in keys)


def _verify_tiles(path: Path, *levels: set[Chunk]) -> None:
    """GDAL only logs a write that fails while it closes a file, and the tile would then read as no data."""
    with rasterio.open(path) as dataset:
        size, overviews = path.stat().st_size, (None, *range(len(dataset.overviews(1))))
        ends = (get_tile_end(dataset, tile, n) for n, tiles in zip(overviews, levels, strict=False) for tile in tiles)
        if len(overviews) < len(levels) or not all(0 < end <= size for end in ends):
            raise OSError("the write was incomplete")


class TiledRasterFile:
    """Written once, in whole tiles, and then read. Values are float32 with NaN for no data, or sRGB and alpha."""

    def __init__(self, path: Path, grid: RasterGrid, band_count: int, is_rgba: bool = False) -> None:
        self.path, self.grid, self._is_rgba, self._tiles = path, grid, is_rgba, set[Chunk]()
        (west, north), (cell_x, cell_y) = grid.corner, grid.cell_size
        profile = {"transform": rasterio.Affine(cell_x, 0, west, 0, -cell_y, north), "bigtiff": "yes", "zstd_level": 1}
        profile |= {"compress": "zstd", "tiled": True, "blockxsize": TILE_SIZE, "blockysize": TILE_SIZE}
        rgba_profile = {"dtype": "uint8", "photometric": "rgb", "alpha": "yes"}
        profile |= rgba_profile if is_rgba else {"dtype": "float32", "nodata": NO_DATA}
        self.dataset = rasterio.open(path, "w", "GTiff", *grid.shape[::-1], band_count, sparse_ok=True, **profile)

    def close(self) -> None:
        self.dataset.close()

    def write_span(self, span: Array, values: Array) -> None:
        """`values` are [bands, rows, columns]."""
        for tile in sorted(find_chunks(span, TILE_SIZE)):
            tile_span = get_chunk_span(tile, TILE_SIZE).clip(*span)
            bands = crop_to_span(values, span, tile_span)
            if (has_value := bands[3] > 0 if self._is_rgba else ~np.isnan(bands)).any():
                bands = bands if self._is_rgba else np.where(has_value, bands, NO_DATA).astype(np.float32, copy=False)
                self.dataset.write(bands, window=to_window(tile_span))
                self._tiles.add(tile)

    def finish_writing(self) -> None:
        self.close()
        _verify_tiles(self.path, self._tiles)
        self.dataset = rasterio.open(self.path)

    def read_span(self, span: Array) -> Array:
        """Of the first band."""
        values = self.dataset.read(1, window=to_window(span))
        values[values == NO_DATA] = np.nan
        return values

    def _build_overview(self) -> TiledRasterFile:
        shape = np.maximum(np.array(self.grid.shape) // 2, 1)
        ratio, band_count = self.grid.shape / shape, self.dataset.count
        cell_size, cell_m = self.grid.cell_size * ratio[::-1], self.grid.cell_m * ratio[1]
        grid = RasterGrid(self.grid.corner, cell_size, cell_m, tuple(shape.tolist()))
        spans = (grid.clip_span(compute_span(get_chunk_span(tile, TILE_SIZE) / ratio)) for tile in self._tiles)
        path = self.path.with_stem(f"{self.path.stem}-half")
        with closing(TiledRasterFile(path, grid, band_count, self._is_rgba)) as overview:
            for tile in sorted(set().union(*(find_chunks(span, TILE_SIZE) for span in spans))):
                span = grid.clip_span(get_chunk_span(tile, TILE_SIZE))
                window, size = to_window(self.grid.clip_span(span * ratio)), (band_count, *(span[1] - span[0]))
                values = self.dataset.read(window=window, out_shape=size, resampling=Resampling.average)
                overview.write_span(span, values if self._is_rgba else np.where(values == NO_DATA, np.nan, values))
            overview.finish_writing()
        return overview

    def save_cog(self, path: Path, is_sparse: bool) -> None:
        """Deletes this file. The overviews are built here, because GDAL would visit every empty cell."""
        levels = [self]
        self.close()
        while max(levels[-1].grid.shape) > TILE_SIZE:
            with rasterio.open(levels[-1].path) as levels[-1].dataset:
                levels.append(levels[-1]._build_overview())
        for index, level in enumerate(levels):  # GDAL finds each level's overview by the suffix .ovr.
            level.path = level.path.rename(f"{self.path}{'.ovr' * index}")
        options = {"compress": "deflate", "predictor": "yes", "bigtiff": "if_safer", "num_threads": 2}
        rasterio.shutil.copy(self.path, path, "COG", blocksize=TILE_SIZE, sparse_ok=is_sparse, **options)
        _verify_tiles(path, *(level._tiles for level in levels))
        for level in levels:
            level.path.unlink()
