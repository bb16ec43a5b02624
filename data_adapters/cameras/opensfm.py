"""OpenDroneMap (ODM) and OpenSfM: reconstruction.json, or WebODM's shots.geojson with its cameras.json."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from pyproj import CRS

from data_adapters.cameras.documents import read_json
from data_adapters.cameras.lenses import DISTORTION_TERMS, UnusableLensError, assign_lenses, fit_fisheye
from data_adapters.cameras.records import CameraFile, CameraRecord, Position, Space, check_photo_count, to_array
from data_adapters.tables.delimited import read_text
from water_core.arrays import Float64
from water_core.crs import GNSS, CoordinateSystem, find_utm_crs, parse_crs
from water_core.errors import SurveyError
from water_core.frames import Frames, transform_points
from water_core.lens import Lens

_MAX_MEGABYTES = 1000
"""Nearly all of a reconstruction is its points, which are skipped."""
_FORMAT, _HEIGHT_SOURCE = "OpenDroneMap", "as given to OpenDroneMap"


class _Shot(msgspec.Struct):
    camera: str
    rotation: list[float]
    translation: list[float]
    gps_position: list[float] | None = None
    gps_dop: float | None = None


class _Reconstruction(msgspec.Struct):
    cameras: dict[str, dict[str, Any]]
    shots: dict[str, _Shot]
    reference_lla: dict[str, float] | None = None


def _create_lens(camera: dict[str, Any]) -> Lens:
    """Lengths are fractions of the longer side, and the principal point is relative to the centre."""
    model = str(camera.get("projection_type", "perspective")).strip().lower()
    width, height = int(camera["width"]), int(camera["height"])
    if model not in ("perspective", "brown", "radial", "simple_radial", "fisheye", "fisheye_opencv"):
        raise UnusableLensError(f"the unsupported camera model {model!r}")
    focal = camera["focal_x"] if "focal_x" in camera else camera["focal"]
    lengths = [focal, camera.get("focal_y", focal), camera.get("c_x", 0), camera.get("c_y", 0)]
    fx, fy, cx, cy = (to_array(lengths, 4) * max(width, height)).tolist()
    distortion = {name: float(camera.get(name, 0)) for name in DISTORTION_TERMS}
    lens = Lens(width, height, fx, fy, cx + width / 2, cy + height / 2, **distortion)
    return fit_fisheye(lens) if model.startswith("fisheye") else lens


def _parse_rotation(values: list[float]) -> Float64:
    """world_from_camera, from the rotation vector of camera_from_world (Rodrigues' formula)."""
    vector = to_array(values, 3)
    angle, cross = np.linalg.norm(vector), np.cross(np.eye(3), vector)
    return np.eye(3) - np.sinc(angle / np.pi) * cross + np.sinc(angle / (2 * np.pi)) ** 2 / 2 * cross @ cross


def _is_on_grid(file: CameraFile, path: Path, grid_origin: Float64, grid_centres_m: Float64) -> bool:
    """ODM silently rewrites the file in UTM minus an offset. `grid_centres_m` is that reading, made topocentric."""
    if "topocentric" in path.name:
        return False
    # ODM keeps the original beside the file, and puts the origin on a whole metre of the grid.
    if path.with_suffix(".topocentric.json").is_file() or np.abs(grid_origin - grid_origin.round())[:2].max() < 2e-3:
        return True
    if gps_m := {index: camera.position.xyz for index, camera in enumerate(file.cameras) if camera.position}:
        residuals_m = np.stack([grid_centres_m, file.centres])[:, list(gps_m)] - list(gps_m.values())
        grid_error_m, topocentric_error_m = np.linalg.norm(residuals_m[..., :2], axis=(1, 2))
        if max(grid_error_m, topocentric_error_m) > 1.2 * min(grid_error_m, topocentric_error_m):
            return bool(grid_error_m < topocentric_error_m)
    return path.parent.name == "opensfm"


def _apply_reference(file: CameraFile, reference: dict[str, float], path: Path) -> CameraFile:
    lon, lat, height = to_array([reference[key] for key in ("longitude", "latitude", "altitude")], 3).tolist()
    local_from_geocentric = Frames(CRS(GNSS).to_wkt(), (lon, lat, height)).local_from_cartesian
    geocentric_from_local = np.linalg.inv(local_from_geocentric)
    # The project may record its CRS and offset, on one line each.
    coords_path = path.parent.parent / "odm_georeferencing" / "coords.txt"
    coords = read_text(coords_path).splitlines() if coords_path.is_file() else None
    grid = CoordinateSystem(find_utm_crs(lon, lat) if coords is None else parse_crs(coords[0], coords_path))
    grid_origin = grid.from_cartesian(geocentric_from_local[:3, 3])
    offset = np.append(grid_origin[:2] if coords is None else to_array(coords[1].split()[:2], 2), 0)
    grid_centres_m = transform_points(local_from_geocentric, grid.to_cartesian(file.centres + offset))
    is_on_grid = _is_on_grid(file, path, grid_origin, grid_centres_m)

    def convert_camera(camera: CameraRecord) -> CameraRecord:
        if camera.position:
            xyz = grid.from_cartesian(transform_points(geocentric_from_local, camera.position.xyz))
            camera = replace(camera, position=replace(camera.position, xyz=xyz))
        if is_on_grid:
            return replace(camera, centre=camera.centre + offset)
        rotation = geocentric_from_local[:3, :3] @ camera.rotation
        return replace(camera, rotation=rotation, centre=transform_points(geocentric_from_local, camera.centre))

    notes = [*file.notes, f"The poses are read as {'UTM minus an offset' if is_on_grid else 'east, north, up'}."]
    cameras, space = list(map(convert_camera, file.cameras)), Space.MAP if is_on_grid else Space.GEOCENTRIC
    return CameraFile(_FORMAT, cameras, space, grid.crs, notes=notes, height_source=_HEIGHT_SOURCE)


def read_opensfm(path: Path) -> CameraFile:
    models = read_json(path, list[_Reconstruction], _MAX_MEGABYTES)
    check_photo_count(sum(len(model.shots) for model in models), path)
    reference = models[0].reference_lla if models else None
    # Without GPS, OpenSfM writes zeros, and its partial reconstructions share no frame.
    if not (reference and (reference["latitude"] or reference["longitude"])):
        reference, models = None, models[:1]
    calibrations = {(index, key): value for index, model in enumerate(models) for key, value in model.cameras.items()}
    shots = [(index, name, shot) for index, model in enumerate(models) for name, shot in sorted(model.shots.items())]
    usable, notes = assign_lenses(shots, lambda s: (s[0], s[2].camera), lambda k: _create_lens(calibrations[k]), path)
    cameras: dict[str, CameraRecord] = {}
    for (_, name, shot), lens in usable:
        rotation, position = _parse_rotation(shot.rotation), None
        if reference and shot.gps_position and 0 < (shot.gps_dop or 0) < 1e5:
            position = Position(to_array(shot.gps_position, 3), sigma_m=to_array([shot.gps_dop] * 3, 3))
        centre = -rotation @ to_array(shot.translation, 3)
        cameras.setdefault(name, CameraRecord(name, lens, rotation, centre, position))
    file = CameraFile(_FORMAT, list(cameras.values()), Space.ARBITRARY, notes=notes)
    return _apply_reference(file, reference, path) if reference and cameras else file


def read_odm_shots(path: Path) -> CameraFile:
    features = read_json(path)["features"]
    check_photo_count(len(features), path)
    if not (lens_path := next(filter(Path.is_file, (parent / "cameras.json" for parent in path.parents[:2])), None)):
        raise SurveyError(path, "has no cameras.json beside it or above it", "download the camera parameters too")
    calibrations = {name.removeprefix("v2 "): camera for name, camera in read_json(lens_path).items()}
    shots = sorted((feature["properties"] for feature in features), key=lambda shot: shot["filename"])
    usable, notes = assign_lenses(
        shots, lambda shot: shot["camera"].removeprefix("v2 "), lambda key: _create_lens(calibrations[key]), path
    )
    cameras = [
        CameraRecord(shot["filename"], lens, _parse_rotation(shot["rotation"]), to_array(shot["translation"], 3))
        for shot, lens in usable
    ]
    file = CameraFile(_FORMAT, cameras, Space.ARBITRARY, notes=notes, height_source=_HEIGHT_SOURCE)
    if cameras:
        lon, lat = to_array(features[0]["geometry"]["coordinates"][:2], 2).tolist()
        xy = to_array(features[0]["properties"]["translation"][:2], 2)
        # A survey on the edge of a zone may have been processed in the adjacent one.
        for crs in (find_utm_crs(lon + east, lat + north) for east in (0, -1, 1) for north in (0, -1, 1)):
            if np.abs(CoordinateSystem(crs).to_lon_lat(xy) - [lon, lat]).max() < 1e-4:
                return replace(file, space=Space.MAP, crs=crs)
    return file
