"""The `Inspection` record, and its description of a survey's frames, cameras, lenses and markers."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from water_core.arrays import Array
from water_core.coverage import Coverage
from water_core.crs import format_crs
from water_core.errors import SurveyError
from water_core.frames import Frames
from water_core.survey import Survey
from water_sfm.markers import compute_reprojection_errors_px, triangulate_marker
from water_sfm.survey_checks import get_gnss_height_notes


def to_json_list(values: Array) -> Any:
    return np.where(np.isfinite(values), values, np.array(None)).tolist()


def _compute_rms(values: list[float]) -> float | None:
    return float(np.sqrt(np.mean(np.square(values)))) if values else None


@dataclass
class Inspection:
    """Positions are in `crs`, easting or longitude first. An unknown value is None."""

    format: str
    crs: str | None = None
    """EPSG codes where they exist, or else WKT; None for a local system in metres."""
    crs_name: str = "none"
    height_datum: str = "unknown"
    cameras: list[dict[str, Any]] = field(default_factory=list)
    """name, position, and if georeferenced lon_lat_height: degrees and ellipsoidal metres on the CRS's datum."""
    lenses: list[dict[str, Any]] = field(default_factory=list)
    markers: list[dict[str, Any]] = field(default_factory=list)
    """name, position, is_check, sightings; if triangulated, rms_px and error_m (triangulated minus surveyed)."""
    marker_rms_px: float | None = None
    """The reprojection error of all triangulated markers."""
    coverage: Coverage | None = None
    underwater: bool = False
    scaled: bool = True
    """False if the positions and these lengths are not in metres."""
    path_length: float | None = None
    scene_distance: float | None = None
    """The median from a camera to the scene."""
    delentropy: dict[str, float] | None = None
    """mean, min and max in bits, and the count of frames."""
    motion_diversity: dict[str, float] | None = None
    """overall, translation and rotation."""
    video: dict[str, float] | None = None
    """width, height, frames and seconds."""
    notes: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """What prevents a run."""

    @contextmanager
    def record_errors(self) -> Iterator[None]:
        try:
            yield
        except SurveyError as error:
            self.missing.append(str(error))

    def describe_frames(self, frames: Frames) -> None:
        self.crs = format_crs(frames.system.crs) if frames.crs_wkt else None
        self.crs_name, self.height_datum = frames.system.crs.name, frames.height_datum

    def describe_survey(self, survey: Survey) -> None:
        self.describe_frames(frames := survey.frames)
        if survey.photos:
            centres_m = survey.local_from_cameras[:, :3, 3]
            for photo, position in zip(survey.photos, to_json_list(frames.to_crs(centres_m)), strict=True):
                self.cameras.append({"name": photo.name, "position": position, "lens": photo.lens_index})
            if frames.system.is_georeferenced:
                for camera, geodetic in zip(self.cameras, to_json_list(frames.to_geodetic(centres_m)), strict=True):
                    camera["lon_lat_height"] = geodetic
        photo_counts = Counter(photo.lens_index for photo in survey.photos)
        self.lenses = [asdict(lens) | {"photos": photo_counts[index]} for index, lens in enumerate(survey.lenses)]
        all_errors_px: list[float] = []
        positions_m = np.reshape([[0.0] * 3 if m.position_m is None else m.position_m for m in survey.markers], (-1, 3))
        for marker, position in zip(survey.markers, to_json_list(frames.to_crs(positions_m)), strict=True):
            entry = {"name": marker.name, "position": None if marker.position_m is None else position}
            entry |= {"is_check": marker.is_check, "sightings": len(marker.observations)}
            if (triangulated_m := triangulate_marker(survey, marker)) is not None:
                errors_px = compute_reprojection_errors_px(survey, marker, triangulated_m)
                all_errors_px += errors_px
                entry["rms_px"] = _compute_rms(errors_px)
                if marker.position_m is not None:
                    entry["error_m"] = to_json_list(triangulated_m - marker.position_m)
            self.markers.append(entry)
        self.marker_rms_px = _compute_rms(all_errors_px)
        self.notes += [*survey.notes, *get_gnss_height_notes(survey)]
