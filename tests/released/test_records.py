"""The surveys, scene sets and networks of release 0.3.0 keep their meaning."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

from bathyfacto.workflow.adapt import Adaptation, adapt_network
from data_adapters.clips.sources import open_clips
from exports.placing import read_placement
from exports.surface import load_surface
from tests.released import archives
from water_core.camera import Camera
from water_core.frames import GeoidOrigin
from water_core.survey import Georeference, load_survey, save_survey
from water_core.water import IndexOrigin, WaterPresence
from water_recon.loading import load_reconstructor

SURVEYS = "run/survey", "sloping", "dry", "unreferenced"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return archives.unpack_release("0.3.0-records", tmp_path_factory.mktemp("records"))


@pytest.mark.parametrize("name", SURVEYS)
def test_a_survey_is_read_completely_and_round_trips_in_the_current_format(tmp_path, name):
    directory = archives.unpack_release("0.3.0-records", tmp_path) / name
    survey = load_survey(directory)
    archives.assert_record_is_complete(survey, directory / "survey.json")
    save_survey(survey, directory)
    archives.assert_record_is_complete(load_survey(directory), directory / "survey.json")


def test_compared_text_migrates_to_enums(root):
    weir, sloping, dry, unreferenced = (load_survey(root / name) for name in SURVEYS)
    assert (weir.water.presence, weir.water.index_origin) == (WaterPresence.PRESENT, IndexOrigin.DEFAULT)
    assert (sloping.water.refractive_index, sloping.water.index_origin) == (1.333, IndexOrigin.SPECIFIED)
    assert dry.water.presence is WaterPresence.ABSENT
    assert (weir.georeference, unreferenced.georeference) == (Georeference.GIVEN, Georeference.ASSUMED)
    surface_frames = load_surface(root / "run/surface").provenance.survey.frames
    for frames in (weir.frames, surface_frames, read_placement(root / "local.ply").frames):
        assert (frames.geoid.height_m, frames.geoid.origin) == (41.5, GeoidOrigin.GIVEN)


def test_the_water_surfaces_have_their_simulated_heights(root):
    """The simulated level is 57.5 m above the ellipsoid, plus 0.6 m north of the weir or 0.4 % of the northing."""
    for name, expected_m in ("run/survey", [16.0, 16.6]), ("sloping", [57.48, 57.52]):
        survey = load_survey(root / name)
        points_m = survey.frames.from_crs(np.array([[512_340.0, 7_765_425, 0], [512_340, 7_765_435, 0]]))
        assert_allclose(survey.water.get_depth_m(points_m), expected_m, atol=0.002)


def test_markers_project_onto_their_observations(root):
    survey = load_survey(root / "run/survey")
    observed_markers = [marker for marker in survey.markers if marker.observations]
    assert [marker.name for marker in observed_markers] == [error.name for error in survey.alignment.markers]
    assert sum(len(marker.observations) for marker in observed_markers) == 13
    for marker in observed_markers:
        for observation in marker.observations:
            pixel = Camera.from_survey(survey, observation.photo_index).project_points(marker.position_m).pixels
            assert_allclose(pixel, [observation.u, observation.v], atol=0.05)


def test_the_scene_set_and_the_adapted_network_give_the_stored_prediction(root):
    scene = load_file(root / "scenes/00000.safetensors")
    clips = open_clips([root / "scenes"]).labelled()
    drawn_images = [clips.draw((0, key), frames=3, size=(56, 42)).images for key in range(8)]
    assert any(
        {image.tobytes() for image in images} <= {row.tobytes() for row in scene["image"]} for images in drawn_images
    )
    prediction = load_reconstructor(root / "adapted", exact=True).predict(scene["image"])
    for name, expected in np.load(root / "prediction.npz").items():
        assert_allclose(getattr(prediction, name), expected, rtol=1e-3, atol=1e-4)


def test_an_unfinished_adaptation_resumes_to_the_released_weights(root):
    settings = {"images": 3, "views": (3,), "aspects": (0.75,), "supervised_steps": 2}
    adapt_network(Adaptation(root / "initial", None, (), (root / "scenes",), (), settings), root / "unfinished")
    actual, expected = (load_file(root / name / "model/model.safetensors") for name in ("unfinished", "adapted"))
    initial = load_file(root / "initial/model.safetensors")
    assert_array_equal(sorted(actual), sorted(expected))
    error, change = (
        sum(np.abs(weights[key] - expected[key]).sum() for key in expected) for weights in (actual, initial)
    )
    assert error < 0.01 * change
