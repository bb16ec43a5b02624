"""`bathyfacto run` on realistic inputs: ordinary poses, unposed photos, no level and no masks.

Usage: python -m benchmarks.alignment [--surveys DIR] [--scorer FILE] [--output DIR]
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tyro
from PIL import Image

from benchmarks.measuring import run_command, score_cloud

METRIC_NAMES = ("bed_mean", "bed_signed_median", "complete_10cm", "plan_shift", "structures_complete_10cm")


def compute_mask_agreement(estimated: Path, true: Path) -> float:
    pairs = (
        [np.asarray(Image.open(directory / path.name).convert("L")) > 127 for directory in (estimated, true)]
        for path in estimated.iterdir()
    )
    return float(np.mean([np.mean(estimated_mask == true_mask) for estimated_mask, true_mask in pairs]))


def main(
    surveys: Path = Path("../shared/surveys"),
    scorer: Path = Path("../shared/tools/score_cloud.py"),
    output: Path | None = None,
) -> None:
    """Print the figures as a Markdown table.

    Args:
        surveys: A directory with lagoon/ and river/ in it, each with survey/ and truth/.
        scorer: A script that takes a cloud and a truth directory, and prints its figures as JSON.
        output: A new directory for the runs; by default, a temporary one.
    """
    if not (surveys.exists() and scorer.exists()):
        print(f"Skipped: {surveys} or {scorer} is not here.")
        return
    output, lagoon, river = (
        output or Path(tempfile.mkdtemp(prefix="bathyfacto-")),
        surveys / "lagoon",
        surveys / "river",
    )
    shutil.copytree(lagoon / "survey/images", output / "bare/images")
    cases = {
        "lagoon, ordinary poses": (lagoon, lagoon / "survey", "--cameras", str(lagoon / "survey/cameras_sfm.xml")),
        "lagoon, photos alone": (lagoon, output / "bare"),
        "river, noisy poses, no level, no masks": (river, river / "survey", "--salinity", "0"),
    }
    print(f"| input | {' | '.join(METRIC_NAMES)} | level error | masks agree | preparing, s |\n{'|---' * 9}|")
    for case_index, (name, (site, source, *options)) in enumerate(cases.items()):
        run = output / str(case_index)
        seconds = run_command(Path(source), run, *map(str, options))["prepare_s"]
        metrics, truth = score_cloud(scorer, run / "cloud.laz", site / "truth"), site / "truth/truth.json"
        level_m = (
            json.loads((run / "report.json").read_text())["water_level"] - json.loads(truth.read_text())["origin"][2]
        )
        masks = compute_mask_agreement(run / "survey/medium_masks", next(site.glob("*/medium_masks")))
        cells = " | ".join(f"{value:.3f}" for value in (*(metrics[key] for key in METRIC_NAMES), level_m, masks))
        print(f"| {name} | {cells} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
