"""Which code runs where: numba kernels on a CPU, and compiled torch on any other device."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


def is_on_cpu(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


@cache
def compile_function(function: Callable[..., Any]) -> Any:
    """With dynamic shapes, also for parameters: each tile has its own sizes, and the number of Gaussians changes."""
    torch._dynamo.config.force_parameter_static_shapes = False
    return torch.compile(function, dynamic=True)


def compile_for_training(function: Callable[..., Any], like: Tensor) -> Any:
    """Compile if `like` is on a GPU and gradients are enabled: kernel launches dominate such a training step."""
    return compile_function(function) if torch.is_grad_enabled() and not is_on_cpu(like) else function
