"""Agisoft Metashape and PhotoScan: an XML export, a .psx with its directory, a .psz, or a chunk.zip."""

from collections import Counter
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from pyproj import CRS

from data_adapters.cameras import records
from data_adapters.cameras.documents import read_xml
from data_adapters.cameras.lenses import UnusableLensError, assign_lenses, fit_fisheye, fit_scaled_tangential
from data_adapters.cameras.records import CameraFile, CameraRecord, MarkerRecord, Position, Space, to_array
from data_adapters.photos.names import NameIndex
from water_core.arrays import Float64
from water_core.crs import add_ellipsoidal_axis, get_plan_crs, parse_crs
from water_core.errors import SurveyError
from water_core.lens import Lens
from water_core.survey import Observation

type _Similarity = tuple[Float64, float, Float64]
"""Rotation, scale and translation."""


def _resolve_link(element: Element, source_path: Path) -> Path | None:
    """The file that holds the content of `element`, if that is not `source_path` itself."""
    link = element.get("path", "").replace("{projectname}", source_path.stem).replace("\\", "/")
    return source_path.parent / link if link else None


def _follow_link(element: Element, source_path: Path) -> tuple[Element, Path]:
    if (target := _resolve_link(element, source_path)) is None:
        return element, source_path
    if not target.is_file():
        raise SurveyError(source_path, f"refers to the missing {target}", "copy the project with its .files directory")
    return read_xml(target), target


def _select_chunk(document: Element, path: Path) -> tuple[Element, list[str]]:
    chunks = [document] if document.tag == "chunk" else document.findall("chunk") + document.findall("chunks/chunk")
    if not chunks:
        raise SurveyError(path, "holds no Metashape chunk", "export the cameras from Metashape as Agisoft XML")
    if len(chunks) == 1:
        return chunks[0], []
    active_ids = [element.get("active_id", "") for element in document.findall("chunks")]
    active = [chunk for chunk in chunks if chunk.get("id") in active_ids]
    aligned = [c for c in chunks if _resolve_link(c, path) or c.find("cameras//transform") is not None]
    if len(active or aligned) != 1:
        raise SurveyError(path, f"holds {len(chunks)} chunks", "export the cameras of the one to use")
    return (active or aligned)[0], [f"Of {len(chunks)} chunks, the {'active' if active else 'aligned'} one is read."]


def _open_chunk(path: Path) -> tuple[Element, Element, list[str]]:
    """The chunk, its first frame (photo paths and marker observations; empty if there is none), and notes."""
    document, source_path = _follow_link(read_xml(path), path)
    chunk, notes = _select_chunk(document, source_path)
    chunk, source_path = _follow_link(chunk, source_path)
    if (frame := chunk.find("frames/frame")) is None:
        return chunk, Element("frame"), notes
    if (target := _resolve_link(frame, source_path)) and not target.is_file():
        return chunk, Element("frame"), [*notes, f"The markers' pixels are not read: {target.name} is missing."]
    return chunk, _follow_link(frame, source_path)[0], notes


def _is_enabled(element: Element, attribute: str = "enabled") -> bool:
    return element.get(attribute, "true").strip().lower() not in ("false", "0")


def _parse_child(element: Element, tag: str, *shape: int, default: str = "") -> Float64:
    label = f"<{tag}> of {element.get('label', element.tag)}"
    return to_array(element.findtext(tag, default).split(), *shape, label=label)


def _parse_properties(element: Element, xpath: str) -> dict[str, str]:
    return {entry.get("name", ""): entry.get("value", "") for entry in element.findall(xpath)}


def _create_lens(sensor: Element) -> Lens:
    """The adjusted calibration; else the initial one; else the nominal lens, if Metashape held that fixed."""
    calibrations = sorted(sensor.findall("calibration"), key=lambda element: element.get("class") != "adjusted")
    calibration = next(iter(calibrations), Element("calibration"))
    model = calibration.get("type") or sensor.get("type", "frame")
    if model not in ("frame", "fisheye", "equidistant_fisheye"):
        raise UnusableLensError(f"a {model} sensor")
    if not (resolutions := calibration.findall("resolution") + sensor.findall("resolution")):
        raise ValueError(f"sensor {sensor.get('label')!r} has no <resolution>")
    width, height = int(resolutions[0].attrib["width"]), int(resolutions[0].attrib["height"])
    tags = ("f", "fx", "fy", "cx", "cy", "b1", "b2", "skew", "k1", "k2", "k3", "k4", "p1", "p2", "p3", "p4")
    terms = {tag: _parse_child(calibration, tag, default="0").item() for tag in tags}
    fy, cx, cy = terms["f"] or terms["fy"], terms["cx"], terms["cy"]
    if not calibrations:
        nominal = _parse_properties(sensor, "property")
        if nominal.get("fixed") not in ("true", "1") or not {"focal_length", "pixel_width"} <= nominal.keys():
            raise UnusableLensError(f"no calibration (sensor {sensor.get('label')!r})")
        fy = float(nominal["focal_length"]) / float(nominal["pixel_width"])
    if cx < width / 4 or cy < height / 4:  # Relative to the centre; early PhotoScan measured from the corner.
        cx, cy = cx + width / 2, cy + height / 2
    # Calibrations with fx and fy have OpenCV's p1 and p2; later ones swap them.
    p1, p2 = (terms["p1"], terms["p2"]) if terms["fx"] else (terms["p2"], terms["p1"])
    fx, skew = terms["fx"] or fy + terms["b1"], terms["b2"] + terms["skew"]
    lens = Lens(width, height, fx, fy, cx, cy, skew, terms["k1"], terms["k2"], terms["k3"], terms["k4"], p1, p2)
    if model != "frame":
        return fit_fisheye(lens)
    return fit_scaled_tangential(lens, terms["p3"], terms["p4"]) if terms["p3"] or terms["p4"] else lens


def _parse_similarity(parent: Element) -> _Similarity | None:
    transform = parent.find("transform")
    if transform is None or (len(transform) == 0 and not (transform.text or "").strip()):
        return None
    if len(transform) == 0:
        matrix = _parse_child(parent, "transform", 4, 4)
        scale = float(np.cbrt(np.linalg.det(matrix[:3, :3])))
        return matrix[:3, :3] / scale, scale, matrix[:3, 3]
    if (scale := _parse_child(transform, "scale", default="1").item()) <= 0:
        raise ValueError("the chunk's <scale> is not positive")
    rotation = _parse_child(transform, "rotation", 3, 3, default="1 0 0 0 1 0 0 0 1")
    return rotation, scale, _parse_child(transform, "translation", 3, default="0 0 0")


def _select_components(chunk: Element, cameras: list[Element]) -> dict[str | None, _Similarity | None]:
    """The similarity of each component that shares the main component's coordinates, by ID."""
    camera_counts = Counter(camera.get("component_id") for camera in cameras)
    declared = {element.get("id"): _parse_similarity(element) for element in chunk.findall("components/component")}
    main_id = next((element.get("active_id") for element in chunk.findall("components")), None)
    if main_id is None or main_id not in camera_counts:
        main_id = camera_counts.most_common(1)[0][0]
    similarities = {key: declared.get(key) for key in camera_counts}
    for key in {main_id, None} & camera_counts.keys():
        similarities[key] = similarities[key] or _parse_similarity(chunk)
    if ecef_ids := [key for key, value in similarities.items() if value and records.is_geocentric(value[2][None])]:
        return {key: similarities[key] for key in ecef_ids}
    # Without surveyed positions, each component has its own frame.
    is_surveyed = similarities[main_id] and chunk.find(".//reference[@x]") is not None
    return {key: value for key, value in similarities.items() if key == main_id or (value and is_surveyed)}


def _parse_chunk_crs(chunk: Element, tag: str, path: Path) -> CRS | None:
    return parse_crs(wkt, path) if (wkt := chunk.findtext(tag, "").strip()) else None


def _parse_positions(chunk: Element, elements: list[Element], tag: str, path: Path) -> list[Position | None]:
    """The surveyed positions of camera or marker `elements`, which may have a CRS other than the chunk's."""
    crs = _parse_chunk_crs(chunk, f"{tag}_reference", path)
    crs, settings = crs and add_ellipsoidal_axis(crs), _parse_properties(chunk, "settings/property")
    default_sigma, default_z_sigma = settings.get(f"accuracy_{tag}s"), settings.get(f"accuracy_{tag}s_z")

    def parse_position(element: Element) -> Position | None:
        reference = element.find("reference[@x][@y][@z]")
        # A camera's disabled position took no part in the alignment, often because it is wrong.
        if reference is None or (tag == "camera" and not all(map(_is_enabled, element.findall("reference")))):
            return None
        xy_sigma = reference.get("sxy") or reference.get("sxyz") or default_sigma
        z_sigma = reference.get("sz") or reference.get("sxyz") or default_z_sigma or default_sigma
        sigmas = [reference.get("sx") or xy_sigma, reference.get("sy") or xy_sigma, z_sigma]
        xyz = to_array([reference.get(axis) for axis in "xyz"], 3)
        return Position(xyz, crs, to_array(sigmas, 3) if all(sigmas) else None)

    return list(map(parse_position, elements))


def _resolve_photo_names(chunk: Element, frame: Element, cameras: list[Element]) -> list[str]:
    """Labels, unless they repeat or differ from the file's name: then the photo's path, or the group's label."""
    paths = {c.get("camera_id"): photo.get("path") for c in frame.iter("camera") for photo in c.findall("photo")}
    groups = {c: group.get("label") for group in chunk.findall("cameras//group") for c in group.findall("camera")}
    label_counts, names = Counter(camera.get("label") for camera in cameras), []
    for camera in cameras:
        label, path = camera.get("label", ""), paths.get(camera.get("id"))
        if path and (label_counts[label] > 1 or not NameIndex([path]).find_matches(label)):
            names.append(path)
        else:
            names.append(f"{groups[camera]}/{label}" if label_counts[label] > 1 and groups.get(camera) else label)
    return names


def _parse_markers(chunk: Element, frame: Element, cameras: list[Element], path: Path) -> list[MarkerRecord]:
    photo_indices = {camera.get("id"): index for index, camera in enumerate(cameras)}
    locations = {marker.get("marker_id"): marker.findall("location") for marker in frame.findall("markers/marker")}
    # Other types are fiducial marks and the corners of shapes.
    elements = [marker for marker in chunk.findall("markers//marker") if marker.get("type", "regular") == "regular"]
    markers = []
    for marker, position in zip(elements, _parse_positions(chunk, elements, "marker", path), strict=True):
        observations = tuple(
            Observation(photo_indices[pixel.get("camera_id")], *to_array([pixel.get("x"), pixel.get("y")], 2).tolist())
            for pixel in locations.get(marker.get("id"), [])
            if pixel.get("camera_id") in photo_indices and pixel.get("x") and _is_enabled(pixel, "valid")
        )
        is_check = not all(map(_is_enabled, [marker, *marker.findall("reference")]))
        markers.append(MarkerRecord(marker.get("label", ""), position, is_check, observations))
    return markers


def read_metashape(path: Path) -> CameraFile:
    chunk, frame, notes = _open_chunk(path)
    listed = [camera for camera in chunk.findall("cameras//camera") if camera.get("type") != "keyframe"]
    records.check_photo_count(len(listed), path)
    aligned = [camera for camera in listed if camera.findtext("transform", "").strip()]
    if not (enabled := list(filter(_is_enabled, aligned))):
        raise SurveyError(path, "no enabled camera is aligned", "align the photos in Metashape and export again")
    components = _select_components(chunk, enabled)
    referenced = [camera for camera in enabled if camera.get("component_id") in components]
    omitted = {"not aligned": len(listed) - len(aligned), "disabled": len(aligned) - len(enabled)}
    omitted["in a component that is not referenced"] = len(enabled) - len(referenced)
    notes += [f"{n} {'camera is' if n == 1 else 'cameras are'} left out: {why}." for why, n in omitted.items() if n]
    sensors = {sensor.get("id"): sensor for sensor in chunk.findall("sensors/sensor")}
    if label := next((camera.get("label") for camera in referenced if camera.get("sensor_id") not in sensors), None):
        raise ValueError(f"camera {label!r} has no <sensor>")
    usable, lens_notes = assign_lenses(referenced, lambda camera: sensors[camera.get("sensor_id")], _create_lens, path)
    elements, notes = [camera for camera, _ in usable], notes + lens_notes
    if any(camera.find("rolling_shutter") is not None for camera in elements):
        notes.append("Metashape's rolling-shutter correction is not applied: each photo has one pose.")

    names, cameras = _resolve_photo_names(chunk, frame, elements), []
    positions = _parse_positions(chunk, elements, "camera", path)
    for (camera, lens), name, position in zip(usable, names, positions, strict=True):
        rotation, scale, translation = components[camera.get("component_id")] or (np.eye(3), 1.0, np.zeros(3))
        pose = rotation @ _parse_child(camera, "transform", 4, 4)[:3]
        cameras.append(CameraRecord(name, lens, pose[:, :3], scale * pose[:, 3] + translation, position))

    crs = _parse_chunk_crs(chunk, "reference", path)
    file = CameraFile("Metashape", cameras, Space.MAP, crs, _parse_markers(chunk, frame, elements, path), notes)
    is_local = crs is None or get_plan_crs(crs).is_engineering
    if records.is_geocentric(file.centres):
        file.space, file.crs = Space.GEOCENTRIC, None if is_local else crs
    elif not is_local or not any(components.values()):
        file.space = Space.ARBITRARY
    elif crs is not None:
        file.space = Space.GEOCENTRIC  # A local system's Cartesian space is in metres, whatever its own unit.
    if (similarity := _parse_similarity(chunk)) and (region := chunk.find("region")) is not None:
        rotation, scale, translation = similarity
        file.ground = (scale * rotation @ _parse_child(region, "center", 3) + translation)[None]
    return file
