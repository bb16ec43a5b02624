"""The networks, against the released checkpoints' tensor lists, reference outputs and their own symmetries."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.water_recon.seeded import GOLDEN_ARCHITECTURE, build_seeded_network, make_tiny_architecture
from water_recon.architecture import FULL_SIZE
from water_recon.nets.blocks import (
    SPECIAL_TOKEN_COUNT,
    apply_rotary_embedding,
    compute_attention,
    configure_blocks,
    make_rotary_embedding,
)
from water_recon.nets.encoder import standardise_images
from water_recon.nets.factory import build_network

REFERENCE_DIRECTORY = Path(__file__).parents[3] / "shared" / "feedforward"
needs_reference = pytest.mark.skipif(
    not REFERENCE_DIRECTORY.is_dir(), reason="the reference files are not beside the project"
)


def make_random_tensor(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


@needs_reference
@pytest.mark.parametrize(
    ("arch", "name"), [(FULL_SIZE["wat3r"], "wat3r"), (FULL_SIZE["pi3"], "pi3"), (GOLDEN_ARCHITECTURE, "wat3r_tiny")]
)
def test_tensor_names_and_shapes_match_the_released_checkpoints(arch, name):
    expected = dict(
        line.split("\t") for line in (REFERENCE_DIRECTORY / f"{name}_state_dict.tsv").read_text().splitlines()
    )
    with torch.device("meta"):
        tensors = build_network(arch).state_dict()
    assert {key: ",".join(map(str, value.shape)) for key, value in tensors.items()} == expected


@needs_reference
@torch.no_grad()
def test_wat3r_reproduces_the_golden_outputs():
    golden = {
        key: torch.from_numpy(value) for key, value in np.load(REFERENCE_DIRECTORY / "wat3r_tiny_golden.npz").items()
    }
    network, images = build_seeded_network(GOLDEN_ARCHITECTURE), golden.pop("images")
    output = network(images, with_points=True)
    actual = {
        "encoder_patch_tokens": network.encoder(standardise_images(images[0]))[-1],
        "pose_enc_iterations": output.pose_codes,
        "depth": output.depth[..., None],
        "depth_conf": output.depth_confidence,
        "world_points": output.points,
        "world_points_conf": output.point_confidence,
    }
    for index, tap in zip(GOLDEN_ARCHITECTURE.taps, network.aggregator(images)[0], strict=True):
        actual[f"tap_{index}"], golden[f"tap_{index}"] = tap, golden[f"tap_{index}"][0, :, SPECIAL_TOKEN_COUNT:]
    assert_close(actual, golden, atol=1e-4, rtol=0)


@pytest.mark.parametrize("token_count", [20, 2100])
@torch.no_grad()
def test_explicit_attention_matches_the_fused_kernel(token_count):
    q, k, v = (4 * make_random_tensor(3, 1, 3, token_count, 16) - 2).bfloat16()
    # bfloat16 has two to three significant digits.
    assert_close(
        compute_attention(q, k, v).float(), compute_attention(q.float(), k.float(), v.float()), atol=0.04, rtol=0
    )


def test_rotary_scores_depend_only_on_the_relative_position():
    q, k = (row.expand(1, SPECIAL_TOKEN_COUNT + 20, 1, 16) for row in make_random_tensor(2, 16))
    rotary = make_rotary_embedding(4, 5, 16, q.device)
    scores = (
        apply_rotary_embedding(q, rotary)[0, SPECIAL_TOKEN_COUNT:, 0]
        @ apply_rotary_embedding(k, rotary)[0, SPECIAL_TOKEN_COUNT:, 0].T
    ).view(4, 5, 4, 5)
    assert_close(scores[:-1, :-2, :-1, :-2], scores[1:, 2:, 1:, 2:])
    assert scores[0, 0].std() > 0.1


@pytest.mark.parametrize("kind", ["pi3", "wat3r-xu"])
@torch.no_grad()
def test_pi3_has_no_reference_frame(kind):
    network, images, order = (
        build_seeded_network(make_tiny_architecture(kind)),
        make_random_tensor(1, 3, 3, 28, 42),
        [2, 0, 1],
    )
    for original, shuffled in zip(network(images), network(images[:, order]), strict=True):
        assert_close(shuffled, original if original is None else original[:, order], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["wat3r", "pi3", "wat3r-xu"])
def test_chunking_batching_and_gradient_checkpointing_preserve_outputs(kind):
    network, images = build_seeded_network(make_tiny_architecture(kind)), make_random_tensor(2, 6, 3, 182, 210)
    configure_blocks(network, use_gradient_checkpointing=True)
    unchunked = network(images[1:])
    with torch.no_grad():
        chunked = network(images)
    for name, expected in unchunked._asdict().items():
        if expected is not None:
            actual = chunked.pose_codes[:, 1:] if name == "pose_codes" else getattr(chunked, name)[1:]
            assert_close(actual, expected, atol=1e-3, rtol=1e-3)
