"""Samples whose truth is known in closed form."""

import numpy as np
from pyproj import CRS

from exports.context import ExportContext, MapSamples
from exports.formats import choose_target, write_target
from exports.options import ExportOptions
from exports.pieces import to_pieces
from exports.source import ExportSource
from water_core.crs import to_wkt
from water_core.frames import Frames, Geoid
from water_core.lens import Lens
from water_core.surface_samples import SurfaceSamples
from water_core.survey import Bounds, Photo, Survey
from water_core.water import Water

UTM = Frames(to_wkt(CRS("EPSG:25833")), (345_678.0, 5_432_100.0, 40.0), (1.0, -2.0, 3.0), 12.5)
FEET = Frames(to_wkt(CRS("EPSG:2229+6360")), (6_450_000.0, 1_800_000.0, 100.0), geoid=Geoid(-35.0, "given"))
DEGREES = Frames(to_wkt(CRS("EPSG:4326")), (18.5, 60.0, 25.0))
LOCAL = Frames(None, (100.0, 200.0, 10.0))
NORMAL = np.array([-0.25, -0.05, 1]) / np.linalg.norm([-0.25, -0.05, 1])


def compute_beach_height_m(x, y):
    """Crosses the water, which is at z = 0, near x = 4."""
    return 0.25 * x + 0.05 * y - 1


def is_in_hole(x, y, margin=0.0):
    return np.hypot(x + 4, y - 1) < 1.5 + margin


def is_on_deck(x, y, margin=0.0):
    return (np.abs(x + 0.5) < 1 + margin) & (np.abs(y + 3) < 0.6 + margin)


def make_beach(frames=UTM, deck=False, **options):
    """16 by 10 m of sloping plane, with a round unsupported hole, and optionally a deck 1 m over the water."""
    x, y = (axis.ravel() + 0.05 for axis in np.meshgrid(np.arange(-80, 80) / 10, np.arange(-50, 50) / 10))
    points = np.column_stack([x, y, compute_beach_height_m(x, y)])
    normals = np.tile(NORMAL, (len(x), 1))
    if deck:
        top = points[is_on_deck(x, y)] * [1, 1, 0] + [0, 0, 1]
        points, normals = np.vstack([points, top]), np.vstack([normals, np.tile([0, 0, 1], (len(top), 1))])
    bound = np.where(is_in_hole(*points[:, :2].T), np.inf, 0.05).astype(np.float32)
    rgb, views = np.tile(np.uint8([200, 150, 90]), (len(points), 1)), np.full(len(points), 9, np.uint16)
    samples = SurfaceSamples(points, normals.astype(np.float32), rgb, points[:, 2] < 0, views, bound, bound * 1.5)
    poses = np.tile(np.diag([1.0, -1, -1, 1]), (9, 1, 1))
    poses[:, :3, 3] = [(east, north, 100) for east in (-5, 0, 5) for north in (-5, 0, 5)]
    photos = tuple(Photo(f"{n}", 0, pose, pose[:3, 3] + [0, 0, 0.02]) for n, pose in enumerate(poses))
    lens, bounds = Lens(800, 600, 2000.0, 2000.0, 400.0, 300.0), Bounds((-8.0, -5.0, -4.0), (8.0, 5.0, 2.0), 0.05)
    survey = Survey(frames, (lens,), photos, (), Water(0.0), bounds)
    return MapSamples(samples, ExportContext(survey, ExportOptions(**options)))


def export_file(path, map_samples, **target):
    source = ExportSource(to_pieces(map_samples.candidates), map_samples.context.survey, map_samples.context.options)
    return write_target(choose_target(path, **target), source)
