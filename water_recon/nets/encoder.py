"""DINOv2 (Oquab et al. 2023), which encodes each frame independently."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from water_recon.architecture import PATCH_SIZE, Architecture
from water_recon.geometry import Images
from water_recon.nets.blocks import Block, Tokens, map_frame_chunks, to_autocast_dtype

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_POSITION_GRID_SIZE = 37


def standardise_images(images: Images) -> Images:
    return (images - images.new_tensor(IMAGENET_MEAN)[:, None, None]) / images.new_tensor(IMAGENET_STD)[:, None, None]


class Encoder(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        width = arch.encoder_width
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + _POSITION_GRID_SIZE**2, width))
        self.register_tokens = nn.Parameter(torch.zeros(1, arch.encoder_registers, width))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, PATCH_SIZE, PATCH_SIZE)})
        self.blocks = nn.ModuleList(Block(width, arch.encoder_heads, 1e-6) for _ in range(arch.encoder_blocks))
        self.norm = nn.LayerNorm(width, 1e-6)

    def forward(self, standardised: Images, taps: Sequence[int] = ()) -> tuple[Tokens, ...]:
        """The patch tokens after each block in `taps`, followed by the encoder's output."""
        rows, columns = (side // PATCH_SIZE for side in standardised.shape[-2:])
        grid = self.pos_embed[:, 1:].unflatten(1, (_POSITION_GRID_SIZE, -1)).permute(0, 3, 1, 2)
        positions = functional.interpolate(grid, (rows, columns), mode="bicubic", antialias=True).flatten(2).mT
        special_tokens = torch.cat([self.cls_token + self.pos_embed[:, :1], self.register_tokens], 1)

        def encode_chunk(images: Images) -> tuple[Tensor, ...]:
            patches = self.patch_embed["proj"](images).flatten(2).mT + positions
            x = torch.cat([special_tokens.expand(len(images), -1, -1), patches], 1)
            tapped = {}
            for index, block in enumerate(self.blocks):
                x = block(x)
                if index in taps:
                    tapped[index] = to_autocast_dtype(self.norm(x[:, special_tokens.shape[1] :]))
            return *(tapped[index] for index in taps), self.norm(x[:, special_tokens.shape[1] :])

        return map_frame_chunks(encode_chunk, rows * columns, standardised)


def build_bridge(arch: Architecture) -> nn.Module:
    return nn.Identity() if arch.width == arch.encoder_width else nn.Linear(arch.encoder_width, arch.width)
