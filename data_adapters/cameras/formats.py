"""Finding a survey's camera file, detecting its format, and reading it."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pyproj import CRS

from data_adapters.cameras import colmap, local_frame, metashape, nerfstudio, npz_dataset, opensfm, opf, pix4d
from data_adapters.cameras.documents import translate_parse_errors
from data_adapters.cameras.georeferencing import add_exif_positions, georeference_from_control, georeference_from_file
from data_adapters.cameras.records import CameraFile, Space
from data_adapters.photos.names import find_subdirectory
from data_adapters.tables import read_points
from water_core.arrays import Float64
from water_core.depth_files import PointCloud
from water_core.errors import SurveyError
from water_core.frames import transform_points
from water_core.reproject import set_geoid_height
from water_core.survey import Survey

_COLMAP_DIRECTORIES = ("", "sparse/", "sparse/*/", "*/", "*/sparse/", "*/sparse/*/")
_SEARCH_PATTERNS = (
    "*.xml", "*.ps[xz]", "*.files/project.zip", "project.zip", "*.files/*/chunk.zip", "*/chunk.zip", "chunk.zip",
    "*.opf", "*/*.opf", "calibrated[-_]cameras.json",
    *(f"{directory}*{pix4d.PARAMETERS_FILE}" for directory in ("", "params/", "1_initial/params/")),
    "reconstruction.json", "opensfm/reconstruction.json", "*/opensfm/reconstruction.json",
    "reconstruction.topocentric.json", "opensfm/reconstruction.topocentric.json",
    "shots.geojson", "odm_report/shots.geojson", "data.npz", "train.npz",
    *(f"{directory}images.{suffix}" for directory in _COLMAP_DIRECTORIES for suffix in ("bin", "txt")),
    "transforms.json",
)  # fmt: skip
"""Relative to the survey directory, in order of preference."""
_JSON_READERS = {
    b'"transform_matrix"': nerfstudio.read_transforms, b"application/opf-": opf.read_opf,
    b'"features"': opensfm.read_odm_shots, b'"frames"': nerfstudio.read_transforms, b'"orientation_deg"': opf.read_opf,
}  # fmt: skip
_FORMAT_REMEDY = "give one from Metashape, COLMAP, OpenDroneMap, Pix4D, OPF, Nerfstudio or BathyFacto NPZ"


@dataclass(frozen=True)
class ImportResult:
    survey: Survey
    format: str
    ground_m: Float64 | None
    """The file's points on the ground, [n, 3] in the local frame."""
    points: PointCloud | None = None
    """The same points, if the file gives their colours."""


def _detect_reader(path: Path) -> Callable[[Path], CameraFile] | None:
    """By content, except for COLMAP, whose files have fixed names and no signature."""
    if path.stem in colmap.FILE_STEMS and path.suffix in (".bin", ".txt"):
        return colmap.read_colmap
    with path.open("rb") as file:
        head = file.read(1 << 16)
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            readers = {"doc.xml": metashape.read_metashape, "cameras.npy": npz_dataset.read_npz_dataset}
            return next((reader for member, reader in readers.items() if member in archive.namelist()), None)
    head = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    if head.startswith(b"<"):
        return metashape.read_metashape if b"<document" in head or b"<chunk" in head else None
    if head.startswith(b"["):
        return opensfm.read_opensfm
    if head.startswith(b"{"):
        return next((reader for signature, reader in _JSON_READERS.items() if signature in head), None)
    return pix4d.read_pix4d if b"imageWidth" in head or path.name.endswith(pix4d.PARAMETERS_FILE) else None


def is_camera_file(path: Path) -> bool:
    try:
        return _detect_reader(path) is not None
    except OSError, zipfile.BadZipFile:
        return False


def find_camera_file(directory: Path) -> Path | None:
    """cameras.xml takes precedence over `_SEARCH_PATTERNS`."""
    if xml_path := next((path for path in sorted(directory.iterdir()) if path.name.lower() == "cameras.xml"), None):
        return xml_path
    for pattern in _SEARCH_PATTERNS:
        paths = [path for path in sorted(directory.glob(pattern)) if path.is_file() and not path.name.startswith(".")]
        if pattern == "*.xml":
            paths = list(filter(is_camera_file, paths))
        elif pattern.endswith(("images.bin", "images.txt")):
            paths = [path for path in paths if path.with_stem("cameras").is_file()]
            if all(path.parent.name.isdigit() for path in paths):  # COLMAP numbers its disconnected models.
                paths = sorted(paths, key=lambda path: -path.stat().st_size)[:1]
        if len(paths) > 1:
            remedy = "name the one to use (in a run, with `cameras`)"
            names = " and ".join(str(path.relative_to(directory)) for path in paths[:2])
            raise SurveyError(directory, f"has several camera files, such as {names}", remedy)
        if paths:
            return paths[0]
    return None


def find_survey_directory(camera_path: Path) -> Path | None:
    """The nearest ancestor of `camera_path` that contains images/."""
    return next((parent for parent in camera_path.absolute().parents[:4] if find_subdirectory(parent, "images")), None)


def _add_control_points(survey: Survey, control_path: Path) -> Survey:
    """A control point replaces the marker of its name, whose observations it inherits if it has none."""
    observations = {marker.name: marker.observations for marker in survey.markers}
    points = read_points(control_path, survey)
    points = tuple(replace(p, observations=p.observations or observations.get(p.name, ())) for p in points)
    names = {point.name for point in points}
    return replace(survey, markers=(*(marker for marker in survey.markers if marker.name not in names), *points))


def open_cameras(
    path: Path,
    survey_directory: Path | None = None,
    control: Path | None = None,
    crs: CRS | None = None,
    geoid_height_m: float | None = None,
) -> ImportResult:
    """Read a camera file, or a directory's, and add the points of `control`, by default the survey's gcp_list.txt.

    Cameras in arbitrary space are georeferenced from control or EXIF. `crs` only applies to files that name none.
    """
    if (camera_path := find_camera_file(path) if path.is_dir() else path) is None:
        raise SurveyError(path, "holds no camera file", _FORMAT_REMEDY)
    directory = survey_directory or find_survey_directory(camera_path) or (path if path.is_dir() else None)
    with translate_parse_errors(camera_path, "export the cameras again"):
        if (read_camera_file := _detect_reader(camera_path)) is None:
            raise SurveyError(camera_path, "is not a camera file", _FORMAT_REMEDY)
        file = read_camera_file(camera_path)
    local_frame.validate_cameras(file.cameras, camera_path)
    file = local_frame.resolve_crs(file, crs)
    survey = local_frame.create_survey(file, camera_path, geoid_height_m)
    ground_m = None if file.ground is None else local_frame.convert_file_points(file, survey.frames, file.ground)
    if control is None and directory and not file.markers and (directory / "gcp_list.txt").is_file():
        control = directory / "gcp_list.txt"
    if file.space is Space.ARBITRARY:
        fit = georeference_from_control(survey, control, crs) if control else None
        fit = fit or georeference_from_file(file, survey, camera_path)
        if not fit and (image_directory := directory and find_subdirectory(directory, "images")):
            fit = georeference_from_file(add_exif_positions(file, image_directory), survey, camera_path)
        if fit:
            survey, similarity = fit
            survey = replace(survey, frames=set_geoid_height(survey.frames, geoid_height_m))
            ground_m = None if ground_m is None else transform_points(similarity, ground_m)
        else:
            survey = survey.assume_georeference()
    points = None if ground_m is None or file.ground_rgb is None else PointCloud(ground_m, file.ground_rgb)
    return ImportResult(_add_control_points(survey, control) if control else survey, file.format, ground_m, points)
