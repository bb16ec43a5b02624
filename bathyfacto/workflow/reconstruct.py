"""Poses, lenses, depth maps and points from photos or a video alone."""

from pathlib import Path

from data_adapters.prepare import PrepareOptions, prepare
from water_core.errors import SurveyError
from water_core.progress import Progress, ignore_progress
from water_core.survey import Survey


def reconstruct(
    source: Path, output: Path, options: PrepareOptions | None = None, progress: Progress = ignore_progress
) -> Survey:
    """Write a prepared survey to the new directory `output`. A camera file beside the photos is not read."""
    if options and options.cameras:
        raise SurveyError("`cameras`", "reconstruct estimates the cameras itself", "use `bathyfacto prepare`")
    return prepare(source, output, options, progress=progress, ignore_camera_file=True)
