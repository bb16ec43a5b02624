"""Progress on standard error, and results on standard output. Messages pass through `format_flags`."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console

from water_core.progress import Progress

_CONSOLE = Console(stderr=True)


def format_flags(message: object) -> str:
    """Replace option fields in backticks, such as `water_level` or `viewpoint=air`, by their command-line flags."""
    pattern = r"`([a-z][a-z0-9_]*)(?:=([^`]+))?`"
    return re.sub(pattern, lambda match: f"--{match[1].replace('_', '-')} {match[2] or ''}".rstrip(), str(message))


def print_notice(notice: object) -> None:
    """Above the progress bars if there are any, and otherwise with the results."""
    console = _CONSOLE if _CONSOLE.is_terminal else Console()
    console.print(f"{format_flags(notice)}.", markup=False, highlight=False, soft_wrap=True)


def print_to_stderr(message: object) -> None:
    print(format_flags(message), file=sys.stderr)


@contextmanager
def show_progress_bars() -> Iterator[Progress]:
    """One bar for each stage, with elapsed and remaining time. A log file gets one line for each stage."""
    columns = *rich.progress.Progress.get_default_columns(), rich.progress.TimeElapsedColumn()
    bars = rich.progress.Progress(*columns, console=_CONSOLE, disable=not _CONSOLE.is_terminal, redirect_stdout=False)
    task_ids = {}

    def update_progress(stage: str, completed: int, total: int | None) -> None:
        if stage not in task_ids:
            for task_id in bars.task_ids:
                bars.update(task_id, total=1, completed=1)
            task_ids[stage] = bars.add_task(stage, total=total)
            if not _CONSOLE.is_terminal:
                _CONSOLE.print(f"{stage}...")
        bars.update(task_ids[stage], completed=completed)

    with bars:
        yield update_progress


def print_rows(rows: dict[str, str], notes: tuple[str, ...] = ()) -> None:
    width = max(map(len, rows))
    for line in (*(f"{name:<{width}}  {value}" for name, value in rows.items()), *notes):
        print(format_flags(line))
