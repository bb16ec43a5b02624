"""Synthetic observations. Rays are traced forwards to make them, independently of the projection that fits them."""

import numpy as np

from data_adapters.simulator.flight import Flight
from water_core.lens import project_direction
from water_core.survey import Photo, Survey
from water_core.water import Water
from water_sfm.adjustment.block import Block
from water_sfm.adjustment.bundle import adjust_block
from water_sfm.adjustment.priors import make_antenna_priors, reweight_antennas
from water_sfm.tracks import Tracks

FLIGHT, SEA = Flight(lines=3, photos_per_line=4, width=960), Water(0.0)


def make_true_survey(flight=FLIGHT, is_nadir=False):
    poses, gnss_m = flight.compute_poses(), flight.compute_gnss_positions_m()
    if is_nadir:
        gnss_m[:, 2] += 18 - poses[:, 2, 3]
        poses[:, :3, :3], poses[:, 2, 3] = np.diag([1.0, -1, -1]), 18
    photos = tuple(Photo("", 0, pose, measured_m) for pose, measured_m in zip(poses, gnss_m, strict=True))
    return Survey(flight.frames, (flight.lens,), photos)


def observe_points(survey, points_m, water, noise_px=0.05, seed=0):
    """Iterate each ray's direction until the refracted ray passes through its point."""
    lens, poses = survey.lenses[0], survey.local_from_cameras
    point_index, photo_index = np.indices((len(points_m), len(poses))).reshape(2, -1)
    origins_m, targets_m, aims_m = poses[photo_index, :3, 3], points_m[point_index], points_m[point_index]
    for _ in range(15):
        directions = (aims_m - origins_m) / np.linalg.norm(aims_m - origins_m, axis=1, keepdims=True)
        rays = water.kink_rays(origins_m, directions, water.get_depth_m(targets_m)[:, None] > 0)
        offsets_m = targets_m - np.where(rays.surface_distance < 1e3, rays.get_points(rays.surface_distance), origins_m)
        aims_m += offsets_m - rays.water_directions * offsets_m[:, 2:] / rays.water_directions[:, 2:]
    x, y, z = np.einsum("nij,ni->jn", poses[photo_index, :3, :3], directions)
    pixels = np.column_stack(project_direction(lens, x / z, y / z))
    pixels += np.random.default_rng(seed).normal(0, noise_px, pixels.shape)
    is_visible = (np.hypot(x, y) < z) & (pixels > 0).all(1) & (pixels < [lens.width, lens.height]).all(1)
    return Tracks(point_index, photo_index, pixels).filter_observations(is_visible, 3)


def observe_site(survey, water=SEA, seed=0, noise_px=0.05):
    """The tracks of random points on the site's ground, and those points."""
    xy_m = np.random.default_rng(seed).uniform([-13, -9], [13, 9], (400, 2))
    points_m = np.column_stack([xy_m, FLIGHT.site.sample_height_m(*xy_m.T)])
    tracks, is_observed = observe_points(survey, points_m, water, noise_px, seed)
    return tracks, points_m[is_observed]


def make_block(survey, tracks, poses_given=False, water=None):
    block = Block.from_survey(survey, make_antenna_priors(survey, poses_given))
    return (block.set_water_surface(water) if water else block).triangulate_tracks(tracks)


def adjust_without_water(survey, tracks, poses_given=False):
    return reweight_antennas(adjust_block(make_block(survey, tracks, poses_given)))
