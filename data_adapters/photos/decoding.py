"""Decoding and encoding one image file."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin

from water_core.errors import SurveyError
from water_core.lens import Lens, Window

MAX_MEGAPIXELS = 160
"""Above the 151 MP of the largest aerial cameras."""
_TO_UPRIGHT = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))
"""By EXIF orientation. Each transposition is its own inverse, except the two 90° rotations."""
_TO_STORED = _TO_UPRIGHT | {6: _TO_UPRIGHT[8], 8: _TO_UPRIGHT[6]}

# Pillow warns from 89 MP. MAX_MEGAPIXELS replaces that limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Read and check the header, without decoding the pixels."""
    size_error = SurveyError(path, f"has more than {MAX_MEGAPIXELS} million pixels", "downscale it")
    try:
        with Image.open(path, formats=("JPEG", "PNG", "TIFF")) as image:
            if image.width * image.height > MAX_MEGAPIXELS * 1e6:
                raise size_error
            yield image
    except Image.DecompressionBombError as error:
        raise size_error from error
    except (OSError, SyntaxError, ValueError) as error:
        raise SurveyError(path, f"cannot be read as an image ({error})", "copy it again from its source") from error


def get_stored_size(image: Image.Image) -> tuple[int, int]:
    """Width and height before the EXIF orientation, which Pillow always applies to a TIFF."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
    return image.size


def get_exif_orientation(image: Image.Image) -> int:
    """1 is upright, and 5 to 8 exchange width and height."""
    # getexif() decodes a whole PNG if its header has no EXIF.
    code = 1 if image.format == "PNG" and "exif" not in image.info else image.getexif().get(ExifTags.Base.Orientation)
    return code if code in _TO_UPRIGHT else 1


def get_calibrated_size(image: Image.Image, lens: Lens) -> tuple[int, int]:
    """Photogrammetry ignores the EXIF orientation, unless the aspect ratio of `lens` shows that it was applied."""
    width, height = get_stored_size(image)
    is_transposed = get_exif_orientation(image) >= 5 and (width - height) * (lens.width - lens.height) < 0
    return (height, width) if is_transposed else (width, height)


def create_size_error(path: Path, size: tuple[int, int], lens: Lens, owner: str = "camera") -> SurveyError:
    cause = f"{size[0]} x {size[1]} pixels, but its {owner} has {lens.width} x {lens.height}"
    return SurveyError(path, cause, f"supply it at its {owner}'s size")


def read_16_bit_pixels(path: Path) -> NDArray[np.uint16] | None:
    """RGBA as stored, [height, width, 4]; None for any other bit depth."""
    with open_image(path) as image:
        # Pillow opens 16-bit colour as 8-bit. Only its decoder's arguments show the bit depth.
        if not (image.mode.startswith("I") or any(";16" in str(tile[3]) for tile in getattr(image, "tile", []))):
            return None
        orientation = get_exif_orientation(image) if image.format == "TIFF" else 1
    import cv2  # Deferred: it is slow to import, and seldom needed.

    pixels: Any = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.dtype != np.uint16:
        raise SurveyError(path, "cannot be read as an 8-bit or 16-bit image", "copy it again, or convert it")
    conversions = {1: cv2.COLOR_GRAY2RGBA, 3: cv2.COLOR_BGR2RGBA, 4: cv2.COLOR_BGRA2RGBA}
    pixels = cv2.cvtColor(pixels, conversions[np.atleast_3d(pixels).shape[2]])
    if orientation > 1:  # OpenCV also always applies a TIFF's orientation.
        bands = (Image.fromarray(pixels[..., band]).transpose(_TO_STORED[orientation]) for band in range(4))
        pixels = np.dstack(list(map(np.asarray, bands)))
    return pixels


def _crop_to_window(image: Image.Image, window: Window | None) -> Image.Image:
    return image.crop((*window[:2], window[0] + window[2], window[1] + window[3])) if window else image


def decode_image(
    path: Path, lens: Lens, white_level: int = 65535, downscale_factor: float = 1, window: Window | None = None
) -> Image.Image:
    """8-bit RGB or RGBA, oriented as `lens` was calibrated, and either downscaled or cropped to `window`.

    `white_level` is the value of a 16-bit image that maps to 255.
    """
    pixels = read_16_bit_pixels(path)
    with open_image(path) as file:
        size, orientation = get_calibrated_size(file, lens), get_exif_orientation(file)
        if size != (lens.width, lens.height):
            raise create_size_error(path, size, lens)
        if file.mode == "F":
            raise SurveyError(path, "holds floating-point values", "convert it to 8 or 16 bits")
        is_transposed = size != get_stored_size(file)
        image, draft_factor = file, 1
        if pixels is not None:
            lookup_table = (np.minimum(np.arange(65536) / white_level, 1) * 255).round().astype(np.uint8)
            image = Image.fromarray(np.dstack([lookup_table[pixels[..., :3]], (pixels[..., 3] >> 8).astype(np.uint8)]))
        elif file.format == "TIFF":
            image = file.transpose(_TO_STORED[orientation]) if orientation > 1 else file
        elif not is_transposed:
            draft_factor = _enable_jpeg_draft(file, downscale_factor)
        image = _crop_to_window(image.transpose(_TO_UPRIGHT[orientation]) if is_transposed else image, window)
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if downscale_factor == 1:
        return image
    return downscale_image(image, downscale_factor / draft_factor, lens.downscale_intrinsics(downscale_factor))


def _enable_jpeg_draft(file: Image.Image, factor: float) -> int:
    """Make the decoder average over blocks, which skips most of its work. Returns the block size."""
    # An integer factor must stay an integer. A fractional one needs enough pixels left for the bicubic filter.
    block_size = next((size for size in (8, 4, 2) if factor % size == 0 or (factor % 1 and factor > 1.5 * size)), 1)
    full_width = file.width
    draft = file.draft(None, (max(full_width // block_size, 1), max(file.height // block_size, 1)))
    return round(full_width / draft[1][2]) if draft else 1


def downscale_image(image: Image.Image, factor: float, target: Lens) -> Image.Image:
    """Resample to the size of `target`, each of whose pixels covers `factor` x `factor` pixels of `image`."""
    right, bottom = min(target.width * factor, image.width), min(target.height * factor, image.height)
    if factor % 1:  # A box filter would shift each pixel by up to half a source pixel.
        return image.resize((target.width, target.height), Image.Resampling.BICUBIC, (0, 0, right, bottom))
    return image.reduce(int(factor), (0, 0, int(right), int(bottom)))


def save_png(pixels: NDArray[np.uint8], path: Path) -> Path:
    """Grey, RGB or RGBA. OpenCV's fixed row filter is several times faster than Pillow's adaptive one."""
    import cv2

    if pixels.ndim == 3:
        pixels = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR if pixels.shape[2] == 3 else cv2.COLOR_RGBA2BGRA))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(".png", pixels)[1].tobytes())
    return path


def decode_mask(path: Path, lens: Lens, window: Window | None = None, orientation: int = 1) -> NDArray[np.bool_]:
    """[height, width]. A mask painted on the upright photo is transposed back by that photo's EXIF `orientation`."""
    with open_image(path) as file:
        is_transposed = orientation >= 5 and file.size == (lens.height, lens.width) != (lens.width, lens.height)
        mask = file.transpose(_TO_STORED[orientation]) if is_transposed else file
        if mask.size != (lens.width, lens.height):
            raise create_size_error(path, mask.size, lens, "photo")
        mask = _crop_to_window(mask, window)
        if mask.mode.startswith("I") or mask.mode == "F":
            values = np.asarray(mask)
        elif mask.has_transparency_data:  # Transparent pixels are land.
            grey, alpha = np.moveaxis(np.asarray(mask.convert("RGBA").convert("LA")), -1, 0)
            values = np.where(alpha > 127, grey, 0)
        else:
            values = np.asarray(mask.convert("L"))
    if 1 < (max_value := values.max()) <= 127 and file.format != "JPEG":
        raise SurveyError(path, f"its maximum value is {max_value}", "paint land black (0) and water white (255)")
    return values > (0.5 if max_value <= 1 else 127 if max_value <= 255 else 32767)
