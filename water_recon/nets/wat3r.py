"""Wat3R (Ren et al., arXiv 2607.08772), which is VGGT (Wang et al. 2025) without its tracking head."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from water_recon.architecture import PATCH_SIZE, Architecture
from water_recon.geometry import Images
from water_recon.nets.blocks import SPECIAL_TOKEN_COUNT, Block, Mlp, Tokens, make_rotary_embedding, to_autocast_dtype
from water_recon.nets.dense import ALL_PIXELS, DenseHead
from water_recon.nets.encoder import Encoder, build_bridge, standardise_images

_CAMERA_ITERATIONS = 4


class Wat3ROutput(NamedTuple):
    pose_codes: Float[Tensor, "iterations B S 9"]
    """See `water_recon.geometry.decode_cameras`. The last iteration is the estimate."""
    depth: Float[Tensor, "B S H W"]
    depth_confidence: Float[Tensor, "B S H W"]
    points: Float[Tensor, "B S H W 3"] | None
    """In the first camera's frame."""
    point_confidence: Float[Tensor, "B S H W"] | None


class Aggregator(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.patch_embed, self.bridge = Encoder(arch), build_bridge(arch)
        # The checkpoints contain DINOv2's mask token, which is unused.
        self.patch_embed.register_buffer("mask_token", torch.zeros(1, arch.encoder_width))
        self.camera_token = nn.Parameter(torch.randn(1, 2, 1, arch.width))
        self.register_token = nn.Parameter(torch.randn(1, 2, SPECIAL_TOKEN_COUNT - 1, arch.width))
        blocks = [Block(arch.width, arch.heads, 1e-5, qk_norm=True) for _ in range(2 * arch.rounds)]
        self.frame_blocks = nn.ModuleList(blocks[: arch.rounds])
        self.global_blocks = nn.ModuleList(blocks[arch.rounds :])

    def forward(self, images: Images) -> tuple[list[Tokens], Float[Tensor, "B S C"]]:
        """The patch tokens of the four taps, and the camera tokens of the last round."""
        clip_count, view_count = images.shape[:2]
        rows, columns = (side // PATCH_SIZE for side in images.shape[-2:])
        x = self.bridge(self.patch_embed(standardise_images(images.flatten(0, 1)))[-1])
        # Only its special tokens distinguish the reference frame from the others.
        token_set = torch.arange(view_count, device=x.device).clamp(max=1).repeat(clip_count)
        x = torch.cat([torch.cat([self.camera_token, self.register_token], 2)[0, token_set], x], 1)
        rotary = make_rotary_embedding(rows, columns, self.arch.width // self.arch.heads, x.device)
        tapped = {}
        for index, (frame_block, global_block) in enumerate(zip(self.frame_blocks, self.global_blocks, strict=True)):
            frame_x = frame_block(x, rotary)
            x = global_block(frame_x, rotary, view_count)
            if index in self.arch.taps:
                tapped[index] = torch.cat([to_autocast_dtype(t[:, SPECIAL_TOKEN_COUNT:]) for t in (frame_x, x)], -1)
        camera_tokens = torch.cat([frame_x[:, 0], x[:, 0]], -1).unflatten(0, (clip_count, view_count))
        return [tapped[index] for index in self.arch.taps], camera_tokens


class CameraHead(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        width = 2 * arch.width
        self.empty_pose_tokens = nn.Parameter(torch.zeros(1, 1, 9))
        self.trunk = nn.Sequential(*(Block(width, arch.heads, 1e-5) for _ in range(arch.head_blocks)))
        self.token_norm, self.trunk_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.embed_pose = nn.Linear(9, width)
        self.poseLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 3 * width))
        self.pose_branch = Mlp(width, width // 2, 9)

    def forward(self, tokens: Float[Tensor, "B S C"]) -> Float[Tensor, "iterations B S 9"]:
        tokens = self.token_norm(tokens)
        normalised = functional.layer_norm(tokens, tokens.shape[-1:], eps=1e-6)
        codes: list[Tensor] = []
        for _ in range(_CAMERA_ITERATIONS):
            previous = codes[-1].detach() if codes else self.empty_pose_tokens
            shift, scale, gate = self.poseLN_modulation(self.embed_pose(previous)).chunk(3, -1)
            update = self.pose_branch(self.trunk_norm(self.trunk(tokens + gate * (normalised * (1 + scale) + shift))))
            codes.append(previous + update if codes else update)
        poses, fields_of_view = torch.stack(codes).split([7, 2], -1)
        return torch.cat([poses, fields_of_view.relu()], -1)


class Wat3R(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.aggregator, self.camera_head = Aggregator(arch), CameraHead(arch)
        self.depth_head, self.point_head = DenseHead(arch, 2 * arch.width, 2), DenseHead(arch, 2 * arch.width, 4)

    @property
    def encoder(self) -> Encoder:
        return self.aggregator.patch_embed

    def forward(self, images: Images, with_points: bool = False, pixels: slice = ALL_PIXELS) -> Wat3ROutput:
        """`images` are sRGB in [0, 1]. Only training needs the point head: depth and cameras give better points."""
        batch_shape, size = images.shape[:2], images.shape[-2:]
        taps, camera_tokens = self.aggregator(images)
        with torch.autocast(images.device.type, enabled=False):
            codes = self.camera_head(camera_tokens)
        depth, confidence = self.depth_head(taps, *size, pixels).unflatten(0, batch_shape).exp().unbind(-1)
        if not with_points:
            return Wat3ROutput(codes, depth, 1 + confidence, None, None)
        raw = self.point_head(taps, *size, pixels).unflatten(0, batch_shape)
        points = raw[..., :3].sign() * raw[..., :3].abs().expm1()
        return Wat3ROutput(codes, depth, 1 + confidence, points, 1 + raw[..., 3].exp())
