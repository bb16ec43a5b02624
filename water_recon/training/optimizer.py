"""AdamW as in both papers, or Muon (Jordan et al. 2024) for the hidden matrices of a new network."""

from math import cos, pi

import torch
from torch import Tensor, nn

from water_recon.devices import has_native_bfloat16
from water_recon.training.settings import Settings

_WEIGHT_DECAY, _WARM_UP, _MIN_RATE = 0.05, 0.05, 1e-8
_HEADS = "camera_head", "depth_head", "point_head", "dense_head", "restorer", "water_head"


def compute_learning_rate(peak_rate: float, step: int, step_count: int) -> float:
    """Linear warm-up over the fraction `_WARM_UP` of the steps, then cosine decay."""
    progress = (step + 0.5) / step_count
    decay = (1 + cos(pi * (progress - _WARM_UP) / (1 - _WARM_UP))) / 2
    return _MIN_RATE + (peak_rate - _MIN_RATE) * (progress / _WARM_UP if progress < _WARM_UP else decay)


def orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Bring the singular values of [n, rows, columns] near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise_matrices(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if has_native_bfloat16(x.device) else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Unlike PyTorch's, it accepts convolutions and batches matrices. Its updates are about as large as AdamW's."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights_by_shape: dict[torch.Size, list] = {}
            for weight in group["params"]:
                if weight.grad is not None:
                    weights_by_shape.setdefault(weight.shape, []).append(weight)
                    self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.1)
            for weights in weights_by_shape.values():
                nesterov = torch.stack([w.grad.lerp(self.state[w]["momentum"], 0.9).flatten(1) for w in weights])
                for weight, update in zip(weights, orthogonalise_matrices(nesterov), strict=True):
                    weight.mul_(1 - group["lr"] * _WEIGHT_DECAY)
                    weight.sub_(update.reshape(weight.shape), alpha=0.2 * group["lr"] * max(update.shape) ** 0.5)


class Optimizer:
    """The backbone and the heads have separate learning rates, and each has its gradient clipped separately."""

    def __init__(self, network: nn.Module, settings: Settings) -> None:
        self.clipping_groups: dict[str, list[nn.Parameter]] = {}
        adam_groups: dict[float, dict] = {}
        muon_groups: dict[float, dict] = {}
        for name, weight in network.named_parameters():
            module = prefix if (prefix := name.partition(".")[0]) in _HEADS else "backbone"
            self.clipping_groups.setdefault(module, []).append(weight)
            peak_rate = settings.backbone_rate if module == "backbone" else settings.head_rate
            if settings.muon and "pose_branch.fc2" in name:
                peak_rate /= 10  # Otherwise each step would perturb Wat3R's poses by more than they differ.
            is_hidden_matrix = weight.ndim in (2, 4) and min(weight.shape[:2]) >= 16
            groups = muon_groups if settings.muon and is_hidden_matrix else adam_groups
            groups.setdefault(peak_rate, {"params": [], "peak_rate": peak_rate})["params"].append(weight)
        adam = torch.optim.AdamW(adam_groups.values(), weight_decay=_WEIGHT_DECAY, fused=True)
        self.optimizers = [adam, Muon(muon_groups.values(), {"lr": 0.0})] if settings.muon else [adam]

    def apply_gradients(self, step: int, step_count: int, rate_factor: float) -> bool:
        """Return False, and leave the weights unchanged, if a gradient is not finite."""
        norms = torch.stack([nn.utils.clip_grad_norm_(group, 1.0).cpu() for group in self.clipping_groups.values()])
        is_finite = bool(norms.isfinite().all())
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = compute_learning_rate(rate_factor * group["peak_rate"], step, step_count)
            if is_finite:
                optimizer.step()
            optimizer.zero_grad()
        return is_finite

    def get_state(self) -> dict[str, Tensor]:
        return {
            f"optimizer.{optimizer_index}.{parameter_index}.{name}": value
            for optimizer_index, optimizer in enumerate(self.optimizers)
            for parameter_index, state in optimizer.state_dict()["state"].items()
            for name, value in state.items()
        }

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        for optimizer_index, optimizer in enumerate(self.optimizers):
            state_dict = optimizer.state_dict()
            for key, value in tensors.items():
                if key.startswith(f"optimizer.{optimizer_index}."):
                    *_, parameter_index, name = key.split(".")
                    state_dict["state"].setdefault(int(parameter_index), {})[name] = value.clone()
            optimizer.load_state_dict(state_dict)
