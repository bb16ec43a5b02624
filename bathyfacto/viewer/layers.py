"""The outputs that colour a reading. Each scale covers the whole survey, so it does not change with the view."""

from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Colormap, ListedColormap, Normalize
from matplotlib.ticker import MaxNLocator

from bathyfacto.viewer.surface import Readings, SupportedSurface
from water_core.arrays import Float64

UNSUPPORTED_RGB, LAND_RGB, BED_RGB = (0.36, 0.36, 0.36), (0.8, 0.68, 0.45), (0.15, 0.5, 0.85)


class Layer(NamedTuple):
    reading: str  # A field of `Readings`.
    title: str
    colormap: Colormap

    def compute_scale(self, surface: SupportedSurface) -> Normalize:
        """Round limits that contain 99 % of the survey's values."""
        values = getattr(surface.subset_readings, self.reading)
        if self.reading == "wet" or np.isnan(values).all():
            return Normalize(0, 1)
        low, high = np.nanpercentile(values, [0.5, 99.5])
        ticks = MaxNLocator(10).tick_values(low if self.reading == "elevation" else 0, high)
        return Normalize(ticks[0], ticks[-1])

    def compute_colours(self, surface: SupportedSurface, readings: Readings) -> Float64:
        """sRGB, [points, 3]. A point to which the reading does not apply is land."""
        values: Float64 = getattr(readings, self.reading)
        return np.where(np.isnan(values)[:, None], LAND_RGB, self.colormap(self.compute_scale(surface)(values))[:, :3])


LAYERS = {
    "water depth": Layer("depth_m", "Water depth (m)", colormaps["YlGnBu"]),
    "elevation": Layer("elevation", "Elevation", colormaps["viridis"]),
    "medium": Layer("wet", "Medium", ListedColormap([LAND_RGB, BED_RGB])),
    "uncertainty": Layer("uncertainty_m", "Vertical uncertainty, 95 % (m)", colormaps["plasma"]),
}
