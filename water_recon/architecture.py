"""The dimensions of a network. The defaults are those of the released checkpoints."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["wat3r", "pi3", "wat3r-xu"]
"""Wat3R (Ren et al.), which is also VGGT; Pi3; and WAT3R (Xu et al.)."""
PATCH_SIZE = 14


@dataclass(frozen=True)
class Architecture:
    kind: Kind = "wat3r"
    encoder_width: int = 1024
    encoder_blocks: int = 24
    encoder_heads: int = 16
    encoder_registers: int = 4
    width: int = 1024
    """Channels of the multi-view blocks. A linear layer converts from `encoder_width` if that differs."""
    heads: int = 16
    rounds: int = 24
    """Pairs of blocks: one of frame attention, one of global attention."""
    head_blocks: int = 4
    """Blocks in Wat3R's camera head, or in each of Pi3's decoders."""
    taps: tuple[int, int, int, int] = (4, 11, 17, 23)
    """The indices of a dense head's inputs: Wat3R's rounds, or the blocks of WAT3R's point decoder."""
    dense_widths: tuple[int, int, int, int] = (256, 512, 1024, 1024)
    dense_fused: int = 256
    dense_hidden: int = 32
    restorer_widths: tuple[int, int, int, int, int] = (256, 256, 128, 64, 32)
    """Channels of WAT3R's degradation adaptation module: its projections, then its four stages."""
    long_side: int = 518
    """Frames are resized to this many pixels."""
    window: int = 24
    """Frames per forward pass."""

    @property
    def is_valid(self) -> bool:
        tappable_count = {"wat3r": self.rounds, "wat3r-xu": self.head_blocks}.get(self.kind)
        widths = self.width, self.encoder_width, self.dense_fused, self.dense_hidden, *self.dense_widths
        return (
            all(1 <= count <= 256 for count in (self.encoder_blocks, self.rounds, self.head_blocks))
            and min(*widths, *self.restorer_widths, self.heads, self.encoder_heads, self.window) >= 1
            and self.encoder_registers >= 0
            and 1 <= self.long_side <= 4096
            and self.width % (4 * self.heads) == self.encoder_width % self.encoder_heads == 0
            and (tappable_count is None or all(0 <= tap < tappable_count for tap in self.taps))
        )


FULL_SIZE = {"wat3r": Architecture("wat3r"), "pi3": Architecture("pi3", rounds=18, head_blocks=5)}


def compute_frame_size(height: int, width: int, long_side: int) -> tuple[int, int]:
    """The nearest height and width in whole patches, without cropping or padding."""
    patches_per_px = long_side / max(height, width) / PATCH_SIZE
    return PATCH_SIZE * max(1, round(height * patches_per_px)), PATCH_SIZE * max(1, round(width * patches_per_px))
