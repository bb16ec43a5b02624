"""Atomic writes of files and directories."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from water_core.errors import OutputError

_STAGING_PREFIX = ".unfinished-"


def require_new_directory(directory: Path) -> None:
    """An existing directory is accepted if it is empty."""
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise OutputError(directory, "already exists", "choose a new directory")


@contextmanager
def write_atomically(target: Path, scratch_directory: Path | None = None) -> Iterator[Path]:
    """Yield a staging path for a file or directory, which is renamed to `target` if the block succeeds.

    `scratch_directory` must be on the target's file system. It defaults to the target's parent.
    """
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        parent = scratch_directory or target.parent
        with TemporaryDirectory(prefix=_STAGING_PREFIX, dir=parent, ignore_cleanup_errors=True) as staging_name:
            yield (staged_path := parent / Path(staging_name).name / target.name)
            if staged_path.is_file():
                with staged_path.open("rb+") as staged_file:
                    os.fsync(staged_file.fileno())
            staged_path.replace(target)
    except OSError as error:
        raise OutputError.from_os_error(target, error) from error


def remove_staging_directories(directory: Path) -> None:
    """Delete what `write_atomically` left behind in a process that was killed."""
    for staging_directory in directory.glob(f"{_STAGING_PREFIX}*"):
        shutil.rmtree(staging_directory)
