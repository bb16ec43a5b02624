"""`bathyfacto assess`, on references that differ from the cloud by a known amount."""

import json
from dataclasses import replace

import laspy
import numpy as np
import pytest
import rasterio
from pyproj import CRS, Transformer

from bathyfacto.cli.main import main
from bathyfacto.workflow.assess import assess_cloud
from exports.accuracy.distances import MeshSurface
from exports.accuracy.iho_orders import compute_order_fractions
from tests.exports.scenes import DEGREES, FEET, LOCAL, UTM, compute_beach_height_m, export_file, is_in_hole, make_beach
from water_core.errors import SurveyError

LOWER_M = 0.07


def compute_true_points(x, y, frames=UTM):
    return frames.to_crs(np.column_stack([x, y, compute_beach_height_m(x, y) - LOWER_M]))


def draw_xy_m(count):
    return np.random.default_rng(0).uniform([-7.8, -4.8], [7.8, 4.8], (count, 2)).T


def write_table(path, frames):
    rows = (
        f"P{n},{x:.9f},{y:.9f},{z:.4f}\n" for n, (x, y, z) in enumerate(compute_true_points(*draw_xy_m(300), frames))
    )
    path.write_text("name,x,y,z\n" + "".join(rows))


def write_las(path, points, crs=None):
    header = laspy.LasHeader(point_format=6, version="1.4")
    header.offsets, header.scales = points[0], np.full(3, 1e-4)
    cloud = laspy.LasData(header)
    if crs:
        cloud.header.add_crs(crs)
    cloud.xyz = points
    cloud.write(path)


def write_dem(path, frames, cell):
    cells, west, north = round(30 / cell), frames.origin[0] - 15, frames.origin[1] + 15
    x, y = np.meshgrid(west + (np.arange(cells) + 0.5) * cell, north - (np.arange(cells) + 0.5) * cell)
    local = frames.from_crs(np.column_stack([x.ravel(), y.ravel(), np.full(x.size, 40)]))
    grid = {"transform": rasterio.Affine(cell, 0, west, 0, -cell, north), "crs": frames.crs_wkt, "nodata": -1}
    with rasterio.open(path, "w", "GTiff", cells, cells, 1, dtype="float32", **grid) as dem:
        dem.write(np.where(local[:, 0] > 7, -1, compute_true_points(*local[:, :2].T)[:, 2]).reshape(1, cells, cells))


def write_obj(path, frames):
    corners = compute_true_points(np.array([-20, 20, 20, -20]), np.array([-20, -20, 20, 20]), frames)
    path.write_text("".join(f"v {x} {y} {z}\n" for x, y, z in corners) + "f 1 2 3\nf 1 3 4\n")


def write_other_zone(path, frames):
    points = compute_true_points(*draw_xy_m(3000))
    points[:, 0], points[:, 1] = Transformer.from_crs(25833, 25832).transform(*points[:, :2].T)
    write_las(path, points, CRS(25832))


@pytest.mark.parametrize(
    ("frames", "name", "write_reference"),
    [
        (UTM, "points.csv", write_table),
        (FEET, "points.csv", write_table),
        (DEGREES, "points.csv", write_table),
        (LOCAL, "points.csv", write_table),
        (UTM, "sonar.las", lambda path, frames: write_las(path, compute_true_points(*draw_xy_m(2000)))),
        (UTM, "lidar.las", lambda path, frames: write_las(path, compute_true_points(*draw_xy_m(100_000)))),
        (UTM, "zone32.las", write_other_zone),
        (UTM, "coarse.tif", lambda path, frames: write_dem(path, frames, 0.5)),
        (UTM, "fine.tif", lambda path, frames: write_dem(path, frames, 0.04)),
        (UTM, "design.obj", write_obj),
        (FEET, "design.obj", write_obj),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_known_offset_is_reported_and_not_fitted_away(tmp_path, frames, name, write_reference):
    write_reference(tmp_path / name, frames)
    result = assess_cloud(export_file(tmp_path / "cloud.laz", make_beach(frames)), tmp_path / name)
    for errors in (*result.errors.values(), *result.by_depth.values()):
        assert (errors.bias_m, errors.rmse_m, errors.p95_m) == pytest.approx([LOWER_M] * 3, abs=0.002)
        assert errors.distance_mean_m == pytest.approx(LOWER_M / np.sqrt(1 + 0.25**2 + 0.05**2), abs=0.002)
        assert errors.deviation_m < 0.002 and errors.within_uncertainty < 0.001
    assert list(result.errors) == ["all", "bed", "land"] and "2 to 2.5 m" in result.by_depth
    assert result.covered == pytest.approx(1 - np.pi * 1.45**2 / 155, abs=0.03)
    assert result.completeness["0.1 m"] < result.completeness["0.2 m"] == pytest.approx(result.covered, abs=0.02)


def test_noise_is_measured_as_a_normal_distribution(tmp_path):
    beach = make_beach()
    beach.candidates.points_m[:, 2] += np.random.default_rng(1).normal(-LOWER_M, 0.1, 16_000)
    write_obj(tmp_path / "true.obj", UTM)
    result = assess_cloud(export_file(tmp_path / "cloud.ply", beach), tmp_path / "true.obj")
    bed = result.errors["bed"]
    assert (bed.bias_m, bed.deviation_m, bed.p95_m) == pytest.approx((0, 0.1, 0.196), abs=0.005)
    assert bed.within_uncertainty == pytest.approx(0.383, abs=0.015)
    assert list(result.iho_orders.values()) == pytest.approx([0.867, 0.988, 1, 1], abs=0.012)


def test_the_limits_grow_with_depth():
    fractions = compute_order_fractions(np.array([0.26, -0.26, 0.262]), np.array([0.0, 10, 10]))
    assert fractions == {"Exclusive": 0, "Special": pytest.approx(1 / 3), "1a and 1b": 1, "2": 1}


@pytest.mark.parametrize(
    ("name", "frame"), [("a.csv", "map"), ("a.xyz", "local"), ("a.las", "scene"), ("a.tif", "map"), ("mesh.ply", "map")]
)
def test_exported_files_agree_with_the_exported_cloud(tmp_path, name, frame):
    other = export_file(tmp_path / name, make_beach(water_surface=name != "a.xyz"), frame=frame)
    assert assess_cloud(export_file(tmp_path / "cloud.laz", make_beach()), other).errors["all"].p95_m < 0.01


def test_a_point_beside_a_wall_is_measured_across_it():
    corners = np.array([[0, -5, 0], [0, 5, 0], [0, -5, 2], [0, 5, 2], [5, -5, 0], [5, 5, 0]], float)
    mesh = MeshSurface(corners, np.array([[0, 1, 2], [1, 3, 2], [0, 4, 1], [1, 4, 5]]))
    distances = mesh.measure_distances(np.array([[0.03, 0, 1], [3, 0, -0.2], [9, 0, 0]]))
    assert distances.above_m == pytest.approx([0.03, -0.2, np.nan], abs=1e-5, nan_ok=True)


def test_the_command_names_each_check_point_and_those_in_gaps(tmp_path, capsys):
    write_table(tmp_path / "points.csv", UTM)
    export_file(tmp_path / "cloud.laz", make_beach(deck=True))
    arguments = ["assess", str(tmp_path), "--reference", str(tmp_path / "points.csv")]
    assert main([*arguments, "--json"]) == 0
    errors = np.array([error for _, error in json.loads(capsys.readouterr().out)["check_points"]], float)
    assert np.isnan(errors[is_in_hole(*draw_xy_m(300), -0.15)]).all() and np.nanmax(np.abs(errors - LOWER_M)) < 0.015
    assert main(arguments) == 0
    assert "not covered" in capsys.readouterr().out


def test_an_external_cloud_gets_depths_from_a_level(tmp_path):
    write_las(tmp_path / "external.las", make_beach().points)
    write_obj(tmp_path / "true.obj", UTM)
    assert assess_cloud(tmp_path / "external.las", tmp_path / "true.obj").iho_orders == {}
    assert (
        assess_cloud(tmp_path / "external.las", tmp_path / "true.obj", 40.0, "EPSG:25833").iho_orders["Exclusive"] == 1
    )


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "write_reference", "message"),
    [
        ("none.las", lambda path: None, "not a file"),
        ("a.e57", lambda path: path.write_text("?"), "names no format"),
        ("a.obj", lambda path: path.write_text("v 1 2 3"), "cannot be read"),
        ("a.tif", lambda path: path.write_text("?"), "cannot be read"),
        ("depth.tif", lambda path: export_file(path, make_beach()), "grid of heights"),
        *(
            (name, lambda path: truncate_file(export_file(path, make_beach())), "cannot be read")
            for name in ("a.las", "a.laz", "a.ply")
        ),
        ("far.las", lambda path: write_las(path, make_beach().points + np.array([500, 0, 0])), "does not overlap"),
        (
            "far.tif",
            lambda path: export_file(path, make_beach(replace(UTM, origin=(4e5, 5.4e6, 40.0)))),
            "under the cloud",
        ),
        ("geoid.las", lambda path: write_las(path, make_beach().points, CRS("EPSG:25833+7837")), "geoid"),
    ],
)
def test_a_bad_reference_is_refused(tmp_path, name, write_reference, message):
    write_reference(tmp_path / name)
    with pytest.raises(SurveyError, match=message):
        assess_cloud(export_file(tmp_path / "cloud.laz", make_beach()), tmp_path / name)


def write_rows(path, header, points):
    path.write_text(header + "".join(f"\n{x},{y},{z}" for x, y, z in points))
    return path


def test_soundings_are_measured_from_the_water_level(tmp_path):
    cloud, points = export_file(tmp_path / "cloud.laz", make_beach()), compute_true_points(*draw_xy_m(50))
    points[:, 2] = 45 - points[:, 2]
    for heading, factor in (("Depth", 1), ("Z (depth ft)", 1 / 0.3048), ("Depth", -1)):
        reference = write_rows(tmp_path / "soundings.csv", f"x,y,{heading}", points * [1, 1, factor])
        assert assess_cloud(cloud, reference, 45.0).errors["all"].median_m == pytest.approx(LOWER_M, abs=0.01)
    with pytest.raises(SurveyError, match=r"relative to the water.*water_level"):
        assess_cloud(cloud, reference)
    with pytest.raises(SurveyError, match=r"as a height.*as a depth"):
        assess_cloud(cloud, write_rows(reference, "x,y,z", points), 45.0)


def test_the_reference_crs_applies_to_a_table_that_declares_none(tmp_path):
    cloud, points = export_file(tmp_path / "cloud.laz", make_beach()), compute_true_points(*draw_xy_m(50))
    points = np.transpose(Transformer.from_crs(25833, 25832).transform(*points.T))
    result = assess_cloud(cloud, write_rows(tmp_path / "points.csv", "x,y,z", points), reference_crs="EPSG:25832")
    assert result.errors["all"].median_m == pytest.approx(LOWER_M, abs=0.01)
    with pytest.raises(SurveyError, match="declares ETRS89 / UTM zone 32N"):
        assess_cloud(cloud, write_rows(tmp_path / "points.csv", "EPSG:25832", points), reference_crs="EPSG:25833")


def test_errors_are_grouped_by_the_depth_of_the_reference(tmp_path):
    x, y, z = UTM.to_crs(np.array([0.4, 0.0, -1.6]))  # The cloud's depth there is 0.9 m.
    (tmp_path / "point.csv").write_text(f"name,x,y,z\nP,{x},{y},{z}\n")
    result = assess_cloud(export_file(tmp_path / "cloud.laz", make_beach()), tmp_path / "point.csv")
    assert list(result.by_depth) == ["1.5 to 2 m"] and result.errors["bed"].bias_m == pytest.approx(0.7, abs=0.002)
