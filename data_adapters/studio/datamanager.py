"""Batches of rays for Nerfstudio, sampled in-process from photos stored as bytes on the training device."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

import cv2
import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.cameras.rays import RayBundle
from nerfstudio.data.datamanagers.base_datamanager import VanillaDataManager, VanillaDataManagerConfig
from nerfstudio.data.datasets.base_dataset import InputDataset
from nerfstudio.data.utils.dataloaders import FixedIndicesEvalDataloader

from data_adapters.photos import images
from data_adapters.studio.dataparser import SurveyDataParserConfig
from data_adapters.studio.rays import PhotoRays
from water_core.arrays import Array
from water_core.errors import RunError
from water_core.photo_store import NO_DATA, PhotoStore
from water_core.studio.exits import HostError


def reject_straight_rays() -> NoReturn:
    cause = "it would put points on unrefracted rays, which makes the bed too shallow"
    raise HostError(RunError("ns-export", cause, "use `bathyfacto export`"))


class SurveyDataset(InputDataset):
    def load_pixels(self, index: int) -> Array:
        """sRGB and medium, [height, width, 4]."""
        survey, photo_index = self.metadata["survey"], self.metadata["photo_indices"][index]
        return PhotoStore.from_survey(survey, images, [photo_index]).get_image(0)

    def get_numpy_image(self, image_idx: int) -> Array:
        size = int(self.cameras[image_idx].width), int(self.cameras[image_idx].height)
        return cv2.resize(self.load_pixels(image_idx)[..., :3], size, interpolation=cv2.INTER_AREA)


@dataclass
class SurveyDataManagerConfig(VanillaDataManagerConfig):
    _target: type = field(default_factory=lambda: SurveyDataManager)
    dataparser: SurveyDataParserConfig = field(default_factory=SurveyDataParserConfig)


class SurveyDataManager(VanillaDataManager):
    config: SurveyDataManagerConfig

    def create_train_dataset(self) -> SurveyDataset:
        return SurveyDataset(self.train_dataparser_outputs, 1 / self.config.dataparser.downscale_factor)

    def create_eval_dataset(self) -> SurveyDataset:
        outputs = self.dataparser.get_dataparser_outputs(split=self.test_split)
        return SurveyDataset(outputs, 1 / self.config.dataparser.downscale_factor)

    @cached_property
    def store(self) -> PhotoStore:
        return self.train_rays.store

    @cached_property
    def train_rays(self) -> PhotoRays:
        metadata = self.train_dataset.metadata
        return PhotoRays(metadata["survey"], metadata["photo_indices"], self.device)

    @cached_property
    def eval_rays(self) -> PhotoRays:
        return PhotoRays(self.eval_dataset.metadata["survey"], self.eval_dataset.metadata["photo_indices"], self.device)

    @cached_property  # Not a plain property, all of which the viewer reads.
    def train_pixel_sampler(self) -> NoReturn:
        """Only Nerfstudio's point cloud and Poisson exporters use this."""
        reject_straight_rays()

    def setup_train(self) -> None:
        """The photos are loaded with the first batch, since viewing and rendering need none."""

    def setup_eval(self) -> None:
        self.fixed_indices_eval_dataloader = FixedIndicesEvalDataloader(self.eval_dataset, device=self.device)
        self.eval_dataloader = self.fixed_indices_eval_dataloader

    def _sample_batch(self, rays: PhotoRays, ray_count: int) -> tuple[RayBundle, dict[str, Any]]:
        pixels = rays.sample_rays(ray_count, self.config.patch_size)
        batch = {"image": pixels.rgb, "weight": torch.ne(pixels.medium, NO_DATA).float()}
        return pixels.to_ray_bundle(self.train_dataset.metadata["survey"].frames), batch

    def next_train(self, step: int) -> tuple[RayBundle, dict[str, Any]]:
        return self._sample_batch(self.train_rays, self.config.train_num_rays_per_batch)

    def next_eval(self, step: int) -> tuple[RayBundle, dict[str, Any]]:
        return self._sample_batch(self.eval_rays, self.config.eval_num_rays_per_batch)

    def next_eval_image(self, step: int) -> tuple[Cameras, dict[str, Any]]:
        return self.eval_dataloader.get_camera(int(torch.randint(len(self.eval_dataset), ())))

    def get_train_rays_per_batch(self) -> int:
        return self.config.train_num_rays_per_batch
