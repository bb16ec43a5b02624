"""`bathyfacto export`, on a run whose samples are already stored."""

import json

import laspy
import pytest

from bathyfacto.cli.main import main
from bathyfacto.workflow.export import SURFACE_DIRECTORY, compute_run_digest
from exports.surface import SurfaceProvenance, save_surface
from tests.exports.scenes import make_beach


@pytest.fixture
def run_directory(tmp_path):
    (directory := tmp_path / "run" / "nerfstudio_models").mkdir(parents=True)
    (directory / "step-000000009.ckpt").write_text("weights")
    beach = make_beach()
    provenance = SurfaceProvenance(beach.context.survey, "bathyfacto", "cpu", 10, compute_run_digest(directory.parent))
    save_surface([beach.candidates], provenance, directory.parent / SURFACE_DIRECTORY)
    return directory.parent


def run_export(run_directory, output, *options):
    return main(["export", str(run_directory), "--output", str(output), *options])


def test_a_directory_gets_all_layers_below_the_chart_datum(run_directory, tmp_path, capsys, omit_figures):
    assert run_export(run_directory, tmp_path / "set", "--chart-datum", "39", "--chart-datum-name", "LAT") == 0
    report = json.loads((tmp_path / "set/report.json").read_text())
    assert report["depth_reference"] == "LAT, at height 39.000"
    assert report["depth_m"]["most"] == pytest.approx(2.25, abs=0.05)
    assert all((tmp_path / "set" / name).is_file() for name in report["files"].values())
    assert (
        run_export(run_directory, tmp_path / "set", "--overwrite") == 1 and "already exists" in capsys.readouterr().err
    )


def test_a_refused_directory_leaves_nothing(run_directory, tmp_path):
    assert run_export(run_directory, tmp_path / "set", "--contour-interval", "1e-9") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_stored_samples_are_not_used_after_further_training(run_directory, tmp_path):
    assert run_export(run_directory, tmp_path / "a.laz") == 0 and len(laspy.read(tmp_path / "a.laz")) == len(
        make_beach().points
    )
    (run_directory / "nerfstudio_models/step-000000019.ckpt").write_text("later weights")
    assert run_export(run_directory, tmp_path / "b.laz") == 1 and not (tmp_path / "b.laz").exists()


def test_a_tiled_run_exports_its_stored_samples_or_must_be_finished(run_directory, tmp_path, capsys):
    (run_directory / "tiles.json").write_text("{}")
    (run_directory / "nerfstudio_models/step-000000009.ckpt").unlink()
    assert run_export(run_directory, tmp_path / "a.laz") == 0 and len(laspy.read(tmp_path / "a.laz")) == len(
        make_beach().points
    )
    (run_directory / SURFACE_DIRECTORY).rename(tmp_path / "moved")
    assert run_export(run_directory, tmp_path / "b.laz") == 1 and "bathyfacto run" in " ".join(
        capsys.readouterr().err.split()
    )
