"""Initialization, schedules and the optimizer."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from torch.testing import assert_close

from tests.water_recon.scenes import render_slope
from tests.water_recon.seeded import build_seeded_network, make_tiny_architecture
from water_core.errors import BathyfactoError
from water_recon.training.initialization import load_initial_network, read_initial_config
from water_recon.training.optimizer import Optimizer, compute_learning_rate, orthogonalise_matrices
from water_recon.training.recipes import SourceSize, create_recipe
from water_recon.training.settings import PAPER_SETTINGS
from water_recon.weights import ModelConfig, read_tensors, write_model

SOURCES = {"in_air": SourceSize(3, 100), "labelled": SourceSize(1, 100), "footage": SourceSize(9, 100)}


def test_wat3r_follows_its_paper_s_schedule():
    recipe = create_recipe(build_seeded_network(make_tiny_architecture("wat3r")), PAPER_SETTINGS["wat3r"], SOURCES)
    early, late = ([recipe.sample_batch_spec(step) for step in range(first, first + 600)] for first in (5800, 6400))
    unlabelled = [spec for spec in late if spec.source == "footage"]
    assert {spec.source for spec in early} == {"in_air", "labelled"}
    assert len(unlabelled) / 600 == pytest.approx(0.25, abs=0.05)
    assert all(spec.frame_count == max(24, 3 * spec.student_frame_count) for spec in unlabelled)
    assert [recipe.get_footage_weight(step) for step in (6400, 9600, 12800, 19000)] == pytest.approx(
        [0, 0.25, 0.5, 0.5], abs=1e-3
    )
    assert [compute_learning_rate(5e-5, step, 19200) for step in (0, 960, 10080, 19199)] == pytest.approx(
        [0, 5e-5, 2.5e-5, 0], abs=1e-7
    )


def test_the_teacher_copies_the_student_and_then_averages_it():
    recipe = create_recipe(build_seeded_network(make_tiny_architecture("wat3r")), PAPER_SETTINGS["wat3r"], SOURCES)
    student, teacher = (
        network.aggregator.camera_token.data for network in (recipe.network, recipe.frozen_networks["teacher"])
    )
    for step, value, expected in (500, 1, 1), (501, 2, 1.004):
        student.fill_(value)
        recipe.begin_step(step)
        assert_close(teacher, torch.full_like(teacher, expected))


def test_footage_trains_wat3r_xu_s_geometry_but_not_its_restorer():
    recipe = create_recipe(
        network := build_seeded_network(make_tiny_architecture("wat3r-xu")),
        replace(PAPER_SETTINGS["wat3r-xu"], supervised_steps=0),
        SOURCES,
    )
    recipe.begin_step(0)
    recipe.compute_footage_losses(0, render_slope()[0], 4, np.random.default_rng(0))["reprojection"].backward()
    trained_modules = {name.partition(".")[0] for name, weight in network.named_parameters() if weight.grad is not None}
    assert trained_modules >= {"camera_head", "dense_head", "decoder"} and not trained_modules & {
        "encoder",
        "restorer",
        "water_head",
    }


@pytest.mark.parametrize("pixels", [slice(0, None, 3), slice(1, None, 3), slice(2, None, 3), slice(1, None, 2)])
@torch.no_grad()
def test_a_dense_head_s_pixel_subset_matches_its_full_output(pixels):
    network, images = build_seeded_network(make_tiny_architecture("wat3r-xu")), render_slope(2)[0]
    assert_close(
        network(images, False, pixels).points, network(images, False).points[:, :, pixels, pixels], atol=1e-4, rtol=1e-4
    )


@torch.no_grad()
def test_wat3r_xu_is_initialized_untrained_with_pi3_s_cameras(tmp_path):
    pi3, images = build_seeded_network(make_tiny_architecture("pi3")), render_slope(2)[0]
    write_model(tmp_path / "pi3", ModelConfig(make_tiny_architecture("pi3"), True), pi3.state_dict())
    config = read_initial_config(path := tmp_path / "pi3" / "model.safetensors", None)
    assert config.architecture.kind == "wat3r-xu" and not config.trained
    assert_close(load_initial_network(path, config, 0)(images).world_from_cameras, pi3(images).world_from_cameras)
    with pytest.raises(BathyfactoError, match="cannot initialize the recipe wat3r"):
        read_initial_config(path, "wat3r")


def test_dinov2_s_tensors_load_into_the_encoder():
    if not isinstance(path := try_to_load_from_cache("facebook/dinov2-small", "model.safetensors"), str):
        pytest.skip("facebook/dinov2-small has not been downloaded")
    encoder, hub_tensors = (
        load_initial_network(Path(path), read_initial_config(Path(path), None), 0).encoder,
        read_tensors(Path(path)),
    )
    assert_close(
        encoder.blocks[2].attn.qkv.weight[384:768], hub_tensors["encoder.layer.2.attention.attention.key.weight"]
    )
    assert_close(encoder.blocks[1].ls2.gamma, hub_tensors["encoder.layer.1.layer_scale2.lambda1"])


def test_orthogonalisation_keeps_singular_vectors_and_equalises_singular_values():
    matrices = torch.randn(3, 16, 40, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 1, 16)[:, None]
    u, _, vt = torch.linalg.svd(matrices, full_matrices=False)
    # Five steps leave the values between about 0.7 and 1.2, which is all that Muon needs.
    assert_close(
        u.mT @ orthogonalise_matrices(matrices).float() @ vt.mT, torch.eye(16).expand(3, -1, -1), atol=0.35, rtol=0
    )


@pytest.mark.parametrize("shape", [(16, 32), (32, 16)])
def test_a_muon_step_descends_along_the_orthogonalised_gradient_and_skips_non_finite_ones(shape):
    layer = torch.nn.Linear(*shape)
    optimizer = Optimizer(layer, replace(PAPER_SETTINGS["wat3r"], muon=True, backbone_rate=0.1))
    torch.nn.init.zeros_(layer.weight)
    layer.weight.grad = torch.full_like(layer.weight, torch.nan)
    assert not optimizer.apply_gradients(0, 10, 1.0) and not layer.weight.any()
    direction = torch.eye(*layer.weight.shape)
    layer.weight.grad = 0.01 * direction
    assert optimizer.apply_gradients(0, 10, 1.0)  # Step 0 of 10 is at the peak rate.
    assert_close(layer.weight.data / (0.2 * 0.1 * 32**0.5), -direction, atol=0.35, rtol=0)


def test_wat3r_xu_restarts_its_schedule_for_the_footage():
    settings = replace(PAPER_SETTINGS["wat3r-xu"], self_rate=0.1)
    recipe = create_recipe(build_seeded_network(make_tiny_architecture("wat3r-xu")), settings, SOURCES)
    assert [recipe.get_schedule(step) for step in (12799, 12800)] == [(12799, 12800, 1.0), (0, 3200, 0.1)]
