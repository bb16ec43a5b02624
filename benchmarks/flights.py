"""Large simulated flights, and their truth as files."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyproj
from scipy.spatial import ConvexHull

from benchmarks.simulation.coast import Coast
from benchmarks.simulation.coast_flight import CoastFlight
from data_adapters.simulator.flight_files import write_survey
from water_core.arrays import Float64

_X1 = CoastFlight(Coast(seed=1))
FLIGHTS = {
    "x1": _X1,
    "x10": replace(
        _X1, site=Coast(seed=2, plots=(2, 5), heading_rad=np.radians(60)), epsg=25832, origin=(583_200, 6_042_700, 39.6)
    ),
    "mp20": replace(_X1, site=Coast(seed=3, grain_m=0.02), width=5472, aspect=1.5, samples=1, trace_every=16),
}


def get_scored_half_size_m(coast: Coast) -> Float64:
    """The scored area, in the coast's own frame: 44 x 32 m of a single plot."""
    return coast.half_size_m - [0.8, 2.0]


def triangulate_boxes_m(coast: Coast) -> Float64:
    """The wrecks and the jetties, anticlockwise from outside: [n, 3, 3]."""
    cube = np.array(list(itertools.product([-1.0, 1.0], repeat=3)))
    triangles = cube[ConvexHull(cube).simplices]
    triangles = np.where(np.linalg.det(triangles)[:, None, None] > 0, triangles, triangles[:, ::-1])
    return np.concatenate([triangles * box.half_size_m @ box.axes + box.centre_m for box in coast.boxes])


def write_truth(flight: CoastFlight, directory: Path) -> None:
    """Write the true surface as a height grid and a mesh of the boxes, for a scorer that shares no code with us."""
    coast, crs = flight.site, pyproj.CRS.from_epsg(flight.epsg)
    half_m = float(np.ceil((coast.half_size_m @ np.abs(coast.axes[:2, :2])).max() + flight.height_m))
    nodes_m = np.linspace(-half_m, half_m, round(half_m / 0.075) + 1)
    vertices_m = triangulate_boxes_m(coast).reshape(-1, 3)
    directory.mkdir(parents=True)
    np.savez_compressed(
        directory / "surface.npz",
        height_mm=np.round(coast.sample_height_m(*np.meshgrid(nodes_m, nodes_m)) * 1000).astype(np.int32),
        vertices=vertices_m,
        faces=np.arange(len(vertices_m)).reshape(-1, 3),
    )
    np.save(directory / "camera_to_local.npy", flight.compute_poses())
    # That scorer's rectangle is axis-aligned, so it covers only part of a rotated coast.
    rotation, scored_m = np.abs(coast.axes[:2, :2]), get_scored_half_size_m(coast)
    axis_aligned_m = scored_m @ rotation
    truth = {
        "epsg": flight.epsg,
        "origin": pyproj.Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True).transform(*flight.origin),
        "half_extent": half_m,
        "scored_half_extent": (axis_aligned_m * (scored_m / (rotation @ axis_aligned_m)).min()).tolist(),
        "water_slope": [0.0, 0.0],
        "dry_beyond": 1e9,
        "refractive_index": flight.refractive_index,
    }
    (directory / "truth.json").write_text(json.dumps(truth, indent=1))


def get_or_simulate_survey(name: str, directory: Path) -> Path:
    """The survey of one of `FLIGHTS`, in `directory`/`name`/survey. An existing one is reused."""
    survey, ready_marker = directory / name / "survey", directory / name / "ready"
    if not ready_marker.exists():
        write_survey(FLIGHTS[name], survey, masks=False)
        write_truth(FLIGHTS[name], directory / name / "truth")
        ready_marker.touch()
    return survey
