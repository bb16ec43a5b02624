"""Simulate a small survey, map it, and measure the map against the ground truth."""

from dataclasses import dataclass
from pathlib import Path

import laspy
import numpy as np
from scipy.spatial import KDTree

from bathyfacto.workflow.run import run
from data_adapters.simulator.flight import Flight
from data_adapters.simulator.flight_files import write_survey
from exports.report.record import Report
from water_core.files import require_new_directory
from water_core.progress import Progress, ignore_progress


@dataclass(frozen=True)
class CloudErrors:
    """Against a simulated site, over the area that was flown."""

    bed_mean_m: float
    bed_median_m: float  # Signed: positive is too shallow.
    land_mean_m: float
    bed_complete: float  # The fraction of the bed with a point within 10 cm.


def measure_cloud_errors(cloud_path: Path, flight: Flight) -> CloudErrors:
    points_m = flight.frames.from_crs(np.asarray(laspy.read(cloud_path).xyz))
    half_size_m = np.array([0.9, 0.65]) * flight.site.size_m
    flown_m = points_m[(np.abs(points_m[:, :2]) < half_size_m).all(1)]
    errors_m, is_bed = flight.site.compute_distance_m(flown_m), flown_m[:, 2] < 0
    xy_m = np.random.default_rng(0).uniform(-half_size_m, half_size_m, (20_000, 2))
    origins_m = np.insert(xy_m, 2, flight.height_m, axis=1)
    top_m = flight.height_m - flight.site.intersect_rays(origins_m, np.tile([0.0, 0.0, -1.0], (len(xy_m), 1)))[0]
    distances_m = KDTree(points_m).query(np.column_stack([xy_m, top_m])[top_m < 0])[0]
    bed_mean_m, land_mean_m = (float(np.abs(errors_m[mask]).mean()) for mask in (is_bed, ~is_bed))
    return CloudErrors(bed_mean_m, float(np.median(errors_m[is_bed])), land_mean_m, float((distances_m < 0.1).mean()))


def run_demo(output: Path, progress: Progress = ignore_progress) -> tuple[Report, CloudErrors]:
    """Write the simulated survey to `output`/input and its run to `output`/run."""
    require_new_directory(output)
    progress("Simulating", 0, None)
    flight = Flight()
    report = run(write_survey(flight, output / "input"), output / "run", progress=progress)
    return report, measure_cloud_errors(output / "run" / report.cloud, flight)
