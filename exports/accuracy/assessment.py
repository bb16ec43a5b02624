"""A cloud's errors against a reference. Nothing is fitted first, and no outlier is rejected."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from exports.accuracy.distances import MeshSurface, PointSurface, SurfaceDistances, select_probe_points
from exports.accuracy.iho_orders import compute_order_fractions
from exports.accuracy.reading import Dataset
from exports.accuracy.subsampling import SUBSAMPLE_SIZE, Cloud
from exports.clouds.point_clouds import BED
from exports.context import round_up
from exports.pieces import compute_bounding_box
from water_core.arrays import Array, Float64
from water_core.errors import SurveyError
from water_core.records import RecordFormat

FORMAT = RecordFormat("bathyfacto assessment", 1)
_MAX_COMPARED, _MESH_SAMPLE_COUNT, _MAX_LISTED, _COMPLETENESS_RADII_M = 1_000_000, 200_000, 1000, (0.1, 0.2)


@dataclass(frozen=True)
class Errors:
    """Vertical, cloud minus reference: positive is too high, or too shallow."""

    count: int
    bias_m: float
    median_m: float
    deviation_m: float
    rmse_m: float
    p95_m: float
    """Of the absolute errors."""
    distance_mean_m: float
    """This and the next are of the shortest distance to the surface."""
    distance_p95_m: float
    within_uncertainty: float | None
    """The fraction within the cloud's stated 95 % bound."""


@dataclass(frozen=True)
class Assessment:
    reference: str
    """Its kind."""
    errors: dict[str, Errors]
    """For all points, and for the bed and the land if the cloud distinguishes them."""
    by_depth: dict[str, Errors]
    iho_orders: dict[str, float]
    """The fraction of the bed's errors within each order's vertical limit."""
    reference_points: int
    """All check points; of any other reference, those in the cloud's bounding box."""
    covered: float
    """The fraction of those that the cloud covers in plan."""
    completeness: dict[str, float]
    """The fraction of those with a point of the cloud within each distance."""
    check_points: list[tuple[str, float | None]]
    """The name and error of up to 1,000; None where the cloud has a gap."""


def _summarize_errors(distances: SurfaceDistances, bound_m: Array, mask: Array) -> Errors:
    error_m, distance_m, bound_m = (values[mask] for values in (*distances, bound_m))
    values = [error_m.mean(), np.median(error_m), error_m.std(ddof=min(1, len(error_m) - 1))]
    values += np.sqrt((error_m**2).mean()), np.quantile(np.abs(error_m), 0.95)
    values += distance_m.mean(), np.quantile(distance_m, 0.95)
    is_within = (np.abs(error_m) <= bound_m)[np.isfinite(bound_m)]
    within = float(is_within.mean()) if len(is_within) else None
    return Errors(len(error_m), *(round(float(value), 4) for value in values), within)  # type: ignore[call-arg,arg-type]


def _draw_indices(count: int, max_count: int = _MAX_COMPARED) -> Array:
    """At random, because every nth point of a grid would follow its columns."""
    return np.arange(count) if count <= max_count else np.sort(np.random.default_rng(0).choice(count, max_count, False))


def _select_targets(cloud: Cloud, reference: Dataset, mesh: MeshSurface | None) -> Float64:
    """The reference's points that the cloud should cover."""
    low_m, high_m = compute_bounding_box(cloud.sample.points)[:, :2]
    if mesh:
        return mesh.sample_top(low_m, high_m, _MESH_SAMPLE_COUNT)
    if reference.names:
        return reference.points
    indices = np.flatnonzero(((reference.points[:, :2] >= low_m) & (reference.points[:, :2] <= high_m)).all(1))
    max_count = SUBSAMPLE_SIZE if cloud.read_chunks else _MAX_COMPARED
    return reference.points[indices[_draw_indices(len(indices), max_count)]]


def _group_by_depth(depth_m: Float64) -> dict[str, Array]:
    if not np.isfinite(depth_m).any():
        return {}
    step_m = round_up(max(float(np.nanmax(depth_m)) / 8, 0.5), (1, 2, 5, 10))
    bins = np.floor(depth_m / step_m)
    return {f"{n * step_m + 0:g} to {(n + 1) * step_m:g} m": bins == n for n in np.unique(bins[np.isfinite(bins)])}


def compare_with_reference(cloud: Cloud, reference: Dataset, error_source: Path) -> Assessment:
    """Both are in the same local frame."""
    mesh = None if reference.faces is None else MeshSurface(reference.points, reference.faces)
    targets_m, probes_m = _select_targets(cloud, reference, mesh), select_probe_points(cloud.sample.points)
    nearby = cloud.read_neighbours(np.concatenate([targets_m, probes_m]))
    if not np.isfinite((surface := PointSurface(nearby.points, probes_m)).spacing_m):
        raise SurveyError(error_source, "the cloud has too few points to be compared with it", "give the cloud first")
    compared = cloud.sample.select_rows(_draw_indices(len(cloud.sample.points)))
    # Interpolate the denser dataset. The sparser would attribute to the cloud the relief that the reference lacks.
    if mesh:
        distances = mesh.measure_distances(compared.points)
    elif not reference.names and (dense := PointSurface(reference.points)).spacing_m < surface.spacing_m / 2:
        distances, _ = dense.measure_distances(compared.points)
    else:
        (below_m, distance_m), nearest = surface.measure_distances(targets_m)
        distances, compared = SurfaceDistances(-below_m, distance_m), nearby.select_rows(nearest)
    errors_m = distances.above_m
    if not (is_valid := np.isfinite(errors_m)).any() or not len(targets_m):
        raise SurveyError(error_source, "does not overlap the cloud", "check its CRS, or give `reference_crs`")
    depth_m, bound_m = (compared.values.get(name, np.full(len(errors_m), np.nan)) for name in ("depth", "uncertainty"))
    depth_m = np.where(is_valid, depth_m + errors_m, np.nan)  # The reference's depth.
    is_bed = np.isfinite(depth_m) | (is_valid & (compared.values.get("classification") == BED))
    groups = {"all": is_valid} | ({"bed": is_bed, "land": is_valid & ~is_bed} if is_bed.any() else {})
    nearest_m = KDTree(nearby.points, balanced_tree=False).query(targets_m, distance_upper_bound=1, workers=-1)[0]
    named = zip(reference.names if len(targets_m) <= _MAX_LISTED else (), errors_m.round(4).tolist(), strict=False)
    return Assessment(
        reference=reference.kind,
        errors={name: _summarize_errors(distances, bound_m, mask) for name, mask in groups.items() if mask.any()},
        by_depth={name: _summarize_errors(distances, bound_m, mask) for name, mask in _group_by_depth(depth_m).items()},
        iho_orders=compute_order_fractions(errors_m[is_bed], np.nan_to_num(depth_m[is_bed])),
        reference_points=len(targets_m),
        covered=float(surface.is_covering(targets_m).mean()),
        completeness={f"{radius_m:g} m": float((nearest_m <= radius_m).mean()) for radius_m in _COMPLETENESS_RADII_M},
        check_points=[(name, None if np.isnan(error_m) else error_m) for name, error_m in named],
    )
