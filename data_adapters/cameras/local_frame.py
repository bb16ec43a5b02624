"""From a `CameraFile` to a `Survey`: poses and surveyed points in one local frame."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pyproj import CRS

from data_adapters.cameras.records import CameraFile, CameraRecord, MarkerRecord, Space
from data_adapters.photos.decoding import MAX_MEGAPIXELS
from water_core.arrays import Float64
from water_core.crs import CoordinateSystem, get_plan_crs, get_vertical_crs
from water_core.errors import SurveyError
from water_core.frames import Frames, Geoid, transform_points
from water_core.reproject import MAX_RANGE_M, MissingGeoidError, convert_to_local, create_frames, set_geoid_height
from water_core.survey import Marker, Photo, Survey
from water_sfm.markers import triangulate_control_points

_MIN_MAP_COORDINATE = 1e4
"""A structure-from-motion program's own coordinates are smaller."""
_MAX_RTK_RMS_M, _GEOID_TOLERANCE_M = 0.1, 0.1


def validate_cameras(cameras: list[CameraRecord], path: Path) -> None:
    if not cameras:
        raise SurveyError(path, "holds no aligned camera", "align the photos and export again")
    for lens in {camera.lens for camera in cameras}:
        if lens.width * lens.height > MAX_MEGAPIXELS * 1e6:
            raise SurveyError(path, f"a camera has more than {MAX_MEGAPIXELS} million pixels", "downscale the photos")
        is_plausible = min(lens.width, lens.height) > 0 and min(lens.fx, lens.fy) > 0.05 * max(lens.width, lens.height)
        if not (is_plausible and lens.max_valid_radius > 0.5 * lens.get_pixel_radius(0, 0)):
            cause = f"a calibration ({lens.width} x {lens.height}, f {lens.fx:g}, k1 {lens.k1:g}) is not that of a lens"
            raise SurveyError(path, cause, "align the photos again")
    rotations = np.array([camera.rotation for camera in cameras])
    is_skewed = np.abs(rotations @ rotations.mT - np.eye(3)).max((1, 2)) > 2e-3
    if is_skewed.any():
        cause = f"the pose of {cameras[is_skewed.argmax()].name!r} is not a rotation"
        raise SurveyError(path, cause, "export the cameras again")


def resolve_crs(file: CameraFile, given_crs: CRS | None) -> CameraFile:
    """Supply the CRS of a file that names none."""
    centroid = file.centres.mean(0)
    if file.space is Space.ARBITRARY and file.crs is None and np.abs(centroid[:2]).max() > _MIN_MAP_COORDINATE:
        file = replace(file, space=Space.MAP)
    if file.space is Space.GEOCENTRIC and file.crs is None:
        return replace(file, crs=CRS("EPSG:4326"), notes=[*file.notes, "Geocentric poses are taken as WGS 84."])
    if file.space is Space.ARBITRARY or given_crs is None or (file.crs and not get_plan_crs(file.crs).is_engineering):
        return file
    unit_m = CoordinateSystem(file.crs).plan_unit_m if file.space is Space.GEOCENTRIC else 1.0
    system, xy = CoordinateSystem(given_crs), centroid[:2] / unit_m
    if not (system.plan.is_projected and system.is_in_area_of_use(*system.to_lon_lat(xy))):
        cause = f"the cameras have no CRS, and ({xy[0]:.0f}, {xy[1]:.0f}) is outside the area of {given_crs.name}"
        raise SurveyError("`crs`", cause, "name the CRS that they are in, or omit `crs`")
    cameras = [replace(camera, centre=camera.centre / unit_m) for camera in file.cameras]
    ground = None if file.ground is None else file.ground / unit_m
    notes = [*file.notes, f"The file names no CRS; its coordinates are taken as {given_crs.name}."]
    return replace(file, cameras=cameras, ground=ground, space=Space.MAP, crs=given_crs, notes=notes)


def convert_file_points(file: CameraFile, frames: Frames, points: Float64) -> Float64:
    """Convert `points` [..., 3] from the file's space to the local frame."""
    if file.space is Space.GEOCENTRIC:
        return transform_points(frames.local_from_cartesian, points)
    return frames.from_crs(points)


def _convert_poses(file: CameraFile, frames: Frames, path: Path) -> Float64:
    """[cameras, 4, 4]. A map's axes rotate from camera to camera, so each gets a finite-difference Jacobian."""
    points_m = convert_file_points(file, frames, file.centres[:, None] + np.eye(4, 3, -1))
    if not (np.abs(points_m) < 1e6).all():
        name = file.cameras[np.nan_to_num(np.abs(points_m), nan=np.inf).max((1, 2)).argmax()].name
        raise SurveyError(path, f"camera {name!r} lies over 1,000 km from the others", "remove it or align it again")
    jacobians = (points_m[:, 1:] - points_m[:, :1]).mT
    jacobians /= np.linalg.norm(jacobians, axis=1, keepdims=True)
    left, _, right = np.linalg.svd(jacobians @ [camera.rotation for camera in file.cameras])
    poses = np.tile(np.eye(4), (len(points_m), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = left @ right, points_m[:, 0]
    if (np.linalg.det(poses) < 0).any():
        raise SurveyError(path, "its poses are mirrored", "export them in a right-handed system")
    return poses


def _convert_positions(
    records: Sequence[CameraRecord | MarkerRecord], frames: Frames, path: Path, label: str
) -> tuple[list[tuple[Float64 | None, Float64 | None]], list[str]]:
    """Each record's local position and its sigmas, and notes on positions that cannot be converted."""
    groups, notes = defaultdict(list), []
    converted: list[tuple[Float64 | None, Float64 | None]] = [(None, None)] * len(records)
    for index, record in enumerate(records):
        if record.position:
            groups[id(record.position.crs)].append((index, record.position))
    for group in groups.values():
        crs, xyz = group[0][1].crs, np.array([position.xyz for _, position in group])
        try:
            with np.errstate(invalid="ignore"):
                local_m = convert_to_local(frames, crs, xyz, path, prefer_towgs84=True) if crs else frames.from_crs(xyz)
        except SurveyError as error:
            notes.append(f"The {label}' surveyed positions are not used: {error.cause}.")
            continue
        near_rows = np.flatnonzero(np.linalg.norm(local_m, axis=1) < MAX_RANGE_M)
        if far_count := len(group) - len(near_rows):
            notes.append(f"{far_count} of the {label}' surveyed positions are over 100 km away and are not used.")
        for row in near_rows:
            converted[group[row][0]] = local_m[row], group[row][1].sigma_m
    return converted, notes


def assemble_survey(file: CameraFile, frames: Frames, poses: Float64, path: Path) -> Survey:
    """The file's photos at the local `poses`, with its measured positions converted to `frames`."""
    lens_indices = {lens: index for index, lens in enumerate(dict.fromkeys(camera.lens for camera in file.cameras))}
    positions, camera_notes = _convert_positions(file.cameras, frames, path, "cameras")
    photos = tuple(Photo(c.name, lens_indices[c.lens], poses[i], *positions[i]) for i, c in enumerate(file.cameras))
    positions, marker_notes = _convert_positions(file.markers, frames, path, "markers")
    markers = tuple(Marker(m.name, *positions[i], m.is_check, m.observations) for i, m in enumerate(file.markers))
    return Survey(frames, tuple(lens_indices), photos, markers, notes=(*file.notes, *camera_notes, *marker_notes))


def _filter_positions(file: CameraFile, is_usable: Callable[[CRS | None], bool]) -> CameraFile:
    """Keep the measured positions whose CRS satisfies `is_usable`."""
    cameras = [c if c.position and is_usable(c.position.crs) else replace(c, position=None) for c in file.cameras]
    markers = [m if m.position and is_usable(m.position.crs) else replace(m, position=None) for m in file.markers]
    return replace(file, cameras=cameras, markers=markers)


def _estimate_geoid(file: CameraFile, frames: Frames, path: Path) -> Geoid | None:
    """Geocentric poses were fitted to orthometric heights, so their mean offset from those is the geoid height."""

    def is_on_survey_datum(crs: CRS | None) -> bool:
        vertical = get_vertical_crs(crs) if crs else frames.system.vertical
        return bool(vertical and frames.system.vertical and vertical.datum == frames.system.vertical.datum)

    frames = replace(frames, geoid=Geoid(0.0, ""))
    poses = _convert_poses(file, frames, path)
    survey = assemble_survey(_filter_positions(file, is_on_survey_datum), frames, poses, path)
    triangulated_m, surveyed_m = triangulate_control_points(survey, survey.markers)
    if len(surveyed_m):
        return Geoid(float((triangulated_m - surveyed_m)[:, 2].mean()), "the file's control points")
    photos = [photo for photo in survey.photos if photo.measured_m is not None]
    offsets_m = np.array([photo.local_from_camera[:3, 3] for photo in photos]) - [photo.measured_m for photo in photos]
    # If control points georeferenced the block, consumer GNSS heights may have any offset.
    has_control = any(marker.position and not marker.is_check for marker in file.markers)
    if len(photos) >= 3 and (not has_control or np.sqrt((offsets_m[:, :2] ** 2).mean()) < _MAX_RTK_RMS_M):
        weights = [1 if photo.measured_sigma_m is None else photo.measured_sigma_m[2] ** -2 for photo in photos]
        return Geoid(float(np.average(offsets_m[:, 2], weights=weights)), "the file's camera positions")
    return None


def _create_file_frames(file: CameraFile, path: Path, geoid_height_m: float | None) -> Frames:
    crs, origin = None if file.space is Space.ARBITRARY else file.crs, np.median(file.centres, 0)
    if file.space is Space.GEOCENTRIC and crs:
        origin = CoordinateSystem(crs).from_cartesian(origin)
    frames = set_geoid_height(create_frames(crs, origin, path, file.height_source), geoid_height_m)
    if not frames.system.vertical:
        return frames
    geoid = frames.geoid
    if geoid_height_m is None and file.geoid_height_m is not None:
        geoid = Geoid(file.geoid_height_m, "the file")
    elif geoid_height_m is None and file.space is Space.GEOCENTRIC:
        # The file may have been made with another geoid model than PROJ's, or with none.
        estimate = _estimate_geoid(file, frames, path)
        if estimate and geoid and abs(geoid.height_m - estimate.height_m) > _GEOID_TOLERANCE_M:
            geoid = replace(estimate, source=f"{estimate.source}, although PROJ's grid has {geoid.height_m:.3f} m")
        geoid = geoid or estimate
    if file.space is not Space.GEOCENTRIC:
        return replace(frames, geoid=geoid)
    if geoid is None:
        raise MissingGeoidError.from_vertical_crs(path, frames.system.vertical)
    x, y, z = frames.origin
    return replace(frames, origin=(x, y, z - geoid.height_m / frames.system.height_unit_m), geoid=geoid)


def create_survey(file: CameraFile, path: Path, geoid_height_m: float | None) -> Survey:
    """A file in arbitrary space keeps its own coordinates, and none of its measured positions."""
    frames = _create_file_frames(file, path, geoid_height_m)
    if file.space is Space.ARBITRARY:
        file = _filter_positions(file, lambda _: False)
    survey = assemble_survey(file, frames, _convert_poses(file, frames, path), path)
    if not frames.geoid:
        return survey
    height = f"{frames.geoid.height_m:.3f} m above the ellipsoid"
    return survey.add_notes(f"The zero of {frames.height_datum} lies {height}, from {frames.geoid.source}.")
