"""One simulated flight in every camera format, written with PROJ, OpenCV and pycolmap and none of the readers' code.

The truth is in an east-north-up frame, 200 km from the meridian of a southern UTM zone, where grid north is 0.7° off.
"""

import json
import zipfile

import cv2
import numpy as np
import pycolmap
from PIL import ExifTags, Image
from pyproj import CRS, Proj, Transformer
from scipy.spatial.transform import Rotation

from data_adapters.cameras.formats import open_cameras
from data_adapters.simulator.flight import Flight
from water_core.lens import unproject_pixel

UTM = CRS.from_epsg(32755)
OFFSET = np.array([702_340.0, 7_765_430.0, 0.0])
LON, LAT = Transformer.from_crs(UTM, 4326, always_xy=True).transform(*OFFSET[:2])
WATER_HEIGHT = 57.5
POSES = Flight(lines=3, photos_per_line=3).compute_poses()
NAMES = [f"DJI_{index:04d}.JPG" for index in range(len(POSES))]
WIDTH, HEIGHT, FOCAL, CX, CY = 480, 360, 370.0, 243.1, 177.6
K1, K2, P1, P2, K3 = DISTORTION = -0.06, 0.02, 8e-4, -5e-4, 0.004
TARGETS = np.array([[-3.0, -2, 0], [3, -2.5, 0], [2.5, 3, 0], [-3, 2, 0], [0, 0, 0]])
FLIP = np.diag([1.0, -1, -1])
ROTATION, SCALE, TRANSLATION = Rotation.random(random_state=3).as_matrix(), 3.7, np.array([4.0, -2, 1])
"""From the arbitrary frame to east, north, up."""

_TOPOCENTRIC = Transformer.from_pipeline(
    f"+proj=topocentric +ellps=WGS84 +lon_0={LON} +lat_0={LAT} +h_0={WATER_HEIGHT}"
)


def to_geocentric(enu):
    return np.stack(_TOPOCENTRIC.transform(*np.transpose(enu), direction="INVERSE"), -1)


def to_crs(enu, crs=UTM):
    """With ellipsoidal heights in metres."""
    transformer = Transformer.from_crs(4978, CRS(crs).to_3d(), always_xy=True)
    return np.stack(transformer.transform(*to_geocentric(enu).T), -1)


GEOCENTRIC_FROM_ENU = (to_geocentric(1e4 * np.eye(3)) - to_geocentric(np.zeros(3))).T / 1e4
GRID_FROM_ENU = Rotation.from_euler("z", Proj(UTM).get_factors(LON, LAT).meridian_convergence, True).as_matrix()


def project_with_opencv(pose, enu):
    """OpenCV's projection, whose result does not depend on the pixel origin."""
    matrix = np.array([[FOCAL, 0, CX], [0, FOCAL, CY], [0, 0, 1]])
    in_camera = (enu - pose[:3, 3]) @ pose[:3, :3]
    return cv2.projectPoints(in_camera, np.zeros(3), np.zeros(3), matrix, np.array(DISTORTION))[0][:, 0]


def list_observations(target):
    observations = [(index, *project_with_opencv(pose, target[None])[0]) for index, pose in enumerate(POSES)]
    return [(index, u, v) for index, u, v in observations if 0 < u < WIDTH and 0 < v < HEIGHT]


def compute_max_ray_error_m(survey, truth=to_crs):
    """The largest error of a camera's centre, or of its ray at a true ground point."""
    assert len(survey.photos) == len(POSES)
    errors_m = []
    for photo, pose in zip(survey.photos, POSES, strict=True):
        ground = (
            pose[:3, 3] + 18 * np.array([[-0.6, -0.45, 1], [0.6, -0.4, 1], [0.55, 0.45, 1], [0, 0, 1]]) @ pose[:3, :3].T
        )
        x, y = unproject_pixel(survey.lenses[photo.lens_index], *project_with_opencv(pose, ground).T)
        ray_points = photo.local_from_camera @ np.stack([18 * x, 18 * y, np.full(4, 18), np.ones(4)])
        actual = survey.frames.to_crs(np.vstack([photo.local_from_camera[:3, 3], ray_points[:3].T]))
        errors_m.append(np.linalg.norm(actual - truth(np.vstack([pose[:3, 3], ground])), axis=1))
    return np.max(errors_m)


def _to_arbitrary_frame(pose):
    return np.vstack(
        [np.column_stack([ROTATION.T @ pose[:3, :3], ROTATION.T @ (pose[:3, 3] - TRANSLATION) / SCALE]), pose[3]]
    )


def _to_grid_pose(pose):
    return GRID_FROM_ENU @ pose[:3, :3], to_crs(pose[:3, 3]) - OFFSET


def _format_numbers(values):
    return " ".join(map(repr, np.ravel(values).tolist()))


def _write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1, default=lambda array: array.tolist()))
    return path


def write_photos(directory, gnss=True):
    (directory / "images").mkdir(parents=True, exist_ok=True)
    for name, (lon, lat, height) in zip(NAMES, to_crs(POSES[:, :3, 3], 4326), strict=True):
        exif = Image.Exif()
        lat, lon = ((int(a), int(a * 60 % 60), round(a * 3600 % 60, 6)) for a in (-lat, lon))
        if gnss:
            exif[ExifTags.IFD.GPSInfo] = {1: "S", 2: lat, 3: "E", 4: lon, 6: round(height, 4)}
        Image.new("RGB", (WIDTH, HEIGHT)).save(directory / "images" / name, exif=exif)


def write_gcp_list(directory):
    lines = ["WGS84 UTM 55S"]
    for index, target in enumerate(TARGETS):
        lines += [
            f"{_format_numbers(to_crs(target))} {u - 0.5} {v - 0.5} {NAMES[i]} gcp{index}"
            for i, u, v in list_observations(target)
        ]
    (directory / "gcp_list.txt").write_text("\n".join(lines))
    return directory / "gcp_list.txt"


CALIBRATION = (
    f"<f>{FOCAL}</f><cx>{CX - WIDTH / 2}</cx><cy>{CY - HEIGHT / 2}</cy>"
    f"<k1>{K1}</k1><k2>{K2}</k2><k3>{K3}</k3><p1>{P2}</p1><p2>{P1}</p2>"
)
TRANSFORM = (
    f"<transform><rotation>{_format_numbers(GEOCENTRIC_FROM_ENU @ ROTATION)}</rotation>"
    f"<translation>{_format_numbers(to_geocentric(TRANSLATION))}</translation><scale>{SCALE}</scale></transform>"
)


def format_marker_observations():
    return "<markers>{}</markers>".format("".join(
        f'<marker marker_id="{index}">'
        + "".join(f'<location camera_id="{i}" pinned="true" x="{u}" y="{v}"/>' for i, u, v in list_observations(target))
        + "</marker>"
        for index, target in enumerate(TARGETS)
    ))  # fmt: skip


def format_chunk(
    crs=UTM, cameras=to_crs, markers=to_crs, frame=None, calibration=CALIBRATION, transform=TRANSFORM, extra_xml=""
):
    """`cameras` and `markers` give the surveyed coordinates of a true point, or are None."""

    def format_reference(surveyed, enu):
        return '<reference x="{}" y="{}" z="{}" enabled="true"/>'.format(*surveyed(enu)) if surveyed else ""

    size = f'<resolution width="{WIDTH}" height="{HEIGHT}"/>'
    cameras_xml = "\n".join(
        f'<camera id="{index}" sensor_id="0" label="{name[:-4]}">'
        f"<transform>{_format_numbers(_to_arbitrary_frame(pose))}</transform>"
        f"{format_reference(cameras, pose[:3, 3])}</camera>"
        for index, (name, pose) in enumerate(zip(NAMES, POSES, strict=True))
    )
    markers_xml = "\n".join(
        f'<marker id="{n}" label="t{n}">{format_reference(markers, t)}</marker>' for n, t in enumerate(TARGETS)
    )
    frame = f'<frame id="0">{format_marker_observations()}</frame>' if frame is None else frame
    wkt = crs if isinstance(crs, str) else crs.to_wkt("WKT1_GDAL")
    return f"""<chunk label="Chunk 1"><sensors><sensor id="0" label="camera" type="frame">{size}
<calibration type="frame" class="initial">{size}<f>400</f></calibration>
<calibration type="frame" class="adjusted">{size}{calibration}</calibration></sensor></sensors>
<cameras>{cameras_xml}</cameras><markers>{markers_xml}</markers><frames>{frame}</frames>
{transform}<reference>{wkt}</reference>{extra_xml}</chunk>"""


def write_metashape(directory, edit=str, **options):
    (directory / "cameras.xml").write_text(edit(f'<document version="2.0.0">{format_chunk(**options)}</document>'))
    return directory / "cameras.xml"


def write_photoscan(directory):
    calibration = f"<fx>{FOCAL}</fx><fy>{FOCAL}</fy><cx>{CX}</cx><cy>{CY}</cy><k1>{K1}</k1><k2>{K2}</k2><k3>{K3}</k3>"
    matrix = np.vstack(
        [np.column_stack([SCALE * GEOCENTRIC_FROM_ENU @ ROTATION, to_geocentric(TRANSLATION)]), [0, 0, 0, 1]]
    )
    old_chunk = format_chunk(
        calibration=f"{calibration}<p1>{P1}</p1><p2>{P2}</p2>",
        transform=f"<transform>{_format_numbers(matrix)}</transform>",
    )
    return _write_zip(directory / "old.psz", f'<document version="0.9.1"><chunks>{old_chunk}</chunks></document>')


def _write_zip(path, xml):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("doc.xml", xml)
    return path


def write_metashape_project(directory):
    chunks = '<chunks active_id="1"><chunk id="0" path="0/chunk.zip"/><chunk id="1" path="1/chunk.zip"/></chunks>'
    _write_zip(directory / "site.files/project.zip", f"<document>{chunks}</document>")
    _write_zip(directory / "site.files/1/chunk.zip", format_chunk(frame='<frame id="0" path="0/frame.zip"/>'))
    _write_zip(directory / "site.files/1/0/frame.zip", f"<frame>{format_marker_observations()}</frame>")
    (directory / "site.psx").write_text('<document version="1.2.0" path="{projectname}.files/project.zip"/>')
    return directory / "site.psx"


def write_colmap_text(directory, poses=None, camera=None):
    model = directory / "sparse" / "0"
    model.mkdir(parents=True)
    camera = camera or f"FULL_OPENCV {WIDTH} {HEIGHT} {_format_numbers([FOCAL, FOCAL, CX, CY, *DISTORTION, 0, 0, 0])}"
    (model / "cameras.txt").write_text(f"# Camera list\n1 {camera}\n")
    lines = []
    for index, (name, pose) in enumerate(
        zip(NAMES, map(_to_arbitrary_frame, POSES) if poses is None else poses, strict=True)
    ):
        inverse = np.linalg.inv(pose)
        wxyz = np.roll(Rotation.from_matrix(inverse[:3, :3]).as_quat(), 1)
        lines.append(f"{index + 1} {_format_numbers(wxyz)} {_format_numbers(inverse[:3, 3])} 1 {name}\n\n")
    (model / "images.txt").write_text("".join(lines))
    (model / "points3D.txt").write_text("")
    return model / "images.txt"


def write_colmap_with_exif(directory):
    write_photos(directory)
    return write_colmap_text(directory)


def write_colmap_binary_with_control(directory):
    write_photos(directory, gnss=False)
    write_gcp_list(directory)
    model = write_colmap_text(directory).parent
    pycolmap.Reconstruction(model).write_binary(model)
    for text in model.glob("*.txt"):
        text.unlink()
    return model / "images.bin"


def write_colmap_rig(directory):
    """The second photo is taken by a second camera, fixed to the first."""
    write_photos(directory)
    model = write_colmap_text(directory).parent
    line = (model / "cameras.txt").read_text().splitlines()[1]
    (model / "cameras.txt").write_text(f"{line}\n2{line[1:]}\n")
    rows = [row.split() for row in (model / "images.txt").read_text().split("\n\n")[:-1]]
    rows[1][8] = "2"
    (model / "images.txt").write_text("".join(" ".join(row) + "\n\n" for row in rows))
    second = np.linalg.inv(_to_arbitrary_frame(POSES[1])) @ _to_arbitrary_frame(POSES[0])
    relative = _format_numbers([*np.roll(Rotation.from_matrix(second[:3, :3]).as_quat(), 1), *second[:3, 3]])
    (model / "rigs.txt").write_text(f"1 2 CAMERA 1 CAMERA 2 1 {relative}\n")
    frames = [f"1 1 {' '.join(rows[0][1:8])} 2 CAMERA 1 1 CAMERA 2 2"]
    frames += [f"{row[0]} 1 {' '.join(row[1:8])} 1 CAMERA 1 {row[0]}" for row in rows[2:]]
    (model / "frames.txt").write_text("\n".join(frames) + "\n")
    return model / "rigs.txt"


_ODM_CAMERA = {
    "projection_type": "brown", "width": WIDTH, "height": HEIGHT, "focal_x": FOCAL / WIDTH, "focal_y": FOCAL / WIDTH,
    "c_x": CX / WIDTH - 0.5, "c_y": (CY - HEIGHT / 2) / WIDTH, "k1": K1, "k2": K2, "k3": K3, "p1": P1, "p2": P2,
}  # fmt: skip


def _write_opensfm(path, poses, altitude):
    shots = {
        name: {"camera": "v2 a", "rotation": Rotation.from_matrix(r.T).as_rotvec(), "translation": -r.T @ centre}
        for name, (r, centre) in zip(NAMES, poses, strict=True)
    }
    reference = {"longitude": LON, "latitude": LAT, "altitude": altitude}
    return _write_json(
        path, [{"cameras": {"v2 a": _ODM_CAMERA}, "shots": shots, "points": {}, "reference_lla": reference}]
    )


def write_odm(directory):
    return _write_opensfm(directory / "opensfm/reconstruction.json", map(_to_grid_pose, POSES), 0)


def write_odm_topocentric(directory):
    poses = [(pose[:3, :3], pose[:3, 3]) for pose in POSES]
    return _write_opensfm(directory / "opensfm/reconstruction.topocentric.json", poses, WATER_HEIGHT)


def write_webodm(directory):
    _write_json(directory / "cameras.json", {"a": _ODM_CAMERA})
    features = []
    for name, pose in zip(NAMES, POSES, strict=True):
        rotation, centre = _to_grid_pose(pose)
        shot = {"filename": name, "camera": "v2 a", "translation": centre + OFFSET}
        shot["rotation"] = Rotation.from_matrix(rotation.T).as_rotvec()
        features.append({"properties": shot, "geometry": {"coordinates": to_crs(pose[:3, 3], 4326)}})
    return _write_json(directory / "odm_report/shots.geojson", {"type": "FeatureCollection", "features": features})


def write_pix4d(directory):
    params = directory / "1_initial" / "params"
    params.mkdir(parents=True)
    lines = ["fileName imageWidth imageHeight", "camera matrix K [3x3]", "camera model m = K [R|-Rt] X", ""]
    for name, (rotation, centre) in zip(NAMES, map(_to_grid_pose, POSES), strict=True):
        rows = [[FOCAL, 0, CX], [0, FOCAL, CY], [0, 0, 1], [K1, K2, K3], [P1, P2], centre, *rotation.T]
        lines += [f"{name} {WIDTH} {HEIGHT}", *map(_format_numbers, rows)]
    (params / "site_offset.xyz").write_text(_format_numbers(OFFSET))
    (params / "site_wkt.prj").write_text(UTM.to_wkt("WKT1_GDAL"))
    (params / "site_calibrated_camera_parameters.txt").write_text("\n".join(lines))
    return params / "site_calibrated_camera_parameters.txt"


def write_opf(directory, crs="EPSG:32755", swap_xy=False):
    internals = {"type": "perspective", "principal_point_px": [CX, CY], "focal_length_px": FOCAL}
    internals |= {"radial_distortion": [K1, K2, K3], "tangential_distortion": [P1, P2]}
    cameras = [
        {
            "id": n,
            "sensor_id": 7,
            "position": c,
            "orientation_deg": Rotation.from_matrix(r @ FLIP).as_euler("XYZ", True),
        }
        for n, (r, c) in enumerate(map(_to_grid_pose, POSES))
    ]
    points = [
        {
            "id": f"t{index}",
            "is_checkpoint": index == 0,
            "geolocation": {"crs": {"definition": "EPSG:4326"}, "coordinates": [lat, lon, h], "sigmas": [1, 2, 3]},
            "marks": [{"camera_id": i, "position_px": [u, v]} for i, u, v in list_observations(TARGETS[index])],
        }
        for index, (lon, lat, h) in enumerate(to_crs(TARGETS, 4326))
    ]
    canonical = {"shift": -OFFSET, "scale": [1, 1, 1], "swap_xy": swap_xy}
    parts = {
        "camera-list": {"cameras": [{"id": n, "uri": f"file:///c:/my%20site/{name}"} for n, name in enumerate(NAMES)]},
        "input-cameras": {"sensors": [{"id": 7, "image_size_px": [WIDTH, HEIGHT]}], "captures": []},
        "calibrated-cameras": {"sensors": [{"id": 7, "internals": internals}], "cameras": cameras},
        "scene-reference-frame": {"crs": {"definition": crs}, "base_to_canonical": canonical},
        "input-control-points": {"gcps": points, "mtps": []},
    }
    items = []
    for part, content in parts.items():
        _write_json(directory / "opf files" / f"{part}.json", {"format": f"application/opf-{part}+json", **content})
        items.append({"resources": [{"uri": f"opf%20files/{part}.json", "format": f"application/opf-{part}+json"}]})
    return _write_json(directory / "project.opf", {"format": "application/opf-project+json", "items": items})


def write_nerfstudio(directory):
    write_photos(directory)
    applied = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
    frames = [
        {
            "file_path": f"images/{name}",
            "transform_matrix": applied @ _to_arbitrary_frame(pose) @ np.diag([1, -1, -1, 1]),
        }
        for name, pose in zip(NAMES, POSES, strict=True)
    ]
    lens = {"w": WIDTH, "h": HEIGHT, "fl_x": FOCAL, "fl_y": FOCAL, "cx": CX, "cy": CY, "camera_model": "OPENCV"}
    lens |= {"k1": K1, "k2": K2, "k3": K3, "p1": P1, "p2": P2}
    return _write_json(directory / "transforms.json", {**lens, "applied_transform": applied[:3], "frames": frames})


def write_npz(directory, name="data.npz", selection=slice(None)):
    """In east, north, up, as the authors' dataset is in a local system."""
    scene_rotation, centre, unit = Rotation.random(random_state=4).as_matrix(), np.array([1.0, 2, -1]), 2.5
    poses = np.array([_to_arbitrary_frame(pose) for pose in POSES])[selection]
    to_world = np.concatenate(
        [scene_rotation @ poses[:, :3, :3] @ FLIP, (scene_rotation @ poses[:, :3, 3:] - centre[:, None]) / unit], 2
    )
    lens = {"fx": FOCAL, "fy": FOCAL, "cx": CX, "cy": CY, "width": WIDTH, "height": HEIGHT, "camera_type": 1}
    cameras = {key: np.full(len(poses), value, np.float32) for key, value in lens.items()}
    cameras |= {
        "distortion_params": np.float32([[K1, K2, K3, 0, P1, P2]] * len(poses)),
        "camera_to_worlds": np.float32(to_world),
    }
    normal = scene_rotation @ ROTATION.T @ [0, 0, 1]
    on_water = (scene_rotation @ ROTATION.T @ -TRANSLATION / SCALE - centre) / unit
    np.savez(
        directory / name,
        image_filenames=np.array([f"images/{name}" for name in NAMES])[selection],
        cameras=cameras,
        metadata={"water_surface": {"plane_model": {"normal": normal.tolist(), "d": -normal @ on_water}}},
        marker_positions=on_water[None],
        applied_scale=np.float32(SCALE),
        normalization_scale=np.float32(unit),
        normalization_center=centre,
        normalization_rotation=scene_rotation,
        chunk_rotation=ROTATION,
        chunk_translation=TRANSLATION + np.zeros(3),
    )
    return directory / name


def read_cameras(path):
    return open_cameras(path).survey
