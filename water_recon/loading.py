"""From a name or a path to a reconstructor that is ready to run."""

from pathlib import Path

import torch
from torch import nn

from water_core.errors import BathyfactoError
from water_recon.devices import has_native_bfloat16, retain_freed_memory, select_device
from water_recon.nets.factory import Network, build_meta_network
from water_recon.nets.wat3r import Wat3R
from water_recon.reconstructor import Reconstructor
from water_recon.weights import Announce, locate_weights, read_model_config, read_tensors, require_tensors


def _list_bfloat16_keys(network: Network) -> set[str]:
    """The tensors that autocast reads only as bfloat16, which can therefore be stored in half the memory."""
    return {
        f"{name}.weight"
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d | nn.ConvTranspose2d)
        and not f"{name}.".startswith(("camera_head.", "water_head.", "point_head.proj.", "conf_head."))
        and not name.endswith("output_conv2.2")
    }


def load_reconstructor(
    weights: str | Path, device: str | torch.device | None = None, announce: Announce = print, exact: bool = False
) -> Reconstructor:
    """`weights` is a model directory, a checkpoint file, or a name in `water_recon.weights.RELEASED`.

    `announce` receives the size and licence of a download before it starts. `exact` disables bfloat16.
    """
    path = locate_weights(weights, announce)
    device = select_device(device)
    tensors = read_tensors(path)
    config = read_model_config(path, tensors)
    if not config.trained:
        raise BathyfactoError(path.parent, "has parts that were never trained", "train it with `bathyfacto adapt`")
    if device.type == "cpu":
        retain_freed_memory()
    network = build_meta_network(config.architecture, path.parent)
    require_tensors(path, tensors, network.state_dict())
    if isinstance(network, Wat3R):
        del network.point_head
    use_bfloat16 = has_native_bfloat16(device) and not exact
    bfloat16_keys = _list_bfloat16_keys(network) if use_bfloat16 else set()
    dtypes = {key: torch.bfloat16 if key in bfloat16_keys else torch.float32 for key in network.state_dict()}
    network.load_state_dict({key: tensors[key].to(device, dtypes[key], copy=True) for key in dtypes}, assign=True)
    return Reconstructor(network.eval().requires_grad_(False), device, use_bfloat16, config.restores)
