"""Training on a survey, which is prepared first if it is raw."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import psutil

from data_adapters.prepare import PrepareOptions, prepare
from data_adapters.stages.inputs import Viewpoint
from data_adapters.studio.memory import estimate_survey_memory
from water_core.errors import SurveyError
from water_core.studio.trainer import SafeTrainer, SafeTrainerConfig
from water_core.survey import SURVEY_FILE, Survey, load_survey

SURVEY_DIRECTORY = "survey"
_MIN_MACHINE_BYTES = 4e9


@dataclass
class PreparingTrainerConfig(SafeTrainerConfig):
    prepare: PrepareOptions = field(default_factory=PrepareOptions)
    """For a survey that has not been prepared yet."""


def _check_memory(survey: Survey, directory: Path) -> None:
    required_bytes = estimate_survey_memory(survey)
    if required_bytes > max(total_bytes := psutil.virtual_memory().total, _MIN_MACHINE_BYTES):
        cause = f"needs {required_bytes / 1e9:.0f} GB as one model, and this machine has {total_bytes / 1e9:.0f} GB"
        remedy = "map it in tiles with `bathyfacto run`, or train on the raw survey, which is then downscaled to fit"
        raise SurveyError(directory, cause, remedy)


class PreparingTrainer(SafeTrainer):
    config: PreparingTrainerConfig
    viewpoint: ClassVar[Viewpoint | None] = None
    """The viewpoint that the method requires, if any."""

    def _resolve_prepared_survey(self) -> Path:
        data = self.config.pipeline.datamanager.data or self.config.data
        if data is None:
            raise SurveyError("ns-train", "no survey is given", "give its directory as the data option")
        if (data / SURVEY_FILE).is_file():
            if self.config.prepare != PrepareOptions():
                raise SurveyError(data, "is already prepared, so prepare options do not apply", "give the raw survey")
            return data
        if (checkpoint := self.find_resume_checkpoint()) and (checkpoint.parent.parent / SURVEY_DIRECTORY).is_dir():
            return checkpoint.parent.parent / SURVEY_DIRECTORY
        directory = self.base_dir / SURVEY_DIRECTORY
        prepare(data, directory, self.config.prepare, required_viewpoint=self.viewpoint, single_model=True)
        return directory

    def configure_for_data(self) -> None:
        self.config.data = self.config.pipeline.datamanager.data = self._resolve_prepared_survey().resolve()
        self.config.prepare = PrepareOptions()
        survey = load_survey(self.config.data)
        if survey.underwater and self.viewpoint == "air":
            cause = f"was taken under water, and {self.config.method_name} needs photos from the air"
            raise SurveyError(self.config.data, cause, "use the method water-splat")
        if not survey.underwater and not self.config.pipeline.datamanager.dataparser.box_m:
            _check_memory(survey, self.config.data)
        self.configure_schedule(survey)

    def configure_schedule(self, survey: Survey) -> None:
        """Set the steps, batch size and learning rates that depend on the survey."""

    def initialize_model(self) -> None:
        self.pipeline.model.initialize_from_photos(self.pipeline.datamanager)
