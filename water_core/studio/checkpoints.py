"""Finding and reading checkpoints without running code from them."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from water_core.errors import RunError


def allow_numpy_scalars() -> None:
    """Nerfstudio's schedulers store NumPy floats, which torch's safe loader rejects unless they are allowed."""
    scalar: Any = np.float64(0).__reduce__()[0]
    aliases = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    torch.serialization.add_safe_globals([*aliases, np.dtype, type(np.dtype(np.float64))])


def get_checkpoint_path(directory: Path, step: int) -> Path:
    return directory / f"step-{step:09d}.ckpt"


def list_checkpoints(directory: Path) -> list[Path]:
    """Oldest first. Other files in the directory are ignored."""
    return sorted(path for path in directory.glob("step-*.ckpt") if re.fullmatch(r"step-\d{9}", path.stem))


def find_newest_checkpoint(directory: Path) -> Path:
    if not (paths := list_checkpoints(directory)):
        raise RunError(directory, "holds no checkpoint", "train until the first one is saved")
    return paths[-1]


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load onto the CPU, whichever device it was trained on."""
    allow_numpy_scalars()
    remedy = "use a checkpoint that this run saved, or train again"
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, KeyError, IndexError, ValueError, pickle.UnpicklingError) as error:
        raise RunError(path, "is missing, truncated or not a checkpoint", remedy) from error
    if not isinstance(state, dict) or not {"step", "pipeline", "optimizers"} <= state.keys():
        raise RunError(path, "is not a Nerfstudio checkpoint", remedy)
    return state
