"""The initial network: a trained one, Pi3 with WAT3R's new modules, or a DINOv2 encoder with everything else new."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from water_core.errors import BathyfactoError
from water_recon.architecture import Architecture, Kind
from water_recon.nets.blocks import Block
from water_recon.nets.factory import build_meta_network, build_network
from water_recon.nets.pi3 import Wat3RXu
from water_recon.nets.wat3r import Wat3R
from water_recon.training.settings import make_small_architecture
from water_recon.weights import PI3_KEY, ModelConfig, read_model_config, read_tensors, require_tensors

TrainableNetwork = Wat3R | Wat3RXu
_DINO_KEY = "embeddings.position_embeddings"
_DINO_RENAMES = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    _DINO_KEY: "pos_embed",
    "embeddings.": "",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


def get_global_blocks(network: TrainableNetwork) -> list[Block]:
    blocks = network.aggregator.global_blocks if isinstance(network, Wat3R) else network.decoder[1::2]
    return list(blocks)  # type: ignore[arg-type]


def _rename_dino_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for key, value in tensors.items():
        if ".query." in key:
            value = torch.cat([tensors[key.replace("query", name)] for name in ("query", "key", "value")])
            key = key.replace("attention.attention.query", "attn.qkv")
        for hub_name, encoder_name in _DINO_RENAMES.items():
            key = key.replace(hub_name, encoder_name)
        renamed[key] = value
    return renamed


@torch.no_grad()
def initialize_network(arch: Architecture) -> TrainableNetwork:
    """Random weights, whose heads start near a neutral output: constant depth, identity poses and unchanged images."""
    network = build_network(arch)
    assert isinstance(network, TrainableNetwork)
    for name, parameter in network.named_parameters():
        if ".output_conv2.2." in name or name.startswith("restorer.last."):
            parameter.mul_(0.1 if name.endswith("weight") else 0)
    if isinstance(network, Wat3R):
        network.camera_head.pose_branch.fc2.weight.mul_(0.1)
        network.camera_head.pose_branch.fc2.bias.copy_(torch.tensor([0, 0, 0, 0, 0, 0, 1, 1, 1.2]) / 4)
    else:
        network.camera_head.fc_rot.bias.copy_(torch.eye(3).flatten())
        network.camera_head.fc_t.bias.zero_()
    # Equal queries and keys attend to similar patches; their shared bias, under the rotary embedding, to nearby ones.
    for block in get_global_blocks(network):
        block.attn.qkv.weight[arch.width : 2 * arch.width] = block.attn.qkv.weight[: arch.width]
        block.attn.qkv.bias.zero_()
        for norm in block.attn.q_norm, block.attn.k_norm:
            norm.get_parameter("bias").fill_(0.7)
    return network


def read_initial_config(path: Path, kind: Kind | None) -> ModelConfig:
    """The config of the network that `path` initializes. `kind` defaults to the checkpoint's."""
    tensors = read_tensors(path)
    if _DINO_KEY in tensors:
        return ModelConfig(make_small_architecture(kind or "wat3r"), trained=False)
    config = read_model_config(path, tensors)
    if config.architecture.kind == "pi3":
        taps = tuple(max(0, config.architecture.head_blocks - offset) for offset in (4, 3, 2, 1))
        config = ModelConfig(replace(config.architecture, kind="wat3r-xu", taps=taps), trained=False)  # type: ignore[arg-type]
    if kind not in (None, config.architecture.kind):
        remedy = "start wat3r from Wat3R or VGGT, wat3r-xu from Pi3, or either from facebook/dinov2-small"
        raise BathyfactoError(path, f"cannot initialize the recipe {kind}", remedy)
    return config


def load_initial_network(path: Path, config: ModelConfig, seed: int) -> TrainableNetwork:
    tensors = read_tensors(path)
    expected = build_meta_network(config.architecture, path.parent).state_dict()
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = initialize_network(config.architecture)
    if _DINO_KEY in tensors:
        initial = network.encoder.state_dict()
        tensors = {key: value for key, value in _rename_dino_tensors(tensors).items() if key in initial}
        tensors["register_tokens"] = initial["register_tokens"]
        require_tensors(path, tensors, {key: initial[key] for key in initial if key in tensors or key != "mask_token"})
        network.encoder.load_state_dict(tensors, strict=False)
        return network
    if PI3_KEY in tensors:
        tensors = {key: value for key, value in tensors.items() if not key.startswith(("conf_", "point_head."))}
        new_modules = "dense_head.", "restorer.", "water_head."
        tensors = {key: value for key, value in network.state_dict().items() if key.startswith(new_modules)} | tensors
    require_tensors(path, tensors, expected)
    network.load_state_dict(tensors)
    return network
