"""A mapping flight of any size over a `Coast`: 48 photos for each of its plots."""

from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.simulation.coast import PLOT_M, Coast
from data_adapters.simulator.flight import Flight
from water_core.arrays import Float64
from water_core.lens import Lens

_RING_PHOTOS = 12


@dataclass(frozen=True)
class CoastFlight(Flight):
    """Lines across the shore, at nadir; then a ring around each plot, tilted inwards by up to 24 degrees."""

    site: Coast = field(default_factory=Coast)
    height_m: float = 30.0
    lines: int = 6
    """Per plot, as is `photos_per_line`."""
    photos_per_line: int = 6
    width: int = 960
    aspect: float = 4 / 3
    attenuation_per_m: tuple[float, float, float] = (0.25, 0.075, 0.09)
    trace_every: int = 8
    gps_sigma_m: float = 0.015

    @property
    def photo_count(self) -> int:
        return (super().photo_count + _RING_PHOTOS) * self.site.plots[0] * self.site.plots[1]

    @property
    def lens(self) -> Lens:
        width, height, focal = self.width, round(self.width / self.aspect), self.width / 1.5
        return Lens(width, height, focal, focal, 0.503 * width, 0.497 * height, 0.0, -0.02, 0.015, p1=1e-3, p2=-6e-4)

    def compute_poses(self) -> Float64:
        coast, rng = self.site, np.random.default_rng([self.site.seed, 9])
        counts = np.multiply(coast.plots, (self.photos_per_line, self.lines))
        line, station = np.indices(counts[::-1].tolist()).reshape(2, -1)
        xy_m = ((np.column_stack([station, line]) + 0.5) / counts * 2 - 1) * coast.half_size_m
        xy_m[:, 0] *= (-1) ** line
        angles = np.arange(_RING_PHOTOS) * 2 * np.pi / _RING_PHOTOS
        ring_m = np.column_stack([20 * np.cos(angles), 18 * np.sin(angles)])
        rings_m = (coast.compute_plot_centres_m()[:, None] + ring_m).reshape(-1, 2)
        headings = np.arctan2(ring_m[:, 1], ring_m[:, 0]) + np.pi / 2
        tilts = np.radians(24) * np.hypot(*ring_m.T) / 20
        ring_angles = np.tile(np.c_[tilts, headings], (len(rings_m) // _RING_PHOTOS, 1))
        euler_angles = np.vstack([np.outer(line, [0, np.pi]), ring_angles])
        jitter = Rotation.from_rotvec(rng.normal(0, [0.02, 0.02, 0.04], (len(euler_angles), 3)))
        poses = np.tile(np.eye(4), (len(euler_angles), 1, 1))
        poses[:, :3, :3] = (Rotation.from_euler("xz", euler_angles + np.array([np.pi, 0])) * jitter).as_matrix()
        poses[:, :2, 3] = np.vstack([xy_m, rings_m])
        poses[:, 2, 3] = self.height_m * np.where(np.arange(len(poses)) < len(line), 1, 0.93)
        poses[:, :3, 3] += rng.normal(0, 0.3, (len(poses), 3))
        poses[:, :3] = coast.axes.T @ poses[:, :3]
        return poses

    def sample_waterline_m(self, count: int = 9) -> Float64:
        """Points along each beach, [count · plots across, 3]."""
        coast = self.site
        across_m = coast.compute_plot_centres_m()[: coast.plots[0], :1] + np.linspace(-0.5, 0.5, 20_000) * PLOT_M[0]
        along_m = np.linspace(-0.9, 0.9, count)[:, None, None] * coast.half_size_m[1]
        points_coast_m = np.stack(np.broadcast_arrays(across_m, along_m, self.level_m), -1)
        transects_m = points_coast_m.reshape(-1, across_m.shape[1], 3) @ coast.axes
        nearest = np.abs(coast.sample_height_m(transects_m[..., 0], transects_m[..., 1]) - self.level_m).argmin(1)
        return transects_m[np.arange(len(nearest)), nearest]
