"""One-line errors inside Nerfstudio's commands, which catch no exceptions."""

from collections.abc import Iterator
from contextlib import contextmanager

from water_core.errors import BathyfactoError


class HostError(BathyfactoError, SystemExit):
    """Python callers catch it as usual; uncaught, it prints its one line and exits with status 1."""

    def __init__(self, error: BathyfactoError) -> None:
        super().__init__(error.error_source, error.cause, error.remedy)
        self.code = f"error: {error}"


@contextmanager
def convert_to_host_errors() -> Iterator[None]:
    try:
        yield
    except BathyfactoError as error:
        raise HostError(error) from error
