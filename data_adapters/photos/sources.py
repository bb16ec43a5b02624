"""Classifying the user's path: a survey directory, a directory of photos, or a video."""

from pathlib import Path
from typing import NamedTuple

from data_adapters.photos.names import PHOTO_SUFFIXES, find_subdirectory, is_video, list_photos
from water_core.errors import SurveyError


class PhotoSource(NamedTuple):
    path: Path
    """The video, or the directory that the photos' names are relative to."""
    photos: list[Path]
    is_video: bool = False


def find_source(path: Path) -> PhotoSource:
    if path.is_file():
        if path.suffix.lower() in (*PHOTO_SUFFIXES, ".xml", ".json", ".txt", ".bin"):
            raise SurveyError(path, "is not a video", "give the directory that holds images/")
        return PhotoSource(path, [], is_video=True)
    if image_directory := find_subdirectory(path, "images"):
        return PhotoSource(image_directory, list_photos(image_directory))
    # Subdirectories are not searched: they hold thumbnails and earlier results as often as photos.
    files = sorted(file for file in path.glob("[!.]*") if file.is_file())
    photos = [file for file in files if file.suffix.lower() in PHOTO_SUFFIXES]
    videos = list(filter(is_video, files))
    if len(photos) >= 3 or (photos and not videos):
        return PhotoSource(path, photos)
    if len(videos) > 1:
        raise SurveyError(path, f"holds {len(videos)} videos", f"name one, such as {videos[0].name}")
    if not videos:
        raise SurveyError(path, "has no images/ directory", "give the directory with images/ or the photos, or a video")
    return PhotoSource(videos[0], [], is_video=True)
