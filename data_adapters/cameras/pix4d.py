"""Pix4Dmapper's parameter files, from a project's 1_initial/params directory."""

from itertools import pairwise
from pathlib import Path

from data_adapters.cameras.documents import MAX_MEGABYTES
from data_adapters.cameras.records import CameraFile, CameraRecord, Space, check_photo_count, to_array
from data_adapters.photos.names import is_photo_name
from data_adapters.tables.delimited import read_text
from water_core.crs import parse_crs
from water_core.errors import SurveyError
from water_core.lens import Lens

PARAMETERS_FILE = "calibrated_camera_parameters.txt"


def _find_sibling(path: Path, name_suffix: str) -> Path | None:
    exact_path = path.with_name(path.name.removesuffix(PARAMETERS_FILE) + name_suffix)
    candidates = [exact_path] if exact_path.is_file() else list(path.parent.glob(f"*{name_suffix}"))
    return candidates[0] if len(candidates) == 1 else None


def read_pix4d(path: Path) -> CameraFile:
    """After a header, each photo has its name and size, then K, radial and tangential terms, position and R."""
    lines = [line.strip() for line in read_text(path, MAX_MEGABYTES).splitlines() if line.strip()]
    if any("polynomial" in line.lower() or "affine" in line.lower() for line in lines[:10]):
        raise SurveyError(path, "describes a fisheye lens", "export the project as OPF")
    starts = [index for index, line in enumerate(lines) if is_photo_name(line.rsplit(None, 2)[0])]
    check_photo_count(len(starts), path)
    if (offset_path := _find_sibling(path, "offset.xyz")) is None:
        raise SurveyError(path, "has no *_offset.xyz beside it", "copy the whole params directory")
    offset, cameras = to_array(read_text(offset_path).split(), 3), []
    for start, end in pairwise([*starts, len(lines)]):
        name, width, height = lines[start].rsplit(None, 2)
        values = to_array(" ".join(lines[start + 1 : end]).split(), 26, label=name)
        fx, skew, cx, _, fy, cy, _, _, _, k1, k2, k3, p1, p2 = values[:14].tolist()
        lens = Lens(int(width), int(height), fx, fy, cx, cy, skew, k1, k2, k3, p1=p1, p2=p2)
        cameras.append(CameraRecord(name, lens, values[17:].reshape(3, 3).T, values[14:17] + offset))
    crs = parse_crs(read_text(crs_path), crs_path) if (crs_path := _find_sibling(path, "wkt.prj")) else None
    return CameraFile("Pix4D", cameras, Space.MAP, crs, height_source="as in the Pix4D project")
