"""Resampling a frame to a network's input: a given size and a centred pinhole lens."""

from functools import lru_cache

import cv2
import numpy as np

from data_adapters.clips.sequences import Frame
from water_core.arrays import Array, Float32
from water_core.lens import Lens, project_direction, unproject_pixel

Size = tuple[int, int]
"""Width and height."""


@lru_cache(16)
def _fit_pinhole(lens: Lens, size: Size) -> tuple[Lens, Float32 | None]:
    """The widest centred pinhole within the view of `lens`, and its map for `cv2.remap`; None if cropping suffices."""
    width, height = size
    cropped = lens.crop_intrinsics(((lens.width - width) // 2, (lens.height - height) // 2, width, height))
    is_pinhole = lens == Lens(lens.width, lens.height, lens.fx, lens.fy, lens.cx, lens.cy)
    if is_pinhole and max(abs(cropped.cx - width / 2), abs(cropped.cy - height / 2)) < 0.1:
        return cropped, None
    x, y = lens.sample_border_directions()
    focal_px = float(1 / np.maximum(2 * np.abs(x) / width, 2 * np.abs(y) / height).min())
    pinhole = Lens(width, height, focal_px, focal_px, width / 2, height / 2)
    x, y = unproject_pixel(pinhole, *np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5))
    return pinhole, np.array(project_direction(lens, x, y), np.float32) - 0.5


def resample_frame(frame: Frame, size: Size) -> Frame:
    """Crops about the centre. Depths and masks take the nearest sample, so that no value is blended across an edge."""
    (width, height), (row_count, column_count) = size, frame.image.shape[:2]
    scale = max(width / column_count, height / row_count)
    # Equal margins keep the centre fixed.
    left, top = round((scale * column_count - width) / 2), round((scale * row_count - height) / 2)
    scaled_size = width + 2 * left, height + 2 * top
    lens, source_uv = _fit_pinhole(frame.lens.resize_intrinsics(*scaled_size), size) if frame.lens else (None, None)

    def interpolate_image(image: Array) -> Array:
        image = cv2.resize(image, scaled_size, interpolation=cv2.INTER_AREA if scale <= 1 else cv2.INTER_CUBIC)
        if source_uv is None:
            return image[top : top + height, left : left + width].copy()
        return cv2.remap(image, source_uv[0], source_uv[1], cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)

    def sample_nearest(values: Array) -> Array:
        u, v = (left + np.arange(width), top + np.arange(height)[:, None]) if source_uv is None else source_uv
        rows = ((v + 0.5) * values.shape[0] / scaled_size[1]).astype(np.intp).clip(0, values.shape[0] - 1)
        columns = ((u + 0.5) * values.shape[1] / scaled_size[0]).astype(np.intp).clip(0, values.shape[1] - 1)
        return values[rows, columns]

    depth, static = (None if values is None else sample_nearest(values) for values in (frame.depth, frame.static))
    clear = None if frame.clear is None else interpolate_image(frame.clear)
    return Frame(interpolate_image(frame.image), lens, depth, static, clear)
