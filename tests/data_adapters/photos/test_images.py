import struct
import zlib
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from data_adapters.photos import images
from data_adapters.photos.images import attach_images, read_image, read_mask, require_disk_space, store_images
from water_core.errors import OutputError, SurveyError
from water_core.frames import Frames
from water_core.lens import Lens, project_direction, unproject_pixel
from water_core.photo_store import PhotoStore
from water_core.survey import Marker, Observation, Photo, Survey

LENS = Lens(64, 46, 50.0, 50.5, 33.0, 22.0, k1=-0.05)
RGB = np.random.default_rng(0).integers(0, 256, (46, 64, 3), np.uint8)


def create_survey(*names):
    return Survey(Frames(None, (0.0, 0.0, 0.0)), (LENS,), tuple(Photo(name, 0, np.eye(4)) for name in names))


def save_image(directory, name, pixels=RGB, orientation=None):
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = orientation or 1
    Image.fromarray(pixels).save(directory / name, exif=exif)
    return directory / name


def store_survey(directory, factor=1, survey=None):
    return store_images(attach_images(survey or create_survey("a"), directory), directory / "out", factor)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
@pytest.mark.parametrize("bands", [[1], [2, 1, 0], [2, 1, 0, 0]])
def test_bit_depths_grey_and_alpha(tmp_path, suffix, scale, bands):
    source = RGB.copy()
    written = source[..., bands]
    expected = np.dstack([source[..., [1, 1, 1]] if len(bands) == 1 else source, np.full((46, 64), 255)])
    if len(bands) == 4:
        written[..., 3] = expected[..., 3] = 255 * (source[..., 0] > 50)
    cv2.imwrite(str(tmp_path / f"a{suffix}"), written * scale)
    pixels = read_image(tmp_path / f"a{suffix}", LENS)
    assert (pixels[..., 3] == expected[..., 3]).all() and (pixels == expected)[expected[..., 3] > 0].all()


def test_twelve_bits_in_a_16_bit_file_fill_the_range(tmp_path):
    (tmp_path / "images").mkdir()
    cv2.imwrite(str(tmp_path / "images/a.tif"), (RGB[..., ::-1] / 255 * 4095).round().astype(np.uint16))
    assert (read_image(store_survey(tmp_path).photos[0].image, LENS)[..., :3] == RGB).all()


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("pixels", [RGB, RGB[..., 0] * np.uint16(257)], ids=["8 bits", "16 bits"])
def test_a_calibration_describes_the_pixels_as_stored(tmp_path, suffix, orientation, pixels):
    save_image(tmp_path, f"images/a{suffix}", pixels, orientation)
    image = store_survey(tmp_path).photos[0].image
    assert (read_image(image, LENS)[..., 0] == RGB[..., 0]).all()
    assert (cv2.imread(str(image))[..., 2] == RGB[..., 0]).all()  # OpenCV would apply a remaining tag.


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_calibration_of_the_upright_photo_is_recognised_by_its_shape(tmp_path, orientation):
    file = save_image(tmp_path, "a.jpg", RGB.transpose(1, 0, 2), orientation)
    assert (read_image(file, LENS)[..., :3] == ImageOps.exif_transpose(Image.open(file))).all()


def test_a_mask_painted_on_the_upright_photo_is_transposed_back(tmp_path):
    save_image(tmp_path, "images/a.jpg", orientation=6)
    water = RGB[..., 0] > 127
    save_image(tmp_path, "medium_masks/a.png", np.rot90(water, -1))
    assert (read_mask(store_survey(tmp_path).photos[0].mask, LENS) == water).all()


@pytest.mark.parametrize("white", [True, np.uint8(1), np.uint8(255), np.uint16(65535)])
def test_masks_of_any_bit_depth(tmp_path, white):
    water = RGB[..., 0] > 127
    assert (read_mask(save_image(tmp_path, "m.png", water * white), LENS) == water).all()


def test_photos_are_found_in_any_case_and_distinguished_by_directory(tmp_path):
    files = [
        save_image(tmp_path, f"Images/{name}") for name in ("day1/100/dji_1.JPG", "day1/101/DJI_1.jpg", "x/b.2.TIFF")
    ]
    masks = [save_image(tmp_path, f"medium_masks/{name}") for name in ("100/dji_1.png", "101/dji_1.jpg.png", "b.2.png")]
    (tmp_path / "Images/x/._b.2.TIFF").write_text("resource fork")
    survey = attach_images(create_survey("D:\\flight\\100\\DJI_1.JPG", "101/DJI_1", "b.2"), tmp_path)
    assert [(photo.image, photo.mask) for photo in survey.photos] == list(zip(files, masks, strict=True))
    assert len({photo.image for photo in store_images(survey, tmp_path / "out", 1).photos}) == 3


@pytest.mark.parametrize(
    "names, message",
    [
        (["a"], "both match camera"),
        (["c", "d"], "no photo for camera 'c' and 1 more"),
        (["3/b", "4/b"], "both match this"),
    ],
)
def test_an_ambiguous_match_is_refused(tmp_path, names, message):
    for name in ("1/a.jpg", "2/a.jpg", "b.jpg"):
        save_image(tmp_path / "images", name)
    with pytest.raises(SurveyError, match=message):
        attach_images(create_survey(*names), tmp_path)


def test_a_name_in_a_camera_file_cannot_lead_outside_the_output(tmp_path):
    save_image(tmp_path, "in/images/a.jpg")
    before = set(tmp_path.rglob("*"))
    store_survey(tmp_path / "in", survey=create_survey("../../../a.jpg"))
    assert {path.relative_to(tmp_path / "in").parts[0] for path in set(tmp_path.rglob("*")) - before} == {"out"}


def draw_blob(lens, u, v):
    du, dv = np.meshgrid(np.arange(lens.width) + 0.5 - u, np.arange(lens.height) + 0.5 - v)
    return (255 * np.exp(-(du**2 + dv**2) / 40)).round().astype(np.uint8)


def compute_centroid(path, lens):
    weights = read_image(path, lens)[..., 0].astype(float)
    grid = np.meshgrid(np.arange(lens.width) + 0.5, np.arange(lens.height) + 0.5)
    return [np.average(axis, weights=weights) for axis in grid]


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("factor", [2, 3, 4, 5, 1.3, 2.5, 3.4])
def test_downscaling_keeps_a_blob_on_its_ray(tmp_path, factor, suffix):
    Image.fromarray(draw_blob(LENS, 40.3, 20.8)).save(save_image(tmp_path, f"images/a{suffix}"), quality=100)
    survey = replace(create_survey("a"), markers=(Marker("m", None, observations=(Observation(0, 40.3, 20.8),)),))
    small = store_survey(tmp_path, factor, survey)
    (lens,), (observation,) = small.lenses, small.markers[0].observations
    expected = project_direction(lens, *unproject_pixel(LENS, 40.3, 20.8))
    assert compute_centroid(small.photos[0].image, lens) == pytest.approx(expected, abs=0.02)
    assert (observation.u, observation.v) == pytest.approx(expected)


def test_photos_that_were_all_resized_keep_their_rays_but_a_mismatched_size_is_refused(tmp_path):
    save_image(
        tmp_path, "images/a.png", cv2.resize(draw_blob(LENS, 40.3, 20.8), (32, 23), interpolation=cv2.INTER_AREA)
    )
    survey = attach_images(create_survey("a"), tmp_path)
    expected = project_direction(survey.lenses[0], *unproject_pixel(LENS, 40.3, 20.8))
    assert compute_centroid(survey.photos[0].image, survey.lenses[0]) == pytest.approx(expected, abs=0.02)
    save_image(tmp_path, "images/b.png")
    with pytest.raises(SurveyError, match=r"a\.png: 32 x 23 pixels"):
        attach_images(create_survey("a", "b"), tmp_path)


def test_each_lens_has_its_own_size(tmp_path):
    save_image(tmp_path, "images/a.png")
    save_image(tmp_path, "images/b.png", RGB[:30, :20])
    survey = replace(create_survey("a"), lenses=(LENS, Lens(20, 30, 25, 25, 10, 15)))
    survey = store_survey(tmp_path, 2, replace(survey, photos=(*survey.photos, Photo("b", 1, np.eye(4)))))
    assert [read_image(p.image, survey.lenses[p.lens_index]).shape for p in survey.photos] == [(23, 32, 4), (15, 10, 4)]


def test_pixels_that_no_ray_reaches_hold_no_data(tmp_path):
    alpha = read_image(save_image(tmp_path, "a.png"), replace(LENS, k1=-0.3))[..., 3]
    assert alpha[0, 0] == 0 and alpha[:, 12:52].min() == 255


def test_a_window_holds_the_same_pixels_and_media_as_the_whole(tmp_path):
    files = [save_image(tmp_path, f"{n}.png", p) for n, p in enumerate([RGB, RGB[..., 0] > 127, RGB[..., 1] > 200])]
    whole = replace(
        create_survey(), lenses=(replace(LENS, k1=-0.3),), photos=(Photo("a", 0, np.eye(4), None, None, *files),)
    )
    part = replace(whole, photos=(replace(whole.photos[0], window=(40, 1, 24, 30)),))
    expected = PhotoStore.from_survey(whole, images).get_image(0)[1:31, 40:]
    assert (PhotoStore.from_survey(part, images).get_image(0) == expected).all()
    assert set(expected[..., 3].flat) == {0, 1, 2}


def test_a_truncated_photo_and_a_mask_of_another_size_are_refused(tmp_path):
    file = save_image(tmp_path, "images/a.jpg")
    save_image(tmp_path, "medium_masks/a.png", RGB[:23, :32])
    with pytest.raises(SurveyError, match="32 x 23 pixels, but its photo"):
        store_survey(tmp_path)
    file.write_bytes(file.read_bytes()[:-400])
    with pytest.raises(SurveyError, match="cannot be read as an image"):
        store_survey(tmp_path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    content = bytearray(save_image(tmp_path, "a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(SurveyError, match="more than 160 million pixels"):
        read_image(tmp_path / "a.png", LENS)


def test_the_required_disk_space_falls_with_the_square_of_the_downscale_factor(tmp_path, monkeypatch):
    save_image(tmp_path, "a.png")
    survey = attach_images(create_survey("a"), tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=32 * 23 * 4))
    require_disk_space(survey, tmp_path / "out", 2, extra_bytes_per_pixel=1.5)
    with pytest.raises(OutputError, match="the photos need about"):
        require_disk_space(survey, tmp_path / "out", 2, extra_bytes_per_pixel=1.6)
