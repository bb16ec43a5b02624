"""`water-splat` on a dive with known truth, beside the same model with the medium off.

Usage: python -m benchmarks.splats [--dive DIR | --simulated] [--only on|off] [--output DIR]
"""

import json
import tempfile
import time
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import tyro
from PIL import Image

from bathyfacto.workflow.options import TrainOptions
from bathyfacto.workflow.training import build_training_config, open_run, train_model
from benchmarks.measuring import run_command
from benchmarks.simulation.dive_files import write_dive, write_dive_truth
from data_adapters.simulator.dive import Dive
from water_core.arrays import Float64
from water_core.optics import Optics, encode_srgb
from water_splat.model import WaterSplatModel

HOLD_OUT, NEAR_M, TIMED_GAUSSIANS = 8, 10.0, 100_000
GREEN = Dive(seed=41, optics=Optics((0.42, 0.15, 0.24), (0.33, 0.17, 0.21), (0.07, 0.2, 0.11)), path="orbit", noise=0.5)
"""Another seabed, in water that attenuates blue more than green."""


def _read_image(directory: Path, name: str) -> Float64:
    return np.asarray(Image.open(next(directory.glob(f"{Path(name).stem}.*"))), np.float64)


def _compute_psnr(errors: Float64) -> float:
    return float(-10 * np.log10(np.mean(errors**2)))


def evaluate_held_out_photos(model: WaterSplatModel, truth: Path) -> dict[str, float]:
    """Each PSNR is a mean over the held-out photos. A near pixel with no range has an error of 100 %."""
    psnrs, range_errors, open_water = [], [], []
    for photo_index, photo in list(enumerate(model.survey.photos))[::HOLD_OUT]:
        layers = model.render_layers(model.viewpoints.get_photo_view(photo_index))
        rendered, restored = (encode_srgb(layer.clamp(0, 1)).cpu().numpy() for layer in (layers.light, layers.restored))
        observed, clear = np.asarray(Image.open(photo.image)) / 255, _read_image(truth / "clear", photo.name) / 255
        range_m = _read_image(truth / "range_mm", photo.name) / 1000
        is_near = (range_m > 0) & (range_m < NEAR_M)
        psnrs.append(
            [
                _compute_psnr(rendered - observed),
                _compute_psnr((restored - clear)[is_near]),
                _compute_psnr((observed - clear)[is_near]),
            ]
        )
        range_errors.append(layers.range_m[..., 0].cpu().numpy()[is_near] / range_m[is_near] - 1)
        open_water.append(layers.alpha.cpu().numpy()[range_m == 0].ravel())
    metrics = dict(zip(("psnr", "restored_psnr", "photo_psnr"), np.mean(psnrs, 0).tolist(), strict=True))
    metrics["range_error_%"] = 100 * float(np.median(np.abs(np.concatenate(range_errors))))
    alphas = np.concatenate(open_water)
    metrics["open_water_covered_%"] = 100 * float(alphas.sum() / max(len(alphas), 1))
    return metrics | {"gaussians": model.gaussians.means.shape[1]}


def compute_optics_errors(run: Path, truth: Path) -> dict[str, list[float]]:
    estimated, true = (
        json.loads((run / "report.json").read_text())["optics"],
        json.loads((truth / "truth.json").read_text()),
    )
    names = [name for name in estimated if name in true]
    return {f"{name}_error_%": (100 * (np.divide(estimated[name], true[name]) - 1)).round(1).tolist() for name in names}


def time_training_step(run: Path, scratch_directory: Path) -> float:
    """A whole training step, on a random 100,000 of the run's Gaussians widened to cover as much as all did."""
    gaussians, end_times = open_run(run)[1].model.gaussians, []
    count = gaussians.means.shape[1]
    with torch.no_grad():
        subset = gaussians.select_rows(torch.randperm(count)[:TIMED_GAUSSIANS].sort().values.to(gaussians.means.device))
        for log_scales in (subset.scales, subset.max_log_scales):
            log_scales += np.log(count / TIMED_GAUSSIANS) / 2
    config = build_training_config(run / "survey", scratch_directory, TrainOptions("water-splat", HOLD_OUT, 60))
    config.pipeline.model.growth = 1.0
    trainer = config.setup()
    trainer.initialize_model = lambda: trainer.pipeline.model.set_gaussians(subset)
    trainer.setup()
    train_step = trainer.train_iteration
    trainer.train_iteration = lambda index: (end_times.append(time.perf_counter()), train_step(index))[1]
    trainer.train()
    return float(np.diff(end_times[10:]).mean())


def main(
    dive: Path = Path("../shared/surveys/dive"),
    simulated: bool = False,
    only: Literal["on", "off"] | None = None,
    output: Path | None = None,
) -> None:
    """Print the figures as JSON.

    Args:
        dive: A directory with survey/ and truth/.
        simulated: Simulate a dive in other water instead.
        only: Run just the model with the medium, or just that without it after the other has run.
        output: A directory for the runs; by default, a temporary one.
    """
    output = output or Path(tempfile.mkdtemp(prefix="bathyfacto-"))
    if simulated and not (dive := output / "dive").exists():
        write_dive(GREEN, dive / "survey")
        write_dive_truth(GREEN, dive / "truth", HOLD_OUT)
    if not dive.exists():
        print(f"Skipped: {dive} is not here.")
        return
    run, truth, metrics = output / "on", dive / "truth", {}
    if only != "off":
        cost = run_command(dive / "survey", run, "--method", "water-splat", "--hold-out", str(HOLD_OUT))
        cost["step_s_at_100000"] = time_training_step(run, output / "timed")
        metrics["medium on"] = (
            evaluate_held_out_photos(open_run(run)[1].model, truth) | compute_optics_errors(run, truth) | cost
        )
    if only != "on":
        config = build_training_config(run / "survey", output / "off", TrainOptions("water-splat", HOLD_OUT))
        config.pipeline.model.medium = False
        metrics["medium off"] = evaluate_held_out_photos(train_model(config).model, truth)
    print(json.dumps(metrics, indent=1))


if __name__ == "__main__":
    tyro.cli(main)
