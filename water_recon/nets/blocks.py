"""The transformer block that all the networks share. Module attribute names are the checkpoints' keys.

Tokens are [F, N, C]: F frames, clip after clip, each with its special tokens and then its patches in row-major order.
"""

from collections.abc import Callable
from functools import lru_cache

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

type Tokens = Float[Tensor, "F N C"]
type Rotary = Float[Tensor, "2 N 1 d"]
"""The cosines and signed sines that rotate a head's channels by its token's row and column."""
SPECIAL_TOKEN_COUNT = 5
"""Tokens that precede a frame's patches after the encoder."""
_MAX_CPU_SCORES = 1 << 23
"""Attention scores per chunk. More overflow the cache; with fewer, thread synchronization dominates on a busy CPU."""


def map_frame_chunks(function: Callable[..., tuple[Tensor, ...]], token_count: int, *inputs: Tensor) -> tuple:
    """Apply a per-frame `function` in chunks, so that its temporaries stay bounded and fit a CPU's cache."""
    frame_count = len(inputs[0])
    chunk_size = max(1, (2048 if inputs[0].is_cpu else 12288) // token_count)
    if torch.is_grad_enabled() or frame_count <= chunk_size:  # Autograd retains all the temporaries anyway.
        return function(*inputs)
    outputs: list[Tensor] = []
    for start in range(0, frame_count, chunk_size):
        chunks = function(*(tensor[start : start + chunk_size] for tensor in inputs))
        outputs = outputs or [chunk.new_empty(frame_count, *chunk.shape[1:]) for chunk in chunks]
        for output, chunk in zip(outputs, chunks, strict=True):
            output[start : start + chunk_size] = chunk
    return tuple(outputs)


def to_autocast_dtype(tensor: Tensor) -> Tensor:
    """Round as the next matrix product would, so that retaining `tensor` takes less memory."""
    device_type = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else tensor


def make_frequencies(count: int, device: torch.device) -> Float[Tensor, " count"]:
    return 100.0 ** (-torch.arange(count, device=device) / count)


@lru_cache(maxsize=8)
def make_rotary_embedding(rows: int, columns: int, head_width: int, device: torch.device) -> Rotary:
    """Patch positions start at (1, 1); special tokens are at (0, 0), and so are not rotated."""
    positions = torch.cartesian_prod(torch.arange(rows, device=device), torch.arange(columns, device=device)) + 1
    positions = functional.pad(positions, (0, 0, SPECIAL_TOKEN_COUNT, 0))
    angles = positions[:, :, None] * make_frequencies(head_width // 4, device)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.stack([cos, cos], 2), torch.stack([-sin, sin], 2)]).flatten(2)[:, :, None]


def apply_rotary_embedding(heads: Float[Tensor, "F N H d"], rotary: Rotary) -> Float[Tensor, "F N H d"]:
    swapped_pairs = heads.unflatten(-1, (2, 2, -1)).flip(-2).flatten(-3)
    return torch.addcmul(heads * rotary[0], swapped_pairs, rotary[1])


def compute_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is [B, heads, tokens, d]. In bfloat16 on a CPU, explicit products are far faster than the fused kernel."""
    if not (q.is_cpu and q.dtype == torch.bfloat16):
        return functional.scaled_dot_product_attention(q, k, v)
    shape, token_count = q.shape, q.shape[2]
    q, k, v = (tensor.flatten(0, 1).contiguous() for tensor in (q * q.shape[-1] ** -0.5, k, v))
    if torch.is_grad_enabled() or len(q) * token_count**2 <= _MAX_CPU_SCORES:
        return ((q @ k.mT).softmax(-1) @ v).view(shape)
    head_count = max(2, _MAX_CPU_SCORES // token_count**2)
    for queries, keys, values in zip(*(tensor.split(head_count) for tensor in (q, k.mT.contiguous(), v)), strict=True):
        for query_chunk in queries.split(max(1, _MAX_CPU_SCORES // (head_count * token_count)), 1):
            query_chunk.copy_((query_chunk @ keys).softmax(-1) @ values)
    return q.view(shape)


class Mlp(nn.Module):
    def __init__(self, width: int, hidden_width: int, output_width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, hidden_width), nn.Linear(hidden_width, output_width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(functional.gelu(self.fc1(x)))


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))


class Attention(nn.Module):
    def __init__(self, width: int, head_count: int, qk_norm: bool) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.q_norm, self.k_norm = (nn.LayerNorm(width // head_count) if qk_norm else nn.Identity() for _ in "qk")


class Block(nn.Module):
    """Pre-norm attention and MLP. The residual stream keeps its input's precision."""

    use_gradient_checkpointing = False

    def __init__(self, width: int, head_count: int, eps: float, qk_norm: bool = False, scaled: bool = True) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.attn, self.mlp = Attention(width, head_count, qk_norm), Mlp(width, 4 * width, width)
        self.ls1, self.ls2 = (LayerScale(width) if scaled else None for _ in range(2))

    def project_qkv(self, x: Tokens, rotary: Rotary | None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [F, N, heads, d]."""
        q, k, v = self.attn.qkv(self.norm1(x)).unflatten(-1, (3, self.attn.head_count, -1)).unbind(-3)
        q, k = self.attn.q_norm(q), self.attn.k_norm(k)
        if rotary is not None:
            q, k = apply_rotary_embedding(q, rotary), apply_rotary_embedding(k, rotary)
        return q.to(v.dtype), k.to(v.dtype), v

    def add_residuals(self, x: Tokens, attended: Tokens) -> tuple[Tokens]:
        update = self.attn.proj(attended)
        x = torch.addcmul(x, update, self.ls1.gamma) if self.ls1 else x + update
        update = self.mlp(self.norm2(x))
        return (torch.addcmul(x, update, self.ls2.gamma) if self.ls2 else x + update,)

    def _transform_tokens(self, x: Tokens, rotary: Rotary | None, view_count: int) -> Tokens:
        token_count = x.shape[1]
        qkv = map_frame_chunks(lambda chunk: self.project_qkv(chunk, rotary), token_count, x)
        q, k, v = (tensor.reshape(-1, view_count * token_count, *tensor.shape[2:]).transpose(1, 2) for tensor in qkv)
        attended = compute_attention(q, k, v).transpose(1, 2).reshape(x.shape)
        del qkv, q, k, v
        return map_frame_chunks(self.add_residuals, token_count, x, attended)[0]

    def forward(self, x: Tokens, rotary: Rotary | None = None, view_count: int = 1) -> Tokens:
        """Each group of `view_count` consecutive frames attends as one sequence."""
        if self.use_gradient_checkpointing and torch.is_grad_enabled():
            return checkpoint(self._transform_tokens, x, rotary, view_count, use_reentrant=False)
        return self._transform_tokens(x, rotary, view_count)


def configure_blocks(network: nn.Module, use_gradient_checkpointing: bool = False, use_compiler: bool = False) -> None:
    """The compiler fuses the operations between the matrix products. Blocks of one shape share its kernels."""
    for block in network.modules():
        if isinstance(block, Block):
            block.use_gradient_checkpointing = use_gradient_checkpointing
            for name in ("project_qkv", "add_residuals") if use_compiler else ():
                setattr(block, name, torch.compile(getattr(block, name)))
