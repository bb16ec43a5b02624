"""Measures of the overlap between two frames of a sequence."""

import cv2
import numpy as np

from data_adapters.clips.sequences import Frame
from water_core.arrays import Array, Float64
from water_core.camera import project_through_lens
from water_core.lens import unproject_pixel


def compute_overlaps(frame: Frame, world_from_camera: Float64, world_from_others: Float64) -> Float64:
    """The fraction of a frame's valid depths in view from each other pose [n, 4, 4] of its lens; 0 if it has none."""
    lens, depth = frame.lens, frame.depth
    assert lens is not None and depth is not None
    step = max(1, lens.width // 12)
    v, u = (step * indices + step // 2 for indices in np.nonzero(depth[step // 2 :: step, step // 2 :: step]))
    (x, y), z = unproject_pixel(lens, u + 0.5, v + 0.5), depth[v, u]
    others_from_camera = np.linalg.solve(world_from_others, world_from_camera[None])
    x, y, z, _ = (others_from_camera @ [x * z, y * z, z, np.ones(len(z))]).transpose(1, 0, 2)
    return project_through_lens(lens, (x, y, z), 0)[2].sum(1) / max(len(u), 1)


def estimate_image_shift(first: Array, second: Array) -> float:
    """The median optical flow between two small images, in frame widths; 1 if the flow is unreliable."""
    first, second = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (first, second))
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(first, second, None)  # type: ignore[call-overload]
    u, v = np.meshgrid(*(np.arange(side, dtype=np.float32) for side in first.shape[::-1]))
    warped = cv2.remap(second, u + flow[..., 0], v + flow[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    # The veiling light's gradient correlates between any two frames, so the flow is checked on high-passed images.
    a, b = (grey - cv2.GaussianBlur(grey.astype(np.float32), (0, 0), 3) for grey in (first, warped))
    is_reliable = (a * b).sum() > 0.6 * np.sqrt((a * a).sum() * (b * b).sum())
    return float(np.median(np.linalg.norm(flow, axis=-1))) / first.shape[1] if is_reliable else 1.0
