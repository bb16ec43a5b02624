"""Between training steps: constrain the Gaussians' steps and shapes, and split and prune them."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from water_splat.gaussians import GaussianParameters, Gaussians

_MIN_OPACITY, _MIN_SPLIT_SIGMA_PX = 0.05, 1.0
_SPLIT_OFFSET, _SPLIT_SCALE = 0.6, 0.75
"""The halves lie this many standard deviations to either side, and are scaled by this factor along that axis."""
_ROUND_COUNT, _DENSIFY_FRACTION = 8, 0.6
"""The rounds of splitting and pruning, and the first fraction of the run that they span."""
_SPARSE_SPLIT_RATE = 0.2


@torch.no_grad()
def split_and_prune(gaussians: Gaussians, scores: Float[Tensor, " n"], split_count: int) -> tuple[Gaussians, Tensor]:
    """The new Gaussians, and the index of each one's parent. Halves stay adjacent, for memory locality."""
    child_counts = (gaussians.opacities[0].sigmoid() > _MIN_OPACITY).long()
    highest = (scores * child_counts).topk(min(split_count, len(scores)), sorted=False)
    child_counts[highest.indices[highest.values > 0]] = 2
    parents = torch.repeat_interleave(child_counts)
    children, half_indices = gaussians.select_rows(parents), (child_counts[parents] == 2).nonzero()[:, 0]
    halves = children.select_rows(half_indices)
    is_major_axis = torch.nn.functional.one_hot(halves.scales.max(0).indices, 3).T
    major_axes_m = (halves.compute_axes() * (halves.scales.exp() * is_major_axis)[:, None]).sum(0)
    signs = 1 - 2 * (torch.arange(len(half_indices), device=parents.device) % 2)
    children.means[:, half_indices] += _SPLIT_OFFSET * signs * major_axes_m
    children.scales[:, half_indices] += is_major_axis * torch.tensor(_SPLIT_SCALE).log()
    return children, parents


class DensificationStrategy:
    """`optimizers` are keyed by field. `growth` is the ratio of the final to the initial number of Gaussians."""

    last_render: tuple[Tensor, Tensor, Callable[[], Tensor]]
    """The indices of the visible Gaussians, their conics, and `Raster.get_absolute_gradients`."""

    def __init__(
        self, parameters: GaussianParameters, optimizers: dict, growth: float, steps: int, photos: int, max_pixels: int
    ) -> None:
        self._parameters, self._optimizers = parameters, optimizers
        self._end_step = _DENSIFY_FRACTION * steps
        self._interval = max(int(self._end_step / _ROUND_COUNT), photos)
        self._split_rate, self._max_pixel_count = growth ** (1 / _ROUND_COUNT) - 1, max_pixels
        self._bind_optimizers()

    @torch.no_grad()
    def _bind_optimizers(self) -> None:
        """To the current parameters, which seeding, loading and splitting all replace."""
        for name, optimizer in self._optimizers.items():
            bound = optimizer.param_groups[0]["params"]
            optimizer.state[self._parameters[name]] = optimizer.state.pop(bound[0], {})
            bound[0] = self._parameters[name]
        gaussians = self._gaussians = self._parameters.get_gaussians()
        self._sizes_m, self._normals = gaussians.scales[:2].mean(0).exp(), gaussians.compute_axes()[2].clone()
        self._gradient_sums = gaussians.means.new_zeros(2, len(self._sizes_m))
        """Each Gaussian's absolute image-space gradient, and its view count, since the last round."""

    def begin_step(self, step: int) -> None:
        self._previous_means = self._gaussians.means.detach().clone()

    @torch.no_grad()
    def end_step(self, step: int) -> None:
        means, scales = self._gaussians.means, self._gaussians.scales
        scales.clamp_(max=self._gaussians.max_log_scales)
        scales[2].clamp_(max=torch.minimum(scales[0], scales[1]))
        # Adam's steps all have one length. Scale each by its Gaussian's size, and damp it along the normal.
        means -= self._previous_means
        means.addcmul_(self._normals, (means * self._normals).sum(0) * (self._gaussians.normal_step_scale - 1))
        torch.addcmul(self._previous_means, means, self._sizes_m, out=means)
        if step < self._end_step:
            indices, (uu, uv, vv), get_absolute_gradients = self.last_render
            gradients = get_absolute_gradients().sum(0)
            # Splitting a Gaussian that is already as small as a pixel adds no detail.
            is_large = (uu + vv) / (uu * vv - uv.square()) > 2 * _MIN_SPLIT_SIGMA_PX**2
            self._gradient_sums.index_add_(1, indices, torch.stack([gradients * is_large, gradients.sign()]))
            if (step + 1) % self._interval == 0:
                self._densify_gaussians()

    def _densify_gaussians(self) -> None:
        scores = self._gradient_sums[0] / self._gradient_sums[1].clamp(min=1)
        # If matching found little, there are too few Gaussians to cover even one photo.
        is_sparse = self._split_rate and 2 * len(scores) < self._max_pixel_count
        split_count = round(len(scores) * (_SPARSE_SPLIT_RATE if is_sparse else self._split_rate))
        children, parents = split_and_prune(self._gaussians, scores, split_count)
        self._parameters.set_gaussians(children, parents.device)
        for optimizer in self._optimizers.values():
            for state in optimizer.state.values():
                state |= {moment: state[moment][:, parents].contiguous() for moment in ("exp_avg", "exp_avg_sq")}
        self._bind_optimizers()
