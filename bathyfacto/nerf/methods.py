"""The methods that `ns-train` finds through the package's entry points."""

from nerfstudio.cameras.camera_optimizers import CameraOptimizerConfig
from nerfstudio.configs.base_config import LoggingConfig, ViewerConfig
from nerfstudio.engine.optimizers import AdamOptimizerConfig
from nerfstudio.engine.schedulers import ExponentialDecaySchedulerConfig
from nerfstudio.plugins.types import MethodSpecification

from bathyfacto.nerf.paper import PaperModelConfig
from bathyfacto.nerf.schedule import FusedAdamConfig, TrapezoidConfig
from bathyfacto.nerf.surface.losses import PATCH_PX
from bathyfacto.nerf.surface.model import SurfaceModelConfig
from bathyfacto.nerf.trainer import SurveyTrainerConfig
from data_adapters.studio.datamanager import SurveyDataManagerConfig
from water_core.studio.pipeline import StrictPipelineConfig

bathyfacto = MethodSpecification(
    SurveyTrainerConfig(
        method_name="bathyfacto",
        max_num_iterations=2000,
        steps_per_save=500,
        pipeline=StrictPipelineConfig(
            # A batch size of 0 is set in proportion to the survey.
            datamanager=SurveyDataManagerConfig(train_num_rays_per_batch=0, patch_size=PATCH_PX),
            model=SurfaceModelConfig(eval_num_rays_per_chunk=1 << 17),
        ),
        optimizers={
            "shape": {"optimizer": FusedAdamConfig(lr=0.2), "scheduler": TrapezoidConfig(rise=0.1, fall=0.7)},
            "colour": {"optimizer": FusedAdamConfig(lr=0.0015), "scheduler": TrapezoidConfig(fall=0.9)},
            "appearance": {"optimizer": FusedAdamConfig(lr=0.005), "scheduler": TrapezoidConfig()},
        },
        logging=LoggingConfig(profiler="none"),
        viewer=ViewerConfig(num_rays_per_chunk=1 << 17, quit_on_train_completion=True),
        vis="viewer",
    ),
    description="Refraction-corrected bathymetry from drone photos, rebuilt for accuracy and speed.",
)

bathyfacto_paper = MethodSpecification(
    SurveyTrainerConfig(
        method_name="bathyfacto-paper",
        max_num_iterations=100_000,
        steps_per_save=2000,
        mixed_precision=True,
        pipeline=StrictPipelineConfig(
            datamanager=SurveyDataManagerConfig(train_num_rays_per_batch=4096, eval_num_rays_per_batch=4096),
            model=PaperModelConfig(
                average_init_density=0.01,
                disable_scene_contraction=True,
                proposal_initial_sampler="uniform",
                camera_optimizer=CameraOptimizerConfig(mode="off"),
            ),
        ),
        optimizers={
            name: {
                "optimizer": AdamOptimizerConfig(lr=1e-2, eps=1e-15),
                "scheduler": ExponentialDecaySchedulerConfig(lr_final=1e-4, max_steps=200_000),
            }
            for name in ("proposal_networks", "fields")
        },
        logging=LoggingConfig(profiler="none"),
        viewer=ViewerConfig(num_rays_per_chunk=4096, quit_on_train_completion=True),
        vis="viewer",
    ),
    description="BathyFacto as published: a two-media Nerfacto.",
)
