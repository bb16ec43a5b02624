"""`bathyfacto`: the two-media model as one seeded surface."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from bathyfacto.nerf.geometry import RayLimits
from bathyfacto.nerf.surface.appearance import Appearance
from bathyfacto.nerf.surface.field import SurfaceField
from bathyfacto.nerf.surface.losses import compute_misfit, compute_roughness, get_stencil
from bathyfacto.nerf.two_media import Rendering, TwoMediaModel
from data_adapters.studio.datamanager import SurveyDataManager
from data_adapters.studio.model import SurveyModelConfig
from data_adapters.studio.rays import PhotoRays
from water_core.photo_store import NO_DATA
from water_core.refraction import KinkedRays
from water_core.studio.backend import compile_for_training
from water_core.studio.metrics import compute_psnr
from water_mvs.seed.solid import find_seed


@dataclass
class SurfaceModelConfig(SurveyModelConfig):
    _target: type = field(default_factory=lambda: SurfaceModel)
    smoothness: float = 1.0
    """Weight of the prior on the shape, relative to the default."""


class SurfaceModel(TwoMediaModel):
    config: SurfaceModelConfig

    def populate_modules(self) -> None:
        assert self.survey.bounds is not None
        self.field = SurfaceField(self.survey.bounds.pixel_m)
        self.appearance = Appearance(self.num_train_data, self.water.refractive_index)
        self.pixel_count = sum(map(self.survey.pixel_counts.__getitem__, self.photo_indices))

    def get_param_groups(self) -> dict[str, list[nn.Parameter]]:
        groups = {"shape": self.field.shape, "colour": self.field.colour, "appearance": self.appearance}
        return {name: list(module.parameters()) for name, module in groups.items()}

    @torch.no_grad()
    def initialize_from_photos(self, datamanager: SurveyDataManager) -> None:
        """Take the seed's shape, and the mean colour of the rays that hit each node."""
        assert self.survey.bounds is not None
        self.field.initialize_from_seed(find_seed(datamanager.store, self.water, self.survey.bounds))
        self.exclude_missing_rays(photos := datamanager.train_rays)
        totals = torch.zeros(len(self.field.colour.table), 4, device=self.device)
        for camera_index in range(len(photos.store)):
            for _, pixels in photos.cast_near_blocks(camera_index, 2, self.config.eval_num_rays_per_chunk):
                solid_m = self.field.find_crossings(rays := self.refract_rays(pixels)).solid
                is_hit = (solid_m >= 0) & (pixels.medium != NO_DATA)
                values = torch.cat([pixels.rgb, torch.ones_like(solid_m)], 1) * is_hit
                self.field.colour.scatter_values(totals, rays.get_points(solid_m), values)
        totals += 1e-3 * totals.sum(0) / totals[:, 3].sum()
        self.field.colour.table.copy_(totals[:, :3] / totals[:, 3:])

    def exclude_missing_rays(self, photos: PhotoRays) -> None:
        crossings = self.field.find_crossings(self.refract_rays(photos.cast_block_centres()))
        self.pixel_count = photos.select_blocks(crossings.solid[:, 0] >= 0)

    def render_rays(self, rays: KinkedRays, cameras: Tensor | None, limits_m: RayLimits | None = None) -> Rendering:
        crossings = self.field.find_crossings(rays, limits_m)
        hits = compile_for_training(SurfaceField.forward, rays.origins)(self.field, rays, crossings)
        nadir_rgb, distance_m, opacity = hits
        rgb = compile_for_training(Appearance.forward, opacity)(self.appearance, nadir_rgb, rays, distance_m, cameras)
        return Rendering(rgb if self.training else rgb * opacity, distance_m, opacity, {}, nadir_rgb)

    def get_metrics_dict(self, outputs: dict[str, Any], batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"psnr": compute_psnr(batch["image"].lerp(outputs["rgb"], outputs["accumulation"]), batch["image"])}

    def get_loss_dict(self, outputs: dict[str, Any], batch: dict[str, Tensor], metrics_dict: Any = None) -> dict:
        shape, weight = self.field.shape, batch["weight"] * (outputs["accumulation"] == 1)
        sampling = get_stencil(self.device), self.field.pixel_m, len(weight) // 4
        roughness = compile_for_training(compute_roughness, weight)(shape.table, shape.lattice, *sampling)
        return {
            "misfit": compile_for_training(compute_misfit, weight)(outputs["rgb"], batch["image"], weight),
            "roughness": roughness * (self.config.smoothness * len(shape.table) / self.pixel_count),
        }
