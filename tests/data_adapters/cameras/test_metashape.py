import re

import numpy as np
import pytest
from pyproj import CRS

from data_adapters.cameras.formats import open_cameras
from tests.data_adapters.cameras import writers as w
from tests.data_adapters.cameras.writers import read_cameras
from water_core.errors import SurveyError
from water_core.lens import project_direction
from water_sfm.survey_checks import check_marker_heights, check_z_up, get_gnss_height_notes

COMPOUND, GEOID_M = CRS("EPSG:32755+3855"), 50.03
LOCAL_FEET = 'LOCAL_CS["Local Coordinates (ft)",LOCAL_DATUM["Local Datum",0],UNIT["foot",0.3048]]'


def to_orthometric(enu):
    return w.to_crs(enu) - [0, 0, GEOID_M]


def to_lon_lat_height(enu):
    return w.to_crs(enu, 4326)


def format_crs_element(tag, crs):
    return f"<{tag}_reference>{CRS(crs).to_wkt('WKT1_GDAL')}</{tag}_reference>"


@pytest.mark.parametrize("evidence", [{"cameras": None}, {"markers": None}, {"frame": ""}])
def test_the_geoid_comes_from_the_file_where_proj_has_no_grid(tmp_path, evidence):
    options = {"crs": COMPOUND, "cameras": to_orthometric, "markers": to_orthometric} | evidence
    survey = read_cameras(w.write_metashape(tmp_path, **options))
    assert w.compute_max_ray_error_m(survey, to_orthometric) < 1e-3
    heights_m = survey.frames.to_geodetic(survey.local_from_cameras[:, :3, 3])[:, 2]
    assert heights_m == pytest.approx(w.to_crs(w.POSES[:, :3, 3])[:, 2], abs=1e-3)


def test_an_undetermined_geoid_is_refused(tmp_path):
    """The markers georeferenced this block but have no observations, and consumer GNSS heights are unusable."""
    rng = np.random.default_rng(0)
    to_noisy_gnss = lambda enu: to_orthometric(enu) + rng.normal([0, 0, 12], 1.5)  # noqa: E731
    file = w.write_metashape(tmp_path, crs=COMPOUND, cameras=to_noisy_gnss, markers=to_orthometric, frame="")
    with pytest.raises(SurveyError, match="EGM2008 height needs a geoid grid"):
        read_cameras(file)
    assert w.compute_max_ray_error_m(open_cameras(file, geoid_height_m=GEOID_M).survey, to_orthometric) < 1e-3


def test_cameras_and_markers_may_each_have_their_own_crs(tmp_path):
    file = w.write_metashape(
        tmp_path,
        crs=COMPOUND,
        cameras=to_lon_lat_height,
        markers=to_orthometric,
        extra_xml=format_crs_element("camera", 4326),
    )
    for photo in read_cameras(file).photos:
        assert photo.measured_m == pytest.approx(photo.local_from_camera[:3, 3], abs=1e-3)


def test_markers_above_a_geoid_in_an_ellipsoidal_chunk_are_not_taken_as_ellipsoidal(tmp_path):
    file = w.write_metashape(tmp_path, markers=to_orthometric, extra_xml=format_crs_element("marker", COMPOUND))
    survey = open_cameras(file, geoid_height_m=GEOID_M).survey
    assert survey.frames.to_crs(survey.markers[0].position_m) == pytest.approx(w.to_crs(w.TARGETS[0]), abs=1e-3)
    survey = read_cameras(file)
    assert all(marker.position_m is None for marker in survey.markers) and "geoid grid" in survey.notes[0]


def test_a_map_in_feet_has_its_heights_in_feet(tmp_path):
    crs, to_feet = CRS("+proj=utm +zone=55 +south +datum=WGS84 +units=us-ft"), lambda enu: w.to_crs(enu) * 3937 / 1200
    survey = read_cameras(w.write_metashape(tmp_path, crs=crs, cameras=to_feet, markers=to_feet))
    assert w.compute_max_ray_error_m(survey, to_feet) < 3e-3
    assert survey.photos[0].measured_m == pytest.approx(survey.local_from_cameras[0, :3, 3], abs=1e-3)


def test_a_local_system_in_feet(tmp_path):
    values = [" ".join(map(str, np.ravel(values))) for values in (w.ROTATION, w.TRANSLATION, w.SCALE)]
    transform = "<transform><rotation>{}</rotation><translation>{}</translation><scale>{}</scale></transform>"
    to_feet = lambda enu: enu / 0.3048  # noqa: E731
    file = w.write_metashape(
        tmp_path, crs=LOCAL_FEET, cameras=to_feet, markers=None, transform=transform.format(*values)
    )
    survey = read_cameras(file)
    assert w.compute_max_ray_error_m(survey, to_feet) < 3e-3
    assert survey.photos[0].measured_m == pytest.approx(survey.local_from_cameras[0, :3, 3], abs=1e-3)


def test_a_chunk_that_was_never_referenced_is_georeferenced_by_its_own_markers(tmp_path):
    assert w.compute_max_ray_error_m(read_cameras(w.write_metashape(tmp_path, transform=""))) < 1e-3


def test_a_chunk_without_a_vertical_is_refused_for_a_run(tmp_path):
    file = w.write_metashape(tmp_path, transform="", cameras=None, markers=None)
    with pytest.raises(SurveyError, match="z axis is not up"):
        check_z_up(read_cameras(file), file)


def test_components_use_their_own_transform_and_unreferenced_ones_are_left_out(tmp_path):
    def edit_xml(xml):
        xml = xml.replace('sensor_id="0"', 'sensor_id="0" component_id="4"')
        unreferenced = (
            re.search(r"<camera id.*?</camera>", xml)[0].replace('"4"', '"5"').replace('id="0" s', 'id="90" s')
        )
        return xml.replace("</cameras>", f'{unreferenced}<camera id="91" sensor_id="0" label="blurred"/></cameras>')

    components = (
        f'<components active_id="4"><component id="4">{w.TRANSFORM}</component><component id="5"/></components>'
    )
    survey = read_cameras(w.write_metashape(tmp_path, edit_xml, transform=components))
    assert w.compute_max_ray_error_m(survey) < 1e-3
    assert [note.split(": ")[1] for note in survey.notes] == ["not aligned.", "in a component that is not referenced."]


def test_repeated_labels_take_their_groups_name(tmp_path):
    def edit_xml(xml):
        xml = xml.replace("DJI_0001", "DJI_0000").replace('<camera id="0"', '<group label="100MEDIA"><camera id="0"')
        xml = xml.replace('<camera id="1"', '</group><group label="101MEDIA"><camera id="1"')
        return xml.replace("</cameras>", "</group></cameras>")

    names = [photo.name for photo in read_cameras(w.write_metashape(tmp_path, edit_xml)).photos]
    assert names[:3] == ["100MEDIA/DJI_0000", "101MEDIA/DJI_0000", "DJI_0002"]


def test_a_disabled_camera_loses_its_observations(tmp_path):
    survey = read_cameras(
        w.write_metashape(tmp_path, lambda xml: xml.replace('<camera id="0"', '<camera enabled="0" id="0"'))
    )
    expected = [(index - 1, u, v) for index, u, v in w.list_observations(w.TARGETS[0]) if index]
    np.testing.assert_allclose([(s.photo_index, s.u, s.v) for s in survey.markers[0].observations], expected)


def test_accuracies_and_check_points(tmp_path):
    def edit_xml(xml):
        return re.sub(r'(label="t0"><reference [^>]*)enabled="true"', r'\1sxy="0.02" sz="0.04" enabled="false"', xml)

    settings = '<settings><property name="accuracy_markers" value="0.005"/></settings>'
    first, second, *_ = read_cameras(w.write_metashape(tmp_path, edit_xml, extra_xml=settings)).markers
    assert (first.is_check, first.sigma_m.tolist()) == (True, [0.02, 0.02, 0.04])
    assert (second.is_check, second.sigma_m.tolist()) == (False, [0.005] * 3)


@pytest.mark.parametrize("p3, tolerance_px", [(0, 1e-9), (0.4, 0.1)])
def test_the_calibration_follows_the_manuals_formula(tmp_path, p3, tolerance_px):
    terms = {
        "f": 370,
        "cx": 3,
        "cy": -2,
        "b1": 1.5,
        "b2": 0.7,
        "k1": -0.05,
        "k4": 0.003,
        "p1": 1e-3,
        "p2": -4e-4,
        "p3": p3,
    }
    calibration = "".join(f"<{tag}>{value}</{tag}>" for tag, value in terms.items())
    (lens,) = read_cameras(w.write_metashape(tmp_path, calibration=calibration)).lenses
    x, y = np.random.default_rng(0).uniform(-0.45, 0.45, (2, 100))
    r2 = x * x + y * y
    xd = x * (1 - 0.05 * r2 + 0.003 * r2**4) + (1e-3 * (r2 + 2 * x * x) - 8e-4 * x * y) * (1 + p3 * r2)
    yd = y * (1 - 0.05 * r2 + 0.003 * r2**4) + (-4e-4 * (r2 + 2 * y * y) + 2e-3 * x * y) * (1 + p3 * r2)
    np.testing.assert_allclose(
        project_direction(lens, x, y), [243 + 371.5 * xd + 0.7 * yd, 178 + 370 * yd], atol=tolerance_px
    )


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("<f>370.0</f>", "<f>nan</f>", "<f>"),
        ("<f>370.0</f>", "<f>3.61</f>", "not that of a lens"),
        ("<scale>3.7</scale>", "<scale>0</scale>", "scale"),
        ('type="frame"', 'type="spherical"', "spherical"),
        ('width="480"', 'width="480000"', "million pixels"),
        ('sensor_id="0"', 'sensor_id="3"', "has no <sensor>"),
        ("PROJCS[", "PROJECTED[", "not a known coordinate system"),
    ],
)
def test_invalid_values_are_named(tmp_path, old, new, message):
    with pytest.raises(SurveyError, match=message):
        read_cameras(w.write_metashape(tmp_path, lambda xml: xml.replace(old, new)))


@pytest.mark.parametrize(
    "markers, frame, message",
    [
        (to_orthometric, None, "50.0 m below where the photos show them: .* above sea level"),
        (lambda enu: w.to_crs(enu) / [1, 1, 0.3048], None, "in feet"),
        (lambda enu: w.to_crs(enu) + np.array([0, 0, 45]), "", "above the highest camera"),
    ],
)
def test_heights_that_contradict_the_cameras_are_reported_with_a_cause(tmp_path, markers, frame, message):
    file = w.write_metashape(tmp_path, markers=markers, frame=frame)
    with pytest.raises(SurveyError, match=message):
        check_marker_heights(read_cameras(file), file)


def test_gnss_heights_on_another_datum_are_noted(tmp_path):
    assert get_gnss_height_notes(read_cameras(w.write_metashape(tmp_path))) == []
    assert "50.0 m below" in get_gnss_height_notes(read_cameras(w.write_metashape(tmp_path, cameras=to_orthometric)))[0]


def test_the_geoid_estimate_weights_camera_heights_by_their_inverse_variance(tmp_path):
    def degrade_first_height(xml):
        return re.sub(r'z="([\d.]+)"', lambda z: f'z="{float(z[1]) - 3.3}" sz="2"', xml, count=1)

    settings = '<settings><property name="accuracy_cameras" value="1"/></settings>'
    options = {"crs": COMPOUND, "cameras": to_orthometric, "markers": None, "extra_xml": settings}
    survey = read_cameras(w.write_metashape(tmp_path, degrade_first_height, **options))
    assert survey.frames.geoid.height_m == pytest.approx(GEOID_M + 3.3 * 0.25 / 8.25, abs=1e-3)
