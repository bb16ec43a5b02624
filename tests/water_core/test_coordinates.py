import struct

import numpy as np
import pyproj
import pytest
from pyproj import CRS, Geod, Transformer

from water_core.crs import add_ellipsoidal_axis, format_crs, parse_crs
from water_core.errors import SurveyError
from water_core.frames import Frames, Geoid, estimate_similarity, transform_points
from water_core.reproject import (
    convert_gnss_to_local,
    convert_to_local,
    create_frames,
    create_frames_from_gnss,
    reproject_frames,
    set_output_crs,
)
from water_core.survey import Survey, load_survey, save_survey

ORIGINS = {
    "EPSG:25833": (445_750, 4_979_150, 73),
    "EPSG:32755": (702_340, 7_765_430, 57),
    "EPSG:4326": (179.9999, -16.8, 60),
    "EPSG:31467": (3_500_000, 5_400_000, 300),  # Northing first, on Bessel's ellipsoid.
    "EPSG:2263": (1_000_000, 200_000, 150),  # US feet.
    "EPSG:2263+5703": (1_000_000, 200_000, 45),  # Feet in plan, metres in height.
    "EPSG:6340+6360": (400_000, 3_750_000, 150),  # The reverse.
    "EPSG:27572": (600_000, 2_400_000, 80),  # Grads from Paris.
    "EPSG:3031": (300_000, -1_300_000, 10),
}
LOCAL_M = np.random.default_rng(0).uniform(-1, 1, (100, 3)) * [1000, 1000, 100]


@pytest.mark.parametrize("crs", ORIGINS)
@pytest.mark.parametrize("geoid", [None, Geoid(-31.5, "test", (2e-5, -3e-5))])
def test_round_trips_hold_to_a_hundredth_of_a_millimetre(crs, geoid):
    frames = Frames(CRS(crs).to_wkt(), ORIGINS[crs], (3.0, -2.0, 1.0), 50.0, geoid)
    assert np.abs(frames.from_crs(frames.to_crs(LOCAL_M)) - LOCAL_M).max() < 1e-5
    assert frames.from_crs(np.array(ORIGINS[crs], float)) == pytest.approx(0, abs=1e-6)
    assert frames.from_scene(frames.to_scene(LOCAL_M)) == pytest.approx(LOCAL_M)


@pytest.mark.parametrize("crs", ORIGINS)
def test_the_local_frame_is_east_north_up_in_metres(crs):
    frames = Frames(CRS(crs).to_wkt(), (*ORIGINS[crs][:2], 0.0), geoid=Geoid(0.0, "test"))
    (lon, lat, _), east, north, up = frames.to_geodetic(np.vstack([np.zeros(3), 100 * np.eye(3)]))
    geod = Geod(a=CRS(crs).ellipsoid.semi_major_metre, b=CRS(crs).ellipsoid.semi_minor_metre)
    assert geod.inv(lon, lat, *east[:2])[::2] == pytest.approx((90, 100), abs=1e-4)
    assert geod.inv(lon, lat, *north[:2])[::2] == pytest.approx((0, 100), abs=1e-4)
    assert up == pytest.approx([lon, lat, 100], abs=1e-7)
    assert (lon, lat) == pytest.approx(
        Transformer.from_crs(crs, 4326, always_xy=True).transform(*ORIGINS[crs][:2]), abs=0.01
    )


@pytest.mark.parametrize(
    "crs, unit_m", [("EPSG:2263", 1200 / 3937), ("EPSG:2263+5703", 1), ("EPSG:6340+6360", 1200 / 3937)]
)
def test_heights_are_in_their_own_axis_unit(crs, unit_m):
    frames = Frames(CRS(crs).to_wkt(), ORIGINS[crs])
    assert frames.from_crs(np.add(ORIGINS[crs], [0, 0, 10.0]))[2] == pytest.approx(10 * unit_m)


def test_undeclared_heights_in_a_map_in_feet_stay_in_feet():
    frames = create_frames(CRS("EPSG:26918"), np.array([588_700.0, 4_507_700, 0]), "test")
    point_m = convert_to_local(frames, add_ellipsoidal_axis(CRS("EPSG:2263")), np.array([[1e6, 2e5, 100]]), "test")
    assert frames.to_crs(point_m)[0, 2] == pytest.approx(30.48, abs=1e-3)


@pytest.mark.parametrize(
    "source, target",
    [
        ("EPSG:25833", "EPSG:25832"),
        ("EPSG:25833", "EPSG:3765"),
        ("EPSG:2263", "EPSG:26918"),
        ("EPSG:27572", "EPSG:27562"),
    ],
)
def test_another_map_gets_projs_plan_and_the_same_heights(source, target, tmp_path):
    frames = create_frames(CRS(source), np.array(ORIGINS[source], float), "test")
    save_survey(set_output_crs(Survey(frames, (), ()), CRS(target)), tmp_path)
    x, y, z = frames.to_crs(LOCAL_M).T
    plan = Transformer.from_crs(source, target, always_xy=True).transform(x, y)
    expected = np.column_stack([*plan, z * frames.system.height_unit_m])
    assert np.abs(load_survey(tmp_path).frames.to_crs(LOCAL_M) - expected).max() < 1e-3


def test_a_change_of_datum_is_stated_with_its_accuracy():
    frames = create_frames(CRS("EPSG:32633"), np.array([600_000.0, 5_340_000, 200]), "test")
    survey = set_output_crs(Survey(frames, (), ()), CRS("EPSG:31256"))
    x, y, z = frames.to_crs(LOCAL_M).T
    expected = np.column_stack([*Transformer.from_crs(32633, 31256, always_xy=True).transform(x, y), z])
    assert np.abs(survey.frames.to_crs(LOCAL_M) - expected).max() < 0.01
    assert survey.frames.height_datum == "ellipsoidal (WGS 84)" and "accurate to" in survey.notes[0]


def test_a_geographic_survey_is_reported_in_its_utm_zone():
    frames = create_frames(CRS("EPSG:4326+3855"), np.array([151.2, -33.9, 40]), "test")
    assert format_crs(reproject_frames(frames, None).system.crs) == "EPSG:32756+3855"
    assert reproject_frames(frames, None).origin[2] == pytest.approx(40)


def test_gnss_positions_across_the_date_line_share_one_zone():
    positions = np.array([[179.9995, -16.8, 60], [-179.9999, -16.8, 60]])
    frames = create_frames_from_gnss(positions, "test")
    assert frames.system.crs.to_epsg() == 32760 and np.abs(convert_gnss_to_local(frames, positions, "test")).max() < 40


def test_a_missing_geoid_grid_is_never_taken_as_zero():
    frames = create_frames(CRS("EPSG:32633"), np.array(ORIGINS["EPSG:25833"], float), "test")
    with pytest.raises(SurveyError, match="EGM2008 height needs a geoid grid"):
        reproject_frames(frames, CRS("EPSG:32633+3855"))
    orthometric = reproject_frames(frames, CRS("EPSG:32633+3855"), geoid_height_m=43.2)
    assert orthometric.to_crs(LOCAL_M) == pytest.approx(frames.to_crs(LOCAL_M) - [0, 0, 43.2], abs=1e-4)
    unknown = create_frames(CRS("EPSG:32633+3855"), np.array(ORIGINS["EPSG:25833"], float), "test")
    assert np.isnan(unknown.to_geodetic(LOCAL_M)[:, 2]).all()
    with pytest.raises(SurveyError, match="geoid grid"):
        reproject_frames(unknown, CRS("EPSG:32633+4979"))


@pytest.fixture
def sloping_egm96(tmp_path):
    """A synthetic substitute for the EGM96 grid: 40 m, rising 2 m for each degree east of 10° E."""
    heights_m = np.tile(40 + 2 * np.arange(11), (11, 1)).astype(">f4")
    (tmp_path / "egm96_15.gtx").write_bytes(struct.pack(">4d2i", 40, 10, 1, 1, 11, 11) + heights_m.tobytes())
    original_data_directory = pyproj.datadir.get_data_dir()
    pyproj.datadir.append_data_dir(tmp_path)
    yield lambda lon: 40 + 2 * (lon - 10)
    pyproj.datadir.set_data_dir(original_data_directory)


def test_an_installed_geoid_grid_is_used_both_ways(sloping_egm96):
    frames = create_frames(CRS("EPSG:32633"), np.array(ORIGINS["EPSG:25833"], float), "test")
    lon, _, heights_m = frames.to_geodetic(LOCAL_M).T
    orthometric = reproject_frames(frames, CRS("EPSG:32633+5773"))
    points = orthometric.to_crs(LOCAL_M)
    assert points[:, 2] == pytest.approx(heights_m - sloping_egm96(lon), abs=1e-3)
    assert convert_to_local(frames, CRS("EPSG:32633+5773"), points, "test") == pytest.approx(LOCAL_M, abs=1e-3)
    assert reproject_frames(orthometric, CRS("EPSG:32633+4979")).to_crs(LOCAL_M)[:, 2] == pytest.approx(
        heights_m, abs=1e-3
    )


def test_heights_of_unknown_kind_are_not_converted_without_a_geoid_height(sloping_egm96):
    frames = create_frames_from_gnss(np.array([[14.3, 45.0, 70.0]]), "test")
    with pytest.raises(SurveyError, match="may or may not be ellipsoidal"):
        reproject_frames(frames, CRS("EPSG:32633+5773"))
    assert reproject_frames(frames, CRS("EPSG:32633+5773"), 0.0).origin[2] == pytest.approx(70)


@pytest.mark.parametrize(
    "origin, target, message",
    [
        (("EPSG:25833", ORIGINS["EPSG:25833"]), "EPSG:32733", "does not cover the survey"),
        (("EPSG:25833", ORIGINS["EPSG:25833"]), "EPSG:4326", "not a map projection.*EPSG:32633"),
        (("EPSG:4258", (-1.5, 52.0, 100.0)), "EPSG:27700", "needs the grid .*OSTN15"),
    ],
)
def test_an_output_crs_that_would_be_wrong_is_refused(origin, target, message):
    with pytest.raises(SurveyError, match=message):
        reproject_frames(create_frames(CRS(origin[0]), np.array(origin[1], float), "test"), CRS(target))


@pytest.mark.parametrize("text", ["32617", "epsg 32617", "WGS84 UTM 17N", "WGS 84 / UTM zone 17N", " EPSG:32617\t"])
def test_crs_spellings_are_parsed(text):
    assert parse_crs(text, "test").to_epsg() == 32617


@pytest.mark.parametrize("text", ["UTM 17", "EPSG:5773", "EPSG:4978", "lagoon", "33"])
def test_a_crs_without_horizontal_axes_is_refused(text):
    with pytest.raises(SurveyError):
        parse_crs(text, "test")


def test_a_proj_string_is_named_only_if_it_has_a_datum():
    assert parse_crs("+proj=utm +zone=33 +datum=WGS84 +units=m", "test").name == "WGS 84 / UTM zone 33N"
    assert parse_crs("+proj=utm +zone=33 +ellps=GRS80 +units=m", "test").name == "unknown"


def test_a_wkt_that_proj_would_misread_is_taken_by_its_epsg_code():
    swiss = CRS("EPSG:2056+5728").to_wkt("WKT1_GDAL").replace("Hotine_Oblique_Mercator_Azimuth_Center", "Swiss Grid")
    frames = create_frames(parse_crs(swiss, "test"), np.array([2_600_000.0, 1_200_000, 550]), "test")
    # The projection's origin, the old observatory of Bern.
    assert frames.to_geodetic(np.zeros(3))[:2] == pytest.approx([7.4395833, 46.9524056], abs=1e-6)
    assert frames.crs_wkt.startswith("COMPD_CS[")


def test_a_depth_axis_points_down():
    frames = Frames(CRS("EPSG:32633+5715").to_wkt(), (445_750, 4_979_150, 0))
    assert frames.from_crs(np.array([445_750, 4_979_150, 10.0]))[2] == pytest.approx(-10)


def test_the_similarity_of_coplanar_points_is_recovered_without_a_reflection():
    source = LOCAL_M * [1, 1, 0]
    for expected in ([[0, -2, 0, 5], [2, 0, 0, 6], [0, 0, 2, 7]], [[2, 0, 0, 5], [0, -2, 0, 6], [0, 0, -2, 7]]):
        similarity = estimate_similarity(source, transform_points(np.array(expected), source))
        np.testing.assert_allclose(similarity[:3], expected, atol=1e-9)
