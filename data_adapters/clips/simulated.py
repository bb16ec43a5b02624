"""A set of simulated scenes: one safetensors file each, from which a frame is read without decoding."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from data_adapters.clips.sequences import Frame, FrameSequence
from water_core.arrays import Float64
from water_core.errors import SurveyError
from water_core.lens import Lens
from water_core.optics import Optics
from water_core.records import RecordFormat, read_record, write_record

SCENES_FILE, _SCENE_FILE = "scenes.json", "{:05d}.safetensors"
_FORMAT = RecordFormat("bathyfacto scenes", 1)


@dataclass(frozen=True)
class Scene:
    frames: int
    lens: Lens | None
    """None in a set without labels."""
    water: str
    """A Jerlov type, or "air"."""
    optics: Optics | None


@dataclass(frozen=True)
class _SceneIndex:
    scenes: tuple[Scene, ...]


def save_scene(directory: Path, index: int, frames: Iterable[Frame], world_from_cameras: Float64 | None) -> None:
    """Stores the fields that are not None. Half floats hold a depth to 0.05 %."""
    values_by_field = dict(zip(Frame._fields, zip(*frames, strict=True), strict=True))
    arrays = {name: np.stack(values) for name, values in values_by_field.items() if isinstance(values[0], np.ndarray)}
    if world_from_cameras is not None:
        arrays |= {"world_from_cameras": world_from_cameras, "depth": arrays["depth"].astype(np.float16)}
    (directory / _SCENE_FILE.format(index)).write_bytes(save(arrays))


def save_scene_index(directory: Path, scenes: Iterable[Scene]) -> None:
    write_record(directory / SCENES_FILE, _FORMAT, _SceneIndex(tuple(scenes)))


@contextmanager
def _open_scene(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "np") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise SurveyError(path, f"cannot be read ({error})", "restore it, or simulate the set again") from error


def _read_frames(path: Path, scene: Scene, frame_indices: Sequence[int]) -> Iterator[Frame]:
    with _open_scene(path) as file:
        slices = {name: file.get_slice(name) for name in {"image", *file.keys()} & set(Frame._fields)}
        for index in frame_indices:
            frame = Frame(lens=scene.lens, **{name: values[index : index + 1][0] for name, values in slices.items()})
            frame = frame._replace(clear=frame.image) if scene.water == "air" else frame
            yield frame if frame.depth is None else frame._replace(depth=frame.depth.astype(np.float32))


def open_scene_sequences(directory: Path) -> Iterator[FrameSequence]:
    for index, scene in enumerate(read_record(directory / SCENES_FILE, _FORMAT, _SceneIndex).scenes):
        with _open_scene(path := directory / _SCENE_FILE.format(index)) as file:
            poses = file.get_tensor("world_from_cameras") if scene.lens else None
        yield FrameSequence(str(path), scene.frames, partial(_read_frames, path, scene), poses, scene.lens is not None)
