"""The common interface of every clip source. Camera axes are x right, y down, z forward."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from water_core.arrays import Float32, Float64
from water_core.lens import Lens


class Frame(NamedTuple):
    """Each map spans the whole image, at any resolution, and so does the lens."""

    image: NDArray[np.uint8]
    """sRGB, [height, width, 3]."""
    lens: Lens | None = None
    depth: Float32 | None = None
    """The camera's z in the poses' unit; 0 where unknown."""
    static: NDArray[np.bool_] | None = None
    clear: NDArray[np.uint8] | None = None
    """The image without the water."""


@dataclass(frozen=True, eq=False)
class FrameSequence:
    """One camera's frames in capture order. Nothing is decoded until it is read."""

    name: str
    frame_count: int
    read_frames: Callable[[Sequence[int]], Iterable[Frame]]
    """Takes ascending frame indices."""
    world_from_cameras: Float64 | None = None
    """[frame_count, 4, 4]. The frames of a sequence with poses have lenses."""
    has_depth: bool = False
    is_metric: bool = True

    @property
    def is_labelled(self) -> bool:
        return self.has_depth and self.world_from_cameras is not None
