"""What the export button writes."""

from pathlib import Path

from bathyfacto.viewer.surface import SupportedSurface
from exports.formats import choose_target, write_target
from exports.options import ExportOptions
from exports.package import LAYER_FILE_NAMES
from exports.source import ExportSource
from water_core.errors import OutputError, RunError
from water_core.progress import Progress, ignore_progress

FILE_NAMES = ("cloud.laz", "cloud.las", "cloud.ply", "cloud.csv", *LAYER_FILE_NAMES.values(), "mesh.ply")


def save_deliverable(surface: SupportedSurface, run: Path, name: str, progress: Progress = ignore_progress) -> Path:
    """Write one of `FILE_NAMES` to a subdirectory of `run` that is named for the training step."""
    if name not in FILE_NAMES:  # The name comes from the browser.
        raise OutputError(name, "is not a file that the viewer writes", "choose one from the list")
    if not surface.supported_count:
        raise RunError(run, "the photos support no part of the surface", "train for longer, or check the poses")
    if (path := run / "exports" / f"{surface.steps}-steps" / name).exists():
        raise OutputError(path, "already exists", "move it to write it again")
    return write_target(choose_target(path), ExportSource(surface.pieces, surface.survey, ExportOptions(), progress))
