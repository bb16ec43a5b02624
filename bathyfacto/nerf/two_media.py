"""The base of both fields: refraction at the water surface, and the outputs to Nerfstudio and to export."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.cameras.rays import RayBundle
from nerfstudio.data.scene_box import OrientedBox
from torch import Tensor

from bathyfacto.nerf.geometry import RayLimits
from data_adapters.studio.datamanager import SurveyDataManager, reject_straight_rays
from data_adapters.studio.model import SurveyModel
from data_adapters.studio.rays import PhotoRays, PixelRays
from water_core.photo_store import LAND, NO_DATA, WATER
from water_core.refraction import KinkedRays
from water_core.studio.viewer import ViewerHook
from water_core.surface_samples import PhotoHits


class Rendering(NamedTuple):
    rgb: Float[Tensor, "rays 3"]
    distance_m: Float[Tensor, "rays 1"]
    """To the surface, along the kinked ray."""
    opacity: Float[Tensor, "rays 1"]
    extras: dict[str, Any]
    """Inputs to the method's losses."""
    nadir_rgb: Float[Tensor, "rays 3"] | None = None
    """The colour seen from straight above, if the method separates it from the view-dependent colour."""


class TwoMediaModel(SurveyModel):
    export_stride = 2
    """Export casts one ray for each square of this many pixels a side."""
    viewer_resolution_px = 512
    """The default for the longer side of the viewer's frames."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.viewer_hook = ViewerHook("bathyfacto.viewer.panel:Panel")

    def exclude_missing_rays(self, photos: PhotoRays) -> None:
        """Stop sampling the pixels whose rays miss the model, if the method can identify them."""

    @abstractmethod
    def render_rays(self, rays: KinkedRays, cameras: Tensor | None, limits_m: RayLimits | None = None) -> Rendering:
        """Render rays in the local frame. The camera indices `cameras` [rays, 1] select each photo's exposure."""

    def refract_rays(self, pixels: PixelRays) -> KinkedRays:
        return self.water.kink_rays(pixels.origins_m, pixels.directions, pixels.medium != LAND, pixels.photo_indices)

    @torch.no_grad()
    def cast_photos(self, datamanager: SurveyDataManager) -> Iterator[PhotoHits]:
        self.eval()
        photos, stride = datamanager.train_rays, self.export_stride
        for camera_index, lens in enumerate(photos.store.lenses):
            hits = torch.full((lens.height // stride, lens.width // stride, 7), torch.nan, device=self.device)
            for indices, pixels in photos.cast_near_blocks(camera_index, stride, self.config.eval_num_rays_per_chunk):
                rgb, distance_m, opacity, *_ = self.render_rays(rays := self.refract_rays(pixels), None)
                rows = torch.cat([rays.get_points(distance_m), rgb.clamp(0, 1), distance_m > rays.surface_distance], 1)
                hits.view(-1, 7)[indices] = rows.masked_fill((opacity < 0.9) | (pixels.medium == NO_DATA), torch.nan)
            yield PhotoHits(hits.cpu().numpy(), stride)

    def forward(self, ray_bundle: RayBundle) -> dict[str, Any]:
        return self.get_outputs(ray_bundle) if "medium" in ray_bundle.metadata else reject_straight_rays()

    def get_outputs(self, bundle: RayBundle) -> dict[str, Any]:
        origins_m, unit_m = self.survey.frames.from_scene(bundle.origins), self.survey.frames.scene_unit_m
        may_refract = bundle.metadata.get("medium", WATER) != LAND
        rays = self.water.kink_rays(origins_m, bundle.directions, may_refract, bundle.metadata.get("photo_index"))
        is_cropped = bundle.nears is not None and bundle.fars is not None
        limits_m = (bundle.nears * unit_m, bundle.fars * unit_m) if is_cropped else None
        rendering = self.render_rays(rays, bundle.camera_indices if self.training else None, limits_m)
        outputs = {"rgb": rendering.rgb, "depth": rendering.distance_m / unit_m, "accumulation": rendering.opacity}
        return outputs | (rendering.extras if self.training else {"rgb": rendering.rgb.clamp(0, 1)})

    @torch.no_grad()
    def get_outputs_for_camera(self, camera: Cameras, obb_box: OrientedBox | None = None) -> dict[str, Tensor]:
        """A survey's photo uses its exact lens and its mask. Any other camera's rays all may refract."""
        if (photo_index := (camera.metadata or {}).get("photo_index")) is not None and obb_box is None:
            photo = PhotoRays(self.survey, [int(photo_index)], self.device)
            if (size := photo.store.get_image(0).shape[:2]) == (int(camera.height), int(camera.width)):
                bundle = photo.cast_photo_rays(0).to_ray_bundle(self.survey.frames)
                return self.get_outputs_for_camera_ray_bundle(bundle.reshape(size))
        bundle = camera.generate_rays(camera_indices=0, keep_shape=True, obb_box=obb_box)
        bundle.metadata = {"medium": torch.full_like(bundle.camera_indices, WATER)}
        return self.get_outputs_for_camera_ray_bundle(bundle)
