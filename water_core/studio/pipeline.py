"""A pipeline that loads only its own checkpoints, and requires every tensor in them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from nerfstudio.pipelines.base_pipeline import VanillaPipeline, VanillaPipelineConfig

from water_core.errors import RunError
from water_core.studio.checkpoints import allow_numpy_scalars
from water_core.studio.exits import convert_to_host_errors

CHECKPOINT_VERSION = 1
_IDENTITY_KEY = "_extra_state"


@dataclass
class StrictPipelineConfig(VanillaPipelineConfig):
    _target: type = field(default_factory=lambda: StrictPipeline)


class StrictPipeline(VanillaPipeline):
    """Its model provides `select_eval_photos()`, and `get_identity()`: values that a checkpoint must match."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        allow_numpy_scalars()  # Nerfstudio's commands build the pipeline, then call torch.load themselves.
        with convert_to_host_errors():
            super().__init__(*args, **kwargs)

    def get_extra_state(self) -> dict[str, Any]:
        return {"format version": CHECKPOINT_VERSION, **self.model.get_identity()}

    def load_pipeline(self, loaded_state: dict[str, Any], step: int, source: Path | str = "the checkpoint") -> None:
        remedy = "load it with the method, survey and settings that made it, or train again"
        with convert_to_host_errors():
            if not isinstance(stored := loaded_state.get(_IDENTITY_KEY), dict):
                raise RunError(source, "was not made by bathyfacto", remedy)
            for name, value in self.get_extra_state().items():
                if stored.get(name) != value:
                    raise RunError(source, f"its {name} is {stored.get(name)}, where this run's is {value}", remedy)
            state = {key.removeprefix("_model."): value for key, value in loaded_state.items() if key != _IDENTITY_KEY}
            try:
                self.model.load_state_dict(state, strict=True)
            except RuntimeError as error:
                raise RunError(source, "its tensors do not fit this model", remedy) from error
            if not self.has_finite_parameters():
                raise RunError(source, "the run diverged", "train again with lower learning rates")
        self.model.update_to_step(step)

    def get_average_image_metrics(self, data_loader: Any, *args: Any, **kwargs: Any) -> dict[str, float]:
        return super().get_average_image_metrics(self.eval().model.select_eval_photos(data_loader), *args, **kwargs)

    def has_finite_parameters(self) -> bool:
        return all(torch.isfinite(parameter).all() for parameter in self.parameters())
