"""A survey built from the photos' metadata alone, before any photo has an orientation."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from data_adapters.photos.exif import PhotoMetadata, read_metadata
from data_adapters.photos.names import to_natural_sort_key
from water_core.errors import SurveyError
from water_core.frames import Frames
from water_core.lens import Lens
from water_core.reproject import convert_gnss_to_local, create_frames_from_gnss
from water_core.survey import Photo, Survey

MAX_DIVE_PHOTOS = 2000
_PORT_MAGNIFICATION = 1.15  # An initial value between a dome port's and a flat port's.
_DEFAULT_FOCAL_RATIO = 0.8  # Of the long side.


def _build_survey(metadata: dict[Path, PhotoMetadata], directory: Path) -> Survey:
    """Every pose is the identity."""
    frames, measured_m = Frames(None, (0.0, 0.0, 0.0)), {}
    if fixes := {path: tags.lon_lat_height for path, tags in metadata.items() if tags.lon_lat_height}:
        frames = create_frames_from_gnss(lon_lat_height := np.array(list(fixes.values())), directory)
        measured_m = dict(zip(fixes, convert_gnss_to_local(frames, lon_lat_height, directory), strict=True))
    lens_indices: dict[tuple[str, Lens], int] = {}
    photos = []
    for path, tags in metadata.items():
        if tags.focal_px is None:
            raise SurveyError(path, "records no focal length", "restore its EXIF, or give `cameras`")
        lens = Lens(tags.width, tags.height, tags.focal_px, tags.focal_px, tags.width / 2, tags.height / 2)
        lens_index = lens_indices.setdefault((tags.camera, lens), len(lens_indices))
        sigma_m = None if tags.sigma_m is None else np.array(tags.sigma_m)
        name = path.relative_to(directory).as_posix()
        photos.append(Photo(name, lens_index, np.eye(4), measured_m.get(path), sigma_m, path))
    return Survey(frames, tuple(lens for _, lens in lens_indices), tuple(photos))


def read_unposed_flight(paths: list[Path], directory: Path) -> Survey:
    """Each camera is at its GNSS position, or else at that of the nearest geotagged photo in the sequence."""
    metadata = {path: read_metadata(path) for path in paths}
    geotagged_indices = np.flatnonzero([tags.lon_lat_height is not None for tags in metadata.values()])
    if len(geotagged_indices) < 3:
        cause = f"{len(geotagged_indices)} of its {len(paths)} photos record a position, and there is no camera file"
        raise SurveyError(directory, cause, "geotag the photos or give `cameras`; for a dive, give `viewpoint=water`")
    survey = _build_survey(metadata, directory)
    for index, photo in enumerate(survey.photos):
        nearest_index = geotagged_indices[np.abs(geotagged_indices - index).argmin()]
        photo.local_from_camera[:3, 3] = survey.photos[nearest_index].measured_m
    return survey


def read_unposed_dive(paths: list[Path], directory: Path, apply_orientation: bool) -> Survey:
    """In natural name order. With `apply_orientation`, photos are transposed if EXIF says so for all of them."""
    if not 3 <= len(paths) <= MAX_DIVE_PHOTOS:
        cause = f"has {len(paths):,} photos and no camera file"
        raise SurveyError(directory, cause, f"give 3 to {MAX_DIVE_PHOTOS:,} photos that overlap, or `cameras`")
    metadata = {path: read_metadata(path) for path in sorted(paths, key=to_natural_sort_key)}
    is_transposed = apply_orientation and all(tags.orientation >= 5 for tags in metadata.values())
    # Under water a receiver repeats its last fix.
    has_positions = len({tags.lon_lat_height for tags in metadata.values()} - {None}) >= 3
    for path, tags in metadata.items():
        width, height = (tags.height, tags.width) if is_transposed else (tags.width, tags.height)
        focal_px = _PORT_MAGNIFICATION * tags.focal_px if tags.focal_px else _DEFAULT_FOCAL_RATIO * max(width, height)
        position = tags.lon_lat_height if has_positions else None
        metadata[path] = PhotoMetadata(width, height, tags.camera, focal_px, position)
    return replace(_build_survey(metadata, directory), underwater=True, scaled=False)
