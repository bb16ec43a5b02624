"""Tracks, which are the observations of each tie point in several photos, and their triangulation."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from water_core.arrays import Array, Float64
from water_core.camera import Camera
from water_core.survey import Survey
from water_core.water import Water

type Indices = NDArray[np.int64]
type Mask = NDArray[np.bool_]
CHUNK_SIZE = 16_384  # Observations that are processed at once, so that their temporaries stay in the cache.
MIN_PARALLAX_RAD = 0.03


@dataclass(frozen=True)
class Tracks:
    """One row per observation, sorted by `point_index`, which starts at 0 and has no gaps."""

    point_index: Indices
    photo_index: Indices
    pixels: Float64

    @cached_property
    def track_lengths(self) -> Indices:
        return np.bincount(self.point_index)

    @property
    def is_long(self) -> Mask:
        """True for tracks of three observations or more, or of the median length if that is shorter."""
        return self.track_lengths >= min(3, int(np.median(self.track_lengths)))

    @cached_property
    def first_rows(self) -> Indices:
        """The first observation of each point."""
        return np.cumsum(self.track_lengths) - self.track_lengths

    def __len__(self) -> int:
        return len(self.track_lengths)

    def __add__(self, other: Tracks) -> Tracks:
        point_index = np.append(self.point_index, other.point_index + len(self))
        return Tracks(point_index, np.append(self.photo_index, other.photo_index), np.r_[self.pixels, other.pixels])

    def sum_by_point(self, values: Array) -> Float64:
        return np.add.reduceat(values, self.first_rows)

    def iterate_chunks(self) -> Iterator[tuple[slice, slice, Tracks]]:
        """Consecutive points, their observations, and those as tracks. There is at least one chunk."""
        for start, stop in pairwise([0, *np.unique(self.point_index[CHUNK_SIZE::CHUNK_SIZE]).tolist(), len(self)]):
            rows = slice(*np.searchsorted(self.point_index, [start, stop]))
            chunk = Tracks(self.point_index[rows] - start, self.photo_index[rows], self.pixels[rows])
            yield slice(start, stop), rows, chunk

    def group_by_photo(self, photo_count: int) -> list[Indices]:
        """The indices of each photo's observations."""
        ends = np.cumsum(np.bincount(self.photo_index, minlength=photo_count))
        return np.split(np.argsort(self.photo_index, kind="stable"), ends[:-1])

    def filter_observations(self, mask: Mask, min_length: int = 2) -> tuple[Tracks, Mask]:
        """The observations in `mask` of the points that retain at least `min_length`, and a mask of those points."""
        point_mask = np.bincount(self.point_index[mask], minlength=len(self)) >= min_length
        mask = mask & point_mask[self.point_index]
        point_index = (np.cumsum(point_mask) - 1)[self.point_index[mask]]
        return Tracks(point_index, self.photo_index[mask], self.pixels[mask]), point_mask

    def select_points(self, point_mask: Mask) -> Tracks:
        return self.filter_observations(point_mask[self.point_index], 1)[0]

    def sample_evenly(self, survey: Survey, cell_count: int) -> Mask:
        """Mask the point with the longest track in each of about `cell_count` cells of each photo."""
        cell_px = np.sqrt(np.divide(survey.pixel_counts, cell_count))
        column, row = (self.pixels / cell_px[self.photo_index, None]).astype(np.int64).T
        order = np.argsort(-self.track_lengths[self.point_index], kind="stable")
        longest = np.unique(((self.photo_index * 1024 + column) * 1024 + row)[order], return_index=True)[1]
        return np.bincount(self.point_index[order[longest]], minlength=len(self)) > 0


def intersect_rays(
    point_index: Indices, origins_m: Float64, directions: Float64, weights: Array = 1.0
) -> tuple[Float64, Float64]:
    """The least-squares intersection [points, 3] of each point's rays [rays, 3], and their parallax in radians.

    `point_index` is as in `Tracks`. `directions` are unit length, and `weights` [rays, 1, 1] average about 1.
    """
    ray_counts = np.bincount(point_index)
    starts = np.cumsum(ray_counts) - ray_counts
    projectors = weights * (np.eye(3) - directions[:, :, None] * directions[:, None, :])
    normal_matrices = np.add.reduceat(projectors, starts) + 1e-9 * np.eye(3)
    points_m = np.linalg.solve(normal_matrices, np.add.reduceat(projectors @ origins_m[..., None], starts))[..., 0]
    return points_m, 2 * np.sqrt(np.linalg.eigvalsh(normal_matrices)[:, 0] / ray_counts)


def _triangulate_chunk(survey: Survey, tracks: Tracks, water: Water | None, is_floodable: Mask) -> tuple[Float64, ...]:
    rays = Camera.from_survey(survey, tracks.photo_index, water).cast_rays(tracks.pixels)
    points_m, parallax_rad = intersect_rays(tracks.point_index, rays.origins, rays.air_directions)
    if water is None:
        return points_m, parallax_rad
    x_m, y_m, z_m = points_m[tracks.point_index].T
    refracts = is_floodable[tracks.point_index] & (water.get_height_m(x_m, y_m, tracks.photo_index) > z_m)
    refracts &= (rays.air_directions[:, 2] < -0.01) & (water.get_depth_m(rays.origins) < 0)
    origins_m = np.where(refracts[:, None], rays.get_points(rays.surface_distance), rays.origins)
    directions = np.where(refracts[:, None], rays.water_directions, rays.air_directions)
    return intersect_rays(tracks.point_index, origins_m, directions)[0], parallax_rad


def triangulate_tracks(
    survey: Survey, tracks: Tracks, water: Water | None = None, is_floodable: Array = True
) -> tuple[Float64, Float64]:
    """As `intersect_rays`. The rays of a floodable point are refracted if they intersect below `water`."""
    mask = np.broadcast_to(is_floodable, len(tracks))
    results = [_triangulate_chunk(survey, chunk, water, mask[points]) for points, _, chunk in tracks.iterate_chunks()]
    points_m, parallax_rad = map(np.concatenate, zip(*results, strict=True))
    return points_m, parallax_rad


def filter_tracks(survey: Survey, tracks: Tracks) -> Tracks:
    """Keep the points that lie in front of their cameras and have enough parallax."""
    if len(tracks) == 0:
        return tracks
    points_m, parallax_rad = triangulate_tracks(survey, tracks)
    axes, centres_m = survey.local_from_cameras[:, :3, 2:].T
    # One coordinate at a time, to limit the memory of a large block.
    points, photos = tracks.point_index, tracks.photo_index
    depths_m = sum((points_m[points, k] - centres_m[k, photos]) * axes[k, photos] for k in range(3))
    return tracks.filter_observations((depths_m > 0) & (parallax_rad > MIN_PARALLAX_RAD)[points])[0]
