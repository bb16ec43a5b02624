"""The coverage of a run's uncertainty bounds against a survey's truth, over all its outputs.

Usage: python -m benchmarks.uncertainty RUN TRUTH [--scorer FILE]
"""

import json
import runpy
from pathlib import Path

import laspy
import numpy as np
import rasterio
import tyro
from scipy.stats import spearmanr

from water_core.arrays import Array


def _print_coverage(name: str, errors_m: Array, bounds_m: Array) -> None:
    print(
        f"{name}: {len(errors_m):,}; within the bound {(errors_m <= bounds_m).mean():.1%}; "
        f"median bound {np.median(bounds_m):.3f} m; rank correlation {spearmanr(errors_m, bounds_m)[0]:.2f}; "
        f"off by over 25 cm {(errors_m > 0.25).mean():.2%}"
    )


def _read_band(path: Path, band_index: int) -> Array:
    with rasterio.open(path) as raster:
        return raster.read(band_index, masked=True)


def main(run: Path, truth: Path, /, scorer: Path = Path("../shared/tools/score_cloud.py")) -> None:
    scorer_module, metadata = runpy.run_path(str(scorer)), json.loads((truth / "truth.json").read_text())
    scene, cloud = scorer_module["true_surface"](truth, metadata["half_extent"]), laspy.read(run / "cloud.laz")
    is_dive = "epsg" not in metadata
    signed_m, normals = scorer_module["residuals"](
        scene, cloud.xyz if is_dive else scorer_module["to_local"](cloud.xyz, metadata)
    )
    upward = np.abs(normals[:, 2])
    _print_coverage("points", np.abs(signed_m) / np.where(upward > 0.5, upward, 1), np.array(cloud["uncertainty"]))
    if is_dive:
        height_m = _read_band(run / "dem.tif", 1)
        cells = np.nonzero(~height_m.mask)
        with rasterio.open(run / "dem.tif") as raster:
            above_m = np.column_stack([*raster.xy(*cells), np.full(len(cells[0]), top_m := height_m.max() + 10)])
        true_m = top_m - scorer_module["first_hits"](scene, above_m, np.array([0, 0, -1]))
        _print_coverage(
            "height cells", np.abs(height_m.data[cells] - true_m), _read_band(run / "uncertainty.tif", 1).data[cells]
        )
        return
    depth_m = _read_band(run / "depth.tif", 1)
    cells = np.nonzero(~depth_m.mask)
    with rasterio.open(run / "depth.tif") as raster:
        xy = raster.xy(*cells)
    points_m = scorer_module["to_local"](
        np.column_stack([*xy, _read_band(run / "water_surface.tif", 1).data[cells]]), metadata
    )
    points_m[:, 2] = points_m[:, :2] @ metadata["water_slope"]
    true_m = np.nan_to_num(
        scorer_module["first_hits"](scene, points_m, np.array([0, 0, -1])), posinf=0
    )  # Infinite on land.
    _print_coverage(
        "depth cells", np.abs(depth_m.data[cells] - true_m), _read_band(run / "uncertainty.tif", 2).data[cells]
    )


if __name__ == "__main__":
    tyro.cli(main)
