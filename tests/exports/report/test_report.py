"""The complete package of files, and its report in a browser."""

import json
from dataclasses import replace

import numpy as np
import pytest

from exports.options import ExportOptions
from exports.package import write_package
from exports.pieces import to_pieces
from exports.surface import Surface, SurfaceProvenance, load_surface, save_surface
from tests.browser import open_chromium
from tests.exports.scenes import FEET, make_beach
from water_core.errors import RunError
from water_core.survey import Alignment, MarkerError

HOSTILE = "<img src=x onerror=\"document.title='ran'\"> {{ 7 * 7 }} $x$"


def make_surface(beach):
    alignment = Alignment(True, 1234, 0.3, 0.01, 0.02, 0.001, (MarkerError(HOSTILE, True, (0.01, 0.02, -0.03)),))
    survey = replace(beach.context.survey, notes=(HOSTILE,), alignment=alignment)
    return Surface(
        to_pieces(beach.candidates),
        SurfaceProvenance(survey, "bathyfacto", "cpu", 10, "digest", None, 7, (0.002, 0.009)),
    )


def export_package(directory, surface):
    write_package(directory, HOSTILE, surface, ExportOptions(), "cloud.laz", {}, {"train": 2.0}, lambda *_: None)
    return json.loads((directory / "report.json").read_text())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    export_package(directory := tmp_path_factory.mktemp("package"), make_surface(make_beach(FEET)))
    return directory


def test_the_report_values_match_the_beach(directory):
    report = json.loads((directory / "report.json").read_text())
    assert {path.name for path in directory.iterdir()} == {*report["files"].values(), "report.html", "report.json"}
    assert report["unseen_area_m2"] == pytest.approx(np.pi * 1.5**2, rel=0.1)
    assert report["bed_area_m2"] == pytest.approx(120 - np.pi * 1.5**2, rel=0.02)
    assert report["depth_m"]["most"] == pytest.approx(3.25, abs=0.05)
    assert report["water_level"] == pytest.approx(100) and "NAVD88" in report["height_datum"]
    assert (report["tiles"], report["seam_m"]) == (7, [0.002, 0.009])
    assert "median 0.002 m; 95 % under 0.009 m" in (directory / "report.html").read_text()
    assert report["gnss_rms_m"] == [0, 0, 0.02] and report["iho_orders"]["Exclusive"] == 1
    # Seen from nearly straight above, the bed seems to lie at 1 / index of its depth.
    assert report["refraction_correction_m"]["most"] == pytest.approx(3.25 * (1 - 1 / 1.34), rel=0.03)


def test_the_page_renders_offline_and_escapes_user_text(directory):
    with open_chromium() as browser:
        browser.get((directory / "report.html").as_uri())
        widths = browser.execute_script(
            "return Object.fromEntries([...document.images].map(i => [i.id, i.naturalWidth]))"
        )
        text, title = browser.execute_script("return document.body.innerText"), browser.title
        fetched = browser.execute_script("return performance.getEntriesByType('resource').length")
        overflow = browser.execute_script("return document.documentElement.scrollWidth - innerWidth")
        log_entries = browser.get_log("browser")
    assert set(widths) == {
        "depth",
        "sections",
        "uncertainty",
        "coverage",
        "water",
        "correction",
        "flight",
        "orthophoto",
    }
    assert min(widths.values()) > 500 and (fetched, log_entries) == (0, []) and overflow <= 0
    assert text.count(HOSTILE) == 3 and title.endswith(HOSTILE)
    assert all(
        phrase in text for phrase in ("NAVD88", "mid-survey", "1.3400 (default)", "1,234", "2.0 s", "nerfstudio")
    )


@pytest.mark.parametrize("rows", [slice(None), slice(1)], ids=["land", "one point"])
def test_a_survey_without_water_is_exported_and_reports_no_bed(tmp_path, rows):
    surface = make_surface(make_beach())
    samples = surface.read_samples()
    report = export_package(
        tmp_path, replace(surface, pieces=to_pieces(samples.select_rows(~samples.wet).select_rows(rows)))
    )
    assert (report["bed_points"], report["depth_m"], report["iho_orders"]) == (0, None, {})
    assert "No bed was found" in (tmp_path / "report.html").read_text()


def test_stored_samples_require_their_checkpoint_and_load_only_the_requested_box(tmp_path):
    samples, provenance = make_beach().candidates, make_surface(make_beach()).provenance
    x, y, _ = samples.points_m.T
    save_surface((samples.select_rows(part) for part in (y < 0, y > 99, y > 0)), provenance, tmp_path / "surface")
    assert load_surface(tmp_path / "surface", "another") is None
    stored = load_surface(tmp_path / "surface", "digest")
    assert (
        all(map(np.array_equal, stored.read_samples(), samples, strict=True))
        and stored.provenance.seam_m == provenance.seam_m
    )
    (tmp_path / "surface/piece-0000.npz").write_bytes(b"PK\3\4")
    assert all(
        map(
            np.array_equal,
            stored.read_samples(np.array([[2, 1], [9, 9]])),
            samples.select_rows((x > 2) & (y > 1)),
            strict=True,
        )
    )
    assert stored.read_samples(np.array([[20, 0], [30, 9]])).points_m.shape == (0, 3)
    with pytest.raises(RunError, match="delete"):
        stored.read_samples()
