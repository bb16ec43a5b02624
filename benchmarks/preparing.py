"""`prepare` on a simulated flight: each stage's time, the peak memory, and the poses and level against the truth.

Usage: python -m benchmarks.preparing NAME [--surveys DIR] [--photos-alone]
"""

import resource
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

from benchmarks.flights import FLIGHTS, get_or_simulate_survey
from data_adapters.prepare import prepare


def main(name: Literal["x1", "x10", "mp20"], /, surveys: Path | None = None, photos_alone: bool = False) -> None:
    """Print the figures.

    Args:
        name: The flight.
        surveys: Where the simulated flights are kept, as NAME/survey; by default, a temporary directory.
        photos_alone: Ignore its camera file.
    """
    flight, start_times = FLIGHTS[name], dict[str, float]()

    def record_stage_start(stage: str, completed: int, total: int | None) -> None:
        start_times.setdefault(stage, time.perf_counter())

    with tempfile.TemporaryDirectory(prefix="bathyfacto-") as scratch_directory:
        source = get_or_simulate_survey(name, surveys or Path(scratch_directory))
        record_stage_start("Reading", 0, None)
        survey = prepare(
            source, Path(scratch_directory) / "prepared", progress=record_stage_start, ignore_camera_file=photos_alone
        )
        record_stage_start("", 0, None)
    for (stage, start), (_, end) in pairwise(start_times.items()):
        print(f"{stage:35}{end - start:7.1f} s")
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{len(survey.photos)} of {flight.photo_count} photos: {end - start_times['Reading']:.1f} s, {peak_gb:.2f} GB"
    )
    assert survey.water is not None
    cameras_m = survey.local_from_cameras[:, :3, 3]
    water_m = np.column_stack([cameras_m[:, :2], survey.water.get_height_m(*cameras_m.T[:2])])
    cameras_m, water_m = (flight.frames.from_crs(survey.frames.to_crs(p)) for p in (cameras_m, water_m))
    residuals_m = np.linalg.norm(cameras_m[:, None] - flight.compute_poses()[:, :3, 3], axis=-1).min(1)
    print(f"cameras: {np.sqrt(np.mean(residuals_m**2)):.4f} m RMS; focal length: {survey.lenses[0].fy:.2f} px")
    levels_m = water_m[:, 2]
    print(f"level, from {survey.water.source}: {levels_m.mean():+.4f} m, at worst {np.abs(levels_m).max():.4f} m")
    print(*survey.notes, sep="\n")


if __name__ == "__main__":
    tyro.cli(main)
