"""Small networks of both kinds, trained from facebook/dinov2-small by the papers' stages and measured after each.

Usage: python -m benchmarks.adaptation --output DIR [--kinds wat3r wat3r-xu] [--minutes M]

The same command resumes. No stage trains on the test scenes, and the test water types occur only in unlabelled footage.
"""

import json
import math
import time
from pathlib import Path
from typing import Any, Literal

import tyro

from bathyfacto.workflow.adapt import MODEL_DIRECTORY, Adaptation, adapt_network
from bathyfacto.workflow.evaluate import Protocol, evaluate_network
from bathyfacto.workflow.simulate import simulate_scenes

Kind = Literal["wat3r", "wat3r-xu"]
SIZE, ADDED_WATER, HELD_OUT_WATER = (112, 84), ("IB", "III", "3C"), ("II", "1C")
SETS: dict[str, dict[str, Any]] = {
    "air1": {"scenes": 1400, "seed": 1},
    "air2": {"scenes": 1400, "seed": 2},
    "footage": {"scenes": 200, "seed": 3, "water": HELD_OUT_WATER, "labels": False, "movers": 0.2},
    "test": {"scenes": 200, "seed": 4, "water": HELD_OUT_WATER},
}
STEPS = {"wat3r": (500, 3600, 160), "wat3r-xu": (600, 3200, 120)}
"""Step counts in air, in synthetic water, and on the footage."""
PROTOCOL = Protocol(frames=4, stride=2)
"""Between neighbouring frames, identity rotations would nearly meet the target for rotation."""
METRIC_NAMES = "abs_rel_scale", "delta_scale", "rotation_median_deg", "auc_30", "psnr_db", "ssim"


def build_stages(kind: Kind, output: Path) -> dict[str, Adaptation]:
    air_sets, directory, (air_steps, water_steps, footage_steps) = (
        (output / "air1", output / "air2"),
        output / kind,
        STEPS[kind],
    )
    water = {"water_types": ADDED_WATER}
    return {
        "air": Adaptation(
            "facebook/dinov2-small",
            kind,
            air_sets,
            overrides=water | {"supervised_steps": air_steps, "add_water": False},
        ),
        "water": Adaptation(directory / "air", kind, air_sets, overrides=water | {"supervised_steps": water_steps}),
        "self": Adaptation(
            directory / "water",
            kind,
            air_sets,
            (),
            (output / "footage",),
            water | {"supervised_steps": 0, "self_steps": footage_steps},
        ),
    }


def main(output: Path, kinds: tuple[Kind, ...] = ("wat3r", "wat3r-xu"), minutes: float = math.inf) -> None:
    deadline = time.monotonic() + 60 * minutes
    for name, options in SETS.items():
        if not (output / name).is_dir():
            simulate_scenes(output / name, frames=7, size=SIZE, **options)
    for kind in kinds:
        for stage, adaptation in build_stages(kind, output).items():
            directory, start_time = output / kind / stage, time.monotonic()
            if not (directory / MODEL_DIRECTORY).is_dir():
                cpu_s = time.process_time()
                outcome = adapt_network(adaptation, directory, max(0, deadline - start_time) / 60)
                assert outcome is not None
                cpu_s = time.process_time() - cpu_s
                print(f"{kind}, {stage}: {outcome.completed_steps} of {outcome.step_count} steps, {cpu_s:.0f} s of CPU")
                if outcome.model_directory is None:
                    return
        results = {
            stage: evaluate_network([output / "test"], output / kind / stage, PROTOCOL)[0]
            for stage in build_stages(kind, output)
        }
        rows = {"trivial": results["self"].baseline} | {stage: result.model for stage, result in results.items()}
        (output / f"{kind}.json").write_text(json.dumps(rows, indent=1))
        print(f"\n{kind:10}" + "".join(f"{name:>21}" for name in METRIC_NAMES))
        for stage, row in rows.items():
            print(f"{stage:10}" + "".join(f"{row[name]:21.3f}" if name in row else f"{'':21}" for name in METRIC_NAMES))
        final, baseline = rows["self"], rows["trivial"]
        targets = {
            "AbsRel at most 0.10": final["abs_rel_scale"] <= 0.1,
            "AbsRel at most half the fixed map's": final["abs_rel_scale"] <= baseline["abs_rel_scale"] / 2,
            "rotation within 5 degrees": final["rotation_median_deg"] <= 5,
        }
        if "psnr_db" in final:
            targets["restored 5 dB above the input"] = final["psnr_db"] >= baseline["psnr_db"] + 5
        for target, is_met in targets.items():
            print(f"  {'met   ' if is_met else 'MISSED'} {target}")


if __name__ == "__main__":
    tyro.cli(main)
