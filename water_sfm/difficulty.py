"""MIMIR-UW's two measures of footage (Álvarez-Tuñón et al. 2023): image texture and motion diversity."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from water_core.arrays import Array, Float64

_MIN_MOTION = 1e-7  # Anything smaller is rounding error, which is isotropic.


@dataclass(frozen=True)
class MotionDiversity:
    """0 for motion along or about fewer than three axes, and 1 for motion spread evenly over all three."""

    overall: float
    translation: float
    rotation: float


def compute_delentropy(image: Array) -> float:
    """Half the joint entropy of an 8-bit RGB image's Sobel gradients, in bits, with one bin for each integer value."""
    grey = np.rint(image[..., :3] @ np.array([0.299, 0.587, 0.114], np.float32)).astype(np.int32)
    gradient_x, gradient_y = grey[:, 2:] - grey[:, :-2], grey[2:] - grey[:-2]
    gradient_x = gradient_x[:-2] + 2 * gradient_x[1:-1] + gradient_x[2:]
    gradient_y = gradient_y[:, :-2] + 2 * gradient_y[:, 1:-1] + gradient_y[:, 2:]
    probabilities = np.unique(gradient_x * 2048 + gradient_y, return_counts=True)[1] / max(gradient_x.size, 1)
    return float(probabilities @ np.log2(1 / probabilities)) / 2


def compute_relative_motions(world_from_cameras: Float64) -> tuple[Float64, Float64]:
    """From each pose [n, 4, 4] to the next, in the camera's own frame: translations and rotation vectors [n - 1, 3]."""
    relative = np.linalg.solve(world_from_cameras[:-1], world_from_cameras[1:])
    return relative[:, :3, 3], Rotation.from_matrix(relative[:, :3, :3]).as_rotvec()


def _compute_isotropy(vectors: Float64) -> float:
    first, second, third = np.linalg.svd(np.vstack([vectors, np.zeros((2, 3))]), compute_uv=False)
    return float(np.sqrt(second * third) / first) if first > _MIN_MOTION else 0.0


def compute_motion_diversity(world_from_cameras: Float64) -> MotionDiversity:
    """Of one camera's poses [n, 4, 4] in order, two or more."""
    translation, rotation = map(_compute_isotropy, compute_relative_motions(world_from_cameras))
    return MotionDiversity((translation + rotation) / 2, translation, rotation)
