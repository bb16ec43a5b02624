"""Clouds, DEMs, meshes and check points, read for a comparison."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice, product
from math import isqrt
from pathlib import Path
from typing import Any, Self

import laspy
import numpy as np
import plyfile
from pyproj import CRS, Transformer
from pyproj.exceptions import CRSError

from exports.accuracy.units import parse_dem_crs, parse_las_crs
from exports.context import NO_SCALE
from exports.pieces import compute_bounding_box
from exports.placing import read_placement
from water_core.arrays import Array, Float64
from water_core.chunks import find_chunks, get_chunk_span
from water_core.crs import apply_transformer, get_coordinate_system, get_plan_crs, parse_crs
from water_core.errors import SurveyError

_MAX_POINT_COUNT = 50_000_000
"""For a file that must be loaded whole: a reference, a mesh, or an ASCII PLY."""
_CHUNK_POINTS = 1 << 20
_NON_GROUND_CLASSES = (7, 9, 18, 41, 42, 45)
"""LAS classes: noise, water, and no bottom found."""
_VALUE_NAMES = ("classification", "depth", "uncertainty")


@dataclass(frozen=True)
class Dataset:
    kind: str
    points: Float64
    """In `crs`, [n, 3]."""
    crs: CRS | None = None
    values: dict[str, Array] = field(default_factory=dict)
    """Whichever of classification, depth and uncertainty the file has, each [n]."""
    faces: Array = None
    """Of a mesh, [m, 3]."""
    names: tuple[str, ...] = ()
    """Of check points."""
    height_unit_m: float | None = None
    """If the file declares it apart from `crs`. `read_chunks` converts the heights and clears it."""

    def select_rows(self, rows: Array) -> Self:
        return replace(self, points=self.points[rows], values={k: v[rows] for k, v in self.values.items()})


def concatenate_datasets(parts: list[Dataset]) -> Dataset:
    if len(parts) == 1:
        return parts[0]
    values = {name: np.concatenate([part.values[name] for part in parts]) for name in parts[0].values}
    return replace(parts[0], points=np.concatenate([part.points for part in parts]), values=values)


def _check_size(path: Path, count: int) -> None:
    if count > _MAX_POINT_COUNT:
        raise SurveyError(path, f"has more points than the limit of {_MAX_POINT_COUNT:,}", "crop or subsample it")


def _check_scale(path: Path, metadata: object) -> None:
    if NO_SCALE in str(metadata):
        raise SurveyError(path, "has no scale, so its errors are not lengths", "prepare the survey with `scale`")


def _from_table(table: Array, column_names: Iterable[str], crs: CRS | None) -> Dataset:
    values = {name: np.array(table[name]) for name in column_names if name in _VALUE_NAMES}
    return Dataset("cloud", np.column_stack([np.asarray(table[axis], np.float64) for axis in "xyz"]), crs, values)


def _read_las(path: Path, is_loaded_whole: bool) -> Iterator[Dataset]:
    with laspy.open(path) as file:
        _check_size(path, file.header.point_count * is_loaded_whole)
        _check_scale(path, [getattr(record, "record_data", None) for record in file.header.vlrs])
        (crs, unit_m), count = parse_las_crs(file.header), 0
        for chunk in file.chunk_iterator(_CHUNK_POINTS):
            count += len(chunk)
            data = replace(_from_table(chunk, chunk.point_format.dimension_names, crs), height_unit_m=unit_m)
            yield data.select_rows(np.array(chunk.withheld) == 0)
        if count < file.header.point_count:
            raise ValueError("it is truncated")


def _read_mesh(path: Path, crs: CRS | None = None) -> Iterator[Dataset]:
    import trimesh  # Open3D reads OBJ in single precision, which shifts map coordinates by decimetres.

    mesh = trimesh.load_mesh(path, process=False, skip_materials=True)
    faces, points = np.asarray(mesh.faces), np.asarray(mesh.vertices, np.float64)
    if not len(faces) or faces.min() < 0 or faces.max() >= len(points) or not np.isfinite(points).all():
        raise ValueError("its triangles are missing or invalid")
    yield Dataset("mesh", points, crs, faces=faces)


def _read_ply(path: Path) -> Iterator[Dataset]:
    with path.open("rb") as file:
        header = [line.split() for line in file.read(100_000).split(b"end_header")[0].decode("latin-1").splitlines()]
    _check_scale(path, [" ".join(words) for words in header])
    counts = {words[1]: int(words[2]) for words in header if words[:1] == ["element"]}
    if counts.get("face") or ["format", "ascii", "1.0"] in header:
        _check_size(path, counts["vertex"])
    wkt = next((" ".join(words[2:]) for words in header if words[:2] == ["comment", "crs"]), "local")
    crs = None if wkt == "local" else parse_crs(wkt, path)
    if counts.get("face"):
        yield from _read_mesh(path, crs)
        return
    table = plyfile.PlyData.read(path)["vertex"].data
    for start in range(0, len(table), _CHUNK_POINTS):
        part = table[start : start + _CHUNK_POINTS]
        if isinstance(table, np.memmap):  # Memory-mapped pages would stay resident.
            part = np.fromfile(path, table.dtype, len(part), offset=table.offset + start * table.itemsize)
        yield _from_table(part, part.dtype.names, crs)


def _read_text(path: Path) -> Iterator[Dataset]:
    """Bare x, y and z, or the CSV that `export` writes."""
    with path.open() as file:
        names = None if path.suffix.lower() == ".xyz" else file.readline()
        while lines := list(islice(file, _CHUNK_POINTS // 8)):
            if names is None:
                yield Dataset("cloud", np.loadtxt(lines, usecols=(0, 1, 2), ndmin=2))
            else:
                table: Array = np.genfromtxt([names, *lines], delimiter=",", names=True, ndmin=1)
                yield _from_table(table, table.dtype.names, None)


def _find_dem_span(dem: Any, crs: CRS | None, cloud: Dataset | None) -> Array:
    """The cells under `cloud`, or all."""
    if cloud is None:
        return np.array([(0, 0), dem.shape])
    corners = np.array(list(product(*compute_bounding_box(cloud.points[:, :2]).T)))
    if crs and cloud.crs and get_plan_crs(crs).geodetic_crs and get_plan_crs(cloud.crs).geodetic_crs:
        transformer = Transformer.from_crs(get_plan_crs(cloud.crs), get_plan_crs(crs), always_xy=True)
        corners = apply_transformer(transformer, corners)
    cells = np.nan_to_num(np.column_stack(~dem.transform @ tuple(corners.T)))[:, ::-1]
    return np.clip([cells.min(0) - 3, cells.max(0) + 3], 0, dem.shape).astype(int)


def _read_dem(path: Path, cloud: Dataset | None) -> Iterator[Dataset]:
    """Cell centres. Only the part under `cloud` is read, and no omitted tile."""
    import rasterio

    from exports.rasters.tiled_file import configure_gdal, get_tile_end, to_window

    # By default GDAL omits the vertical CRS of GeoTIFF 1.0.
    with configure_gdal(), rasterio.Env(GTIFF_REPORT_COMPD_CS=True), rasterio.open(path, driver="GTiff") as dem:
        if dem.tags().get("layer", "elevation") != "elevation" or dem.transform.is_identity:
            raise SurveyError(path, "is not a georeferenced grid of heights", "give a DEM, such as dem.tif")
        _check_scale(path, dem.tags())
        crs, unit_m = parse_dem_crs(dem.crs.to_wkt() if dem.crs else None, dem.units[0], path)
        span, tile_size = _find_dem_span(dem, crs, cloud), np.array(dem.block_shapes[0])
        chunk_size = tile_size * max(isqrt(_CHUNK_POINTS) // tile_size[1], 1)
        if tile_size[1] >= dem.width:  # The file is in strips.
            chunk_size = np.array([max(_CHUNK_POINTS // tile_size[1], 1), tile_size[1]])
        for chunk in sorted(find_chunks(span, chunk_size)):
            part = get_chunk_span(chunk, chunk_size).clip(*span)
            if dem.nodata is None or any(get_tile_end(dem, tile) for tile in find_chunks(part, tile_size)):
                heights = dem.read(1, window=to_window(part), masked=True)
                rows, columns = np.nonzero(~np.ma.getmaskarray(heights))
                x, y = dem.transform @ (columns + part[0, 1] + 0.5, rows + part[0, 0] + 0.5)
                z = heights.data[rows, columns].astype(np.float64) * dem.scales[0] + dem.offsets[0]
                yield Dataset("DEM", np.column_stack([x, y, z]), crs, height_unit_m=unit_m)


def is_table(path: Path) -> bool:
    """True for text that a person or an instrument wrote, and false for an exported cloud."""
    return path.suffix.lower() in (".csv", ".txt", ".tsv", ".xyz") and read_placement(path) is None


def _read_ground(path: Path, cloud: Dataset | None) -> Iterator[Dataset]:
    readers = dict.fromkeys((".las", ".laz"), lambda path: _read_las(path, is_loaded_whole=cloud is not None))
    readers |= {".ply": _read_ply, ".csv": _read_text, ".xyz": _read_text, ".obj": _read_mesh, ".stl": _read_mesh}
    readers |= dict.fromkeys((".tif", ".tiff"), lambda path: _read_dem(path, cloud))
    if path.suffix.lower() not in readers:
        raise SurveyError(path, "its suffix names no format", f"give one of {', '.join(readers)}")
    try:
        for data in readers[path.suffix.lower()](path):
            is_ground = ~np.isin(data.values.get("classification", 0), _NON_GROUND_CLASSES)
            if (is_valid := np.isfinite(data.points).all(1) & is_ground).any():
                yield data if is_valid.all() else data.select_rows(is_valid)
    except (OSError, ValueError, LookupError, RuntimeError, laspy.LaspyException, plyfile.PlyParseError, CRSError) as e:
        raise SurveyError(path, f"cannot be read ({e})", "check that it is complete and matches its suffix") from e


def _is_compatible(given: CRS, declared: CRS, xy: Float64) -> bool:
    """True if both mean the same by `xy` [2] and by any declared heights, whatever their names and axis order."""
    source, target = get_coordinate_system(declared), get_coordinate_system(given)
    heights = [(s.vertical and s.vertical.datum, round(s.height_unit_m, 5)) for s in (source, target)]
    if (source.has_height_axis and heights[0] != heights[1]) or source.plan.datum != target.plan.datum:
        return False
    if source.plan == target.plan or not source.is_georeferenced:
        return source.plan == target.plan
    return bool(np.linalg.norm(np.subtract(*(s.to_cartesian(np.append(xy, 0)) for s in (source, target)))) < 0.001)


def _convert_heights(data: Dataset, cloud: Dataset | None) -> Dataset:
    """To the unit of the CRS, or of the cloud's if the file declares none or only its horizontal part."""
    if data.height_unit_m is None:
        return data
    crs = cloud.crs if cloud and cloud.crs and data.crs in (None, get_plan_crs(cloud.crs)) else data.crs
    scale = data.height_unit_m / abs(get_coordinate_system(crs).height_unit_m)
    return replace(data, points=data.points * [1, 1, scale], height_unit_m=None)


def read_chunks(path: Path, crs: CRS | None = None, cloud: Dataset | None = None) -> Iterator[Dataset]:
    """At least one, and none empty. `crs` applies if the file declares none, or adds a height system that it lacks."""
    data, placement = None, read_placement(path)
    for data in _read_ground(path, cloud):
        if placement:
            _check_scale(path, placement.tags)
            wkt = placement.frames.crs_wkt
            yield replace(data, points=placement.to_map(data.points), crs=CRS(wkt) if wkt else None)
        elif crs and data.crs and not _is_compatible(crs, data.crs, data.points[0, :2]):
            raise SurveyError(path, f"declares {data.crs.name}, not {crs.name}", "give no CRS for it")
        else:
            yield _convert_heights(replace(data, crs=crs or data.crs), cloud)
    if data is None:
        extent = " under the cloud" if cloud and path.suffix.lower() in (".tif", ".tiff") else ""
        raise SurveyError(path, f"has no ground points{extent}", "check the file and its coordinate system")


def read_dataset(path: Path, crs: CRS | None = None, cloud: Dataset | None = None) -> Dataset:
    """`cloud` is given if `path` is its reference."""
    parts = []
    for part in read_chunks(path, crs, cloud):
        parts.append(part)
        _check_size(path, sum(len(part.points) for part in parts))
    return concatenate_datasets(parts)
