"""The scene's Gaussians, in the local frame in metres."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

TRAINED_FIELDS = ("means", "scales", "quats", "opacities", "opponent_colours")
_CHROMA = 0.25
_SRGB_FROM_OPPONENT = torch.tensor([[1, _CHROMA, 0], [1, -_CHROMA / 2, -_CHROMA / 2], [1, 0, _CHROMA]])
"""One grey and two chroma axes. Cameras blur chroma and water attenuates it, so a step changes it less than grey."""


def to_opponent_colours(srgb: Float[Tensor, "3 n"]) -> Float[Tensor, "3 n"]:
    return torch.linalg.solve(_SRGB_FROM_OPPONENT, srgb).contiguous()


class Gaussians(NamedTuple):
    means: Float[Tensor, "3 n"]
    scales: Float[Tensor, "3 n"]
    """Logarithms of the standard deviations. The third axis is the surface's normal."""
    quats: Float[Tensor, "4 n"]
    """w, x, y, z, not normalised."""
    opacities: Float[Tensor, "1 n"]
    """Logits."""
    opponent_colours: Float[Tensor, "3 n"]
    is_floodable: Float[Tensor, "1 n"]
    """0 for a Gaussian that is dry even below the water level, and otherwise 1."""
    max_log_scales: Float[Tensor, "1 n"]
    """The limit on `scales`. A large, faint Gaussian is sorted in front of surfaces that it lies behind."""
    normal_step_scale: Float[Tensor, "1 n"]
    """Of steps along the normal relative to tangential ones. Sorting by centres pushes a free surface inwards."""

    def select_rows(self, indices: Int[Tensor, " m"]) -> Gaussians:
        return Gaussians(*[values.gather(1, indices.expand(len(values), -1)) for values in self])

    def compute_srgb(self) -> Float[Tensor, "3 n"]:
        """The surface's own colour, without the water."""
        return _SRGB_FROM_OPPONENT.to(self.means.device) @ self.opponent_colours

    def compute_axes(self) -> Float[Tensor, "3 3 n"]:
        """Unit vectors, indexed by axis and then by component."""
        w, x, y, z = self.quats * (self.quats.square().sum(0) / 2).rsqrt()
        xx, yy, zz, xy, xz, yz, wx, wy, wz = x * x, y * y, z * z, x * y, x * z, y * z, w * x, w * y, w * z
        entries = [1 - yy - zz, xy + wz, xz - wy, xy - wz, 1 - xx - zz, yz + wx, xz + wy, yz - wx, 1 - xx - yy]
        return torch.stack(entries).unflatten(0, (3, 3))


class GaussianParameters(nn.ParameterDict):
    def get_gaussians(self) -> Gaussians:
        return Gaussians._make(self[name] for name in Gaussians._fields)

    def set_gaussians(self, gaussians: Gaussians, device: torch.device) -> None:
        for name, values in gaussians._asdict().items():
            self[name] = nn.Parameter(values.to(device), requires_grad=name in TRAINED_FIELDS)

    def allocate_gaussians(self, count: int, device: torch.device) -> None:
        self.set_gaussians(Gaussians._make(torch.zeros(rows, count) for rows in (3, 3, 4, 1, 3, 1, 1, 1)), device)
