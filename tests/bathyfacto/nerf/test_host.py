"""Both methods under Nerfstudio's own commands."""

import json
import subprocess
import sys
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
from nerfstudio.configs.base_config import ViewerConfig

from bathyfacto.workflow.options import TrainOptions
from bathyfacto.workflow.training import build_training_config, open_run, train_model
from data_adapters.prepare import PrepareOptions, prepare
from data_adapters.simulator.flight import Flight
from data_adapters.simulator.flight_files import write_survey
from data_adapters.simulator.site import Site
from water_core.errors import BathyfactoError
from water_core.studio import backend
from water_core.studio.checkpoints import list_checkpoints

SMALL_FLIGHT = Flight(
    Site(seed=1, size_m=5.0, depth_m=2.0, structures=False), 6.0, lines=4, photos_per_line=4, width=96
)


@pytest.fixture(scope="module")
def paper_run(tmp_path_factory):
    """The published method, with a small network and a short schedule so that two cores can train it."""
    directory = tmp_path_factory.mktemp("paper")
    prepare(write_survey(SMALL_FLIGHT, directory / "raw"), directory / "survey", PrepareOptions(keep_poses=True))
    config = build_training_config(
        directory / "survey", directory, TrainOptions("bathyfacto-paper", hold_out=15, steps=900)
    )
    config.pipeline.datamanager.train_num_rays_per_batch = 512
    model = config.pipeline.model
    model.num_proposal_samples_per_ray, model.num_nerf_samples_per_ray = (24, 16), 12
    model.num_levels, model.max_res, model.log2_hashmap_size = 3, 128, 15
    model.hidden_dim = model.hidden_dim_color = 32
    model.average_init_density, model.proposal_weights_anneal_max_num_iters, model.proposal_warmup = 1.0, 200, 100
    for group in config.optimizers.values():
        group["optimizer"].lr = 0.04
    for network in model.proposal_net_args_list:
        network.update(num_levels=2, max_res=32, log2_hashmap_size=14)
    train_model(config)
    return directory


@pytest.fixture(params=["trained_run", "paper_run"])
def config(request):
    return request.getfixturevalue(request.param) / "config.yml"


@torch.no_grad()
def test_the_published_method_recovers_a_known_depth(paper_run):
    pipeline = open_run(paper_run)[1]
    model, photos = pipeline.model, pipeline.datamanager.train_rays
    _, pixels = next(photos.cast_near_blocks(5, 2, 10**6))
    rays = model.refract_rays(pixels)
    points = rays.get_points(model.render_rays(rays, None).distance_m).double().numpy()
    points = SMALL_FLIGHT.frames.from_crs(model.survey.frames.to_crs(points))
    expected_m = torch.from_numpy(SMALL_FLIGHT.site.sample_height_m(points[:, 0], points[:, 1]))
    ratio = (torch.from_numpy(points[:, 2]) / expected_m)[expected_m < -1]
    # Straight rays would give 0.7.
    assert ratio.median() == pytest.approx(1, abs=0.08)


def test_ns_eval_works_from_another_directory(config, tmp_path, monkeypatch):
    from nerfstudio.scripts.eval import ComputePSNR

    monkeypatch.chdir(tmp_path)
    ComputePSNR(config, Path("metrics.json")).main()
    assert json.loads(Path("metrics.json").read_text())["results"]["psnr"] > 19


def test_ns_render_renders_the_dataset(config, tmp_path):
    from nerfstudio.scripts.render import DatasetRender

    DatasetRender(config, output_path=tmp_path, downscale_factor=2).main()
    photos, renders, depths = (sorted(tmp_path.glob(f"test/{name}/*.jpg")) for name in ("gt-rgb", "rgb", "depth"))
    assert len(photos) == len(renders) == len(depths) > 1


def test_a_free_camera_renders_the_same_as_the_photos_rays(trained_run):
    pipeline = open_run(trained_run)[1]
    camera = pipeline.datamanager.train_dataset.cameras[5:6]
    exact = pipeline.model.get_outputs_for_camera(camera)
    camera.metadata = None
    free = pipeline.model.get_outputs_for_camera(camera)
    assert (exact["rgb"] - free["rgb"]).abs().mean() < 0.002
    assert (exact["depth"] - free["depth"]).abs().median() * pipeline.model.survey.frames.scene_unit_m < 0.002


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ExportPointCloud", {}),
        ("ExportPointCloud", {"normal_method": "open3d"}),
        ("ExportPoissonMesh", {}),
        ("ExportPoissonMesh", {"normal_method": "open3d"}),
        ("ExportTSDFMesh", {}),
    ],
)
def test_nerfstudios_exporters_are_rejected_with_a_remedy(config, tmp_path, name, options):
    exporter = import_module("nerfstudio.scripts.exporter")
    with pytest.raises(SystemExit, match="bathyfacto export"):
        getattr(exporter, name)(config, tmp_path, **options).main()
    assert not list(tmp_path.iterdir())


def test_ns_viewers_default_of_every_interface_becomes_loopback(trained_run):
    config = open_run(trained_run)[0]
    config.viewer = ViewerConfig()
    assert config.viewer.websocket_host == "127.0.0.1"


def test_one_methods_checkpoint_does_not_resume_the_other(paper_run, tmp_path):
    config = build_training_config(paper_run / "survey", tmp_path, TrainOptions())
    config.load_dir = paper_run / "nerfstudio_models"
    with pytest.raises(BathyfactoError, match="its model is PaperModel"):
        train_model(config)


def test_the_published_method_resumes(paper_run, tmp_path):
    config, steps = open_run(paper_run)[0], []
    config.load_dir, config.run_dir, config.max_num_iterations = config.get_checkpoint_dir(), tmp_path, 903
    train_model(config, lambda stage, done, total: steps.append(done))
    assert steps[1:] == [901, 902, 903]


def test_a_diverged_run_stops_without_a_checkpoint(prepared, tmp_path):
    config = build_training_config(prepared, tmp_path, TrainOptions(steps=30))
    config.optimizers["appearance"]["optimizer"].lr = 1e4
    with pytest.raises(BathyfactoError, match="diverged"):
        train_model(config)
    assert not list_checkpoints(tmp_path / "nerfstudio_models")


def test_ns_train_prepares_a_raw_survey_and_resumes_after_a_kill(raw_survey, tmp_path, monkeypatch):
    from nerfstudio.scripts.train import entrypoint

    ns_train = [sys.executable, "-m", "nerfstudio.scripts.train", "bathyfacto"]
    options = ["--prepare.keep-poses", "True", "--steps-per-save", "20", "--max-num-iterations", "200"]
    process_options = {"cwd": tmp_path, "stdout": subprocess.DEVNULL}
    with subprocess.Popen([*ns_train, "--data", raw_survey, *options], **process_options) as process:
        while process.poll() is None and not list(tmp_path.glob("outputs/shore/*/*/nerfstudio_models/*.ckpt")):
            time.sleep(0.02)
        process.kill()
    (directory,) = tmp_path.glob("outputs/shore/bathyfacto/*")
    assert 0 < open_run(directory)[2] < 199
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["ns-train", "bathyfacto", "--load-config", str(directory / "config.yml")])
    entrypoint()
    assert open_run(directory)[2] == 199


def test_the_gpu_path_compiles_without_graph_breaks_and_gives_the_same_gradients(trained_run, monkeypatch):
    def compute_gradients():
        torch.manual_seed(0)
        pipeline.zero_grad()
        sum(pipeline.get_train_loss_dict(0)[1].values()).backward()
        return [parameter.grad for parameter in pipeline.parameters() if parameter.numel()]

    pipeline = open_run(trained_run)[1].train()
    pipeline.datamanager.config.train_num_rays_per_batch = 2048
    cpu_gradients = compute_gradients()
    monkeypatch.setattr(backend, "is_on_cpu", lambda tensor: False)
    monkeypatch.setattr(backend, "compile_function", partial(torch.compile, backend="aot_eager", fullgraph=True))
    for expected, actual in zip(cpu_gradients, compute_gradients(), strict=True):
        assert (expected - actual).norm() < 0.02 * expected.norm()
