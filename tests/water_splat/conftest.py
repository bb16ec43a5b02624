from dataclasses import replace

import pytest

from bathyfacto.workflow.options import TrainOptions
from bathyfacto.workflow.run import run
from benchmarks.simulation.dive_files import write_dive
from data_adapters.prepare import PrepareOptions


@pytest.fixture(scope="session")
def dive(dive):
    """Large enough for the water to be measured."""
    return replace(dive, width=288, height=216)


@pytest.fixture(scope="session")
def dive_run(dive, tmp_path_factory):
    raw = write_dive(dive, tmp_path_factory.mktemp("splats") / "raw")
    directory = raw.with_name("run")
    run(raw, directory, PrepareOptions(keep_poses=True), TrainOptions("water-splat", hold_out=5, steps=100))
    return directory
