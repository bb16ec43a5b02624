"""Time, memory and disk of `export` and `assess` on the samples of a synthetic river of any number of tiles.

python -m benchmarks.deliverables DIRECTORY --tiles 10
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tyro
from pyproj import CRS

from bathyfacto.workflow.tiling import TILES_FILE
from exports.surface import SurfaceProvenance, save_surface
from water_core.arrays import Float64
from water_core.crs import to_wkt
from water_core.frames import Frames
from water_core.lens import Lens
from water_core.surface_samples import SurfaceSamples
from water_core.survey import Bounds, Photo, Survey
from water_core.water import Water

_SIDE, _SPACING_M = 894, 0.1
_TILE_M = _SIDE * _SPACING_M
_FRAMES = Frames(to_wkt(CRS("EPSG:25833")), (345_678.0, 5_432_100.0, 40.0))


def _compute_centreline_m(x_m: Float64) -> Float64:
    """The river runs north-east, and meanders."""
    return 0.8 * x_m + 25 * np.sin(x_m / 60)


def _compute_bed_height_m(x_m: Float64, y_m: Float64) -> Float64:
    return 1 - 5 * np.exp(-(((y_m - _compute_centreline_m(x_m)) / 35) ** 2)) + 0.2 * np.sin(x_m / 2) * np.sin(y_m / 3)


def _generate_chunks(corners_m: Float64) -> Iterator[SurfaceSamples]:
    rng, count = np.random.default_rng(0), _SIDE**2
    for corner_m in corners_m:
        xy_m = (
            corner_m
            + (np.indices((_SIDE, _SIDE))[::-1].reshape(2, -1).T + rng.normal(0.5, 0.1, (count, 2))) * _SPACING_M
        )
        z_m = _compute_bed_height_m(*xy_m.T) + rng.normal(0, 0.01, count)
        rgb = rng.normal(160, 10, (count, 1)) * np.exp(z_m.clip(None, 0)[:, None] * [0.3, 0.1, 0.1])
        bound_m = np.where(z_m < -4.1, np.inf, rng.uniform(0.03, 0.06, count) - 0.01 * z_m).astype(np.float32)
        normals, view_counts = np.tile(np.float32([0, 0, 1]), (count, 1)), np.full(count, 9, np.uint16)  # type: ignore[arg-type]
        yield SurfaceSamples(
            np.column_stack([xy_m, z_m]), normals, rgb.astype(np.uint8), z_m < 0, view_counts, bound_m, bound_m
        )


def _write_run(run_directory: Path, tiles: int) -> None:
    x_m = (np.arange(tiles) - (tiles - 1) / 2) * _TILE_M
    centres_m = np.column_stack([x_m, _compute_centreline_m(x_m).round(1)])
    poses = np.tile(np.diag([1.0, -1, -1, 1]), (3 * tiles, 1, 1))
    poses[:, :3, 3] = [(x + east, y, 100) for x, y in centres_m for east in (-30, 0, 30)]
    bounds = Bounds((*centres_m.min(0) - _TILE_M / 2, -5), (*centres_m.max(0) + _TILE_M / 2, 2), _SPACING_M / 2)
    photos = tuple(Photo(str(photo_index), 0, pose) for photo_index, pose in enumerate(poses))
    survey = Survey(_FRAMES, (Lens(4000, 3000, 2000.0, 2000.0, 2000.0, 1500.0),), photos, (), Water(0.0), bounds)
    save_surface(
        _generate_chunks(centres_m - _TILE_M / 2),
        SurfaceProvenance(survey, "bathyfacto", "cpu", 0, "", tiles=tiles),
        run_directory / "surface",
    )
    (run_directory / TILES_FILE).touch()
    x_m, y_m = (centres_m.repeat(2000, 0) + np.random.default_rng(0).uniform(-40, 40, (2000 * tiles, 2)))[::tiles].T
    check_points = _FRAMES.to_crs(np.column_stack([x_m, y_m, _compute_bed_height_m(x_m, y_m)]))
    np.savetxt(run_directory / "checks.csv", check_points, "%.4f", ",", header="x,y,z", comments="")


def _time_command(name: str, millions: float, *arguments: object) -> None:
    start_time = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "bathyfacto", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start_time
    assert not status, name
    print(f"{name}: {seconds:.1f} s, {seconds / millions:.2f} s a million samples, peak {usage.ru_maxrss / 1e6:.2f} GB")


def main(directory: Path, /, tiles: int = 10, export: bool = True, assess: bool = True) -> None:
    run_directory, output, millions = directory / f"run-{tiles}", directory / f"output-{tiles}", tiles * _SIDE**2 / 1e6
    if not run_directory.exists():
        _write_run(run_directory, tiles)
    if export:
        shutil.rmtree(output, ignore_errors=True)
        _time_command("export", millions, "export", run_directory, "--output", output)
        sizes = {path.name: path.stat().st_size for path in sorted(output.iterdir())}
        sizes["surface/"] = sum(path.stat().st_size for path in (run_directory / "surface").iterdir())
        print("bytes a sample:", ", ".join(f"{name} {size / millions / 1e6:.1f}" for name, size in sizes.items()))
    for name in ("cloud.laz", "dem.tif") * assess:
        _time_command(f"assess {name}", millions, "assess", output / name, "--reference", run_directory / "checks.csv")


if __name__ == "__main__":
    tyro.cli(main)
