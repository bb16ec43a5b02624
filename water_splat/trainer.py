"""The trainer of the splats."""

from dataclasses import dataclass, field

from nerfstudio.engine.optimizers import AdamOptimizerConfig
from nerfstudio.engine.schedulers import ExponentialDecaySchedulerConfig

from data_adapters.studio.trainer import PreparingTrainer, PreparingTrainerConfig
from water_core.survey import Survey

_UNDERWATER_EPOCHS, _AERIAL_EPOCHS, _MIN_STEPS, _MAX_STEPS = 20, 8, 400, 30_000
"""From the air the views are similar, and more epochs only let the Gaussians tilt and drift."""


@dataclass
class SplatAdamConfig(AdamOptimizerConfig):
    eps: float = 1e-15
    fused: bool = True


@dataclass
class SplatTrainerConfig(PreparingTrainerConfig):
    _target: type = field(default_factory=lambda: SplatTrainer)


class SplatTrainer(PreparingTrainer):
    def configure_schedule(self, survey: Survey) -> None:
        if self.config.max_num_iterations == 0:
            epochs = _UNDERWATER_EPOCHS if survey.underwater else _AERIAL_EPOCHS
            self.config.max_num_iterations = min(max(epochs * len(survey.photos), _MIN_STEPS), _MAX_STEPS)
        for group in self.config.optimizers.values():
            if isinstance(schedule := group["scheduler"], ExponentialDecaySchedulerConfig):
                schedule.max_steps = self.config.max_num_iterations
