"""Loading weights in each supported layout, and predictions against known cameras."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from tests.water_recon.scenes import render_slope
from tests.water_recon.seeded import build_seeded_network, make_tiny_architecture
from water_core.errors import BathyfactoError
from water_recon import weights
from water_recon.architecture import FULL_SIZE, compute_frame_size
from water_recon.geometry import decode_cameras, find_nearest_rotation, fit_intrinsics
from water_recon.loading import load_reconstructor
from water_recon.nets.pi3 import Pi3Output
from water_recon.reconstructor import _to_prediction
from water_recon.weights import ModelConfig, write_model

FRAMES = np.random.default_rng(0).integers(0, 256, (3, 60, 80, 3), np.uint8)


def write_tiny_model(directory, kind="wat3r", trained=True, restores=False):
    write_model(
        directory / "model",
        ModelConfig(make_tiny_architecture(kind), trained, restores),
        build_seeded_network(make_tiny_architecture(kind)).state_dict(),
    )
    return directory / "model"


@pytest.mark.parametrize("kind", ["wat3r", "pi3", "wat3r-xu"])
def test_float32_and_bfloat16_predictions_agree(kind, tmp_path):
    directory = write_tiny_model(tmp_path, kind, restores=kind == "wat3r-xu")
    exact, fast = (load_reconstructor(directory, "cpu", exact=exact).predict(FRAMES) for exact in (True, False))
    assert exact.depth.shape == exact.confidence.shape == (3, 42, 56)
    assert (exact.restored is None) == (exact.water is None) == (kind != "wat3r-xu")
    assert_close(exact.world_from_cameras[0], torch.eye(4))
    assert_close(torch.linalg.det(exact.world_from_cameras), torch.ones(3))
    assert_close(exact.intrinsics[:, 2:], torch.tensor([[28.0, 21.0]] * 3))
    assert (fast.depth / exact.depth).log().abs().median() < 0.03


def test_untrained_modules_are_never_run(tmp_path):
    assert load_reconstructor(write_tiny_model(tmp_path / "a", "wat3r-xu")).predict(FRAMES).restored is None
    with pytest.raises(BathyfactoError, match="never trained"):
        load_reconstructor(write_tiny_model(tmp_path / "b", "wat3r-xu", trained=False))
    write_model(
        tmp_path / "c",
        ModelConfig(make_tiny_architecture("wat3r-xu"), True, True),
        build_seeded_network(make_tiny_architecture("pi3")).state_dict(),
    )
    with pytest.raises(BathyfactoError, match="lacks dense_head"):
        load_reconstructor(tmp_path / "c")


@pytest.mark.parametrize("name", ["model.safetensors", "bare.pt", "training.pt"])
def test_released_layouts_load(name, tmp_path, monkeypatch):
    monkeypatch.setitem(FULL_SIZE, "wat3r", make_tiny_architecture("wat3r"))
    tensors = build_seeded_network(make_tiny_architecture("wat3r")).state_dict() | {"track_head.weight": torch.ones(2)}
    (tmp_path / "config.json").write_text('{"img_size": 518}')
    if name == "model.safetensors":
        save_file(tensors, tmp_path / name)
    else:
        torch.save(tensors if name == "bare.pt" else {"model": tensors, "ema_models": {}, "steps": 3}, tmp_path / name)
    assert_close(
        load_reconstructor(tmp_path / name).predict(FRAMES),
        load_reconstructor(write_tiny_model(tmp_path)).predict(FRAMES),
    )


def test_pickled_code_is_not_run(tmp_path):
    class PickledCall:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"model": PickledCall()}, tmp_path / "model.pt")
    with pytest.raises(BathyfactoError, match="no pickled code"):
        load_reconstructor(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_the_error_names_a_corrupt_file(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BathyfactoError, match=name):
        load_reconstructor(tmp_path)


@pytest.mark.parametrize("overrides", [{"rounds": 10**9}, {"heads": 0}, {"width": 2**20}, {"taps": [0, 0, 0, 7]}])
def test_an_invalid_config_is_rejected(overrides, tmp_path):
    config = write_tiny_model(tmp_path) / "config.json"
    content = json.loads(config.read_text())
    config.write_text(json.dumps(content | {"architecture": content["architecture"] | overrides}))
    with pytest.raises(BathyfactoError, match=r"config\.json"):
        load_reconstructor(config.parent)


def test_the_licence_precedes_a_download_and_a_failure_gives_a_remedy(monkeypatch):
    announcements = []

    def fail_download(*_):
        assert "CC BY-NC 4.0" in announcements[0]
        raise OSError

    monkeypatch.setattr(weights, "hf_hub_download", fail_download)
    monkeypatch.setattr(weights, "try_to_load_from_cache", lambda *_: None)
    with pytest.raises(BathyfactoError, match=r"\(OSError\); fetch model.safetensors"):
        load_reconstructor("yyfz233/Pi3", announce=announcements.append)
    with pytest.raises(BathyfactoError, match="is not a file, directory or released model; name lsxi77777/Wat3R"):
        load_reconstructor("models/mistyped")


def test_frames_of_another_dtype_are_rejected(tmp_path):
    with pytest.raises(BathyfactoError, match="8-bit"):
        load_reconstructor(write_tiny_model(tmp_path)).predict(FRAMES / 255)


def test_frames_keep_their_aspect_ratio_to_the_nearest_patch():
    assert [compute_frame_size(*size, 518) for size in ((1080, 1920), (640, 480), (1, 900))] == [
        (294, 518),
        (518, 392),
        (14, 518),
    ]


def test_pose_codes_are_camera_from_world_with_the_scalar_last():
    rotation = Rotation.from_rotvec([0.3, -0.2, 0.9])
    codes = torch.tensor(
        [[1, 2, 3, *3 * rotation.as_quat(), np.pi / 2, np.pi / 3], [0, 0, 0, 0, 0, 0, 1, 0, 0]]
    ).float()
    poses, intrinsics = decode_cameras(codes, 40, 60)
    assert_close(poses[0].inverse()[:3], torch.tensor(np.c_[rotation.as_matrix(), [1, 2, 3]]).float())
    assert_close(intrinsics[0], torch.tensor([30 * 3**0.5, 20, 30, 20]))
    assert intrinsics[1].isfinite().all()


def test_intrinsics_are_recovered_from_points():
    v, u = np.mgrid[:6, :8] + 0.5
    depth = np.random.default_rng(0).uniform(1, 5, (6, 8, 1))
    points = torch.tensor(np.dstack([(u - 4) / 9, (v - 3) / 7, np.ones_like(u)]) * depth).float()
    assert_close(fit_intrinsics(points, torch.rand(6, 8)), torch.tensor([9.0, 7, 4, 3]))


def test_the_nearest_rotation_has_correct_gradients_even_at_a_rotation():
    random_matrices = torch.randn(6, 3, 3, generator=torch.Generator().manual_seed(0)).double()
    matrices = torch.cat([random_matrices, torch.eye(3)[None]]).requires_grad_()
    assert_close(torch.linalg.det(find_nearest_rotation(matrices)), torch.ones(7).double())
    assert torch.autograd.gradcheck(find_nearest_rotation, matrices)


def test_a_prediction_has_the_first_camera_as_origin_and_water_per_unit_of_depth():
    images, truth = render_slope(2)
    points = truth._replace(depth=torch.full_like(truth.depth, 4.0)).camera_points
    poses = truth.world_from_cameras[:, 1:] @ truth.world_from_cameras
    prediction = _to_prediction(Pi3Output(poses, points, 0 * truth.depth, images, torch.ones(1, 2, 3, 3)))
    assert_close(prediction.world_from_cameras, truth.world_from_cameras[0])
    assert_close(prediction.intrinsics, truth.intrinsics[0])
    assert_close(prediction.water, torch.tensor([[0.25], [0.25], [1.0]]).expand(2, 3, 3))
