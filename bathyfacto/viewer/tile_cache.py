"""A least-recently-used cache of a run's tiles, which are loaded in the background."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from bathyfacto.nerf.two_media import TwoMediaModel
from bathyfacto.viewer.surface import SupportedSurface
from water_core.arrays import Array, Float64

_MAX_REQUESTED, _MAX_CACHED = 6, 8


class LoadedTile(NamedTuple):
    core_m: Float64  # West and south, then east and north, [2, 2].
    model: TwoMediaModel
    surface: SupportedSurface


class TileCache:
    """Callers must hold the viewer's training lock."""

    def __init__(self, cores_m: Float64, load_tile: Callable[[int], LoadedTile]) -> None:
        """`cores_m` are [tiles, 2, 2], and `load_tile` takes an index into them."""
        self._cores_m, self._load_tile, self._executor = cores_m, load_tile, ThreadPoolExecutor(1)
        self._futures: OrderedDict[int, Future[LoadedTile]] = OrderedDict()
        self.on_loaded: Callable[[BaseException | None], None] = lambda error: None

    def is_near_cores(self, points_m: Float64, margin_m: float = 0.0) -> Array:
        """For local points [n, 3] and each tile, [n, tiles]."""
        xy_m = points_m[:, None, :2]
        return ((xy_m >= self._cores_m[:, 0] - margin_m) & (xy_m < self._cores_m[:, 1] + margin_m)).all(2)

    def request_tiles(self, indices: Iterable[int]) -> list[Future[LoadedTile]]:
        """Load the first `_MAX_REQUESTED` in order, and cancel other requests."""
        requested = list(map(int, indices))[:_MAX_REQUESTED]
        for index in requested:
            if index not in self._futures:
                self._futures[index] = self._executor.submit(self._load_tile, index)
                self._futures[index].add_done_callback(self._notify_loaded)
            self._futures.move_to_end(index)
        for index, future in list(self._futures.items()):
            if index not in requested and (future.cancel() or len(self._futures) > _MAX_CACHED):
                del self._futures[index]
        return [self._futures[index] for index in requested]

    def _notify_loaded(self, future: Future[LoadedTile]) -> None:
        if not future.cancelled():
            self.on_loaded(future.exception())

    def get_loaded_tiles(self) -> list[LoadedTile]:
        return [future.result() for future in self._futures.values() if future.done() and not future.exception()]
