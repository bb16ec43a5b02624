"""Both methods on one survey with known truth, side by side: accuracy, speed, and the effect of refraction.

Usage: python -m benchmarks.main_job [--survey DIR] [--scorer FILE] [--output DIR]
"""

import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import laspy
import numpy as np
import torch
import tyro
from nerfstudio.utils.rich_utils import CONSOLE
from scipy.spatial import KDTree

from bathyfacto.workflow.export import export
from bathyfacto.workflow.options import TrainOptions
from bathyfacto.workflow.training import METHODS, build_training_config
from benchmarks.measuring import Metrics, print_table, run_command, score_cloud
from benchmarks.theory import compute_straight_ray_depths_m
from water_core.errors import RunError
from water_core.survey import Survey, load_survey


def train_for_duration(seconds: float, method: Any, survey: Path, output: Path) -> Metrics:
    """Train with the method's defaults for `seconds` and save; then time its steady-state step."""
    config, end_times = build_training_config(survey, output, TrainOptions(method)), []
    trainer = config.setup()
    trainer.setup()
    train_step = trainer.train_iteration

    def run_timed_step(step_index: int) -> Any:
        result = train_step(step_index)
        result[0].item()  # Waits for the GPU.
        end_times.append(time.perf_counter())
        trainer.stop_training = len(end_times) > 20 and end_times[-1] - end_times[0] > seconds
        return result

    trainer.train_iteration = run_timed_step
    trainer.train()
    steps, sampler = len(end_times), getattr(trainer.pipeline.model, "proposal_sampler", None)
    timed_step_count = 12 if sampler else 120
    for _ in range(timed_step_count + 1):
        if sampler:
            # Late in its schedule the baseline is fastest: it trains its proposals only every sixth step.
            sampler.step_cb(config.max_num_iterations)
        run_timed_step(steps)
    step_s = (end_times[-1] - end_times[-1 - timed_step_count]) / timed_step_count
    return {
        "encoding": getattr(config.pipeline.model, "implementation", "column grid"),
        "steps": steps,
        "rays_per_s": config.pipeline.datamanager.train_num_rays_per_batch / step_s,
        "full_schedule_s": config.max_num_iterations * step_s,
    }


def compute_depth_ratios(survey: Survey, refracted: Path, straight: Path) -> Metrics:
    """The median depth with refraction off, over that with it on: as measured, and as theory predicts."""
    assert survey.water is not None
    bed_m, shallow_m = (survey.frames.from_crs(np.asarray(laspy.read(path).xyz)) for path in (refracted, straight))
    cameras_m = survey.local_from_cameras[:, :2, 3]
    is_under_flight = ((bed_m[:, :2] > cameras_m.min(0)) & (bed_m[:, :2] < cameras_m.max(0))).all(1)
    bed_m = np.random.default_rng(0).permutation(bed_m[is_under_flight & (survey.water.get_depth_m(bed_m) > 0.5)])[
        :5000
    ]
    shallow_m, depths_m = shallow_m[KDTree(shallow_m[:, :2]).query(bed_m[:, :2])[1]], survey.water.get_depth_m(bed_m)
    return {
        "depth_ratio": np.median(survey.water.get_depth_m(shallow_m) / depths_m),
        "depth_ratio_in_theory": np.median(compute_straight_ray_depths_m(survey, bed_m) / depths_m),
    }


def main(
    survey: Path = Path("../shared/surveys/lagoon"),
    scorer: Path = Path("../shared/tools/score_cloud.py"),
    output: Path | None = None,
) -> None:
    """Print the figures as a Markdown table.

    Args:
        survey: A directory with survey/ and truth/ in it.
        scorer: A script that takes a cloud and a truth directory, and prints its figures as JSON.
        output: A new directory for the runs; by default, a temporary one.
    """
    for required_path in (survey, scorer):
        if not required_path.exists():
            print(f"Skipped: {required_path} is not here.")
            return
    CONSOLE.file = sys.stderr
    output, truth = output or Path(tempfile.mkdtemp(prefix="bathyfacto-")), survey / "truth"
    surface = run_command(survey / "survey", output / "ours")
    surface |= score_cloud(scorer, output / "ours/cloud.laz", truth)
    prepared = output / "ours/survey"
    surface |= train_for_duration(0, "bathyfacto", prepared, output / "timing") | {
        "steps": METHODS["bathyfacto"].max_num_iterations
    }
    paper = train_for_duration(surface["train_s"], "bathyfacto-paper", prepared, output / "paper")
    paper |= {"train_s": surface["train_s"], "bed_points": 0}
    with suppress(RunError):  # So early in its schedule, the photos may support none of it.
        paper |= score_cloud(scorer, export(output / "paper", output / "paper.laz"), truth)
    run_command(prepared, output / "straight", "--no-refraction")
    straight = score_cloud(scorer, output / "straight/cloud.laz", truth)
    straight |= compute_depth_ratios(load_survey(prepared), output / "ours/cloud.laz", output / "straight/cloud.laz")
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU, {os.cpu_count()} cores", end="\n\n")
    print_table({"bathyfacto": surface, "bathyfacto-paper, equal time": paper, "bathyfacto, refraction off": straight})
    print(f"\nRays a second: {surface['rays_per_s'] / paper['rays_per_s']:.0f} times the baseline's.")
    print(f"Training ends {paper['full_schedule_s'] / surface['train_s']:.0f} times sooner than its full schedule.")


if __name__ == "__main__":
    tyro.cli(main)
