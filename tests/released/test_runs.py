"""The runs that each release stored open, resume and export."""

import shutil

import laspy
import numpy as np
import pytest
import torch
import yaml
from scipy.spatial import KDTree

from bathyfacto.workflow.assess import assess_cloud
from bathyfacto.workflow.export import export
from bathyfacto.workflow.options import ClusterOptions, TrainOptions
from bathyfacto.workflow.run import run
from bathyfacto.workflow.tiling import load_tiling
from bathyfacto.workflow.training import METHODS, open_run, train_model
from data_adapters.prepare import PrepareOptions
from exports.accuracy.reading import read_dataset
from exports.options import ExportOptions
from exports.package import write_package
from exports.placing import read_placement
from exports.report.record import FORMAT, Report
from exports.surface import load_surface
from tests.released import archives
from water_core.errors import RunError
from water_core.progress import ignore_progress
from water_core.records import encode_record, read_record
from water_core.studio.checkpoints import find_newest_checkpoint, read_checkpoint
from water_core.studio.configs import read_config
from water_core.survey import load_survey


@pytest.fixture
def first_release(tmp_path):
    return archives.unpack_release("0.1.0", tmp_path)


@pytest.mark.parametrize(
    ("release", "extra_name", "read_extra"),
    [
        ("0.1.0", "scene.ply.frame.json", lambda root: read_placement(root / "scene.ply")),
        ("0.2.0", "run/splat.ply.frame.json", lambda root: read_placement(root / "run/splat.ply")),
        ("0.3.0", "run/tiles.json", lambda root: load_tiling(root / "run")),
        ("0.3.0-records", "local.ply.frame.json", lambda root: read_placement(root / "local.ply")),
        ("0.4.0", "local.ply.frame.json", lambda root: read_placement(root / "local.ply")),
    ],
)
def test_every_record_is_read_completely(tmp_path, release, extra_name, read_extra):
    root = archives.unpack_release(release, tmp_path)
    surface = load_surface(root / "run/surface")
    records = {
        "run/survey/survey.json": load_survey(root / "run/survey"),
        "run/surface/surface.json": encode_record(surface.provenance) | {"pieces": [p.summary for p in surface.pieces]},
        "run/report.json": read_record(root / "run/report.json", FORMAT, Report),
        extra_name: read_extra(root),
    }
    for name, record in records.items():
        archives.assert_record_is_complete(record, root / name)


@pytest.mark.parametrize(
    ("release", "name"),
    [
        ("0.1.0", "run/config.yml"),
        ("0.1.0", "paper.yml"),
        ("0.2.0", "run/config.yml"),
        ("0.3.0", "run/tiles/0000/config.yml"),
    ],
)
def test_a_configuration_keeps_every_setting(tmp_path, release, name):
    path = archives.unpack_release(release, tmp_path) / name
    config = read_config(path)
    assert isinstance(config, type(METHODS[config.method_name]))
    actual, expected = (yaml.load(text, yaml.BaseLoader) for text in (yaml.dump(config), path.read_text()))
    events = expected["logging"]["local_writer"].pop("stats_to_track")  # Python versions serialize enums differently.
    assert archives.contains_values(actual, expected)
    assert [[event.value] for event in config.logging.local_writer.stats_to_track] == events


def test_a_configuration_opens_whichever_python_stored_its_events(first_release):
    path = first_release / "run/config.yml"
    config, text = read_config(path), path.read_text()
    by_value = "!!python/object/apply:nerfstudio.utils.writer.EventName\n      - ETA (time)"
    by_name = "!!python/object/apply:builtins.getattr [!!python/name:nerfstudio.utils.writer.EventName '', {}]"
    assert by_value in text
    path.write_text(text.replace(by_value, by_name.format("ETA")))
    assert read_config(path).logging == config.logging
    path.write_text(text.replace(by_value, by_name.format("__init__")))
    with pytest.raises(RunError, match="unreadable"):
        read_config(path)


def test_the_checkpoint_gives_the_stored_samples(first_release):
    pipeline = open_run(first_release / "run")[1]
    actual = pipeline.model.sample_surface(pipeline.datamanager).select_supported()
    expected = load_surface(first_release / "run/surface").read_samples().select_supported()
    nearest_indices = archives.match_points(actual.points_m, expected.points_m)
    assert archives.are_nearly_all_close(actual.rgb[nearest_indices], expected.rgb, 1)


@pytest.mark.parametrize("release", ["0.1.0", "0.3.0"])
def test_the_run_exports_the_same_deliverables(tmp_path, release):
    root = archives.unpack_release(release, tmp_path)
    archives.assert_same_deliverables(export(root / "run", root / "exported"), root / "run")


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0-records", "0.4.0"])
def test_the_stored_samples_give_the_same_deliverables(tmp_path, release):
    root = archives.unpack_release(release, tmp_path)
    surface = load_surface(root / "run/surface")
    write_package(root / "exported", "", surface, ExportOptions(), "cloud.laz", {}, {}, ignore_progress)
    archives.assert_same_deliverables(root / "exported", root / "run")


def test_a_dives_splats_give_the_same_surface(tmp_path):
    """Not point for point: each release runs its own support test, and a point is the mean of the supported rays."""
    run_directory = archives.unpack_release("0.2.0", tmp_path) / "run"
    actual = laspy.read(export(run_directory, tmp_path / "exported.laz")).xyz
    expected = laspy.read(run_directory / "cloud.laz").xyz
    distances_px = KDTree(actual).query(expected)[0] / load_survey(run_directory / "survey").bounds.pixel_m
    assert len(actual) == pytest.approx(len(expected), rel=0.02)
    assert np.median(distances_px) < 0.1 and (distances_px < 1).mean() > 0.95


def test_a_cloud_in_the_scene_frame_is_still_georeferenced(first_release):
    expected = laspy.read(first_release / "run/cloud.laz").xyz
    assert np.abs(read_dataset(first_release / "scene.ply").points - expected).max() < 0.00051
    assert assess_cloud(first_release / "run", first_release / "run/dem.tif").errors["all"].rmse_m < 0.03


def test_the_same_command_finishes_an_interrupted_run_without_training(first_release):
    run_directory, stages = first_release / "run", set()
    (run_directory / "report.json").unlink()
    expected_path = (run_directory / "cloud.laz").rename(first_release / "expected.laz")
    options = PrepareOptions(keep_poses=True), TrainOptions(steps=100)
    run(first_release / "shore", run_directory, *options, progress=lambda stage, *_: stages.add(stage))
    assert not stages & {"Preparing", "Training"}
    archives.assert_same_cloud(run_directory / "cloud.laz", expected_path)


def test_the_same_command_joins_the_tiles_from_their_checkpoints(tmp_path):
    run_directory = archives.unpack_release("0.3.0", tmp_path) / "run"
    (run_directory / "report.json").unlink()
    shutil.rmtree(run_directory / "surface")
    expected_path = (run_directory / "cloud.laz").rename(tmp_path / "expected.laz")
    options = PrepareOptions(keep_poses=True), TrainOptions(steps=100, tile_size=11.5)
    run(tmp_path / "shore", run_directory, *options, cluster=ClusterOptions(workers=1))
    checkpoint_mtimes = [path.stat().st_mtime for path in run_directory.glob("tiles/*/*/*.ckpt")]
    assert checkpoint_mtimes == [(run_directory / "tiles.json").stat().st_mtime] * 4
    archives.assert_same_cloud(run_directory / "cloud.laz", expected_path)


def test_training_resumes_with_its_optimizers(first_release):
    config = open_run(first_release / "run")[0]
    before = read_checkpoint(find_newest_checkpoint(config.get_checkpoint_dir()))
    config.max_num_iterations = 103
    train_model(config)
    after = read_checkpoint(find_newest_checkpoint(config.get_checkpoint_dir()))
    assert [state["optimizers"]["shape"]["state"][0]["step"] for state in (before, after)] == [100, 103]
    change_m = torch.dist(*(state["pipeline"]["_model.field.shape.table"] for state in (before, after)), torch.inf)
    assert 0 < change_m < 0.01
