"""Pi3 (Wang et al., arXiv 2507.13347), and WAT3R (Xu et al., arXiv 2607.21023) on its backbone.

Neither has a reference frame: permuting the frames permutes the outputs.
"""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from water_recon.architecture import PATCH_SIZE, Architecture
from water_recon.geometry import Images, Points, Poses, build_poses, find_nearest_rotation
from water_recon.nets.blocks import SPECIAL_TOKEN_COUNT, Block, Rotary, Tokens, make_rotary_embedding, map_frame_chunks
from water_recon.nets.dense import ALL_PIXELS, DenseHead, make_coordinate_grid, to_maps
from water_recon.nets.encoder import IMAGENET_MEAN, IMAGENET_STD, Encoder, build_bridge
from water_recon.nets.restoration import Restorer, WaterHead


class Pi3Output(NamedTuple):
    world_from_cameras: Float[Tensor, "B S 4 4"]
    points: Float[Tensor, "B S H W 3"]
    """Each in its own camera's frame."""
    confidence_logits: Float[Tensor, "B S H W"]
    restored: Float[Tensor, "B S 3 H W"] | None = None
    water: Float[Tensor, "B S 3 3"] | None = None
    """As in `Prediction`, but in units of the clip's `compute_typical_depth`, since photos have no metric scale."""


class _Decoder(nn.Module):
    """Frame-attention blocks between the backbone and one head."""

    def __init__(self, arch: Architecture, output_width: int) -> None:
        super().__init__()
        self.projects, self.linear_out = nn.Linear(2 * arch.width, arch.width), nn.Linear(arch.width, output_width)
        self.blocks = nn.ModuleList(Block(arch.width, arch.heads, 1e-6, scaled=False) for _ in range(arch.head_blocks))

    def forward(self, x: Tokens, rotary: Rotary) -> list[Tokens]:
        """The patch tokens after each block, the last of them through the output layer."""
        x = self.projects(x)
        taps = []
        for block in self.blocks:
            x = block(x, rotary)
            taps.append(x[:, SPECIAL_TOKEN_COUNT:])
        return [*taps[:-1], self.linear_out(taps[-1])]


class _PatchHead(nn.Module):
    def __init__(self, width: int, out_channels: int) -> None:
        super().__init__()
        self.proj = nn.Linear(width, out_channels * PATCH_SIZE**2)

    def forward(self, patches: Tokens, height: int) -> Float[Tensor, "F H W out_channels"]:
        with torch.autocast(patches.device.type, enabled=False):
            maps = to_maps(self.proj(patches.float()), height // PATCH_SIZE)
        return functional.pixel_shuffle(maps, PATCH_SIZE).permute(0, 2, 3, 1)


class _CameraHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        units = [nn.ModuleDict({f"res_conv{index}": nn.Linear(width, width) for index in (1, 2, 3)}) for _ in range(2)]
        self.res_conv = nn.ModuleList(units)
        self.more_mlps = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.fc_t, self.fc_rot = nn.Linear(width, 3), nn.Linear(width, 9)

    def forward(self, patches: Tokens) -> Poses:
        with torch.autocast(patches.device.type, enabled=False):
            x = patches.float()
            for unit in self.res_conv:
                update = x
                for layer in unit.children():
                    update = layer(update).relu()
                x = x + update
            x = self.more_mlps(x.mean(1))
            rows = functional.normalize(self.fc_rot(x).unflatten(-1, (3, 3)), dim=-1)
            return build_poses(find_nearest_rotation(rows), self.fc_t(x))


class Backbone(nn.Module):
    """The modules that WAT3R shares with Pi3, and initializes from Pi3's checkpoint."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.image_mean = nn.Buffer(torch.tensor(IMAGENET_MEAN).view(1, 3, 1, 1))
        self.image_std = nn.Buffer(torch.tensor(IMAGENET_STD).view(1, 3, 1, 1))
        self.encoder, self.bridge = Encoder(arch), build_bridge(arch)
        self.register_token = nn.Parameter(torch.randn(1, 1, SPECIAL_TOKEN_COUNT, arch.width))
        self.decoder = nn.ModuleList(Block(arch.width, arch.heads, 1e-6, qk_norm=True) for _ in range(2 * arch.rounds))
        self.point_decoder = _Decoder(arch, arch.width)
        self.camera_decoder, self.camera_head = _Decoder(arch, arch.width // 2), _CameraHead(arch.width // 2)

    def aggregate_views(self, images: Images, taps: Sequence[int] = ()) -> tuple[Tokens, Rotary, list[Tokens]]:
        """The last two blocks' tokens concatenated, their rotary embedding, and the encoder's `taps`."""
        rows, columns = (side // PATCH_SIZE for side in images.shape[-2:])
        *tapped, x = self.encoder((images.flatten(0, 1) - self.image_mean) / self.image_std, taps)
        x = torch.cat([self.register_token[0].expand(len(x), -1, -1), self.bridge(x)], 1)
        rotary = make_rotary_embedding(rows, columns, self.arch.width // self.arch.heads, x.device)
        for frame_block, global_block in batched(self.decoder, 2, strict=True):
            frame_x = frame_block(x, rotary)
            x = global_block(frame_x, rotary, images.shape[1])
        return torch.cat([frame_x, x], -1), rotary, tapped

    def predict_poses(self, tokens: Tokens, rotary: Rotary) -> Poses:
        return self.camera_head(self.camera_decoder(tokens, rotary)[-1])


def _to_points(slopes: Float[Tensor, "F H W 2"], log_depth: Float[Tensor, "F H W 1"]) -> Points:
    return functional.pad(slopes, (0, 1), value=1.0) * log_depth.exp()


class Pi3(Backbone):
    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        self.point_head = _PatchHead(arch.width, 3)
        self.conf_decoder, self.conf_head = _Decoder(arch, arch.width), _PatchHead(arch.width, 1)

    def forward(self, images: Images) -> Pi3Output:
        tokens, rotary, _ = self.aggregate_views(images)

        def decode_chunk(tokens: Tokens) -> tuple[Tensor, ...]:
            raw = self.point_head(self.point_decoder(tokens, rotary)[-1], images.shape[-2])
            logits = self.conf_head(self.conf_decoder(tokens, rotary)[-1], images.shape[-2])
            return self.predict_poses(tokens, rotary), _to_points(raw[..., :2], raw[..., 2:]), logits[..., 0]

        outputs = map_frame_chunks(decode_chunk, tokens.shape[1], tokens)
        return Pi3Output(*(output.unflatten(0, images.shape[:2]) for output in outputs))


class Wat3RXu(Backbone):
    """The dense head also predicts the confidence: Pi3's confidence describes the point head that it replaces."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        self.dense_head = DenseHead(arch, arch.width, 4)
        self.restorer, self.water_head = Restorer(arch), WaterHead(2 * arch.width)

    def forward(self, images: Images, with_water: bool = True, pixels: slice = ALL_PIXELS) -> Pi3Output:
        height, width = images.shape[-2:]
        tokens, rotary, tapped = self.aggregate_views(images, self.restorer.encoder_taps if with_water else ())

        def decode_chunk(tokens: Tokens, frames: Images, *tapped: Tokens) -> tuple[Tensor, ...]:
            decoded = self.point_decoder(tokens, rotary)
            raw = self.dense_head([decoded[index] for index in self.arch.taps], height, width, pixels)
            # A new head starts as a pinhole with a 90° diagonal field of view, and learns a factor on its slopes.
            grid = make_coordinate_grid(height, width, raw.device).permute(1, 2, 0)[pixels, pixels]
            slopes = grid * raw[..., :2].exp()
            geometry = self.predict_poses(tokens, rotary), _to_points(slopes, raw[..., 2:3]), raw[..., 3]
            if not with_water:
                return geometry
            return *geometry, self.restorer(tapped, frames), self.water_head(tokens[:, :SPECIAL_TOKEN_COUNT])

        outputs = map_frame_chunks(decode_chunk, tokens.shape[1], tokens, images.flatten(0, 1), *tapped)
        return Pi3Output(*(output.unflatten(0, images.shape[:2]) for output in outputs))
