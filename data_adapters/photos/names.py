"""Finding photo files, and matching the name that one file gives a photo to the name that another gives it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff")
_IMAGE_SUFFIXES = (*PHOTO_SUFFIXES, ".dng", ".arw", ".cr2", ".cr3", ".nef", ".iiq", ".heic", ".bmp", ".exr")
_VIDEO_SUFFIX = re.compile(r"\.(mp4|mov|m4v|mkv|webm|avi|mts|m2ts|ts|mpg|mpeg|mxf|wmv)", re.IGNORECASE)


def _split_name(name: str) -> tuple[tuple[str, ...], str]:
    """The stem and the directories, innermost first; and the suffix."""
    *directories, stem = unicodedata.normalize("NFC", name).strip().replace("\\", "/").lower().split("/")
    suffix = ""
    while stem.endswith(_IMAGE_SUFFIXES):  # COLMAP's masks add a second suffix: IMG_1.jpg.png.
        stem, _, suffix = stem.rpartition(".")
    return (stem, *reversed(directories)), suffix


def _list_keys(parts: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The whole path, then its tails from the longest to the stem alone."""
    return [(*parts, "/"), *(parts[:length] for length in range(len(parts), 0, -1))]


class NameIndex:
    """Matches names regardless of letter case and suffix. Directories only distinguish repeated stems."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self._indices_by_key: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for index, name in enumerate(self._names):
            for key in _list_keys(_split_name(name)[0]):
                self._indices_by_key[key].append(index)

    def find_matches(self, name: str) -> list[int]:
        """The indices of the best matches: none, one, or several if `name` is ambiguous."""
        parts, suffix = _split_name(name)
        matches = next(filter(None, map(self._indices_by_key.get, _list_keys(parts))), [])
        if len(matches) > 1:
            matches = [index for index in matches if _split_name(self._names[index])[1] == suffix] or matches
        return [index for index in matches if self._names[index] == name] or matches


def to_natural_sort_key(name: Path | str) -> list[int | str]:
    """Sorts frame_9 before frame_10."""
    parts = re.split(r"([0-9]{1,30})", str(name).lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def is_photo_name(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES)


def is_video(path: Path) -> bool:
    return bool(_VIDEO_SUFFIX.fullmatch(path.suffix)) and path.is_file()


def find_subdirectory(parent: Path, name: str) -> Path | None:
    """In any letter case, preferring the exact one."""
    if (parent / name).is_dir():
        return parent / name
    return min((path for path in parent.glob(name, case_sensitive=False) if path.is_dir()), default=None)


def list_photos(directory: Path) -> list[Path]:
    """The image files at any depth, sorted. Hidden files, such as macOS's ._ files, are skipped."""
    photos: list[Path] = []
    visited = set()
    for parent, subdirectories, files in directory.walk(follow_symlinks=True):
        if (real_path := parent.resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX", "@eaDir")))
        photos += [parent / name for name in files if name[0] != "." and name.lower().endswith(PHOTO_SUFFIXES)]
    return sorted(photos)
