"""Which changes to a survey's files prevent an unfinished run from resuming."""

import json
from contextlib import nullcontext

import pytest

from bathyfacto.workflow.options import TrainOptions
from bathyfacto.workflow.run import compute_request_digest, run
from data_adapters.prepare import PrepareOptions
from water_core.errors import OutputError

OPTIONS = PrepareOptions(), TrainOptions(method="water-splat")
RELEASED_CAMERAS_DIGEST = "1391876e63685b7da0e6a923dc6c4c106590930a70cdf4665088614cae243c44"
"""By the formula of release 0.3.0, with no directory of camera files."""


def write_file(path, text="before"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def start_run(source, output):
    """Interrupts the run as it starts to prepare."""

    def interrupt_run(*_):
        (output / "partial.txt").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(source, output, *OPTIONS, progress=interrupt_run)


@pytest.mark.parametrize(
    ("source_name", "changed_name", "is_input"),
    [
        ("", "Images/a.jpg", True),
        ("", "Images/linked/b.jpg", True),
        ("", "MEDIUM_MASKS/a.png", True),
        ("", "dense/stereo/depth_maps/a.jpg.geometric.bin", True),
        ("", "auv0/rgb/cam0/data/1.png", True),
        ("clip[1].mp4", "clip[1].SRT", True),
        ("", "notes/log.txt", False),
    ],
)
def test_only_a_changed_input_prevents_resuming(tmp_path, source_name, changed_name, is_input):
    directory, source = tmp_path / "survey", tmp_path / "survey" / source_name
    for name in ("Images/a.jpg", "clip[1].mp4", "dense/sparse/notes.txt", "auv0/pose_groundtruth/data.csv"):
        write_file(directory / name)
    write_file(tmp_path / "card/b.jpg")
    (directory / "Images/linked").symlink_to(tmp_path / "card")
    write_file(directory / changed_name)
    for _ in range(2):
        start_run(source, directory / "output")
    write_file(directory / changed_name, "after")
    with pytest.raises(OutputError, match="other inputs") if is_input else nullcontext():
        start_run(source, directory / "output")


def test_a_run_that_a_release_left_unfinished_resumes(tmp_path):
    source, output = tmp_path / "survey", tmp_path / "output"
    write_file(source / "Images/a.jpg")
    request = {"digest": compute_request_digest(source, *OPTIONS), "cameras": RELEASED_CAMERAS_DIGEST}
    write_file(output / "request.json", json.dumps({"format": "bathyfacto request", "version": 2} | request))
    write_file(output / "partial.txt")
    start_run(source, output)
