import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pyproj import CRS

from bathyfacto.cli.inspect import inspect
from benchmarks.simulation.dive_files import write_video
from data_adapters.prepare import PrepareOptions, prepare
from tests.data_adapters.cameras import writers as w
from water_sfm.difficulty import compute_delentropy


def inspect_as_json(capsys, source, **options):
    inspect(source, json=True, **options)
    return json.loads(capsys.readouterr().out)


def test_json_gives_positions_in_the_crs_and_on_the_ellipsoid(tmp_path, capsys):
    w.write_photos(tmp_path)
    report = inspect_as_json(capsys, w.write_metashape(tmp_path).parent)
    assert (report["crs"], report["missing"]) == ("EPSG:32755", []) and report["marker_rms_px"] < 1e-3
    for key, crs, tolerance in [("position", w.UTM, 1e-4), ("lon_lat_height", 4326, 1e-6)]:
        expected = w.to_crs(w.POSES[:, :3, 3], crs)
        np.testing.assert_allclose([camera[key] for camera in report["cameras"]], expected, atol=tolerance, rtol=0)
    assert report["coverage"]["pixel_m"] == pytest.approx(18 / w.FOCAL, rel=0.03)


def test_the_reprojection_error_is_that_of_the_picked_pixels(tmp_path, capsys, monkeypatch):
    rng, exact = np.random.default_rng(0), w.project_with_opencv
    monkeypatch.setattr(w, "project_with_opencv", lambda pose, enu: exact(pose, enu) + rng.normal(0, 0.5, 2))
    # Each marker's three coordinates absorb a little of the noise.
    report = inspect_as_json(capsys, w.write_metashape(tmp_path))
    assert report["marker_rms_px"] == pytest.approx(0.5 * np.sqrt(2 - 3 / 7), rel=0.25)


def test_an_unknown_geoid_leaves_heights_blank_and_is_reported_as_missing(tmp_path, capsys):
    file = w.write_metashape(tmp_path, crs=CRS("EPSG:32755+3855"), cameras=None, markers=None)
    report, height_m = inspect_as_json(capsys, file), w.to_crs(w.POSES[0, :3, 3])[2]
    camera = report["cameras"][0]
    assert camera["position"][2] is None and camera["lon_lat_height"][2] == pytest.approx(height_m)
    assert "--geoid-height" in report["missing"][-1] and "images" in report["missing"][0]
    assert inspect_as_json(capsys, file, geoid_height=50.0)["cameras"][0]["position"][2] == pytest.approx(height_m - 50)


def test_markers_far_below_the_chunks_region_are_noted(tmp_path, capsys):
    centre = " ".join(map(str, w.ROTATION.T @ -w.TRANSLATION / w.SCALE))
    options = {"frame": "", "extra_xml": f"<region><center>{centre}</center></region>"}
    assert inspect_as_json(capsys, w.write_metashape(tmp_path, **options))["notes"] == []
    path = w.write_metashape(tmp_path, markers=lambda enu: w.to_crs(enu) - [0, 0, 45], **options)
    (note,) = inspect_as_json(capsys, path)["notes"]
    assert "45.0 m below" in note and "above sea level" in note


def test_unposed_photos_report_their_gnss_positions(tmp_path, capsys):
    w.write_photos(tmp_path)
    report = inspect_as_json(capsys, tmp_path)
    assert report["crs"] == "EPSG:32755" and "marker_rms_px" not in report
    assert report["cameras"][0]["position"] == pytest.approx(w.to_crs(w.POSES[0, :3, 3]), abs=1e-3)


def test_the_summary_imports_no_heavy_library(tmp_path):
    script = (
        "import sys, pathlib; from bathyfacto.cli.inspect import inspect; inspect(pathlib.Path(sys.argv[1]));"
        "assert not {'torch', 'nerfstudio', 'numba', 'scipy', 'cv2'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, w.write_metashape(tmp_path)]
    printed = subprocess.run(command, check=True, capture_output=True, text=True, cwd=Path(__file__).parents[3]).stdout
    assert "WGS 84 / UTM zone 55S (EPSG:32755)" in printed and "5, reprojection error 0.00 px" in printed


@pytest.mark.parametrize("form", ["model", "photos", "prepared", "video"])
def test_a_dive_is_described_as_one_with_no_advice_for_flights(form, dive, raw_dive, tmp_path, capsys):
    source = raw_dive / "images" if form == "photos" else raw_dive
    if form == "prepared":
        prepare(raw_dive, source := tmp_path / "prepared", PrepareOptions(keep_poses=True, viewpoint="water"))
    elif form == "video":
        source = write_video(replace(dive, frame_count=5), tmp_path / "dive.mp4").parent
    report = inspect_as_json(capsys, source, viewpoint="water" if form == "model" else None)
    assert report["underwater"] and report["missing"] == [] and report["coverage"] is None
    assert report["delentropy"]["mean"] == pytest.approx(compute_delentropy(dive.render_frame(2).photo), abs=0.4)
    if form in ("model", "prepared"):
        assert report["path_length"] == pytest.approx(
            np.linalg.norm(np.diff(dive.poses[:, :3, 3], axis=0), axis=1).sum()
        )
        assert report["scene_distance"] == pytest.approx(np.median(dive.render_frame(2).range_m), rel=0.3)
    elif form == "video":
        assert report["video"] == {"width": 160, "height": 120, "frames": 5, "seconds": 0.5}
    inspect(source, viewpoint="water")
    assert not re.search("Ground pixel|Overlap|GNSS|level|Flown", capsys.readouterr().out)
