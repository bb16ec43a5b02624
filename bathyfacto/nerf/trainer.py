"""The trainer of both fields."""

from dataclasses import dataclass, field

from bathyfacto.nerf.schedule import TrapezoidConfig
from data_adapters.studio.trainer import PreparingTrainer, PreparingTrainerConfig
from water_core.survey import Survey

_STEPS_PER_EPOCH, _MIN_BATCH_SIZE = 500, 8192


def compute_batch_size(photo_pixels: int) -> int:
    """In rays, so that every survey takes the same number of steps and epochs."""
    return max(photo_pixels // _STEPS_PER_EPOCH // 1024 * 1024, _MIN_BATCH_SIZE)


@dataclass
class SurveyTrainerConfig(PreparingTrainerConfig):
    _target: type = field(default_factory=lambda: SurveyTrainer)


class SurveyTrainer(PreparingTrainer):
    viewpoint = "air"

    def configure_schedule(self, survey: Survey) -> None:
        assert survey.bounds is not None
        if (datamanager := self.config.pipeline.datamanager).train_num_rays_per_batch == 0:
            datamanager.train_num_rays_per_batch = compute_batch_size(sum(survey.pixel_counts))
        for name, group in self.config.optimizers.items():
            if isinstance(schedule := group["scheduler"], TrapezoidConfig):
                schedule.steps = self.config.max_num_iterations
                schedule.unit = survey.bounds.pixel_m if name == "shape" else 1.0

    def train(self) -> None:
        self.pipeline.model.exclude_missing_rays(self.pipeline.datamanager.train_rays)
        super().train()
