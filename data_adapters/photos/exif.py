"""A photo's EXIF and XMP metadata."""

import calendar
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from defusedxml import DefusedXmlException, ElementTree
from PIL import ExifTags, Image

from data_adapters.photos.decoding import get_exif_orientation, get_stored_size, open_image

_FULL_FRAME_DIAGONAL_MM = math.hypot(36, 24)
_FOCAL_PLANE_UNIT_MM = {2: 25.4, 3: 10.0, 4: 1.0, 5: 1e-3}
_GDAL_METADATA_TAG = 42112
_DJI_RTK_FIXED_FLAG = 50


@dataclass(frozen=True)
class PhotoMetadata:
    """A field is None where the photo does not record it."""

    width: int
    height: int
    """In pixels as stored, before `orientation` is applied."""
    camera: str
    """Make, model, serial number and focal length: photos that share it and their size share a lens."""
    focal_px: float | None = None
    lon_lat_height: tuple[float, float, float] | None = None
    """WGS 84 degrees and metres. RTK heights are ellipsoidal; consumer ones are roughly above sea level."""
    sigma_m: tuple[float, float, float] | None = None
    """Stated accuracy: east, north, up."""
    rtk_fixed: bool | None = None
    relative_altitude_m: float | None = None
    """Above the take-off point."""
    time_s: float | None = None
    """POSIX seconds. Where `time_is_utc` is False, the camera's clock is read as if it showed UTC."""
    time_is_utc: bool = False
    orientation: int = 1


def _parse_xml_elements(packet: Any) -> list[Any]:
    text = packet.decode("utf-8", "replace") if isinstance(packet, bytes) else str(packet or "")
    try:
        return list(ElementTree.fromstring(text[max(text.find("<"), 0) : text.rfind(">") + 1]).iter())
    except ParseError, DefusedXmlException:
        return []  # Metadata is optional, and the pixels may be intact.


def _read_xmp(image: Image.Image) -> dict[str, str]:
    """Attributes and elements by local name: the namespaces differ between manufacturers."""
    elements = _parse_xml_elements(image.info.get("xmp"))
    fields = (field for element in elements for field in [(element.tag, element.text or ""), *element.attrib.items()])
    return {key.rpartition("}")[2]: value.strip() for key, value in fields}


def _read_exif(image: Image.Image) -> dict[str, Any]:
    exif = image.getexif()
    fields = {ExifTags.TAGS.get(tag, ""): value for tag, value in {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}.items()}
    fields |= {ExifTags.GPSTAGS.get(tag, ""): value for tag, value in exif.get_ifd(ExifTags.IFD.GPSInfo).items()}
    # GDAL moves a photo's EXIF into a tag of its own, as text.
    gdal_items = _parse_xml_elements(exif.get(_GDAL_METADATA_TAG))
    return {item.get("name", "").removeprefix("EXIF_"): item.text for item in gdal_items} | fields


def _parse_numbers(value: Any) -> list[float]:
    """From EXIF's rationals, XMP's `+1.5` and `3/2`, or GDAL's `(24) (40) (49.0)` and `0x01`."""
    try:
        if isinstance(value, str):
            words = [word.partition("/") for word in re.split(r"[\s()]+", value.replace("0x", "")) if word]
            value = [float(numerator) / float(denominator or 1) for numerator, _, denominator in words]
        numbers = [float(part) for part in (value if isinstance(value, list | tuple | bytes) else [value])]
    except TypeError, ValueError, ZeroDivisionError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def _get_number(fields: dict[str, Any], *names: str) -> float | None:
    return next((numbers[0] for name in names if (numbers := _parse_numbers(fields.get(name)))), None)


def _get_text(fields: dict[str, Any], name: str) -> str:
    return str(fields.get(name) or "").strip("\0 ")


def _parse_sexagesimal(value: Any) -> float | None:
    parts = _parse_numbers(value)
    return sum(part / 60**index for index, part in enumerate(parts)) if parts else None


def _get_position(exif: dict[str, Any], xmp: dict[str, str]) -> tuple[float, float, float] | None:
    def get_angle(name: str, negative_ref: str) -> float | None:
        degrees = _parse_sexagesimal(exif.get(name))
        return -abs(degrees) if degrees and _get_text(exif, name + "Ref").upper().startswith(negative_ref) else degrees

    # DJI's XMP has more digits than its EXIF, but geotagging software updates only the EXIF.
    lon, lat = get_angle("GPSLongitude", "W"), get_angle("GPSLatitude", "S")
    xmp_lon, xmp_lat = _get_number(xmp, "GpsLongitude", "GpsLongtitude"), _get_number(xmp, "GpsLatitude")
    if xmp_lon and xmp_lat and (lon is None or lat is None or math.dist((lon, lat), (xmp_lon, xmp_lat)) < 5e-8):
        lon, lat = xmp_lon, xmp_lat
    height_m = _get_number(exif, "GPSAltitude")
    if height_m is None:
        height_m = _get_number(xmp, "AbsoluteAltitude")
    elif _get_number(exif, "GPSAltitudeRef") == 1:
        height_m = -abs(height_m)
    # A receiver with no fix writes zeros.
    if lon is None or lat is None or height_m is None or lon == lat == 0 or abs(lon) > 180 or abs(lat) > 90:
        return None
    return lon, lat, height_m


def _get_sigma_m(exif: dict[str, Any], xmp: dict[str, str]) -> tuple[float, float, float] | None:
    plan_m = _get_number(xmp, "GPSXYAccuracy") or _get_number(exif, "GPSHPositioningError")
    east_m, north_m = _get_number(xmp, "RtkStdLon") or plan_m, _get_number(xmp, "RtkStdLat") or plan_m
    if not east_m or not north_m or min(east_m, north_m) < 0:
        return None
    return east_m, north_m, abs(_get_number(xmp, "RtkStdHgt", "GPSZAccuracy") or 2 * max(east_m, north_m))


def _get_focal_px(exif: dict[str, Any], xmp: dict[str, str], size: tuple[int, int]) -> float | None:
    """From the most precise of three sources. Each is relative to the frame size, so it survives resizing."""
    factory_px, centre_px = _get_number(xmp, "CalibratedFocalLength"), _get_number(xmp, "CalibratedOpticalCenterX")
    if factory_px and centre_px:
        return factory_px * max(size) / (2 * centre_px)
    equivalent_mm = _get_number(exif, "FocalLengthIn35mmFilm")
    # A wide-screen photo is cropped from a sensor of about 4:3, and the equivalent refers to the whole sensor.
    diagonal_px = 1.25 * max(size) if max(size) > 1.6 * min(size) else math.hypot(*size)
    equivalent_px = equivalent_mm * diagonal_px / _FULL_FRAME_DIAGONAL_MM if equivalent_mm else None
    focal_mm, density = _get_number(exif, "FocalLength"), _get_number(exif, "FocalPlaneXResolution")
    unit_mm = _FOCAL_PLANE_UNIT_MM.get(int(_get_number(exif, "FocalPlaneResolutionUnit") or 2))
    if not (focal_mm and density and unit_mm):
        return equivalent_px
    sides = _get_number(exif, "ExifImageWidth", "PixelXDimension") or 0, _get_number(exif, "ExifImageHeight") or 0
    focal_px = focal_mm * density / unit_mm * max(size) / (max(sides) or max(size))
    # Software that resizes a photo often updates its size but not its pixel density.
    return focal_px if equivalent_px is None or abs(focal_px / equivalent_px - 1) < 0.1 else equivalent_px


def _parse_timestamp_s(text: str) -> float | None:
    match = re.match(r"(\d{4})\D(\d\d)\D(\d\d)(?:\D(\d\d):(\d\d):(\d\d))?", text)
    parts = tuple(int(part or 0) for part in match.groups()) if match else ()
    return float(calendar.timegm(parts)) if parts and parts[0] > 1970 and 1 <= parts[1] <= 12 else None


def _get_time(exif: dict[str, Any], xmp: dict[str, str]) -> tuple[float | None, bool]:
    day_s, hours = _parse_timestamp_s(_get_text(exif, "GPSDateStamp")), _parse_sexagesimal(exif.get("GPSTimeStamp"))
    if day_s and hours is not None:
        return day_s + hours * 3600, True
    if utc_s := _parse_timestamp_s(xmp.get("UTCAtExposure", "")):
        return utc_s, True
    clock_s = _parse_timestamp_s(_get_text(exif, "DateTimeOriginal")) or _parse_timestamp_s(_get_text(exif, "DateTime"))
    if clock_s and (zone := re.fullmatch(r"([+-])(\d\d):(\d\d)", _get_text(exif, "OffsetTimeOriginal"))):
        return clock_s - int(zone[1] + "1") * (int(zone[2]) * 3600 + int(zone[3]) * 60), True
    return clock_s, False


def read_metadata(path: Path) -> PhotoMetadata:
    """Reads the header only."""
    with open_image(path) as image:
        size, orientation = get_stored_size(image), get_exif_orientation(image)
        exif, xmp = _read_exif(image), _read_xmp(image)
    identity = [_get_text(exif, name) for name in ("Make", "Model", "BodySerialNumber")]
    if focal_mm := _get_number(exif, "FocalLength"):
        identity.append(f"{focal_mm:g} mm")
    rtk_flag = _get_number(xmp, "RtkFlag")
    return PhotoMetadata(
        *size,
        " ".join(filter(None, identity)),
        _get_focal_px(exif, xmp, size),
        _get_position(exif, xmp),
        _get_sigma_m(exif, xmp),
        None if rtk_flag is None else rtk_flag == _DJI_RTK_FIXED_FLAG,
        _get_number(xmp, "RelativeAltitude"),
        *_get_time(exif, xmp),
        orientation,
    )
