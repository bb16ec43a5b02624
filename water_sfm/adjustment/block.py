"""A block of photos under adjustment: its parameters, its tie points and their reprojection errors.

The parameters are offsets from an initial survey, in rows of six: one row for each photo (a rotation vector in camera
axes, then a translation in metres), two for each lens (`LENS_SIGMAS`), one for the water (level, dz/dx, dz/dy) and one
for the GNSS (the antenna's lever arm in camera axes, then a shift of all positions).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.transform import Rotation

from water_core.arrays import Array, Float64
from water_core.camera import Camera
from water_core.lens import Lens, gather_lenses
from water_core.survey import Survey
from water_core.water import Water
from water_sfm.adjustment.reprojection import FINITE_DIFFERENCE_STEP, ReprojectionModel
from water_sfm.similarity import replace_poses
from water_sfm.tracks import Indices, Mask, Tracks, triangulate_tracks

LENS_SIGMAS = {"f": 0.03, "cx": 0.02, "cy": 0.02, "k1": 0.1, "k2": 0.1, "k3": 0.05}
LENS_SIGMAS |= {"p1": 0.003, "p2": 0.003, "aspect": 0.001, "skew": 0.001}
"""The prior sigma of each lens term. Lengths are fractions of the focal length."""
FIXED_SIGMA = 1e-8  # The prior sigma of a parameter that is not adjusted.
WATER_ROW, GNSS_ROW = -2, -1
LEVEL, SLOPE = (WATER_ROW, 0), (WATER_ROW, slice(1, 3))
LEVER_ARM, GNSS_SHIFT = (GNSS_ROW, slice(3)), (GNSS_ROW, slice(3, 6))
NO_WATER = Water(-1e4, source="none", refractive_index=1.0)


def _offset_lens(lens: Lens, offsets: Float64) -> Lens:
    f, cx, cy, k1, k2, k3, p1, p2, aspect, skew = offsets[: len(LENS_SIGMAS)].tolist()
    terms = {"cx": cx * lens.fy, "cy": cy * lens.fy, "skew": skew * lens.fy, "fx": (f + aspect) * lens.fx}
    terms |= {"fy": f * lens.fy, "k1": k1, "k2": k2, "k3": k3, "p1": p1, "p2": p2}
    return replace(lens, **{name: getattr(lens, name) + offset for name, offset in terms.items()})


def scale_focal_length(lens: Lens, scale: float) -> Lens:
    """The distortion in pixels is unchanged."""
    powers = {"fx": 1, "fy": 1, "skew": 1, "p1": 1, "p2": 1, "k1": 2, "k2": 4, "k3": 6, "k4": 8}
    return replace(lens, **{name: getattr(lens, name) * scale**power for name, power in powers.items()})


class PositionPriors(NamedTuple):
    """Each [n, 3]. An infinite sigma means no prior."""

    mean_m: Float64
    sigma_m: Float64

    @classmethod
    def from_count(cls, count: int) -> Self:
        return cls(np.zeros((count, 3)), np.full((count, 3), np.inf))


@dataclass(frozen=True)
class Block:
    initial_survey: Survey
    initial_water: Water
    tracks: Tracks
    points_m: Float64
    is_floodable: Mask  # False for points that are dry even if they lie below the water level.
    control: PositionPriors  # One per point, as `antennas` has one per photo.
    antennas: PositionPriors
    parameter_offsets: Float64  # [rows, 6], as is `prior_sigma`, their prior standard deviation about zero.
    prior_sigma: Float64
    noise_px: float = 1.0

    @classmethod
    def from_survey(cls, survey: Survey, antennas: PositionPriors) -> Self:
        """With free poses and lenses, no water and no points."""
        photo_count = len(survey.photos)
        sigma = np.full((photo_count + 2 * len(survey.lenses) + 2, 6), FIXED_SIGMA)
        sigma[:photo_count] = [0.1, 0.1, 0.1, 1e3, 1e3, 1e3]
        sigma[photo_count:WATER_ROW].reshape(-1, 12)[:, : len(LENS_SIGMAS)] = list(LENS_SIGMAS.values())
        tracks, control = Tracks(np.empty(0, int), np.empty(0, int), np.empty((0, 2))), PositionPriors.from_count(0)
        return cls(survey, NO_WATER, tracks, np.empty((0, 3)), np.empty(0, bool), control, antennas, 0 * sigma, sigma)

    @property
    def photo_rows(self) -> slice:
        return slice(len(self.initial_survey.photos))

    @property
    def lens_rows(self) -> slice:
        return slice(len(self.initial_survey.photos), WATER_ROW)

    @property
    def focal_index(self) -> tuple[slice, int]:
        return slice(len(self.initial_survey.photos), WATER_ROW, 2), 0

    @property
    def is_control(self) -> Mask:
        return np.isfinite(self.control.sigma_m).any(1)

    @property
    def is_submerged(self) -> Mask:
        return self.is_floodable & (self.water.get_depth_m(self.points_m) > 0)

    @cached_property
    def median_depth_m(self) -> float:
        """The points' z in their cameras' frames."""
        return float(np.median(self.compute_depths_m()))

    @property
    def pixel_m(self) -> float:
        """The median ground sampling distance."""
        return self.median_depth_m / float(np.median([lens.fy for lens in self.initial_survey.lenses]))

    @cached_property
    def poses(self) -> Float64:
        """local_from_camera, [photos, 4, 4]"""
        poses, offsets = self.initial_survey.local_from_cameras, self.parameter_offsets[self.photo_rows]
        poses[:, :3, :3] = poses[:, :3, :3] @ Rotation.from_rotvec(offsets[:, :3]).as_matrix()
        poses[:, :3, 3] += offsets[:, 3:]
        return poses

    def _make_lenses(self, step: Array = 0.0) -> tuple[Lens, ...]:
        offsets = self.parameter_offsets[self.lens_rows].reshape(-1, 12) + step
        return tuple(map(_offset_lens, self.initial_survey.lenses, offsets, strict=True))

    def _make_water(self, step: Array = 0.0) -> Water:
        water = self.initial_water
        level_m, *slope = ([water.level_m, *water.slope] + (self.parameter_offsets[WATER_ROW, :3] + step)).tolist()
        return replace(water, level_m=level_m, slope=(slope[0], slope[1]))

    @cached_property
    def water(self) -> Water:
        return self._make_water()

    @cached_property
    def survey(self) -> Survey:
        return replace(replace_poses(self.initial_survey, self.poses), lenses=self._make_lenses())

    @cached_property
    def lens_indices(self) -> Indices:
        return np.array([photo.lens_index for photo in self.initial_survey.photos])

    @cached_property
    def rows_by_photo(self) -> Indices:
        """The parameter rows that a photo's observations depend on, [photos, 4]."""
        lens_rows = len(self.poses) + 2 * self.lens_indices
        water_rows = np.full_like(lens_rows, len(self.prior_sigma) + WATER_ROW)
        return np.column_stack([np.arange(len(self.poses)), lens_rows, lens_rows + 1, water_rows])

    @property
    def antenna_errors_m(self) -> Float64:
        lever_arm_m, shift_m = self.parameter_offsets[GNSS_ROW].reshape(2, 3)
        return self.poses[:, :3, 3] + self.poses[:, :3, :3] @ lever_arm_m + shift_m - self.antennas.mean_m

    def set_points(self, tracks: Tracks, points_m: Float64, is_floodable: Array) -> Self:
        mask, control = np.broadcast_to(is_floodable, len(tracks)).copy(), PositionPriors.from_count(len(tracks))
        return replace(self, tracks=tracks, points_m=points_m, is_floodable=mask, control=control)

    def triangulate_tracks(self, tracks: Tracks) -> Self:
        return self.set_points(tracks, triangulate_tracks(self.survey, tracks, self.water)[0], True)

    def filter_observations(self, mask: Mask) -> Self:
        tracks, points = self.tracks.filter_observations(mask)
        block = self.set_points(tracks, self.points_m[points], self.is_floodable[points])
        return replace(block, control=PositionPriors(self.control.mean_m[points], self.control.sigma_m[points]))

    def select_points(self, point_mask: Mask) -> Self:
        return self.filter_observations(point_mask[self.tracks.point_index])

    def set_prior_sigma(self, index: Array, sigma: Array) -> Self:
        prior_sigma = self.prior_sigma.copy()
        prior_sigma[index] = sigma
        return replace(self, prior_sigma=prior_sigma)

    def set_offsets(self, index: Array, values: Array) -> Self:
        offsets = self.parameter_offsets.copy()
        offsets[index] = values
        return replace(self, parameter_offsets=offsets)

    def fix_parameters(self, index: Array) -> Self:
        return self.set_prior_sigma(index, FIXED_SIGMA)

    def add_notes(self, *notes: str) -> Self:
        return replace(self, initial_survey=self.initial_survey.add_notes(*notes))

    def translate_scene(self, shift_m: Float64) -> Self:
        """Move the cameras, the points and the water, but not their priors."""
        offsets = self.parameter_offsets.copy()
        offsets[self.photo_rows, 3:] += shift_m
        offsets[LEVEL] += shift_m[2] - np.dot(self.water.slope, shift_m[:2])
        return replace(self, parameter_offsets=offsets, points_m=self.points_m + shift_m)

    def set_water_surface(self, water: Water, is_floodable: Array = True) -> Self:
        """Also move the points vertically, so that their apparent positions are about unchanged."""
        x_m, y_m, z_m = self.points_m.T
        mask = np.broadcast_to(is_floodable, len(z_m)).copy()
        depth_m = self.is_floodable * self.water.get_depth_m(self.points_m).clip(0)
        apparent_z_m = z_m + depth_m * (1 - 1 / self.water.refractive_index)
        z_m = apparent_z_m - mask * (water.get_height_m(x_m, y_m) - apparent_z_m).clip(0) * (water.refractive_index - 1)
        block = replace(self, initial_water=water, points_m=np.column_stack([x_m, y_m, z_m]), is_floodable=mask)
        return block.set_offsets(WATER_ROW, 0)

    def set_floodable_mask(self, mask: Mask) -> Self:
        return replace(self, points_m=self.set_water_surface(self.water, mask).points_m, is_floodable=mask)

    def _iterate_models(self) -> Iterator[tuple[slice, ReprojectionModel]]:
        lenses, water = self._make_lenses(), self.water
        may_refract = self.is_floodable & (water.get_depth_m(self.points_m) > -max(water.tide_m, default=0))
        for _, rows, _ in self.tracks.iterate_chunks():
            points, photos = self.tracks.point_index[rows], self.tracks.photo_index[rows]
            lens = gather_lenses(lenses, self.lens_indices[photos])
            camera = Camera.from_pose(lens, self.poses[photos], water, photos)
            yield rows, ReprojectionModel(camera, self.points_m[points], may_refract[points])

    def compute_depths_m(self) -> Float64:
        """The z of `points_camera_m`, in a third of its memory."""
        return np.concatenate([model.points_camera_m[:, 2].copy() for _, model in self._iterate_models()])

    @cached_property
    def points_camera_m(self) -> Float64:
        """The apparent position of each observation's point in its camera's frame, [observations, 3]."""
        return np.concatenate([model.points_camera_m for _, model in self._iterate_models()])

    @cached_property
    def errors_px(self) -> Float64:
        """Projected minus observed, [observations, 2]."""
        return np.vstack([model.project_points() - self.tracks.pixels[rows] for rows, model in self._iterate_models()])

    def compute_jacobians(self) -> tuple[Array, Array, Float64]:
        """Each observation's parameter rows [n, 4], and its derivatives by them [n, 4, 2, 6] and by its point."""
        photos = self.tracks.photo_index
        by_parameter, by_point = np.empty((len(photos), 4, 2, 6), np.float32), np.empty((len(photos), 2, 3))
        lens_sets = list(map(self._make_lenses, FINITE_DIFFERENCE_STEP * np.eye(12)[: len(LENS_SIGMAS)]))
        waters = list(map(self._make_water, FINITE_DIFFERENCE_STEP * np.eye(3)))
        for rows, model in self._iterate_models():
            lenses = [gather_lenses(lens_set, self.lens_indices[photos[rows]]) for lens_set in lens_sets]
            by_parameter[rows], by_point[rows] = model.compute_jacobians(lenses, waters)
        return self.rows_by_photo.astype(np.int32)[photos], by_parameter, by_point
