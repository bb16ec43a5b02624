"""Errors that a user can correct. Each reads as one line: source, cause, remedy.

A message names an option by its field in backticks, such as `water_level`. The command line prints its flag instead.
"""

from pathlib import Path
from typing import Self


class BathyfactoError(Exception):
    """Commands print it without a traceback. `error_source` is the file or option at fault."""

    def __init__(self, error_source: Path | str, cause: str, remedy: str) -> None:
        super().__init__(error_source, cause, remedy)
        self.error_source, self.cause, self.remedy = error_source, cause, remedy

    def __str__(self) -> str:
        return " ".join(f"{self.error_source}: {self.cause}; {self.remedy}.".splitlines())


class SurveyError(BathyfactoError):
    """A survey's files or settings cannot be used."""


class RunError(BathyfactoError):
    """A training run cannot be resumed, opened or exported."""


class NoSurfaceError(RunError):
    """The photos show no ground in a model's box."""


class OutputError(BathyfactoError):
    """A result cannot be written at the requested path."""

    @classmethod
    def from_os_error(cls, path: Path, error: OSError) -> Self:
        cause = f"cannot be written ({error.strerror or error})"
        return cls(path, cause, "check the path, its permissions and the free space")
