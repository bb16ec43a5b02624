"""A run's samples and their provenance, stored on disk so that an export need not cast the rays again."""

import shutil
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from exports.pieces import UNBOUNDED_BOX, Piece, PieceSummary, read_samples_in_box, to_pieces
from water_core.arrays import Float64
from water_core.errors import RunError
from water_core.files import write_atomically
from water_core.optics import Optics
from water_core.records import RecordFormat, read_record, write_record
from water_core.surface_samples import SurfaceSamples
from water_core.survey import Survey, migrate_prose_to_enums

_FORMAT = RecordFormat("bathyfacto surface", 4, {3: lambda content: migrate_prose_to_enums(content["survey"])})
_RECORD_FILE, _PIECE_FILE = "surface.json", "piece-{:04}.npz"


@dataclass(frozen=True)
class SurfaceProvenance:
    survey: Survey
    """With the water that refracted the rays."""
    method: str
    device: str
    steps: int
    checkpoint: str
    """A digest of the checkpoint that was sampled."""
    optics: Optics | None = None
    tiles: int = 1
    seam_m: tuple[float, float] | None = None
    """The median and 95th percentile of the height offsets between tiles at the seams, before blending."""


@dataclass(frozen=True)
class Surface:
    pieces: tuple[Piece, ...]
    provenance: SurfaceProvenance

    def read_samples(self, box_m: Float64 = UNBOUNDED_BOX) -> SurfaceSamples:
        return read_samples_in_box(self.pieces, box_m)


@dataclass(frozen=True)
class _SurfaceRecord(SurfaceProvenance):
    pieces: tuple[PieceSummary, ...] | None = None
    """None before version 3, when all samples were in one file."""


def _read_samples(path: Path) -> SurfaceSamples:
    try:
        with np.load(path) as arrays:
            return SurfaceSamples._make(arrays[name] for name in SurfaceSamples._fields)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        remedy = f"delete {path.parent} and export again; for a tiled run, delete report.json too and run it again"
        raise RunError(path, f"cannot be read ({error})", remedy) from error


def _open_pieces(directory: Path, summaries: Iterable[PieceSummary]) -> tuple[Piece, ...]:
    return tuple(Piece(s, partial(_read_samples, directory / _PIECE_FILE.format(n))) for n, s in enumerate(summaries))


def save_surface(pieces: Iterable[SurfaceSamples], provenance: SurfaceProvenance, directory: Path) -> Surface:
    """`pieces` are disjoint rectangles of the local frame, and may be empty. Only one is in memory at a time."""
    summaries: list[PieceSummary] = []
    with write_atomically(directory) as staged_path:
        staged_path.mkdir()
        for samples in pieces:
            if len(samples.wet):
                np.savez(staged_path / _PIECE_FILE.format(len(summaries)), **samples._asdict())
                summaries.append(PieceSummary.from_samples(samples))
        write_record(staged_path / _RECORD_FILE, _FORMAT, vars(provenance) | {"pieces": summaries})
        shutil.rmtree(directory, ignore_errors=True)  # An interrupted attempt may have left it.
    return Surface(_open_pieces(directory, summaries), provenance)


def load_surface(directory: Path, checkpoint: str | None = None) -> Surface | None:
    """None if `directory` does not exist, or if `checkpoint` is given and differs from the stored digest."""
    if not directory.is_dir():
        return None
    record = read_record(directory / _RECORD_FILE, _FORMAT, _SurfaceRecord)
    if checkpoint not in (None, record.checkpoint):
        return None
    provenance = SurfaceProvenance(**{name: value for name, value in vars(record).items() if name != "pieces"})
    if record.pieces is None:
        return Surface(to_pieces(_read_samples(directory / "samples.npz")), provenance)
    return Surface(_open_pieces(directory, record.pieces), provenance)
