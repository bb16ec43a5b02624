"""Whole runs, against the simulators' truth."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from plyfile import PlyData

from bathyfacto.cli.main import main
from bathyfacto.workflow.export import export, load_saved_surface
from bathyfacto.workflow.options import TrainOptions
from bathyfacto.workflow.run import run
from bathyfacto.workflow.training import build_training_config, open_run, train_model
from benchmarks.simulation.dive_files import write_dive
from data_adapters.prepare import PrepareOptions, prepare
from tests.viewers import get_listening_addresses, start_viewer
from water_core.depth_files import save_depth
from water_core.errors import BathyfactoError
from water_core.studio import backend
from water_core.studio.checkpoints import read_checkpoint
from water_core.survey import load_survey, save_survey


def compute_psnr(image, reference):
    return -10 * np.log10(np.mean((np.asarray(image, float) - reference) ** 2) / 255**2)


def train_splats(survey, directory, steps, **model):
    config = build_training_config(survey, directory, TrainOptions("water-splat", steps=steps))
    vars(config.pipeline.model).update(model)
    return train_model(config).model


def compute_range_error(model, dive, photo_index):
    actual_m = model.render_layers(model.viewpoints.get_photo_view(photo_index)).range_m[..., 0].numpy()
    expected_m = dive.render_frame(photo_index).range_m
    is_near = (expected_m > 0) & (expected_m < 10)
    return np.median(np.abs(actual_m[is_near] / expected_m[is_near] - 1))


def test_the_report_gives_the_waters_coefficients(dive_run, dive):
    optics = json.loads((dive_run / "report.json").read_text())["optics"]
    assert optics["attenuation_per_m"] == pytest.approx(dive.optics.attenuation_per_m, rel=0.1)
    assert optics["backscatter_per_m"] == pytest.approx(dive.optics.backscatter_per_m, rel=0.2)
    assert optics["veiling_light"] == pytest.approx(dive.optics.veiling_light, rel=0.15)


def test_a_held_out_photo_is_restored_with_its_true_ranges(dive_run, dive):
    frame, model = dive.render_frame(5), open_run(dive_run)[1].model
    is_near, restored = (frame.range_m > 0) & (frame.range_m < 8), sorted((dive_run / "restored").iterdir())
    assert len(restored) == dive.frame_count
    assert compute_psnr(np.asarray(Image.open(restored[5]))[is_near], frame.clear[is_near]) > 24
    assert compute_psnr(frame.photo[is_near], frame.clear[is_near]) < 18
    assert compute_range_error(model, dive, 5) < 0.015
    assert not model.medium.has_lamp


def test_open_water_stays_empty_and_the_near_bed_solid(dive, tmp_path):
    dive = replace(dive, pitch_deg=12, lamp=0.7, exposure_stops=0.3, distortion=-0.1, noise=1.0)
    prepare(write_dive(dive, tmp_path / "raw"), tmp_path / "survey", PrepareOptions(keep_poses=True, viewpoint="water"))
    model, expected_m = train_splats(tmp_path / "survey", tmp_path / "run", 100), dive.render_frame(7).range_m
    alpha = model.render_layers(model.viewpoints.get_photo_view(7)).alpha[..., 0].numpy()
    assert (expected_m == 0).mean() > 0.1
    assert alpha[expected_m == 0].mean() < 0.1
    assert alpha[(expected_m > 0) & (expected_m < 7)].mean() > 0.9
    assert model.medium.has_lamp
    assert model.medium.compute_gains().detach().mean(0).numpy() == pytest.approx(dive.gains, rel=0.05)


def test_depth_maps_give_the_shape_where_the_photos_have_no_texture(dive_run, dive, tmp_path):
    survey = load_survey(shutil.copytree(dive_run / "survey", tmp_path / "survey"))
    photos = []
    for index, photo in enumerate(survey.photos):
        Image.new("RGB", (dive.width, dive.height), (150, 60, 60)).save(photo.image)
        depth_path = save_depth(dive.render_frame(index).depth_m, photo.image.with_suffix(".npy"))
        photos.append(replace(photo, depth=depth_path))
    save_survey(replace(survey, photos=tuple(photos)), tmp_path / "survey")
    model = train_splats(tmp_path / "survey", tmp_path / "run", 1, medium=False)
    assert compute_range_error(model, dive, 5) < 0.01
    assert model.get_optics() is None


def test_from_the_air_the_bed_is_at_its_true_depth(prepared, flight, tmp_path):
    report = run(prepared, tmp_path / "run", training=TrainOptions("water-splat", steps=48))
    surface = load_saved_surface(tmp_path / "run")
    samples = surface.read_samples().select_supported()
    points_m = flight.frames.from_crs(surface.provenance.survey.frames.to_crs(samples.points_m[samples.wet]))
    errors_m = flight.site.compute_distance_m(points_m)
    assert report.bed_points > 10_000 and np.median(points_m[:, 2]) < -1
    assert abs(np.median(errors_m)) < 0.015 and np.abs(errors_m).mean() < 0.04
    assert np.mean(np.abs(errors_m) < samples.uncertainty_m[samples.wet]) > 0.9
    assert all((tmp_path / "run" / name).is_file() for name in ("dem.tif", "depth.tif", "splat.ply"))


def test_a_resumed_run_matches_an_uninterrupted_one(dive_run, tmp_path, monkeypatch):
    monkeypatch.setattr("water_splat.trainer._MAX_STEPS", 40)

    def build_config(name):
        config = build_training_config(dive_run / "survey", tmp_path / name, TrainOptions("water-splat"))
        config.pipeline.model.lamp = "off"
        config.steps_per_save = 31  # Just after the Gaussians have changed in number.
        return config

    def raise_interrupt(stage, done, total):
        if done == 35:
            assert total == 40
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_model(build_config("stopped"), raise_interrupt)
    steps = []
    resumed = train_model(build_config("stopped"), lambda stage, done, total: steps.append(done))
    uninterrupted = train_model(build_config("uninterrupted"))
    assert steps[1:] == list(range(33, 41))
    for actual, expected in zip(resumed.model.gaussians, uninterrupted.model.gaussians, strict=True):
        assert (actual - expected).abs().mean() < 2e-4


def test_nerfstudios_commands_evaluate_render_and_export(dive_run, tmp_path, monkeypatch):
    from nerfstudio.scripts.eval import ComputePSNR
    from nerfstudio.scripts.exporter import ExportGaussianSplat, ExportPointCloud
    from nerfstudio.scripts.render import DatasetRender

    monkeypatch.chdir(tmp_path)
    config, names = dive_run / "config.yml", ["rgb", "restored", "backscatter", "range"]
    ComputePSNR(config, Path("metrics.json")).main()
    assert json.loads(Path("metrics.json").read_text())["results"]["psnr"] > 28
    DatasetRender(config, output_path=tmp_path, rendered_output_names=names).main()
    assert [len(list(tmp_path.glob(f"test/{name}/*.jpg"))) for name in names] == [4] * 4
    ExportGaussianSplat(config, tmp_path).main()
    scene_splats, local_splats = (
        PlyData.read(directory / "splat.ply")["vertex"].data for directory in (tmp_path, dive_run)
    )
    frames = load_survey(dive_run / "survey").frames
    assert scene_splats.dtype.names == local_splats.dtype.names
    x_m = np.median(scene_splats["x"]) * frames.scene_unit_m + frames.scene_centre_m[0]
    assert x_m == pytest.approx(np.median(local_splats["x"]), abs=0.01)
    log_scale = np.median(scene_splats["scale_0"]) + np.log(frames.scene_unit_m)
    assert log_scale == pytest.approx(np.median(local_splats["scale_0"]), abs=0.01)
    with pytest.raises(SystemExit, match="bathyfacto export"):
        ExportPointCloud(config, tmp_path).main()


def test_a_free_camera_renders_the_same_as_the_photos_camera(dive_run):
    pipeline = open_run(dive_run)[1]
    camera = pipeline.datamanager.eval_dataset.cameras[1:2]
    exact = pipeline.model.get_outputs_for_camera(camera)
    camera.metadata = None
    assert (exact["rgb"] - pipeline.model.get_outputs_for_camera(camera)["rgb"]).abs().max() < 0.01


def test_an_exported_directory_has_the_same_splats(dive_run, tmp_path):
    directory = export(dive_run, tmp_path / "again")
    assert (directory / "splat.ply").read_bytes() == (dive_run / "splat.ply").read_bytes()
    assert export(dive_run, tmp_path / "splat.ply").read_bytes() == (dive_run / "splat.ply").read_bytes()
    assert len(restored := list(directory.glob("restored/*.jpg"))) == 16
    assert all(path.read_bytes() == (dive_run / "restored" / path.name).read_bytes() for path in restored)


def test_a_checkpoint_has_the_released_keys(dive_run):
    checkpoint = read_checkpoint(next(dive_run.glob("*/step-*.ckpt")))
    names = {key.removeprefix("_model.") for key in checkpoint["pipeline"]}
    assert {f"gauss_params.{name}" for name in ("shades", "floods", "limits", "freedom")} < names
    assert {"medium.lamp_place", "medium.lamp_glow"} < names
    assert checkpoint["optimizers"].keys() == {"means", "scales", "quats", "opacities", "shades", "medium"}


def test_the_fields_reject_a_dive(dive_run, tmp_path):
    with pytest.raises(BathyfactoError, match="water-splat"):
        run(dive_run / "survey", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_gpu_path_compiles_without_graph_breaks_and_gives_the_same_gradients(dive_run, monkeypatch):
    def compute_gradients():
        pipeline.zero_grad()
        sum(pipeline.get_train_loss_dict(0)[1].values()).backward()
        return [parameter.grad for parameter in pipeline.parameters() if parameter.grad is not None]

    pipeline = open_run(dive_run)[1].train()
    cpu_gradients = compute_gradients()
    monkeypatch.setattr(backend, "is_on_cpu", lambda tensor: False)
    monkeypatch.setattr(backend, "compile_function", partial(torch.compile, backend="aot_eager", fullgraph=True))
    for expected, actual in zip(cpu_gradients, compute_gradients(), strict=True):
        assert (actual - expected).norm() <= 0.02 * expected.norm()


def test_the_viewer_opens_a_run_on_loopback(dive_run, tmp_path):
    with start_viewer(lambda: main(["view", str(shutil.copytree(dive_run, tmp_path / "run"))])) as viewer:
        assert get_listening_addresses(viewer) == ["127.0.0.1"]
        assert viewer.get_model().num_points > 1000
