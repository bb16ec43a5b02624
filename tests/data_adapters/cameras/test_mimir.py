"""MIMIR-UW's tracks: read, subsampled, prepared and inspected."""

import json
import re
import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from bathyfacto.cli.main import main
from data_adapters.cameras.mimir import find_track, read_track
from data_adapters.photos.depth_formats import read_depth
from data_adapters.photos.images import read_mask
from data_adapters.prepare import prepare
from data_adapters.simulator.dive import Dive
from data_adapters.stages.datasets import subsample_photos
from tests.data_adapters.dataset_writers import FRAME_NS, START_NS, write_track
from water_core.depth_files import load_depth, load_points
from water_core.errors import BathyfactoError
from water_core.frames import Frames
from water_core.survey import Photo, Survey
from water_sfm.difficulty import compute_delentropy, compute_motion_diversity

DIVE = Dive(5, 6, 80, 60, path="wander", pitch_deg=25, mover=True)
POSES, LISTING = "auv0/pose_groundtruth/data.csv", "auv0/rgb/cam0/data.csv"


@pytest.fixture(scope="module")
def track_template(tmp_path_factory):
    return write_track(DIVE, tmp_path_factory.mktemp("SeaFloor") / "track0", cameras=3, constant=[2])


@pytest.fixture
def track(track_template, tmp_path):
    return shutil.copytree(track_template, tmp_path / "track0")


def read_first_camera(track):
    return read_track(find_track(track)).cameras[0]


def test_a_level_vehicle_heading_east_has_its_camera_ahead_and_looking_east(track):
    """Poses are recorded either side of the frames, while it turns from north to south and sinks."""
    rows = f"{START_NS - FRAME_NS},4,0,0,1,0,0,0\n{START_NS + FRAME_NS},4,0,6,0,0,0,1\n"
    (track / POSES).write_text(rows)
    camera, tilt = read_first_camera(track), np.radians(15)
    assert len(camera.views) == 2 and "12 frames are left out" in read_track(track / "auv0").notes[0]
    assert camera.local_from_cameras[0, :3, 3] == pytest.approx([0.45, 4.06, -3])
    assert camera.local_from_cameras[0, :3, 2] == pytest.approx([np.cos(tilt), 0, -np.sin(tilt)])
    assert camera.local_from_cameras[0, :3, 0] == pytest.approx([0, -1, 0])


def test_the_layout_of_the_readme_is_read_too(tmp_path):
    directory = write_track(DIVE, tmp_path, sensors="auv0/track1") / "auv0/track1"
    camera = read_first_camera(directory)
    assert camera.local_from_cameras == pytest.approx(DIVE.poses, abs=1e-9)
    assert np.array_equal(camera.read_moving_mask(camera.views[3]), DIVE.render_frame(3).moving)


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "Track 0\n\n" + text.replace(",", ";").replace("0.", "0,").replace(",png", ".png") + ";;\n",
        lambda text: "\n".join(",".join(line.split(",")[::-1]) for line in text.splitlines()),
        lambda text: "\n".join(text.splitlines()[:0:-1]),
        lambda text: re.sub(r"\n1(\d{14})\d{4},", r"\n1.\1E+18,", text),
    ],
)
def test_reformatted_tables_give_the_same_poses(reformat, track):
    for table in track / POSES, track / LISTING:
        table.write_text(reformat(table.read_text()), "utf-8")
    camera = read_first_camera(track)
    assert camera.local_from_cameras == pytest.approx(DIVE.poses, abs=1e-9)
    assert all(view.image.stem == view.depth.stem == view.segmentation.stem for view in camera.views)


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        (POSES, str(START_NS), "1.65952E+18", "line 2.*spreadsheet rounds"),
        (POSES, f"{START_NS + FRAME_NS},", f"{START_NS + FRAME_NS},9,", "line 3.*unit quaternion"),
        (POSES, "\n16", "\n17", "none of its 18 frames has a pose"),
        ("auv0/rgb/cam1/sensor.yaml", "T_BS", "T", "cam1.*'T_BS' is missing"),
        ("segmentation.json", "7", '"blue"', "segmentation.json: is not a list of classes"),
        ("segmentation.json", "7", "200", "ID 200 is not known"),
    ],
)
def test_damage_is_named_and_nothing_is_written(file, old, new, cause, track, tmp_path):
    (track / file).write_text((track / file).read_text().replace(old, new))
    with pytest.raises(BathyfactoError, match=cause):
        prepare(track, tmp_path / "prepared")
    assert list(tmp_path.iterdir()) == [track]


def test_a_truncated_depth_map_is_named(track):
    file = read_first_camera(track).views[0].depth
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(BathyfactoError, match=f"{file.name}: cannot be read as a depth map"):
        read_depth(file)


def test_a_prepared_track_lies_in_metres_on_the_true_bed_without_its_fish(track_template, tmp_path):
    survey = prepare(track_template, tmp_path / "prepared")
    assert survey.underwater and survey.scaled and len(survey.photos) == 18
    assert survey.local_from_cameras[6:12] == pytest.approx(DIVE.poses, abs=1e-9)
    assert [photo.depth is None for photo in survey.photos[:6]] == [False, False, True, False, False, False]
    photo, truth = survey.photos[4], DIVE.render_frame(4)
    assert truth.moving.any() and np.array_equal(read_mask(photo.rejected, DIVE.lens), truth.moving)
    is_valid = ~truth.moving & (truth.depth_m < 29)
    assert load_depth(photo.depth)[is_valid] == pytest.approx(truth.depth_m[is_valid], rel=1e-3)
    assert not load_depth(photo.depth)[truth.moving | (truth.depth_m > 31)].any()
    points_m = load_points(survey.points).positions_m
    above_m = points_m[:, 2] - DIVE.seabed.sample_height_m(points_m[:, :2])
    # Half floats are 3 cm apart index 30 m.
    assert above_m.min() > -0.05 and np.quantile(np.abs(above_m), 0.3) < 0.01


def test_thinning_follows_the_motion_and_alternates_cameras():
    poses = np.tile(np.eye(4), (3000, 1, 1))
    poses[:, 0, 3] = np.r_[np.zeros(1000), np.linspace(0, 10, 1500), np.linspace(10, 100, 500)]
    photos = tuple(Photo(f"cam{camera}/{index}.png", 0, pose) for camera in (0, 1) for index, pose in enumerate(poses))
    subset = subsample_photos(Survey(Frames(None, (0, 0, 0)), (), photos), 42)
    assert 39 <= len(subset.photos) <= 42
    assert np.diff(np.sort(subset.local_from_cameras[:, 0, 3]))[:38] == pytest.approx(np.full(38, 2.5), abs=0.2)


def test_delentropy_of_flat_and_striped_images():
    assert compute_delentropy(np.full((9, 9, 3), 77, np.uint8)) == 0
    # Two gradients each way, equally often: two bits in all.
    stripes = np.array([0, 0, 1, 1] * 5)[:18]
    assert compute_delentropy(np.dstack([40 * stripes + 90 * stripes[:, None]] * 3).astype(np.uint8)) == pytest.approx(
        1
    )


def test_motion_diversity_is_from_the_singular_values_of_the_steps():
    translations, rotation_vectors, poses = np.diag([4.0, 2, 0.5]), 0.1 * np.eye(3), [np.eye(4)]
    for translation, rotation_vector in zip(translations, rotation_vectors, strict=True):
        step = np.eye(4)
        step[:3, :3], step[:3, 3] = Rotation.from_rotvec(rotation_vector).as_matrix(), translation
        poses.append(poses[-1] @ step)
    assert vars(compute_motion_diversity(np.array(poses))) == pytest.approx(
        {"overall": 0.625, "translation": 0.25, "rotation": 1}
    )
    assert compute_motion_diversity(np.array([poses[2]] * 4)).overall == 0


def test_inspect_gives_a_tracks_two_measures(track_template, capsys):
    assert main(["inspect", str(track_template), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["format"], report["underwater"], report["missing"]) == ("MIMIR-UW", True, [])
    assert report["delentropy"]["mean"] == pytest.approx(
        np.mean([compute_delentropy(DIVE.render_frame(n).photo) for n in range(6)])
    )
    assert report["motion_diversity"] == pytest.approx(vars(compute_motion_diversity(DIVE.poses)))
    assert report["cameras"][1]["position"] == pytest.approx(DIVE.poses[1, :3, 3])
