"""Nerfstudio's trainer, changed to run on any machine, resume after being killed, and bind its viewer to loopback."""

import io
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
import yaml
from nerfstudio.engine.trainer import TRAIN_INTERATION_OUTPUT, Trainer, TrainerConfig

from water_core.errors import RunError
from water_core.files import write_atomically
from water_core.studio.checkpoints import find_newest_checkpoint, get_checkpoint_path, list_checkpoints, read_checkpoint
from water_core.studio.exits import convert_to_host_errors
from water_core.studio.pipeline import StrictPipeline

CONFIG_FILE = "config.yml"
LOOPBACK = "127.0.0.1"


@dataclass
class SafeTrainerConfig(TrainerConfig):
    _target: type = field(default_factory=lambda: SafeTrainer)
    run_dir: Path | None = None
    """The run's directory, instead of output-dir/experiment/method/timestamp. A run found there is resumed."""
    save_optimizers: bool = True
    """Without them a checkpoint is a third of the size, and training resumes from it less smoothly."""

    def __setattr__(self, name: str, value: Any) -> None:
        # The viewer has no login, and ns-viewer overrides the method's host with its default, all interfaces.
        if name == "viewer" and value.websocket_host == "0.0.0.0":
            value = replace(value, websocket_host=LOOPBACK)
        super().__setattr__(name, value)

    def get_base_dir(self) -> Path:
        return self.run_dir or super().get_base_dir()

    def save_config(self) -> None:
        """The trainer saves it, so that a command that fails to start does not replace a run's configuration."""


class SafeTrainer(Trainer):
    config: SafeTrainerConfig
    pipeline: StrictPipeline

    def __init__(self, config: SafeTrainerConfig, local_rank: int = 0, world_size: int = 1) -> None:
        if config.machine.device_type == "cuda" and not torch.cuda.is_available():
            config.machine.device_type = "cpu"
        config.set_experiment_name()
        config.run_dir = config.get_base_dir().resolve()
        super().__init__(config, local_rank, world_size)
        self.use_grad_scaler = config.mixed_precision and self.device != "cpu"
        self.grad_scaler = torch.amp.GradScaler(enabled=self.use_grad_scaler)

    def find_resume_checkpoint(self) -> Path | None:
        """The run's own newest checkpoint, or else the one that the configuration names."""
        if paths := list_checkpoints(self.checkpoint_dir):
            return paths[-1]
        if self.config.load_dir is None:
            return self.config.load_checkpoint
        if self.config.load_step is None:
            return find_newest_checkpoint(self.config.load_dir)
        return get_checkpoint_path(self.config.load_dir, self.config.load_step)

    def configure_for_data(self) -> None:
        """Set the configuration that depends on the data, before anything is built."""

    def initialize_model(self) -> None:
        """Called instead of loading a checkpoint, if there is none."""

    def setup(self, test_mode: Literal["test", "val", "inference"] = "val") -> None:
        # Under the lock, so that the viewer does not render an uninitialized model.
        with convert_to_host_errors(), self.train_lock:
            if self.world_size > 1:
                raise RunError("--machine.num-devices", "this method trains on one device", "leave it at 1")
            self.configure_for_data()
            super().setup(test_mode)
            stored = copy(self.config)
            stored.load_dir = stored.load_step = stored.load_checkpoint = stored.load_config = None
            with write_atomically(self.base_dir / CONFIG_FILE) as staged_path:
                staged_path.write_text(yaml.dump(stored), "utf8")
            if self._start_step and not list_checkpoints(self.checkpoint_dir):
                self.save_checkpoint(self._start_step - 1)

    def _load_checkpoint(self) -> None:
        if (path := self.find_resume_checkpoint()) is None:
            self.initialize_model()
            return
        state = read_checkpoint(path)
        self.pipeline.load_pipeline(state["pipeline"], state["step"], path)
        self._start_step = state["step"] + 1
        self.optimizers.load_optimizers(state["optimizers"])
        if self.config.load_scheduler:
            self.optimizers.load_schedulers(state["schedulers"])
        if state["scalers"]:  # Empty when it was trained on a CPU.
            self.grad_scaler.load_state_dict(state["scalers"])

    def train(self) -> None:
        """Up to `max_num_iterations` in all; Nerfstudio would add that many to a resumed run."""
        steps = self.config.max_num_iterations
        if self._start_step < steps:
            self.config.max_num_iterations = steps - self._start_step
            try:
                with convert_to_host_errors():
                    super().train()
            finally:
                self.config.max_num_iterations = steps

    def train_iteration(self, step: int) -> TRAIN_INTERATION_OUTPUT:
        result = super().train_iteration(step)
        # Only on the steps that log the loss anyway: reading it synchronizes with the GPU.
        if step % self.config.logging.steps_per_log == 0 and not torch.isfinite(result[0]):
            raise self._make_divergence_error(step)
        return result

    def _make_divergence_error(self, step: int) -> RunError:
        return RunError(self.base_dir, f"training diverged by step {step}", "train again with lower learning rates")

    def save_checkpoint(self, step: int) -> None:
        if not self.pipeline.has_finite_parameters():
            raise self._make_divergence_error(step)
        optimizers = self.optimizers.optimizers if self.config.save_optimizers else {}
        state = {
            "step": step,
            "pipeline": self.pipeline.state_dict(),
            "optimizers": {name: optimizer.state_dict() for name, optimizer in optimizers.items()},
            "schedulers": {name: scheduler.state_dict() for name, scheduler in self.optimizers.schedulers.items()},
            "scalers": self.grad_scaler.state_dict(),
        }
        # Staged outside the checkpoint directory, because any other file there breaks Nerfstudio's loader.
        path = get_checkpoint_path(self.checkpoint_dir, step)
        with write_atomically(path, scratch_directory=self.base_dir) as staged_path:
            torch.save(state, buffer := io.BytesIO())  # On a full disk torch's own writer would hide the cause.
            staged_path.write_bytes(buffer.getbuffer())
        if self.config.save_only_latest_checkpoint:
            for old_path in set(list_checkpoints(self.checkpoint_dir)) - {path}:
                old_path.unlink()
