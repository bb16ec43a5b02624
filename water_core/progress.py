"""Progress reporting, and a thread-pool map that reports it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

type Progress = Callable[[str, int, int | None], None]
"""Called with a stage's name, its completed count, and its total count if that is known."""


def ignore_progress(stage: str, completed: int, total: int | None) -> None: ...


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    stage: str = "",
    progress: Progress = ignore_progress,
    max_workers: int = 64,
) -> Iterator[Result]:
    """Yield results in order, using numba's thread count up to `max_workers`. An error cancels the pending items."""
    import numba  # Deferred: it is slow to import, and the command-line help needs this module.

    progress(stage, 0, len(items))
    pool = ThreadPoolExecutor(min(numba.get_num_threads(), max_workers))
    try:
        for completed, result in enumerate(pool.map(function, items), 1):
            progress(stage, completed, len(items))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
