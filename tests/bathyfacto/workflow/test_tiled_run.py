"""One tiled run through several failures, with real workers on loopback, and then against the simulator's shape."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import laspy
import numpy as np
import psutil
import pytest
import torch
from distributed import Client, LocalCluster
from PIL import Image
from scipy.spatial import KDTree

from bathyfacto.cli.main import main
from bathyfacto.viewer.saving import save_deliverable
from bathyfacto.workflow import cluster, tile_worker
from bathyfacto.workflow.demo import measure_cloud_errors
from bathyfacto.workflow.export import export
from bathyfacto.workflow.options import ClusterOptions, TrainOptions
from bathyfacto.workflow.run import run
from bathyfacto.workflow.tiling import Tiling, build_whole_survey_tile, get_tile_directory, load_tiling, save_tiling
from bathyfacto.workflow.training import open_run
from data_adapters.prepare import PrepareOptions
from exports.pieces import is_inside_box, pad_box
from exports.surface import load_surface
from tests import viewers
from tests.viewers import get_panel, read_legend, render_frame, start_viewer, to_survey_frame, trace_true_frame
from water_core.errors import BathyfactoError
from water_core.studio import backend
from water_core.survey import load_survey

KEEP_POSES, TILED = PrepareOptions(keep_poses=True), TrainOptions(steps=150, tile_size=16)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits another process's files")


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def get_finished_checkpoint_times(directory):
    finished = (surface.parent for surface in directory.glob("tiles/*/surface"))
    return {path: path.stat().st_mtime_ns for tile in finished for path in tile.glob("*/*.ckpt")}


def get_run_error(*arguments, **options):
    with pytest.raises(BathyfactoError) as caught:
        run(*arguments, **options)
    return str(caught.value)


@contextmanager
def start_scheduler_with_worker():
    dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, host="127.0.0.1", scheduler_kwargs=dashboard) as local:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", local.scheduler_address, "--no-nanny"]
        command += ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0", "--memory-limit=0"]
        worker = psutil.Popen(command, stderr=subprocess.DEVNULL)
        try:
            yield ClusterOptions(local.scheduler_address), worker
        finally:
            worker.kill()
            worker.wait()


def run_until_interrupted(raw_survey, directory):
    """Start the command, kill its first worker, and send Ctrl-C once a tile is finished."""
    record = SimpleNamespace(directory=directory)
    options = "--keep-poses", "--steps", str(TILED.steps), "--tile-size", str(TILED.tile_size), "--workers", "1"
    command = [sys.executable, "-m", "bathyfacto", "run", raw_survey, "--output", directory, *options]
    # Tests that run as a background job ignore SIGINT, and so would their child.
    reset_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen(command, text=True, preexec_fn=reset_sigint, **pipes) as process:
        try:
            wait_until(lambda: list(directory.glob("tiles/*/.lock")), process)
            (first_worker,) = process.children()
            sockets = [*process.net_connections(), *first_worker.net_connections()]
            record.addresses = {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}
            with pytest.raises(OSError), Client(first_worker.cmdline()[3].replace("tls", "tcp"), timeout=0.3):
                pass
            first_worker.kill()
            wait_until(lambda: get_finished_checkpoint_times(directory), process)
            record.workers = [first_worker, *process.children()]
            record.worker_libraries = " ".join(region.path for region in record.workers[-1].memory_maps())
            process.send_signal(signal.SIGINT)
            record.stdout, record.stderr = process.communicate(timeout=60)
            record.exit_status = process.returncode
        finally:
            if process.poll() is None:
                process.kill()
    return record


@pytest.fixture(scope="module")
def tiled(raw_survey, tmp_path_factory):
    """After the interruption come a changed mask and a full disk, and then the run finishes at a scheduler."""
    record = run_until_interrupted(raw_survey, directory := tmp_path_factory.mktemp("tiled") / "run")
    record.checkpoint_times = get_finished_checkpoint_times(directory)
    arguments = raw_survey, directory, KEEP_POSES, TILED
    mask = next(directory.glob("survey/medium_masks/*"))
    mask.write_bytes((original := mask.read_bytes()) + b"edited")
    record.changed_mask_error = get_run_error(*arguments)
    mask.write_bytes(original)
    renamed = (directory / "tiles.json").rename(directory / "renamed.json")
    record.missing_tiling_error = get_run_error(*arguments)
    renamed.rename(directory / "tiles.json")
    with start_scheduler_with_worker() as (options, worker):
        worker.rlimit(resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
        record.full_disk_error = get_run_error(*arguments, cluster=options)
        record.partial_files = [path for path in directory.glob("**/*") if path.name.startswith((".unf", "cloud"))]
        worker.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        record.report = run(*arguments, cluster=options)
    return record


def test_the_cost_is_announced_and_only_loopback_is_bound(tiled):
    assert "in 4 tiles, on 1 worker: about" in tiled.stdout and "GB of memory" in tiled.stdout
    assert tiled.addresses == {"127.0.0.1"}


def test_a_killed_worker_is_replaced_and_ctrl_c_stops_everything_without_library_output(tiled):
    assert len({worker.pid for worker in tiled.workers}) == 2
    assert tiled.exit_status == 130
    assert [line for line in tiled.stderr.splitlines() if not line.endswith("...")] == ["Stopped."]
    assert not any(worker.is_running() for worker in tiled.workers)


def test_training_loads_no_library_of_the_other_stages(tiled):
    names = "torch", "pycolmap", "rasterio", "open3d"
    assert [name for name in names if f"/{name}/" in tiled.worker_libraries] == ["torch"]


def test_a_changed_mask_and_a_full_disk_are_reported_and_leave_no_partial_file(tiled):
    assert "survey changed" in tiled.changed_mask_error and "tiles.json is missing" in tiled.missing_tiling_error
    assert "cannot be written" in tiled.full_disk_error and "free space" in tiled.full_disk_error
    assert not tiled.partial_files


def test_finished_tiles_are_not_trained_again(tiled):
    assert 0 < len(tiled.checkpoint_times) < tiled.report.tiles == 4
    assert tiled.checkpoint_times == {path: path.stat().st_mtime_ns for path in tiled.checkpoint_times}


def test_the_joined_cloud_lies_on_the_known_bed_with_no_step_gap_or_duplicate_at_the_seams(tiled, flight):
    errors = measure_cloud_errors(tiled.directory / "cloud.laz", flight)
    assert errors.bed_mean_m < 0.02 and errors.land_mean_m < 0.02 and abs(errors.bed_median_m) < 0.005
    assert errors.bed_complete > 0.95
    points = np.asarray(laspy.read(tiled.directory / "cloud.laz").xyz)
    points = points[(np.abs(flight.frames.from_crs(points)[:, :2]) < (6, 4.5)).all(1)]
    errors_m = flight.site.compute_distance_m(flight.frames.from_crs(points))
    local_m = load_survey(tiled.directory / "survey").frames.from_crs(points)
    for axis, seam_m in enumerate(load_tiling(tiled.directory).tiles[0].core_m[2:]):
        offsets_m = local_m[:, axis] - seam_m
        before, after, beyond = ((low_m < offsets_m) & (offsets_m < low_m + 0.1) for low_m in (-0.1, 0, 1.0))
        nearest = KDTree(local_m[after]).query(local_m[before])[1]
        assert np.median(np.abs(errors_m[before] - errors_m[after][nearest])) < 0.005
        assert before.sum() + after.sum() == pytest.approx(2 * beyond.sum(), rel=0.25)


def test_a_moved_tiled_run_exports_and_its_tiles_open(tiled, tmp_path):
    moved = shutil.copytree(tiled.directory, tmp_path / "moved")
    cloud = laspy.read(export(moved, tmp_path / "cloud.las"))
    assert np.array_equal(cloud.xyz, laspy.read(tiled.directory / "cloud.laz").xyz)
    assert open_run(get_tile_directory(moved, 1))[0].data == moved / "survey"
    assert json.loads((moved / "report.json").read_text())["tiles"] == 4


def test_a_tile_is_evaluated_on_its_own_ground(tiled):
    metrics = open_run(get_tile_directory(tiled.directory, 0))[1].get_average_eval_image_metrics()
    assert metrics["psnr"] > 25 and metrics["ssim"] > 0.7


def test_a_tile_whose_photos_show_no_ground_gives_its_water_and_no_depth(prepared, flight, tmp_path, monkeypatch):
    blank = shutil.copytree(prepared, tmp_path / "survey")
    for path in blank.glob("images/*"):
        Image.new("RGB", (flight.lens.width, flight.lens.height), (40, 90, 80)).save(path)
    survey, directory = load_survey(blank), get_tile_directory(tmp_path, 0)
    save_tiling(Tiling((tile := build_whole_survey_tile(survey),), "inputs"), tmp_path)
    monkeypatch.setattr(tile_worker, "get_worker", mock.Mock())
    monkeypatch.setattr(tile_worker, "_set_thread_count", mock.Mock())
    tile_worker.TileTask(directory, blank, tile, TILED, "inputs")()
    samples = load_surface(directory / "surface").read_samples()
    assert np.isinf(samples.uncertainty_m).all() and samples.wet.all() and (abs(samples.rgb - [40, 90, 80]) < 3).all()
    water_m = flight.frames.from_crs(survey.frames.to_crs(samples.points_m))
    assert np.abs(water_m[:, 2]).max() < 0.01 and (flight.site.sample_height_m(*water_m.T[:2]) < 0.1).mean() > 0.99
    xy_m = np.random.default_rng(0).uniform([-6, -4.5], [6, 4.5], (500, 2))
    to_boxes_m = np.min([box.compute_distance_m(np.insert(xy_m, 2, 1, axis=1)) for box in flight.site.boxes], 0)
    wet_xy_m = xy_m[(flight.site.sample_height_m(*xy_m.T) < -0.1) & (to_boxes_m > 1)]
    assert len(wet_xy_m) > 100 and KDTree(water_m[:, :2]).query(wet_xy_m)[0].max() < 0.1


def test_the_viewer_shows_measures_and_exports_across_tiles(tiled, flight, tmp_path):
    moved = shutil.copytree(tiled.directory, tmp_path / "moved")
    with start_viewer(lambda: main(["view", str(moved)])) as viewer:
        model, surface = viewer.pipeline.model, get_panel(viewer)._checker.get_surface()
    expected_m = trace_true_frame(flight, flight.refractive_index)[0]
    local_m = to_survey_frame(surface.frames, flight, expected_m)

    def measure_depth_errors_m():
        shown_m = read_legend(render_frame(model, flight, surface, "water depth"), "water depth", surface)
        assert np.isfinite(shown_m[expected_m[:, 2] < -0.1]).mean() > 0.7
        return np.abs(shown_m + expected_m[:, 2])

    with mock.patch.object(model.tiles, "request_tiles"):
        assert np.nanmedian(measure_depth_errors_m()) < 0.04
        coarse = render_frame(model, flight, surface, "rgb")
    model._recent_views.clear()
    render_frame(model, flight, surface, "rgb")
    wait(model.tiles._futures.values())
    assert len(model.tiles.get_loaded_tiles()) == tiled.report.tiles
    fine, errors_m = render_frame(model, flight, surface, "rgb"), measure_depth_errors_m()
    for tile in model.tiles.get_loaded_tiles():
        is_inner, expected = (
            is_inside_box(local_m, pad_box(tile.core_m, -1.0)),
            render_frame(tile.model, flight, None, "rgb"),
        )
        assert np.median(np.abs(fine - expected)[is_inner]) < 1e-3 < np.median(np.abs(coarse - expected)[is_inner])
    seam_m = load_tiling(moved).tiles[0].core_m[2]
    is_at_seam = (np.abs(local_m[:, 0] - seam_m) < 0.3) & (np.abs(expected_m[:, 1]) < 4.5)
    assert np.nanmedian(errors_m) < 0.04 and np.nanmedian(errors_m[is_at_seam]) < 0.04
    assert (fine[is_at_seam].sum(1) > 0).all()

    viewers.assert_section_follows_bed(surface, flight, (-6, 3, 0), (6, -3, 0))
    saved = save_deliverable(surface, moved, "cloud.las")
    assert np.array_equal(laspy.read(saved).xyz, laspy.read(moved / "cloud.laz").xyz)


def test_a_click_loads_its_tile_and_a_tile_without_a_model_is_skipped(tiled, flight, tmp_path):
    moved = shutil.copytree(tiled.directory, tmp_path / "moved")
    shutil.rmtree(get_tile_directory(moved, tiled.report.tiles - 1) / "nerfstudio_models")
    with start_viewer(lambda: main(["view", str(moved)])) as viewer:
        panel, frames = get_panel(viewer), viewer.pipeline.model.survey.frames
    height_m = flight.site.sample_height_m(np.array(-3.0), np.array(-3.0))
    bed_m = to_survey_frame(frames, flight, [-3, -3, height_m])
    origin = torch.tensor(frames.to_scene(bed_m + np.array([[0, 0, 500.0]]))).float()
    (point_m,) = panel._renderer.pick_points(origin, torch.tensor([[0.0, 0, -1]]), panel._get_settings())
    assert point_m == pytest.approx(bed_m, abs=0.1) and len(viewer.pipeline.model.tiles.get_loaded_tiles()) == 1
    assert panel._checker.get_surface().measure_point(point_m).depth_m[0] == pytest.approx(-height_m, abs=0.1)


def test_the_code_that_a_gpu_runs_is_compiled_for_the_first_tile_only(tiled, monkeypatch):
    graphs, graph_counts = [], []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(backend, "is_on_cpu", lambda tensor: False)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    backend.compile_function.cache_clear()
    try:
        for index in range(3):
            pipeline = open_run(get_tile_directory(tiled.directory, index))[1].train()
            pipeline.datamanager.config.train_num_rays_per_batch = 1024 + 256 * index
            sum(pipeline.get_train_loss_dict(0)[1].values()).backward()
            graph_counts.append(len(graphs))
    finally:
        backend.compile_function.cache_clear()
    assert graph_counts == [5, 5, 5]


def test_a_worker_that_keeps_dying_ends_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_MAX_RESTARTS", 1)
    with cluster.start_local_cluster([""], 1, tmp_path) as local, pytest.raises(BathyfactoError, match="died 2 times"):
        local.run_tasks({tmp_path: partial(os._exit, 9)}, lambda completed: None)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--tile-size", "1"], "--tile-size: 1 m is mostly margin"),
        (["--tile-size", "nan"], "--tile-size: nan is not a length"),
        (["--tile-size", "20", "--method", "water-splat"], "one model"),
        (["--workers", "0"], "--workers: 0 is out of range"),
        (["--scheduler", "pigeon://loft"], "--scheduler: no scheduler answers"),
    ],
)
def test_bad_options_get_one_line_and_leave_nothing(prepared, tmp_path, capsys, options, expected):
    assert main(["run", str(prepared), "--output", str(tmp_path / "out"), *options]) == 1
    assert expected in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_too_little_disk_space_is_rejected_before_training(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1e6))
    assert "has 1 MB free" in get_run_error(prepared, tmp_path / "out")
