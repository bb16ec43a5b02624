"""Compare a cloud with an independent reference."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from pyproj import CRS
from scipy.spatial import KDTree

from data_adapters.tables.points import PointTable
from exports.accuracy.assessment import Assessment, compare_with_reference
from exports.accuracy.reading import Dataset, is_table, read_chunks, read_dataset
from exports.accuracy.subsampling import Cloud, subsample_chunks
from water_core.crs import get_plan_crs, parse_crs
from water_core.errors import SurveyError
from water_core.frames import Frames
from water_core.reproject import convert_to_local, create_frames, set_geoid_height
from water_core.survey import Photo, Survey


def _read_check_points(table: PointTable, frames: Frames, cloud: Dataset) -> Dataset:
    """The result and `cloud` are in the local frame."""
    # A table is validated by its distance from the cameras; the cloud's corners substitute for those.
    poses = np.tile(np.eye(4), (2, 1, 1))
    poses[:, :3, 3] = cloud.points.min(0), cloud.points.max(0)
    markers = table.parse_markers(Survey(frames, (), tuple(Photo("", 0, pose) for pose in poses)))
    names, positions_m = zip(*((m.name, m.position_m) for m in markers if m.position_m is not None), strict=True)
    points_m = np.array(positions_m)
    # Sounders also write depths under the heading z, or under none.
    if "height" in table.columns and table.columns.get_heading("height")[:1] in ("", "z", "Z"):
        sample_m = points_m[:: len(points_m) // 1000 + 1]
        nearest = cloud.select_rows(KDTree(cloud.points[:, :2], balanced_tree=False).query(sample_m[:, :2])[1])
        z_m, heights_m = frames.to_crs(np.stack([sample_m, nearest.points]))[..., 2] * frames.system.height_unit_m
        depths_m = np.nan_to_num(nearest.values.get("depth", -heights_m))
        as_height_m, as_depth_m = np.median(np.abs([z_m - heights_m, np.abs(z_m) - depths_m]), 1)
        if as_height_m > max(1, 4 * as_depth_m):
            cause = f"its z is {as_height_m:.2f} m from the cloud as a height, and {as_depth_m:.2f} m as a depth"
            raise SurveyError(table.path, cause, "head it 'depth' and give `water_level`, or head it 'height'")
    return Dataset("check points", points_m, names=names)


def _read_reference(path: Path, crs: CRS | None, frames: Frames, cloud: Dataset) -> Dataset:
    """In the local frame. A file that declares no CRS is in the cloud's."""
    data = read_dataset(path, crs, cloud)
    if data.crs is None or data.crs == cloud.crs or (cloud.crs and data.crs == get_plan_crs(cloud.crs)):
        points_m = frames.from_crs(data.points)
    else:
        points_m = convert_to_local(frames, data.crs, data.points, path)
    if not np.isfinite(points_m).all():
        raise SurveyError(path, f"its points are invalid in {frames.system.crs.name}", "give `reference_crs`")
    return replace(data, points=points_m)


def assess_cloud(
    cloud: Path,
    reference: Path,
    water_level: float | None = None,
    crs: str | None = None,
    reference_crs: str | None = None,
    geoid_height: float | None = None,
) -> Assessment:
    """`cloud` is a cloud, a DEM or a run's directory; `reference` is check points, a cloud, a DEM or a mesh."""
    if cloud.is_dir():
        cloud = next(iter(sorted(cloud.glob("cloud.[lp][al][szy]"))), cloud / "cloud.laz")
    for path in (cloud, reference):
        if not path.is_file():
            raise SurveyError(path, "is not a file", "check the path")
    read_cloud = partial(read_chunks, cloud, parse_crs(crs, "`crs`") if crs else None)
    sample, is_complete = subsample_chunks(read_cloud())
    frames = set_geoid_height(create_frames(sample.crs, np.median(sample.points, 0), cloud), geoid_height)

    def to_local(data: Dataset) -> Dataset:
        values = data.values
        if water_level is not None:
            depth_m = (water_level - data.points[:, 2]) * frames.system.height_unit_m
            values = values | {"depth": np.where(depth_m > 0, depth_m, np.nan)}
        return replace(data, points=frames.from_crs(data.points), values=values)

    local_cloud = Cloud(to_local(sample), None if is_complete else lambda: map(to_local, read_cloud()))
    given_crs = parse_crs(reference_crs, "`reference_crs`") if reference_crs else None
    if is_table(reference):
        data = _read_check_points(PointTable(reference, "bed", given_crs, water_level), frames, local_cloud.sample)
    else:
        data = _read_reference(reference, given_crs, frames, sample)
    return compare_with_reference(local_cloud, data, reference)
