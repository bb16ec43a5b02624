"""Frame sequences from image files: bare frames, RGB-D directories, surveys and MIMIR-UW's tracks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from data_adapters.cameras import formats, mimir
from data_adapters.clips.sequences import Frame, FrameSequence
from data_adapters.photos.decoding import decode_image, get_exif_orientation, get_stored_size, open_image
from data_adapters.photos.depth_formats import find_depth_files, read_depth
from data_adapters.photos.images import attach_images, read_image, read_mask
from data_adapters.photos.names import list_photos, to_natural_sort_key
from water_core.arrays import Float32
from water_core.lens import Lens
from water_core.survey import Photo, Survey


def _read_frames[T](read_frame: Callable[[T], Frame], items: Sequence[T], indices: Sequence[int]) -> Iterator[Frame]:
    return (read_frame(items[index]) for index in indices)


def _read_optional_depth(path: Path | None, has_depth: bool) -> Float32 | None:
    """In a sequence that `has_depth`, a frame without a file gets an all-invalid map."""
    return read_depth(path) if path else np.zeros((1, 1), np.float32) if has_depth else None


def open_image_sequence(directory: Path, paths: list[Path], depth_directory: Path | None = None) -> FrameSequence:
    """Frames without poses, rotated by their EXIF orientation."""
    paths, has_depth = sorted(paths, key=to_natural_sort_key), depth_directory is not None
    depth_paths = dict(zip(paths, find_depth_files(paths, depth_directory), strict=True)) if depth_directory else {}

    def read_frame(path: Path) -> Frame:
        with open_image(path) as image:
            width, height = get_stored_size(image)[:: -1 if get_exif_orientation(image) >= 5 else 1]
        pixels = np.asarray(decode_image(path, Lens(width, height, 1, 1, 0, 0)).convert("RGB"))
        return Frame(pixels, depth=_read_optional_depth(depth_paths.get(path), has_depth))

    return FrameSequence(str(directory), len(paths), partial(_read_frames, read_frame, paths), has_depth=has_depth)


def open_image_sequences(image_root: Path, depth_root: Path | None) -> Iterator[FrameSequence]:
    """One sequence per subdirectory, such as a stereo rig's LFT and RGT."""
    paths_by_directory = defaultdict(list)
    for path in sorted(list_photos(image_root), key=to_natural_sort_key):
        paths_by_directory[path.parent].append(path)
    for directory, paths in paths_by_directory.items():
        yield open_image_sequence(directory, paths, depth_root and depth_root / directory.relative_to(image_root))


def open_survey_sequence(survey: Survey, directory: Path) -> FrameSequence:
    photos = sorted(survey.photos, key=lambda photo: to_natural_sort_key(photo.name))
    has_depth = any(photo.depth for photo in photos)

    def read_frame(photo: Photo) -> Frame:
        assert photo.image is not None
        lens = survey.lenses[photo.lens_index]
        pixels = np.ascontiguousarray(read_image(photo.image, lens)[..., :3])
        static = ~read_mask(photo.rejected, lens) if photo.rejected else None
        return Frame(pixels, lens, _read_optional_depth(photo.depth, has_depth), static)

    poses, read_frames = np.stack([p.local_from_camera for p in photos]), partial(_read_frames, read_frame, photos)
    return FrameSequence(str(directory), len(photos), read_frames, poses, has_depth, survey.scaled)


def open_camera_file_sequence(directory: Path, camera_path: Path, depth_directory: Path | None) -> FrameSequence:
    survey = attach_images(formats.open_cameras(camera_path, directory).survey, directory)
    if depth_directory:
        paths = find_depth_files([Path(photo.image or "") for photo in survey.photos], depth_directory)
        survey = replace(survey, photos=tuple(replace(p, depth=d) for p, d in zip(survey.photos, paths, strict=True)))
    return open_survey_sequence(survey, directory)


def _read_view(camera: mimir.TrackCamera, view: mimir.View) -> Frame:
    pixels, moving = np.asarray(decode_image(view.image, camera.lens).convert("RGB")), camera.read_moving_mask(view)
    depth = _read_optional_depth(view.depth, camera.has_depth)
    return Frame(pixels, camera.lens, depth, None if moving is None else ~moving)


def open_track_sequences(track: Path) -> Iterator[FrameSequence]:
    for camera in mimir.read_track(track).cameras:
        name, read_frames = f"{track} {camera.name}", partial(_read_frames, partial(_read_view, camera), camera.views)
        yield FrameSequence(name, len(camera.views), read_frames, camera.local_from_cameras, camera.has_depth)
