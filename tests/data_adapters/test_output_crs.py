import numpy as np
import pytest
from pyproj import Transformer

from data_adapters.prepare import PrepareOptions, prepare
from data_adapters.simulator.flight import Flight
from data_adapters.simulator.flight_files import write_survey
from water_core.errors import SurveyError

FLIGHT = Flight(lines=3, photos_per_line=3, width=160)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_survey(FLIGHT, tmp_path_factory.mktemp("flight") / "survey")


def test_the_level_is_in_the_surveys_heights_and_the_output_in_the_chosen_ones(source, tmp_path):
    options = PrepareOptions(crs="EPSG:32756+3855", geoid_height=50.0, water_level=FLIGHT.origin[2], keep_poses=True)
    survey = prepare(source, tmp_path / "out", options)
    x, y, z = FLIGHT.frames.to_crs(FLIGHT.compute_poses()[:, :3, 3]).T
    expected = np.column_stack([*Transformer.from_crs(FLIGHT.epsg, 32756, always_xy=True).transform(x, y), z - 50])
    assert np.abs(survey.frames.to_crs(survey.local_from_cameras[:, :3, 3]) - expected).max() < 1e-3
    assert survey.frames.to_crs(np.array([0, 0, survey.water.level_m]))[2] == pytest.approx(7.5, abs=1e-3)


@pytest.mark.parametrize(
    "options, message", [({"crs": "EPSG:32755+3855"}, "geoid grid"), ({"geoid_height": 50.0}, "no CRS has heights")]
)
def test_heights_that_cannot_be_converted_leave_no_output(source, tmp_path, options, message):
    with pytest.raises(SurveyError, match=message):
        prepare(source, tmp_path / "out", PrepareOptions(**options))
    assert not any(tmp_path.iterdir())
