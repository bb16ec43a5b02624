import laspy
import numpy as np
import pytest

from bathyfacto.workflow.tiling import Tile, Tiling, save_tiling
from benchmarks.scoring import compute_signed_errors_m, measure_seam_steps_m
from benchmarks.simulation.coast import Coast
from benchmarks.simulation.coast_flight import CoastFlight
from benchmarks.whole_surveys import score_run
from water_core.frames import Frames
from water_core.survey import Survey, save_survey


def test_errors_are_distances_to_the_nearest_face():
    coast = Coast()
    jetty = coast.boxes[1]
    box_frame_m = np.array([[-7.0, 0.0, 0.13 + 0.05], [-7.0, 0.9 + 0.2, 0.0], [-7.0, 0.0, 0.13 - 0.03]])
    np.testing.assert_allclose(
        compute_signed_errors_m(coast, box_frame_m @ jetty.axes + jetty.centre_m), [0.05, 0.2, -0.03]
    )


def test_a_step_is_measured_only_at_its_seam():
    xy_m = np.random.default_rng(0).uniform(0, 8, (40_000, 2))
    signed_m = 0.03 * (xy_m[:, 1] > 5) + 0.5
    cores_m = np.array([[-np.inf, -50, 3, 5], [3, -50, 50, 5], [-50, 5, 50, np.inf]])
    step_sizes_m = measure_seam_steps_m(xy_m, signed_m, cores_m, 0.2)
    assert sorted(step_sizes_m.round(6)) == [0.0] * 4 + [0.03] * 6
    assert measure_seam_steps_m(xy_m, signed_m, cores_m, 0.2, tile_fraction=0.5).max() < 1e-9


def test_a_tiled_run_scores_its_injected_errors(tmp_path):
    flight = CoastFlight(Coast(seed=2, heading_rad=0.5))
    coast, run_frames = flight.site, Frames(flight.frames.crs_wkt, tuple(np.add(flight.origin, [4, 0, 0])))
    x, y = np.mgrid[-30:30:0.12, -30:30:0.12].reshape(2, -1)
    above_m, down = np.column_stack([x, y, np.full_like(x, 9)]), np.tile([0, 0, -1.0], (len(x), 1))
    points_m = above_m + down * coast.intersect_rays(above_m, down)[0][:, None]
    # Too deep by 1 cm and, past the seam, by 3 cm; and the third along the shore is missing.
    points_m[:, 2] -= np.where(run_frames.from_crs(flight.frames.to_crs(points_m))[:, 0] > 0, 0.03, 0.01)
    cloud = laspy.create()
    cloud.header.offsets, cloud.header.scales = np.array(flight.origin), np.full(3, 1e-4)
    cloud.x, cloud.y, cloud.z = flight.frames.to_crs(points_m[points_m @ coast.axes[1] < 15.75 / 3]).T
    cloud.write(tmp_path / "cloud.laz")
    (tmp_path / "survey").mkdir()
    save_survey(Survey(run_frames, (flight.lens,), ()), tmp_path / "survey")
    save_tiling(Tiling(tuple(Tile((x, -50, x + 50, 50), (0,) * 6, 0, 0) for x in (-50, 0)), ""), tmp_path)
    metrics = score_run(tmp_path, flight)
    expected_m = {"bed_signed_median": -0.01, "bed_p95": 0.03, "land_mean": 0.03, "seam_step_median": 0.02}
    assert {name: metrics[f"{name}_m"] for name in expected_m} == pytest.approx(expected_m, rel=0.04)
    assert metrics["bed_p95_px"] == pytest.approx(metrics["bed_p95_m"] * 640 / 30)
    assert metrics["no_seam_step_p95_m"] < 0.001
    assert metrics["bed_complete_10cm"] == pytest.approx(2 / 3, abs=0.02)
