"""Whole photos for training, one for each step, stored as bytes on the training device."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from data_adapters.photos import images
from data_adapters.studio.datamanager import SurveyDataManager, SurveyDataManagerConfig
from water_core.photo_store import PhotoStore


@dataclass
class PhotoDataManagerConfig(SurveyDataManagerConfig):
    _target: type = field(default_factory=lambda: PhotoDataManager)


class PhotoDataManager(SurveyDataManager):
    """A batch's `pixels` are sRGB and medium, [height, width, 4]. The photo's index replaces the rays."""

    @cached_property
    def store(self) -> PhotoStore:
        metadata = self.train_dataset.metadata
        return PhotoStore.from_survey(metadata["survey"], images, metadata["photo_indices"])

    @cached_property
    def _images(self) -> list[torch.Tensor]:
        return [torch.from_numpy(self.store.get_image(index)).to(self.device) for index in range(len(self.store))]

    def next_train(self, step: int) -> tuple[int, dict[str, Any]]:
        """Each epoch uses every photo once. The order depends only on `step`, so a resumed run reproduces it."""
        epoch, position = divmod(step, len(self.store))
        index = int(np.random.default_rng(epoch).permutation(len(self.store))[position])
        return self.store.photo_indices[index], {"pixels": self._images[index]}

    def next_eval(self, step: int) -> tuple[int, dict[str, Any]]:
        index = int(torch.randint(len(self.eval_dataset), ()))
        pixels = torch.from_numpy(self.eval_dataset.load_pixels(index)).to(self.device)
        return self.eval_dataset.metadata["photo_indices"][index], {"pixels": pixels}

    def get_train_rays_per_batch(self) -> int:
        return len(self.store.pixels) // len(self.store)
