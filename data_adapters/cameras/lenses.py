"""Fitting the Brown model to other lens models."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from water_core.arrays import Array, Float64
from water_core.errors import SurveyError
from water_core.lens import Lens, project_direction

DISTORTION_TERMS = ("k1", "k2", "k3", "k4", "p1", "p2")
_MAX_ANGLE_RAD = np.radians(70)
_TOLERANCE_PX, _TOLERANCE_OF_DIAGONAL = 0.5, 2e-4


class UnusableLensError(Exception):
    """The message is a noun phrase that completes "the photos have ..."."""


def fit_lens(width: int, height: int, project_to_pixel: Callable[[Float64, Float64], Array], model: str) -> Lens:
    """`project_to_pixel` maps directions (x, y) to pixels (u, v). Refuses a fit beyond the tolerance."""
    from scipy.optimize import least_squares  # Imported lazily: it is slow to load, and seldom needed.

    azimuth, angle = np.meshgrid(np.linspace(0, 2 * np.pi, 120, endpoint=False), np.linspace(1e-3, _MAX_ANGLE_RAD, 240))
    x, y = np.tan(angle) * np.cos(azimuth), np.tan(angle) * np.sin(azimuth)
    with np.errstate(all="ignore"):
        u, v = project_to_pixel(x, y)
    is_monotonic = np.diff(np.hypot(u - u[0], v - v[0]), axis=0, prepend=-1) > 0
    is_inside = np.logical_and.accumulate((u >= 0) & (u <= width) & (v >= 0) & (v <= height) & is_monotonic)
    if is_inside[-1].any() or is_inside.sum() < 100:
        raise UnusableLensError(f"a {model} lens wider than {2 * np.degrees(_MAX_ANGLE_RAD):.0f} degrees")
    focal_px = float(np.ptp(u[0]) / np.ptp(x[0]))
    initial_terms = np.array([focal_px, focal_px, u[0].mean(), v[0].mean(), *np.zeros(7)])
    x, y, pixels = x[is_inside], y[is_inside], np.stack([u[is_inside], v[is_inside]])

    def compute_residuals_px(terms: Float64) -> Float64:
        return (project_direction(Lens(width, height, *terms.tolist()), x, y) - pixels).ravel()

    fit = least_squares(compute_residuals_px, initial_terms, x_scale="jac")
    max_error_px = np.hypot(*fit.fun.reshape(2, -1)).max()
    if max_error_px > max(_TOLERANCE_PX, _TOLERANCE_OF_DIAGONAL * np.hypot(width, height)):
        raise UnusableLensError(f"a {model} lens that differs from the Brown model by {max_error_px:.1f} pixels")
    return Lens(width, height, *fit.x.tolist())


def fit_fisheye(terms: Lens) -> Lens:
    """An equidistant fisheye, whose distortion `terms` act on the angle from the axis."""

    def project_to_pixel(x: Float64, y: Float64) -> Array:
        scale = np.arctan(np.hypot(x, y)) / np.hypot(x, y)
        return project_direction(terms, x * scale, y * scale)

    return fit_lens(terms.width, terms.height, project_to_pixel, "fisheye")


def fit_scaled_tangential(terms: Lens, p3: float, p4: float) -> Lens:
    """A Brown lens whose tangential distortion is multiplied by 1 + p3 r² + p4 r⁴."""

    def project_to_pixel(x: Float64, y: Float64) -> Array:
        radial_px, r2 = np.array(project_direction(replace(terms, p1=0, p2=0), x, y)), x * x + y * y
        return radial_px + (project_direction(terms, x, y) - radial_px) * (1 + p3 * r2 + p4 * r2**2)

    return fit_lens(terms.width, terms.height, project_to_pixel, "p3/p4")


def assign_lenses[Photo, Key: Hashable](
    photos: Iterable[Photo], get_key: Callable[[Photo], Key], create_lens: Callable[[Key], Lens], path: Path
) -> tuple[list[tuple[Photo, Lens]], list[str]]:
    """Pair each photo with its lens, created once per key. Photos with an unusable lens are omitted, with a note."""
    keyed_photos = [(photo, get_key(photo)) for photo in photos]
    lenses, failures = {}, []
    for key, photo_count in Counter(key for _, key in keyed_photos).items():
        try:
            lenses[key] = create_lens(key)
        except UnusableLensError as error:
            failures.append((str(error), photo_count))
    if failures and not lenses:
        remedy = "align the photos as frame cameras, or export them undistorted with their cameras"
        raise SurveyError(path, f"its photos have {failures[0][0]}", remedy)
    notes = [f"Photos with {reason} are left out ({photo_count})." for reason, photo_count in failures]
    return [(photo, lenses[key]) for photo, key in keyed_photos if key in lenses], notes
