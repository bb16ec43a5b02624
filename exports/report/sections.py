"""The report's cross-sections, and its chart of the refraction correction."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from exports.rasters.grid import LayerStack
from water_core.arrays import Array, Float64


class Section(NamedTuple):
    name: str
    cells: tuple[Array, ...]
    """Rows and columns, one cell apart along the line."""
    ends: Float64
    """In the CRS, [2, 2]."""


def choose_sections(stack: LayerStack) -> list[Section]:
    """Through the centroid of the bed: along its mean gradient, and across it."""
    heights = -stack.depth_m if np.isfinite(stack.depth_m).any() else stack.elevation
    if len(cells := np.argwhere(np.isfinite(heights))) < 3:
        return []
    cells = cells[:: len(cells) // 20_000 + 1]
    heights, centroid = heights[tuple(cells.T)], cells.mean(0)
    uphill = np.arctan2(*np.linalg.lstsq(cells - centroid, heights - heights.mean())[0])
    steps, sections = np.arange(-sum(stack.shape), sum(stack.shape))[:, None], []
    for name, angle in ("A", uphill), ("B", uphill + np.pi / 2):
        line = np.round(centroid + steps * [np.sin(angle), np.cos(angle)]).astype(int)
        line = line[((line >= 0) & (line < stack.shape)).all(1)]
        if len(indices := np.flatnonzero(np.isfinite(stack.elevation[tuple(line.T)]))) > 1:
            line = line[indices[0] : indices[-1] + 1]
            sections.append(Section(name, tuple(line.T), stack.to_map(line[[0, -1], ::-1] + 0.5)))
    return sections


def draw_sections(stack: LayerStack, sections: list[Section]) -> Figure:
    figure = Figure((10, 2.3 * len(sections)), layout="constrained")
    survey, datum = stack.context.survey, stack.context.options.chart_datum
    unit_m, units = survey.frames.system.height_unit_m, "Metres" if survey.scaled else "Units"
    for axes, (name, cells, _) in zip(figure.subplots(len(sections), squeeze=False)[:, 0], sections, strict=True):
        height, bound, water = stack.elevation[cells], stack.uncertainty_m[cells] / unit_m, stack.water_surface[cells]
        along_m = np.arange(len(height)) * stack.cell_m
        if not survey.underwater:  # A dive's surface may be so high that its bed would be drawn flat.
            axes.fill_between(along_m, height, water, where=(water - height) * unit_m > 0, color="#d5eaf5", linewidth=0)
            axes.plot(along_m, water, color="#2479b5", linewidth=1, label="water surface")
        axes.fill_between(along_m, height - bound, height + bound, color="#f0a04b", linewidth=0, label="95 % bound")
        axes.plot(along_m, height, color="#3b2f1e", linewidth=0.9, label="ground")
        if not survey.underwater and datum is not None:
            axes.axhline(datum, color="#555", linestyle="--", linewidth=0.8, label="chart datum")
        axes.set(xlabel=f"{units} from {name} to {name}'", ylabel="Height", xlim=(0, along_m[-1]))
        axes.ticklabel_format(style="plain", useOffset=False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=4, frameon=False)
    return figure


def draw_corrections(depths_m: Float64, corrections_m: Float64) -> Figure:
    figure = Figure((6, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="Depth below the water surface (m)", ylabel="Straight rays are higher by (m)")
    axes.plot(depths_m, corrections_m, ".", color="#2479b5", markersize=2)
    axes.grid(alpha=0.3)
    return figure
