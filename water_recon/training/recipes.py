"""Each paper's training recipe: the batch that a step needs, and its losses."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from water_recon import geometry
from water_recon.architecture import compute_frame_size
from water_recon.devices import has_native_bfloat16
from water_recon.nets.pi3 import Wat3RXu
from water_recon.nets.wat3r import Wat3R
from water_recon.training import augment, matching, synthesis, wat3r_losses, xu_losses
from water_recon.training.batch import Batch, Geometry, compute_masked_mean
from water_recon.training.initialization import TrainableNetwork, get_global_blocks
from water_recon.training.settings import Settings

type Source = Literal["in_air", "labelled", "footage"]
"""Labelled clips to which water may be added, labelled underwater clips, and unlabelled clips."""
type Losses = dict[str, Tensor]


class SourceSize(NamedTuple):
    sequence_count: int
    max_frame_count: int


class BatchSpec(NamedTuple):
    """The shape of one step's batch. It is the same in every process, so that all use the same parameters."""

    source: Source
    clip_count: int
    frame_count: int
    height: int
    width: int
    student_frame_count: int


class Recipe(ABC):
    footage_probability: float
    """Of a step after the supervised ones."""

    def __init__(self, network: TrainableNetwork, settings: Settings, sources: Mapping[Source, SourceSize]) -> None:
        self.network, self.settings, self.sources = network, settings, sources
        self.student: nn.Module = network
        """`network`, or its DistributedDataParallel wrapper."""
        self.frozen_networks = nn.ModuleDict()
        """They receive no gradient, and are saved with the training state."""
        self.device = next(network.parameters()).device
        self.step_count = settings.supervised_steps + settings.self_steps
        network.encoder.requires_grad_(not settings.frozen_encoder)

    def sample_batch_spec(self, step: int) -> BatchSpec:
        rng = np.random.default_rng([self.settings.seed, step])
        labelled: list[Source] = [source for source in self.sources if source != "footage"]
        source: Source = "footage"
        if labelled and (step < self.settings.supervised_steps or rng.random() >= self.footage_probability):
            counts = np.array([self.sources[source].sequence_count for source in labelled])
            source = labelled[rng.choice(len(counts), p=counts / counts.sum())]
        max_count = self.sources[source].max_frame_count
        view_count = min(int(rng.choice(self.settings.views)), max_count)
        frame_count = min(self.get_footage_length(view_count), max_count) if source == "footage" else view_count
        size = compute_frame_size(round(1000 * rng.choice(self.settings.aspects)), 1000, self.network.arch.long_side)
        return BatchSpec(source, max(1, self.settings.images // view_count), frame_count, *size, view_count)

    def compute_losses(self, step: int, spec: BatchSpec, batch: Batch, rng: Generator) -> Losses:
        """The weighted terms of the objective."""
        if spec.source == "footage":
            return self.compute_footage_losses(step, batch.images, spec.student_frame_count, rng)
        batch = augment.reframe_clips(augment.shuffle_frames(batch, rng), self.settings.zoom, rng)
        assert batch.depth is not None and batch.world_from_cameras is not None and batch.intrinsics is not None
        labels = Geometry(batch.depth, batch.world_from_cameras, batch.intrinsics).normalise_frame()
        add_water = spec.source == "in_air" and self.settings.add_water
        with matching.record_block_calls(block := get_global_blocks(self.network)[0]) as calls:
            losses = self.compute_label_losses(step, batch, labels, add_water, rng)
        losses["camera"] = self.settings.camera_weight * losses["camera"]
        if weight := self.settings.matching_weight:
            with self._enable_autocast():
                queries, keys, _ = block.project_qkv(calls[0].inputs, calls[0].rotary)
            static_labels = labels if batch.static is None else labels._replace(depth=labels.depth * batch.static)
            matches = matching.compute_true_matches(static_labels, self.get_reference_mask(spec.student_frame_count))
            losses["attention"] = weight * matching.compute_attention_loss(queries, keys, matches)
            losses["motion"] = 2 * weight * matching.compute_motion_loss(calls[0], matches)
        return losses

    def _enable_autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=has_native_bfloat16(self.device))

    def _add_water(self, images: Tensor, labels: Geometry, rng: Generator) -> tuple[Tensor, Tensor | None]:
        """Also return the water's coefficients, if they are constant over each clip."""
        if rng.random() < self.settings.jerlov_share:
            return synthesis.add_jerlov_water(images, labels, self.settings.water_types, rng)
        return synthesis.add_random_water(images, labels.depth, rng), None

    def _sample_pixels(self, rng: Generator) -> slice:
        return slice(int(rng.integers(self.settings.pixel_stride)), None, self.settings.pixel_stride)

    def _run_student(self, images: Tensor, **options: bool | slice) -> Any:
        with self._enable_autocast():
            return self.student(images, **options)

    def get_footage_length(self, view_count: int) -> int:
        return view_count

    @abstractmethod
    def get_reference_mask(self, view_count: int) -> Tensor:
        """Entry i, j is whether frame i's pose is predicted relative to frame j's."""

    @abstractmethod
    def get_schedule(self, step: int) -> tuple[int, int, float]:
        """The step within its learning-rate schedule, that schedule's length, and a factor on the rates."""

    @abstractmethod
    def begin_step(self, step: int) -> None: ...

    @abstractmethod
    def compute_label_losses(
        self, step: int, batch: Batch, labels: Geometry, add_water: bool, rng: Generator
    ) -> Losses: ...

    @abstractmethod
    def compute_footage_losses(self, step: int, images: Tensor, view_count: int, rng: Generator) -> Losses: ...


class MeanTeacherRecipe(Recipe):
    """Wat3R (Ren et al., section 3.2)."""

    footage_probability = 0.25
    _EMA_DECAY, _EMA_START_STEP = 0.996, 500

    def __init__(self, network: Wat3R, settings: Settings, sources: Mapping[Source, SourceSize]) -> None:
        super().__init__(network, settings, sources)
        if settings.self_steps:
            teacher = self.frozen_networks["teacher"] = deepcopy(network).requires_grad_(False)
            del teacher.point_head

    def get_footage_length(self, view_count: int) -> int:
        return max(view_count, self.settings.teacher_frames, view_count * self.settings.teacher_frames // 8)

    def get_reference_mask(self, view_count: int) -> Tensor:
        return (torch.arange(view_count, device=self.device) == 0).expand(view_count, -1)

    def get_schedule(self, step: int) -> tuple[int, int, float]:
        return step, self.step_count, 1.0 if self.settings.supervised_steps else self.settings.self_rate

    def get_footage_weight(self, step: int) -> float:
        return min(0.5, (step + 1 - self.settings.supervised_steps) / self.settings.self_steps)

    @torch.no_grad()
    def begin_step(self, step: int) -> None:
        if self.frozen_networks:
            is_averaging = step > min(self._EMA_START_STEP, self.settings.supervised_steps)
            student_weights = dict(self.network.named_parameters())
            for name, weight in self.frozen_networks["teacher"].named_parameters():
                weight.lerp_(student_weights[name], 1 - self._EMA_DECAY if is_averaging else 1.0)

    def compute_label_losses(
        self, step: int, batch: Batch, labels: Geometry, add_water: bool, rng: Generator
    ) -> Losses:
        images = augment.jitter_colours(batch.images, rng)
        if add_water:
            images, _ = self._add_water(images, labels, rng)
        pixels = self._sample_pixels(rng)
        with matching.record_block_calls(get_global_blocks(self.network)[-1]) as calls:
            output = self._run_student(images, with_points=True, pixels=pixels)
        losses = wat3r_losses.compute_view_losses(output, labels, pixels)
        if self.settings.matching_weight:
            hint_loss = matching.compute_pose_hint_loss(calls[0].outputs, wat3r_losses.encode_cameras(labels))
            losses["pose hint"] = 2 * self.settings.matching_weight * hint_loss
        return losses

    def compute_footage_losses(self, step: int, images: Tensor, view_count: int, rng: Generator) -> Losses:
        clip_count, frame_count, _, height, width = images.shape
        images = augment.shuffle_frames(Batch(images), rng).images
        with torch.no_grad(), self._enable_autocast():
            teacher_output = self.frozen_networks["teacher"](images)
        frame_indices = rng.permutation(frame_count)[:view_count].tolist()
        images = images[:, frame_indices]
        cameras = geometry.decode_cameras(teacher_output.pose_codes[-1][:, frame_indices], height, width)
        teacher = Geometry(teacher_output.depth[:, frame_indices], *cameras)
        if self.settings.turns:
            shared_turns = rng.integers(4)
            size = (width, height) if shared_turns % 2 else (height, width)
            quarter_turns = shared_turns + rng.integers(4, size=(clip_count, view_count))
            images, teacher = augment.rotate_frames(images, teacher, quarter_turns, size)
        teacher = teacher._replace(world_from_cameras=geometry.to_first_camera_frame(teacher.world_from_cameras))
        static_mask = wat3r_losses.compute_static_mask(teacher)
        output = self._run_student(augment.jitter_colours(images, rng), with_points=True)
        losses = {f"per-view {name}": loss for name, loss in wat3r_losses.compute_view_losses(output, teacher).items()}
        depth, confidence = output.depth, output.depth_confidence
        losses["cross-view"] = wat3r_losses.compute_cross_view_loss(depth, confidence, teacher, static_mask)
        return {name: self.get_footage_weight(step) * loss for name, loss in losses.items()}


class TwoStageRecipe(Recipe):
    """WAT3R (Xu et al., section 3.3)."""

    footage_probability = 1.0
    network: Wat3RXu

    def __init__(self, network: Wat3RXu, settings: Settings, sources: Mapping[Source, SourceSize]) -> None:
        super().__init__(network, settings, sources)
        self.perceptual_encoder = self.frozen_networks["perceiver"] = deepcopy(network.encoder).requires_grad_(False)
        del self.perceptual_encoder.blocks[2:]

    def get_reference_mask(self, view_count: int) -> Tensor:
        return geometry.make_off_diagonal_mask(view_count, self.device)

    def get_schedule(self, step: int) -> tuple[int, int, float]:
        if step < self.settings.supervised_steps:
            return step, self.settings.supervised_steps, 1.0
        return step - self.settings.supervised_steps, self.settings.self_steps, self.settings.self_rate

    def begin_step(self, step: int) -> None:
        if step >= self.settings.supervised_steps:
            # Constant images would minimise the reprojection loss, so freeze every module that produces them.
            for module in self.network.encoder, self.network.restorer, self.network.water_head:
                module.requires_grad_(False)

    def compute_label_losses(
        self, step: int, batch: Batch, labels: Geometry, add_water: bool, rng: Generator
    ) -> Losses:
        clear = batch.images * (labels.depth > 0)[:, :, None] if add_water else batch.clear
        images, water = self._add_water(batch.images, labels, rng) if add_water else (batch.images, None)
        with_water = self.settings.add_water and step % self.settings.restore_every == 0
        pixels = self._sample_pixels(rng)
        output = self._run_student(images, with_water=with_water, pixels=pixels)
        true_points = labels.select_pixels(pixels).camera_points
        is_valid = true_points[..., 2] > 0
        scale = xu_losses.fit_scale(output.points, true_points)
        errors = xu_losses.compute_point_errors(scale[:, None, None, None, None] * output.points, true_points)
        losses = {
            "points": compute_masked_mean(errors, is_valid),
            "camera": 0.2 * xu_losses.compute_camera_loss(output.world_from_cameras, scale, labels.world_from_cameras),
            "confidence": 0.1 * xu_losses.compute_confidence_loss(output.confidence_logits, errors, is_valid),
        }
        if with_water:
            inputs, restored = images[..., pixels, pixels], output.restored[..., pixels, pixels]
            losses["formation"] = 0.3 * xu_losses.compute_formation_loss(inputs, restored, output.points, output.water)
        if with_water and clear is not None:
            with self._enable_autocast():
                loss = xu_losses.compute_restoration_loss(output.restored, clear, self.perceptual_encoder)
            losses["restoration"] = 0.5 * loss
        if with_water and water is not None:
            losses["water"] = 0.3 * (output.water - water).square().mean()
        return losses

    def compute_footage_losses(self, step: int, images: Tensor, view_count: int, rng: Generator) -> Losses:
        poses, points, confidence_logits, restored, _ = self._run_student(images, with_water=True)
        intrinsics = geometry.fit_intrinsics(points, confidence_logits.detach().sigmoid() + 1e-6)
        # A clip has one lens. Unconstrained points, or per-frame intrinsics, could absorb the camera's motion.
        intrinsics = intrinsics.mean(1, keepdim=True).expand_as(intrinsics)
        points = geometry.unproject_depth(points[..., 2], intrinsics)
        return {"reprojection": xu_losses.compute_reprojection_loss(restored, points, poses, intrinsics)}


def create_recipe(network: TrainableNetwork, settings: Settings, sources: Mapping[Source, SourceSize]) -> Recipe:
    if isinstance(network, Wat3R):
        return MeanTeacherRecipe(network, settings, sources)
    return TwoStageRecipe(network, settings, sources)
