"""What stored runs depend on: the digest by which they resume, and the names in their configuration."""

import os
from dataclasses import dataclass, fields, make_dataclass
from typing import Annotated, get_args, get_type_hints

import pytest
import yaml

from bathyfacto.workflow.options import EXTRA_DELIVERABLES, TrainOptions
from bathyfacto.workflow.run import compute_request_digest
from bathyfacto.workflow.training import METHODS
from data_adapters.prepare import PrepareOptions
from water_core.records import StoredAs
from water_core.studio.configs import read_config

PREPARING, TRAINING = PrepareOptions(salinity=0, clip=(1.0, 2.5), viewpoint="air"), TrainOptions(steps=70, tile_size=9)
RELEASED_DIGEST = "72a8f696894442d24d2447b5b2ba1d2cfb3b5b397ace87c6e5f071a4ba0e2ff6"
"""By the formula of release 0.3.0, for those options and `source`."""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/a.jpg").write_text("photo")
    os.utime(tmp_path / "images/a.jpg", ns=(10**18, 10**18))
    return tmp_path


def test_the_digest_is_that_of_the_releases_until_an_input_changes(source):
    assert compute_request_digest(source, PREPARING, TRAINING) == RELEASED_DIGEST
    os.utime(source / "images/a.jpg")
    assert compute_request_digest(source, PREPARING, TRAINING) != RELEASED_DIGEST


def test_a_new_option_changes_the_digest_only_if_it_is_given(source):
    @dataclass(frozen=True)
    class ExtendedOptions(TrainOptions):
        wave_height: float | None = 0.5

    assert compute_request_digest(source, PREPARING, ExtendedOptions(**vars(TRAINING))) == RELEASED_DIGEST
    for value in (0.0, None):
        assert (
            compute_request_digest(source, PREPARING, ExtendedOptions(steps=70, wave_height=value)) != RELEASED_DIGEST
        )


def test_renaming_the_options_keeps_the_digest(source):
    renamed = [(f"new_{f.name}", Annotated[f.type, StoredAs(f.name)], f.default) for f in fields(TrainOptions)]
    options = make_dataclass("RenamedOptions", renamed)(*vars(TRAINING).values())
    assert compute_request_digest(source, PREPARING, options) == RELEASED_DIGEST


@pytest.mark.parametrize("method", get_args(get_type_hints(TrainOptions)["method"]))
def test_each_methods_defaults_can_be_read_back_and_its_deliverables_are_listed(method, tmp_path):
    (tmp_path / "config.yml").write_text(yaml.dump(METHODS[method]))
    model_class = read_config(tmp_path / "config.yml").pipeline.model._target
    assert model_class.extra_deliverables == EXTRA_DELIVERABLES.get(method, ())
