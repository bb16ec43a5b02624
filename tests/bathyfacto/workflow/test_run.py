"""The whole chain, from Metashape's files to a cloud in UTM, against the simulator's known shape."""

import json
import shutil

import laspy
import numpy as np
import plyfile
import pytest
import torch
from PIL import Image
from scipy.spatial import KDTree

from bathyfacto.cli.main import main
from bathyfacto.workflow.demo import measure_cloud_errors
from bathyfacto.workflow.export import export
from bathyfacto.workflow.options import TrainOptions
from bathyfacto.workflow.run import run
from bathyfacto.workflow.training import METHODS, build_training_config, open_run, train_model
from benchmarks.theory import compute_straight_ray_depths_m
from data_adapters.prepare import PrepareOptions
from data_adapters.simulator.flight import Flight
from data_adapters.simulator.flight_files import write_survey
from data_adapters.simulator.site import Site
from water_core.errors import OutputError
from water_core.survey import load_survey

KEEP_POSES = PrepareOptions(keep_poses=True)


def test_the_cloud_lies_on_the_known_bed(flight, trained_run):
    errors = measure_cloud_errors(trained_run / "cloud.laz", flight)
    assert errors.bed_mean_m < 0.02 and errors.land_mean_m < 0.02
    assert abs(errors.bed_median_m) < 0.005
    assert errors.bed_complete > 0.95


def test_the_report_names_the_water(flight, trained_run):
    report = json.loads((trained_run / "report.json").read_text())
    assert report["water_level"] == pytest.approx(flight.origin[2], abs=0.001)
    assert (report["refractive_index"], report["refractive_index_source"]) == (1.34, "default")


def test_the_wrecks_sides_the_jetty_and_the_bed_under_it_are_reconstructed(tmp_path):
    # Lower and denser than the shared flight, so that enough photos look at the walls and under the deck.
    flight = Flight(Site(seed=4, size_m=8.0), height_m=10.0, lines=6, photos_per_line=5, width=288)
    run(write_survey(flight, tmp_path / "survey"), tmp_path / "run", KEEP_POSES, TrainOptions(steps=400))
    points = flight.frames.from_crs(np.asarray(laspy.read(tmp_path / "run/cloud.laz").xyz))
    wreck, jetty = flight.site.boxes
    in_wreck, in_jetty = ((points - box.centre_m) @ box.axes.T / box.half_size_m for box in (wreck, jetty))
    is_on_sides = (np.abs(wreck.compute_distance_m(points)) < 0.1) & (np.abs(in_wreck[:, 2] - 0.5) < 0.25)
    assert is_on_sides.sum() > 150
    assert (np.abs(jetty.compute_distance_m(points)) < 0.05).sum() > 1000
    is_under_deck = (np.abs(in_jetty[:, :2]) < 0.7).all(1) & (points[:, 2] < 0)
    assert is_under_deck.sum() > 50
    assert np.median(np.abs(flight.site.compute_distance_m(points[is_under_deck]))) < 0.05


def test_without_refraction_the_bed_is_too_shallow_by_what_theory_predicts(flight, prepared, tmp_path):
    survey = load_survey(prepared)
    pipeline = train_model(build_training_config(prepared, tmp_path, TrainOptions(steps=100, refraction=False)))
    samples = pipeline.model.sample_surface(pipeline.datamanager).select_supported()
    x, y = np.random.default_rng(0).uniform([-6, -4], [0, 4], (300, 2)).T
    expected_m = np.column_stack([x, y, flight.site.sample_height_m(x, y)])
    expected_m = survey.frames.from_crs(flight.frames.to_crs(expected_m))
    points_m = samples.points_m[KDTree(samples.points_m[:, :2]).query(expected_m[:, :2])[1]]
    depths_m = survey.water.get_depth_m(points_m)
    assert np.median(depths_m / survey.water.get_depth_m(expected_m)) < 1 / 1.34
    assert np.median(depths_m / compute_straight_ray_depths_m(survey, expected_m)) == pytest.approx(1, abs=0.02)


def test_a_moved_run_exports_the_same_points_in_double_precision(trained_run, tmp_path):
    moved = shutil.copytree(trained_run, tmp_path / "moved")
    assert open_run(moved)[0].data == moved / "survey"
    vertices = plyfile.PlyData.read(export(moved / "config.yml", tmp_path / "cloud.ply"))["vertex"]
    assert vertices["y"].dtype == np.float64
    written = np.column_stack([vertices[axis] for axis in "xyz"])
    assert np.abs(written - laspy.read(trained_run / "cloud.laz").xyz).max() <= 0.00051


def test_a_stopped_run_resumes_from_its_checkpoint_but_not_with_other_options(raw_survey, tmp_path, monkeypatch):
    monkeypatch.setattr(METHODS["bathyfacto"], "steps_per_save", 20)
    reported, options = [], TrainOptions(steps=30)

    def record_step(stage, completed, total):
        if stage == "Training":
            reported.append((completed, total))
            if len(reported) == 25:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(raw_survey, tmp_path, KEEP_POSES, options, progress=record_step)
    assert not list(tmp_path.glob("cloud.*"))
    with pytest.raises(OutputError, match="other inputs or options"):
        run(raw_survey, tmp_path, PrepareOptions(keep_poses=True, salinity=0), options)
    run(raw_survey, tmp_path, KEEP_POSES, options, progress=record_step)
    assert reported[25:] == [(step, 30) for step in range(22, 31)]
    with pytest.raises(OutputError, match="finished run"):
        run(raw_survey, tmp_path, KEEP_POSES, options)


def get_error_line(capsys, *arguments):
    assert main(list(map(str, arguments))) == 1
    (line,) = (line for line in capsys.readouterr().err.splitlines() if not line.endswith("..."))
    return line


def remove_markers(survey):
    before, rest = (survey / "cameras.xml").read_text().split("<markers>")
    (survey / "cameras.xml").write_text(before + rest.split("</markers>")[1])


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("corrupt", "options", "expected"),
    [
        (remove_markers, [], "--water-level"),
        (lambda survey: None, ["--water-level", 90], "under the water surface"),
        (lambda survey: (survey / "images/DJI_0003.JPG").unlink(), [], "DJI_0003"),
        (lambda survey: truncate_file(survey / "images/DJI_0004.JPG"), [], "DJI_0004"),
        (lambda survey: Image.new("L", (50, 50)).save(survey / "medium_masks/DJI_0005.png"), [], "50 x 50"),
        (lambda survey: truncate_file(survey / "cameras.xml"), [], "cameras.xml"),
        (lambda survey: None, ["--refractive-index", 13.4], "out of range"),
    ],
)
def test_a_bad_survey_gets_one_line_and_leaves_nothing(raw_survey, tmp_path, capsys, corrupt, options, expected):
    corrupt(survey := shutil.copytree(raw_survey, tmp_path / "survey"))
    assert expected in get_error_line(capsys, "run", survey, "--output", tmp_path / "out", "--keep-poses", *options)
    assert not (tmp_path / "out").exists()


def test_a_non_empty_directory_is_left_unchanged(raw_survey, tmp_path, capsys):
    (tmp_path / "thesis.txt").write_text("mine")
    assert "not empty" in get_error_line(capsys, "run", raw_survey, "--output", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def edit_checkpoint(change):
    def corrupt(directory):
        (path,) = directory.glob("nerfstudio_models/*.ckpt")
        state = torch.load(path, weights_only=False)
        change(state["pipeline"])
        torch.save(state, path)

    return corrupt


def inject_code(directory):
    with (directory / "config.yml").open("a") as config:
        config.write(f"prompt: !!python/object/apply:os.mkdir ['{directory / 'ran'}']\n")


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        (edit_checkpoint(lambda state: state.pop("_extra_state")), "not made by bathyfacto"),
        (edit_checkpoint(lambda state: state["_extra_state"].update(survey="another")), "survey is another"),
        (edit_checkpoint(lambda state: state.pop("_model.appearance.sky")), "do not fit"),
        (edit_checkpoint(lambda state: state["_model.field.shape.columns"].add_(10**6)), "do not fit"),
        (edit_checkpoint(lambda state: state["_model.field.shape.table"][7].fill_(torch.nan)), "diverged"),
        (lambda directory: truncate_file(next(directory.glob("nerfstudio_models/*.ckpt"))), "truncated"),
        (lambda directory: shutil.rmtree(directory / "nerfstudio_models"), "no checkpoint"),
        (inject_code, "os.mkdir"),
    ],
)
def test_a_bad_run_gets_one_line_and_no_cloud(trained_run, tmp_path, capsys, corrupt, expected):
    corrupt(directory := shutil.copytree(trained_run, tmp_path / "run"))
    assert expected in get_error_line(capsys, "export", directory, "--output", tmp_path / "cloud.laz")
    assert not (tmp_path / "cloud.laz").exists() and not (directory / "ran").exists()
