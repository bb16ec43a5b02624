import numpy as np
import pytest

from water_core.camera import Camera
from water_core.lens import Lens
from water_core.optics import decode_srgb
from water_core.photo_store import WATER, PhotoStore
from water_core.water import Water
from water_mvs.surfels import SurfelVisibility, make_surfels

LENS = Lens(64, 48, 40.0, 40.0, 32.0, 24.0, k1=-0.05)
POSE = np.array([[1.0, 0, 0, 0], [0, -1, 0, 0], [0, 0, -1, 4], [0, 0, 0, 1]])


@pytest.fixture
def store():
    """One nadir photo from 4 m, whose red and green encode each pixel's column and row."""
    rows, columns = np.indices((LENS.height, LENS.width)).reshape(2, -1)
    pixels = np.column_stack([3 * columns, 3 * rows, 0 * rows, 0 * rows + WATER]).astype(np.uint8)
    return PhotoStore(pixels, np.array([0, len(pixels)]), (LENS,), POSE[None], (0,))


def make_level_surfels(centres_m, is_floodable=True):
    normals = np.tile([0.0, 0, 1], (len(centres_m), 1))
    return make_surfels(np.array(centres_m, float), normals, -normals, 0.2, np.array(is_floodable))


@pytest.mark.parametrize("water", [None, Water(0.0, (0.02, -0.01))])
def test_surfels_take_the_colour_of_the_pixel_that_they_project_to(store, water):
    surfels = make_level_surfels([(99, 0, 0), (3.1, 1.2, -3), (-3.3, -2.1, -3)], [True, True, False])
    indices, colours = SurfelVisibility(surfels, store, water).sample_colours(0, np.zeros((2, 1)))
    pixels = Camera.from_pose(LENS, POSE, water).project_points(surfels.centres_m, surfels.is_floodable).pixels
    assert indices.tolist() == [1, 2]
    assert colours[:, :2] == pytest.approx(decode_srgb(3 * np.floor(pixels[1:]) / 255), rel=1e-4)


def test_only_an_unoccluded_surfel_that_was_created_from_twice_the_range_is_superseded(store):
    surfels = make_level_surfels([(0, 0, 2), (0, 0, -4), (2, 0, 0)])._replace(ranges_m=np.array([4.1, 99, 8.9]))
    visibility = SurfelVisibility(surfels, store, None)
    assert visibility.render_ranges(0)[0][12, 16] == pytest.approx(2)
    assert visibility.sample_colours(0, np.zeros((2, 1)))[0].tolist() == [0, 2]
    assert visibility.find_superseded(0).tolist() == [0]
