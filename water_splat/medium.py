"""The image formation from a surface's own colour to a photo's pixel, in a few explicit parameters. Light is linear.

The Gaussians' colours are view-independent, so they can absorb neither the water nor an error in the shape.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from water_core.optics import Optics, apply_water_optics
from water_splat.views import View, ViewGeometry, compute_norms


def _evaluate_beam(terms: Float[Tensor, " 3"], directions: Float[Tensor, "3 n"]) -> Float[Tensor, " n"]:
    """Log brightness, with terms in x, y and x² + y² of the unit directions in the camera frame."""
    return terms[0] * directions[0] + terms[1] * directions[1] + terms[2] * (1 - directions[2] * directions[2])


class Medium(nn.Module):
    """`typical_range_m` sets only the initial values and the lamp's unit of length."""

    def __init__(self, camera_count: int, typical_range_m: float, is_enabled: bool, is_aerial: bool) -> None:
        super().__init__()
        self.typical_range_m, self.is_enabled = typical_range_m, is_enabled
        self.open_water_path_m = 1e5 * typical_range_m
        self.has_lamp = self.is_measured = False
        self.brightness = 1.0
        """Multiplies the Gaussians' colours, so that they stay below 1 however much the water dims the photos."""
        initial = torch.full((3, 1), 0.5 / typical_range_m).log()
        self.log_attenuation_per_m = nn.Parameter(initial)
        # From the air, the range of the bed varies too little to separate the two coefficients.
        self.log_backscatter_per_m = self.log_attenuation_per_m if is_aerial else nn.Parameter(initial.clone())
        self.log_veiling_light = nn.Parameter(torch.full((3, 1), -2.0))
        self.veil_slopes = nn.Parameter(torch.zeros(3, 3))
        """The gradient of `log_veiling_light` by the view direction: it is brighter upwards and towards the sun."""
        self.sky = nn.Parameter(torch.full((3, 1), 0.5))
        self.vignetting = nn.Parameter(torch.zeros(()))
        self.log_gains = nn.Parameter(torch.zeros(3, camera_count))
        """Exposure and white balance."""
        self.lamp_offset = nn.Parameter(torch.zeros(2, 1))
        """To the right of the camera and below it, in tenths of the typical range."""
        self.lamp_beam = nn.Parameter(torch.zeros(3))
        self.lamp_backscatter = nn.Parameter(torch.zeros(3))
        """The beam terms of the veiling light that the lamp causes."""
        self.log_daylight = nn.Parameter(torch.zeros(3, 1))
        """Relative to the lamp, which is assumed white, on its axis at the typical range in clear water."""
        self.roughness = nn.Parameter(torch.tensor(0.3))
        """Relief finer than the normals resolve keeps a surface lit as it turns away from the lamp."""
        self.daylight_slopes = nn.Parameter(torch.zeros(3))
        """The gradient of a surface's log daylight by its normal."""

    def get_extra_state(self) -> dict[str, Any]:
        return {"has_lamp": self.has_lamp, "measured": self.is_measured, "brightness": self.brightness}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.has_lamp, self.is_measured, self.brightness = state["has_lamp"], state["measured"], state["brightness"]

    def get_optics(self, view_direction: Float[Tensor, "3 1"]) -> Optics:
        log_veil = self.log_veiling_light + self.veil_slopes @ view_direction
        logs = self.log_attenuation_per_m, self.log_backscatter_per_m, log_veil
        return Optics(*(tuple(values.exp().flatten().tolist()) for values in logs))

    def compute_gains(self) -> Float[Tensor, "3 cameras"]:
        """Their geometric mean over the cameras is 1, so that they cannot absorb the water's colour."""
        return (self.log_gains - self.log_gains.mean(1, keepdim=True)).exp()

    def compute_view_gain(self, view: View) -> Float[Tensor, "3 1"] | float:
        return 1.0 if view.camera_index is None else self.compute_gains().narrow(1, view.camera_index, 1)

    def _compute_irradiance(self, geometry: ViewGeometry) -> Float[Tensor, "3 n"]:
        lamp_m = nn.functional.pad(self.lamp_offset, (0, 0, 0, 1)) * (self.typical_range_m / 10)
        distance_m = compute_norms(offsets_m := geometry.apparent_m - lamp_m).clamp(min=self.typical_range_m / 50)
        cosine = (geometry.view_directions * geometry.normals).sum(0)
        shading = (self.daylight_slopes @ geometry.normals * -cosine.sign() - self.daylight_slopes[2]).exp()
        falloff = (cosine.abs() + self.roughness.square()) * (self.typical_range_m / distance_m).square()
        log_beam = _evaluate_beam(self.lamp_beam, offsets_m / distance_m)
        lamp = falloff * (log_beam - self.log_attenuation_per_m.exp() * distance_m).exp()
        daylight = self.log_daylight.exp()
        return (daylight * shading + lamp) / (1 + daylight.max())

    def forward(self, colours: Float[Tensor, "*batch 3 n"], geometry: ViewGeometry) -> Float[Tensor, "*batch 3 n"]:
        """The light that reaches the sensor at unit gain."""
        light, directions = colours * self.brightness, geometry.apparent_m / compute_norms(geometry.apparent_m)
        log_veil = self.log_veiling_light + self.veil_slopes @ geometry.view_directions
        if self.has_lamp:
            light = light * self._compute_irradiance(geometry)
            log_veil = log_veil + _evaluate_beam(self.lamp_backscatter, directions)
        path_m = geometry.water_path_m
        if not self.is_enabled:  # Only the open water in the background keeps its colour.
            path_m = path_m.detach() * (path_m > self.open_water_path_m / 2)
        coefficients = self.log_attenuation_per_m.exp(), self.log_backscatter_per_m.exp(), log_veil.exp()
        light = apply_water_optics(light, path_m, *coefficients)
        if isinstance(geometry.fresnel_reflectance, Tensor):
            light = light + (self.sky - light) * geometry.fresnel_reflectance
        return light * (self.vignetting * (1 - directions[2] * directions[2])).exp()

    def compute_response(self, geometry: ViewGeometry, gains: Tensor | float) -> tuple[Tensor, Tensor]:
        """The backscatter and the transmission, [3, n]. A photo shows backscatter + transmission · colour."""
        black, white = self(torch.arange(2.0, device=self.sky.device).view(2, 1, 1), geometry) * gains
        return black, white - black
