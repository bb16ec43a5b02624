"""Locating, reading and writing weights. No code in a file is ever executed."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from water_core.errors import BathyfactoError
from water_core.files import write_atomically
from water_core.records import RecordFormat, read_record, write_record
from water_recon.architecture import FULL_SIZE, Architecture

type Announce = Callable[[str], None]
FORMAT = RecordFormat("bathyfacto-model", 1)
TENSORS_FILE, CONFIG_FILE = "model.safetensors", "config.json"
PI3_KEY = "conf_head.proj.weight"
"""A tensor that only Pi3 has."""
_NON_COMMERCIAL = "CC BY-NC 4.0, which forbids commercial use"
_WAT3R_TERMS = "its authors' repository is under Apache-2.0, but it was tuned from VGGT-1B"
RELEASED = {
    "lsxi77777/Wat3R": ("4.8 GB", f"{_WAT3R_TERMS}, which is under {_NON_COMMERCIAL}"),
    "facebook/VGGT-1B": ("5 GB", _NON_COMMERCIAL),
    "yyfz233/Pi3": ("3.8 GB", _NON_COMMERCIAL),
    "facebook/dinov2-small": ("88 MB", "Apache-2.0"),
}
"""The size and licence of each model that may be downloaded from the Hugging Face Hub."""
WEIGHTS_REMEDY = (
    "name lsxi77777/Wat3R, facebook/VGGT-1B or yyfz233/Pi3 to download it, or give a checkpoint file, "
    "or a model that `bathyfacto adapt` wrote"
)


@dataclass(frozen=True)
class ModelConfig:
    architecture: Architecture
    trained: bool
    """Whether every module that predicts geometry has had supervised training."""
    restores: bool = False
    """Whether the restorer and the water head are trained."""


def locate_weights(weights: str | Path, announce: Announce) -> Path:
    """Resolve a path or a released model's name to a tensor file, downloading it if necessary."""
    path = Path(weights).expanduser()
    for candidate in path, path / TENSORS_FILE, path / "model" / TENSORS_FILE, path / "model.pt":
        if candidate.is_file():
            return candidate
    if path.is_dir():
        raise BathyfactoError(path, f"contains no {TENSORS_FILE}", WEIGHTS_REMEDY)
    if (name := Path(weights).as_posix()) not in RELEASED:
        raise BathyfactoError(weights, "is not a file, directory or released model", WEIGHTS_REMEDY)
    size, licence = RELEASED[name]
    if isinstance(cached_path := try_to_load_from_cache(name, TENSORS_FILE), str):
        announce(f"Using {name}. Licence: {licence}.")
        return Path(cached_path)
    announce(f"Downloading {name} (about {size}) from huggingface.co. Licence: {licence}.")
    try:
        return Path(hf_hub_download(name, TENSORS_FILE))
    except Exception as error:  # The hub's client propagates the exceptions of several transports.
        remedy = f"fetch {TENSORS_FILE} from https://huggingface.co/{name} another way, and give its path"
        raise BathyfactoError(name, f"cannot be downloaded ({type(error).__name__})", remedy) from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Memory-map the file's tensors. From a Wat3R training checkpoint, return the student's."""
    try:
        is_safetensors = path.suffix == ".safetensors"
        content: object = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        cause = "is not a file of plain tensors, and no pickled code is run"
        raise BathyfactoError(path, cause, "give the weights as .safetensors") from error
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        raise BathyfactoError(path, "is truncated, or contains no weights", "download or copy it again") from error
    if isinstance(content, Mapping) and isinstance(content.get("model"), Mapping):
        content = content["model"]
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise BathyfactoError(path, "is not a mapping of names to tensors", WEIGHTS_REMEDY)
    tensors = {str(key).removeprefix("module."): value for key, value in content.items()}
    return {key: value for key, value in tensors.items() if not key.startswith("track_head.")}


def read_model_config(path: Path, tensors: Mapping[str, Tensor]) -> ModelConfig:
    """Read the config beside an adapted model, or identify a released model by its tensors' names."""
    config_path = path.with_name(CONFIG_FILE)
    if path.name == TENSORS_FILE and config_path.is_file() and FORMAT.name.encode() in config_path.read_bytes():
        return read_record(config_path, FORMAT, ModelConfig)
    if PI3_KEY in tensors or "aggregator.camera_token" in tensors:
        return ModelConfig(FULL_SIZE["pi3" if PI3_KEY in tensors else "wat3r"], trained=True)
    raise BathyfactoError(path, f"is not Wat3R, VGGT or Pi3, and has no bathyfacto {CONFIG_FILE}", WEIGHTS_REMEDY)


def require_tensors(path: Path, tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Raise unless `tensors` has exactly the keys and shapes of `expected`."""
    errors = [f"lacks {key}" for key in expected if key not in tensors]
    errors += [f"has an unknown {key}" for key in tensors if key not in expected]
    for key, value in expected.items():
        if tensors.get(key, value).shape != value.shape:
            errors.append(f"has {key} as {tuple(tensors[key].shape)}, not {tuple(value.shape)}")
    if errors:
        cause = errors[0] + (f" (and {len(errors) - 1} more mismatches)" if errors[1:] else "")
        raise BathyfactoError(path, cause, f"give a complete checkpoint; an adapted model needs its {CONFIG_FILE}")


def write_model(directory: Path, config: ModelConfig, tensors: Mapping[str, Tensor]) -> None:
    with write_atomically(directory) as staged:
        write_record(staged / CONFIG_FILE, FORMAT, config)
        save_file({key: value.detach().cpu().contiguous() for key, value in tensors.items()}, staged / TENSORS_FILE)
