"""Adapting a feed-forward network to new water, in an output directory from which the same call resumes."""

import hashlib
import math
import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from bathyfacto.workflow.locking import lock_output_directory
from data_adapters.clips.clips import Clips
from data_adapters.clips.sources import open_clips
from water_core.errors import RunError, SurveyError
from water_core.progress import Progress, ignore_progress
from water_recon.architecture import Architecture
from water_recon.nets.blocks import configure_blocks
from water_recon.training.batch import Batch
from water_recon.training.initialization import load_initial_network, read_initial_config
from water_recon.training.loop import STATE_FILE, join_process_group, run_training
from water_recon.training.recipes import BatchSpec, Source, SourceSize, create_recipe
from water_recon.training.settings import PAPER_SETTINGS, Settings, make_small_settings
from water_recon.weights import Announce, ModelConfig, locate_weights, write_model

MODEL_DIRECTORY = "model"
_DIGEST_SCHEMAS: dict[type, str] = {
    Settings: "Settings supervised_steps self_steps images views aspects backbone_rate head_rate self_rate muon "
    "frozen_encoder recompute add_water jerlov_share water_types zoom turns teacher_frames camera_weight "
    "matching_weight pixel_stride restore_every seed",
    ModelConfig: "ModelConfig architecture trained restores",
    Architecture: "Architecture kind encoder_width encoder_blocks encoder_heads encoder_registers width heads rounds "
    "head_blocks taps dense_widths dense_fused dense_hidden restorer_widths long_side window",
}
"""The label and the fields with which stored digests were computed. Never edit them."""


@dataclass(frozen=True)
class Adaptation:
    """The initial weights, the data as paths for `open_clips`, and overrides of the recipe's `Settings`."""

    weights: str | Path
    recipe: Literal["wat3r", "wat3r-xu"] | None = None
    in_air: tuple[Path, ...] = ()
    labelled: tuple[Path, ...] = ()
    footage: tuple[Path, ...] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict)


class AdaptationResult(NamedTuple):
    completed_steps: int
    step_count: int
    model_directory: Path | None
    """None until all the steps are completed."""


def _open_sources(adaptation: Adaptation, cache_megabytes: float) -> dict[Source, Clips]:
    sources: dict[Source, Clips] = {}
    for source in "in_air", "labelled", "footage":
        sequences = []
        for path in getattr(adaptation, source):
            clips = open_clips([path]) if source == "footage" else open_clips([path]).labelled()
            usable = [sequence for sequence in clips.sequences if sequence.frame_count > 1]
            if not usable and source == "footage":
                raise SurveyError(path, "has no two consecutive frames", "give a video or a directory of frames")
            if not usable:
                raise SurveyError(path, "has no frames with both depth maps and poses", "give it as `footage`")
            sequences += usable
        if sequences:
            sources[source] = Clips(sequences, cache_megabytes)
    if not sources:
        raise RunError("adapt", "no data is given", "give `footage`, `in_air` or `labelled`")
    return sources


def _resolve_settings(adaptation: Adaptation, initial: ModelConfig) -> Settings:
    """The preset for the network's size, without any stage that has no data, and with the overrides."""
    arch = initial.architecture
    preset = make_small_settings(arch.kind) if arch.width < arch.encoder_width else PAPER_SETTINGS[arch.kind]
    stage_data = {"supervised_steps": adaptation.in_air or adaptation.labelled, "self_steps": adaptation.footage}
    skipped_stages: dict[str, Any] = {name: 0 for name, paths in stage_data.items() if not paths}
    settings = replace(preset, **(skipped_stages | dict(adaptation.overrides)))
    if settings.supervised_steps and "supervised_steps" in skipped_stages:
        raise RunError("`supervised_steps`", "there is no labelled data", "give `in_air` or `labelled`")
    if bool(settings.self_steps) != bool(adaptation.footage):
        raise RunError("`self_steps`", "self-supervised steps and `footage` require each other", "give both or neither")
    if not settings.supervised_steps and not initial.trained:
        cause = "leaves modules of the network untrained, and footage alone cannot train them"
        raise RunError(adaptation.weights, cause, "give `in_air` or `labelled` data, and some supervised steps")
    return settings


def _derive_final_config(adaptation: Adaptation, initial: ModelConfig, settings: Settings) -> ModelConfig:
    """Only synthetic Jerlov water has the labels that the water head needs."""
    if initial.architecture.kind == "wat3r":
        return replace(initial, trained=True)
    has_labels = bool(adaptation.in_air and settings.supervised_steps and settings.add_water and settings.jerlov_share)
    restores = has_labels or (initial.restores and (settings.add_water or not settings.supervised_steps))
    if settings.self_steps and not restores:
        cause = "WAT3R learns from footage through its restored images, and nothing trains its restorer"
        raise RunError("`footage`", cause, "give `in_air` data too, with Jerlov water added to it")
    return replace(initial, trained=True, restores=restores)


def _sample_batch(sources: Mapping[Source, Clips], spec: BatchSpec, seed: tuple[int, ...]) -> Batch:
    clips = sources[spec.source].batch(seed, spec.clip_count, spec.frame_count, (spec.width, spec.height))
    unused_names = {"in_air": ("clear",), "labelled": (), "footage": Batch._fields[1:]}[spec.source]
    arrays = {name: getattr(clips, name) for name in Batch._fields if name not in unused_names}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items() if array is not None}
    for name in tensors.keys() & {"images", "clear"}:
        tensors[name] = tensors[name].permute(0, 1, 4, 2, 3).contiguous() / 255
    return Batch(**tensors)


def _format_for_digest(value: Any) -> str:
    """Like `repr`, but a field outside `_DIGEST_SCHEMAS` appears only if it differs from its default."""
    if type(value) not in _DIGEST_SCHEMAS:
        return repr(value)
    label, *names = _DIGEST_SCHEMAS[type(value)].split()
    names += sorted(f.name for f in fields(value) if f.name not in names and getattr(value, f.name) != f.default)
    return f"{label}({', '.join(f'{name}={_format_for_digest(getattr(value, name))}' for name in names)})"


def _compute_digest(weights_path: Path, settings: Settings, config: ModelConfig, sources: dict[Source, Clips]) -> str:
    sizes = {name: [(Path(s.name).name, s.frame_count) for s in clips.sequences] for name, clips in sources.items()}
    values = (weights_path.stat().st_size, weights_path.stat().st_mtime_ns), settings, config, sizes
    return hashlib.sha256(f"({', '.join(map(_format_for_digest, values))})".encode()).hexdigest()


def adapt_network(
    adaptation: Adaptation,
    output_directory: Path,
    minutes: float = math.inf,
    device: str | None = None,
    compile: bool = False,
    cache_megabytes: float = 2000,
    progress: Progress = ignore_progress,
    announce: Announce = print,
) -> AdaptationResult | None:
    """Train until the last step, or for `minutes`. Under torchrun, all processes but rank 0 return None."""
    if not minutes >= 0:
        raise RunError("`minutes`", f"{minutes} is out of range", "give 0 or more")
    deadline = time.monotonic() + 60 * minutes
    sources = _open_sources(adaptation, cache_megabytes)
    with join_process_group(device) as process:
        if process.rank:
            progress, announce = ignore_progress, lambda _: None
        weights_path = locate_weights(adaptation.weights, announce)
        initial_config = read_initial_config(weights_path, adaptation.recipe)
        settings = _resolve_settings(adaptation, initial_config)
        final_config = _derive_final_config(adaptation, initial_config, settings)
        digest = _compute_digest(weights_path, settings, final_config, sources)
        lock = lock_output_directory(output_directory, digest, MODEL_DIRECTORY, "choose a new directory")
        with nullcontext() if process.rank else lock:
            process.reduce_any(False)  # The other ranks wait until rank 0 holds the lock.
            network = load_initial_network(weights_path, initial_config, settings.seed).to(process.device)
            sizes = {name: SourceSize(len(clips), clips.max_frame_count) for name, clips in sources.items()}
            recipe = create_recipe(network, settings, sizes)
            configure_blocks(network, settings.recompute, compile)
            steps = run_training(recipe, partial(_sample_batch, sources), output_directory, process, progress, deadline)
            model_directory = output_directory / MODEL_DIRECTORY if steps == recipe.step_count else None
            if model_directory and not process.rank:
                write_model(model_directory, final_config, network.state_dict())
                (output_directory / STATE_FILE).unlink(missing_ok=True)
    return None if process.rank else AdaptationResult(steps, recipe.step_count, model_directory)
