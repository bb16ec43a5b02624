"""A simulated flight as the files that a surveyor would have."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

from data_adapters.simulator.flight import Flight
from water_core.arrays import Array, Float64
from water_core.lens import Lens


def _get_photo_name(photo_index: int) -> str:
    return f"DJI_{photo_index + 1:04d}"


def _add_numbers(parent: Element, tag: str, numbers: Array) -> None:
    SubElement(parent, tag).text = " ".join(map(repr, np.ravel(numbers).tolist()))


def write_cameras(flight: Flight, path: Path, lens: Lens, poses: Float64, markers: bool = True) -> None:
    """A Metashape export with this lens and these poses [photos, 4, 4], and with waterline markers if `markers`."""
    frames = flight.frames

    def add_reference(parent: Element, local_m: Float64) -> None:
        x, y, z = (f"{value:.4f}" for value in frames.to_crs(local_m))
        SubElement(parent, "reference", x=x, y=y, z=z, enabled="true")

    document = Element("document", version="2.0.0")
    chunk = SubElement(document, "chunk", label="Simulated", enabled="true")
    sensor = SubElement(SubElement(chunk, "sensors"), "sensor", id="0", label="Simulated", type="frame")
    calibration = SubElement(sensor, "calibration", {"type": "frame", "class": "adjusted"})
    SubElement(calibration, "resolution", width=str(lens.width), height=str(lens.height))
    terms = {"f": lens.fy, "cx": lens.cx - lens.width / 2, "cy": lens.cy - lens.height / 2, "b1": lens.fx - lens.fy}
    for tag, value in (terms | {"b2": lens.skew, "k1": lens.k1, "k2": lens.k2, "p1": lens.p2, "p2": lens.p1}).items():
        _add_numbers(calibration, tag, value)
    # A real chunk's own frame has an arbitrary rotation and scale.
    rotation, scale = Rotation.random(random_state=flight.site.seed).as_matrix(), 3.7
    cameras, marker_list = SubElement(chunk, "cameras"), SubElement(chunk, "markers")
    for index, (pose, gnss_m) in enumerate(zip(poses, flight.compute_gnss_positions_m(), strict=True)):
        camera = SubElement(cameras, "camera", id=str(index), sensor_id="0", label=_get_photo_name(index))
        _add_numbers(camera, "transform", np.vstack([rotation.T @ pose[:3] / [1, 1, 1, scale], pose[3]]))
        add_reference(camera, gnss_m)
    for index, point_m in enumerate(flight.sample_waterline_m() if markers else ()):
        add_reference(SubElement(marker_list, "marker", id=str(index), label=f"water {index + 1}"), point_m)
    transform, cartesian_from_local = SubElement(chunk, "transform"), np.linalg.inv(frames.local_from_cartesian)
    _add_numbers(transform, "rotation", cartesian_from_local[:3, :3] @ rotation)
    _add_numbers(transform, "translation", cartesian_from_local[:3, 3])
    _add_numbers(transform, "scale", scale)
    SubElement(chunk, "reference").text = frames.crs_wkt
    ElementTree(document).write(path, encoding="UTF-8", xml_declaration=True)


def get_capture_time(photo_index: int) -> datetime:
    return datetime(2024, 6, 1, 10) + timedelta(minutes=2 * photo_index)


def _create_exif(flight: Flight, photo_index: int, lon_lat_height: Float64) -> Image.Exif:
    """As a consumer drone writes it: the focal length only as a rounded 35 mm equivalent."""
    lon, lat, height_m = lon_lat_height.tolist()
    lens, exif = flight.lens, Image.Exif()

    def to_sexagesimal(degrees: float) -> tuple[float, float, float]:
        minutes, seconds = divmod(abs(degrees) * 3600, 60)
        return minutes // 60, minutes % 60, round(seconds, 6)

    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base.FocalLengthIn35mmFilm: round(lens.fy * np.hypot(36, 24) / np.hypot(lens.width, lens.height)),
        ExifTags.Base.DateTimeOriginal: f"{get_capture_time(photo_index):%Y:%m:%d %H:%M:%S}",
    }
    exif[ExifTags.IFD.GPSInfo] = {
        ExifTags.GPS.GPSLatitudeRef: "NS"[lat < 0],
        ExifTags.GPS.GPSLatitude: to_sexagesimal(lat),
        ExifTags.GPS.GPSLongitudeRef: "EW"[lon < 0],
        ExifTags.GPS.GPSLongitude: to_sexagesimal(lon),
        ExifTags.GPS.GPSAltitudeRef: int(height_m < 0),
        ExifTags.GPS.GPSAltitude: round(abs(height_m), 4),
    }
    return exif


def write_survey(flight: Flight, directory: Path, masks: bool = True, cameras: bool = True) -> Path:
    """Write geotagged `images/`, and optionally `medium_masks/` and an exact `cameras.xml`."""
    for name in ("images", "medium_masks")[: 1 + masks]:
        (directory / name).mkdir(parents=True)
    if cameras:
        write_cameras(flight, directory / "cameras.xml", flight.lens, flight.compute_poses())

    def write_photo(photo_index: int, lon_lat_height: Float64) -> None:
        image, is_wet = flight.render_photo(photo_index)
        name, exif = _get_photo_name(photo_index), _create_exif(flight, photo_index, lon_lat_height)
        Image.fromarray(image).save(directory / "images" / f"{name}.JPG", quality=92, exif=exif)
        if masks:
            Image.fromarray(is_wet).convert("L").save(directory / "medium_masks" / f"{name}.png")

    positions = flight.frames.to_geodetic(flight.compute_gnss_positions_m())
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_photo, range(flight.photo_count), positions))
    return directory
