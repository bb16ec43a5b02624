import pytest
from PIL import ExifTags, Image

from data_adapters.photos.exif import read_metadata
from water_core.errors import SurveyError

GPS = {1: "S", 2: (33, 51, 36.0), 3: "W", 4: (70, 30, 0.0), 5: b"\x01", 6: 12.5}


def create_metadata(tmp_path, gps=None, exif=None, xmp="", size=(400, 300)):
    tags = Image.Exif()
    tags[ExifTags.IFD.GPSInfo], tags[ExifTags.IFD.Exif] = gps or {}, exif or {}
    packet = f'<?xpacket begin=""?><x:xmpmeta xmlns:x="x" xmlns:d="d">{xmp}</x:xmpmeta><?xpacket end="w"?>'
    Image.new("RGB", size).save(tmp_path / "a.jpg", exif=tags, xmp=packet.encode())
    return read_metadata(tmp_path / "a.jpg")


def test_south_west_and_below_sea_level_are_negative(tmp_path):
    assert create_metadata(tmp_path, GPS).lon_lat_height == pytest.approx((-70.5, -33.86, -12.5))


@pytest.mark.parametrize("gps", [None, GPS | {2: (0, 0, 0), 4: (0, 0, 0)}, {1: "N"}])
def test_no_fix_is_no_position(tmp_path, gps):
    assert create_metadata(tmp_path, gps).lon_lat_height is None


def test_accuracy_from_attributes_or_elements(tmp_path):
    dji = create_metadata(
        tmp_path, xmp='<d:a d:RtkFlag="50" d:RtkStdLon="0.01" d:RtkStdLat="0.02" d:RtkStdHgt="0.03"/>'
    )
    assert dji.rtk_fixed and dji.sigma_m == (0.01, 0.02, 0.03)
    other = create_metadata(tmp_path, xmp="<d:GPSXYAccuracy>3/2</d:GPSXYAccuracy><d:GPSZAccuracy>4</d:GPSZAccuracy>")
    assert other.rtk_fixed is None and other.sigma_m == (1.5, 1.5, 4)


def test_a_position_corrected_in_exif_overrides_the_stale_one_in_xmp(tmp_path):
    stale = '<d:a d:GpsLatitude="-33.86001" d:GpsLongitude="-70.5"/>'
    assert create_metadata(tmp_path, GPS, xmp=stale).lon_lat_height[1] == pytest.approx(-33.86, abs=1e-9)


def test_focal_length_survives_resizing(tmp_path):
    sensor = {0x920A: 8.8, 0xA20E: 4000 / 13.2, 0xA210: 4, 0xA002: 4000, 0xA405: 23}
    assert create_metadata(tmp_path, exif=sensor).focal_px == pytest.approx(400 * 8.8 / 13.2)
    assert create_metadata(tmp_path, exif=sensor | {0xA002: 400}).focal_px == pytest.approx(400 * 8.8 / 13.2, rel=0.01)
    assert create_metadata(tmp_path, exif={0xA405: 24}, size=(360, 240)).focal_px == pytest.approx(240)


def test_time_is_utc_only_where_the_photo_says_so(tmp_path):
    noon_s, clock = 1718280000, {0x9003: "2024:06:13 14:00:00"}
    cases = [(None, clock), (None, clock | {0x9011: "+02:00"}), ({29: "2024:06:13", 7: (12, 0, 0)}, clock)]
    times = [(tags.time_s, tags.time_is_utc) for tags in (create_metadata(tmp_path, *case) for case in cases)]
    assert times == [(noon_s + 7200, False), (noon_s, True), (noon_s, True)]


def test_invalid_xmp_is_ignored_but_an_invalid_file_is_an_error(tmp_path):
    assert create_metadata(tmp_path, GPS, xmp="<open>").lon_lat_height is not None
    (tmp_path / "b.jpg").write_text("not a photo")
    with pytest.raises(SurveyError, match="cannot be read as an image"):
        read_metadata(tmp_path / "b.jpg")
