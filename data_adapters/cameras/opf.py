"""The Open Photogrammetry Format: a project.opf, or its JSON files in one directory."""

from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
from pyproj import CRS

from data_adapters.cameras import records
from data_adapters.cameras.documents import read_json
from data_adapters.cameras.lenses import UnusableLensError, assign_lenses, fit_lens
from data_adapters.cameras.records import CameraFile, CameraRecord, MarkerRecord, Position, Space, to_array
from water_core.arrays import Float64
from water_core.crs import CoordinateSystem, add_ellipsoidal_axis, parse_crs
from water_core.errors import SurveyError
from water_core.lens import Lens
from water_core.survey import Observation

_KINDS = ("calibrated-cameras", "input-cameras", "camera-list", "scene-reference-frame", "input-control-points")
_KIND_BY_FORMAT = {f"application/opf-{kind}+json": kind for kind in _KINDS}


def _read_documents(path: Path) -> dict[str, list[Any]]:
    """The documents by kind, with the calibration to use first. A URI is only ever read as a local path."""
    root = read_json(path)
    if "items" in root:
        resources = [resource for item in root["items"] for resource in item["resources"]]
        paths = [path.parent / unquote(urlsplit(r["uri"]).path) for r in resources if r["format"] in _KIND_BY_FORMAT]
    else:
        paths = [sibling for sibling in sorted(path.parent.glob("*.json")) if sibling != path]
    documents: dict[str, list[Any]] = {kind: [] for kind in _KINDS}
    for document in [root, *map(read_json, paths)]:
        if isinstance(document, dict) and document.get("format") in _KIND_BY_FORMAT:
            documents[_KIND_BY_FORMAT[document["format"]]].append(document)
    if missing_kind := next((kind for kind in _KINDS[:3] if not documents[kind]), None):
        raise SurveyError(path, f"the project has no {missing_kind} file", "export the whole calibrated project")
    if "items" in root:  # A project lists its latest calibration last.
        documents["calibrated-cameras"].reverse()
    return documents


def _create_lens(internals: dict[str, Any], size: list[int]) -> Lens:
    cx, cy = to_array(internals["principal_point_px"], 2).tolist()
    width, height = map(int, size)
    if internals["type"] == "perspective":
        focal_px = float(internals["focal_length_px"])
        k1, k2, k3 = to_array(internals["radial_distortion"], 3).tolist()
        p1, p2 = to_array(internals["tangential_distortion"], 2).tolist()
        return Lens(width, height, focal_px, focal_px, cx, cy, 0.0, k1, k2, k3, p1=p1, p2=p2)
    if internals["type"] != "fisheye":
        raise UnusableLensError(f"a {internals['type']} sensor")
    c, d, e, f = to_array(internals["affine"], 4)

    def project_to_pixel(x: Float64, y: Float64) -> tuple[Float64, Float64]:
        radius = np.hypot(x, y)
        scale = np.polyval(internals["polynomial"][::-1], np.arctan(radius) * 2 / np.pi) / radius
        return cx + scale * (c * x + d * y), cy + scale * (e * x + f * y)

    return fit_lens(width, height, project_to_pixel, "fisheye")


def _parse_rotation(omega_phi_kappa_deg: list[float]) -> Float64:
    (sw, sp, sk), (cw, cp, ck) = (f(np.radians(to_array(omega_phi_kappa_deg, 3))) for f in (np.sin, np.cos))
    about_x, about_y = [[1, 0, 0], [0, cw, -sw], [0, sw, cw]], [[cp, 0, sp], [0, 1, 0], [-sp, 0, cp]]
    return np.array(about_x) @ about_y @ [[ck, -sk, 0], [sk, ck, 0], [0, 0, 1]] @ records.FLIP_Y_Z


def _get_east_first_order(crs: CRS) -> list[int]:
    """OPF lists coordinates in the axis order that their CRS declares."""
    return [1, 0, 2] if [axis.direction for axis in crs.axis_info[:2]] == ["north", "east"] else [0, 1, 2]


def read_opf(path: Path) -> CameraFile:
    documents = _read_documents(path)
    calibration, inputs = documents["calibrated-cameras"][0], documents["input-cameras"]
    records.check_photo_count(len(calibration["cameras"]), path)
    uris = {camera["id"]: camera["uri"] for document in documents["camera-list"] for camera in document["cameras"]}
    sizes = {sensor["id"]: sensor["image_size_px"] for document in inputs for sensor in document["sensors"]}
    captures = {c["id"]: capture for document in inputs for capture in document["captures"] for c in capture["cameras"]}
    internals = {sensor["id"]: sensor["internals"] for sensor in calibration["sensors"]}
    usable, notes = assign_lenses(
        calibration["cameras"], lambda c: c["sensor_id"], lambda key: _create_lens(internals[key], sizes[key]), path
    )
    file = CameraFile("OPF", [], Space.ARBITRARY, notes=notes)
    axes, shift, scale = np.eye(3), np.zeros(3), np.ones(3)
    for frame in documents["scene-reference-frame"][:1]:
        file.space, file.crs = Space.MAP, parse_crs(frame["crs"]["definition"], path)
        if (geoid_height := frame["crs"].get("geoid_height")) is not None:
            file.geoid_height_m = float(geoid_height) * CoordinateSystem(file.crs).height_unit_m
        canonical, order = frame["base_to_canonical"], _get_east_first_order(file.crs)
        axes = np.eye(3)[[1, 0, 2] if canonical["swap_xy"] else [0, 1, 2]][order]
        shift, scale = to_array(canonical["shift"], 3), to_array(canonical["scale"], 3)[order]

    @cache
    def parse_definition(definition: str) -> tuple[CRS | None, list[int], float]:
        system = CoordinateSystem(crs := parse_crs(definition, path))
        return None if crs == file.crs else add_ellipsoidal_axis(crs), _get_east_first_order(crs), system.plan_unit_m

    def parse_position(item: dict[str, Any]) -> Position | None:
        if not (geolocation := item.get("geolocation")):
            return None
        crs, order, unit_m = parse_definition(geolocation["crs"]["definition"])
        xyz, sigmas = (to_array(geolocation[key], 3)[order] for key in ("coordinates", "sigmas"))
        return Position(xyz, crs, sigmas * unit_m)

    for camera, lens in usable:
        name = unquote(urlsplit(uris.get(camera["id"], str(camera["id"]))).path)
        rotation = axes @ _parse_rotation(camera["orientation_deg"])
        centre = axes @ (to_array(camera["position"], 3) - shift) / scale
        file.cameras.append(CameraRecord(name, lens, rotation, centre, parse_position(captures.get(camera["id"], {}))))
    photo_indices = {camera["id"]: index for index, (camera, _) in enumerate(usable)}
    for point in (p for document in documents["input-control-points"] for p in document["gcps"] + document["mtps"]):
        observations = tuple(
            Observation(photo_indices[mark["camera_id"]], *to_array(mark["position_px"], 2).tolist())
            for mark in point["marks"]
            if mark["camera_id"] in photo_indices
        )
        file.markers.append(MarkerRecord(str(point["id"]), parse_position(point), point["is_checkpoint"], observations))
    return file
