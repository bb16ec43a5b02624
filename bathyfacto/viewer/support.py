"""Checking the model's surface against the photos, as an export does, while the viewer runs."""

import threading
from contextlib import AbstractContextManager, nullcontext

import numba
from nerfstudio.viewer.viewer import Viewer

from bathyfacto.viewer.surface import SupportedSurface
from water_core.progress import Progress


class SupportChecker:
    def __init__(self, viewer: Viewer, saved: SupportedSurface | None, progress: Progress) -> None:
        """`saved` is a finished run's result."""
        self._viewer, self._progress, self._lock = viewer, progress, threading.Lock()
        self.surface = saved

    def get_kernel_lock(self) -> AbstractContextManager:
        """Blocks training and frames under numba's fallback thread pool, which aborts if two threads use it."""
        numba.get_num_threads()  # Selects the pool.
        return self._viewer.train_lock if numba.threading_layer() == "workqueue" else nullcontext()

    def get_surface(self, force_recompute: bool = False) -> SupportedSurface:
        """Compute it if there is none, or if `force_recompute` and training has advanced. Training waits meanwhile."""
        viewer, model = self._viewer, self._viewer.pipeline.model
        with self._lock:
            if self.surface is None or (force_recompute and self.surface.steps != viewer.step + 1):
                with viewer.train_lock if viewer.trainer else self.get_kernel_lock():
                    self._progress("Exporting", 0, None)
                    samples = model.sample_surface(viewer.pipeline.datamanager, self._progress)
                    steps = viewer.step + 1
                self.surface = SupportedSurface(samples, model.modelled_survey, steps)
            return self.surface
