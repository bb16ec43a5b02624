"""What only a large block needs: its solver, and the water of a long river."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from tests.water_sfm.observations import FLIGHT, adjust_without_water
from water_core.camera import Camera
from water_core.survey import Photo, Survey
from water_core.water import Water
from water_sfm.adjustment.block import SLOPE
from water_sfm.adjustment.cholesky import Cholesky
from water_sfm.flight.level import estimate_level_from_refraction
from water_sfm.tracks import CHUNK_SIZE, Tracks


@pytest.mark.parametrize(("dense_row_count", "has_positions"), [(0, False), (3, False), (3, True)])
def test_the_bordered_band_solves_as_the_dense_matrix_does(dense_row_count, has_positions):
    rng = np.random.default_rng(dense_row_count)
    xy_m = rng.uniform(0, 1, (80, 2))
    adjacency = cdist(xy_m, xy_m) < 0.2
    adjacency[:dense_row_count] = adjacency[:, :dense_row_count] = True
    matrix = rng.normal(size=(480, 480)) * np.kron(adjacency, np.ones((6, 6)))
    matrix = matrix + matrix.T + 80 * np.eye(480)
    upper = sparse.bsr_array(matrix * np.kron(np.triu(adjacency), np.ones((6, 6))), blocksize=(6, 6))
    vectors, cholesky = rng.normal(size=(480, 2)), Cholesky(upper, xy_m if has_positions else None)
    assert cholesky.solve_system(vectors) == pytest.approx(np.linalg.solve(matrix, vectors))


def test_the_level_of_a_long_river_follows_its_slope_and_the_curvature_of_the_earth():
    """3 km on a diagonal, falling 24 m, from a flying height of 60 m."""
    rng, along, across = np.random.default_rng(0), np.array([0.8, 0.6]), np.array([-0.6, 0.8])
    river = Water(0.0, tuple(0.008 * along), curvature_per_m=1 / 6.371e6)

    def to_local(along_m, across_m, height_m):
        xy_m = np.outer(along_m, along) + np.outer(across_m, across)
        return np.column_stack([xy_m, river.get_height_m(*xy_m.T) + height_m])

    poses = np.tile(np.eye(4), (300, 1, 1))
    poses[:, :3, :3] = np.diag([1.0, -1, -1]) @ Rotation.from_rotvec(rng.normal(0, 0.1, (300, 3))).as_matrix()
    poses[:, :3, 3] = to_local(np.linspace(-1500, 1500, 300), np.tile([-12, 12], 150), 60)
    along_m, across_m = rng.uniform([-1500, -35], [1500, 35], (3500, 2)).T
    points_m = to_local(along_m, across_m, 0.3 - 3 * np.cos(across_m / 13))
    point_index, photo_index = np.nonzero(cdist(points_m[:, :2], poses[:, :2, 3]) < 45)
    pixels = Camera.from_pose(FLIGHT.lens, poses[photo_index], river).project_points(points_m[point_index]).pixels
    tracks = Tracks(point_index, photo_index, pixels + rng.normal(0, 0.05, pixels.shape))
    tracks = tracks.filter_observations(np.ones(len(pixels), bool), 3)[0]
    survey = Survey(FLIGHT.frames, (FLIGHT.lens,), tuple(Photo("", 0, pose, pose[:3, 3]) for pose in poses))
    surface = Water(0.0, curvature_per_m=river.curvature_per_m)
    block, is_significant = estimate_level_from_refraction(adjust_without_water(survey, tracks), surface, None)
    assert is_significant and len(tracks.pixels) > CHUNK_SIZE
    assert block.water.get_depth_m(points_m) == pytest.approx(river.get_depth_m(points_m), abs=0.05)
    assert block.parameter_offsets[SLOPE] @ along == pytest.approx(0.008, abs=1e-5)
