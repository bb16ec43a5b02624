"""The report's maps. They are in the CRS, so their top is grid north."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LightSource, ListedColormap, Normalize, to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.patheffects import withStroke
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

from exports.context import round_up
from exports.rasters.contours import trace_contours
from exports.rasters.grid import LayerStack
from exports.report.sections import Section
from water_core.arrays import Array
from water_core.chunks import crop_to_span

_LAND_COLOUR, _UNSEEN_COLOUR, _ACCENT_COLOUR = "#d9c9a3", "#8d8d8d", "#c1272d"
_DEPTH_COLOURS = ListedColormap(colormaps["YlGnBu"](np.linspace(0.18, 0.97, 256)))
_OUTLINE = [withStroke(linewidth=2.5, foreground="white")]


def _create_map(stack: LayerStack, width_in: float) -> tuple[Figure, Axes]:
    """With a scale bar and, if its direction is known, an arrow to true north."""
    context, (rows, columns), (cell_x, cell_y) = stack.context, stack.shape, stack.cell_size
    figure = Figure((width_in, 0.82 * width_in * np.clip(rows / columns, 0.35, 1.2) + 0.6), layout="compressed")
    axes = figure.add_subplot(xlim=stack.extent[:, 0], ylim=stack.extent[:, 1], aspect=cell_x / cell_y)
    axes.ticklabel_format(style="plain", useOffset=False)
    axes.locator_params(nbins=4)
    axes.tick_params(labelsize=8)
    axes.tick_params("y", labelrotation=90)
    bar_m = round_up(columns * stack.cell_m / 8, (1, 2, 5, 10))
    length, thickness = bar_m / stack.cell_m * cell_x, max(rows, columns) * cell_y / 200
    text = f"{bar_m:g} {context.length_unit}"
    bar = AnchoredSizeBar(axes.transData, length, text, "lower left", 0.3, 0.5, 3, size_vertical=thickness)
    axes.add_artist(bar).patch.set(linewidth=0, alpha=0.8)  # type: ignore[attr-defined]
    if not context.survey.underwater or context.frames.system.is_georeferenced:
        north = context.map_jacobian[:, 1] / stack.cell_size
        tip = tuple(32 * north / np.linalg.norm(north))
        arrow = {"arrowstyle": "<|-", "color": "black", "linewidth": 1.5, "path_effects": _OUTLINE}
        style: dict[str, Any] = {"ha": "center", "va": "center", "weight": "bold", "path_effects": _OUTLINE}
        axes.annotate("N", (0.94, 0.82), tip, "axes fraction", "offset points", arrow, **style)
    return figure, axes


def _draw_image(axes: Any, stack: LayerStack, image: Array, **style: Any) -> Any:
    return axes.imshow(image, extent=tuple(stack.extent.T.ravel()), aspect=axes.get_aspect(), **style)


def draw_depth_map(stack: LayerStack, sections: list[Section], levels_m: Array, inset: LayerStack | None) -> Figure:
    """Shows heights if the survey has no depths, and the extent of `inset`."""
    figure, axes = _create_map(stack, 10)
    context, elevation = stack.context, stack.elevation
    has_depths, unit_m = "depth" not in context.missing_layers, context.frames.system.height_unit_m
    values, colours = (stack.depth_m, _DEPTH_COLOURS) if has_depths else (elevation, _DEPTH_COLOURS.reversed())
    is_valid = np.isfinite(values)
    low, high = np.quantile(values[is_valid], [0.002, 0.998]) if is_valid.any() else (0, 1)
    scale = Normalize(low if context.survey.underwater else float(values[is_valid].min(initial=0)), high)
    image = np.zeros((*stack.shape, 4))
    image[np.isfinite(stack.water_surface)] = to_rgba(_UNSEEN_COLOUR)
    image[np.isfinite(elevation)] = to_rgba(_LAND_COLOUR)
    image[is_valid] = colours(scale(values[is_valid]))
    image[(elevation - stack.water_surface) * unit_m > context.cell_m] = to_rgba(_LAND_COLOUR)  # Jetties and bridges.
    if min(stack.shape) > 1:
        south, east = np.nan_to_num(np.gradient(elevation * unit_m, stack.cell_m)) * 1.5
        sun = LightSource(315, 45).direction
        shading = (sun[2] - east * sun[0] + south * sun[1]) / np.sqrt(1 + east**2 + south**2)
        image[..., :3] = (image[..., :3] * (1 + 0.55 * (shading - sun[2]))[..., None]).clip(0, 1)
    _draw_image(axes, stack, image)
    if inset:
        axes.add_patch(Rectangle(inset.extent[0], *np.ptp(inset.extent, axis=0), fill=False, color=_ACCENT_COLOUR))
    blocks = stack.find_blocks(stack.span) if len(levels_m) else []
    contours = trace_contours(stack, blocks, partial(crop_to_span, stack.depth_m, stack.span), levels_m)
    if lines := [part for _, line in contours for part in (line, np.full((1, 2), np.nan))]:
        axes.plot(*np.concatenate(lines).T, color="#10243e", linewidth=0.4, alpha=0.6)
    for section in sections:
        axes.plot(*section.ends.T, color=_ACCENT_COLOUR, linewidth=1)
        for (x, y), name in zip(section.ends, (section.name, f"{section.name}'"), strict=True):
            axes.text(x, y, name, color=_ACCENT_COLOUR, weight="bold", ha="center", path_effects=_OUTLINE)
    label = "Depth (m)" if has_depths else "Height"
    figure.colorbar(ScalarMappable(scale, colours), ax=axes, label=label, aspect=30).ax.yaxis.set_inverted(has_depths)
    if not context.survey.underwater:
        keys = [Patch(color=_LAND_COLOUR, label="land"), Patch(color=_UNSEEN_COLOUR, label="water, bed not seen")]
        axes.legend(handles=keys, loc="lower right", fontsize=9, edgecolor="none")
    return figure


def draw_layer_map(
    stack: LayerStack, layer: Array, label: str, colours: str, min_range: float, from_zero: bool = True
) -> Figure:
    """`min_range` prevents a nearly constant layer from showing its rounding errors."""
    figure, axes = _create_map(stack, 6)
    low, high = np.nanquantile(layer, [0.002, 0.98]) if np.isfinite(layer).any() else (0, 0)
    low = 0 if from_zero else min(low, (low + high - min_range) / 2)
    _draw_image(axes, stack, np.where(np.isnan(stack.water_surface), np.nan, 0), cmap=ListedColormap([_UNSEEN_COLOUR]))
    image = _draw_image(axes, stack, layer, cmap=colours, vmin=low, vmax=max(high, low + min_range))
    figure.colorbar(image, label=label, extend="max", aspect=30).ax.ticklabel_format(style="plain", useOffset=False)
    return figure


def draw_orthophoto(stack: LayerStack, alpha: float | None = None) -> Figure:
    figure, axes = _create_map(stack, 6)
    _draw_image(axes, stack, np.moveaxis(stack.layers["orthophoto"], 0, -1), alpha=alpha)
    return figure


def draw_flight_map(stack: LayerStack, residuals_m: Array) -> Figure:
    """The cameras are coloured by `residuals_m` [photos, 3], where those are finite."""
    figure, survey = draw_orthophoto(stack, alpha=0.4), stack.context.survey
    axes, (x, y, _) = figure.axes[0], survey.frames.to_crs(survey.local_from_cameras[:, :3, 3]).T
    axes.plot(x, y, ".-", color="#333", linewidth=0.6, zorder=2, label="photos")
    if np.isfinite(distances_m := np.linalg.norm(residuals_m, axis=1)).any():
        dots = axes.scatter(x, y, 28, distances_m, vmin=0, vmax=max(np.nanmax(distances_m), 0.01), zorder=3)
        figure.colorbar(dots, label="From the recorded position (m)", aspect=30)
    if markers_m := [marker.position_m for marker in survey.markers if marker.position_m is not None]:
        axes.plot(*survey.frames.to_crs(np.array(markers_m))[:, :2].T, "^", color=_ACCENT_COLOUR, label="markers")
    axes.autoscale()
    axes.legend(loc="lower right", fontsize=8, edgecolor="none")
    return figure
