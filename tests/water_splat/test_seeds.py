from dataclasses import replace

import numpy as np

from benchmarks.simulation.dive_files import write_dive
from data_adapters.photos import images
from data_adapters.prepare import PrepareOptions, prepare
from water_core.photo_store import PhotoStore
from water_mvs.surfels import SurfelVisibility
from water_splat.seeds.underwater import create_underwater_surfels


def test_along_a_transect_the_near_bed_is_matched_by_the_nearest_photos(dive, tmp_path):
    dive = replace(dive, path="transect", frame_count=60, width=128, height=96, pitch_deg=20, step=0.12)
    options = PrepareOptions(keep_poses=True, viewpoint="water")
    survey = prepare(write_dive(dive, tmp_path / "raw"), tmp_path / "survey", options)
    store = PhotoStore.from_survey(survey, images)
    confirmed, _ = create_underwater_surfels(survey, store, 5.0)
    visibility = SurfelVisibility(confirmed, store, None)
    for index in (20, 35, 50):
        expected_m = dive.render_frame(index).range_m[1::2, 1::2]
        ranges_m, in_frame = visibility.render_ranges(index)
        is_near = (expected_m > 0) & (expected_m < 6)
        assert np.median(np.abs(ranges_m[is_near] / expected_m[is_near] - 1)) < 0.04
        distances_m = np.linalg.norm(confirmed.centres_m[in_frame] - store.local_from_cameras[index, :3, 3], axis=1)
        assert np.mean(confirmed.ranges_m[in_frame] > 2 * distances_m) < 0.02
