"""Samples from a simulated dive's true ranges, or from ranges with a trained model's errors, and their true errors."""

import cv2
import numpy as np

from data_adapters.simulator.ray_caster import BOX, ELLIPSOID
from water_core.frames import Frames
from water_core.lens import compute_pixel_directions
from water_core.photo_store import WATER, PhotoStore
from water_core.surface_samples import PhotoHits
from water_core.survey import Photo, Survey
from water_mvs.support.sampling import sample_surface
from water_sfm.dive.scene import set_scene_bounds


class RenderedDive:
    def __init__(self, dive):
        indices = range(dive.frame_count)
        self.dive, self.frames = dive, [dive.render_frame(index) for index in indices]
        self.directions = compute_pixel_directions(dive.lens) @ dive.poses[:, None, :3, :3].mT
        self.range_m = np.stack([np.where(frame.range_m > 0, frame.range_m, np.nan) for frame in self.frames])
        self.store = PhotoStore.allocate_pixels([dive.lens] * dive.frame_count, dive.poses, indices)
        self.store.pixels[:, :3] = np.reshape([frame.photo for frame in self.frames], (-1, 3))
        self.store.pixels[:, 3] = WATER
        photos = tuple(Photo(str(index), 0, pose) for index, pose in enumerate(dive.poses))
        survey = Survey(Frames(None, (0.0, 0.0, 0.0)), (dive.lens,), photos, underwater=True)
        self.survey = set_scene_bounds(survey, self.to_points_m(self.range_m)[self.range_m < 15][::50], "dive")

    def to_points_m(self, range_m):
        return self.dive.poses[:, None, None, :3, 3] + range_m[..., None] * self.directions

    def perturb_ranges_m(self, amplitude_m):
        """Add sinusoids of `amplitude_m` at 5 m from the centre, which grow with distance, and blur the silhouettes."""
        rng, points_m = np.random.default_rng(0), self.to_points_m(self.range_m).astype(np.float32)
        wavenumbers = rng.normal(0, 1, (3, 8)) * np.geomspace(1, 8, 8)
        waves = np.sin(points_m @ wavenumbers.astype(np.float32)).sum(-1) / 2
        radius = np.linalg.norm(points_m - self.dive.poses[:, :3, 3].mean(0), axis=-1) / 5
        range_m = self.range_m + amplitude_m * waves * (0.3 + radius**2) / np.maximum(-self.directions[..., 2], 0.2)
        return np.stack([cv2.GaussianBlur(image, (0, 0), 1.0) for image in range_m])

    def sample_surface(self, range_m=None, stride=1, store=None, survey=None):
        points_m = self.to_points_m(self.range_m if range_m is None else range_m)
        frames, step = zip(points_m, self.frames, strict=True), slice(stride // 2, None, stride)
        images = (np.dstack([xyz_m, frame.clear / 255, np.ones_like(frame.range_m)]) for xyz_m, frame in frames)
        hits = (PhotoHits(image[step, step].astype(np.float32), stride) for image in images)
        return sample_surface(hits, store or self.store, None, survey or self.survey)


def compute_errors_m(dive, points_m):
    """To the nearest surface: vertical over the terrain, and very nearly the shortest distance to a solid."""
    errors_m = np.abs(points_m[:, 2] - dive.seabed.sample_height_m(points_m))
    for shape, centre_m, solid_from_local, radius_m, _ in zip(*dive.solids, strict=True):
        nearby = np.flatnonzero(np.abs(points_m[:, 0] - centre_m[0]) < radius_m + 0.5)
        points, scales = (points_m[nearby] - centre_m) @ solid_from_local.T, np.linalg.norm(solid_from_local, axis=1)
        round_axes = 3 if shape == ELLIPSOID else 0 if shape == BOX else 2
        distances_m = list(((np.abs(points) - 1) / scales).T[round_axes:])
        if round_axes:
            radius = np.linalg.norm(points[:, :round_axes], axis=1)
            distances_m.append((radius - 1) * radius / np.linalg.norm((points * scales)[:, :round_axes], axis=1))
        errors_m[nearby] = np.minimum(errors_m[nearby], np.abs(np.max(distances_m, 0)))
    return errors_m
