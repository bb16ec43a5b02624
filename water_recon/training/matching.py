"""Auxiliary losses on the global-attention blocks, for networks trained from scratch. Neither paper has them.

With the camera loss alone, a small network never learns to attend to corresponding patches and encode their flow.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from water_recon.architecture import PATCH_SIZE
from water_recon.geometry import is_inside_image, make_pixel_centres, reproject_points
from water_recon.nets.blocks import SPECIAL_TOKEN_COUNT, Block, Rotary, Tokens
from water_recon.training.batch import Geometry, compute_masked_mean

_POSITION_CHANNELS, _FLOW_CHANNELS, _POSE_CHANNELS = slice(0, 2), slice(2, 4), slice(4, 10)
"""The token channels that are trained to encode these values. Position and flow are in patches."""


class BlockCall(NamedTuple):
    inputs: Tokens
    rotary: Rotary
    outputs: Tokens


class Matches(NamedTuple):
    attention: Float[Tensor, "B S P S*P"]
    """For each of a frame's P patches, bilinear weights around its true matches. All 0 if it has none."""
    positions: Float[Tensor, "P 2"]
    flow: Float[Tensor, "B S P 2"]
    """The mean over the reference frames, including matches that fall outside them."""
    is_valid: Bool[Tensor, "B S P"]


@contextmanager
def record_block_calls(block: Block) -> Iterator[list[BlockCall]]:
    calls: list[BlockCall] = []
    with block.register_forward_hook(lambda _, inputs, outputs: calls.append(BlockCall(inputs[0], inputs[1], outputs))):
        yield calls


def compute_true_matches(labels: Geometry, reference_mask: Bool[Tensor, "S S"]) -> Matches:
    """Frame i is to attend to frame j where `reference_mask[i, j]` is set."""
    patches = labels.select_pixels(slice(PATCH_SIZE // 2, None, PATCH_SIZE))
    rows, columns = patches.depth.shape[-2:]
    pixels, z = reproject_points(patches.camera_points, patches.world_from_cameras, patches.intrinsics)
    pixels = pixels.flatten(3, 4).transpose(2, 3)
    is_valid = (z.flatten(3).mT > 0) & (patches.depth.flatten(2) > 0)[..., None] & reference_mask[:, None]
    positions = make_pixel_centres(rows, columns, z.device).flatten(0, 1)
    weights = (1 - (pixels[..., None, :] - positions).abs()).clamp(min=0).prod(-1)
    weights = (weights * (is_valid & is_inside_image(pixels, rows, columns))[..., None]).flatten(3)
    attention = weights / weights.sum(-1, keepdim=True).clamp(min=1e-6)
    flow = compute_masked_mean((pixels - positions[:, None]).clamp(-columns, columns), is_valid[..., None], (3,))
    return Matches(attention, positions - positions.mean(0), flow, is_valid.any(3))


def compute_attention_loss(queries: Tensor, keys: Tensor, matches: Matches) -> Tensor:
    """The cross-entropy of half the heads' attention. `queries` and `keys` are [B S, tokens, heads, d]."""
    patches = (tensor[:, SPECIAL_TOKEN_COUNT:, : max(1, tensor.shape[2] // 2)] for tensor in (queries, keys))
    q, k = (tensor.unflatten(0, (len(matches.attention), -1)).flatten(1, 2).transpose(1, 2) for tensor in patches)
    log_attention = (q @ k.mT * q.shape[-1] ** -0.5).float().log_softmax(-1).mean(1)
    return (-log_attention * matches.attention.flatten(1, 2)).sum() / matches.attention.sum().clamp(min=1)


def compute_motion_loss(call: BlockCall, matches: Matches) -> Tensor:
    position_loss = (call.inputs[:, SPECIAL_TOKEN_COUNT:, _POSITION_CHANNELS] - matches.positions).abs().mean()
    flow = call.outputs[:, SPECIAL_TOKEN_COUNT:, _FLOW_CHANNELS].reshape(matches.flow.shape)
    return position_loss + compute_masked_mean((flow - matches.flow).abs(), matches.is_valid[..., None])


def compute_pose_hint_loss(tokens: Tokens, codes: Float[Tensor, "B S 9"]) -> Tensor:
    """Wat3R's camera head reads only the camera token, so regress the pose directly in it and in the mean patch."""
    poses = torch.stack([tokens[:, 0, _POSE_CHANNELS], tokens[:, SPECIAL_TOKEN_COUNT:, _POSE_CHANNELS].mean(1)])
    translation, rotation = poses.split(3, -1)
    codes = codes.flatten(0, 1)
    return (rotation - 20 * codes[:, 3:6]).norm(dim=-1).mean() + (translation - 5 * codes[:, :3]).norm(dim=-1).mean()
