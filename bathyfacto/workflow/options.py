"""The options of a run. This module is separate so that the command line starts without torch."""

from dataclasses import dataclass
from typing import Literal

from water_core.errors import RunError

CloudFormat = Literal["laz", "las", "ply"]
EXTRA_DELIVERABLES = {"water-splat": ("restored", "splat.ply")}
"""Each method's `SurveyModel.extra_deliverables`, if it has any. Reading them from the model would import torch."""


@dataclass(frozen=True)
class TrainOptions:
    """How to train."""

    method: Literal["bathyfacto", "bathyfacto-paper", "water-splat"] = "bathyfacto"
    """The first two need photos from the air; water-splat also accepts those from under water."""
    hold_out: int = 0
    """Keep every Nth photo out of training, for evaluation."""
    steps: int | None = None
    """Training steps, instead of the method's default."""
    refraction: bool = True
    """Refract rays at the water surface. Turn it off only to see the effect: the bed comes out too shallow."""
    tile_size: float | None = None
    """The longest side of a tile, in metres. By default a survey is split only as far as memory requires."""

    def __post_init__(self) -> None:
        if self.hold_out < 0 or self.hold_out == 1:
            raise RunError("`hold_out`", f"{self.hold_out} leaves nothing to train on", "give 2 or more, or 0")
        if self.steps is not None and self.steps < 1:
            raise RunError("`steps`", f"{self.steps} is out of range", "give 1 or more")
        if self.tile_size is not None and not 0 < self.tile_size < 1e6:
            raise RunError("`tile_size`", f"{self.tile_size} is not a length", "give it in metres")
        if self.tile_size is not None and not self.may_tile:
            raise RunError("`tile_size`", f"{self.method} keeps the whole survey in one model", "omit it")

    @property
    def may_tile(self) -> bool:
        return self.method == "bathyfacto"

    @property
    def required_viewpoint(self) -> Literal["air"] | None:
        return None if self.method == "water-splat" else "air"


@dataclass(frozen=True)
class ClusterOptions:
    """Where tiles are trained. These may change when a run is resumed."""

    scheduler: str | None = None
    """The address of a Dask scheduler whose workers share this disk. By default, local workers are started."""
    workers: int | None = None
    """The number of local workers. By default one for each GPU, or else two, or one for every eight cores."""

    def __post_init__(self) -> None:
        if self.workers is not None and not 1 <= self.workers <= 256:
            raise RunError("`workers`", f"{self.workers} is out of range", "give 1 to 256")
        if self.workers and self.scheduler:
            raise RunError("`workers`", "conflicts with `scheduler`", "give one or the other")
