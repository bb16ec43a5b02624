"""Finding the frame sequences under a path: one video or scene, or a directory tree of them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from data_adapters.cameras import colmap_workspace, formats, mimir
from data_adapters.clips import image_files, simulated, videos
from data_adapters.clips.clips import Clips
from data_adapters.clips.sequences import FrameSequence
from data_adapters.photos.names import PHOTO_SUFFIXES, find_subdirectory, is_video, to_natural_sort_key
from data_adapters.tables.delimited import translate_os_errors
from water_core.errors import SurveyError
from water_core.survey import SURVEY_FILE, load_survey

_IMAGE_DIRECTORIES, _DEPTH_DIRECTORIES = ("images", "imgs", "rgb", "linearPNG"), ("depth", "depths")
_SKIPPED_DIRECTORIES = (*_DEPTH_DIRECTORIES, "truth", "calibration", "masks", "medium_masks", "__macosx", "@eadir")


def _find_any_subdirectory(parent: Path, names: Sequence[str]) -> Path | None:
    return next(filter(None, (find_subdirectory(parent, name) for name in names)), None)


def _find_sequences(path: Path, visited_paths: set[Path]) -> Iterator[FrameSequence]:
    if (resolved_path := path.resolve()) in visited_paths:
        return
    visited_paths.add(resolved_path)
    if path.is_file():
        yield videos.open_video_sequence(path)
    elif (path / simulated.SCENES_FILE).is_file():
        yield from simulated.open_scene_sequences(path)
    elif survey_path := next(filter(Path.is_file, (path / SURVEY_FILE, path / "survey" / SURVEY_FILE)), None):
        yield image_files.open_survey_sequence(load_survey(survey_path.parent), survey_path.parent)
    elif track := mimir.find_track(path):
        yield from image_files.open_track_sequences(track)
    elif workspace := colmap_workspace.find_workspace(path):
        yield image_files.open_survey_sequence(colmap_workspace.read_workspace(workspace), path)
    elif image_directory := _find_any_subdirectory(path, _IMAGE_DIRECTORIES):
        depth_directory = _find_any_subdirectory(path, _DEPTH_DIRECTORIES)
        if image_directory.name.lower() == "images" and (camera_path := formats.find_camera_file(path)):
            yield image_files.open_camera_file_sequence(path, camera_path, depth_directory)
        else:
            yield from image_files.open_image_sequences(image_directory, depth_directory)
    else:
        entries = sorted((entry for entry in path.iterdir() if entry.name[0] != "."), key=to_natural_sort_key)
        # A single image is a thumbnail or a figure.
        if len(image_paths := [entry for entry in entries if entry.name.lower().endswith(PHOTO_SUFFIXES)]) > 1:
            yield image_files.open_image_sequence(path, image_paths)
        for entry in entries:
            if is_video(entry) or (entry.is_dir() and entry.name.lower() not in _SKIPPED_DIRECTORIES):
                yield from _find_sequences(entry, visited_paths)


def open_clips(sources: Sequence[Path], cache_megabytes: float = 1000) -> Clips:
    """A source is a video, frames, RGB-D data, a survey, a MIMIR-UW track, a scene set, or a tree of those."""
    sequences: list[FrameSequence] = []
    for source in map(Path, sources):
        with translate_os_errors(source):
            if not (source_sequences := list(_find_sequences(source, set()))):
                raise SurveyError(source, "holds no video, frames or survey", "give a video or a directory of frames")
        sequences += source_sequences
    return Clips(sequences, cache_megabytes)
