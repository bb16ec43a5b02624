"""A simulated dive as the files that a diver would have, and its truth for scoring."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import av
import numpy as np
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from data_adapters.simulator.dive import Dive, RenderedFrame
from data_adapters.simulator.ray_caster import BOX, CYLINDER, ELLIPSOID
from water_core.arrays import Float64
from water_core.lens import unproject_pixel

_HALF_EXTENT_M = 64.0
_MAX_MATCH_RANGE_M = 12.0
"""Features are seldom matched through more water."""


def get_frame_name(index: int) -> str:
    return f"frame_{index:03d}"


def _format_line(*values: object) -> str:
    return " ".join(map(str, values)) + "\n"


def _sample_sparse_points(dive: Dive, frame: RenderedFrame, count: int, rng: np.random.Generator) -> Float64:
    """Positions and colours [n, 6], with a range error of 0.3 %."""
    usable = np.argwhere((frame.range_m > 0) & (frame.range_m < _MAX_MATCH_RANGE_M) & ~frame.moving)
    rows, columns = rng.choice(usable, min(count, len(usable)), replace=False).T
    x, y = unproject_pixel(dive.lens, columns + 0.5, rows + 0.5)
    depth_m = frame.depth_m[rows, columns] * rng.normal(1, 0.003, len(rows))
    in_camera_m = np.c_[x * depth_m, y * depth_m, depth_m, np.ones(len(rows))]
    return np.c_[in_camera_m @ frame.local_from_camera[:3].T, frame.photo[rows, columns]]


def write_dive(dive: Dive, directory: Path, points: int = 4000) -> Path:
    """Write `images/`, and in `sparse/0/` a COLMAP text model in metres: exact poses, and points without tracks."""
    model, lens, rng = directory / "sparse" / "0", dive.lens, np.random.default_rng([dive.seed, 20])
    model.mkdir(parents=True)
    (directory / "images").mkdir()
    model_name, terms = ("OPENCV", (lens.k1, lens.k2, lens.p1, lens.p2)) if dive.distortion else ("PINHOLE", ())
    camera_line = _format_line(1, model_name, dive.width, dive.height, lens.fx, lens.fy, lens.cx, lens.cy, *terms)
    (model / "cameras.txt").write_text(camera_line)
    images, sparse = [], []
    for index in range(dive.frame_count):
        frame, name = dive.render_frame(index), f"{get_frame_name(index)}.jpg"
        Image.fromarray(frame.photo).save(directory / "images" / name, quality=95, subsampling=0)
        camera_from_local = np.linalg.inv(frame.local_from_camera)
        wxyz = np.roll(Rotation.from_matrix(camera_from_local[:3, :3]).as_quat(), 1)
        images.append(_format_line(index + 1, *wxyz, *camera_from_local[:3, 3], 1, name) + "\n")
        sparse.append(_sample_sparse_points(dive, frame, points // dive.frame_count, rng))
    (model / "images.txt").write_text("".join(images))
    rows = (_format_line(k, *row[:3].round(4), *row[3:].astype(int), 0.5) for k, row in enumerate(np.vstack(sparse), 1))
    (model / "points3D.txt").write_text("".join(rows))
    return directory


def _write_surface(dive: Dive, path: Path) -> None:
    """The terrain as a square grid over ±`_HALF_EXTENT_M`, and the solids as one mesh."""
    nodes_m = np.linspace(-_HALF_EXTENT_M, _HALF_EXTENT_M, 1025)
    height_m = dive.seabed.terrain.sample_heights_m(*map(np.ravel, np.meshgrid(nodes_m, nodes_m))).reshape(1025, -1)
    units = {ELLIPSOID: trimesh.creation.icosphere(4), BOX: trimesh.creation.box([2, 2, 2])}
    units[CYLINDER] = trimesh.creation.cylinder(1, 2, 64)
    mesh: Any = trimesh.util.concatenate(
        trimesh.Trimesh(units[shape].vertices @ np.linalg.inv(matrix).T + centre_m, units[shape].faces, process=False)
        for shape, centre_m, matrix, *_ in zip(*dive.solids, strict=True)
    )
    np.savez(path, height_mm=np.round(height_m * 1000).astype(np.int16), vertices=mesh.vertices, faces=mesh.faces)


def write_dive_truth(dive: Dive, directory: Path, frame_step: int = 8) -> Path:
    """Write `truth.json`, `surface.npz` and, for one frame in `frame_step`, `clear/` and 16-bit `range_mm/`."""
    for name in ("clear", "range_mm"):
        (directory / name).mkdir(parents=True)
    for index in range(0, dive.frame_count, frame_step):
        frame, name = dive.render_frame(index), get_frame_name(index)
        Image.fromarray(frame.clear).save(directory / "clear" / f"{name}.jpg", quality=98, subsampling=0)
        Image.fromarray((frame.range_m * 1000).round().astype(np.uint16)).save(directory / "range_mm" / f"{name}.png")
    _write_surface(dive, directory / "surface.npz")
    truth = {"half_extent": _HALF_EXTENT_M} | (asdict(dive.optics) if dive.optics else {})
    (directory / "truth.json").write_text(json.dumps(truth, indent=1))
    return directory


def write_video(dive: Dive, path: Path, frames_per_s: int = 10) -> Path:
    """H.264, which needs an even width and height."""
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", rate=frames_per_s, options={"crf": "16"})
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = dive.width, dive.height, "yuv420p"
        for index in range(dive.frame_count):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(dive.render_frame(index).photo, "rgb24")))
        video.mux(stream.encode())
    return path
