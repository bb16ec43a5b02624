"""Text tables of surveyed points and of tide levels."""

from pathlib import Path

from data_adapters.tables.points import PointTable
from water_core.survey import Marker, Survey


def read_points(path: Path, survey: Survey) -> tuple[Marker, ...]:
    """Points in the survey's local frame, with their observations in the survey's photos, in original pixels.

    A table that names no CRS is in the survey's, or in longitude and latitude on its datum.
    """
    return PointTable(path).parse_markers(survey)
