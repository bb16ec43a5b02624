"""Real files from public projects, against their published reference values."""

from pathlib import Path

import numpy as np
import pycolmap
import pytest
from scipy.spatial.transform import Rotation

from bathyfacto.workflow.inspect import inspect_source
from data_adapters.photos.exif import read_metadata
from tests.data_adapters.cameras.writers import read_cameras
from water_core.errors import SurveyError
from water_core.lens import project_direction

SAMPLES = Path(__file__).parents[4] / "shared" / "samples"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the real sample files are not beside the project")


def test_metashape_with_repeated_names_and_a_geographic_crs():
    report = inspect_source(SAMPLES / "metashape_geograypher")
    assert len({camera["name"] for camera in report.cameras}) == 915
    error = np.subtract(report.cameras[0]["lon_lat_height"], [-120.08804796, 38.96787546, 2005.088])
    assert (np.abs(error) < [1e-8, 1e-8, 1e-3]).all()


def test_metashape_project_chunks():
    wheat = read_cameras(SAMPLES / "easyidp/metashape/wheat_tanashi.files")
    residuals_m = np.array([photo.measured_m - photo.local_from_camera[:3, 3] for photo in wheat.photos])
    assert np.sqrt((residuals_m[:, :2] ** 2).sum(1).mean()) == pytest.approx(1.93, abs=0.005)
    goya = read_cameras(SAMPLES / "easyidp/metashape/goya_test.files/0/chunk.zip")
    (lens,) = goya.lenses
    assert goya.frames.crs_wkt is None
    assert (lens.fx - lens.fy, lens.skew, lens.k4) == pytest.approx((2.16632, 1.31722, -0.042087), abs=1e-5)


def test_odm_agrees_with_orthority():
    survey = read_cameras(SAMPLES / "orthority_odm_tuniu")
    rows = [line.split() for line in (SAMPLES / "orthority_odm_tuniu/io/odm_xyz_opk.csv").read_text().splitlines()[1:]]
    expected = {row[0].strip("'"): np.array(row[1:7], float) for row in rows}
    assert survey.frames.system.crs.to_epsg() == 32651 and len(survey.photos) == 4
    for photo in survey.photos:
        centre, axis_point = survey.frames.to_crs((photo.local_from_camera @ [[0, 0], [0, 0], [0, 1], [1, 1]])[:3].T)
        assert centre == pytest.approx(expected[photo.name][:3], abs=1e-3)
        axis = Rotation.from_euler("XYZ", expected[photo.name][3:], degrees=True).apply([0, 0, -1])
        assert axis_point - centre == pytest.approx(axis, abs=1e-4)


def test_pix4d_agrees_with_its_projection_matrices():
    directory = SAMPLES / "easyidp/pix4d"
    survey, offset = read_cameras(directory), np.loadtxt(directory / "pix4d.origin_offset.xyz")
    rows = [line.split() for line in (directory / "pix4d.origin_pmatrix.txt").read_text().splitlines()]
    assert [photo.name for photo in survey.photos] == [row[0] for row in rows]
    for photo, row in zip(survey.photos, rows, strict=True):
        lens, rotation = survey.lenses[photo.lens_index], photo.local_from_camera[:3, :3].T
        centre = survey.frames.to_crs(photo.local_from_camera[:3, 3]) - offset
        matrix = [[lens.fx, 0, lens.cx], [0, lens.fy, lens.cy], [0, 0, 1]] @ np.column_stack(
            [rotation, -rotation @ centre]
        )
        assert matrix.ravel() == pytest.approx(np.array(row[1:], float), abs=1e-3)


@pytest.mark.parametrize("name", ["calibrated-cameras", "camera-list", "input-cameras", "scene-reference-frame"])
def test_opf_from_any_of_its_files(name):
    report = inspect_source(SAMPLES / "pix4d_opf" / f"{name}.json")
    assert (report.crs, len(report.cameras), report.cameras[2]["name"]) == ("EPSG:32616", 3, "Image_09573.jpg")
    assert report.cameras[2]["position"] == pytest.approx([746551.177088, 3715332.929982, 299.867556], abs=1e-4)


def test_colmap_with_rigs_reprojects_its_points():
    survey = read_cameras(SAMPLES / "reef_photos")
    model = pycolmap.Reconstruction(SAMPLES / "reef_photos/colmap/sparse/0")
    photos, means_px = {photo.name: photo for photo in survey.photos}, []
    for point in model.points3D.values():
        errors_px = []
        for element in point.track.elements:
            image = model.images[element.image_id]
            photo = photos[image.name]
            x, y, z, _ = np.linalg.solve(photo.local_from_camera, [*survey.frames.from_crs(point.xyz), 1])
            errors_px.append(
                np.linalg.norm(
                    project_direction(survey.lenses[photo.lens_index], x / z, y / z)
                    - image.points2D[element.point2D_idx].xy
                )
            )
        means_px.append(np.mean(errors_px))
    assert (len(photos), len(means_px), round(np.mean(means_px), 2)) == (6, 530, 0.36)


@pytest.mark.parametrize(
    "name, crs, count, first",
    [
        ("bellus/gcp_list", "EPSG:32617", 4, [441024.15705, 4564001.87471, 345.16893]),
        ("copr/gcp_list", "EPSG:32611", 10, [235269.88, 3811198.11, 0]),
        ("copr/gcp_list_noimg", "EPSG:4326", 10, [-119.879992097, 34.4082988202, 0]),
        ("odm_tests/gcp_extras", "EPSG:32616", 1, [609924.81807, 4950688.77181, 171.66298]),
        ("odm_tests/gcp_latlon_south", "EPSG:4326", 1, [105.03506, -5.2327, 20]),
        ("odm_tests/gcp_latlon_valid", None, 2, [-85.613227, 44.701152, 150.5]),
        ("odm_tests/gcp_michigan_feet_valid", "EPSG:2251", 1, [26607594.75468, -26813.88237, 563.19876]),
        ("odm_tests/gcp_utm_north_valid", "EPSG:32616", 1, [609925.81807, 4950688.77181, 171.66298]),
    ],
)
def test_gcp_lists(name, crs, count, first):
    report = inspect_source(SAMPLES / "odm_gcp" / f"{name}.txt")
    assert crs in (None, report.crs) and len(report.markers) == count
    assert report.markers[0]["position"] == pytest.approx(first, abs=1e-5)


def test_a_gcp_list_without_coordinates_is_refused():
    with pytest.raises(SurveyError, match="no line holds x, y and z"):
        inspect_source(SAMPLES / "odm_gcp/copr/gcp_list_nocoord.txt")


def test_dji_metadata():
    rtk = read_metadata(SAMPLES / "orthority_odm_tuniu/odm/images/100_0005_0142.tif")
    assert rtk.lon_lat_height == pytest.approx((120.95135295, 24.67986947, 186.438), abs=1e-8)
    assert rtk.rtk_fixed and max(rtk.sigma_m) < 0.03 and rtk.focal_px == pytest.approx(911.7, rel=0.01)
    report = inspect_source(SAMPLES / "brighton_beach")
    assert (report.crs, len(report.cameras)) == ("EPSG:32615", 18)
    assert report.lenses[0]["fy"] == pytest.approx(690, rel=0.01)
