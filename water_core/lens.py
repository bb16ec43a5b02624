"""The Brown lens model.

Camera axes are x right, y down, z forward; a direction (x, y) is a vector divided by its z. Pixel coordinates (u, v)
start at the image's top-left corner, so the first pixel's centre is (0.5, 0.5).
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from water_core.arrays import Array, Float64, is_all_true

Window = tuple[int, int, int, int]
"""Part of an image: left, top, width and height, in pixels."""
_FINITE_DIFFERENCE_STEP = 1e-7


@dataclass(frozen=True)
class Lens:
    """One calibration. Lengths are in pixels; p1 and p2 follow OpenCV's convention."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    skew: float = 0.0
    k1: float = 0.0
    k2: float = 0.0
    k3: float = 0.0
    k4: float = 0.0
    p1: float = 0.0
    p2: float = 0.0

    def downscale_intrinsics(self, factor: float) -> Self:
        """For images averaged over `factor` x `factor` blocks, with incomplete blocks cut off."""
        lengths = {name: getattr(self, name) / factor for name in ("fx", "fy", "cx", "cy", "skew")}
        return replace(self, width=int(self.width // factor), height=int(self.height // factor), **lengths)

    def crop_intrinsics(self, window: Window) -> Self:
        left, top, width, height = window
        return replace(self, width=width, height=height, cx=self.cx - left, cy=self.cy - top)

    def resize_intrinsics(self, width: int, height: int) -> Self:
        """For whole images resampled to `width` x `height`."""
        x_scale, y_scale = width / self.width, height / self.height
        lengths = {name: getattr(self, name) * x_scale for name in ("fx", "cx", "skew")}
        return replace(self, width=width, height=height, fy=self.fy * y_scale, cy=self.cy * y_scale, **lengths)

    @cached_property
    def max_valid_radius(self) -> float:
        """The pixel radius, in focal lengths, within which the distortion is monotonic; infinite past the corners.

        A polynomial fitted to a wide lens can turn back inside the image. No direction projects to the pixels beyond.
        """
        radius = np.linspace(0, 6, 1201)
        r2 = radius * radius
        distorted_radius = radius * (1 + r2 * (self.k1 + r2 * (self.k2 + r2 * (self.k3 + r2 * self.k4))))
        is_flat = np.diff(distorted_radius) < 0.15 * np.diff(radius) / (1 + r2[1:])
        if not is_flat.any():
            return math.inf
        first_flat = int(is_flat.argmax())
        limit = distorted_radius[first_flat] - 3 * r2[first_flat] * math.hypot(self.p1, self.p2)
        corner = math.hypot(max(self.cx, self.width - self.cx) / self.fx, max(self.cy, self.height - self.cy) / self.fy)
        return float(limit) if limit < corner else math.inf

    @cached_property
    def max_radius_sq(self) -> float:
        """The largest x² + y² inside the image. Beyond it the polynomial may fold back into the frame."""
        x, y = self.sample_border_directions()
        return float((x * x + y * y).max())

    def get_pixel_radius(self, u: Array, v: Array) -> Array:
        """The distance from the principal point, in focal lengths."""
        return (((u - self.cx) / self.fx) ** 2 + ((v - self.cy) / self.fy) ** 2) ** 0.5

    def sample_border_directions(self) -> tuple[Float64, Float64]:
        """Directions (x, y) through 64 points on the image's border."""
        fractions = np.linspace(0, 1, 16, endpoint=False)
        u = np.concatenate([fractions, np.ones(16), 1 - fractions, np.zeros(16)])
        return unproject_pixel(self, u * self.width, np.roll(u, 16) * self.height)


def gather_lenses(lenses: Sequence[Lens], lens_indices: Array) -> Lens:
    """A batch of lenses: each term is an array shaped like `lens_indices`, unless they all select one lens."""
    if len(lenses) == 1:
        return lenses[0]
    used_indices, inverse = np.unique(lens_indices, return_inverse=True)
    if len(used_indices) <= 1:
        return lenses[used_indices.max(initial=0)]
    return _LensBatch([lenses[index] for index in used_indices], inverse)


class _LensBatch(Lens):
    def __init__(self, lenses: Sequence[Lens], lens_indices: Array) -> None:
        super().__init__(*np.array(list(map(astuple, lenses))).T[:, lens_indices])
        self._lenses, self._lens_indices = lenses, lens_indices

    @cached_property
    def max_valid_radius(self) -> Array:
        return np.array([lens.max_valid_radius for lens in self._lenses])[self._lens_indices]

    @cached_property
    def max_radius_sq(self) -> Array:
        return np.array([lens.max_radius_sq for lens in self._lenses])[self._lens_indices]


def project_direction(lens: Lens, x: Array, y: Array) -> tuple[Array, Array]:
    """The pixel (u, v) of a direction. Arithmetic only, for NumPy, torch and numba."""
    r2 = x * x + y * y
    radial = 1 + r2 * (lens.k1 + r2 * (lens.k2 + r2 * (lens.k3 + r2 * lens.k4)))
    xd = x * radial + 2 * lens.p1 * x * y + lens.p2 * (r2 + 2 * x * x)
    yd = y * radial + 2 * lens.p2 * x * y + lens.p1 * (r2 + 2 * y * y)
    return lens.cx + lens.fx * xd + lens.skew * yd, lens.cy + lens.fy * yd


def unproject_pixel(lens: Lens, u: Array, v: Array) -> tuple[Array, Array]:
    """The direction (x, y) of a float64 pixel, by Newton's method. Arithmetic only, for NumPy, torch and numba.

    A pixel beyond `max_valid_radius` gets the nearest direction within it.
    """
    x, y = (u - lens.cx) / lens.fx, (v - lens.cy) / lens.fy
    if not is_all_true(lens.max_valid_radius == math.inf):
        excess = (x * x + y * y) ** 0.5 / lens.max_valid_radius - 1
        scale = 1 / (1 + excess * (excess > 0))
        x, y = x * scale, y * scale
        u, v = lens.cx + lens.fx * x, lens.cy + lens.fy * y
    for _ in range(20):
        u0, v0 = project_direction(lens, x, y)
        du, dv = u - u0, v - v0
        if is_all_true(abs(du) + abs(dv) < 1e-7):
            break
        ux, vx = project_direction(lens, x + _FINITE_DIFFERENCE_STEP, y)
        uy, vy = project_direction(lens, x, y + _FINITE_DIFFERENCE_STEP)
        ux, vx, uy, vy = ux - u0, vx - v0, uy - u0, vy - v0
        step = _FINITE_DIFFERENCE_STEP / (ux * vy - uy * vx)
        x, y = x + step * (vy * du - uy * dv), y + step * (ux * dv - vx * du)
    return x, y


def compute_pixel_directions(lens: Lens, dtype: type = np.float64) -> Array:
    """Unit vectors through every pixel's centre, in the camera frame: [height, width, 3]."""
    directions: Array = np.ones((lens.height, lens.width, 3), dtype)
    # Bands that fit in the cache are several times faster than the whole image at once.
    for top in range(0, lens.height, 16):
        band = directions[top : top + 16]
        u, v = np.meshgrid(np.arange(lens.width) + 0.5, top + np.arange(len(band)) + 0.5)
        band[..., 0], band[..., 1] = unproject_pixel(lens, u, v)
        band /= np.linalg.norm(band, axis=-1, keepdims=True)
    return directions
