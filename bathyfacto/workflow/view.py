"""A trained run in Nerfstudio's viewer."""

from functools import partial
from pathlib import Path

import numpy as np
from nerfstudio.utils.rich_utils import CONSOLE
from nerfstudio.viewer_legacy.server.viewer_utils import is_port_open

from bathyfacto.viewer.surface import SupportedSurface
from bathyfacto.viewer.tile_cache import LoadedTile, TileCache
from bathyfacto.viewer.tiled_model import TiledModel, TiledSurface
from bathyfacto.workflow.export import SURFACE_DIRECTORY, load_saved_surface
from bathyfacto.workflow.tiling import TILES_FILE, get_tile_directory, load_tiling
from bathyfacto.workflow.training import OpenedRun, open_run
from exports.overview import load_or_build_overview
from exports.surface import Surface
from water_core.errors import RunError
from water_core.studio.viewer import serve_viewer

_MAX_THUMBNAIL_PIXELS = 50e6
"""Of all the photos that are read for the cameras' thumbnails. They are evenly spaced along the flight."""


def _open_tiled_run(run: Path, surface: Surface) -> OpenedRun:
    """As `open_run`, with one model that represents all tiles."""
    tiles = {get_tile_directory(run, index): tile for index, tile in enumerate(load_tiling(run).tiles)}
    if not (directories := [directory for directory in tiles if any(directory.glob("*/step-*.ckpt"))]):
        raise RunError(run / "tiles", "holds no trained tile", "restore it; `bathyfacto export` works without it")
    cores_m = np.reshape([tiles[directory].core_m for directory in directories], (-1, 2, 2))

    def load_tile(index: int) -> LoadedTile:
        samples = surface.read_samples(cores_m[index])
        tile_surface = SupportedSurface(samples, surface.provenance.survey, surface.provenance.steps)
        with CONSOLE.capture():
            return LoadedTile(cores_m[index], open_run(directories[index])[1].model, tile_surface)

    with CONSOLE.capture():
        config, first_pipeline, step = open_run(directories[0])
    overview = load_or_build_overview(surface, run / SURFACE_DIRECTORY)
    tiled_surface = TiledSurface(surface, overview, TileCache(cores_m, load_tile))
    config.run_dir, config.pipeline.datamanager.dataparser.box_m = run, None
    config.pipeline.model._target = partial(TiledModel, surface=tiled_surface)
    return config, config.pipeline.setup(device=str(first_pipeline.device), test_mode="test").eval(), step


def view_run(run: Path, port: int | None = None) -> None:
    """Serve the viewer on loopback until interrupted. `run` is a run's directory or its config.yml."""
    if port is not None and not (0 < port < 65536 and is_port_open(port)):
        raise RunError("`port`", f"{port} is not a free port", "give another, or omit it")
    if (saved := load_saved_surface(run)) and (run / TILES_FILE).is_file():
        config, pipeline, step = _open_tiled_run(run, saved)
        serve_viewer(pipeline, run, step, port, max_thumbnails=0)
    config, pipeline, step = open_run(run)
    if saved and (hook := pipeline.model.viewer_hook):
        hook.surface = SupportedSurface(saved.read_samples(), pipeline.model.modelled_survey, step + 1)
    max_thumbnails = int(_MAX_THUMBNAIL_PIXELS / max(pipeline.model.survey.pixel_counts))
    serve_viewer(pipeline, config.get_base_dir(), step, port, max_thumbnails)
