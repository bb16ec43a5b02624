"""Text, legends and cross-sections for the side panel. They are MDX, which evaluates anything in braces."""

import base64
import io
import json

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bathyfacto.viewer.layers import BED_RGB, LAND_RGB, UNSUPPORTED_RGB, Layer
from bathyfacto.viewer.readout import get_height_unit
from bathyfacto.viewer.surface import Section, SupportedSurface
from water_core.frames import Frames

_WIDTH_INCHES = 4.0


def escape_text(*lines: object) -> str:
    """Each line becomes a JavaScript string, so that nothing in it is interpreted."""
    return "\n".join(f"<div style={{{{overflowWrap: 'anywhere'}}}}>{{{json.dumps(str(line))}}}</div>" for line in lines)


def _embed_figure(figure: Figure, alt_text: str) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=200)
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return f'<img alt="{alt_text}" width="100%" src="{source}" />'


def draw_legend(layer: Layer, surface: SupportedSurface) -> str:
    colours = {"not supported": UNSUPPORTED_RGB}
    if layer.reading in ("wet", "depth_m"):
        colours = {"land": LAND_RGB} | colours
    figure = Figure((_WIDTH_INCHES, 0.3 if layer.reading == "wet" else 1.0))
    if layer.reading == "wet":
        colours = {"under water": BED_RGB} | colours
    else:
        axes = figure.add_axes((0.06, 0.52, 0.88, 0.2))
        figure.colorbar(ScalarMappable(layer.compute_scale(surface), layer.colormap), axes, orientation="horizontal")
        axes.ticklabel_format(axis="x", useOffset=False)
        unit = f" ({get_height_unit(surface.frames)})" if layer.reading == "elevation" else ""
        axes.set_title(layer.title + unit, fontsize=11)
    patches = [Patch(color=colour, label=label) for label, colour in colours.items()]
    figure.legend(
        handles=patches, loc="lower center", ncols=3, frameon=False, borderaxespad=0, handlelength=1, columnspacing=0.8
    )
    return _embed_figure(figure, f"Legend: {layer.title}")


def draw_section(section: Section, frames: Frames) -> str:
    """Samples are dots, not a line, so that nothing is drawn across a gap."""
    length_m, stations_m, (wet, depth_m, elevation, uncertainty_m, _) = section
    axes = (figure := Figure((_WIDTH_INCHES, 2.6), layout="constrained")).subplots()
    unit_m = frames.system.height_unit_m
    axes.vlines(stations_m, elevation - uncertainty_m / unit_m, elevation + uncertainty_m / unit_m, "0.8", label="95 %")
    axes.plot(stations_m, elevation + depth_m / unit_m, ".", c="skyblue", ms=1.5, label="surface")
    for label, mask, colour in (("bed", wet == 1, BED_RGB), ("land", wet != 1, np.multiply(LAND_RGB, 0.8))):
        axes.plot(stations_m[mask], elevation[mask], ".", color=colour, ms=2, label=label)
    axes.set(xlim=(0, length_m), xlabel="From A to B (m)", ylabel=f"Elevation ({get_height_unit(frames)})")
    axes.ticklabel_format(useOffset=False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, markerscale=5, handlelength=1, columnspacing=1)
    return _embed_figure(figure, "Cross-section")
