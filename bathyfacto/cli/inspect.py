"""The `inspect` command."""

import math
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from bathyfacto.cli.display import format_flags

if TYPE_CHECKING:
    from bathyfacto.workflow.inspection import Inspection

_MAX_LINES = 12


def _format_lens(lens: dict[str, Any]) -> str:
    parts = [f"{lens['width']} x {lens['height']}", f"f {lens['fy']:.1f} px" if lens["fy"] else "focal length unknown"]
    parts += [f"{name} {lens[name]:.4g}" for name in ("k1", "k2", "k3", "k4", "p1", "p2") if lens.get(name)]
    return ", ".join(filter(None, [lens.get("camera"), *parts])) + f" ({lens['photos']} photos)"


def _format_marker(marker: dict[str, Any]) -> str:
    parts = ["not surveyed" if marker["position"] is None else "check point" if marker["is_check"] else "surveyed"]
    if "rms_px" in marker:
        parts.append(f"{marker['rms_px']:.2f} px in {marker['sightings']} photos")
    if error_m := marker.get("error_m"):
        parts.append(f"error {math.hypot(*error_m[:2]):.3f} m in plan and {error_m[2]:+.3f} m in height")
    return f"{marker['name']}: {', '.join(parts)}"


def _truncate_lines(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _MAX_LINES else [*lines[: _MAX_LINES - 1], f"and {len(lines) - _MAX_LINES + 1} more"]


def _build_footage_rows(report: Inspection) -> dict[str, list[str]]:
    rows, unit = {}, "m" if report.scaled else "units"
    if report.video:
        rows["Video"] = ["{width} x {height}, {frames:,} frames in {seconds:.1f} s".format(**report.video)]
    if report.path_length is not None:
        rows["Path"] = [f"{report.path_length:.1f} {unit}"]
    if report.scene_distance:
        rows["Scene"] = [f"typically {report.scene_distance:.1f} {unit} from the camera"]
    if report.delentropy:
        rows["Delentropy"] = ["{mean:.2f} bits; {min:.2f} to {max:.2f} in {frames} frames".format(**report.delentropy)]
    if report.motion_diversity:
        template = "diversity {overall:.3f}: {translation:.3f} in translation, {rotation:.3f} in rotation"
        rows["Motion"] = [template.format(**report.motion_diversity)]
    return rows


def _build_rows(report: Inspection) -> dict[str, list[str]]:
    is_footage = report.underwater or report.video
    rows = {"Format": [report.format + ", under water" * report.underwater]}
    rows["Cameras"] = [] if report.video else [str(len(report.cameras))]
    rows["Lens"] = _truncate_lines(list(map(_format_lens, report.lenses)))
    if report.crs or not is_footage:
        rows["CRS"] = [report.crs_name + (f" ({report.crs})" if report.crs and report.crs.startswith("EPSG") else "")]
        rows["Heights"] = [report.height_datum]
    if view := report.coverage:
        rows["Ground pixel"] = [f"{view.pixel_m * 100:.1f} cm, from {view.flying_height_m:.1f} m"]
        rows["Overlap"] = [f"{view.overlap:.0%} with the best neighbour; {view.photos_per_point:.0f} photos per point"]
    elif not is_footage and report.cameras and "fx" in report.lenses[0]:
        rows["Ground pixel"] = rows["Overlap"] = ["unknown: nothing gives the ground's height"]
    if report.markers or not is_footage:
        error = "" if report.marker_rms_px is None else f", reprojection error {report.marker_rms_px:.2f} px RMS"
        rows["Markers"] = [f"{len(report.markers)}{error}", *_truncate_lines(list(map(_format_marker, report.markers)))]
    rows |= _build_footage_rows(report)
    return rows | {"Notes": report.notes, "Missing": _truncate_lines(report.missing) or ["nothing"]}


def inspect(
    source: Path,
    /,
    json: bool = False,
    control: Path | None = None,
    crs: str | None = None,
    geoid_height: float | None = None,
    viewpoint: Literal["air", "water"] | None = None,
) -> None:
    """Show what a camera file, a survey or a video holds, and what is missing for a run.

    Args:
        source: A survey directory, a camera file, a prepared survey, a video, a MIMIR-UW track or a table of points.
        json: Print everything as JSON, with each camera's position.
        control: A table of control points, to compare with the cameras.
        crs: Report positions in this CRS, such as EPSG:25833+5773.
        geoid_height: Ellipsoidal height of the height datum's zero, in metres, if PROJ lacks its grid.
        viewpoint: Where the cameras were. By default it is inferred from the files and the photos.
    """
    from bathyfacto.workflow.inspect import inspect_source

    report = inspect_source(source, control, crs, geoid_height, viewpoint)
    report.notes, report.missing = list(map(format_flags, report.notes)), list(map(format_flags, report.missing))
    if json:
        fields = vars(report) | {"coverage": report.coverage and vars(report.coverage)}
        if report.marker_rms_px is None:
            del fields["marker_rms_px"]
        print(dumps(fields, indent=1))
        return
    for heading, lines in _build_rows(report).items():
        for index, line in enumerate(lines):
            print(f"{'' if index else heading:14}{line}")
