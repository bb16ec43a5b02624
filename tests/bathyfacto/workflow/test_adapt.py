"""`bathyfacto adapt`, on tiny networks and a few simulated scenes."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from bathyfacto.cli.main import main
from bathyfacto.workflow import adapt
from bathyfacto.workflow.adapt import Adaptation, adapt_network
from bathyfacto.workflow.simulate import simulate_scenes
from tests.water_recon.seeded import make_tiny_architecture
from water_core.errors import BathyfactoError
from water_recon.loading import load_reconstructor
from water_recon.nets.factory import build_network
from water_recon.training.initialization import initialize_network
from water_recon.training.settings import Settings
from water_recon.weights import ModelConfig, read_tensors, write_model

FAST_SETTINGS = {
    "images": 3,
    "views": (3,),
    "aspects": (0.75,),
    "turns": True,
    "recompute": True,
    "frozen_encoder": False,
}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("adapt")
    simulate_scenes(directory / "air", 1, 3, (56, 42))
    simulate_scenes(directory / "sea", 1, 4, (56, 42), ["II"], movers=1)
    simulate_scenes(directory / "footage", 1, 6, (56, 42), ["II"], labels=False)
    torch.manual_seed(0)
    for kind in "wat3r", "wat3r-xu", "pi3":
        network = (build_network if kind == "pi3" else initialize_network)(make_tiny_architecture(kind))
        write_model(directory / kind, ModelConfig(make_tiny_architecture(kind), True), network.state_dict())
    return directory


def make_adaptation(data_directory, initial_kind, **overrides):
    sources = (data_directory / "air",), (data_directory / "sea",), (data_directory / "footage",)
    return Adaptation(
        data_directory / initial_kind,
        None,
        *sources,
        FAST_SETTINGS | {"supervised_steps": 2, "self_steps": 2} | overrides,
    )


def read_loss_log(output_directory):
    return [json.loads(line) for line in (output_directory / "losses.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("initial_kind", "losses"),
    [
        ("wat3r", {"camera", "depth", "points", "per-view depth", "cross-view"}),
        ("pi3", {"camera", "points", "restoration", "formation", "water", "reprojection"}),
    ],
)
def test_training_resumed_at_every_step_equals_uninterrupted_training(initial_kind, losses, data_directory, tmp_path):
    # With this seed the first three steps sample the three sources.
    adaptation = make_adaptation(data_directory, initial_kind, muon=initial_kind == "wat3r", restore_every=1, seed=24)
    uninterrupted = adapt_network(adaptation, tmp_path / "uninterrupted")
    assert losses <= read_loss_log(tmp_path / "uninterrupted")[0].keys()
    for step_count in 1, 2, 3:
        assert adapt_network(adaptation, tmp_path / "resumed", minutes=0).completed_steps == step_count
    with pytest.raises(BathyfactoError, match=r"contains no model\.safetensors"):
        load_reconstructor(tmp_path / "resumed")
    with pytest.raises(BathyfactoError, match="other inputs or options"):
        adapt_network(replace(adaptation, labelled=()), tmp_path / "resumed")
    resumed = adapt_network(adaptation, tmp_path / "resumed", minutes=0)
    assert_close(
        *(read_tensors(result.model_directory / "model.safetensors") for result in (uninterrupted, resumed)),
        atol=0,
        rtol=0,
    )
    prediction = load_reconstructor(tmp_path / "resumed").predict(np.zeros((2, 42, 56, 3), np.uint8))
    assert (prediction.restored is not None) == (initial_kind == "pi3")
    with pytest.raises(BathyfactoError, match="finished"):
        adapt_network(adaptation, tmp_path / "resumed")


@pytest.mark.parametrize("kind", ["wat3r", "wat3r-xu"])
def test_training_lowers_the_loss(kind, data_directory, tmp_path):
    overrides = FAST_SETTINGS | {"supervised_steps": 20, "add_water": False, "zoom": 1, "recompute": False}
    adaptation = Adaptation(
        data_directory / kind,
        in_air=(data_directory / "air",),
        overrides=overrides | {"backbone_rate": 0.01, "head_rate": 0.01},
    )
    adapt_network(adaptation, tmp_path, minutes=0)
    adapt_network(adaptation, tmp_path)
    first, last = read_loss_log(tmp_path)
    assert last["points"] < 0.85 * first["points"]
    assert load_reconstructor(tmp_path).has_trained_restorer is False


def test_footage_alone_adapts_a_trained_model(data_directory, tmp_path, capsys):
    (tmp_path / "settings.json").write_text('{"views": [2], "aspects": [0.75]}', "utf-8-sig")
    arguments = [
        "--weights",
        data_directory / "wat3r",
        "--footage",
        data_directory / "footage",
        "--output",
        tmp_path / "out",
    ]
    arguments += ["--self-steps", 2, "--images", 2, "--settings", tmp_path / "settings.json"]
    assert main(["adapt", *map(str, arguments)]) == 0
    assert "2 of 2" in capsys.readouterr().out and "cross-view" in read_loss_log(tmp_path / "out")[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--weights wat3r", "no data is given"),
        ("--weights nothing --footage footage", "is not a file, directory or released model"),
        ("--weights pi3 --footage footage", "footage alone cannot train them"),
        ("--weights wat3r-xu --footage footage", "nothing trains its restorer"),
        ("--weights wat3r --in-air footage", "give it as --footage"),
        ("--weights wat3r --in-air air --self-steps 5", "require each other"),
        ("--weights wat3r --footage footage --supervised-steps 5", "no labelled data"),
        ("--weights wat3r --in-air air --water 9C", "'9C' is not a Jerlov type"),
        ("--weights wat3r --in-air air --images 0", "images: 0 is out of range"),
        ("--weights wat3r --in-air air --supervised-steps 0", "step count is 0"),
        ("--weights wat3r --in-air air --settings air/scenes.json", "is not a setting"),
        ("--weights wat3r --in-air air --device tpu", "--device"),
    ],
)
def test_invalid_options_are_rejected_before_any_output(
    arguments, message, data_directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(data_directory)
    assert main(["adapt", *arguments.split(), "--output", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_digest_ignores_class_names_and_new_fields_at_their_defaults(monkeypatch):
    @dataclass(frozen=True)
    class RenamedSettings(Settings):
        new_weight: float = 1.0

    monkeypatch.setitem(adapt._DIGEST_SCHEMAS, RenamedSettings, adapt._DIGEST_SCHEMAS[Settings])
    expected = adapt._format_for_digest(Settings())
    assert expected.startswith("Settings(supervised_steps=6400, self_steps=12800, images=12, views=(2, 3,")
    assert adapt._format_for_digest(RenamedSettings()) == expected
    assert adapt._format_for_digest(RenamedSettings(new_weight=2.0)) == f"{expected[:-1]}, new_weight=2.0)"
