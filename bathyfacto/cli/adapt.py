"""`bathyfacto adapt`."""

import math
from pathlib import Path
from typing import Literal

from bathyfacto.cli.display import print_rows, print_to_stderr, show_progress_bars


def adapt(
    weights: str,
    output: Path,
    footage: tuple[Path, ...] = (),
    in_air: tuple[Path, ...] = (),
    labelled: tuple[Path, ...] = (),
    recipe: Literal["wat3r", "wat3r-xu"] | None = None,
    supervised_steps: int | None = None,
    self_steps: int | None = None,
    images: int | None = None,
    water: tuple[str, ...] | None = None,
    seed: int | None = None,
    settings: Path | None = None,
    minutes: float = math.inf,
    device: str | None = None,
    compile: bool = False,
) -> None:
    """Adapt a feed-forward network to new water. The same command resumes, and torchrun distributes it over GPUs.

    Args:
        weights: The initial weights: a model, a checkpoint file, lsxi77777/Wat3R, facebook/VGGT-1B or yyfz233/Pi3. From
            facebook/dinov2-small, a small network is trained.
        output: A new directory, or one that holds this same training unfinished.
        footage: Videos or directories of frames from your water. They need no labels.
        in_air: Data with depth maps and poses, taken in air. Synthetic water is added to it.
        labelled: Underwater data with depth maps and poses.
        recipe: wat3r is Ren et al.'s and wat3r-xu is Xu et al.'s. By default, the one that matches the weights.
        supervised_steps: The number of steps on labelled data only.
        self_steps: The number of self-supervised steps that follow, on the footage.
        images: Images per step and process.
        water: The Jerlov types to add, of IB, II, III, 1C, 3C and 5C; or none.
        seed: The random seed.
        settings: A JSON file that overrides any other of the recipe's settings.
        minutes: Save the state and stop after this many minutes.
        device: Such as cpu or cuda:1. By default a GPU if there is one.
        compile: Compile the transformer blocks first, which speeds up a long training.
    """
    from bathyfacto.workflow.adapt import Adaptation, adapt_network
    from water_recon.training.settings import read_overrides

    options = {"supervised_steps": supervised_steps, "self_steps": self_steps, "images": images, "seed": seed}
    overrides = (read_overrides(settings) if settings else {}) | {k: v for k, v in options.items() if v is not None}
    if water is not None:
        water_types = tuple(name.upper() for name in water)
        overrides |= {"add_water": False} if water_types == ("NONE",) else {"water_types": water_types}
    adaptation = Adaptation(weights, recipe, in_air, labelled, footage, overrides)
    with show_progress_bars() as progress:
        result = adapt_network(
            adaptation, output, minutes, device, compile, progress=progress, announce=print_to_stderr
        )
    if result:
        directory = result.model_directory
        status = {"model": str(directory)} if directory else {"stopped": "the same command resumes"}
        print_rows({"steps": f"{result.completed_steps:,} of {result.step_count:,}"} | status)
