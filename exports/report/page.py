"""report.html: one file that needs no network and runs no script."""

import base64
import io
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure

from exports.accuracy.iho_orders import ORDERS
from exports.rasters.contours import choose_levels_m
from exports.report.accumulator import ReportAccumulator
from exports.report.maps import draw_depth_map, draw_flight_map, draw_layer_map, draw_orthophoto
from exports.report.record import Report, compute_gnss_residuals_m, compute_refraction_corrections_m
from exports.report.sections import choose_sections, draw_corrections, draw_sections
from exports.source import ExportSource
from water_core.files import write_atomically


def _to_data_url(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=120, pil_kwargs={"compress_level": 3})
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def draw_figures(source: ExportSource, totals: ReportAccumulator) -> dict[str, str]:
    """Each as a data URL. Those of the water are omitted if there is none."""
    overview, detail, is_underwater = totals.overview, totals.detail, source.survey.underwater
    sections = choose_sections(detail or overview)
    levels_m = choose_levels_m(np.array(totals.depth_extremes_m), source.options.contour_interval)
    has_bed = source.bed_count > 0 and "depth" not in source.missing_layers
    bounds_m = overview.depth_uncertainty_m if has_bed else overview.uncertainty_m
    bound_label = f"95 % bound of {'depth' if has_bed else 'height'} ({source.length_unit})"
    views_label = "Photos that agree, of those compared" if is_underwater else "Photos that show the ground"
    min_bound_range = source.spacing_m / 10 if is_underwater else 0.02
    figures = {
        "detail" if detail else "depth": draw_depth_map(detail or overview, sections, levels_m, None),
        "uncertainty": draw_layer_map(overview, bounds_m, bound_label, "plasma", min_bound_range),
        "coverage": draw_layer_map(overview, overview.layers["views"][0], views_label, "viridis", 3),
        "orthophoto": draw_orthophoto(overview),
        "flight": draw_flight_map(overview, compute_gnss_residuals_m(source.survey)),
    }
    if detail:
        figures["depth"] = draw_depth_map(overview, [], np.empty(0), detail)
    if sections:
        figures["sections"] = draw_sections(detail or overview, sections)
    if has_bed and not is_underwater:
        min_range, bed = 0.05 / abs(source.frames.system.height_unit_m), source.statistics.correction_samples
        figures["water"] = draw_layer_map(overview, overview.water_surface, "Height", "Blues", min_range, False)
        figures["correction"] = draw_corrections(bed.water_depth_m, compute_refraction_corrections_m(bed))
    return {name: _to_data_url(figure) for name, figure in figures.items()}


def write_page(path: Path, title: str, report: Report, figures: dict[str, str]) -> None:
    loader = jinja2.PackageLoader("exports.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.get_template("page.html").render(title=title, r=report, figures=figures, orders=ORDERS)
    with write_atomically(path) as staged_path:
        staged_path.write_text(page, "utf-8", "replace")
