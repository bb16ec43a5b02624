"""The one protocol through which the trainer, the workflow and the viewer use every method's model."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.models.base_model import Model, ModelConfig
from nerfstudio.utils.colormaps import apply_depth_colormap
from torch import Tensor

from data_adapters.studio.datamanager import SurveyDataManager
from water_core.optics import Optics
from water_core.progress import Progress, ignore_progress
from water_core.studio.metrics import compute_image_metrics
from water_core.studio.viewer import ViewerHook
from water_core.surface_samples import PhotoHits, SurfaceSamples
from water_core.survey import Survey
from water_core.water import Water
from water_mvs.support import sampling


def _is_covered(outputs: dict[str, Tensor]) -> Tensor:
    return outputs["accumulation"][..., 0] > 0.5


@dataclass
class SurveyModelConfig(ModelConfig):
    refraction: bool = True
    """Refract rays at the water surface. Turn it off only for comparison: the bed comes out too shallow."""
    lpips: bool = False
    """Add LPIPS to the evaluation. Its network is a 244 MB download."""


class SurveyModel(Model):
    config: SurveyModelConfig
    noise_floor_px = 0.0
    """The standard uncertainty that the method itself adds to a surface seen from the air, in ground pixels."""
    extra_deliverables: tuple[str, ...] = ()
    """The names of the directories, and of the files in the local frame, that `write_deliverable` accepts."""
    viewer_hook: ViewerHook | None = None
    """Adds the survey panel to the viewer."""

    @property
    def survey(self) -> Survey:
        return self.kwargs["metadata"]["survey"]

    @property
    def photo_indices(self) -> list[int]:
        """Of the training photos, into `Survey.photos`. A position in this list is a camera index."""
        return self.kwargs["metadata"]["photo_indices"]

    @cached_property  # The viewer reads every plain property, and an underwater survey has no value for this one.
    def water(self) -> Water:
        water = self.survey.water
        assert water is not None
        return water if self.config.refraction else water.specify_refractive_index(1.0, "refraction off")

    @property
    def modelled_survey(self) -> Survey:
        """With the water at which the model refracts its rays."""
        return self.survey if self.survey.underwater else replace(self.survey, water=self.water)

    def initialize_from_photos(self, datamanager: SurveyDataManager) -> None:
        """Seed a new model before the first step."""

    @abstractmethod
    def cast_photos(self, datamanager: SurveyDataManager) -> Iterator[PhotoHits]:
        """The ray hits of each photo in `datamanager.store`."""

    def sample_surface(self, datamanager: SurveyDataManager, progress: Progress = ignore_progress) -> SurfaceSamples:
        """The trained surface in the local frame, including the samples that the photos do not support."""

        def cast_with_progress() -> Iterator[PhotoHits]:
            for done_count, hits in enumerate(self.cast_photos(datamanager), 1):
                progress("Exporting", done_count, len(self.photo_indices))
                yield hits

        store, survey = datamanager.store, self.modelled_survey
        return sampling.sample_surface(cast_with_progress(), store, survey.water, survey, self.noise_floor_px)

    def get_optics(self) -> Optics | None:
        """The water's coefficients, if the method measures them."""
        return None

    def write_deliverable(self, name: str, path: Path, progress: Progress = ignore_progress) -> None:
        raise NotImplementedError(name)

    def get_identity(self) -> dict[str, Any]:
        """The values that a checkpoint must share with this model. They are stored, so they must not change."""
        level_m, index = (0.0, 1.0) if self.survey.underwater else (self.water.level_m, self.water.refractive_index)
        poses = self.survey.local_from_cameras[self.photo_indices]
        geometry = np.concatenate([poses.ravel(), self.survey.frames.origin, [level_m]])
        digest = hashlib.sha256(geometry.astype("<f8").tobytes()).hexdigest()[:12]
        return {"model": type(self).__name__, "survey": digest, "refractive index": float(index)}

    def get_rgba_image(self, outputs: dict[str, Tensor], output_name: str = "rgb") -> Tensor:
        return torch.cat([outputs[output_name], outputs["accumulation"]], -1)

    def select_eval_photos(self, photos: Iterable[tuple[Cameras, Any]]) -> Iterable[tuple[Cameras, Any]]:
        """Skip the photos that see a tile's box but none of its ground."""
        if not self.kwargs["metadata"]["is_tile"]:
            return photos
        return [pair for pair in photos if _is_covered(self.get_outputs_for_camera(pair[0])).any()] or photos

    def get_image_metrics_and_images(self, outputs: dict[str, Tensor], batch: dict[str, Tensor]) -> tuple[dict, dict]:
        photo, rendered = batch["image"].to(self.device), outputs["rgb"].to(self.device)
        # A tile's window of a photo also shows ground outside its box, which it does not model.
        mask = _is_covered(outputs).to(self.device) if self.kwargs["metadata"]["is_tile"] else None
        metrics = compute_image_metrics(rendered, photo, mask, self.config.lpips)
        metrics["held_out"] = float(self.kwargs["metadata"]["is_held_out"])
        depth_image = apply_depth_colormap(outputs["depth"], outputs["accumulation"])
        return metrics, {"img": torch.cat([photo, rendered], 1), "depth": depth_image}
