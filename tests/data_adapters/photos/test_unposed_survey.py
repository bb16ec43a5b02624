import numpy as np
import pytest
from PIL import ExifTags, Image

from data_adapters.photos.unposed_survey import read_unposed_dive, read_unposed_flight


def write_photos(directory, arcseconds, orientation=1):
    """360 x 240 pixels with a focal length of 240 px, at these latitudes above 45° N; None has no position."""
    paths = [directory / f"photo_{index + 8}.jpg" for index in range(len(arcseconds))]
    for path, seconds in zip(paths, arcseconds, strict=True):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation], exif[ExifTags.IFD.Exif] = orientation, {0xA405: 24}
        if seconds is not None:
            exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (45, 0, seconds), 3: "E", 4: (15, 0, 0), 6: 50.0}
        Image.new("RGB", (360, 240)).save(path, exif=exif)
    return paths


def test_a_flight_photo_without_a_fix_starts_at_the_nearest_one(tmp_path):
    survey = read_unposed_flight(write_photos(tmp_path, [0, 1, None, None, 4]), tmp_path)
    north_m = survey.local_from_cameras[:, 1, 3]
    assert north_m - north_m[0] == pytest.approx(30.87 * np.array([0, 1, 1, 4, 4]), abs=0.02)
    assert [photo.measured_m is None for photo in survey.photos] == [False, False, True, True, False]
    assert [lens.fx for lens in survey.lenses] == pytest.approx([240])


@pytest.mark.parametrize(("arcseconds", "is_georeferenced"), [([0, 1, 2], True), ([0, 1, 1], False)])
def test_a_dive_is_sorted_transposed_and_ignores_a_repeated_fix(tmp_path, arcseconds, is_georeferenced):
    survey = read_unposed_dive(sorted(write_photos(tmp_path, arcseconds, 6)), tmp_path, apply_orientation=True)
    assert [photo.name for photo in survey.photos] == ["photo_8.jpg", "photo_9.jpg", "photo_10.jpg"]
    assert survey.frames.system.is_georeferenced == is_georeferenced
    (lens,) = survey.lenses
    assert (lens.width, lens.height, lens.fx) == pytest.approx((240, 360, 1.15 * 240))
