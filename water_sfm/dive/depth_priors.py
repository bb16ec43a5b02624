"""Depth priors: coarse, gapless depth maps that are accurate enough to warp one photo onto another."""

from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np
from scipy import ndimage

from water_core.arrays import Float32, Float64
from water_core.camera import Camera
from water_core.depth_files import load_depth
from water_core.lens import Lens
from water_core.survey import Survey
from water_sfm.adjustment.block import Block
from water_sfm.dive.scene import sample_nearest

type DepthPriors = list[DepthPrior | None]  # One for each photo; None where its depth is unknown.
MIN_FIT_POINTS, _GRID_SIDE = 6, 64


def _get_cell_centres(lens: Lens, shape: tuple[int, ...]) -> Float64:
    """The pixels [rows, columns, 2] at the centres of a grid that spans the photo."""
    return (np.indices(shape[::-1]).T + 0.5) * np.divide((lens.width, lens.height), shape[::-1])


def _get_grid_shape(lens: Lens) -> tuple[int, int]:
    cell_px = max(lens.width, lens.height) / _GRID_SIDE
    return round(lens.height / cell_px), round(lens.width / cell_px)


@lru_cache(8)
def _get_cell_directions(lens: Lens, shape: tuple[int, ...]) -> Float64:
    return Camera.from_pose(lens, np.eye(4)).unproject_pixels(_get_cell_centres(lens, shape), np.ones(shape))


def unproject_depth_map(lens: Lens, depth_m: Float32) -> Float64:
    """Into the camera frame, [rows, columns, 3]."""
    return _get_cell_directions(lens, depth_m.shape) * depth_m[..., None]


def fit_smooth_field(lens: Lens, pixels: Float64, values: Float64, sigmas: tuple[float, ...]) -> Float32:
    """A robust fit of a prior-sized grid to `values` at `pixels` [n, 2]. `sigmas` are in cells, the widest first."""
    field = np.full(_get_grid_shape(lens), np.median(values), np.float32)
    cells = sample_nearest(np.arange(field.size).reshape(field.shape), lens, pixels)
    for sigma in sigmas:
        residuals = values - field.ravel()[cells]
        weights = 1 / (1 + (residuals / (4 * np.median(np.abs(residuals)) + 1e-6)) ** 2)
        sums = (np.bincount(cells, term, field.size).reshape(field.shape) for term in (weights * residuals, weights))
        total, weight = (cv2.GaussianBlur(grid.astype(np.float32), (0, 0), sigma) for grid in sums)
        field += total / (weight + np.float32(0.02 / sigma**2))  # Far from any value the field is unchanged.
    return field


@dataclass(frozen=True)
class DepthPrior:
    depth_m: Float32  # z in the camera frame, [rows, columns], positive everywhere.
    is_from_map: bool

    @classmethod
    def from_map(cls, lens: Lens, depth_m: Float32) -> DepthPrior | None:
        if not (depth_m > 0).any():
            return None
        nearest = ndimage.distance_transform_edt(~(depth_m > 0), return_distances=False, return_indices=True)
        size = _get_grid_shape(lens)[::-1]
        inverse_depth = cv2.resize(1 / depth_m[tuple(nearest)], size, interpolation=cv2.INTER_AREA)
        return cls(1 / cv2.GaussianBlur(inverse_depth, (0, 0), 0.7), True)

    @classmethod
    def from_points(cls, lens: Lens, pixels: Float64, depths_m: Float64) -> DepthPrior | None:
        """A robust plane, which is then deformed to fit the points."""
        if len(pixels) < MIN_FIT_POINTS:
            return None
        centre, inverse_depths, weights = pixels.mean(0), 1 / depths_m, np.ones(len(pixels))
        design, ridge = np.column_stack([(pixels - centre) / lens.fy, np.ones(len(pixels))]), np.diag([0.01, 0.01, 0])
        for _ in range(4):
            plane = np.linalg.solve(design.T * weights @ design + ridge, design.T * weights @ inverse_depths)
            weights = 1 / (1 + ((design @ plane - inverse_depths) / (0.2 * np.median(inverse_depths))) ** 2)
        low, high = np.quantile(inverse_depths, [0.02, 0.98])
        grid = (_get_cell_centres(lens, _get_grid_shape(lens)) - centre) / lens.fy @ plane[:2] + plane[2]
        return cls((1 / grid.clip(low / 2, 2 * high)).astype(np.float32), False).fit_to_points(lens, pixels, depths_m)

    def fit_to_points(self, lens: Lens, pixels: Float64, depths_m: Float64) -> DepthPrior:
        log_ratios = np.log(depths_m / sample_nearest(self.depth_m, lens, pixels))
        return replace(self, depth_m=self.depth_m * np.exp(fit_smooth_field(lens, pixels, log_ratios, (10, 4, 2))))


def drop_depth_maps(survey: Survey) -> Survey:
    return replace(survey, photos=tuple(replace(photo, depth=None) for photo in survey.photos))


def make_depth_priors(survey: Survey, points_m: Float64 | None) -> DepthPriors:
    """From each photo's depth map, or else from its visible `points_m` [n, 3]."""
    sample_m = np.empty((0, 3)) if points_m is None else points_m[:: len(points_m) // 30_000 + 1]

    def make_prior(index: int) -> DepthPrior | None:
        camera = Camera.from_survey(survey, index)
        if path := survey.photos[index].depth:
            return DepthPrior.from_map(camera.lens, load_depth(path))
        pixels, depths_m, is_visible = camera.project_points(sample_m)
        pixels, depths_m = pixels[is_visible], depths_m[is_visible]
        # A coarse z-buffer removes the occluded points.
        cells, z_buffer_m = sample_nearest(np.arange(400).reshape(20, 20), camera.lens, pixels), np.full(400, np.inf)
        np.minimum.at(z_buffer_m, cells, depths_m)
        is_in_front = depths_m < 1.25 * z_buffer_m[cells]
        return DepthPrior.from_points(camera.lens, pixels[is_in_front], depths_m[is_in_front])

    return list(map(make_prior, range(len(survey.photos))))


def group_depths_by_photo(block: Block) -> list[tuple[Float64, Float64]]:
    """For each photo, its observations' pixels [n, 2] and depths [n]."""
    groups = block.tracks.group_by_photo(len(block.poses))
    return [(block.tracks.pixels[rows], block.points_camera_m[rows, 2]) for rows in groups]


def update_depth_priors(block: Block, priors: DepthPriors) -> DepthPriors:
    """Fit them to the block's points. A photo with too few keeps its prior."""
    survey, updated = block.initial_survey, []
    for photo, prior, (pixels, depths_m) in zip(survey.photos, priors, group_depths_by_photo(block), strict=True):
        fit_prior = prior.fit_to_points if prior and prior.is_from_map else DepthPrior.from_points
        updated.append(fit_prior(survey.get_lens(photo), pixels, depths_m) if len(pixels) >= MIN_FIT_POINTS else prior)
    return updated
