"""The view-dependent part of a photo's colour, in a few explicit parameters.

The surface's own colour is view-independent, so it cannot absorb an error in the shape.
"""

import torch
from torch import Tensor, nn

from water_core.optics import apply_water_optics, compute_fresnel_reflectance, decode_srgb, encode_srgb
from water_core.refraction import KinkedRays


class Appearance(nn.Module):
    def __init__(self, camera_count: int, refractive_index: float) -> None:
        super().__init__()
        self.refractive_index = refractive_index
        self.log_gain = nn.Parameter(torch.zeros(3, camera_count))
        self.log_extinction_per_m = nn.Parameter(torch.full((3,), -2.0))
        self.veiling_light = nn.Parameter(torch.full((3,), 0.1))
        self.sky = nn.Parameter(torch.full((3,), 0.5))

    def forward(self, nadir_rgb: Tensor, rays: KinkedRays, distance_m: Tensor, cameras: Tensor | None) -> Tensor:
        """From the sRGB [rays, 3] seen from straight above to that seen along `rays`. The others are [rays, 1]."""
        cos_air, cos_water = -rays.air_directions[:, 2:], -rays.water_directions[:, 2:]
        water_path_m, extinction = rays.get_water_path(distance_m), self.log_extinction_per_m.exp()
        excess_path_m = water_path_m * (1 - cos_water)
        light = apply_water_optics(decode_srgb(nadir_rgb), excess_path_m, extinction, extinction, self.veiling_light)
        fresnel = compute_fresnel_reflectance(cos_air.clamp(min=1e-3), cos_water.clamp(min=1e-3), self.refractive_index)
        excess_reflectance = fresnel - compute_fresnel_reflectance(1.0, 1.0, self.refractive_index)
        light = light + (self.sky - light) * (excess_reflectance * (water_path_m > 0))
        if cameras is not None:
            gains = (self.log_gain - self.log_gain.mean(1, keepdim=True)).exp()
            light = light * gains.index_select(1, cameras[:, 0]).T
        return encode_srgb(light)
