"""From a trained run to its deliverables. Torch is imported only if the model itself is needed."""

import hashlib
import time
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bathyfacto.workflow.options import EXTRA_DELIVERABLES
from bathyfacto.workflow.tiling import TILES_FILE
from exports.context import ExportContext, check_options
from exports.formats import choose_target, write_target
from exports.options import ExportOptions, Frame, Layer
from exports.pieces import to_pieces
from exports.placing import Placement, write_placement
from exports.source import ExportSource
from exports.surface import Surface, SurfaceProvenance, load_surface
from water_core.errors import OutputError, RunError
from water_core.files import require_new_directory, write_atomically
from water_core.progress import Progress, ignore_progress

if TYPE_CHECKING:
    from bathyfacto.workflow.training import OpenedRun
    from data_adapters.studio.model import SurveyModel
    from water_core.studio.pipeline import StrictPipeline

SURFACE_DIRECTORY = "surface"


def compute_run_digest(run: Path) -> str:
    """Changes with the run's checkpoint, configuration and survey, and with the release that samples it."""
    digest = hashlib.sha256(version("bathyfacto").encode())
    for path in (run / "config.yml", run / "survey/survey.json", *sorted(run.glob("*/step-*.ckpt"))[-1:]):
        digest.update(path.read_bytes() if path.is_file() else b"")
    return digest.hexdigest()


def build_provenance(model: SurveyModel, method: str, steps: int, digest: str) -> SurfaceProvenance:
    return SurfaceProvenance(model.modelled_survey, method, str(model.device), steps, digest, model.get_optics())


def sample_run(pipeline: StrictPipeline, run: Path, method: str, steps: int, progress: Progress) -> Surface:
    samples = pipeline.model.sample_surface(pipeline.datamanager, progress)
    if not np.isfinite(samples.uncertainty_m).any():
        cause, remedy = "the photos support no part of the trained surface", "train for longer, or check the poses"
        raise RunError(pipeline.datamanager.get_datapath(), cause, remedy)
    return Surface(to_pieces(samples), build_provenance(pipeline.model, method, steps, compute_run_digest(run)))


def write_extra_deliverable(model: SurveyModel, surface: Surface, name: str, path: Path, progress: Progress) -> Path:
    """Write one of `model.extra_deliverables`. A file is in the local frame, so its placement is written beside it."""
    model.write_deliverable(name, path, progress)
    if path.suffix:
        write_placement(path, Placement.from_context(ExportContext(surface.provenance.survey), "local"))
    return path


def load_saved_surface(run: Path) -> Surface | None:
    """The samples that `run` saved, unless its model has changed since. A tiled run has no other samples."""
    if (run / TILES_FILE).is_file() and not (run / "config.yml").exists():
        if (surface := load_surface(run / SURFACE_DIRECTORY)) is None:
            raise RunError(run, "its tiles are not yet joined", "finish it with the same `bathyfacto run`")
        return surface
    if run.is_file():
        return load_saved_surface(run.parent) if run.name == "config.yml" else None
    return load_surface(run / SURFACE_DIRECTORY, compute_run_digest(run))


def _open_run(run: Path) -> OpenedRun:
    from bathyfacto.workflow.training import open_run

    return open_run(run)


def _load_or_sample_surface(run: Path, options: ExportOptions, progress: Progress) -> Surface:
    if surface := load_saved_surface(run):
        return surface
    config, pipeline, step = _open_run(run)
    check_options(pipeline.model.survey, options)
    return sample_run(pipeline, config.get_base_dir(), config.method_name, step + 1, progress)


def export(
    run: Path,
    output: Path,
    overwrite: bool = False,
    progress: Progress | None = None,
    options: ExportOptions | None = None,
    layer: Layer | None = None,
    frame: Frame = "map",
) -> Path:
    """Write one of a run's deliverables or, if `output` has no suffix, a new directory with all of them.

    `run` is its directory or its config.yml. The suffix selects the format; `layer`, or else the name, the content.
    """
    options, progress = options or ExportOptions(), progress or ignore_progress
    if output.suffix:
        target = choose_target(output, layer, frame, overwrite)
        surface = _load_or_sample_surface(run, options, progress)
        progress("Writing", 0, None)
        if layer or (name := output.name.lower()) not in EXTRA_DELIVERABLES.get(surface.provenance.method, ()):
            return write_target(target, ExportSource(surface.pieces, surface.provenance.survey, options, progress))
        if frame == "scene":
            raise OutputError(output, "splats are written in the local frame", "use `ns-export gaussian-splat`")
        return write_extra_deliverable(_open_run(run)[1].model, surface, name, output, progress)
    if layer or frame != "map":
        raise OutputError(output, "a directory gets every layer, in the map frame", "give a file name with a suffix")
    require_new_directory(output)
    start_s = time.perf_counter()
    from exports.package import write_package  # Deferred: a cloud needs neither GDAL nor Matplotlib.

    surface = _load_or_sample_surface(run, options, progress)
    with write_atomically(output.resolve()) as staged:
        if surface.provenance.method in EXTRA_DELIVERABLES:
            for name in (model := _open_run(run)[1].model).extra_deliverables:
                write_extra_deliverable(model, surface, name, staged / name, progress)
        seconds = {"export": time.perf_counter() - start_s}
        write_package(staged, staged.name, surface, options, "cloud.laz", {}, seconds, progress)
    return output
