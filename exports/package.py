"""The complete set of a survey's deliverables."""

import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from exports.formats import Target, write_target
from exports.options import RASTER_LAYERS, ExportOptions, Layer
from exports.rasters.writer import write_maps
from exports.report.accumulator import ReportAccumulator
from exports.report.page import draw_figures, write_page
from exports.report.record import REPORT_FILE, Report, build_report, write_report
from exports.source import ExportSource
from exports.surface import Surface
from water_core.files import write_atomically
from water_core.progress import Progress

LAYER_FILE_NAMES: dict[Layer, str] = {layer: f"{layer.replace('-', '_')}.tif" for layer in RASTER_LAYERS}
LAYER_FILE_NAMES |= {"elevation": "dem.tif", "contours": "contours.gpkg"}


def write_package(
    directory: Path,
    title: str,
    surface: Surface,
    options: ExportOptions,
    cloud_name: str,
    settings: dict[str, Any],
    seconds: dict[str, float],
    progress: Progress,
) -> Report:
    """Replaces existing files. report.json is written last, so a directory that has it is complete."""
    source = ExportSource(surface.pieces, surface.provenance.survey, options, progress)
    start_time = time.perf_counter()
    names = {layer: name for layer, name in LAYER_FILE_NAMES.items() if layer not in source.missing_layers}
    progress("Writing", 0, 1)
    write_target(Target(directory / cloud_name, "cloud"), source)
    totals = ReportAccumulator(source)
    with ExitStack() as stack:
        paths = {layer: stack.enter_context(write_atomically(directory / names[layer])) for layer in reversed(names)}
        write_maps(source, paths, totals.add_block)
    progress("Writing the report", 0, 1)
    figures = draw_figures(source, totals)
    seconds, settings = seconds | {"write": time.perf_counter() - start_time}, settings | asdict(options)
    report = build_report(totals, surface.provenance, {"cloud": cloud_name, **names}, settings, seconds)
    write_page(directory / "report.html", title, report, figures)
    write_report(directory / REPORT_FILE, report)
    return report
