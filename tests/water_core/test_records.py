import json
from dataclasses import dataclass
from typing import Annotated

import pytest

from water_core.errors import BathyfactoError
from water_core.records import RecordFormat, StoredAs, read_record, write_record


@dataclass
class Marker:
    northing_m: Annotated[float, StoredAs("northing")] = 0.0


@dataclass
class Site:
    markers: tuple[Marker, ...] | None = None


def test_a_record_keeps_every_digit_under_its_stored_keys(tmp_path):
    site = Site((Marker(4979133.622134567),))
    write_record(tmp_path / "site.json", RecordFormat("site", 2), site)
    expected = {"format": "site", "version": 2, "markers": [{"northing": 4979133.622134567}]}
    assert json.loads((tmp_path / "site.json").read_text()) == expected
    assert read_record(tmp_path / "site.json", RecordFormat("site", 2), Site) == site


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"version": 3}, r"version 3.*upgrade"),
        ({"format": "tiles"}, "not a site file"),
        ({"marks": []}, "unknown key 'marks'"),
        ({"markers": [{"northing_m": 1.0}]}, "unknown key 'northing_m'"),
        ({"markers": [{"northing": "far"}]}, "Expected `float`"),
    ],
)
def test_content_that_cannot_be_read_completely_is_refused(tmp_path, content, message):
    (tmp_path / "site.json").write_text(json.dumps({"format": "site", "version": 2} | content))
    with pytest.raises(BathyfactoError, match=message):
        read_record(tmp_path / "site.json", RecordFormat("site", 2), Site)


@pytest.mark.parametrize(("version", "expected_m"), [(1, 30.0), (2, 20.0), (3, 20.0), (4, 2.0)])
def test_only_the_migrations_from_the_stored_version_run_and_in_order(tmp_path, version, expected_m):
    migrations = {
        3: lambda content: content.update(northing=content["northing"] * 10),
        1: lambda content: content.update(northing=content["northing"] + 1),
    }
    write_record(tmp_path / "marker.json", RecordFormat("marker", version), Marker(2.0))
    assert read_record(tmp_path / "marker.json", RecordFormat("marker", 4, migrations), Marker) == Marker(expected_m)
