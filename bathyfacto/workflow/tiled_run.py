"""A survey too large for one model: distribute its tiles to workers, and join their samples."""

import hashlib
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from dask.system import CPU_COUNT

from bathyfacto.workflow.cluster import connect_to_scheduler, start_local_cluster
from bathyfacto.workflow.export import SURFACE_DIRECTORY
from bathyfacto.workflow.options import TrainOptions
from bathyfacto.workflow.planning import Plan
from bathyfacto.workflow.tile_worker import TileTask
from bathyfacto.workflow.tiling import TILES_FILE, Tiling, get_tile_directory, load_tiling, save_tiling
from exports.overview import load_or_build_overview
from exports.pieces import read_samples_in_box
from exports.seams import SeamBlender, TileSurface
from exports.surface import Surface, load_surface, save_surface
from water_core.errors import OutputError, RunError
from water_core.progress import Progress
from water_core.survey import SURVEY_FILE, Survey


def _compute_inputs_digest(prepared: Path, survey: Survey, options: TrainOptions) -> str:
    """Changes with the prepared survey, as when a mask is edited."""
    paths = [path for photo in survey.photos for path in (photo.image, photo.mask, photo.rejected) if path]
    sizes = [path.stat().st_size if path.is_file() else None for path in paths]
    values = options.hold_out, options.steps, options.refraction, float(options.tile_size or 0)
    return hashlib.sha256((prepared / SURVEY_FILE).read_bytes() + repr((sizes, values)).encode()).hexdigest()


def map_tiles(prepared: Path, survey: Survey, run: Path, plan: Plan, options: TrainOptions, progress: Progress) -> None:
    """Train and sample the tiles that `run` lacks. `prepared` is the directory of `survey`."""
    digest = _compute_inputs_digest(prepared, survey, options)
    if not (run / TILES_FILE).exists():
        if stale := [path for path in (run / "tiles", run / SURFACE_DIRECTORY) if path.exists()]:
            raise OutputError(stale[0], f"its {TILES_FILE} is missing", "restore that, or delete this directory")
        save_tiling(Tiling(plan.tiles, digest), run)
    elif load_tiling(run).inputs != digest:
        cause = f"its tiles were made before `tile_size` or {prepared} changed"
        raise OutputError(run, cause, f"undo that, or delete its {TILES_FILE}, tiles/ and any {SURFACE_DIRECTORY}/")
    tasks = {}
    # Largest first, so that the workers finish together.
    for index, tile in sorted(enumerate(plan.tiles), key=lambda pair: -pair[1].photo_pixels):
        if not ((directory := get_tile_directory(run.resolve(), index)) / SURFACE_DIRECTORY).is_dir():
            tasks[directory] = TileTask(directory, prepared.resolve(), tile, options, digest)
    if not tasks or (run / SURFACE_DIRECTORY).is_dir():
        return
    psutil.heap_trim()  # Returns the memory that preparing has freed to the system, for the workers.
    total = len(plan.tiles)
    local = start_local_cluster(plan.devices[: len(tasks)], max(CPU_COUNT // len(plan.devices), 1), run / "tiles")
    with connect_to_scheduler(plan.scheduler) if plan.scheduler else local as cluster:
        cluster.run_tasks(tasks, lambda completed: progress("Mapping tiles", total - len(tasks) + completed, total))


def _blend_tiles(survey: Survey, run: Path, progress: Progress) -> Surface:
    assert survey.bounds is not None
    tiles, provenance, empty_count = list[TileSurface](), None, 0
    for index, tile in enumerate(load_tiling(run).tiles):
        if (surface := load_surface(get_tile_directory(run, index) / SURFACE_DIRECTORY)) is None:
            raise RunError(get_tile_directory(run, index), "its samples are missing", "repeat the command")
        if any(piece.summary.bed_points or piece.summary.land_points for piece in surface.pieces):
            provenance = provenance or surface.provenance  # Only one is kept, as each holds the whole survey.
        else:
            empty_count += 1
        tiles.append(TileSurface(np.reshape(tile.core_m, (2, 2)), partial(read_samples_in_box, surface.pieces)))
    progress("Joining", 0, None)
    if provenance is None or not any(len(tile.read_samples(tile.core_m).select_supported().wet) for tile in tiles):
        raise RunError(run, "the photos support no part of any tile", "train for longer, or check the poses")
    blender = SeamBlender(tiles, survey.bounds.pixel_m)
    notes = [f"In {empty_count} of the {len(tiles)} tiles the photos agree on no surface."] if empty_count else []
    survey = replace(survey, water=provenance.survey.water).add_notes(*notes)
    provenance = replace(provenance, survey=survey, tiles=len(tiles), seam_m=blender.measure_offsets_m())
    return save_surface(blender.blend_tiles(), provenance, run / SURFACE_DIRECTORY)


def join_tiles(survey: Survey, run: Path, progress: Progress) -> Surface:
    """Save the run's blended surface, and delete those of the tiles."""
    surface = load_surface(run / SURFACE_DIRECTORY) or _blend_tiles(survey, run, progress)
    load_or_build_overview(surface, run / SURFACE_DIRECTORY, progress)  # So that the viewer opens without delay.
    for directory in run.glob(f"tiles/*/{SURFACE_DIRECTORY}"):
        shutil.rmtree(directory)
    return surface
