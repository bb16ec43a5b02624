"""Sets of randomized simulated scenes, to train and to evaluate the feed-forward networks."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_adapters.clips.sequences import Frame
from data_adapters.clips.simulated import Scene, save_scene, save_scene_index
from data_adapters.simulator.dive import Dive
from water_core.errors import BathyfactoError
from water_core.files import require_new_directory, write_atomically
from water_core.jerlov import JERLOV_TYPES, compute_jerlov_optics
from water_core.optics import Optics
from water_core.progress import Progress, ignore_progress, map_in_threads

MAX_SCENES, MAX_SIDE, MAX_SCENE_PIXELS = 100_000, 4096, 200e6


def _sample_optics(water_type: str, rng: np.random.Generator) -> Optics:
    """The veiling light has the colour of daylight after 3 to 10 m of this water."""
    daylight = np.exp(-np.array(compute_jerlov_optics(water_type, (0, 0, 0)).attenuation_per_m) * rng.uniform(3, 10))
    return compute_jerlov_optics(water_type, tuple((rng.uniform(0.1, 0.4) * daylight / daylight.max()).tolist()))


def _render_frame(dive: Dive, frame_index: int, with_labels: bool) -> Frame:
    render = dive.render_frame(frame_index)
    static = ~render.moving if dive.mover else None
    labels = None, render.depth_m, static, render.clear if dive.optics else None
    return Frame(render.photo, *labels) if with_labels else Frame(render.photo)


def simulate_scenes(
    output_directory: Path,
    scenes: int = 100,
    frames: int = 12,
    size: tuple[int, int] = (224, 168),
    water: Sequence[str] = ("air",),
    labels: bool = True,
    seed: int = 0,
    movers: float = 0.0,
    progress: Progress = ignore_progress,
) -> Path:
    """Write a set for `open_clips` to the new `output_directory`. The scenes cycle through the types in `water`."""
    ranges = {
        "scenes": (scenes, 1, MAX_SCENES),
        "size": (min(size) if min(size) < 16 else max(size), 16, MAX_SIDE),
        "frames": (frames, 2, min(1000, int(MAX_SCENE_PIXELS // max(size[0] * size[1], 1)))),
        "seed": (seed, 0, 1 << 32),
        "movers": (movers, 0, 1),
    }
    for name, (value, low, high) in ranges.items():
        if not low <= value <= high:
            raise BathyfactoError(f"`{name}`", f"{value} is out of range", f"give {low} to {high}")
    water = ["air" if name.lower() == "air" else name.upper() for name in water]
    if not water or not set(water) <= {"air", *JERLOV_TYPES}:
        remedy = f"give air, or any of {' '.join(JERLOV_TYPES)}"
        raise BathyfactoError("`water`", f"{' '.join(water)!r} is not a water type", remedy)
    require_new_directory(output_directory)

    def write_scene(scene_index: int) -> Scene:
        # The optics are sampled last, so that one `seed` gives the same scene and path in every water type.
        rng = np.random.default_rng([seed, scene_index])
        scene_seed, step, has_mover = int(rng.integers(1 << 62)), rng.uniform(0.08, 0.2), bool(rng.uniform() < movers)
        water_type = water[scene_index % len(water)]
        optics = None if water_type == "air" else _sample_optics(water_type, rng)
        dive = Dive(scene_seed, frames, *size, optics, step=step, mover=has_mover)
        rendered_frames = (_render_frame(dive, frame_index, labels) for frame_index in range(frames))
        save_scene(staged, scene_index, rendered_frames, dive.poses if labels else None)
        return Scene(frames, dive.lens if labels else None, water_type, optics if labels else None)

    with write_atomically(output_directory) as staged:
        staged.mkdir()
        max_workers = int(MAX_SCENE_PIXELS // (frames * size[0] * size[1]))
        save_scene_index(staged, list(map_in_threads(write_scene, range(scenes), "Simulating", progress, max_workers)))
    return output_directory
