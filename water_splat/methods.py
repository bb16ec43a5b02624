"""The method that `ns-train` finds through the package's entry points."""

from nerfstudio.configs.base_config import LoggingConfig, ViewerConfig
from nerfstudio.engine.schedulers import ExponentialDecaySchedulerConfig
from nerfstudio.plugins.types import MethodSpecification

from water_core.studio.pipeline import StrictPipelineConfig
from water_splat.datamanager import PhotoDataManagerConfig
from water_splat.model import WaterSplatConfig
from water_splat.trainer import SplatAdamConfig, SplatTrainerConfig

_LEARNING_RATES = {
    "means": (0.03, 0.003),  # In units of each Gaussian's size.
    "scales": (0.015, 0.003),
    "quats": (0.003, 0.0006),
    "opacities": (0.05, 0.02),
    "shades": (0.005, 0.001),
    "medium": (1e-4, 1e-5),  # Low: single pixels constrain it less well than the patches that initialised it.
}
"""At the first step and at the last."""

water_splat = MethodSpecification(
    SplatTrainerConfig(
        method_name="water-splat",
        max_num_iterations=0,  # Set in proportion to the photo count.
        steps_per_save=500,
        steps_per_eval_batch=0,
        pipeline=StrictPipelineConfig(datamanager=PhotoDataManagerConfig(), model=WaterSplatConfig()),
        optimizers={
            name: {"optimizer": SplatAdamConfig(lr=first), "scheduler": ExponentialDecaySchedulerConfig(lr_final=last)}
            for name, (first, last) in _LEARNING_RATES.items()
        },
        logging=LoggingConfig(profiler="none"),
        viewer=ViewerConfig(num_rays_per_chunk=1 << 15, quit_on_train_completion=True),
        vis="viewer",
    ),
    description="Gaussian splatting through water, from below or from the air.",
)
