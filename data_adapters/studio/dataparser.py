"""A prepared survey as Nerfstudio's cameras in the scene frame, with the `Survey` in their metadata."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.data.dataparsers.base_dataparser import DataParser, DataParserConfig, DataparserOutputs
from nerfstudio.data.scene_box import SceneBox

from water_core.errors import NoSurfaceError, SurveyError
from water_core.photo_windows import Box, crop_survey
from water_core.survey import Survey, load_survey


@dataclass
class SurveyDataParserConfig(DataParserConfig):
    _target: type = field(default_factory=lambda: SurveyDataParser)
    hold_out: int = 0
    """Exclude every Nth photo from training, for evaluation. With 0, all are trained on and three are evaluated."""
    downscale_factor: float = 1.0
    """For `ns-render dataset`: render this many times smaller."""
    box_m: Box | None = None
    """Model only this box of the local frame, in metres: west, south, bottom, east, north, top."""


def _split_photos(photo_indices: list[int], hold_out: int, is_tile: bool) -> tuple[list[int], list[int]]:
    """The training and the evaluation photos. Every tile holds out the same ones."""
    training = [index for index in photo_indices if hold_out == 0 or index % hold_out]
    if is_tile and len(training) < 3:
        raise NoSurfaceError("the tile", "fewer than three photos see it", "give a box that the flight covers")
    if hold_out < 0 or (hold_out and len(training) < 3):
        raise SurveyError("`hold_out`", f"{hold_out} leaves too few photos to train on", "give a larger number, or 0")
    held_out = sorted(set(photo_indices) - set(training))
    return training, held_out or sorted({photo_indices[sixths * len(photo_indices) // 6] for sixths in (1, 3, 5)})


def _build_cameras(survey: Survey, photo_indices: list[int]) -> Cameras:
    poses = survey.local_from_cameras[photo_indices, :3] * [1, -1, -1, 1]  # Nerfstudio's cameras look down -z, y up.
    poses[..., 3] = survey.frames.to_scene(poses[..., 3])
    lenses = [survey.get_lens(survey.photos[index]) for index in photo_indices]

    def gather_terms(*names: str) -> torch.Tensor:
        return torch.tensor([[float(getattr(lens, name)) for name in names] for lens in lenses])

    return Cameras(
        torch.from_numpy(poses).float(),
        *map(gather_terms, ("fx", "fy", "cx", "cy")),
        width=gather_terms("width").long(),
        height=gather_terms("height").long(),
        distortion_params=gather_terms("k1", "k2", "k3", "k4", "p1", "p2"),
        metadata={"photo_index": torch.tensor(photo_indices)[:, None]},
    )


class SurveyDataParser(DataParser):
    config: SurveyDataParserConfig

    def _generate_dataparser_outputs(self, split: str = "train", **_: Any) -> DataparserOutputs:
        survey, box_m = load_survey(self.config.data), self.config.box_m
        survey, indices = crop_survey(survey, box_m) if box_m else (survey, list(range(len(survey.photos))))
        assert survey.bounds is not None
        training, evaluation = _split_photos(indices, self.config.hold_out, bool(box_m))
        indices = training if split == "train" else evaluation
        flags = {"is_held_out": evaluation[0] not in training, "is_tile": bool(box_m)}
        scene_box = survey.frames.to_scene(np.array([survey.bounds.low_m, survey.bounds.high_m]))
        return DataparserOutputs(
            image_filenames=[survey.photos[index].image for index in indices],
            cameras=_build_cameras(survey, indices),
            scene_box=SceneBox(torch.from_numpy(scene_box).float()),
            metadata={"survey": survey, "photo_indices": indices} | flags,
            dataparser_transform=torch.cat([torch.eye(3), -torch.tensor(survey.frames.scene_centre_m)[:, None]], 1),
            dataparser_scale=1 / survey.frames.scene_unit_m,
        )
