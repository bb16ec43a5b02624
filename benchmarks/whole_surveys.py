"""`bathyfacto run` on a flight, on ten times its area and on 20 MP photos: time, memory, disk, accuracy and seams.

Usage: python -m benchmarks.whole_surveys [--surveys DIR] [--output DIR] [--only NAME ...]
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

from bathyfacto.workflow.tiling import TILES_FILE, load_tiling
from benchmarks.flights import FLIGHTS, get_or_simulate_survey
from benchmarks.measuring import Metrics, print_table, run_or_reuse
from benchmarks.scoring import compute_accuracy, compute_signed_errors_m, measure_seam_steps_m, read_scored_points_m
from benchmarks.simulation.coast_flight import CoastFlight
from water_core.arrays import Float64
from water_core.survey import load_survey

_STRIP_PX = 5


def _measure_size_gb(directory: Path) -> float:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 1e9


def _score_seams(run: Path, flight: CoastFlight, points_m: Float64, signed_m: Float64, pixel_m: float) -> Metrics:
    cores_m = np.array([tile.core_m for tile in load_tiling(run).tiles])
    xy_m = load_survey(run / "survey").frames.from_crs(flight.frames.to_crs(points_m))[:, :2]
    is_open = np.all([box.compute_distance_m(points_m) > 1 for box in flight.site.boxes], 0)
    metrics: Metrics = {"tiles": len(cores_m)}
    for name, tile_fraction in (("seam", 1.0), ("no_seam", 0.5)):
        step_sizes_m = measure_seam_steps_m(xy_m, signed_m, cores_m, _STRIP_PX * pixel_m, tile_fraction)
        open_steps_m = measure_seam_steps_m(
            xy_m[is_open], signed_m[is_open], cores_m, _STRIP_PX * pixel_m, tile_fraction
        )
        metrics[f"{name}_length_m"] = len(step_sizes_m)
        if len(open_steps_m):
            lengths_m = (*np.quantile(step_sizes_m, [0.5, 0.95, 1]), open_steps_m.max())
            for statistic, length_m in zip(("median", "p95", "max", "max_off_structures"), lengths_m, strict=True):
                metrics |= {f"{name}_step_{statistic}_m": length_m, f"{name}_step_{statistic}_px": length_m / pixel_m}
    return metrics


def score_run(run: Path, flight: CoastFlight) -> Metrics:
    """Ground pixels are those of the photos as they were used, after any downscaling."""
    pixel_m = flight.height_m / load_survey(run / "survey").lenses[0].fy
    points_m = read_scored_points_m(run / "cloud.laz", flight)
    signed_m = compute_signed_errors_m(flight.site, points_m)
    metrics = {"ground_pixel_m": pixel_m} | compute_accuracy(flight.site, points_m, signed_m, pixel_m)
    return metrics | (_score_seams(run, flight, points_m, signed_m, pixel_m) if (run / TILES_FILE).exists() else {})


def main(
    surveys: Path | None = None,
    output: Path | None = None,
    only: tuple[Literal["x1", "x10", "mp20"], ...] = ("x1", "x10", "mp20"),
) -> None:
    """Print the figures as a Markdown table.

    Args:
        surveys: Where the simulated flights are kept, as NAME/survey; by default, under the output's directory.
        output: A directory for the runs, as NAME; by default, a temporary one. A finished run there is only scored.
        only: The flights to run.
    """
    output, columns = output or Path(tempfile.mkdtemp(prefix="bathyfacto-")), {}
    print(f"The runs are in {output}.", file=sys.stderr)
    for name in only:
        flight, survey, run = FLIGHTS[name], get_or_simulate_survey(name, surveys or output / "surveys"), output / name
        metrics = {
            "photos": flight.photo_count,
            "megapixels": flight.photo_count * flight.lens.width * flight.lens.height / 1e6,
        }
        metrics |= run_or_reuse(survey, run)
        columns[name] = metrics | {"input_gb": _measure_size_gb(survey), "disk_gb": _measure_size_gb(run)}
    # Scored last, so that no run has to share the memory that scoring takes.
    for name, metrics in columns.items():
        if "x1" in columns:
            metrics["time_over_x1"] = metrics["run_s"] / columns["x1"]["run_s"]
        metrics |= score_run(output / name, FLIGHTS[name])
    print(f"{os.cpu_count()} cores", end="\n\n")
    print_table(columns)


if __name__ == "__main__":
    tyro.cli(main)
