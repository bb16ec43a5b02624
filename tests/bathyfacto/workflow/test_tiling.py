"""Tiles, their windows and their cost, on flights that exist only as poses."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from bathyfacto.workflow import planning
from bathyfacto.workflow.options import TrainOptions
from bathyfacto.workflow.tiling import Tile, plan_tiles
from data_adapters.photos import images
from data_adapters.studio.memory import estimate_model_memory
from data_adapters.studio.rays import PhotoRays
from water_core.camera import Camera
from water_core.frames import Frames
from water_core.lens import Lens
from water_core.photo_store import PhotoStore
from water_core.photo_windows import crop_survey
from water_core.survey import Bounds, Photo, Survey, load_survey
from water_core.water import Water

LENS = Lens(2736, 1824, 1800, 1800, 1370, 910, k1=-0.05, k2=0.02)


def make_river_survey(length_m, directory, seed=0):
    """Three lines 54 m over a winding, diagonal river, at 3 cm. Also returns its ground points."""
    rng, stations_m = np.random.default_rng(seed), np.arange(0, length_m, 12.0)
    meander_m = 150 * np.sin(stations_m / 300)
    centreline_m = np.column_stack([stations_m + meander_m, stations_m - meander_m]) / 2**0.5
    xy_m = np.concatenate([centreline_m + offset_m * np.array([1, -1]) for offset_m in (-15, 0, 15)])
    poses = np.tile(np.eye(4), (len(xy_m), 1, 1))
    angles = np.column_stack([np.pi + rng.normal(0, 0.1, len(xy_m)), rng.uniform(0, 7, len(xy_m))])
    poses[:, :3, :3], poses[:, :2, 3], poses[:, 2, 3] = Rotation.from_euler("xz", angles).as_matrix(), xy_m, 54
    ground_m = xy_m.repeat(40, 0) + rng.uniform(-20, 20, (40 * len(xy_m), 2))
    np.save(directory / "ground.npy", ground_m := np.column_stack([ground_m, rng.uniform(-3, 2, len(ground_m))]))
    bounds = Bounds((*(xy_m.min(0) - 50), -12), (*(xy_m.max(0) + 50), 11), 0.03)
    photos = tuple(Photo(str(index), 0, pose) for index, pose in enumerate(poses))
    survey = Survey(Frames(None, (0, 0, 0)), (LENS,), photos, water=Water(0.0), bounds=bounds)
    return replace(survey, ground=directory / "ground.npy"), ground_m


def get_core_corners(tiles):
    return np.array([tile.core_m for tile in tiles]).reshape(-1, 2, 2).transpose(1, 0, 2)


def test_cores_cover_the_ground_once_follow_the_river_and_fit_in_memory(tmp_path):
    survey, ground_m = make_river_survey(2000, tmp_path)
    low, high = get_core_corners(tiles := plan_tiles(survey))
    assert (((ground_m[:, None, :2] >= low) & (ground_m[:, None, :2] < high)).all(2).sum(1) == 1).all()
    assert ((low[:, None] < high - 1e-6) & (high[:, None] > low + 1e-6)).all(2).sum() == len(tiles)
    assert (high - low).prod(1).sum() < 0.15 * np.subtract(survey.bounds.high_m, survey.bounds.low_m)[:2].prod()
    assert max(tile.memory_bytes for tile in tiles) <= 1.2e9
    assert 1 < sum(tile.photo_pixels for tile in tiles) / sum(survey.pixel_counts) < 1.3


def test_a_given_size_gives_no_more_tiles_than_a_regular_grid(tmp_path):
    low, high = get_core_corners(plan_tiles(make_river_survey(60, tmp_path)[0], 25))
    assert (high - low).max() <= 25 and len(low) <= np.ceil((high.max(0) - low.min(0)) / 24).prod()


def test_a_box_has_a_margin_around_its_core_and_its_ground_and_starts_on_the_surveys_voxel_grid(tmp_path):
    survey, ground_m = make_river_survey(60, tmp_path)
    survey = replace(survey, bounds=Bounds((*survey.bounds.low_m[:2], -40), (*survey.bounds.high_m[:2], 40), 0.03))
    for tile in plan_tiles(survey, 25):
        core_m, box_m = np.reshape(tile.core_m, (2, 2)), np.reshape(tile.box_m, (2, 3))
        expected_m = (core_m + np.array([[-1.2], [1.2]])).clip(survey.bounds.low_m[:2], survey.bounds.high_m[:2])
        assert box_m[:, :2] == pytest.approx(expected_m)
        voxel_count = (box_m[0, 2] + 40) / 0.24
        assert voxel_count == pytest.approx(round(voxel_count))
        heights_m = ground_m[((ground_m[:, :2] > core_m[0]) & (ground_m[:, :2] < core_m[1])).all(1), 2]
        assert (heights_m - box_m[0, 2] > 8).all() and (box_m[1, 2] - heights_m > 8).all()  # 15 % of 54 m.
        assert box_m[0, 2] > -11.7 and box_m[1, 2] < 10.4


def test_the_estimates_for_known_tiles(tmp_path, monkeypatch):
    survey = make_river_survey(60, tmp_path)[0]
    box_m = 0, 0, -3, 60, 30, 3
    assert estimate_model_memory(survey, box_m, 1e6) == pytest.approx(2e6 * 400 + 1e6 * (9 + 12))
    monkeypatch.setattr(planning, "CPU_COUNT", 2)
    plan = planning.Plan((Tile((0, 0, 60, 30), box_m, 10**8, 5 * 10**8),) * 3, True, devices=("", ""))
    estimate = planning.estimate_mapping(survey, tmp_path, plan, TrainOptions(steps=4000))
    expected = "Mapping 0.54 ha at 3.0 cm in 3 tiles, on 2 workers: about 18 min, 3.7 GB of memory and 0.4 GB of disk"
    assert str(estimate) == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_window_holds_every_pixel_that_sees_its_box_through_the_water_and_little_more(tmp_path, seed):
    survey, _ = make_river_survey(200, tmp_path, seed)
    low_m = np.array([*np.random.default_rng(seed).uniform(50, 80, 2), -6]) * [1.4, 0.5, 1]
    high_m = low_m + np.array([20, 15, 9])
    cropped, photo_indices = crop_survey(survey, (*low_m, *high_m))
    points_m = np.array(list(itertools.product(*np.linspace(low_m, high_m, 9).T)))
    assert 3 < len(photo_indices) < len(survey.photos)
    for index, photo in enumerate(cropped.photos):
        pixels, _, is_visible = Camera.from_survey(survey, index, survey.water).project_points(points_m, margin_px=48)
        if len(pixels := pixels[is_visible]):
            corner, size = np.reshape(photo.window, (2, 2))
            assert ((pixels > corner - 24) & (pixels < corner + size + 24)).all() and size.max() < 1500


def test_a_window_has_the_pixels_and_the_rays_of_its_photo(prepared):
    survey = load_survey(prepared)
    cropped, photo_indices = crop_survey(survey, (-3, -2, survey.bounds.low_m[2], 2, 3, survey.bounds.high_m[2]))
    photos, windows = PhotoRays(survey, photo_indices, "cpu"), PhotoRays(cropped, photo_indices, "cpu")
    assert len(windows.store.pixels) < 0.6 * len(PhotoStore.from_survey(survey, images).pixels)
    for index, photo_index in enumerate(photo_indices):
        left, top, width, height = cropped.photos[photo_index].window
        for actual, expected in zip(windows.cast_photo_rays(index), photos.cast_photo_rays(index), strict=True):
            expected = expected.reshape(*photos.store.get_image(index).shape[:2], -1)
            assert np.allclose(actual, expected[top : top + height, left : left + width].flatten(0, 1), atol=1e-6)
