"""What is known about the water before the photos are aligned."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from water_core.arrays import Float64
from water_core.survey import Survey
from water_core.water import Water, WaterPresence

EARTH_RADIUS_M = 6_371_000.0
GAUGE_SIGMA_M = 0.01


@dataclass(frozen=True)
class WaterPolygon:
    area: shapely.Geometry
    """In the local frame."""

    def contains_points(self, x_m: Float64, y_m: Float64) -> NDArray[np.bool_]:
        return shapely.contains_xy(self.area, x_m, y_m)


@dataclass(frozen=True)
class WaterPriors:
    base_surface: Water
    """The refractive index, curvature, tide and offset grid; at the given level if there is one."""
    error_source: Path | str
    """The file that an error about the level names."""
    given_surface: Water | None = None
    candidate_surface: Water | None = None
    """A plane through markers that are not named as waterline."""
    polygon: WaterPolygon | None = None
    no_water: bool = False

    def get_fallback_surface(self, survey: Survey) -> Water | None:
        """The surface to use if the photos give none. Markers with observations may be control on a flat beach."""
        has_observations = any(marker.observations for marker in survey.markers)
        return self.given_surface or (None if has_observations else self.candidate_surface)


def create_dry_surface(ground_m: Float64, cameras_m: Float64) -> Water:
    """A surface that refracts nothing, well below the points `ground_m` [n, 3]."""
    lowest_m, source = np.quantile(ground_m[:, 2], 0.01), "no water in the photos"
    level_m = float(lowest_m - 0.1 * (np.median(cameras_m[:, 2]) - lowest_m))
    return Water(level_m, source=source, presence=WaterPresence.ABSENT).specify_refractive_index(1.0, source)


def is_dry(water: Water) -> bool:
    return water.presence is WaterPresence.ABSENT


def get_earth_curvature_per_m(survey: Survey) -> float:
    """Zero unless level water falls more than 1 mm below the local frame's xy plane within the survey."""
    radius_m = np.linalg.norm(survey.local_from_cameras[:, :2, 3], axis=1).max()
    return 1 / EARTH_RADIUS_M if survey.frames.system.is_georeferenced and radius_m**2 > 2e-3 * EARTH_RADIUS_M else 0.0
