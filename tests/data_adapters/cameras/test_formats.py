import json
import os
import pickle
import time
import zipfile

import numpy as np
import pycolmap
import pytest
from pyproj import CRS

from data_adapters.cameras.formats import find_camera_file, open_cameras
from tests.data_adapters.cameras import writers as w
from tests.data_adapters.cameras.writers import read_cameras
from water_core.errors import SurveyError
from water_core.lens import project_direction

GEOREFERENCED = [
    w.write_metashape, w.write_photoscan, w.write_metashape_project, w.write_colmap_with_exif,
    w.write_colmap_binary_with_control, w.write_colmap_rig, w.write_odm, w.write_odm_topocentric, w.write_webodm,
    w.write_pix4d, w.write_opf, w.write_nerfstudio,
]  # fmt: skip


@pytest.mark.parametrize("write", GEOREFERENCED)
def test_every_format_gives_the_same_rays(tmp_path, write):
    file = write(tmp_path)
    for source in (file, tmp_path):
        survey = read_cameras(source)
        assert survey.frames.system.crs.to_epsg() == 32755
        assert w.compute_max_ray_error_m(survey) < 1e-3


@pytest.mark.parametrize(
    "write", [w.write_metashape, w.write_metashape_project, w.write_colmap_binary_with_control, w.write_opf]
)
def test_markers_have_their_observations(tmp_path, write):
    survey = read_cameras(write(tmp_path))
    assert len(survey.markers) == len(w.TARGETS)
    for marker, target in zip(survey.markers, w.TARGETS, strict=True):
        assert survey.frames.to_crs(marker.position_m) == pytest.approx(w.to_crs(target), abs=1e-4)
        np.testing.assert_allclose(
            [(s.photo_index, s.u, s.v) for s in marker.observations], w.list_observations(target), atol=1e-6
        )


@pytest.mark.parametrize(
    "write", [w.write_metashape, w.write_photoscan, w.write_odm, w.write_opf, w.write_nerfstudio, w.write_npz]
)
def test_the_format_is_recognised_regardless_of_the_file_name(tmp_path, write):
    file = write(tmp_path)
    assert len(read_cameras(file.rename(file.with_name("export.dat"))).photos) == len(w.POSES)


@pytest.mark.parametrize("write", [*GEOREFERENCED, w.write_npz])
@pytest.mark.parametrize("fraction", [0, 0.3, 0.9])
def test_a_truncated_file_is_refused_in_one_line(tmp_path, write, fraction):
    file = write(tmp_path)
    file = file.with_name("images.txt") if write is w.write_colmap_rig else file
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * fraction)])
    with pytest.raises(SurveyError, match=r"^[^\n]+$"):
        read_cameras(file)


def test_a_false_count_in_a_binary_model_is_caught_before_pycolmap_acts_on_it(tmp_path):
    file = w.write_colmap_binary_with_control(tmp_path)
    file.write_bytes(file.read_bytes()[:-8] + (2**40).to_bytes(8, "little"))
    with pytest.raises(SurveyError, match=r"images\.bin is truncated"):
        read_cameras(file)


def test_names_with_spaces_in_a_text_model(tmp_path, monkeypatch):
    monkeypatch.setattr(w, "NAMES", [f"north shore {name}" for name in w.NAMES])
    assert [photo.name for photo in read_cameras(w.write_colmap_text(tmp_path)).photos] == w.NAMES


def test_npz_gives_the_same_rays_and_its_water(tmp_path):
    w.write_npz(tmp_path, "train.npz", slice(0, 7))
    w.write_npz(tmp_path, "val.npz", slice(7, None))
    survey = read_cameras(tmp_path)
    assert w.compute_max_ray_error_m(survey, truth=np.array) < 1e-3
    assert survey.frames.to_crs(np.array([m.position_m for m in survey.markers]))[:, 2] == pytest.approx(0, abs=1e-4)


def test_npz_never_runs_pickled_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    np.savez(tmp_path / "data.npz", image_filenames=["a"], cameras={"fx": Payload()})
    with pytest.raises(SurveyError, match="nothing in it is run"):
        read_cameras(tmp_path / "data.npz")
    assert not (tmp_path / "executed").exists()


def test_npz_that_refers_to_one_list_many_times_over_is_refused(tmp_path):
    nested = [0]
    for _ in range(60):
        nested = [nested, nested]
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive, archive.open("cameras.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "|O", "fortran_order": False, "shape": ()})
        member.write(pickle.dumps(nested, 3))
    with pytest.raises(SurveyError, match="too many values"):
        read_cameras(tmp_path / "data.npz")


def test_xml_entities_are_not_expanded(tmp_path):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    (tmp_path / "cameras.xml").write_text(f'<!DOCTYPE d [<!ENTITY e0 "ha">{entities}]><document>&e9;</document>')
    with pytest.raises(SurveyError, match="entities"):
        read_cameras(tmp_path)


def test_an_archive_past_the_limit_is_refused_before_it_is_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "chunk.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("doc.xml", bytes(201_000_000))
    start = time.process_time()
    with pytest.raises(SurveyError, match="more than 200 MB"):
        read_cameras(tmp_path)
    assert time.process_time() - start < 0.2


def test_a_small_archive_of_too_many_elements_is_refused_unparsed(tmp_path):
    with zipfile.ZipFile(tmp_path / "chunk.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("doc.xml", "<chunk>" + "<a>" * 2_000_000)
    with pytest.raises(SurveyError, match="2,000,000 XML elements"):
        read_cameras(tmp_path)


def test_too_many_photos_are_refused(tmp_path):
    (tmp_path / "cameras.xml").write_text(
        f"<document><chunk><cameras>{'<camera/>' * 100_001}</cameras></chunk></document>"
    )
    with pytest.raises(SurveyError, match="more than 100,000 photos"):
        read_cameras(tmp_path)


def test_cameras_xml_takes_precedence_and_an_ambiguity_is_refused(tmp_path):
    w.write_odm(tmp_path)
    (tmp_path / "notes.xml").write_text("<notes/>")
    assert find_camera_file(tmp_path).name == "reconstruction.json"
    for name in ("a.xml", "b.xml"):
        w.write_metashape(tmp_path).rename(tmp_path / name)
    with pytest.raises(SurveyError, match=r"a\.xml and b\.xml"):
        find_camera_file(tmp_path)
    assert find_camera_file(w.write_metashape(tmp_path).parent).name == "cameras.xml"


def test_plain_opensfm_is_distinguished_from_odm_by_its_gps_positions(tmp_path):
    file = w.write_odm_topocentric(tmp_path)
    (content,) = json.loads(file.read_text())
    content["reference_lla"]["longitude"] += 1e-7  # Not on a whole metre.
    for shot, pose in zip(content["shots"].values(), w.POSES, strict=True):
        shot |= {"gps_position": pose[:3, 3].tolist(), "gps_dop": 0.05}
    file.unlink()
    file.with_name("reconstruction.json").write_text(json.dumps([content]))
    assert w.compute_max_ray_error_m(read_cameras(tmp_path)) == pytest.approx(0.0104, abs=1e-3)


def test_opf_in_a_system_that_lists_northing_first(tmp_path):
    crs = w.UTM.to_json_dict()
    crs["coordinate_system"]["axis"].reverse()
    del crs["id"]
    survey = read_cameras(w.write_opf(tmp_path, CRS.from_json_dict(crs).to_wkt(), swap_xy=True))
    assert w.compute_max_ray_error_m(survey) < 1e-3
    assert survey.markers[0].is_check and survey.markers[0].sigma_m.tolist() == [2, 1, 3]


def test_crs_names_the_system_of_a_file_without_one(tmp_path):
    file = w.write_pix4d(tmp_path)
    file.with_name("site_wkt.prj").unlink()
    assert read_cameras(file).frames.crs_wkt is None
    assert w.compute_max_ray_error_m(open_cameras(file, crs=w.UTM).survey) < 1e-3
    with pytest.raises(SurveyError, match="outside the area of"):
        open_cameras(file, crs=CRS.from_epsg(27700))


def test_a_geocentric_colmap_model_needs_no_photos(tmp_path):
    world = np.vstack([np.column_stack([w.GEOCENTRIC_FROM_ENU, w.to_geocentric(np.zeros(3))]), [0, 0, 0, 1]])
    survey = read_cameras(w.write_colmap_text(tmp_path, world @ w.POSES))
    actual = survey.frames.to_crs(survey.local_from_cameras[:, :3, 3])
    assert (np.abs(actual - w.to_crs(w.POSES[:, :3, 3], 4326)) < [1e-8, 1e-8, 1e-3]).all()


def test_a_gnss_outlier_does_not_move_the_survey(tmp_path):
    w.write_colmap_with_exif(tmp_path)
    (tmp_path / "images" / w.NAMES[0]).write_bytes((tmp_path / "images" / w.NAMES[-1]).read_bytes())
    survey = read_cameras(tmp_path)
    assert w.compute_max_ray_error_m(survey) < 1e-3 and "8 of 9" in survey.notes[-1]


def test_one_flight_line_cannot_level_a_model(tmp_path, monkeypatch):
    line = w.POSES.copy()
    line[:, :3, 3] = np.outer(np.arange(9), [3, 1, 0]) + np.array([0, 0, 18])
    monkeypatch.setattr(w, "POSES", line)
    with pytest.raises(SurveyError, match="one line"):
        read_cameras(w.write_colmap_with_exif(tmp_path))


@pytest.mark.parametrize(
    "model, terms",
    [
        ("SIMPLE_RADIAL", [370, 243, 178, -0.05]),
        ("RADIAL", [370, 243, 178, -0.05, 0.01]),
        ("FULL_OPENCV", [370, 371, 243, 178, 0.1, 0.02, 1e-3, -1e-3, 0, 0.15, 0.01, 0]),
        ("OPENCV_FISHEYE", [400, 401, 243, 178, 0.02, -0.01, 0, 0]),
    ],
)
def test_other_lens_models_project_as_colmap_does(tmp_path, model, terms):
    (lens,) = read_cameras(w.write_colmap_text(tmp_path, camera=f"{model} 480 360 {' '.join(map(str, terms))}")).lenses
    pixels = np.random.default_rng(0).uniform(0, [480, 360], (200, 2))
    directions = pycolmap.Camera(model=model, width=480, height=360, params=terms).cam_from_img(pixels)
    np.testing.assert_allclose(np.transpose(project_direction(lens, *directions.T)), pixels, atol=0.05)


def test_a_lens_too_wide_for_the_model_is_refused(tmp_path):
    with pytest.raises(SurveyError, match="undistorted"):
        read_cameras(w.write_colmap_text(tmp_path, camera="OPENCV_FISHEYE 480 360 170 170 240 180 0 0 0 0"))
