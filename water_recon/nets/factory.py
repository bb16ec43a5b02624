"""From an `Architecture` to its network."""

from pathlib import Path

import torch

from water_core.errors import BathyfactoError
from water_recon.architecture import Architecture
from water_recon.nets.pi3 import Pi3, Wat3RXu
from water_recon.nets.wat3r import Wat3R

type Network = Wat3R | Pi3 | Wat3RXu
_NETWORK_CLASSES: dict[str, type[Network]] = {"wat3r": Wat3R, "pi3": Pi3, "wat3r-xu": Wat3RXu}


def build_network(arch: Architecture) -> Network:
    return _NETWORK_CLASSES[arch.kind](arch)


def build_meta_network(arch: Architecture, error_source: Path) -> Network:
    """Shapes only: it allocates no memory, whatever dimensions a stored `arch` claims."""
    if not arch.is_valid:
        raise BathyfactoError(error_source, "has a config with invalid dimensions", "restore its config.json")
    with torch.device("meta"):
        return build_network(arch)
