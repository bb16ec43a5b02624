"""Reading the depth maps of public data sets, and matching them to photos by name."""

import re
from pathlib import Path

import numpy as np

from data_adapters.photos.decoding import MAX_MEGAPIXELS, open_image
from water_core.arrays import Array, Float32
from water_core.depth_files import load_depth
from water_core.errors import SurveyError

_SUFFIXES = (".tif", ".tiff", ".png", ".npy")
_VALID_QUANTILES = (0.02, 0.98)
_SKY_DEPTH_M = 100
"""A renderer gives the sky a depth too."""
_NAME_AFFIXES = re.compile(r"^depth_?|(_seaerra)?(_abs)?(_depth)?$")
"""What FLSea and Sea-thru add to a photo's name."""


def _read_colmap_depth(path: Path) -> Array:
    with path.open("rb") as file:
        if not (header := re.match(rb"(\d{1,5})&(\d{1,5})&1&", file.read(16))):
            raise ValueError("it lacks COLMAP's header")
    width, height = map(int, header.groups())
    if path.stat().st_size != header.end() + 4 * width * height:
        raise ValueError("its length does not match its header")
    depth = np.fromfile(path, "<f4", offset=header.end()).reshape(height, width)
    # PatchMatch leaves outliers, so depths outside `_VALID_QUANTILES` are dropped.
    low, high = np.quantile(valid_depths, _VALID_QUANTILES) if len(valid_depths := depth[depth > 0]) else (0, 0)
    return np.where((low <= depth) & (depth <= high), depth, 0)


def _read_inverse_exr(path: Path) -> Array:
    import OpenEXR  # Imported lazily: only MIMIR-UW needs it.

    low, high = OpenEXR.File(str(path), header_only=True).header()["dataWindow"]
    if np.prod(high - low + 1.0) > MAX_MEGAPIXELS * 1e6:
        raise ValueError(f"it has more than {MAX_MEGAPIXELS} million pixels")
    channels = OpenEXR.File(str(path), separate_channels=True).channels()
    if "Y" not in channels:
        raise ValueError("it has no channel Y")
    inverse = channels["Y"].pixels.astype(np.float32)
    # Many maps of the dark tracks hold 1 throughout.
    is_valid = (inverse > 1 / _SKY_DEPTH_M) & (inverse != inverse.flat[0]).any()
    return np.divide(1, inverse, out=np.zeros_like(inverse), where=is_valid)


def _read_depth_image(path: Path) -> Array:
    with open_image(path) as image:
        if image.mode != "F" and not image.mode.startswith("I"):
            raise SurveyError(path, "is an 8-bit image", "give depths as floats in metres, or 16-bit millimetres")
        return np.asarray(image) / np.float32(1 if image.mode == "F" else 1000)


def read_depth(path: Path) -> Float32:
    """The camera's z [rows, columns], 0 where unknown.

    A .bin is COLMAP's, an .exr holds 1/z as MIMIR-UW's do, and a 16-bit image holds millimetres.
    """
    readers = {".npy": load_depth, ".bin": _read_colmap_depth, ".exr": _read_inverse_exr}
    try:
        depth = np.asarray(readers.get(path.suffix.lower(), _read_depth_image)(path), np.float32)
        depth = depth[..., 0] if depth.shape[2:] == (1,) else depth
        if depth.ndim != 2 or not depth.size:
            raise ValueError(f"its shape is {depth.shape}")
    except (OSError, RuntimeError, ValueError) as error:
        raise SurveyError(path, f"cannot be read as a depth map ({error})", "copy it again from its source") from error
    return np.where(np.isfinite(depth) & (depth > 0), depth, np.float32(0))


def find_depth_files(photo_paths: list[Path], directory: Path) -> list[Path | None]:
    paths = (file for file in sorted(directory.glob("[!.]*")) if file.suffix.lower() in _SUFFIXES)
    paths_by_name = {_NAME_AFFIXES.sub("", file.stem.lower()): file for file in paths}
    depth_paths = [paths_by_name.get(_NAME_AFFIXES.sub("", photo.stem.lower())) for photo in photo_paths]
    if not any(depth_paths):
        raise SurveyError(directory, f"no depth map is named after a photo like {photo_paths[0].name}", "rename them")
    return depth_paths
