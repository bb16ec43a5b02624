import av
import cv2
import numpy as np
import pytest
from PIL import Image

from bathyfacto.cli.main import main
from benchmarks.refinement import compute_pose_errors
from benchmarks.simulation.dive_files import write_video
from data_adapters.photos.video import extract_frames
from data_adapters.prepare import PrepareOptions, prepare
from data_adapters.simulator.dive import Dive
from water_core.errors import SurveyError
from water_core.progress import ignore_progress
from water_core.survey import load_survey

NOISE = cv2.GaussianBlur(np.random.default_rng(0).random((120, 600, 3)), (0, 0), 1.5)
TEXTURE = cv2.normalize(NOISE, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)


def encode_video(path, frames, rate=10, degrees=0):
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", rate=rate, options={"crf": "10", "preset": "ultrafast"})
        stream.width, stream.height = 160, 120
        if degrees:
            stream.set_display_rotation(degrees)
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        video.mux(stream.encode())
    return path


def crop_frames(lefts):
    return [TEXTURE[:, left : left + 160] for left in lefts]


def get_keyframe_indices(video, directory, clip=None):
    return [int(path.stem[6:]) // 100 for path in extract_frames(video, directory, clip, ignore_progress)]


def test_frames_are_sharp_and_spaced_by_motion_not_time(tmp_path):
    lefts = np.concatenate([2 * np.arange(30), 60 + 2 * (np.arange(30) % 2), 62 + 2 * np.arange(30)])
    frames = [cv2.blur(frame, (5, 1)) if index % 3 else frame for index, frame in enumerate(crop_frames(lefts))]
    indices = get_keyframe_indices(encode_video(tmp_path / "a.mp4", frames), tmp_path)
    assert all(index % 3 == 0 for index in indices[:-1])
    assert np.diff(lefts[indices]).min() >= 7 and np.diff(lefts[indices]).max() <= 16 and len(indices) > 8


def test_a_clip_is_cut_and_a_rotated_video_is_upright(tmp_path):
    video = encode_video(tmp_path / "a.mov", crop_frames(range(0, 240, 4)), degrees=-90)
    indices = get_keyframe_indices(video, tmp_path, (2.0, 4.0))
    assert 20 <= indices[0] <= 22 and 37 <= indices[-1] <= 40
    saved = np.array(Image.open(tmp_path / f"frame_{100 * indices[0]:08d}.jpg").convert("L"), float)
    clockwise = np.array(
        Image.fromarray(crop_frames([4 * indices[0]])[0]).convert("L").transpose(Image.Transpose.ROTATE_270)
    )
    assert np.abs(saved - clockwise).mean() < 3


def write_playlist(path):
    encode_video(path.with_name("other.mp4"), crop_frames(range(0, 100, 4)))
    path.write_text("ffconcat version 1.0\nfile other.mp4\n")


def write_drone_video(path):
    encode_video(path, crop_frames(range(0, 100, 4))).with_suffix(".SRT").write_text(
        "[latitude: 1.0] [rel_alt: 30.1 abs_alt: 45.2]"
    )


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: path.write_bytes(b""), "cannot be read as a video"),
        (
            lambda path: path.write_bytes(encode_video(path, crop_frames(range(20))).read_bytes()[:9000]),
            "cannot be read as a video",
        ),
        (write_playlist, "cannot be read as a video"),
        (lambda path: encode_video(path, crop_frames([0] * 20)), "in which the camera moves"),
        (lambda path: encode_video(path, crop_frames([0] * 1300), rate=1), "longer than 20 minutes.*`clip="),
        (write_drone_video, "from the air"),
    ],
)
def test_an_invalid_video_is_refused_and_leaves_no_output(tmp_path, write_file, message):
    write_file(tmp_path / "dive.mp4")
    with pytest.raises(SurveyError, match=f"dive.mp4: .*{message}"):
        prepare(tmp_path / "dive.mp4", tmp_path / "out" / "survey")
    assert not list(tmp_path.glob("out/*"))


def test_an_aerial_method_refuses_a_video(tmp_path):
    video = encode_video(tmp_path / "a.mp4", crop_frames(range(9)))
    with pytest.raises(SurveyError, match="use `method=water-splat`"):
        prepare(video, tmp_path / "out", PrepareOptions(), required_viewpoint="air")


def test_the_command_poses_a_video_without_weights(tmp_path, capsys):
    dive = Dive(7, 24, 256, 192, path="wander", altitude_m=2.0, pitch_deg=40, field_deg=75, step=0.05)
    assert main(["reconstruct", str(write_video(dive, tmp_path / "a.mp4")), "--output", str(tmp_path / "out")]) == 0
    survey = load_survey(tmp_path / "out")
    truth = dive.poses[[int(photo.name[6:-4]) // 100 for photo in survey.photos]]
    assert compute_pose_errors(survey.local_from_cameras, truth).mean_deg < 0.2 and not survey.scaled
    assert survey.lenses[0].fx == pytest.approx(dive.lens.fx, rel=0.02)
    assert "lsxi77777/Wat3R" in capsys.readouterr().out
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["images", "points.ply", "survey.json"]
