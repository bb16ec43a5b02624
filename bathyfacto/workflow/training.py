"""Training a prepared survey, and opening a trained run, from Python."""

import copy
from os.path import normpath
from pathlib import Path

import torch
from nerfstudio.engine.callbacks import TrainingCallback, TrainingCallbackLocation
from nerfstudio.utils.rich_utils import CONSOLE

from bathyfacto.nerf.methods import bathyfacto, bathyfacto_paper
from bathyfacto.nerf.trainer import compute_batch_size
from bathyfacto.workflow.options import TrainOptions
from bathyfacto.workflow.tiling import Tile
from data_adapters.studio.trainer import SURVEY_DIRECTORY, PreparingTrainerConfig
from water_core.progress import Progress, ignore_progress
from water_core.studio.checkpoints import find_newest_checkpoint, read_checkpoint
from water_core.studio.configs import read_config
from water_core.studio.pipeline import StrictPipeline
from water_core.studio.trainer import CONFIG_FILE
from water_splat.methods import water_splat

type OpenedRun = tuple[PreparingTrainerConfig, StrictPipeline, int]
METHODS = {spec.config.method_name: spec.config for spec in (bathyfacto, bathyfacto_paper, water_splat)}


def build_training_config(
    prepared: Path, run: Path, options: TrainOptions, tile: Tile | None = None
) -> PreparingTrainerConfig:
    """The method's defaults, with no viewer and no log."""
    config = copy.deepcopy(METHODS[options.method])
    config.data, config.run_dir, config.vis = prepared, run, "none"
    config.max_num_iterations = options.steps or config.max_num_iterations
    config.pipeline.datamanager.dataparser.hold_out = options.hold_out
    config.pipeline.model.refraction = options.refraction
    config.logging.local_writer.enable = False
    if tile:
        config.pipeline.datamanager.dataparser.box_m = tile.box_m
        config.pipeline.datamanager.train_num_rays_per_batch = compute_batch_size(tile.photo_pixels)
        # A tile is quick to retrain, and the optimizer states of a thousand tiles would fill the disk.
        config.steps_per_save, config.save_optimizers = config.max_num_iterations, False
    return config


def train_model(config: PreparingTrainerConfig, progress: Progress = ignore_progress) -> StrictPipeline:
    """Train to the last step, from the run's newest checkpoint if it has one."""
    with torch.random.fork_rng(), CONSOLE.capture():
        torch.manual_seed(config.machine.seed)
        progress("Matching", 0, None)
        trainer = config.setup()
        trainer.setup()
        total = config.max_num_iterations  # Set-up may choose it, and resuming changes it during training.
        locations = [TrainingCallbackLocation.AFTER_TRAIN_ITERATION]
        trainer.callbacks.append(TrainingCallback(locations, lambda step: progress("Training", step + 1, total), 1))
        trainer.train()
    return trainer.pipeline


def open_run(run: Path) -> OpenedRun:
    """A run's configuration, its pipeline on the best available device, and its last step. The run may have moved."""
    path = run if run.is_file() else run / CONFIG_FILE
    config = read_config(path)
    assert isinstance(config, PreparingTrainerConfig)
    for relative in (SURVEY_DIRECTORY, f"../../{SURVEY_DIRECTORY}"):  # The second is a tile's.
        if config.run_dir and config.data == Path(normpath(config.run_dir / relative)):
            config.data = config.pipeline.datamanager.data = Path(normpath(path.parent.resolve() / relative))
    config.run_dir = path.parent
    checkpoint_path = find_newest_checkpoint(config.get_checkpoint_dir())
    state = read_checkpoint(checkpoint_path)
    pipeline = config.pipeline.setup(device="cuda" if torch.cuda.is_available() else "cpu", test_mode="test")
    pipeline.load_pipeline(state["pipeline"], state["step"], checkpoint_path)
    return config, pipeline.eval(), state["step"]
