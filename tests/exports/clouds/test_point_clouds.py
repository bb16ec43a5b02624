"""Clouds and meshes, read back by independent code."""

import csv
import json
import struct
import subprocess
import sys
from dataclasses import replace
from importlib import import_module

import laspy
import numpy as np
import pytest
from pyproj import CRS, Transformer

from exports.clouds import point_clouds
from exports.context import ExportContext
from exports.formats import choose_target
from exports.options import ExportOptions
from tests.exports.scenes import DEGREES, FEET, LOCAL, UTM, compute_beach_height_m, export_file, is_in_hole, make_beach
from water_core.crs import CoordinateSystem, add_ellipsoidal_axis, to_wkt
from water_core.errors import OutputError
from water_core.frames import Frames


def read_las(path):
    """Straight from the LAS 1.4 specification: the header, the records, and point format 7 with its extra bytes."""
    data = path.read_bytes()
    size, start, count, form, length = struct.unpack_from("<HIIBH", data, 94)
    assert data[:4] == b"LASF" and tuple(data[24:26]) == (1, 4) and form == 7 and data[6] & 16
    records = {}
    for _ in range(count):
        number, bytes_after = struct.unpack_from("<HH", data, size + 18)
        records[number], size = data[size + 54 : size + 54 + bytes_after], size + 54 + bytes_after
    extras = [records[4][offset : offset + 192] for offset in range(0, len(records[4]), 192)]
    fields = [("xyz", "<i4", 3), ("", "V4"), ("class", "u1"), ("", "V13"), ("rgb", "<u2", 3)]
    fields += [(extra[4:36].rstrip(b"\0").decode(), {9: "<f4", 3: "<u2"}[extra[2]]) for extra in extras]
    points = np.frombuffer(data, fields, struct.unpack_from("<Q", data, 247)[0], start)
    assert points.itemsize == length
    scales, offsets = np.frombuffer(data, "<f8", 6, 131).reshape(2, 3)
    return points["xyz"] * scales + offsets, points, records


@pytest.mark.parametrize("frames", [UTM, FEET, DEGREES, LOCAL], ids=["utm", "feet", "degrees", "local"])
def test_las_holds_the_bed_its_depths_and_its_crs(tmp_path, frames):
    xyz, points, records = read_las(export_file(tmp_path / "a.las", make_beach(frames)))
    x, y, z = frames.from_crs(xyz).T
    assert (
        np.abs(z - compute_beach_height_m(x, y)).max() < 0.001 and not is_in_hole(x, y, -0.01).any() and len(x) > 15_000
    )
    bed = points["class"] == 40
    assert set(points["class"]) == {2, 40} and z[bed].max() < 0.001 and z[~bed].min() > -0.001
    assert points["depth"][bed] == pytest.approx(-z[bed], abs=0.001) and np.isnan(points["depth"][~bed]).all()
    assert np.allclose(points["uncertainty"], 0.05) and np.allclose(points["depth_uncertainty"][bed], 0.075)
    assert (points["rgb"] >> 8 == [200, 150, 90]).all() and (points["views"] == 9).all()
    assert b"the water surface at mid-survey" in records[3]
    assert CRS(records[2112].rstrip(b"\0").decode()) == CRS(frames.crs_wkt) if frames.crs_wkt else 2112 not in records


@pytest.mark.parametrize("suffix", ["las", "laz"])
def test_extra_fields_declare_their_range_and_no_data_value(tmp_path, suffix):
    beach = make_beach(water_surface=True)
    beach.candidates.views[5000], beach.candidates.uncertainty_m[7] = 12, 0.4
    cloud = laspy.read(export_file(tmp_path / f"a.{suffix}", beach))
    record = cloud.header.vlrs.get("ExtraBytesVlr")[0].record_data_bytes()
    for index, name in enumerate(("depth", "uncertainty", "depth_uncertainty", "views")):
        layout = "<3xB36x" + 3 * ("Q16x" if name == "views" else "d16x")
        options, no_data, *extremes = struct.unpack_from(layout, record, 192 * index)
        assert extremes == [np.nanmin(cloud[name]), np.nanmax(cloud[name])]
        assert options == 6 if name == "views" else options == 7 and np.isnan(no_data)


def test_a_field_without_values_declares_no_range(tmp_path):
    beach = make_beach()
    beach.candidates.wet[:] = False
    assert read_las(export_file(tmp_path / "a.las", beach))[2][4][3] == 1


@pytest.mark.parametrize(
    ("crs", "origin"),
    [
        (CRS(2193), (1_750_000.0, 5_430_000.0, 40.0)),
        (CRS("EPSG:3006+5613"), (670_000.0, 6_580_000.0, 40.0)),
        (CRS(25833).to_3d(), UTM.origin),
        (add_ellipsoidal_axis(CRS(2229)), FEET.origin),
    ],
    ids=["north first", "compound", "ellipsoidal", "ellipsoidal feet"],
)
def test_las_declares_its_crs_as_wkt1(tmp_path, crs, origin):
    xyz, _, records = read_las(export_file(tmp_path / "a.las", make_beach(Frames(to_wkt(crs), origin))))
    wkt = records[2112].rstrip(b"\0").decode()
    assert wkt.startswith(("PROJCS[", "COMPD_CS["))
    actual, expected = CoordinateSystem(wkt), CoordinateSystem(crs)
    assert (actual.has_height_axis, actual.vertical) == (expected.has_height_axis, expected.vertical)
    assert actual.to_cartesian(xyz[:9]) == pytest.approx(expected.to_cartesian(xyz[:9]), abs=1e-5)


def test_laz_is_the_same_but_smaller(tmp_path):
    las, laz = (export_file(tmp_path / name, make_beach()) for name in ("a.las", "a.laz"))
    assert laspy.read(laz).points.array.tobytes() == read_las(las)[1].tobytes()
    assert laz.stat().st_size < las.stat().st_size / 3


def test_a_chart_datum_in_feet_gives_depths_in_metres_and_drying_heights(tmp_path):
    beach = make_beach(FEET, chart_datum=97.0, chart_datum_name="MLLW")
    xyz, points, records = read_las(export_file(tmp_path / "a.las", beach))
    bed = points["class"] == 40
    assert points["depth"][bed] == pytest.approx((97 - xyz[bed, 2]) * 1200 / 3937, abs=0.001)
    assert points["depth"][bed].min() < -0.9 and np.allclose(points["depth_uncertainty"][bed], 0.05)
    assert b"MLLW, at height 97.000" in records[3]


def test_the_water_surface_classifies_where_no_bottom_was_found(tmp_path):
    xyz, points, _ = read_las(export_file(tmp_path / "a.las", make_beach(water_surface=True)))
    modelled, unseen = (UTM.from_crs(xyz[points["class"] == number]) for number in (42, 45))
    assert np.abs(modelled[:, 2]).max() < 0.001 and modelled[:, 0].max() < 5.5
    assert len(unseen) > 8 and is_in_hole(*unseen[:, :2].T).all()


def test_ply_normals_are_perpendicular_to_the_surface_on_the_grid(tmp_path):
    cloud = import_module("open3d").io.read_point_cloud(str(export_file(tmp_path / "a.ply", make_beach())))
    points = np.array(cloud.points)
    assert points == pytest.approx(make_beach().points, abs=1e-6)
    fitted = np.linalg.svd(points - points.mean(0), full_matrices=False)[2][2]
    assert np.abs(np.array(cloud.normals) - fitted * np.sign(fitted[2])).max() < 1e-3


def test_text_keeps_millimetres_and_leaves_land_without_depth(tmp_path):
    cloud = import_module("open3d").io.read_point_cloud(str(export_file(tmp_path / "a.xyz", make_beach())))
    assert np.abs(np.array(cloud.points) - make_beach().points).max() <= 0.00051
    rows = list(csv.DictReader(export_file(tmp_path / "a.csv", make_beach()).read_text().splitlines()))
    assert {row["depth"] for row in rows if row["classification"] == "2"} == {""}
    assert float(rows[0]["depth"]) == pytest.approx(40 - float(rows[0]["z"]), abs=0.0011)
    sidecar = json.loads((tmp_path / "a.csv.frame.json").read_text())
    assert CRS(sidecar["frames"]["crs_wkt"]).to_epsg() == 25833 and "mid-survey" in sidecar["tags"]["depth_reference"]


@pytest.mark.parametrize("frame", ["local", "scene"])
def test_the_sidecar_matrices_convert_a_cloud_to_the_map(tmp_path, frame):
    xyz, _, records = read_las(export_file(tmp_path / "a.las", make_beach(), frame=frame))
    sidecar = json.loads((tmp_path / "a.las.frame.json").read_text())
    matrix = np.array(sidecar["geocentric_from_local"]) @ sidecar["local_from_file"]
    to_map = Transformer.from_crs("EPSG:4936", CRS("EPSG:25833").to_3d())
    assert (
        np.abs(np.transpose(to_map.transform(*(xyz @ matrix[:3, :3].T + matrix[:3, 3]).T)) - make_beach().points).max()
        < 1e-3
    )
    assert 2112 not in records and np.abs(xyz).max() < {"local": 8, "scene": 1}[frame]
    export_file(tmp_path / "a.las", make_beach(), overwrite=True)
    assert not (tmp_path / "a.las.frame.json").exists()


@pytest.mark.parametrize(("name", "frame"), [("mesh.ply", "map"), ("a.obj", "local")])
def test_a_mesh_lies_on_the_bed_and_leaves_the_hole_open(tmp_path, name, frame):
    mesh = import_module("open3d").io.read_triangle_mesh(str(export_file(tmp_path / name, make_beach(), frame=frame)))
    x, y, z = (UTM.from_crs(np.array(mesh.vertices)) if frame == "map" else np.array(mesh.vertices)).T
    assert np.quantile(np.abs(z - compute_beach_height_m(x, y)), 0.95) < 0.015 and not is_in_hole(x, y, -0.15).any()
    assert mesh.get_surface_area() == pytest.approx((160 - np.pi * 1.5**2) * 1.03, rel=0.06)
    assert np.array(mesh.compute_triangle_normals().triangle_normals)[:, 2].mean() > 0.9


def test_a_file_is_neither_overwritten_by_default_nor_left_incomplete(tmp_path, monkeypatch):
    (path := tmp_path / "a.laz").write_text("mine")
    with pytest.raises(OutputError, match="already exists"):
        export_file(path, make_beach())

    def raise_disk_full(staged, *_):
        staged.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setitem(point_clouds.WRITERS, ".laz", raise_disk_full)
    with pytest.raises(OutputError, match="No space"):
        export_file(path, make_beach(), overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("dem.tif", "elevation"),
        ("Site_DEPTH.TIF", "depth"),
        ("depth_uncertainty.tif", "uncertainty"),
        ("water_depth.tif", "depth"),
        ("water_surface.tif", "water-surface"),
        ("clearwater.tif", "elevation"),
        ("depth.ply", "cloud"),
        ("mesh.ply", "mesh"),
    ],
)
def test_a_file_name_selects_its_layer(tmp_path, name, layer):
    assert choose_target(tmp_path / name).layer == layer


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda directory: choose_target(directory / "a.e57"), "names no format"),
        (lambda directory: choose_target(directory / "a.COPC.laz"), "COPC. is not supported"),
        (lambda directory: choose_target(directory / "a.laz", "depth"), "use .tif"),
        (lambda directory: choose_target(directory / "a.tif", frame="scene"), "map frame"),
        (lambda directory: make_beach(chart_datum=-1.2), "water level of 40.00"),
        (lambda directory: make_beach(chart_datum=np.nan), "water level"),
        (lambda directory: make_beach(cell_size=0.001), "0.1 or more"),
        (lambda directory: ExportOptions(fill_gaps=np.inf), "not a length"),
        (lambda directory: ExportOptions(cell_size=0), "not a length"),
        (lambda directory: ExportOptions(chart_datum_name="LAT"), "no height"),
        (lambda directory: ExportOptions(1.0, "LAT\nend_header"), "line of text"),
        (lambda directory: export_file(directory / "a.gpkg", make_beach(contour_interval=1e-9)), "levels"),
    ],
)
def test_invalid_options_are_refused(tmp_path, attempt, message):
    with pytest.raises(OutputError, match=message):
        attempt(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_non_ascii_source_stays_one_line_of_a_header(tmp_path):
    beach = make_beach()
    survey = beach.context.survey
    survey = replace(survey, water=replace(survey.water, source="Pegel Süd\nend_header"))
    path = export_file(tmp_path / "a.ply", replace(beach, context=ExportContext(survey)))
    assert len(import_module("open3d").io.read_point_cloud(str(path)).points) == len(beach.points)


def test_a_cloud_imports_no_heavy_library(tmp_path):
    script = (
        "import sys, pathlib, bathyfacto.workflow.run; from tests.exports.scenes import *;"
        "export_file(pathlib.Path(sys.argv[1]), make_beach()); print(*sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "a.laz"], capture_output=True, text=True, check=True
    )
    assert not {"rasterio", "pyogrio", "open3d", "matplotlib", "pycolmap", "torch"} & set(result.stdout.split())
