"""Clips from every kind of source, against the simulator's truth."""

from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image

from data_adapters.clips.clips import Clips
from data_adapters.clips.overlap import compute_overlaps
from data_adapters.clips.resampling import resample_frame
from data_adapters.clips.sequences import Frame, FrameSequence
from data_adapters.clips.sources import open_clips
from data_adapters.prepare import PrepareOptions, prepare
from data_adapters.simulator.dive import Dive
from tests.data_adapters.dataset_writers import write_rgbd, write_track, write_water3d
from water_core.errors import BathyfactoError
from water_core.lens import Lens, unproject_pixel

DIVE = Dive(3, 7, 96, 72, path="wander", pitch_deg=45, step=0.1, mover=True)
SIZE = (96, 72)


def read_first_sequence(source, size=SIZE):
    clips = open_clips([source])
    return clips.read_clip(clips.sequences[0], range(clips.sequences[0].frame_count), size)


def compute_depth_inconsistency(clip):
    """The median relative difference between the last frame's depths and the first's, reprojected into it."""
    (fx, fy, cx, cy), (height, width) = clip.intrinsics[0], clip.depth.shape[1:]
    v, u = np.nonzero(clip.depth[0])
    z = clip.depth[0, v, u]
    last_from_first = np.linalg.inv(clip.world_from_cameras[-1]) @ clip.world_from_cameras[0]
    x, y, z, _ = last_from_first @ [(u + 0.5 - cx) / fx * z, (v + 0.5 - cy) / fy * z, z, np.ones(len(z))]
    u, v = np.floor([fx * x / z + cx, fy * y / z + cy]).astype(int)
    is_visible = (u >= 0) & (u < width) & (v >= 0) & (v < height)
    assert is_visible.mean() > 0.2
    return np.median(np.abs(clip.depth[-1, v[is_visible], u[is_visible]] / z[is_visible] - 1))


@pytest.mark.parametrize("write", [write_track, write_water3d])
@pytest.mark.parametrize("prepared", [False, True])
def test_posed_sources_give_the_true_depths_poses_and_lens(write, prepared, tmp_path):
    source = write(DIVE, tmp_path / "scene")
    if prepared:
        prepare(source, source := tmp_path / "prepared", PrepareOptions(keep_poses=True, viewpoint="water"))
    clip, truth = read_first_sequence(source), DIVE.render_frame(4)
    is_valid = clip.depth[4] > 0
    assert is_valid.mean() > 0.85 and clip.depth[4][is_valid] == pytest.approx(truth.depth_m[is_valid], rel=1e-3)
    assert np.abs(clip.images[4].astype(int) - truth.photo).mean() < 2
    assert clip.intrinsics[4] == pytest.approx([DIVE.lens.fx, DIVE.lens.fy, 48, 36])
    assert clip.world_from_cameras[:, :3, :3] == pytest.approx(DIVE.poses[:, :3, :3], abs=1e-5)
    assert clip.world_from_cameras[:, :3, 3] == pytest.approx(DIVE.poses[:, :3, 3] - DIVE.poses[0, :3, 3], abs=1e-5)
    if write is write_track:
        assert truth.moving.any() and np.array_equal(clip.static[4], ~truth.moving)


def test_a_distorted_survey_cropped_to_another_shape_stays_consistent(tmp_path):
    scene = write_water3d(replace(DIVE, distortion=-0.2, field_deg=80, mover=False), tmp_path)
    assert compute_depth_inconsistency(read_first_sequence(scene, (84, 42))) < 0.012


@pytest.mark.parametrize("seed", range(8))
def test_resampling_keeps_every_pixel_on_its_own_ray(seed):
    rng = np.random.default_rng(seed)
    width, height, *size = rng.integers([200, 200, 30, 30], [400, 400, 120, 120]).tolist()
    cx, cy, k1 = rng.uniform(-1, 1, 3) * [8, 8, 0.1] * (seed % 2) + [width / 2, height / 2, 0]
    lens = Lens(width, height, 300, 300, cx, cy, k1=k1)
    x, y = unproject_pixel(lens, *np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5))
    frame = resample_frame(
        Frame((128 + 150 * np.dstack([x, y, x])).round().astype(np.uint8), lens, (2 + x + y).astype("f4")), tuple(size)
    )
    u, v = np.meshgrid(np.arange(size[0]) + 0.5, np.arange(size[1]) + 0.5)
    x, y = (u - frame.lens.cx) / frame.lens.fx, (v - frame.lens.cy) / frame.lens.fy
    errors = frame.image[..., :2] - (128 + 150 * np.dstack([x, y]))
    # Eight bits are rounded three times over, so only the mean shows a shift, here in pixels.
    assert np.abs(errors).max() < 1.5 and np.abs(errors.mean((0, 1))).max() * frame.lens.fx / 150 < 0.15
    assert np.abs(frame.depth - (2 + x + y)).max() < 1.3 / 300


@pytest.mark.parametrize(
    "names",
    [
        ("imgs/{}.tiff", "depth/{}_SeaErra_abs_depth.tif"),
        ("imgs/LFT/LFT_{}.tif", "depth/LFT/LFT_{}_abs_depth.tif"),
        ("linearPNG/T_S{}.png", "depth/depthT_S{}.tif"),
        ("rgb/{}.png", "depth/{}.png"),
    ],
)
def test_rgbd_directories_pair_their_depth_maps_in_natural_order(names, tmp_path):
    write_rgbd(DIVE, tmp_path / "site/sequence", *names)
    (tmp_path / "site/sequence" / names[1].format(5)).unlink()
    clip = read_first_sequence(tmp_path)
    assert clip.world_from_cameras is None and not clip.depth[0].any() and not open_clips([tmp_path]).labelled()
    assert np.array_equal(clip.images[6], DIVE.render_frame(6).photo)
    assert clip.depth[6] == pytest.approx(DIVE.render_frame(6).depth_m, abs=1e-3)


def write_pan(path, step_px, frames=200, codec="libx264"):
    """A pan over noise, with each frame's index in its red."""
    rng = np.random.default_rng(0)
    ground = np.asarray(Image.fromarray(rng.integers(0, 256, (12, 500), np.uint8)).resize((4000, 96), Image.BICUBIC))
    with av.open(str(path), "w") as video:
        options = {"g": "25", "crf": "12"} if codec == "libx264" else {"g": "25"}
        stream = video.add_stream(codec, 30, options, width=128, height=96, bit_rate=4_000_000)
        for index in range(frames):
            view = ground[:, index * step_px :][:, :128] // 2 + 60
            image = np.dstack([np.full_like(view, 30 + index), view, view])
            video.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        video.mux(stream.encode())
    return path


@pytest.mark.parametrize(("suffix", "codec"), [(".mp4", "libx264"), (".mts", "libx264"), (".avi", "mpeg4")])
def test_a_video_is_read_at_exactly_the_requested_frames(suffix, codec, tmp_path):
    (sequence,) = open_clips([write_pan(tmp_path / f"dive{suffix}", 2, codec=codec)]).sequences
    sequential = [frame.image[..., 0].mean() for frame in sequence.read_frames(range(200))]
    for frame_indices in [0, 1, 7, 113, 199], [24], [26, 149]:
        assert [frame.image[..., 0].mean() for frame in sequence.read_frames(frame_indices)] == [
            sequential[index] for index in frame_indices
        ]
    assert sequence.frame_count == 200 and sequential == pytest.approx(30 + np.arange(200), abs=3)


@pytest.mark.parametrize("step_px", [2, 12])
def test_unposed_frames_are_spaced_by_the_optical_flow(step_px, tmp_path):
    clips = open_clips([write_pan(tmp_path / "dive.mp4", step_px)])
    shifts = np.concatenate([np.diff(clips.draw(key, 3, (32, 24)).frame_indices) for key in range(12)]) * step_px / 128
    assert shifts.min() > 0.05 and 0.17 < shifts.max() < 0.3


def create_wall_sequence(x_m, reads=None):
    """A camera that sees 2 m of a wall, moved along it."""
    poses = np.tile(np.eye(4), (len(x_m), 1, 1))
    poses[:, 0, 3] = x_m

    def read_frames(frame_indices):
        if reads is not None:
            reads.extend(frame_indices)
        return [
            Frame(np.full((24, 24, 3), n, np.uint8), Lens(24, 24, 12, 12, 12, 12), np.ones((1, 1), "f4"))
            for n in frame_indices
        ]

    return FrameSequence("wall", len(poses), read_frames, poses, has_depth=True)


def test_overlap_is_the_fraction_of_valid_depths_in_view():
    """The right half of the wall has depths, sampled at x = 0.125, 0.292, ... 0.958 m."""
    depth = np.repeat([[0.0] * 12 + [1.0] * 12], 24, 0)
    poses = np.tile(np.eye(4), (4, 1, 1))
    poses[:3, 0, 3] = -0.5, 1.1, 1.5
    poses[3, 2, 3] = 2
    overlaps = compute_overlaps(Frame(None, Lens(24, 24, 12, 12, 12, 12), depth), np.eye(4), poses)
    assert overlaps == pytest.approx([0.5, 1, 0.5, 0])


def test_posed_neighbours_overlap_by_half_and_no_clip_spans_a_cut():
    clips = Clips([create_wall_sequence(5e6 + 0.15 * np.arange(120) + 100 * (np.arange(120) >= 60))])
    steps_m = np.concatenate([np.diff(clips.draw(key, 4, (24, 24)).world_from_cameras[:, 0, 3]) for key in range(100)])
    assert steps_m.min() == pytest.approx(0.15) and 0.8 < steps_m.max() < 1.1
    with pytest.raises(BathyfactoError, match="to overlap"):
        Clips([create_wall_sequence(10.0 * np.arange(9))]).draw(0, 3, (24, 24))


def test_a_sequence_whose_depth_maps_are_mostly_empty_still_gives_clips():
    sequence = create_wall_sequence(0.1 * np.arange(60))

    def read_frames(frame_indices):
        return [
            frame._replace(depth=frame.depth * (30 <= n < 32))
            for n, frame in zip(frame_indices, sequence.read_frames(frame_indices), strict=True)
        ]

    clips = Clips([replace(sequence, read_frames=read_frames)])
    assert all(clips.draw(key, 2, (24, 24)).depth[0].all() for key in range(20))


def test_a_draw_depends_on_its_key_alone_whatever_the_cache_holds():
    reads, x_m = [], 0.1 * np.arange(40)
    large_cache, small_cache = (
        Clips([create_wall_sequence(x_m, reads), create_wall_sequence(x_m[:3])]),
        Clips([create_wall_sequence(x_m), create_wall_sequence(x_m[:3])], 0.02),
    )
    batches = [large_cache.batch((7, step), 2, 4, (24, 24)) for step in range(30)]
    assert len(reads) == len(set(reads)) and len({batch.frame_indices.tobytes() for batch in batches}) == 30
    for step in 29, 3:
        assert np.array_equal(
            small_cache.batch((7, step), 2, 4, (24, 24)).images[..., 0, 0, 0], batches[step].frame_indices
        )
    assert 0 < len(small_cache._cache.frames) <= 0.02e6 / (24 * 24 * 7)
    with pytest.raises(BathyfactoError, match="the longest sequence has 40"):
        large_cache.draw(0, 41, (24, 24))


def test_evaluation_segments_cover_a_sequence_evenly_or_at_a_stride():
    clips = Clips([create_wall_sequence(np.arange(150.0)), create_wall_sequence(np.arange(2.0))])
    assert [frame_indices for _, frame_indices in clips.split_sequences(3)] == [[0, 37, 74], [75, 112, 149], [0, 1]]
    assert [frame_indices for _, frame_indices in clips.split_sequences(3, 20)] == [[0, 20, 40], [60, 80, 100], [0]]


def test_a_directory_of_sources_is_searched_but_not_its_truth(tmp_path):
    write_rgbd(DIVE, tmp_path / "a", "frames/{}.jpg", "truth/{}.tif")
    write_pan(tmp_path / "b.MP4", 1, 9)
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [sequence.frame_count for sequence in open_clips([tmp_path]).sequences] == [7, 9]


@pytest.mark.parametrize(
    ("corrupt_file", "cause"),
    [(lambda file: file.write_bytes(file.read_bytes()[:-4]), "length"), (lambda file: file.write_text("?"), "header")],
)
def test_a_damaged_depth_map_is_named(corrupt_file, cause, tmp_path):
    corrupt_file(write_water3d(DIVE, tmp_path) / "output/stereo/depth_maps/frame_002.jpg.geometric.bin")
    with pytest.raises(BathyfactoError, match=f"frame_002.*{cause}"):
        read_first_sequence(tmp_path)


def test_a_source_without_footage_is_refused(tmp_path):
    for source, cause in (tmp_path, "holds no video"), (tmp_path / "gone", "cannot be read"):
        with pytest.raises(BathyfactoError, match=cause):
            open_clips([source])
    (tmp_path / "notes.mp4").write_text("not a video")
    with pytest.raises(BathyfactoError, match=r"notes\.mp4: cannot be read as a video"):
        open_clips([tmp_path])
