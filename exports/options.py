"""The options of the deliverables. This module imports no NumPy, so that the command line starts quickly."""

from dataclasses import dataclass
from math import isfinite
from typing import Literal

from water_core.errors import OutputError

type Frame = Literal["map", "local", "scene"]
type Layer = Literal["cloud", "mesh", "contours", "elevation", "depth", "uncertainty", "water-surface", "orthophoto"]
RASTER_LAYERS: tuple[Layer, ...] = ("elevation", "depth", "uncertainty", "water-surface", "orthophoto")


@dataclass(frozen=True)
class ExportOptions:
    """The content of the deliverables."""

    chart_datum: float | None = None
    """Height of a chart datum, in the output's height system and unit. Depths then refer to it, not to the water."""
    chart_datum_name: str | None = None
    """The chart datum's name in the files, such as LAT."""
    cell_size: float | None = None
    """Raster cell size, in the map's unit. By default, a round number near two ground pixels."""
    fill_gaps: float = 0.0
    """Interpolate elevation and depth this many metres into gaps. A second band flags those cells."""
    contour_interval: float | None = None
    """Metres between depth contours. By default, a round number that gives about ten levels."""
    water_surface: bool = False
    """Add the modelled water surface to clouds: class 42, or 45 where no bed was found under it."""
    area: tuple[float, float, float, float] | None = None
    """Export only this box: west, south, east and north, in map coordinates."""

    def __post_init__(self) -> None:
        for name in ("cell_size", "contour_interval", "fill_gaps"):
            value = getattr(self, name)
            if value is not None and not (isfinite(value) and (value > 0 or (name, value) == ("fill_gaps", 0))):
                raise OutputError(f"`{name}`", f"{value} is not a length", "give a positive number")
        if self.area and not (self.area[0] < self.area[2] and self.area[1] < self.area[3]):
            raise OutputError("`area`", f"{self.area} is an empty box", "give west, south, east and north")
        if self.chart_datum_name is not None and self.chart_datum is None:
            raise OutputError("`chart_datum_name`", "names a datum that has no height", "give `chart_datum` too")
        if len(self.chart_datum_name or "") > 80 or not (self.chart_datum_name or "").isprintable():
            raise OutputError("`chart_datum_name`", "is not a short line of text", "use up to 80 characters")
