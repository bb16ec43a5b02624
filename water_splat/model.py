"""`water-splat` as a Nerfstudio model. It subclasses Splatfacto, which Nerfstudio's viewer and exporter require."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.cameras.rays import RayBundle
from nerfstudio.data.scene_box import OrientedBox
from nerfstudio.engine.callbacks import TrainingCallback, TrainingCallbackAttributes, TrainingCallbackLocation
from nerfstudio.models.base_model import Model
from nerfstudio.models.splatfacto import RGB2SH, SplatfactoModel
from nerfstudio.utils.colormaps import apply_float_colormap
from torch import Tensor, nn

from data_adapters.photos import images
from data_adapters.studio.datamanager import SurveyDataManager, reject_straight_rays
from data_adapters.studio.model import SurveyModel, SurveyModelConfig
from water_core.files import write_atomically
from water_core.optics import Optics, encode_srgb
from water_core.photo_store import NO_DATA, PhotoStore
from water_core.progress import Progress, ignore_progress
from water_core.studio.backend import compile_for_training
from water_core.studio.viewer import restrict_viewer_access, suspend_render_interrupts
from water_core.surface_samples import PhotoHits
from water_splat.densification import DensificationStrategy
from water_splat.gaussians import TRAINED_FIELDS, GaussianParameters, Gaussians
from water_splat.layers import Layers, render_layers
from water_splat.losses import compute_losses
from water_splat.medium import Medium
from water_splat.products import encode_restored_jpeg, write_splat_ply
from water_splat.render import composite_gaussians, cull_gaussians, project_gaussians
from water_splat.seeds.initialization import seed_scene
from water_splat.views import View, Viewpoints

_STORED_NAMES = {"opponent_colours": "shades", "is_floodable": "floods", "max_log_scales": "limits"}
_STORED_NAMES |= {"normal_step_scale": "freedom", "lamp_offset": "lamp_place", "lamp_backscatter": "lamp_glow"}
"""The parameters whose checkpoint keys and optimizer groups have another name."""


def _rename_keys(state: dict[str, Any], new_names: dict[str, str]) -> None:
    for prefix, _, name in [key.rpartition(".") for key in state]:
        if name in new_names:
            state[f"{prefix}.{new_names[name]}"] = state.pop(f"{prefix}.{name}")


@dataclass
class WaterSplatConfig(SurveyModelConfig):
    _target: type = field(default_factory=lambda: WaterSplatModel)
    medium: bool = True
    """Model the water and any lamp. Turn it off only for comparison."""
    lamp: Literal["auto", "on", "off"] = "auto"
    """Whether a lamp moved with the camera. By default it is detected from the photos."""
    growth: float = 1.3
    """The maximum ratio of the final to the initial number of Gaussians, unless the initial ones are very few."""
    sh_degree: ClassVar[int] = 0
    """Colours are view-independent: spherical harmonics would absorb the water's effect."""


class WaterSplatModel(SurveyModel, SplatfactoModel):
    config: WaterSplatConfig
    noise_floor_px = 0.4
    extra_deliverables = ("restored", "splat.ply")

    def populate_modules(self) -> None:
        self.viewpoints = Viewpoints(self.survey, self.photo_indices, None if self.survey.underwater else self.water)
        range_m, is_aerial = self.viewpoints.typical_range_m, not self.survey.underwater
        self.medium = Medium(len(self.photo_indices), range_m, self.config.medium, is_aerial)
        self.gauss_params = GaussianParameters()
        self.gauss_params.allocate_gaussians(0, torch.device("cpu"))
        self._strategy: DensificationStrategy | None = None
        self._restored_jpegs: dict[int, bytes] = {}
        """Cached by `cast_photos`, so that an export renders each photo once."""
        self.register_state_dict_post_hook(lambda _, state, *__: _rename_keys(state, _STORED_NAMES))
        restrict_viewer_access()

    @property
    def gaussians(self) -> Gaussians:
        return self.gauss_params.get_gaussians()

    def set_gaussians(self, gaussians: Gaussians) -> None:
        self.gauss_params.set_gaussians(gaussians, self.device)

    def initialize_from_photos(self, datamanager: SurveyDataManager) -> None:
        has_lamp = {"auto": None, "on": True, "off": False}[self.config.lamp if self.config.medium else "off"]
        device = self.device
        self.cpu()
        views = list(map(self.viewpoints.get_photo_view, self.photo_indices))
        self.set_gaussians(seed_scene(self.survey, datamanager.store, views, self.medium, has_lamp))
        self.to(device)

    def get_identity(self) -> dict[str, Any]:
        return super().get_identity() | {"medium": self.config.medium}

    def load_state_dict(self, state: dict[str, Any], **kwargs: Any) -> None:
        _rename_keys(state := dict(state), {stored: name for name, stored in _STORED_NAMES.items()})
        self.gauss_params.allocate_gaussians(state["gauss_params.means"].shape[1], self.device)
        Model.load_state_dict(self, state, **kwargs)

    def get_param_groups(self) -> dict[str, list[nn.Parameter]]:
        groups = {_STORED_NAMES.get(name, name): [self.gauss_params[name]] for name in TRAINED_FIELDS}
        return groups | {"medium": list(self.medium.parameters())}

    def get_training_callbacks(self, attributes: TrainingCallbackAttributes) -> list[TrainingCallback]:
        optimizers = {name: attributes.optimizers.optimizers[_STORED_NAMES.get(name, name)] for name in TRAINED_FIELDS}
        schedule = attributes.trainer.config.max_num_iterations, len(self.photo_indices), max(self.survey.pixel_counts)
        self._strategy = DensificationStrategy(self.gauss_params, optimizers, self.config.growth, *schedule)
        return [
            TrainingCallback([TrainingCallbackLocation.BEFORE_TRAIN_ITERATION], self._strategy.begin_step),
            TrainingCallback([TrainingCallbackLocation.AFTER_TRAIN_ITERATION], self._strategy.end_step),
        ]

    def forward(self, photo_index: int | RayBundle) -> dict[str, Any]:
        return reject_straight_rays() if isinstance(photo_index, RayBundle) else self.get_outputs(photo_index)

    def get_outputs(self, photo_index: int) -> dict[str, Any]:
        view = self.viewpoints.get_photo_view(photo_index)
        indices = cull_gaussians(self.gaussians, view, self.medium.typical_range_m)
        projected = project_gaussians(self.gaussians.select_rows(indices), self.medium, view)
        composite = composite_gaussians(projected, self.medium, view)
        if self._strategy and self.training:
            self._strategy.last_render = indices, projected.splats.conics, composite.raster.get_absolute_gradients
        return {"composite": composite}

    def get_metrics_dict(self, outputs: dict[str, Any], batch: dict[str, Tensor]) -> dict[str, Any]:
        return {"gaussian_count": self.gaussians.means.shape[1]}

    def get_loss_dict(self, outputs: dict[str, Any], batch: dict[str, Tensor], _: Any = None) -> dict[str, Tensor]:
        light, background, raster = outputs["composite"]
        pixels = batch["pixels"].permute(2, 0, 1).contiguous()
        photo, has_data = pixels[:3] / 255, (pixels[3:] != NO_DATA).float()
        return compile_for_training(compute_losses, photo)(light, raster.alpha, background, photo, has_data)

    def render_layers(self, view: View, crop: OrientedBox | None = None) -> Layers:
        gaussians = self.gaussians.select_rows(crop.within(self.means).nonzero()[:, 0]) if crop else self.gaussians
        return render_layers(gaussians, self.medium, view)

    @torch.no_grad()
    def get_outputs_for_camera(self, camera: Cameras, obb_box: OrientedBox | None = None) -> dict[str, Tensor]:
        """`depth` is the range along the ray in scene units; `range` is its colour map on a fixed scale."""
        with suspend_render_interrupts():
            layers = self.render_layers(self.viewpoints.get_camera_view(camera), obb_box)
        lights = {"rgb": layers.light, "restored": layers.restored, "backscatter": layers.backscatter}
        depth = torch.where(layers.range_m > 0, layers.range_m, layers.range_m.max()) / self.survey.frames.scene_unit_m
        range_image = apply_float_colormap((layers.range_m / (3 * self.medium.typical_range_m)).clamp(0, 1), "turbo")
        outputs = {name: encode_srgb(light.clamp(0, 1)) for name, light in lights.items()}
        return outputs | {"range": range_image * (layers.range_m > 0), "depth": depth, "accumulation": layers.alpha}

    def cast_photos(self, datamanager: SurveyDataManager) -> Iterator[PhotoHits]:
        for camera_index, photo_index in enumerate(self.photo_indices):
            pixels = datamanager.store.get_image(camera_index)
            layers = self.render_layers(self.viewpoints.get_photo_view(photo_index))
            self._restored_jpegs[photo_index] = encode_restored_jpeg(pixels, layers)
            # From the air, the orthophoto removes the water itself, in the same way for every method.
            rgb = encode_srgb((layers.restored if self.survey.underwater else layers.light).clamp(0, 1))
            hits = torch.cat([layers.points_m, rgb, layers.is_wet], -1).where(layers.is_solid, torch.nan).cpu().numpy()
            hits[pixels[..., 3] == NO_DATA] = torch.nan
            yield PhotoHits(hits, 1)

    @torch.no_grad()
    def get_optics(self) -> Optics | None:
        """In the photos' mean view direction. None if the medium is off, or if the photos overlap too little."""
        return self.medium.get_optics(self.viewpoints.poses[:, :, 2:3].mean(0)) if self.medium.is_measured else None

    def write_deliverable(self, name: str, path: Path, progress: Progress = ignore_progress) -> None:
        """`restored` holds every photo, held out or not, pixel for pixel but without the water."""
        with write_atomically(path) as staged:
            if name == "splat.ply":
                return write_splat_ply(self.gaussians, staged)
            staged.mkdir()
            for index, photo in enumerate(self.survey.photos):
                progress("Restoring", index + 1, len(self.survey.photos))
                if (jpeg := self._restored_jpegs.pop(index, None)) is None:
                    pixels = PhotoStore.from_survey(self.survey, images, [index]).get_image(0)
                    jpeg = encode_restored_jpeg(pixels, self.render_layers(self.viewpoints.get_photo_view(index)))
                assert photo.image is not None
                (staged / f"{photo.image.stem}.jpg").write_bytes(jpeg)
            shutil.rmtree(path, ignore_errors=True)  # Left by an interrupted run.

    # Splatfacto's properties, in its layout and the scene frame. Its exporter reads some, and its viewer all.
    means = property(lambda self: self.survey.frames.to_scene(self.gaussians.means.T))
    scales = property(lambda self: self.gaussians.scales.T - torch.tensor(self.survey.frames.scene_unit_m).log())
    quats = property(lambda self: nn.functional.normalize(self.gaussians.quats.T))
    opacities = property(lambda self: self.gaussians.opacities.T)
    colors = property(lambda self: self.gaussians.compute_srgb().T)
    shs_0 = features_dc = property(lambda self: RGB2SH(self.colors))
    features_rest = property(lambda self: self.shs_0.new_zeros(self.num_points, 0, 3))
