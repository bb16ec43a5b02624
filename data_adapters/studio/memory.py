"""The memory that one model and its photos need, excluding the libraries."""

import numpy as np

from water_core.photo_windows import Box
from water_core.survey import Survey

BYTES_PER_GROUND_PIXEL, BYTES_PER_PHOTO_PIXEL = 400, 9


def estimate_model_memory(survey: Survey, box_m: Box, photo_pixels: float) -> int:
    """In bytes, for a model of `box_m` that loads `photo_pixels`."""
    assert survey.bounds is not None
    columns, rows, levels = np.subtract(box_m[3:], box_m[:3]) / survey.bounds.pixel_m
    # The sweep tests every fourth level of every fourth row and column, and ends before the grids are allocated.
    ground_bytes = columns * rows * max(BYTES_PER_GROUND_PIXEL, 9 * levels / 64)
    direction_count = min(photo_pixels, sum(lens.width * lens.height for lens in survey.lenses))
    return int(ground_bytes + BYTES_PER_PHOTO_PIXEL * photo_pixels + 12 * direction_count)


def estimate_survey_memory(survey: Survey) -> int:
    """In bytes, for one model of the whole survey."""
    assert survey.bounds is not None
    return estimate_model_memory(survey, (*survey.bounds.low_m, *survey.bounds.high_m), sum(survey.pixel_counts))
