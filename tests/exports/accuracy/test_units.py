"""References whose units are declared in GeoKeys or a band's metadata."""

from dataclasses import replace

import laspy
import numpy as np
import pytest
import rasterio
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct
from pyproj import CRS, Transformer

from bathyfacto.workflow.assess import assess_cloud
from tests.exports.scenes import FEET, export_file, make_beach
from water_core.crs import to_wkt
from water_core.errors import SurveyError

FOOT_M = 1200 / 3937
UNKNOWN_DATUM_WKT = (
    f'VERT_CS["unknown",VERT_DATUM["unknown",2005],UNIT["US survey foot",{FOOT_M},AUTHORITY["EPSG","9003"]]]'
)
FRAMES = replace(FEET, crs_wkt=to_wkt(CRS("EPSG:6346+5703")), origin=(590_000.0, 2_850_000.0, 10.0))


@pytest.fixture(scope="module")
def cloud_path(tmp_path_factory):
    return export_file(tmp_path_factory.mktemp("cloud") / "cloud.laz", make_beach(FRAMES))


def write_las(path, keys, plan_crs, height_unit_m):
    x, y, z = make_beach(FRAMES).points[::7].T
    points = np.column_stack([*Transformer.from_crs(6346, plan_crs).transform(x, y), z / height_unit_m])
    header, record = laspy.LasHeader(version="1.2", point_format=1), GeoKeyDirectoryVlr()
    record.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in keys.items()]
    header.vlrs.append(record)
    header.offsets, header.scales = points[0], np.full(3, 1e-4)
    cloud = laspy.LasData(header)
    cloud.xyz = points
    cloud.write(path)
    return path


def write_dem(path, crs, band_unit, height_unit_m):
    x, y = np.meshgrid(590_000 - 5.75 + np.arange(24) / 2, 2_850_000 + 3.75 - np.arange(16) / 2)
    east_m, north_m, _ = FRAMES.from_crs(np.dstack([x, y, np.full_like(x, 10)])).transpose(2, 0, 1)
    profile = {"transform": rasterio.Affine(0.5, 0, 589_994, 0, -0.5, 2_850_004), "crs": crs, "geotiff_version": "1.0"}
    with rasterio.open(path, "w", "GTiff", 24, 16, 1, dtype="float32", **profile) as dem:
        dem.write((9 + 0.25 * east_m + 0.05 * north_m) / height_unit_m, 1)
        if band_unit:
            dem.units = (band_unit,)
    return path


@pytest.mark.parametrize(
    ("keys", "plan_crs", "height_unit_m", "given_crs"),
    [
        ({3072: 6346, 4096: 6360}, 6346, FOOT_M, None),
        ({3072: 6346, 4096: 5703, 4099: 9003}, 6346, FOOT_M, None),
        ({3072: 6346, 4096: 5703, 4099: 9003}, 6346, FOOT_M, "EPSG:6346+6360"),
        ({3072: 6346, 4096: 5103, 4099: 9002}, 6346, 0.3048, None),
        ({4099: 9003}, 6346, FOOT_M, None),
        ({3072: 6437, 3076: 9003}, 6438, FOOT_M, None),
        ({3072: 6437, 3076: 9003, 4099: 9003}, 6438, FOOT_M, "EPSG:6438"),
        ({3072: 6438, 3076: 9002, 4099: 9001}, 6438, 1, None),
    ],
)
def test_las_units_are_read_from_geokeys(cloud_path, tmp_path, keys, plan_crs, height_unit_m, given_crs):
    path = write_las(tmp_path / "a.las", keys, plan_crs, height_unit_m)
    assert assess_cloud(cloud_path, path, reference_crs=given_crs).errors["all"].rmse_m < 0.002


@pytest.mark.parametrize("given_crs", ["EPSG:6437+6360", "EPSG:6438+5703", "EPSG:6438", "EPSG:6443+6360"])
def test_a_given_crs_that_contradicts_the_geokeys_is_refused(cloud_path, tmp_path, given_crs):
    path = write_las(tmp_path / "a.las", {3072: 6437, 3076: 9003, 4096: 6360}, 6438, FOOT_M)
    with pytest.raises(SurveyError, match="declares"):
        assess_cloud(cloud_path, path, reference_crs=given_crs)


@pytest.mark.parametrize(
    ("crs", "band_unit", "height_unit_m"),
    [
        ("EPSG:6346+6360", None, FOOT_M),
        pytest.param(f'COMPD_CS["",{to_wkt(CRS(6346))},{UNKNOWN_DATUM_WKT}]', None, FOOT_M, id="unknown datum"),
        *(("EPSG:6346", name, FOOT_M) for name in ("US survey foot", "ftUS", "Foot_US", "Feet")),
        (None, "ft", 0.3048),
        ("EPSG:6346", "cm", 0.01),
        ("EPSG:6346+5703", "Meters", 1),
    ],
)
def test_dem_units_are_read_from_the_vertical_crs_or_the_band(cloud_path, tmp_path, crs, band_unit, height_unit_m):
    path = write_dem(tmp_path / "a.tif", crs, band_unit, height_unit_m)
    assert assess_cloud(cloud_path, path).errors["all"].rmse_m < 0.002


def test_a_dem_with_two_height_units_is_refused(cloud_path, tmp_path):
    with pytest.raises(SurveyError, match=r"unit is ft, but .* is metre"):
        assess_cloud(cloud_path, write_dem(tmp_path / "a.tif", "EPSG:6346+5703", "ft", 0.3048))
