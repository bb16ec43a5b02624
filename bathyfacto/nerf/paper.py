"""`bathyfacto-paper`: BathyFacto as published (Brezovsky et al. 2026), from Nerfacto's stock parts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from nerfstudio.cameras.rays import Frustums, RayBundle, RaySamples
from nerfstudio.field_components.mlp import MLP
from nerfstudio.fields.base_field import get_normalized_directions
from nerfstudio.model_components.losses import interlevel_loss
from nerfstudio.models.nerfacto import NerfactoModel, NerfactoModelConfig
from nerfstudio.utils.external import TCNN_EXISTS
from torch import Tensor, nn

from bathyfacto.nerf.geometry import RayLimits, intersect_box
from bathyfacto.nerf.two_media import Rendering, TwoMediaModel
from data_adapters.studio.model import SurveyModelConfig
from water_core.refraction import KinkedRays


@dataclass
class PaperModelConfig(SurveyModelConfig, NerfactoModelConfig):
    _target: type = field(default_factory=lambda: PaperModel)


def _evaluate_refracted(density: Callable[[Tensor], Tensor], rays: KinkedRays, straight_points: Tensor) -> Tensor:
    """The sampler follows a virtual straight ray. Move its submerged samples onto the kinked one."""
    return density(rays.get_points(((straight_points - rays.origins) * rays.air_directions).sum(-1, keepdim=True)))


def compute_median_distance(weights: Tensor, frustums: Frustums) -> Tensor:
    """[rays, 1], interpolated within its bin. Nerfacto's median snaps to the bin's centre."""
    cumulative = weights[..., 0].cumsum(-1)
    half = cumulative[:, -1:] / 2
    bins = torch.searchsorted(cumulative, half.contiguous()).clamp(max=cumulative.shape[1] - 1)
    start, end, weight = (values[..., 0].gather(1, bins) for values in (frustums.starts, frustums.ends, weights))
    return end - (end - start) * (cumulative.gather(1, bins) - half) / weight.clamp(min=1e-10)


class PaperModel(TwoMediaModel, NerfactoModel):
    config: PaperModelConfig

    def populate_modules(self) -> None:
        is_on_gpu = torch.device(self.kwargs["device"]).type == "cuda"
        if not (TCNN_EXISTS and is_on_gpu):
            self.config.implementation = "torch"
        if not is_on_gpu:  # Rays are slow, so export casts only about one for each point of the cloud.
            bounds = self.survey.bounds
            assert bounds is not None
            area_px = (bounds.high_m[0] - bounds.low_m[0]) * (bounds.high_m[1] - bounds.low_m[1]) / bounds.pixel_m**2
            self.export_stride = max(2, round(2 * (sum(self.survey.pixel_counts) / area_px) ** 0.5))
            self.viewer_resolution_px = 96
        # Nerfacto would download LPIPS's weights here.
        with mock.patch("torchmetrics.image.lpip.LearnedPerceptualImagePatchSimilarity", nn.Identity):
            super().populate_modules()
        stock = self.field.mlp_head
        options = {"out_dim": 3, "out_activation": nn.Sigmoid(), "implementation": self.config.implementation}
        self.field.mlp_head = MLP(stock.in_dim + 1, stock.num_layers, stock.layer_width, **options)  # + the medium.

    def get_identity(self) -> dict[str, Any]:
        return super().get_identity() | {"encoding": self.config.implementation}

    def _predict_colour(self, features: Tensor, directions: Tensor, is_wet: Tensor, cameras: Tensor | None) -> Tensor:
        encoded = self.field.direction_encoding(get_normalized_directions(directions).view(-1, 3))
        inputs = [encoded.view(*features.shape[:2], -1), features, is_wet]
        if (exposures := self.field.embedding_appearance) is not None:
            exposure = exposures.mean(dim=0) if cameras is None else exposures(cameras)
            inputs.append(exposure.expand(*features.shape[:2], -1))
        inputs = [part.to(directions) for part in inputs]
        return self.field.mlp_head(torch.cat(inputs, -1).flatten(0, 1)).view(directions.shape).to(directions)

    def render_rays(self, rays: KinkedRays, cameras: Tensor | None, limits_m: RayLimits | None = None) -> Rendering:
        frames, unit_m = self.survey.frames, self.survey.frames.scene_unit_m
        near_m, far_m = intersect_box(rays, frames.from_scene(self.scene_box.aabb.to(self.device)), limits_m)
        rays = rays._replace(origins=frames.to_scene(rays.origins), surface_distance=rays.surface_distance / unit_m)
        rays = KinkedRays(*(part.contiguous() for part in rays))
        limits = {"nears": near_m / unit_m, "fars": far_m / unit_m + 1e-6}
        straight_rays = RayBundle(rays.origins, rays.air_directions, torch.zeros_like(near_m), **limits)
        rays = KinkedRays(*(part[:, None] for part in rays))
        densities = [partial(_evaluate_refracted, density, rays) for density in self.density_fns]
        samples, weights_list, samples_list = self.proposal_sampler(straight_rays, density_fns=densities)
        distances = (samples.frustums.starts + samples.frustums.ends) / 2
        points, directions = rays.get_points(distances), rays.get_directions(distances)
        zero = torch.zeros_like(distances)
        density, features = self.field.get_density(RaySamples(Frustums(points, directions, zero, zero, zero)))
        weights = samples.get_weights(density)
        colours = self._predict_colour(features, directions, distances > rays.surface_distance, cameras)
        distance_m = compute_median_distance(weights.detach(), samples.frustums) * unit_m
        extras = {"weights_list": [*weights_list, weights], "ray_samples_list": [*samples_list, samples]}
        return Rendering(self.renderer_rgb(colours, weights), distance_m, self.renderer_accumulation(weights), extras)

    def get_loss_dict(self, outputs: dict[str, Any], batch: dict[str, Tensor], metrics_dict: Any = None) -> dict:
        losses = {"rgb_loss": ((outputs["rgb"] - batch["image"]).square() * batch["weight"]).mean()}
        if self.training and metrics_dict is not None:
            interlevel = interlevel_loss(outputs["weights_list"], outputs["ray_samples_list"])
            losses["interlevel_loss"] = self.config.interlevel_loss_mult * interlevel
            losses["distortion_loss"] = self.config.distortion_loss_mult * metrics_dict["distortion"]
        return losses
