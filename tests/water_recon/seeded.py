"""Small networks, with reproducible weights seeded by each tensor's name."""

import zlib
from dataclasses import replace
from math import prod

import numpy as np
import torch

from water_recon.architecture import Architecture
from water_recon.nets.factory import build_network

GOLDEN_ARCHITECTURE = Architecture("wat3r", 64, 2, 2, 4, 64, 2, dense_widths=(16, 32, 64, 64), dense_fused=32)


def make_tiny_architecture(kind):
    arch = replace(
        GOLDEN_ARCHITECTURE, kind=kind, encoder_width=32, width=16, rounds=2, head_blocks=2, taps=(0, 0, 1, 1)
    )
    return replace(
        arch, dense_widths=(8,) * 4, dense_fused=8, dense_hidden=8, restorer_widths=(8,) * 5, long_side=56, window=4
    )


def make_seeded_tensor(key, shape):
    values = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(tuple(shape))
    if key.endswith(".weight"):
        values = 1 + 0.1 * values if len(shape) == 1 else values / prod(shape[1:]) ** 0.5
    elif key.endswith(".gamma"):
        values = 0.2 + 0.05 * values
    else:
        values = (0.1 if key.endswith(".bias") else 0.5) * values
    return torch.from_numpy(values).float()


def build_seeded_network(arch):
    network = build_network(arch).eval()
    network.load_state_dict(
        {key: make_seeded_tensor(key, parameter.shape) for key, parameter in network.named_parameters()}, strict=False
    )
    return network
