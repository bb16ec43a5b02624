"""Point clouds: LAS, LAZ, PLY, CSV and XYZ."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import laspy
import lazrs
import numpy as np
import plyfile
from pyproj.exceptions import CRSError
from scipy.spatial import KDTree

from exports.context import MapSamples
from exports.pieces import is_inside_box, merge_boxes_m, pad_box, read_samples_in_box
from exports.placing import Placement
from exports.source import ExportSource, transform_box
from water_core.arrays import Array
from water_core.chunks import compute_span, find_chunks, get_chunk_span
from water_core.crs import CoordinateSystem
from water_core.errors import OutputError

GROUND, BED, WATER_SURFACE, NO_BOTTOM = 2, 40, 42, 45
"""Classes of the LAS topo-bathy profile."""
_EXTRA_BYTES = {
    "depth": "Metres down; see the text record",
    "uncertainty": "95 % bound of z, metres",
    "depth_uncertainty": "95 % bound of depth, metres",
    "views": "Photos that show the point",
}
_COLUMNS = *"xyz", "nx", "ny", "nz", "red", "green", "blue", "classification", *_EXTRA_BYTES
_DTYPE = np.dtype({"names": _COLUMNS, "formats": 3 * ["f8"] + 3 * ["f4"] + 4 * ["u1"] + 3 * ["f4"] + ["u2"]})
_UNSCALED_EXTRA_BYTES = {"depth": "Unknown", "uncertainty": "95 % bound of z", "depth_uncertainty": "Unknown"}
_WATER_STEP_SPACINGS, _WATER_CHUNK_SIZE = 5, 200
"""The water surface's points lie on a lattice with this step, which is generated in chunks of this size."""


def build_point_table(part: MapSamples, placement: Placement) -> Array:
    samples = part.samples
    points = part.points if placement.frame == "map" else placement.from_local(samples.points_m)
    columns = *points.T, *placement.rotate_normals(samples.normals).T, *samples.rgb.T
    columns += np.where(samples.wet, BED, GROUND), part.depth_m, samples.uncertainty_m, part.depth_uncertainty_m
    return np.rec.fromarrays((*columns, samples.views), dtype=_DTYPE)


def _iterate_water_tables(source: ExportSource, placement: Placement) -> Iterator[Array]:
    """By chunks of the lattice, because the pieces' borders do not align with it."""
    if not source.options.water_surface:
        return
    step_m = _WATER_STEP_SPACINGS * source.spacing_m
    spans = (compute_span(piece.summary.box_m[:, :2] / step_m) for piece in source.pieces)
    for chunk in sorted(set().union(*(find_chunks(span, _WATER_CHUNK_SIZE) for span in spans))):
        box_m = get_chunk_span(chunk, _WATER_CHUNK_SIZE) * step_m
        nearby = MapSamples(read_samples_in_box(source.pieces, pad_box(box_m, step_m)), source)
        bed_m = nearby.samples.points_m[nearby.samples.wet, :2]
        cells = np.floor(np.concatenate([bed_m, nearby.unseen_water_m[:, :2]]) / step_m)
        centres = (np.unique(cells @ [1, 1j]) + 0.5 + 0.5j) * step_m
        points_m = np.column_stack([centres.real, centres.imag, source.water.get_height_m(centres.real, centres.imag)])
        points_m = points_m[is_inside_box(points_m, box_m)]
        has_bed = KDTree(bed_m, balanced_tree=False).query(points_m[:, :2], distance_upper_bound=step_m)[0] < step_m
        table = np.zeros(len(points_m), _DTYPE)
        table["x"], table["y"], table["z"] = placement.from_local(points_m).T
        table["nz"], table["classification"] = 1, np.where(has_bed, WATER_SURFACE, NO_BOTTOM)
        table["depth"] = table["uncertainty"] = table["depth_uncertainty"] = np.nan
        yield table


def _iterate_tables(source: ExportSource, placement: Placement) -> Iterator[Array]:
    pieces = source.track_progress("Writing points", source.pieces)
    ground = (build_point_table(source.to_map_samples(piece.load_samples()), placement) for piece in pieces)
    return filter(len, chain(ground, _iterate_water_tables(source, placement)))


def format_tags(placement: Placement) -> list[str]:
    """One line of ASCII for each tag."""
    lines = (" ".join(f"{name}: {value}".split()) for name, value in placement.tags.items())
    return [line.encode("ascii", "backslashreplace").decode() for line in lines]


def _to_las_wkt(wkt: str) -> str:
    """LAS 1.4 requires WKT1, whose default axis order is the file's. Only a projection that it lacks stays in WKT2."""
    system = CoordinateSystem(wkt)
    try:
        if system.vertical or not system.has_height_axis:
            return system.crs.to_wkt("WKT1_GDAL")
        # WKT1 has no 3-D CRS. PROJ writes and reads ellipsoidal heights in LAS as a vertical datum of type 2002.
        axis = system.crs.axis_info[2]
        name, unit = f"Ellipsoid ({axis.unit_name})", f'UNIT["{axis.unit_name}",{axis.unit_conversion_factor}]'
        vertical = f'VERT_CS["{name}",VERT_DATUM["Ellipsoid",2002],{unit},AXIS["Ellipsoidal height",UP]]'
        return f'COMPD_CS["{system.plan.name} + {name}",{system.crs.to_2d().to_wkt("WKT1_GDAL")},{vertical}]'
    except CRSError:
        return wkt


def _set_extra_ranges(header: laspy.LasHeader, extremes: dict[str, list[float]]) -> None:
    """laspy takes a range from each chunk's first point only, and has no public setter."""
    for field in header.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs:
        if values := [value for value in extremes[field.format_name()] if not np.isnan(value)]:
            field._raw_min()[:], field._raw_max()[:] = min(values), max(values)
        else:
            field.options &= ~(field.MIN_BIT_MASK | field.MAX_BIT_MASK)


def _build_las_header(path: Path, box_m: Array, placement: Placement) -> laspy.LasHeader:
    header = laspy.LasHeader(version="1.4", point_format=7)
    header.generating_software = placement.tags["software"]
    low, high = transform_box(box_m, placement.from_local)
    header.offsets, header.scales = np.floor(low), 1 / 10 ** np.array(placement.decimals)
    if ((high - header.offsets) / header.scales >= 2**31 - 1).any():
        raise OutputError(path.name, "the survey is too wide for the integers of LAS", "write a .ply, or give `area`")
    header.global_encoding.wkt = True
    if placement.crs_wkt is not None:
        header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(_to_las_wkt(placement.crs_wkt)))
    text = "\n".join(format_tags(placement)).encode() + b"\0"
    header.vlrs.append(laspy.VLR("LASF_Spec", 3, "Text area description", text))
    labels = _EXTRA_BYTES | (_UNSCALED_EXTRA_BYTES if "length_unit" in placement.tags else {})
    for name, label in labels.items():
        no_data = [np.nan] if _DTYPE[name].kind == "f" else None
        header.add_extra_dim(laspy.ExtraBytesParams(name, _DTYPE[name], label, no_data=no_data))
    return header


def write_las(path: Path, source: ExportSource, placement: Placement) -> None:
    header = _build_las_header(path, merge_boxes_m(source.pieces), placement)
    extremes: dict[str, list[float]] = {name: [] for name in _EXTRA_BYTES}
    try:
        with laspy.open(path, "w", header=header) as file:
            for table in _iterate_tables(source, placement):
                cloud = laspy.ScaleAwarePointRecord.zeros(len(table), header=header)
                for name in ("red", "green", "blue"):
                    cloud[name] = table[name].astype(np.uint16) * 257
                for name in (*"xyz", "classification", *_EXTRA_BYTES):
                    cloud[name] = table[name]
                cloud.return_number = cloud.number_of_returns = np.ones(len(table), np.uint8)
                cloud.synthetic = table["classification"] >= WATER_SURFACE
                file.write_points(cloud)
                for name, values in extremes.items():
                    values += np.fmin.reduce(table[name]), np.fmax.reduce(table[name])
            _set_extra_ranges(file.header, extremes)
    except lazrs.LazrsError as error:
        raise OSError(str(error)) from error


def format_ply_header(vertex_count: int, placement: Placement) -> str:
    """Without the closing line, end_header."""
    crs = " ".join((placement.crs_wkt or "local").split()).encode("ascii", "replace").decode()
    element = plyfile.PlyElement.describe(np.broadcast_to(np.zeros(1, _DTYPE), vertex_count), "vertex")
    comments = [f"crs {crs}", *format_tags(placement)]
    return plyfile.PlyData([element], byte_order="<", comments=comments).header.removesuffix("end_header")


def write_ply(path: Path, source: ExportSource, placement: Placement) -> None:
    vertex_count = source.point_count + sum(map(len, _iterate_water_tables(source, placement)))
    with path.open("wb") as file:
        file.write(f"{format_ply_header(vertex_count, placement)}end_header\n".encode())
        file.writelines(table.tobytes() for table in _iterate_tables(source, placement))


def write_text(path: Path, source: ExportSource, placement: Placement) -> None:
    """A .csv has a header and all columns except the normals. An .xyz has only coordinates."""
    is_csv = path.suffix.lower() == ".csv"
    names = [name for name in _COLUMNS if name not in ("nx", "ny", "nz")] if is_csv else list("xyz")
    formats = [f"%.{count}f" for count in placement.decimals]
    formats += [f"%.{3 + placement.extra_decimals}f" if _DTYPE[name].kind == "f" else "%d" for name in names[3:]]
    row_format = ("," if is_csv else " ").join(formats) + "\n"
    with path.open("w") as file:
        file.write(",".join(names) + "\n" if is_csv else "")
        for table in _iterate_tables(source, placement):
            for rows in np.array_split(table[names], len(table) // 50_000 + 1):
                file.write("".join(map(row_format.__mod__, rows.tolist())).replace("nan", ""))


WRITERS = {".laz": write_las, ".las": write_las, ".ply": write_ply, ".csv": write_text, ".xyz": write_text}
