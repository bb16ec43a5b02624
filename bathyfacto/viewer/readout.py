"""The text that describes a picked point."""

import numpy as np

from bathyfacto.viewer.surface import SupportedSurface
from water_core.arrays import Float64
from water_core.frames import Frames


def get_height_unit(frames: Frames) -> str:
    return "m" if abs(frames.system.height_unit_m) == 1 else "ft"


def format_position(frames: Frames, point_m: Float64) -> str:
    """Of a local point [3], in the survey's CRS."""
    x, y, _ = frames.to_crs(point_m)
    if frames.system.plan.is_geographic:
        return f"Longitude {x:.7f}, latitude {y:.7f}"
    return f"E {x:.2f}, N {y:.2f}" if frames.system.is_georeferenced else f"X {x:.2f}, Y {y:.2f}"


def describe_point(surface: SupportedSurface, point_m: Float64) -> list[str]:
    """Lines about a local point [3] on the model's surface."""
    frames = surface.frames
    wet, depth_m, elevation, uncertainty_m, depth_uncertainty_m = np.ravel(surface.measure_point(point_m))
    lines = [format_position(frames, point_m), frames.system.plan.name]
    if np.isnan(wet):
        return [*lines, "No depth: the photos do not support this point."]
    bound = uncertainty_m / abs(frames.system.height_unit_m)
    lines.append(f"Elevation {elevation:.2f} ± {bound:.2f} {get_height_unit(frames)}, {frames.height_datum}")
    return [*lines, f"Water depth {depth_m:.2f} ± {depth_uncertainty_m:.2f} m" if wet else "On land"]
