"""A simulated dive in the layouts of public data sets, written from their descriptions without the readers' code."""

import json

import numpy as np
import OpenEXR
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks.simulation.dive_files import get_frame_name, write_dive

START_NS, FRAME_NS = 1659515229735163904, 42_000_001
FISH, SEA_FLOOR = (115, 176, 195), (153, 108, 6)
"""AirSim's colours for IDs 7 and 1."""


def write_exr(path, inverse_depth):
    OpenEXR.File({"compression": OpenEXR.ZIP_COMPRESSION}, {"Y": inverse_depth.astype(np.float16)}).write(str(path))


def write_track(dive, directory, cameras=1, constant=(), sensors="auv0"):
    """Every camera shows the same frames. Those in `constant` get the archive's faulty depth maps."""
    track, frames = directory / sensors, [dive.render_frame(index) for index in range(dive.frame_count)]
    times = [START_NS + FRAME_NS * index for index in range(dive.frame_count)]
    mount, lens = np.eye(4), dive.lens
    mount[:3, :3], mount[:3, 3] = Rotation.from_euler("y", -15, degrees=True).as_matrix(), (0.45, -0.06, 0)
    sensor = {
        "T_BS": mount.tolist(),
        "resolution": [lens.width, lens.height],
        "intrinsics": [[lens.fx, 0, lens.cx], [0, lens.fy, lens.cy], [0, 0, 1]],
        "distortion_coefficients": [0.0] * 5,
    }
    for camera in range(cameras):
        for kind, suffix in ("rgb", "png"), ("depth", "exr"), ("segmentation", "png"):
            (files := track / kind / f"cam{camera}" / "data").mkdir(parents=True)
            (files.parent / "sensor.yaml").write_text(json.dumps(sensor, indent=4))
            rows = [f"{time},{time}.{suffix}\n" for time in sorted(times + times[::3])]
            (files.parent / "data.csv").write_text("timestamp,filename\n" + "".join(rows))
            for index, (time, frame) in enumerate(zip(times, frames, strict=True)):
                if kind == "depth":
                    # The sky lies as far off as a half float reaches.
                    inverse = 1 / np.where(frame.depth_m > 0, frame.depth_m, 65504)
                    write_exr(files / f"{time}.exr", inverse * 0 + 1 if index in constant else inverse)
                else:
                    labels = np.where(frame.moving[..., None], FISH, SEA_FLOOR).astype(np.uint8)
                    Image.fromarray(frame.photo if kind == "rgb" else labels).save(files / f"{time}.png")
    rows = ["timestamp,t_0_kf_X,t_0_kf_Y,t_0_kf_Z,q_0_kf_w,q_0_kf_x,q_0_kf_y,q_0_kf_z"]
    for time, pose in zip(times, dive.poses, strict=True):
        right, down, forward, position = (np.array([north, east, -up]) for east, north, up in pose[:3].T)
        rotation = np.column_stack([forward, right, down]) @ mount[:3, :3].T
        x, y, z, w = Rotation.from_matrix(rotation).as_quat()
        rows.append(",".join(map(str, (time, *(position - rotation @ mount[:3, 3]), w, x, y, z))))
    (track / "pose_groundtruth").mkdir()
    (track / "pose_groundtruth/data.csv").write_text("\n".join(rows) + "\n")
    (directory / "segmentation.json").write_text(json.dumps({"Landscape": 1, "Rock": 3, "Fish": 7}))
    return directory


def write_water3d(dive, directory):
    write_dive(dive, directory)
    (maps := directory / "output/stereo/depth_maps").mkdir(parents=True)
    (directory / "sparse/0").rename(directory / "output/sparse")
    (directory / "sparse").rmdir()
    for index in range(dive.frame_count):
        content = f"{dive.width}&{dive.height}&1&".encode() + dive.render_frame(index).depth_m.astype("<f4").tobytes()
        (maps / f"{get_frame_name(index)}.jpg.geometric.bin").write_bytes(content)
    return directory


def write_rgbd(dive, directory, image="imgs/{}.tiff", depth="depth/{}_SeaErra_abs_depth.tif"):
    """By default as FLSea has it. The names' numbers are not padded."""
    for index in range(dive.frame_count):
        frame, files = dive.render_frame(index), [directory / pattern.format(index + 5) for pattern in (image, depth)]
        millimetres = (frame.depth_m * 1000).round().astype(np.uint16)
        depth_map = millimetres if depth.endswith("png") else np.where(frame.depth_m > 0, frame.depth_m, np.nan)
        for file, pixels in zip(files, (frame.photo, depth_map), strict=True):
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(file)
    return directory
