"""Training hyperparameters. The presets are the papers', and one for a small network on a pretrained encoder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_type_hints

import msgspec

from water_core.errors import RunError
from water_core.jerlov import JERLOV_TYPES
from water_recon.architecture import Architecture, Kind

_RANGES: dict[tuple[str, ...], tuple[float, float]] = {
    ("supervised_steps", "self_steps", "seed"): (0, 2**32),
    ("images", "views", "teacher_frames"): (2, 1024),
    ("backbone_rate", "head_rate", "self_rate", "jerlov_share"): (0, 1),
    ("camera_weight", "matching_weight"): (0, 1000),
    ("aspects",): (0.1, 10),
    ("zoom",): (1, 3),
    ("pixel_stride",): (1, 7),
    ("restore_every",): (1, 1000),
}


@dataclass(frozen=True)
class Settings:
    supervised_steps: int = 6400
    """Steps on labelled clips only."""
    self_steps: int = 12800
    """The self-supervised steps that follow. Wat3R mixes in unlabelled clips; WAT3R uses only those."""
    images: int = 12
    """Images per step and process."""
    views: tuple[int, ...] = tuple(range(2, 13))
    """Each step samples its frames per clip from these."""
    aspects: tuple[float, ...] = (0.33, 0.45, 0.56, 0.67, 0.75, 1.0)
    """Each step samples its ratio of height to width from these."""
    backbone_rate: float = 5e-6
    head_rate: float = 5e-5
    self_rate: float = 1.0
    """A factor on both learning rates, in a run or a stage with no supervised steps."""
    muon: bool = False
    """Orthogonalise the updates of hidden matrices. From random weights that needs far fewer steps than AdamW."""
    frozen_encoder: bool = False
    recompute: bool = True
    """Gradient checkpointing: save memory by running each block twice."""
    add_water: bool = True
    """Add synthetic water to the clips that were taken in air."""
    jerlov_share: float = 0.0
    """The fraction of those with Jerlov's measured water (Xu et al.). The rest get Ren et al.'s random water."""
    water_types: tuple[str, ...] = JERLOV_TYPES
    zoom: float = 1.2
    """The maximum magnification of labelled frames. The camera is rotated within the resulting margin."""
    turns: bool = True
    """Wat3R: rotate the student's frames by multiples of 90°."""
    teacher_frames: int = 24
    """Wat3R: the teacher's frame count, or an eighth of this per student frame if that is more."""
    camera_weight: float = 1.0
    """A factor on the paper's weight of the camera loss."""
    matching_weight: float = 0.0
    """The weight of auxiliary losses, in neither paper, that supervise global attention with true correspondences."""
    pixel_stride: int = 1
    """The row and column stride of the supervised geometry losses."""
    restore_every: int = 1
    """WAT3R: the interval, in supervised steps, at which the restorer and the water head are trained."""
    seed: int = 0

    def __post_init__(self) -> None:
        for names, (low, high) in _RANGES.items():
            for name in names:
                values = value if isinstance(value := getattr(self, name), tuple) else (value,)
                if not values or not all(low <= item <= high for item in values):
                    raise RunError(name, f"{value} is out of range", f"give {low} to {high}")
        if not self.water_types or not set(self.water_types) <= set(JERLOV_TYPES):
            cause = f"{' '.join(self.water_types)!r} is not a Jerlov type"
            raise RunError("water", cause, f"give any of {' '.join(JERLOV_TYPES)}")
        if not self.supervised_steps + self.self_steps:
            raise RunError("adapt", "the step count is 0", "give `supervised_steps` or `self_steps`")


def read_overrides(path: Path) -> dict[str, Any]:
    """Read a JSON object with some of the fields of `Settings`."""
    field_types = get_type_hints(Settings)
    try:
        content = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
        if unknown_keys := content.keys() - field_types.keys():
            raise RunError(path, f"{min(unknown_keys)!r} is not a setting", f"choose from {', '.join(field_types)}")
        return {name: msgspec.convert(value, field_types[name]) for name, value in content.items()}
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise RunError(path, f"cannot be read ({error})", 'give JSON such as {"views": [2, 4]}') from error


# Xu et al. state no step or frame counts.
PAPER_SETTINGS = {"wat3r": Settings(), "wat3r-xu": Settings(supervised_steps=12800, self_steps=3200, jerlov_share=1.0)}


def make_small_settings(kind: Kind) -> Settings:
    settings = Settings(supervised_steps=6000, self_steps=400, images=24, views=(3, 4, 4), aspects=(0.75,))
    settings = replace(settings, backbone_rate=2e-3, head_rate=2e-3, self_rate=0.02, muon=True, frozen_encoder=True)
    settings = replace(settings, recompute=False, turns=False, teacher_frames=5, pixel_stride=3, restore_every=6)
    if kind == "wat3r":
        return replace(settings, jerlov_share=0.9, camera_weight=4.0, matching_weight=0.6)
    return replace(settings, jerlov_share=1.0, camera_weight=10.0, matching_weight=0.3)


def make_small_architecture(kind: Kind) -> Architecture:
    """Its encoder is the first blocks of facebook/dinov2-small."""
    arch = Architecture(kind, encoder_width=384, encoder_blocks=4, encoder_heads=6, encoder_registers=0)
    arch = replace(arch, width=128, heads=4, rounds=4, head_blocks=1, long_side=112, window=4)
    arch = replace(arch, dense_widths=(16, 32, 32, 32), dense_fused=16, dense_hidden=8)
    return replace(arch, taps=(0, 1, 2, 3) if kind == "wat3r" else (0, 0, 0, 0), restorer_widths=(32, 32, 16, 8, 8))
