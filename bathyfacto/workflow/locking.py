"""Locking the output directory of a long job, so that only the same request can resume it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from water_core.errors import OutputError
from water_core.files import remove_staging_directories
from water_core.records import RecordFormat, read_record, write_record

_REQUEST_FILE, _FORMAT = "request.json", RecordFormat("bathyfacto request", 3)


@dataclass(frozen=True)
class _Request:
    digest: str
    cameras: str = ""  # A digest of the camera files in subdirectories. Empty in version 1.
    media: str = ""  # A digest of the photos, masks and depth maps. Empty before version 3.

    def is_resumable_by(self, other: _Request) -> bool:
        return all(stored in ("", new) for stored, new in zip(astuple(self), astuple(other), strict=True))


@contextmanager
def lock_output_directory(
    output: Path, digest: str, last_output_name: str, finished_remedy: str, cameras: str = "", media: str = ""
) -> Iterator[None]:
    """Lock a directory that is empty, or holds an unfinished job with the same digests."""
    is_new, request = not output.exists(), _Request(digest, cameras, media)
    names = {path.name for path in output.glob("[!.]*")}
    if last_output_name in names:
        raise OutputError(output, "already holds a finished run", finished_remedy)
    if names and _REQUEST_FILE not in names:
        raise OutputError(output, "is not empty", "choose a new directory")
    stored = read_record(output / _REQUEST_FILE, _FORMAT, _Request) if len(names) > 1 else None
    if stored and not stored.is_resumable_by(request):
        raise OutputError(output, "holds an unfinished run with other inputs or options", "choose a new directory")
    lock = FileLock(output / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise OutputError(output, "another run is working in it", "wait for it, or choose a new directory") from error
    except OSError as error:
        raise OutputError.from_os_error(output, error) from error
    try:
        remove_staging_directories(output)
        write_record(output / _REQUEST_FILE, _FORMAT, request)
        yield
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)
        if [path.name for path in output.iterdir()] == [_REQUEST_FILE]:  # The input was rejected.
            (output / _REQUEST_FILE).unlink()
            if is_new:
                output.rmdir()
