"""`bathyfacto simulate` and `bathyfacto evaluate`."""

import json

import numpy as np
import pytest
import torch

from bathyfacto.cli.main import main
from bathyfacto.workflow import evaluate
from data_adapters.clips.sources import open_clips
from tests.water_recon.seeded import build_seeded_network, make_tiny_architecture
from water_recon.prediction import Prediction
from water_recon.weights import ModelConfig, write_model

SIZE = (56, 42)


def run_simulate_command(directory, *options):
    assert (
        main(["simulate", "--output", str(directory), "--scenes", "3", "--frames", "5", "--size", "56", "42", *options])
        == 0
    )
    return directory


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return run_simulate_command(tmp_path_factory.mktemp("sets") / "water", "--water", "II", "1c", "--movers", "1")


def read_all_clips(directory):
    clips = open_clips([directory])
    return [clips.read_clip(sequence, range(sequence.frame_count), SIZE) for sequence in clips.sequences]


def make_oracle(directory):
    """Look up each frame's ground truth by its pixels, and return it at another scale."""
    frames_by_pixels = {
        image.tobytes(): (clip, frame_index)
        for clip in read_all_clips(directory)
        for frame_index, image in enumerate(clip.images)
    }

    def predict_truth(frames):
        matches = [frames_by_pixels[image.tobytes()] for image in frames]
        poses, intrinsics, depth, clear = (
            torch.tensor(np.stack([getattr(clip, name)[frame_index] for clip, frame_index in matches]))
            for name in ("world_from_cameras", "intrinsics", "depth", "clear")
        )
        poses[:, :3, 3] /= 7
        return Prediction(
            poses[0].inverse() @ poses, intrinsics, depth / 7, depth * 0 + 1, clear.permute(0, 3, 1, 2) / 255
        )

    return predict_truth


def test_scenes_depend_on_the_seed_but_not_on_the_water(scenes, tmp_path):
    in_air, other_seed = (
        read_all_clips(run_simulate_command(tmp_path / "air", "--movers", "1")),
        read_all_clips(run_simulate_command(tmp_path / "b", "--seed", "1")),
    )
    for underwater_clip, air_clip in zip(read_all_clips(scenes), in_air, strict=True):
        assert np.array_equal(underwater_clip.depth, air_clip.depth) and not underwater_clip.static.all()
        assert np.median(np.abs(underwater_clip.clear.astype(int) - air_clip.images)[underwater_clip.depth > 0]) == 0
        assert underwater_clip.images[..., 0].mean() < 0.9 * air_clip.images[..., 0].mean()
        assert not any(
            np.allclose(underwater_clip.world_from_cameras, clip.world_from_cameras, atol=0.01) for clip in other_seed
        )


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_truth_scores_perfectly_and_the_baselines_do_not(scenes, shuffle):
    result = evaluate.evaluate_clips(
        "", open_clips([scenes]), make_oracle(scenes), 56, evaluate.Protocol(4, shuffle=shuffle)
    )
    assert (result.clips, result.frames, len(result.model)) == (3, 12, 21)
    for name, value in result.model.items():
        expected = 100 if name == "psnr_db" else float(name.startswith(("delta", "auc", "ssim")))
        assert value == pytest.approx(expected, abs=2e-3), name
    baseline = result.baseline
    assert baseline["abs_rel_scale"] > 0.1 and baseline["rotation_median_deg"] > 2 and baseline["psnr_db"] < 25


def test_the_command_prints_a_table_or_json(scenes, tmp_path, capsys):
    arch = make_tiny_architecture("wat3r-xu")
    write_model(tmp_path / "model", ModelConfig(arch, True, True), build_seeded_network(arch).state_dict())
    arguments = ["evaluate", str(scenes), "--weights", str(tmp_path / "model"), "--frames", "3", "--stride", "2"]
    assert main([*arguments, "--json"]) == 0
    (source,) = json.loads(capsys.readouterr().out)["sources"]
    assert source["frames"] == 9 and source["model"]["abs_rel_scale"] > source["baseline"]["abs_rel_scale"]
    assert main(arguments) == 0
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("AbsRel, scale "))
    assert row.split()[2:4] == [f"{source[side]['abs_rel_scale']:.3f}" for side in ("model", "baseline")]


def test_an_unlabelled_set_is_rejected_before_weights_are_loaded(tmp_path, capsys):
    unlabelled = run_simulate_command(tmp_path / "bare", "--no-labels", "--water", "III")
    assert open_clips([unlabelled]).draw(0, 3, SIZE).depth is None
    assert main(["evaluate", str(unlabelled), "--weights", str(tmp_path / "none")]) == 1
    assert "has neither depth maps nor poses" in capsys.readouterr().err


@pytest.mark.parametrize("option", [("--water", "IV"), ("--scenes", "0"), ("--size", "9000", "20"), ("--frames", "1")])
def test_simulate_rejects_invalid_options_and_writes_nothing(option, tmp_path, capsys):
    assert main(["simulate", "--output", str(tmp_path / "set"), *option]) == 1
    assert option[0] in capsys.readouterr().err and not list(tmp_path.iterdir())
