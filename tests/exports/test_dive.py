"""Deliverables from cameras in the water."""

import json
import re
from dataclasses import replace

import laspy
import numpy as np
import pytest
import rasterio
from bs4 import BeautifulSoup

from bathyfacto.cli.commands import print_report
from bathyfacto.workflow.assess import assess_cloud
from data_adapters.simulator.dive import COASTAL
from exports.context import ExportContext, MapSamples
from exports.options import ExportOptions
from exports.package import write_package
from exports.pieces import to_pieces
from exports.surface import Surface, SurfaceProvenance
from tests.exports.scenes import export_file, make_beach
from tests.water_mvs.dives import compute_errors_m
from water_core.errors import OutputError, SurveyError
from water_core.survey import Bounds
from water_core.water import Water


def test_a_huge_box_gets_coarser_cells(rendered_dive):
    survey = replace(rendered_dive.survey, bounds=Bounds((-2000.0,) * 3, (2000.0,) * 3, 0.04))
    assert ExportContext(survey, ExportOptions()).cell_m == pytest.approx(4)
    with pytest.raises(OutputError, match="cells"):
        ExportContext(survey, ExportOptions(cell_size=0.1))


def export_package(directory, samples, survey, capsys, **options):
    surface = Surface(to_pieces(samples), SurfaceProvenance(survey, "water-splat", "cpu", 10, "digest", COASTAL))
    report = write_package(directory, "dive", surface, ExportOptions(**options), "cloud.laz", {}, {}, lambda *_: None)
    print_report(report, directory)
    text = BeautifulSoup((directory / "report.html").read_text(), "html.parser").body.get_text(" ")
    summary = capsys.readouterr().out.replace(str(directory), "")
    return json.loads((directory / "report.json").read_text()), text, summary


def test_with_no_level_there_are_heights_and_optics_but_no_depths(dive, rendered_dive, dive_samples, tmp_path, capsys):
    report, page, summary = export_package(tmp_path, dive_samples, rendered_dive.survey, capsys)
    names = {"cloud.laz", "dem.tif", "uncertainty.tif", "orthophoto.tif", "report.html", "report.json"}
    assert {path.name for path in tmp_path.iterdir()} == names
    assert report["optics"] == {name: list(rgb) for name, rgb in vars(COASTAL).items()} | {"jerlov_type": "III"}
    assert all(report[name] is None for name in ("depth_m", "water_level", "refractive_index", "flight"))
    assert all("0.350" in text and "Jerlov III" in text for text in (page, summary))
    assert not re.search("refracti|flight|flying|None|nan", page + summary, re.IGNORECASE)
    assert np.isnan(laspy.read(tmp_path / "cloud.laz")["depth"]).all()
    with rasterio.open(tmp_path / "dem.tif") as dem, rasterio.open(tmp_path / "uncertainty.tif") as bounds:
        cells = np.nonzero(dem.read_masks(1))
        points_m, bound_m = np.column_stack([*dem.xy(*cells), dem.read(1)[cells]]), bounds.read()[:, cells[0], cells[1]]
    assert len(points_m) * report["cell_m"] ** 2 == pytest.approx(report["bed_area_m2"], abs=0.1)
    assert len(bound_m) == 1 and (compute_errors_m(dive, points_m) < bound_m).mean() > 0.98
    checks_m = dive_samples.points_m[compute_errors_m(dive, dive_samples.points_m) < 1e-3][::200]
    np.savetxt(tmp_path / "checks.csv", checks_m - [0, 0, 0.02], delimiter=",", header="x,y,z", comments="")
    assert assess_cloud(tmp_path, tmp_path / "checks.csv").errors["all"].median_m == pytest.approx(0.02, abs=0.003)


@pytest.mark.parametrize(("water", "datum"), [(Water(12.0), None), (None, 12.0)])
def test_a_level_or_a_datum_gives_depths(rendered_dive, tmp_path, capsys, water, datum):
    dive_samples = rendered_dive.sample_surface(stride=2, survey=(survey := replace(rendered_dive.survey, water=water)))
    report, page, _ = export_package(tmp_path, dive_samples, survey, capsys, chart_datum=datum)
    cloud = laspy.read(tmp_path / "cloud.laz")
    assert np.allclose(cloud["depth"], 12 - np.array(cloud.z), atol=1e-3)
    assert np.allclose(cloud["depth_uncertainty"], cloud["uncertainty"])
    assert {"depth", "contours"} < set(report["files"]) and ("water-surface" in report["files"]) == bool(water)
    assert report["depth_m"]["median"] == pytest.approx(12, abs=1) and "at the deepest" in page


def test_outputs_that_need_a_level_are_refused_without_one(rendered_dive, dive_samples, tmp_path):
    for name in ("depth.tif", "water_surface.tif", "contours.gpkg"):
        with pytest.raises(OutputError, match="`water_level`"):
            export_file(tmp_path / name, MapSamples(dive_samples, ExportContext(rendered_dive.survey)))
    for option in ({"water_surface": True}, {"contour_interval": 1.0}, {"chart_datum": -50.0}):
        with pytest.raises(OutputError, match=next(iter(option))):
            ExportContext(rendered_dive.survey, ExportOptions(**option))
    assert not any(tmp_path.iterdir())


def test_with_no_scale_no_output_states_metres(rendered_dive, dive_samples, tmp_path, capsys):
    survey = replace(rendered_dive.survey, scaled=False)
    report, page, summary = export_package(tmp_path, dive_samples, survey, capsys)
    assert report["optics"]["attenuation_per_unit"] == [0.35, 0.11, 0.14] and report["optics"]["jerlov_type"] is None
    assert not re.search(r'_m2?"', json.dumps(report)) and not re.search(r"metre|\bc?m\b|m²|Jerlov", page + summary)
    others = [
        export_file(tmp_path / name, MapSamples(dive_samples, ExportContext(survey))) for name in ("a.ply", "a.csv")
    ]
    for path in (*tmp_path.glob("*.tif"), tmp_path / "cloud.laz", *tmp_path.glob("a.*")):
        assert b"metre" not in path.read_bytes()
    for path in (tmp_path, tmp_path / "dem.tif", *others):
        with pytest.raises(SurveyError, match="no scale"):
            assess_cloud(path, others[0])
    with pytest.raises(OutputError, match="`scale`"):
        ExportContext(survey, ExportOptions(chart_datum=12.0))


def test_a_flight_reports_its_optics_beside_its_refraction(tmp_path, capsys, omit_figures):
    beach = make_beach()
    report, page, summary = export_package(tmp_path, beach.candidates, beach.context.survey, capsys)
    assert report["optics"]["backscatter_per_m"] == [0.28, 0.1, 0.12] and report["refractive_index"] == 1.34
    assert all("Jerlov type is  III" in text or "Jerlov III" in text for text in (page, summary))
