"""The viewer's frames. Nerfstudio calls the renderer instead of the model, so that no setting affects the model."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.cameras.rays import RayBundle
from nerfstudio.data.scene_box import OrientedBox
from torch import Tensor

from bathyfacto.nerf.geometry import RayLimits
from bathyfacto.nerf.two_media import TwoMediaModel
from bathyfacto.viewer.layers import LAYERS, UNSUPPORTED_RGB
from bathyfacto.viewer.surface import SupportedSurface
from bathyfacto.viewer.tiled_model import TiledModel
from water_core.arrays import Float64
from water_core.refraction import KinkedRays
from water_core.studio.viewer import suspend_render_interrupts
from water_core.water import Water

_WATER_FREE = "without water"
MEASURED_OUTPUTS = (*LAYERS, _WATER_FREE)  # Those that need a `SupportedSurface`.
OUTPUTS = ("rgb", *MEASURED_OUTPUTS, "depth", "accumulation")
_FAR_DEPTH = 100.0  # In scene units, beyond every overlay.
_PROBES_PER_SIDE = 32


class RenderSettings(NamedTuple):
    outputs: tuple[str, ...]  # Names from `OUTPUTS`: one, or two on a split screen.
    refraction: bool
    surface: SupportedSurface | None  # None until the model has been checked against the photos.


class _RayHits(NamedTuple):
    rgb: Float[Tensor, "rays 3"]
    nadir_rgb: Float[Tensor, "rays 3"]
    distance_m: Float[Tensor, "rays 1"]
    opacity: Float[Tensor, "rays 1"]
    points_m: Float[Tensor, "rays 3"]  # In the local frame; NaN for a miss.


class FrameRenderer:
    """Rays are given in the scene frame. Callers must hold the training lock."""

    training = False  # Keeps Nerfstudio from changing the model's mode, which the trainer sets at each step.

    def __init__(self, model: TwoMediaModel, get_settings: Callable[[], RenderSettings]) -> None:
        self._model, self._get_settings = model, get_settings
        self.device, self.eval = model.device, model.eval
        self._non_refracting_water = replace(model.water, refractive_index=1.0)

    def get_water(self, settings: RenderSettings) -> Water:
        is_refracted = settings.refraction and settings.outputs[0] != _WATER_FREE
        return self._model.water if is_refracted else self._non_refracting_water

    def _refract_rays(self, origins: Tensor, directions: Tensor, settings: RenderSettings) -> KinkedRays:
        return self.get_water(settings).kink_rays(self._model.survey.frames.from_scene(origins), directions)

    @torch.no_grad()
    def pick_points(self, origins: Float[Tensor, "clicks 3"], directions: Tensor, settings: RenderSettings) -> Float64:
        """Local points [clicks, 3] on the full-resolution model, however coarse the frame is."""
        points_m = []
        for origin, direction in zip(origins.split(1), directions.split(1), strict=True):
            ray = self._refract_rays(origin, direction, settings)
            if isinstance(self._model, TiledModel):
                self._model.wait_for_tiles(ray)
            points_m.append(self._trace_rays(ray).points_m)
        return torch.cat(points_m).double().cpu().numpy()

    def _prefetch_tiles(self, model: TiledModel, camera: Cameras, rays: RayBundle, settings: RenderSettings) -> None:
        """From a subset of a frame's rays [height, width], weighted towards its centre."""
        step = max(rays.shape) // _PROBES_PER_SIDE + 1
        origins, directions = (part[::step, ::step].flatten(0, 1) for part in (rays.origins, rays.directions))
        off_axis_sq = (directions - directions.mean(0)).square().sum(1)
        weights = 1 / (off_axis_sq + off_axis_sq.mean() / 10 + 1e-12)
        probes = self._refract_rays(origins, directions, settings)
        model.prefetch_visible_tiles(probes, weights, camera.camera_to_worlds.flatten().tolist(), 1 / float(camera.fy))

    def _trace_rays(self, rays: KinkedRays, limits_m: RayLimits | None = None) -> _RayHits:
        rgb, distance_m, opacity, _, nadir_rgb = self._model.eval().render_rays(rays, None, limits_m)
        points_m = rays.get_points(distance_m).masked_fill(opacity < 0.5, torch.nan)
        nadir_rgb = rgb if nadir_rgb is None else nadir_rgb
        return _RayHits(rgb.clamp(0, 1), nadir_rgb.clamp(0, 1), distance_m, opacity, points_m)

    @torch.no_grad()
    def get_outputs_for_camera(self, camera: Cameras, obb_box: OrientedBox | None = None) -> dict[str, Tensor]:
        """Each is [height, width, channels]. Nerfstudio lists the keys, so outputs that are not shown repeat rgb."""
        with suspend_render_interrupts():
            settings, bundle = self._get_settings(), camera.generate_rays(0, obb_box=obb_box)
            if isinstance(self._model, TiledModel):
                self._prefetch_tiles(self._model, camera, bundle, settings)
        bundle, parts = bundle.flatten(), []
        chunk_size, unit_m = self._model.config.eval_num_rays_per_chunk, self._model.survey.frames.scene_unit_m
        for start in range(0, len(bundle), chunk_size):
            with suspend_render_interrupts():
                chunk = bundle[start : start + chunk_size]
                rays = self._refract_rays(chunk.origins, chunk.directions, settings)
                parts.append(self._trace_rays(rays, obb_box and (chunk.nears * unit_m, chunk.fars * unit_m)))
        with suspend_render_interrupts():
            outputs = self._compose_outputs(_RayHits(*map(torch.cat, zip(*parts, strict=True))), settings)
            return {name: image.reshape(int(camera.height), int(camera.width), -1) for name, image in outputs.items()}

    def _compose_outputs(self, hits: _RayHits, settings: RenderSettings) -> dict[str, Tensor]:
        is_hit, surface = hits.points_m[:, :1].isfinite(), settings.surface
        depth = hits.distance_m / self._model.survey.frames.scene_unit_m
        # A miss must occlude no overlay, yet leave most of Nerfstudio's colour scale to the ground.
        depth = torch.where(is_hit, depth, 1.2 * depth[is_hit].max() if is_hit.any() else _FAR_DEPTH)
        outputs = dict.fromkeys(OUTPUTS, hits.rgb) | {"depth": depth, "accumulation": hits.opacity}
        measured_names = [name for name in settings.outputs if name in MEASURED_OUTPUTS]
        if surface is None or not measured_names:
            return outputs | dict.fromkeys(measured_names, hits.rgb.new_tensor(UNSUPPORTED_RGB) * is_hit)
        readings = surface.read_points(hits.points_m.double().cpu().numpy())
        for name in measured_names:
            if name == _WATER_FREE:
                rgb = surface.remove_water_colour(hits.nadir_rgb.cpu().numpy(), readings)
            else:
                rgb = LAYERS[name].compute_colours(surface, readings)
            rgb[np.isnan(readings.wet)] = UNSUPPORTED_RGB
            outputs[name] = torch.from_numpy(rgb).to(hits.rgb) * is_hit
        return outputs
