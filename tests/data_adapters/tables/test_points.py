from dataclasses import replace

import numpy as np
import pytest
from pyproj import CRS, Transformer

from data_adapters.tables import read_points
from data_adapters.tables.points import PointTable
from water_core.errors import SurveyError
from water_core.frames import Frames, Geoid
from water_core.lens import Lens
from water_core.survey import Marker, Photo, Survey

POINTS = np.array([[445765.769, 4979129.75, 43.199], [445761.082, 4979166.378, 43.202]])
LON_LAT = np.transpose(Transformer.from_crs(25833, 4258, always_xy=True).transform(*POINTS[:, :2].T))


def create_survey(crs="EPSG:25833", origin=(445750.0, 4979150.0, 73.0), **frame_fields):
    photos = tuple(Photo(name, 0, np.eye(4)) for name in ("a/DJI_1", "b/DJI_1", "DJI_2"))
    return Survey(Frames(crs and CRS(crs).to_wkt(), origin, **frame_fields), (Lens(40, 30, 30, 30, 20, 15),), photos)


def format_rows(template):
    def format_sexagesimal(degrees):
        return f"{int(degrees)}°{int(degrees * 60 % 60)}'{degrees * 3600 % 60:.6f}\""

    return "".join(
        template.format(
            i=i + 1,
            e=e,
            n=n,
            h=h,
            lon=lon,
            lat=lat,
            ft=h / 0.3048,
            sea=h - 43,
            x=format_sexagesimal(lon),
            y=format_sexagesimal(lat),
        )
        + "\n"
        for i, ((e, n, h), (lon, lat)) in enumerate(zip(POINTS, LON_LAT, strict=True))
    )


def read_markers(tmp_path, text, survey=None, encoding="utf-8"):
    (tmp_path / "points.csv").write_text(text, encoding)
    return read_points(tmp_path / "points.csv", survey or create_survey())


def read_positions(tmp_path, text, survey=None, encoding="utf-8"):
    survey = survey or create_survey()
    return survey.frames.to_crs(np.array([m.position_m for m in read_markers(tmp_path, text, survey, encoding)]))


ROVER = "Name,Code,Easting,Northing,Elevation,Longitude,Latitude,Ellipsoidal height,Easting RMS,Northing RMS,"
ROVER += "Elevation RMS,Antenna height\n"
METASHAPE = f"# CoordinateSystem: {CRS(25833).to_wkt('WKT1_GDAL')}\n"
METASHAPE += "#Label,Enable,X/Easting,Y/Northing,Z/Altitude,Accuracy_X/Y/Z_(m),Error_(m),X_error,X_est,Y_est,Z_est\n"
TABLES = {
    "plain": "name,x,y,z\n" + format_rows("p{i},{e},{n},{h}"),
    "no header": format_rows("{e} {n} {h}"),
    "numbered, northing first": format_rows("{i},{n},{e},{h},shore"),
    "x is north": "X\tY\tZ\n" + format_rows("{n}\t{e}\t{h}"),
    "German": "Ufer 12.06.24\n\nPunkt;Hochwert;Rechtswert;Höhe [m]\n"
    + format_rows("{i};{n};{e};{h}").replace(".", ","),
    "decimal commas and spaces": format_rows("p{i} {e} {n} {h}").replace(".", ","),
    "thousands": "E,N,H\n" + format_rows('"{e:,}","{n:,}",{h}'),
    "notes": "Height,Easting,Northing\n,,\n" + format_rows("{h},{e},{n}") + "\nMeasured with a pole\n",
    "a wrapped cell and a total": "name,x,y,z,remark\n" + format_rows('p{i},{e},{n},{h},"firm\nsand"')
    + "Total,1e6,1e7,86.4",
    "French": "N°;Est;Nord;Altitude\n" + format_rows("{i};{e};{n};{h}"),
    "degrees": "lat,lon,alt\n" + format_rows("{lat},{lon},{h}"),
    "degrees without a header": format_rows("{lat},{lon},{h}"),
    "sexagesimal": "Latitude;Longitude;Height\n" + format_rows("{y}N;{x}E;{h}"),
    "feet": "Easting (m)  Northing (m)  Elevation (ft)\n" + format_rows("{e}  {n}  {ft}"),
    "rover": ROVER + format_rows("p{i},,{e},{n},{sea},{lon},{lat},{h},0.01,0.02,0.03,1.8"),
    "rover in another grid": ROVER + format_rows("p{i},,{i}000.5,{i}00.5,{sea},{lon},{lat},{h},0.01,0.02,0.03,1.8"),
    "rover with no grid": ROVER + format_rows("p{i},,,,,{lon},{lat},{h},0.01,0.02,0.03,1.8"),
    "Metashape": METASHAPE + format_rows("p{i},1,{e},{n},{h},0.01/0.02,0.1,0.1,1.0,2.0,3.0")
    + "p3,0,,,,,,,1.5,2.5,3.5\n#Total error,,,,,,0.1\n",
    "another CRS": "EPSG:4258\n" + format_rows("{lon} {lat} {h} 10 20 DJI_2.JPG"),
    "row of units": "Name,E,N,Z\n,m,m,ft\n" + format_rows("p{i},{e},{n},{ft}"),
    "row of units split at spaces": "Name E N Z Code\nm m ft\n" + format_rows("p{i} {e} {n} {ft} sand"),
    "column of units": "E,N,Z,Height unit\n" + format_rows("{e},{n},{ft},ft"),
    "units above the headings": "Coordinates in metres, heights in feet\nE,N,Z\n" + format_rows("{e},{n},{ft}"),
    "unit of another quantity": "Antenna height in feet\nE,N,Z\n" + format_rows("{e},{n},{h}"),
    "names with a hash": "# 2 points\nName,E,N,Z\n" + format_rows("#{i},{e},{n},{h}") + "#old,445760.1,4979160.2,1.5",
    "minimum and maximum": "Name,E,N,Z\n" + format_rows("p{i},{e},{n},{h}")
    + "Min,445761,4979129,43\nMax,445766,4979167,44",
    "title of three words": "Lagoon survey June\n" + format_rows("{e} {n} {h}"),
    "depth beside the height": "x,y,z,depth,Bottom temperature\n" + format_rows("{e},{n},{h},1.5,14.5"),
    "depth below a water level": "x,y,Water level,Depth (cm)\n"
    + "".join(f"{e},{n},44.2,{100 * (44.2 - h)}\n" for e, n, h in POINTS),
    "CRS column": "x,y,z,EPSG\n" + format_rows("{e},{n},{h},25833"),
    "unregistered CRS name": "x,y,z,CS name\n" + format_rows("{e},{n},{h},Site CM 15"),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLES)
def test_table_layouts_give_the_same_points(tmp_path, name):
    np.testing.assert_allclose(read_positions(tmp_path, TABLES[name]), POINTS, atol=1e-4, rtol=0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["German", "sexagesimal"])
def test_text_encodings_give_the_same_points(tmp_path, name, encoding):
    text = TABLES[name].replace("\n", "\r\n")
    np.testing.assert_allclose(read_positions(tmp_path, text, encoding=encoding), POINTS, atol=1e-4, rtol=0)


def test_names_accuracies_and_check_points(tmp_path):
    first, _ = read_markers(tmp_path, TABLES["rover"])
    assert (first.name, first.sigma_m.tolist(), first.is_check) == ("p1", [0.01, 0.02, 0.03], False)
    first, second = read_markers(tmp_path, TABLES["Metashape"].replace("p2,1", "p2,0"))
    assert (first.sigma_m.tolist(), first.is_check, second.is_check) == ([0.01, 0.01, 0.02], False, True)


def test_a_gcp_list_groups_each_points_observations(tmp_path):
    text = (
        "EPSG:25833\n"
        + format_rows("{e} {n} {h} 10 20 b/dji_1.jpg g{i}")
        + format_rows("{e} {n} {h} {i} 5 DJI_2.JPG g{i}")
    )
    first, second = read_markers(tmp_path, text + format_rows("{e} {n} {h} 1 1 not_aligned.jpg g{i}"))
    assert (first.name, second.name) == ("g1", "g2")
    assert [(s.photo_index, s.u, s.v) for s in second.observations] == [(1, 10.5, 20.5), (2, 2.5, 5.5)]


def test_a_rovers_ellipsoidal_heights_are_converted_to_an_orthometric_survey(tmp_path):
    survey = create_survey("EPSG:25833+3855", geoid=Geoid(43.0, "test"))
    text = "Longitude,Latitude,Ellipsoidal height\n" + format_rows("{lon},{lat},{h}")
    np.testing.assert_allclose(read_positions(tmp_path, text, survey), POINTS - [0, 0, 43], atol=1e-4, rtol=0)
    with pytest.raises(SurveyError, match="geoid grid"):
        read_markers(tmp_path, text, replace(survey, frames=replace(survey.frames, geoid=None)))


def test_the_surveys_markers_select_a_rovers_height_column(tmp_path):
    survey = create_survey()
    marker = Marker("typed in above sea level", survey.frames.from_crs(POINTS[0] - [0, 0, 42]))
    actual = read_positions(tmp_path, TABLES["rover"], replace(survey, markers=(marker,)))
    np.testing.assert_allclose(actual, POINTS - [0, 0, 43], atol=1e-4, rtol=0)


def test_feet_in_plan_with_metres_in_height(tmp_path):
    survey = create_survey("EPSG:2263+5703", (1_000_000.0, 200_000.0, 40.0))
    for text in ("x,y,z\n1000010,200020,1.5", "Easting (ft),Northing (ft),Elevation (m)\n1000010,200020,1.5"):
        np.testing.assert_allclose(
            read_positions(tmp_path, text, survey), [[1_000_010, 200_020, 1.5]], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    ("crs", "expected_ft"), [("EPSG:6538", -100.0), ("EPSG:6539", -100.0), ("EPSG:6538+5703", 5.0)]
)
def test_a_rovers_crs_column_gives_the_unit_of_all_its_lengths(tmp_path, crs, expected_ft):
    foot_m, name = 1200 / 3937, "NAD83(2011) / New York Long Island (ftUS) + NAVD88(GEOID18) height (ftUS)"
    unit_ft = 1 if crs == "EPSG:6539" else 1 / foot_m
    survey = create_survey(crs, (1e6 / unit_ft, 2e5 / unit_ft, 40.0))
    text = f"Easting,Northing,Elevation,Ellipsoidal height,RMS,CS name\n1000010,200020,5,-100,0.1,{name}"
    (marker,) = read_markers(tmp_path, text, survey)
    assert survey.frames.to_crs(marker.position_m) * unit_ft == pytest.approx([1000010, 200020, expected_ft], abs=1e-3)
    assert marker.sigma_m == pytest.approx([0.1 * foot_m] * 3)


@pytest.mark.parametrize("headings", ["Water level,Bed", "w_surf,sfm_z", "WSE (m),Bottom elevation (m)"])
def test_the_surface_selects_among_height_columns(tmp_path, headings):
    (path := tmp_path / "points.csv").write_text(f"x,y,{headings}\n" + format_rows("{e},{n},45.5,{h}"))
    survey = create_survey()
    for surface, expected in (("water", [45.5, 45.5]), ("bed", POINTS[:, 2])):
        points_m = np.array([marker.position_m for marker in PointTable(path, surface).parse_markers(survey)])
        assert survey.frames.to_crs(points_m)[:, 2] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(SurveyError, match="could be the height"):
        read_points(path, survey)


@pytest.mark.parametrize("heading", ["Bed elevation", "Z (depth m)"])
def test_the_bed_is_not_read_as_the_water_surface(tmp_path, heading):
    (path := tmp_path / "points.csv").write_text(f"x,y,{heading}\n" + format_rows("{e},{n},{h}"))
    with pytest.raises(SurveyError, match="height of the water surface"):
        PointTable(path, "water")


def test_a_gcp_list_may_have_unknown_heights_and_spaces_in_photo_names(tmp_path):
    survey = replace(create_survey(), photos=(Photo("East 2 P1.JPG", 0, np.eye(4)),))
    text = "EPSG:25833\n" + format_rows("{e} {n} {h} 10 20 East 2 P1.JPG g{i}").replace("43.202", "NaN")
    first, second = read_markers(tmp_path, text, survey)
    assert survey.frames.to_crs(first.position_m) == pytest.approx(POINTS[0], abs=1e-4) and second.position_m is None
    assert [(marker.name, len(marker.observations)) for marker in (first, second)] == [("g1", 1), ("g2", 1)]


def test_gcp_heights_under_a_crs_in_feet_are_refused_if_the_photos_show_metres(tmp_path):
    # Two cameras 20 m above the point and 4 m to either side see it 6 pixels from the centre.
    unposed = create_survey("EPSG:2263", (1e6, 2e5, 10.0))
    poses = np.tile(np.diag([1.0, -1, -1, 1]), (2, 1, 1))
    poses[:, :3, 3] = [[-4, 0, 20], [4, 0, 20]]
    posed = replace(unposed, photos=(Photo("a", 0, poses[0]), Photo("b", 0, poses[1])))
    rows = "1000000 200000 {0} 25.5 14.5 a.jpg g\n1000000 200000 {0} 13.5 14.5 b.jpg g"
    for survey, comment, height in [
        (posed, "", 10),
        (posed, "# Heights in metres", 3.048),
        (unposed, "", 10),
    ]:
        actual = read_positions(tmp_path, f"EPSG:2263\n{comment}\n{rows.format(height)}", survey)
        assert actual[0, 2] == pytest.approx(10, abs=1e-3)
    with pytest.raises(SurveyError, match="fit the photos in metres"):
        read_markers(tmp_path, f"EPSG:2263\n{rows.format(3.048)}", posed)


def test_small_coordinates_in_a_local_system_are_not_degrees(tmp_path):
    np.testing.assert_allclose(
        read_positions(tmp_path, "12.5,30,1", create_survey(None, (0.0, 0.0, 30.0))), [[12.5, 30, 1]]
    )


@pytest.mark.parametrize(
    "text, message",
    [
        ("Easting,Northing,Height\n" + format_rows("{n},{e},{h}"), "only if swapped"),
        (format_rows("{e},{n},{h}") + "445761.0,4979166.O,43.2\n", r"line 3: '4979166.O' is not a number"),
        ("x,y,z\n445761.0,4979166.0,\n" + format_rows("{e},{n},{h}"), "line 2"),
        ("name,x,y,z\np0,445761.0,4979166.0,43..2\n" + format_rows("p{i},{e},{n},{h}"), "line 2"),
        (format_rows("{e},{n},{h}") + "44576.1,4979166.0,43.2\n", "line 3: .* 401 km from the survey"),
        ("x,y,z\n" + format_rows("{e},{n},{h}").replace(".", ","), "more values than there are headings"),
        (format_rows("{e},{n},{h}").replace(".", ","), "survey"),
        ("x,y,Orthometric height\n" + format_rows("{e},{n},{sea}"), "above sea level"),
        ("EPSG:32633+3855\n" + format_rows("{e} {n} {sea}"), "geoid grid"),
        ("EPSG:999999\n" + format_rows("{e} {n} {h}"), "not a known coordinate system"),
        ("id,x,y,depth\n" + format_rows("{i},{e},{n},2.5"), "no column is headed as a height"),
        ("EPSG:25833\n" + format_rows("{e} {n} {h} 1 2 DJI_1.JPG"), "2 photos are called"),
        ("name,x,y\n" + format_rows("p{i},{e},{n}"), "no line holds x, y and z"),
        ("x,y,Water level,Bed elevation\n" + format_rows("{e},{n},{h},{sea}"), "could be the height"),
        ("EPSG:25833\n" + format_rows("{e} {n} {h} 3000 2 DJI_2.JPG"), "outside a photo of 40 x 30"),
        ("", "no line holds"),
        ("x,y,Z (depth m)\n" + format_rows("{e},{n},2.5"), "relative to the water"),
        ("Pkt,Dyp,Oest,Nord\n" + format_rows("p{i},2.5,{e},{n}"), "name no pair of plan coordinates"),
        ("EPSG:4978\n" + format_rows("{e} {n} {h}"), "geocentric"),
    ],
)
def test_ambiguous_or_invalid_tables_are_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(SurveyError, match=message):
        read_markers(tmp_path, text)
