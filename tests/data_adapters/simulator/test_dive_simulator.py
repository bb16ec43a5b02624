from dataclasses import replace

import av
import cv2
import numpy as np
import pycolmap
import pytest
from PIL import Image
from scipy.interpolate import interpn

from benchmarks.simulation.dive_files import write_dive_truth, write_video
from data_adapters.simulator.dive import PATHS, Dive
from exports.accuracy.distances import MeshSurface
from water_core.lens import compute_pixel_directions
from water_core.optics import decode_srgb


def unproject_frame(dive, frame):
    rays = compute_pixel_directions(dive.lens) @ frame.local_from_camera[:3, :3].T
    return frame.local_from_camera[:3, 3] + frame.range_m[..., None] * rays


@pytest.mark.parametrize("seed", range(6))
def test_neighbouring_frames_agree_in_shape_and_colour(seed):
    dive = Dive(seed, 4, 112, 84, path=PATHS[seed % 3], distortion=-0.15 * (seed % 2))
    first, second, lens = dive.render_frame(1), dive.render_frame(2), dive.lens
    near = (first.range_m > 0) & (first.range_m < 10)
    points_camera_m = (unproject_frame(dive, first)[near] - second.local_from_camera[:3, 3]) @ second.local_from_camera[
        :3, :3
    ]
    matrix = np.array([[lens.fx, 0, lens.cx - 0.5], [0, lens.fy, lens.cy - 0.5], [0, 0, 1]])
    pixels = cv2.projectPoints(points_camera_m, np.zeros(3), np.zeros(3), matrix, np.array([lens.k1, lens.k2, 0, 0]))[0]
    pixels = pixels.astype(np.float32)
    inside = ((pixels[:, 0] > 0) & (pixels[:, 0] < [111, 83])).all(1)
    depth_m, clear = (
        cv2.remap(image, pixels, None, cv2.INTER_LINEAR)[:, 0] for image in (second.depth_m, second.clear)
    )
    assert inside.mean() > 0.5
    assert np.median(np.abs(depth_m / points_camera_m[:, 2] - 1)[inside]) < 1e-3
    assert np.median(np.abs(clear.astype(int) - first.clear[near])[inside]) <= 3


def test_the_water_can_be_read_back_from_a_frame(dive):
    frame, optics = dive.render_frame(0), dive.optics
    path_m = np.where(frame.range_m > 0, frame.range_m, np.inf)[..., None]
    direct = decode_srgb(frame.clear / 255) * np.exp(-path_m * optics.attenuation_per_m)
    veil = -np.expm1(-path_m * optics.backscatter_per_m) * optics.veiling_light
    assert np.quantile(np.abs(direct + veil - decode_srgb(frame.photo / 255)), 0.95) < 0.004


def test_each_perturbation_changes_only_its_own_output(dive):
    air = replace(dive, optics=None)
    plain = air.render_frame(3)
    assert np.array_equal(plain.photo, plain.clear)
    assert not plain.moving.any()

    def compute_ratio(**change):
        frame = replace(air, **change).render_frame(3)
        assert np.array_equal(frame.clear, plain.clear)
        return decode_srgb(frame.photo[..., 1] / 255) / decode_srgb(plain.photo[..., 1] / 255)

    assert np.median(compute_ratio(exposure_stops=0.5)) == pytest.approx(
        replace(air, exposure_stops=0.5).gains[3], rel=0.02
    )
    lit = compute_ratio(lamp=0.9)
    assert np.median(lit[plain.range_m > 8]) < 0.2 < 0.6 < np.median(lit[(plain.range_m > 0) & (plain.range_m < 3.5)])
    assert (replace(air, noise=2).render_frame(3).photo - plain.photo.astype(int)).std() == pytest.approx(2, rel=0.25)
    fish = replace(air, mover=True).render_frame(3)
    assert 0.005 < fish.moving.mean() < 0.2
    assert np.array_equal(fish.range_m != plain.range_m, fish.moving)


def test_colmap_reads_the_survey_and_its_points_lie_on_the_truth(dive, raw_dive, tmp_path):
    model = pycolmap.Reconstruction(raw_dive / "sparse" / "0")
    image = model.find_image_with_name("frame_000.jpg")
    range_mm = np.array(Image.open(write_dive_truth(dive, tmp_path) / "range_mm" / "frame_000.png"))
    points = np.array([model.points3D[k].xyz for k in range(1, 200)])
    u, v = np.array([image.project_point(point) for point in points]).astype(int).T
    ratios = np.linalg.norm(points - image.projection_center(), axis=1) * 1000 / range_mm[v, u]
    assert model.num_images() == dive.frame_count
    assert 0.001 < np.abs(ratios - 1).max() < 0.015


def test_the_true_mesh_is_what_the_frames_show(dive, tmp_path):
    surface, frame = np.load(write_dive_truth(dive, tmp_path, 99) / "surface.npz"), dive.render_frame(0)
    points = unproject_frame(dive, frame)[(frame.range_m > 0) & (frame.range_m < 20)]
    axis = np.linspace(-64, 64, len(surface["height_mm"]))
    above = points[:, 2] - interpn((axis, axis), surface["height_mm"] / 1000, points[:, 1::-1])
    on_solids = np.abs(above) > 0.002
    assert 0.02 < on_solids.mean() < 0.4
    assert (
        np.nanmax(MeshSurface(surface["vertices"], surface["faces"]).measure_distances(points[on_solids]).distance_m)
        < 0.003
    )


def test_the_video_shows_the_photos(dive, tmp_path):
    short = replace(dive, frame_count=3)
    with av.open(str(write_video(short, tmp_path / "dive.mp4"))) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert np.abs(np.array(frames, int) - [short.render_frame(k).photo for k in range(3)]).mean() < 3
