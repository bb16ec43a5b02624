"""A tiny simulated flight and dive, made once for the whole session. Tests must not change these directories."""

import os

import pytest

from bathyfacto.workflow.options import TrainOptions
from bathyfacto.workflow.run import run
from benchmarks.simulation.dive_files import write_dive
from data_adapters.prepare import PrepareOptions, prepare
from data_adapters.simulator.dive import Dive
from data_adapters.simulator.flight import Flight
from data_adapters.simulator.flight_files import write_survey
from data_adapters.simulator.site import Site
from tests.water_mvs.dives import RenderedDive


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """open3d needs system libraries that pip cannot install. CI has them, so there the error is not skipped."""
    try:
        return (yield)
    except ImportError as error:
        if "cannot open shared object file" in str(error) and not os.environ.get("CI"):
            pytest.skip(str(error))
        raise


@pytest.fixture(scope="session")
def flight():
    return Flight(Site(seed=3, size_m=8.0), height_m=11.0, lines=4, photos_per_line=4, width=288)


@pytest.fixture(scope="session")
def raw_survey(flight, tmp_path_factory):
    return write_survey(flight, tmp_path_factory.mktemp("raw") / "shore")


@pytest.fixture(scope="session")
def prepared(raw_survey, tmp_path_factory):
    directory = tmp_path_factory.mktemp("prepared") / "shore"
    prepare(raw_survey, directory, PrepareOptions(keep_poses=True))
    return directory


@pytest.fixture(scope="session")
def trained_run(raw_survey, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained") / "run"
    run(raw_survey, directory, PrepareOptions(keep_poses=True), TrainOptions(steps=600))
    return directory


@pytest.fixture(scope="session")
def dive():
    return Dive(seed=1, frame_count=16, width=160, height=120, path="orbit", altitude_m=2.5, pitch_deg=35, field_deg=70)


@pytest.fixture(scope="session")
def raw_dive(dive, tmp_path_factory):
    return write_dive(dive, tmp_path_factory.mktemp("raw") / "dive")


@pytest.fixture(scope="session")
def rendered_dive(dive):
    return RenderedDive(dive)


@pytest.fixture(scope="session")
def dive_samples(rendered_dive):
    """Of the dive's exact surface."""
    return rendered_dive.sample_surface()
