"""Georeferencing cameras in arbitrary space, from ground control or from GNSS positions."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from pyproj import CRS

from data_adapters.cameras.local_frame import assemble_survey
from data_adapters.cameras.records import CameraFile, Position
from data_adapters.photos.exif import read_metadata
from data_adapters.photos.names import NameIndex, list_photos
from data_adapters.tables import read_points
from data_adapters.tables.points import read_control_frames
from water_core.arrays import Float64
from water_core.crs import GNSS
from water_core.reproject import create_frames, create_frames_from_gnss
from water_core.survey import Survey
from water_sfm.markers import triangulate_control_points
from water_sfm.similarity import fit_similarity, transform_poses

type Georeferenced = tuple[Survey, Float64] | None
"""The transformed survey and the similarity [4, 4] that was applied; None with fewer than three correspondences."""


def add_exif_positions(file: CameraFile, image_directory: Path) -> CameraFile:
    photo_paths, gnss, cameras = list_photos(image_directory), CRS(GNSS), list(file.cameras)
    photo_names = NameIndex(path.as_posix() for path in photo_paths)
    for index, camera in enumerate(file.cameras):
        matches = photo_names.find_matches(camera.name)
        if len(matches) == 1 and (metadata := read_metadata(photo_paths[matches[0]])).lon_lat_height:
            sigma_m = np.array(metadata.sigma_m) if metadata.sigma_m else None
            cameras[index] = replace(camera, position=Position(np.array(metadata.lon_lat_height), gnss, sigma_m))
    return replace(file, cameras=cameras)


def _fit_survey(survey: Survey, source: Float64, target_m: Float64, path: Path, label: str) -> Georeferenced:
    if len(source) < 3:
        return None
    similarity, note = fit_similarity(source, target_m, path, label)
    return transform_poses(survey, similarity).add_notes(note), similarity


def georeference_from_control(survey: Survey, control_path: Path, crs: CRS | None) -> Georeferenced:
    """`crs` applies if the table names none."""
    survey = replace(survey, frames=read_control_frames(control_path, crs))
    # The cameras are not georeferenced yet, so their extent cannot validate the points.
    photos_at_origin = tuple(replace(photo, local_from_camera=np.eye(4)) for photo in survey.photos)
    markers = read_points(control_path, replace(survey, photos=photos_at_origin))
    return _fit_survey(survey, *triangulate_control_points(survey, markers), control_path, "control points")


def georeference_from_file(file: CameraFile, survey: Survey, path: Path) -> Georeferenced:
    """Use the file's own markers, or else its cameras' measured positions."""
    positions = list(filter(None, [m.position for m in file.markers] + [c.position for c in file.cameras]))
    if len(positions) < 3:
        return None
    crs = positions[0].crs or file.crs
    points = np.array([position.xyz for position in positions if position.crs is positions[0].crs])
    is_gnss = crs == CRS(GNSS)
    frames = create_frames_from_gnss(points, path) if is_gnss else create_frames(crs, np.median(points, 0), path)
    survey = assemble_survey(file, frames, survey.local_from_cameras, path)
    if result := _fit_survey(survey, *triangulate_control_points(survey, survey.markers), path, "markers"):
        return result
    photos = [photo for photo in survey.photos if photo.measured_m is not None]
    centres = np.array([photo.local_from_camera[:3, 3] for photo in photos])
    return _fit_survey(survey, centres, np.array([photo.measured_m for photo in photos]), path, "GNSS positions")
