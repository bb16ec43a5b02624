"""A drone flight over simulated ground, and the photos that it takes."""

from dataclasses import dataclass, field
from functools import partial

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from data_adapters.simulator.ground import Box, Ground
from data_adapters.simulator.lattice import evaluate_on_lattice
from data_adapters.simulator.site import Site
from water_core.arrays import Array, Float64
from water_core.frames import Frames
from water_core.lens import Lens, unproject_pixel
from water_core.optics import apply_water_optics, compute_fresnel_reflectance, encode_srgb
from water_core.refraction import DEFAULT_REFRACTIVE_INDEX, kink_rays

_UP = np.array([0.0, 0.0, 1.0])
_ORANGE, _VEILING_LIGHT, _SKY = np.array([[0.8, 0.2, 0.03], [0.02, 0.16, 0.17], [0.5, 0.65, 0.9]])
_BLACK_AND_WHITE = np.array([0.0, 1.0])[:, None, None]
_BLOCK_SIZE = 512
"""Samples along the side of the square that is rendered at once."""


@dataclass(frozen=True)
class Flight:
    site: Ground = field(default_factory=Site)
    height_m: float = 18.0
    lines: int = 4
    photos_per_line: int = 5
    width: int = 480
    """Of a photo, in pixels."""
    refractive_index: float = DEFAULT_REFRACTIVE_INDEX
    attenuation_per_m: tuple[float, float, float] = (0.3, 0.1, 0.12)
    epsg: int = 32755
    origin: tuple[float, float, float] = (512_340.0, 7_765_430.0, 57.5)
    """A point on the water, in that CRS."""
    level_m: float = 0.0
    """A large negative value makes the site dry."""
    tide_m: float = 0.0
    """The rise of the water from the first photo to the last."""
    weir_m: float = 0.0
    """The level where y > 0 minus that where y < 0."""
    gps_sigma_m: float = 0.0
    gps_bias_m: tuple[float, float, float] = (0.0, 0.0, 0.0)
    antenna_m: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """In the camera's frame."""
    drifter: bool = False
    """Add an orange raft with a different position in every photo."""
    samples: int = 2
    """Per pixel, along each axis."""
    trace_every: int = 1
    """Samples between traced rays. Those in between are interpolated, except at edges."""

    @property
    def photo_count(self) -> int:
        return self.lines * self.photos_per_line

    @property
    def frames(self) -> Frames:
        from pyproj import CRS  # Imported late: it is slow to load.

        return Frames(CRS.from_epsg(self.epsg).to_wkt("WKT1_GDAL"), self.origin)

    @property
    def lens(self) -> Lens:
        width, height, focal = self.width, self.width * 3 // 4, 0.75 * self.width
        cx, cy = 0.504 * width, 0.497 * height
        return Lens(width, height, focal * 1.0004, focal, cx, cy, 0.1, -0.05, 0.02, p1=8e-4, p2=-5e-4)

    def compute_poses(self) -> Float64:
        """local_from_camera, [photos, 4, 4]: parallel lines, near nadir and tilted towards the centre."""
        rng, size = np.random.default_rng([self.site.seed, 9]), self.site.size_m
        poses = np.tile(np.eye(4), (self.lines, self.photos_per_line, 1, 1))
        for line, y in enumerate(np.linspace(-0.6, 0.6, self.lines)):
            for pose, x in zip(poses[line], np.linspace(-0.8, 0.8, self.photos_per_line), strict=True):
                tilt = Rotation.from_euler("xy", np.array([-y, x]) * 0.12 + rng.normal(0, 0.02, 2))
                nadir = Rotation.from_euler("xz", [np.pi, line * np.pi + rng.normal(0, 0.05)])
                pose[:3, :3] = (tilt * nadir).as_matrix()
                pose[:3, 3] = np.array([x * size, y * size, self.height_m]) + rng.normal(0, 0.3, 3)
        return poses.reshape(-1, 4, 4)

    def compute_gnss_positions_m(self) -> Float64:
        """As the drone records them, [photos, 3]."""
        poses, rng = self.compute_poses(), np.random.default_rng([self.site.seed, 11])
        antennas_m = poses[:, :3, 3] + poses[:, :3, :3] @ self.antenna_m
        return antennas_m + self.gps_bias_m + rng.normal(0, self.gps_sigma_m, antennas_m.shape)

    def compute_water_level_m(self, y_m: Array, photo_index: int | None = None) -> Array:
        """At the time of a photo, or at mean tide."""
        tide_fraction = 0.0 if photo_index is None else photo_index / (self.photo_count - 1) - 0.5
        return self.level_m + self.tide_m * tide_fraction + self.weir_m * ((y_m > 0) - 0.5)

    def locate_drifter(self, photo_index: int) -> Box:
        rng = np.random.default_rng([self.site.seed, 12, photo_index])
        x, y = self.site.size_m * rng.uniform([-0.8, -0.6], [0, 0.6])
        return Box((x, y, float(self.compute_water_level_m(y, photo_index))), (0.7, 0.5, 0.1))

    def sample_waterline_m(self, count: int = 7) -> Float64:
        """Points where the beach meets the water, [count, 3]."""
        x, y = np.array(np.meshgrid(np.linspace(0, 1.5, 2000), np.linspace(-1, 1, count))) * self.site.size_m
        level_m, inland_penalty_m = self.compute_water_level_m(y), 1e3 * (x > 0.8 * self.site.size_m)
        nearest = np.abs(self.site.sample_height_m(x, y) - level_m + inland_penalty_m).argmin(1)
        return np.dstack([x, y, level_m])[np.arange(count), nearest]

    def _trace_rays(self, photo_index: int, pose: Float64, lens: Lens, u: Float64, v: Float64) -> tuple[Array, ...]:
        """For pixels [n]: texture coordinates [n, 2], transmittance [n, 3], added light [n, 3], 1 in water [n, 1]."""
        x, y = unproject_pixel(lens, u, v)
        directions = (np.stack([x, y, np.ones_like(x)], -1) / np.sqrt(x * x + y * y + 1)[:, None]) @ pose[:3, :3].T
        origins = np.broadcast_to(pose[:3, 3], directions.shape)
        rays = kink_rays(origins, directions, _UP, self.compute_water_level_m(1.0, photo_index), self.refractive_index)
        level_m = self.compute_water_level_m(rays.get_points(rays.surface_distance)[:, 1:2], photo_index)
        if self.weir_m:
            rays = kink_rays(origins, directions, _UP, level_m, self.refractive_index)
        entries = origins + rays.surface_distance * directions
        range_m, is_on_box = self.site.intersect_rays(origins, directions)
        points = origins + range_m[:, None] * directions
        wet = np.flatnonzero((range_m > rays.surface_distance[:, 0]) & ~self.site.is_behind_beach(entries))
        entries, refracted = entries[wet], rays.water_directions[wet]
        water_path_m, is_on_box[wet] = self.site.intersect_rays(entries, refracted)
        range_m[wet] = rays.surface_distance[wet, 0] + water_path_m
        points[wet] = entries + water_path_m[:, None] * refracted
        # The light path includes the daylight's descent to the bed.
        path_m = (water_path_m + level_m[wet, 0] - points[wet, 2])[:, None]
        extinction = np.array(self.attenuation_per_m)
        fresnel = compute_fresnel_reflectance(-directions[wet, 2:], -refracted[:, 2:], self.refractive_index)
        black, white = apply_water_optics(_BLACK_AND_WHITE, path_m, extinction, extinction, _VEILING_LIGHT)
        transmittance, added, in_water = np.ones_like(points), np.zeros_like(points), np.zeros((len(points), 1))
        transmittance[wet] = (1 - fresnel) * (white - black)
        added[wet] = (1 - fresnel) * black + fresnel * _SKY
        in_water[wet] = 1
        if self.drifter:
            is_on_raft = self.locate_drifter(photo_index).intersect_rays(origins, directions) < range_m
            transmittance[is_on_raft], added[is_on_raft] = 0, _ORANGE
        return self.site.to_texture_xy_m(points, is_on_box), transmittance, added, in_water

    def render_photo(self, photo_index: int) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        """sRGB [height, width, 3] and the medium mask."""
        lens, rng, samples = self.lens, np.random.default_rng([self.site.seed, 10, photo_index]), self.samples
        pose = self.compute_poses()[photo_index]
        trace_rays = partial(self._trace_rays, photo_index, pose, lens.downscale_intrinsics(1 / samples))
        image, is_wet = np.empty((lens.height, lens.width, 3), np.uint8), np.empty((lens.height, lens.width), np.bool_)
        exposure, side = rng.uniform(0.93, 1.07), _BLOCK_SIZE // samples
        for top in range(0, lens.height, side):
            height, blocks = min(side, lens.height - top), []
            for left in range(0, lens.width, side):
                width = min(side, lens.width - left)
                window = (left * samples, top * samples, width * samples, height * samples)
                texture_xy_m, transmittance, added, in_water = evaluate_on_lattice(trace_rays, window, self.trace_every)
                light = self.site.sample_albedo(texture_xy_m) * transmittance + added
                blocks.append(cv2.resize(light, (width, height), interpolation=cv2.INTER_AREA))
                is_wet[top : top + height, left : left + width] = in_water[::samples, ::samples, 0] > 0.5
            for row in range(0, height, 8):  # Eight rows stay in the CPU's cache.
                light = np.hstack([block[row : row + 8] for block in blocks])
                srgb = 255 * encode_srgb(light * exposure) + rng.standard_normal(light.shape)
                image[top + row : top + row + len(light)] = srgb.round().clip(0, 255)
        return image, is_wet
