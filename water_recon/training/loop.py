"""The training loop, in one process or under torchrun. A step's randomness depends only on its index, so it resumes."""

import json
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import distributed, nn

from water_core.errors import RunError
from water_core.files import write_atomically
from water_core.progress import Progress
from water_recon.devices import retain_freed_memory, select_device
from water_recon.training.batch import Batch
from water_recon.training.optimizer import Optimizer
from water_recon.training.recipes import BatchSpec, Recipe
from water_recon.weights import read_tensors

STATE_FILE, LOG_FILE = "state.safetensors", "losses.jsonl"
_STATE_VERSION = 1
_SAVE_INTERVAL_S, _LOG_INTERVAL_STEPS, _MAX_NON_FINITE_STEPS = 600, 100, 20
type BatchSampler = Callable[[BatchSpec, tuple[int, ...]], Batch]
"""The second argument is the random seed, which alone determines the clips."""


class Process(NamedTuple):
    rank: int
    world_size: int
    device: torch.device

    def reduce_any(self, flag: bool) -> bool:
        """Whether `flag` is set in any process. It is also a barrier."""
        if self.world_size == 1:
            return flag
        flags = torch.tensor(float(flag), device=self.device)
        distributed.all_reduce(flags)
        return bool(flags)


@contextmanager
def join_process_group(device_name: str | None) -> Iterator[Process]:
    """Under torchrun, each process gets its own GPU if there are any."""
    if not distributed.is_torchelastic_launched():
        yield Process(0, 1, select_device(device_name))
        return
    use_gpu = device_name != "cpu" and torch.cuda.is_available()
    device = select_device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpu else device_name)
    if use_gpu:
        torch.cuda.set_device(device)
    # A 1 x 1 kernel has the same layout in either memory format, whatever its strides.
    warnings.filterwarnings("ignore", "Grad strides do not match")
    distributed.init_process_group("nccl" if use_gpu else "gloo")
    try:
        yield Process(distributed.get_rank(), distributed.get_world_size(), device)
    finally:
        distributed.destroy_process_group()


def _save_state(path: Path, networks: nn.Module, optimizer: Optimizer, step: int) -> None:
    metadata = {"step": torch.tensor(step), "version": torch.tensor(_STATE_VERSION)}
    tensors = networks.state_dict() | optimizer.get_state() | metadata
    with write_atomically(path) as staged_path:
        save_file({key: value.cpu().contiguous() for key, value in tensors.items()}, staged_path)


def _load_state(path: Path, networks: nn.Module, optimizer: Optimizer) -> int:
    tensors = read_tensors(path)
    if tensors.get("version") != _STATE_VERSION or not networks.state_dict().keys() <= tensors.keys():
        raise RunError(path, "is not a checkpoint of this training", "choose a new directory")
    networks.load_state_dict({key: tensors[key] for key in networks.state_dict()})
    optimizer.load_state(tensors)
    return int(tensors["step"])


def _flush_losses(path: Path, step: int, history: dict[str, list[float]]) -> None:
    means = {name: round(float(np.mean(values)), 5) for name, values in history.items()}
    with path.open("a") as log:
        log.write(json.dumps({"step": step, **means}) + "\n")
    history.clear()


def run_training(
    recipe: Recipe, sample_batch: BatchSampler, directory: Path, process: Process, progress: Progress, deadline: float
) -> int:
    """Resume from `directory` until the last step or the `time.monotonic` deadline. Return the completed step count."""
    retain_freed_memory()
    networks = nn.ModuleDict({"network": recipe.network, "companions": recipe.frozen_networks})
    optimizer = Optimizer(recipe.network, recipe.settings)
    state_path = directory / STATE_FILE
    first_step = _load_state(state_path, networks, optimizer) if state_path.is_file() else 0
    history: dict[str, list[float]] = defaultdict(list)
    saved_at = time.monotonic()
    non_finite_count = 0

    def load_batch(step: int) -> tuple[BatchSpec, Batch]:
        return (spec := recipe.sample_batch_spec(step)), sample_batch(spec, (recipe.settings.seed, step, process.rank))

    with ThreadPoolExecutor(1) as loader:
        prefetch = loader.submit(load_batch, first_step)
        for step in range(first_step, recipe.step_count):
            progress("Training", step, recipe.step_count)
            spec, batch = prefetch.result()
            prefetch = loader.submit(load_batch, min(step + 1, recipe.step_count - 1))
            recipe.begin_step(step)
            if process.world_size > 1 and step in (first_step, recipe.settings.supervised_steps):
                # Each stage may train different parameters. Release the previous wrapper's hooks first.
                recipe.student = recipe.network
                recipe.student = nn.parallel.DistributedDataParallel(recipe.network, find_unused_parameters=True)
            batch = Batch._make(tensor if tensor is None else tensor.to(process.device) for tensor in batch)
            rng = np.random.default_rng([recipe.settings.seed, step, process.rank, 1])
            losses = recipe.compute_losses(step, spec, batch, rng)
            values = torch.stack(list(losses.values()))
            values.sum().backward()
            if optimizer.apply_gradients(*recipe.get_schedule(step)):
                non_finite_count = 0
                for name, value in zip(losses, values.tolist(), strict=True):
                    history[name].append(value)
            elif (non_finite_count := non_finite_count + 1) == _MAX_NON_FINITE_STEPS:
                cause = f"the gradients were not finite in {non_finite_count} consecutive steps, up to step {step}"
                raise RunError(directory, cause, "check the depth maps and poses, or lower the learning rates")
            is_finished = step + 1 == recipe.step_count
            must_stop = is_finished or process.reduce_any(time.monotonic() > deadline)
            if process.rank == 0 and (must_stop or (step + 1) % _LOG_INTERVAL_STEPS == 0):
                _flush_losses(directory / LOG_FILE, step + 1, history)
            if process.rank == 0 and not is_finished and (must_stop or time.monotonic() > saved_at + _SAVE_INTERVAL_S):
                _save_state(state_path, networks, optimizer, step + 1)
                saved_at = time.monotonic()
            if must_stop:
                break
    return step + 1
