"""What a worker does with one tile: train it as a run of its own, and save its samples."""

import gc
import threading
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import psutil
from distributed import get_worker
from filelock import FileLock

from bathyfacto.workflow.export import SURFACE_DIRECTORY, build_provenance
from bathyfacto.workflow.options import TrainOptions
from bathyfacto.workflow.tiling import TILES_FILE, Tile, load_tiling
from data_adapters.photos import images
from exports.pieces import concatenate_samples
from exports.surface import SurfaceProvenance, save_surface
from water_core.errors import BathyfactoError, NoSurfaceError, OutputError, RunError
from water_core.files import remove_staging_directories
from water_core.photo_store import PhotoStore
from water_core.photo_windows import crop_survey
from water_core.surface_samples import SurfaceSamples
from water_core.survey import SURVEY_FILE, load_survey
from water_mvs.support.open_water import add_open_water_samples

_WORKER_LOCK = threading.Lock()  # One tile at a time: it uses all of its worker's threads.


def _set_thread_count(thread_count: int) -> None:
    import cv2
    import numba
    import torch
    from threadpoolctl import threadpool_limits

    for set_count in (numba.set_num_threads, threadpool_limits, torch.set_num_threads, cv2.setNumThreads):
        set_count(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]


@dataclass(frozen=True)
class TileTask:
    """Safe to call twice, even concurrently: a remote worker may still be on the tile when its run is resumed."""

    directory: Path
    prepared: Path
    tile: Tile
    options: TrainOptions
    inputs_digest: str
    release: str = field(default_factory=lambda: version("bathyfacto"))  # That of the process that submits the task.

    def __call__(self) -> None:
        self._check_environment()
        try:
            with _WORKER_LOCK, FileLock(self.directory / ".lock"):
                if not (self.directory / SURFACE_DIRECTORY).is_dir():
                    remove_staging_directories(self.directory)
                    samples, provenance = self._train_and_sample()
                    self._check_environment()
                    save_surface([samples], provenance, self.directory / SURFACE_DIRECTORY)
        except OSError as error:
            raise OutputError.from_os_error(self.directory, error) from error
        except BathyfactoError as error:  # A HostError is also a SystemExit, which would end the worker.
            raise BathyfactoError(error.error_source, error.cause, error.remedy) from None
        finally:
            gc.collect()  # The trainer's reference cycles would hold its memory during the next tile.
            psutil.heap_trim()

    def _check_environment(self) -> None:
        worker, run = f"the worker {get_worker().address}", self.directory.parents[1]
        if (release := version("bathyfacto")) != self.release:
            raise RunError(worker, f"has bathyfacto {release}, not {self.release}", "install the same on each")
        for path in (run / TILES_FILE, self.prepared / SURVEY_FILE):
            if not path.is_file():
                raise RunError(path, f"does not exist for {worker}", "mount it at the same path on every machine")
        if load_tiling(run).inputs != self.inputs_digest:
            raise RunError(run, "now holds another run", "repeat the command")

    def _train_and_sample(self) -> tuple[SurfaceSamples, SurfaceProvenance]:
        from bathyfacto.workflow.training import build_training_config, train_model

        _set_thread_count(get_worker().state.nthreads)
        config = build_training_config(self.prepared, self.directory, self.options, self.tile)
        try:
            pipeline = train_model(config)
        except BathyfactoError as error:
            if not isinstance(error.__cause__, NoSurfaceError):
                raise
            return self._sample_open_water()
        psutil.heap_trim()
        provenance = build_provenance(pipeline.model, config.method_name, config.max_num_iterations, self.inputs_digest)
        return pipeline.model.sample_surface(pipeline.datamanager), provenance

    def _sample_open_water(self) -> tuple[SurfaceSamples, SurfaceProvenance]:
        """Photos that match on no surface may still show water."""
        survey, photo_indices = crop_survey(load_survey(self.prepared), self.tile.box_m)
        assert survey.water is not None and survey.bounds is not None
        samples = concatenate_samples([])
        if photo_indices:
            store = PhotoStore.from_survey(survey, images, photo_indices)
            samples = add_open_water_samples(samples, store, survey.water, survey.bounds)
        return samples, SurfaceProvenance(survey, self.options.method, "cpu", 0, self.inputs_digest)
