"""Snell's law at a plane, forwards (refract a ray) and backwards (find where a point appears).

The plane is `normal · p = offset`; `normal` is unit length and points into the air. Directions are unit length. `n` is
the refractive index, n_water / n_air. Any consistent frame and unit will do. Functions whose names start with
`compute_` are arithmetic only, for NumPy, torch and numba; they multiply by masks in place of branching.
"""

from typing import NamedTuple

from array_api_compat import array_namespace

from water_core.arrays import Array, Vector

NO_INTERSECTION = 1e9
"""The surface distance of a ray that does not enter the water. Finite, so that products stay finite."""
DEFAULT_REFRACTIVE_INDEX = 1.34


class SurfacePlane(NamedTuple):
    """A tangent plane of the water surface. Each field is a scalar, or an array [...] with one plane per point."""

    normal_x: Array
    normal_y: Array
    normal_z: Array
    offset: Array
    refractive_index: Array


class KinkedRays(NamedTuple):
    """Rays of two straight segments. Distances run along both, as if along one straight ray."""

    origins: Array
    """[..., 3]"""
    air_directions: Array
    """[..., 3]"""
    water_directions: Array
    """[..., 3]"""
    surface_distance: Array
    """From the origin, or `NO_INTERSECTION`, [..., 1]."""

    def get_water_path(self, distances: Array) -> Array:
        """The part of each distance, [..., 1], that lies in the water."""
        return (distances - self.surface_distance) * (distances > self.surface_distance)

    def get_points(self, distances: Array) -> Array:
        water_path = self.get_water_path(distances)
        return self.origins + (distances - water_path) * self.air_directions + water_path * self.water_directions

    def get_directions(self, distances: Array) -> Array:
        is_in_water = distances > self.surface_distance
        return array_namespace(distances).where(is_in_water, self.water_directions, self.air_directions)


def compute_refractive_index(salinity_g_kg: float, temperature_c: float, wavelength_nm: float = 532.0) -> float:
    """Of water (Quan and Fry 1995)."""
    s, t, nm = salinity_g_kg, temperature_c, wavelength_nm
    constant = 1.31405 + (1.779e-4 - 1.05e-6 * t + 1.6e-8 * t**2) * s - 2.02e-6 * t**2
    return constant + (15.868 + 0.01155 * s - 0.00423 * t) / nm - 4382 / nm**2 + 1.1455e6 / nm**3


def compute_kink(height: Array, descent: Array, n: Array, may_refract: Array) -> tuple[Array, Array, Array]:
    """Refract a ray that starts `height` above the plane, and whose `descent` is -direction · normal.

    Returns its surface distance, and the weights of its direction and of the normal in its direction in water.
    """
    enters = ((descent > 1e-6) & (height > 0) & may_refract) + 0 * descent  # 0 or 1, in the rays' dtype.
    misses = 1 - enters
    # Masking after the division would leave NaN gradients on level rays.
    cos_air = enters * descent + misses
    cos_water = (1 - (1 - cos_air * cos_air) / (n * n)) ** 0.5
    return enters * height / cos_air + misses * NO_INTERSECTION, enters / n + misses, enters * (cos_air / n - cos_water)


def _dot_vectors(a: Array, b: Array) -> Array:
    # Not a matrix product, which autocast and TF32 would round.
    return a[..., 0:1] * b[..., 0:1] + a[..., 1:2] * b[..., 1:2] + a[..., 2:] * b[..., 2:]


def kink_rays(
    origins: Array, directions: Array, normal: Array, offset: Array, n: float, may_refract: Array = True
) -> KinkedRays:
    """Refract rays [..., 3] that descend through the plane. Those with `may_refract` [..., 1] false stay straight."""
    height = _dot_vectors(origins, normal) - offset
    distance, direction_weight, normal_weight = compute_kink(height, -_dot_vectors(directions, normal), n, may_refract)
    return KinkedRays(origins, directions, direction_weight * directions + normal_weight * normal, distance)


def compute_apparent_depth(depth: Array, height: Array, radius_sq: Array, n: Array) -> Array:
    """The depth at which a point appears to a camera `height` above the plane and sqrt(`radius_sq`) away along it.

    The straight line of sight meets the point's normal at a = depth tan(water angle) / tan(air angle), where
    tan(air angle) = radius / (height + a). Three Newton steps solve for a.
    """
    apparent_depth = depth / n
    for _ in range(3):
        inverse_drop = 1 / (height + apparent_depth)
        obliquity = (n * n - 1) * radius_sq * inverse_drop * inverse_drop
        ratio = (n * n + obliquity) ** -0.5
        derivative = 1 - depth * obliquity * inverse_drop * ratio * ratio * ratio
        apparent_depth = apparent_depth - (apparent_depth - depth * ratio) / derivative
    return apparent_depth


def compute_sight_line(centre: Vector, point: Vector, plane: SurfacePlane, may_refract: Array) -> Vector:
    """The vector from a camera centre in the air to where a point appears: the inverse of `kink_rays`."""
    normal_x, normal_y, normal_z, offset, n = plane
    x, y, z = point[0] - centre[0], point[1] - centre[1], point[2] - centre[2]
    height = centre[0] * normal_x + centre[1] * normal_y + centre[2] * normal_z - offset
    drop = -(x * normal_x + y * normal_y + z * normal_z)
    depth = (drop - height) * ((drop > height) & may_refract)
    lift = depth - compute_apparent_depth(depth, height, x * x + y * y + z * z - drop * drop, n)
    return x + lift * normal_x, y + lift * normal_y, z + lift * normal_z
