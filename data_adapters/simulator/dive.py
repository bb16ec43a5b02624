"""A camera's path over a `Seabed`, and the frames that it takes. Camera axes are x right, y down, z forward."""

from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from data_adapters.simulator.ray_caster import ELLIPSOID, Solids, cast_rays
from data_adapters.simulator.seabed import Seabed, complete_normals, sample_albedo
from water_core.arrays import Array, Float32, Float64
from water_core.lens import Lens, compute_pixel_directions
from water_core.optics import Optics, apply_water_optics, encode_srgb

PATHS = ("orbit", "transect", "wander")
COASTAL = Optics((0.35, 0.11, 0.14), (0.28, 0.1, 0.12), (0.04, 0.19, 0.22))
_SKY, _MAX_RANGE_M = (0.45, 0.55, 0.7), 60.0
_SUBPIXEL_OFFSETS = np.array([[-1, -3], [3, -1], [1, 3], [-3, 1]]) / 8


class RenderedFrame(NamedTuple):
    photo: NDArray[np.uint8]
    """sRGB, [height, width, 3]."""
    clear: NDArray[np.uint8]
    """The same in full daylight, with no water, lamp, change of exposure or noise. Open water is black."""
    depth_m: Float32
    """The camera's z through each pixel's centre, [height, width]; 0 where nothing is hit."""
    range_m: Float32
    """The same along the ray."""
    local_from_camera: Float64
    moving: NDArray[np.bool_]


def _quantize_srgb(light: Float32) -> NDArray[np.uint8]:
    return (255 * encode_srgb(light.clip(0, 1)) + 0.5).astype(np.uint8)


@dataclass(frozen=True)
class Dive:
    """A field that is None is drawn from `seed`. The scene depends on `seed` and the path, not on `optics`."""

    seed: int = 0
    frame_count: int = 40
    width: int = 640
    height: int = 480
    optics: Optics | None = COASTAL
    """None puts the scene in air."""
    path: Literal["orbit", "transect", "wander"] | None = None
    altitude_m: float | None = None
    """The mean height of the camera over the bed."""
    pitch_deg: float | None = None
    """The mean angle below the horizon."""
    field_deg: float | None = None
    """The horizontal field of view."""
    step: float = 0.2
    """The baseline between frames, in altitudes."""
    distortion: float = 0.0
    """The lens's k1. An action camera has about -0.15."""
    exposure_stops: float = 0.0
    """The standard deviation of the exposure."""
    lamp: float = 0.0
    """The fraction of the daylight that a lamp at the camera replaces, on its axis at 1.5 altitudes."""
    noise: float = 0.0
    """The sensor's standard deviation at mid grey, in levels of 255."""
    mover: bool = False
    """Add a fish that moves in front of the camera."""

    def _create_rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream])

    def _draw_if_none(self, value: float | None, stream: int, low: float, high: float) -> float:
        return self._create_rng(stream).uniform(low, high) if value is None else value

    @cached_property
    def seabed(self) -> Seabed:
        return Seabed(self.seed)

    @cached_property
    def lens(self) -> Lens:
        focal = self.width / 2 / float(np.tan(np.radians(self._draw_if_none(self.field_deg, 10, 55, 85)) / 2))
        k1 = self.distortion
        return Lens(self.width, self.height, focal, focal, self.width / 2, self.height / 2, k1=k1, k2=k1 * k1)

    @cached_property
    def _altitude_m(self) -> float:
        return self._draw_if_none(self.altitude_m, 11, 1.5, 3.5)

    @cached_property
    def poses(self) -> Float64:
        """local_from_camera, [frames, 4, 4]."""
        rng, distances = self._create_rng(12), self.step * np.arange(self.frame_count)
        drawn_path, side, start = rng.choice(PATHS), rng.choice([-1, 1]), rng.uniform(0, 2 * np.pi)
        path, pitch = self.path or drawn_path, np.radians(self._draw_if_none(self.pitch_deg, 13, 15, 48))

        def draw_wave(sigma: float) -> Float64:
            waves = np.sin(distances[:, None] * rng.uniform(0.5, 3, 4) + rng.uniform(0, 2 * np.pi, 4))
            return sigma * waves.sum(1) / np.sqrt(2)

        if path == "orbit":
            course = start + side * distances * np.tan(np.clip(pitch, 0.35, 0.7))
            heading = course + side * np.pi / 2 + draw_wave(0.08)
        else:
            course = start + draw_wave(0.05 if path == "transect" else 0.45)
            heading = course + side * rng.uniform(0, np.pi / 2) + draw_wave(0.04 if path == "transect" else 0.2)
        xy_m = np.cumsum(self.step * self._altitude_m * np.c_[np.cos(course), np.sin(course)], 0)
        xy_m -= xy_m.mean(0)
        ground_m = self.seabed.sample_height_m(xy_m)
        z_m = gaussian_filter1d(ground_m, 0.7 / max(self.step, 0.01)) + self._altitude_m * np.exp(draw_wave(0.2))
        angles = np.c_[heading - np.pi / 2, -np.pi / 2 - pitch - draw_wave(0.09), draw_wave(rng.uniform(0.01, 0.1))]
        poses = np.tile(np.eye(4), (self.frame_count, 1, 1))
        poses[:, :3, :3] = Rotation.from_euler("ZXZ", angles).as_matrix()
        poses[:, :3, 3] = np.c_[xy_m, np.maximum(z_m, ground_m + 0.4 * self._altitude_m)]
        return poses

    @cached_property
    def gains(self) -> Float64:
        """Each frame's exposure, as a factor on linear light, [frames]."""
        stops = self._create_rng(14).normal(0, self.exposure_stops, self.frame_count)
        return 2 ** (stops - stops.mean())

    @cached_property
    def solids(self) -> Solids:
        """The static ones."""
        return self.seabed.scatter_solids(self.poses[:, :3, 3])

    @cached_property
    def _directions(self) -> Float64:
        return compute_pixel_directions(self.lens)

    def _select_solids(self, frame_index: int) -> Solids:
        """Those that may be in view, with the fish last."""
        pose, solids = self.poses[frame_index], self.solids
        offsets_m = solids.centres_m - pose[:3, 3]
        distances_m = np.linalg.norm(offsets_m, axis=1)
        off_axis = np.arccos(offsets_m @ pose[:3, 2] / distances_m) - np.arcsin(solids.radii_m / distances_m)
        solids = solids.select_rows(off_axis < np.arccos(self._directions[0, 0, 2]) + 0.05)
        if not self.mover:
            return solids
        phases = self._create_rng(15).uniform(0, 2 * np.pi, 3) + frame_index * np.array([0.7, 0.45, 0.3])
        centre_m = pose[:3, 3] + self._altitude_m * pose[:3, :3] @ (np.sin(phases) * [0.25, 0.15, 0.1] + [0, 0, 0.7])
        axes = (pose[None, :3, :3] @ Rotation.from_euler("y", 0.6 * np.cos(phases[0])).as_matrix()).mT
        half_sizes_m, colours = self._altitude_m * np.array([[0.14, 0.07, 0.04]]), [[0.85, 0.45, 0.08]]
        fish = Solids.from_axes(np.array([ELLIPSOID]), centre_m[None], half_sizes_m, axes, colours)
        return Solids._make(map(np.concatenate, zip(solids, fish, strict=True)))

    def _shade_rays(self, pose: Float64, solids: Solids, directions: Float64) -> tuple[Float32, Float64, Array]:
        """For camera-frame `directions` [n, 3]: observed and clear linear light [n, 6], range and solid index."""
        seabed, rays = self.seabed, directions @ pose[:3, :3].T
        range_m, indices, normals = cast_rays(seabed.terrain, solids, pose[:3, 3], rays, _MAX_RANGE_M)
        range_m *= (is_hit := range_m < _MAX_RANGE_M)
        points_m = pose[:3, 3] + range_m[:, None] * rays
        complete_normals(seabed.terrain, points_m, indices, normals)
        cosines = np.abs(np.einsum("ni,ni->n", normals, rays))
        footprints_m = np.where(is_hit, range_m / self.lens.fx / np.sqrt(cosines + 0.02), _MAX_RANGE_M)
        if self.mover:
            points_m[indices == len(solids.shapes) - 1] -= solids.centres_m[-1]
        albedo = sample_albedo(seabed.texture, points_m, footprints_m, indices, solids.colours)
        daylight = is_hit * (0.35 + 0.1 * normals[:, 2] + 0.6 * (normals @ seabed.sun_direction).clip(0))
        observed = clear = albedo * daylight.astype(np.float32)[:, None]
        optics = np.array(astuple(self.optics) if self.optics else np.zeros((3, 3)), np.float32)
        path_m = np.where(is_hit, range_m, 1e4).astype(np.float32)[:, None]
        if self.lamp:
            nominal_m, attenuation = 1.5 * self._altitude_m, optics[0]
            beam = (directions[:, 2] ** 4 * cosines * is_hit).astype(np.float32)[:, None] * (nominal_m / path_m) ** 2
            irradiance = beam * np.exp(attenuation.mean() * nominal_m - attenuation * path_m)
            observed = (1 - self.lamp) * clear + self.lamp * albedo * irradiance
        observed = apply_water_optics(observed, path_m, *optics)
        if self.optics is None:
            observed[~is_hit] = clear[~is_hit] = _SKY
        return np.hstack([observed, clear]), range_m, indices

    def render_frame(self, frame_index: int) -> RenderedFrame:
        """Textures are filtered to the pixel's footprint, and pixels on a silhouette are supersampled."""
        pose, solids, directions = self.poses[frame_index], self._select_solids(frame_index), self._directions
        batches = np.array_split(directions.reshape(-1, 3), 1 + directions.size // 60_000)
        outputs = zip(*(self._shade_rays(pose, solids, batch) for batch in batches), strict=True)
        light, range_m, indices = (np.concatenate(parts).reshape(self.height, self.width, -1) for parts in outputs)
        range_m, indices = range_m[..., 0].astype(np.float32), indices[..., 0]
        inverse_range = np.divide(1, range_m, out=np.zeros_like(range_m), where=range_m > 0)
        is_edge = np.abs(cv2.Laplacian(inverse_range, -1, borderType=cv2.BORDER_REPLICATE)) > 0.03 * inverse_range
        rows, columns = np.nonzero(is_edge | (cv2.Laplacian(indices.astype(np.float32), -1) != 0))
        subrays = np.repeat(directions[rows, columns, None], len(_SUBPIXEL_OFFSETS), 1)
        subrays[..., :2] += _SUBPIXEL_OFFSETS * subrays[..., 2:] / self.lens.fx
        subrays /= np.linalg.norm(subrays, axis=-1, keepdims=True)
        light[rows, columns] = self._shade_rays(pose, solids, subrays.reshape(-1, 3))[0].reshape(-1, 4, 6).mean(1)
        observed = light[..., :3] * np.float32(self.gains[frame_index])
        if self.noise:
            # Shot noise over a floor. At mid grey one level is 0.0034 of linear light.
            sigma = 0.0034 * self.noise * np.sqrt((observed + 0.02) / 0.2)
            observed += sigma * self._create_rng(16, frame_index).standard_normal(observed.shape, np.float32)
        depth_m = (range_m * directions[..., 2]).astype(np.float32)
        is_mover = (indices == len(solids.shapes) - 1) & self.mover
        return RenderedFrame(_quantize_srgb(observed), _quantize_srgb(light[..., 3:]), depth_m, range_m, pose, is_mover)
