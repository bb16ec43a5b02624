"""The water as the user gives it: markers, rasters, tide tables and outlines."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import ExifTags, Image

from data_adapters.cameras.formats import open_cameras
from data_adapters.photos.images import attach_images
from data_adapters.prepare import PrepareOptions, parse_water_inputs
from data_adapters.stages.water_inputs import (
    WaterInputs,
    create_level_surface,
    fit_marker_surface,
    read_polygon,
    read_raster_surface,
    read_tide_surface,
)
from water_core.errors import SurveyError
from water_core.survey import Marker, Observation
from water_core.water import IndexOrigin
from water_core.water_priors import WaterPriors


@pytest.fixture(scope="module")
def survey(raw_survey):
    return attach_images(open_cameras(raw_survey / "cameras.xml").survey, raw_survey)


def add_markers(survey, names, heights, observations=()):
    plan = np.random.default_rng(0).uniform(-10, 10, (len(names), 2))
    rows = zip(names, np.column_stack([plan, heights]), strict=True)
    markers = (Marker(name, position_m, observations=observations) for name, position_m in rows)
    return replace(survey, markers=tuple(markers))


def test_the_refractive_index_is_default_given_or_computed(survey):
    def read_surface(**options):
        return parse_water_inputs(PrepareOptions(**options)).read_priors(survey, Path()).base_surface

    water = read_surface()
    assert (water.refractive_index, water.index_source, water.index_origin) == (1.34, "default", IndexOrigin.DEFAULT)
    water = read_surface(refractive_index=1.333, no_water=True)
    assert (water.refractive_index, water.index_source, water.index_origin) == (1.333, "given", IndexOrigin.SPECIFIED)
    assert read_surface(temperature=20).refractive_index == pytest.approx(1.34151, abs=1e-5)  # Quan and Fry, 35 g/kg.
    assert read_surface(salinity=0, water_level=50).refractive_index == pytest.approx(1.335, abs=1e-4)


def test_named_markers_are_the_waterline_and_control_is_not(survey):
    names = ["WL1", "water edge 2", "GCP 1", "underwater target", "point 7"]
    given, candidate = fit_marker_surface(add_markers(survey, names, [-11, -11, -9, -13, -8]), Path())
    assert given.level_m == pytest.approx(-11) and candidate is None


def test_unnamed_markers_count_only_if_they_are_level_and_cannot_be_control(survey):
    names = [f"point {index}" for index in range(6)]
    assert fit_marker_surface(add_markers(survey, names, [-11, -10.2, -9, -12, -8, -10.6]), Path()) == (None, None)
    given, candidate = fit_marker_surface(add_markers(survey, names, [-11] * 6), Path())
    assert given is None and candidate.level_m == pytest.approx(-11)
    priors = WaterPriors(candidate, "", given, candidate)
    assert priors.get_fallback_surface(add_markers(survey, names, [-11] * 6)) is candidate
    assert priors.get_fallback_surface(add_markers(survey, names, [-11] * 6, (Observation(0, 5, 5),))) is None


def test_a_level_surface_follows_the_earths_curvature(survey):
    pose = survey.photos[0].local_from_camera.copy()
    pose[0, 3] = 1000
    wide = replace(survey, photos=(replace(survey.photos[0], local_from_camera=pose), *survey.photos[1:]))
    water = create_level_surface(wide, 57.5, "gauge")
    assert wide.frames.to_crs(np.array([1000, 0, water.get_height_m(1000, 0)]))[2] == pytest.approx(57.5, abs=1e-3)


def test_a_raster_is_interpolated_across_nodata(survey, flight, tmp_path):
    (east, north, _), path = flight.origin, tmp_path / "surface.tif"
    heights = np.tile(57.5 + 0.01 * np.abs(19.5 - np.arange(40))[:, None], (1, 40)).astype(np.float32)
    heights[5:9, 10:30] = -9999
    transform = rasterio.transform.from_origin(east - 20, north + 20, 1, 1)
    layout = {"width": 40, "height": 40, "count": 1, "dtype": "float32", "nodata": -9999}
    with rasterio.open(path, "w", "GTiff", crs=f"EPSG:{flight.epsg}", transform=transform, **layout) as raster:
        raster.write(heights, 1)
    northings = np.array([-15.0, -4.0, 6.0, 13.0])
    on_water = np.column_stack([np.full(4, east + 3), north + northings, 57.5 + 0.01 * np.abs(northings)])
    assert read_raster_surface(survey, path).get_depth_m(survey.frames.from_crs(on_water)) == pytest.approx(0, abs=2e-3)


def test_an_unreadable_raster_is_refused(survey, tmp_path):
    (tmp_path / "surface.tif").write_text("heights")
    with pytest.raises(SurveyError, match="cannot be read as a raster"):
        read_raster_surface(survey, tmp_path / "surface.tif")


def test_a_tide_table_is_read_at_the_photos_times(survey, tmp_path):
    # The photos are taken every two minutes from 10:00, by a clock two hours ahead of the table.
    (tmp_path / "tide.csv").write_text(
        "time,level\n2024-06-01 07:00,56.4\n2024-06-01 08:00,57.0\n2024-06-01 09:00,57.6\n"
    )
    water = read_tide_surface(survey, tmp_path / "tide.csv", 2.0)
    photos, zero = np.arange(len(survey.photos)), np.zeros(len(survey.photos))
    heights = survey.frames.to_crs(np.column_stack([zero, zero, water.get_height_m(zero, zero, photos)]))[:, 2]
    assert heights == pytest.approx(57 + 0.02 * photos, abs=1e-6)
    assert replace(survey, water=water).select_photos([1, 5]).water.tide_m == (water.tide_m[1], water.tide_m[5])
    with pytest.raises(SurveyError, match=r"no level near 2024-06-01T10:00:00.*clock.offset"):
        read_tide_surface(survey, tmp_path / "tide.csv", 0.0)


@pytest.mark.parametrize(("heading", "error_source"), [("time", "tide.csv"), ("time (UTC)", "DJI_0001")])
def test_a_clock_in_an_unknown_zone_is_not_guessed(survey, tmp_path, heading, error_source):
    (tmp_path / "tide.csv").write_text(f"{heading},level\n2024-06-01 10:00,57.0\n2024-06-01 12:00,57.6\n")
    with pytest.raises(SurveyError, match=rf"{error_source}.*time zone.*clock.offset"):
        read_tide_surface(survey, tmp_path / "tide.csv", None)


def get_surface_height(survey, water):
    return survey.frames.to_crs(np.array([0, 0, water.level_m]))[2]


def test_the_clock_offset_refers_to_the_tables_own_zone(survey, tmp_path):
    (path := tmp_path / "tide.csv").write_text("time (PDT),level\n2024-06-01 09:00,56\n2024-06-01 11:00,58\n")
    survey = survey.select_photos([0])  # Taken at 10:00, in no stated zone.
    assert get_surface_height(survey, read_tide_surface(survey, path, 0.0)) == pytest.approx(57)
    assert get_surface_height(survey, read_tide_surface(survey, path, 0.5)) == pytest.approx(56.5)


def test_photos_that_record_utc_need_a_table_with_a_zone(survey, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: "2024:06:01 10:00:00"}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSDateStamp: "2024:06:01", ExifTags.GPS.GPSTimeStamp: (13, 0, 0)}
    Image.new("RGB", (8, 8)).save(tmp_path / "photo.jpg", exif=exif)
    survey = replace(survey, photos=(replace(survey.photos[0], image=tmp_path / "photo.jpg"),))
    rows = "".join(f"2024-06-01 {hour}:00,{40 + hour}\n" for hour in range(10, 15))
    (path := tmp_path / "tide.csv").write_text("time,level\n" + rows)
    with pytest.raises(SurveyError, match="2024-06-01T13:00:00 UTC or to its local time"):
        read_tide_surface(survey, path, 0.0)
    path.write_text("time (UTC-3),level\n" + rows)
    assert get_surface_height(survey, read_tide_surface(survey, path, None)) == pytest.approx(50)


def test_water_points_give_the_surface_and_not_the_bed(survey, flight, tmp_path):
    offsets = [(0, 0), (9, 0), (0, 9), (9, 9)]
    rows = "".join(f"{flight.origin[0] + x},{flight.origin[1] + y},55.1,57.5\n" for x, y in offsets)
    (path := tmp_path / "points.csv").write_text("x,y,z,w_surf\n" + rows)
    water = WaterInputs(points_table=path).read_priors(survey, path).base_surface
    assert get_surface_height(survey, water) == pytest.approx(57.5, abs=1e-3)


@pytest.mark.parametrize("in_degrees", [True, False])
def test_a_polygon_is_georeferenced_with_its_hole(survey, tmp_path, in_degrees):
    convert = survey.frames.to_geodetic if in_degrees else survey.frames.to_crs
    square = np.array([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0], [-1, -1, 0.0]])
    geometry = {"type": "Polygon", "coordinates": [convert(size * square)[:, :2].tolist() for size in (8, 2)]}
    features = [{"type": "Feature", "properties": {}, "geometry": geometry}]
    (tmp_path / "water.json").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    is_inside = read_polygon(tmp_path / "water.json", survey).contains_points(
        np.array([1.9, 2.1, 7.9, 8.1]), np.zeros(4)
    )
    assert is_inside.tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("water", "cannot be read"),
        ('{"type": "Point", "coordinates": [1, 2]}', "holds no polygon"),
        ('{"type": "Polygon", "coordinates": [[[148, -20], [148.1, -20], [148, -21], [148, -20]]]}', "far from"),
    ],
)
def test_an_invalid_polygon_is_refused(survey, tmp_path, text, cause):
    (tmp_path / "water.json").write_text(text)
    with pytest.raises(SurveyError, match=cause):
        read_polygon(tmp_path / "water.json", survey)
