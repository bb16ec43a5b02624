"""A triangle mesh of the supported surface, as PLY or OBJ in double precision."""

from pathlib import Path

import numpy as np
import open3d as o3d
from scipy.spatial import KDTree

from exports.clouds.point_clouds import build_point_table, format_ply_header, format_tags
from exports.pieces import concatenate_samples
from exports.placing import Placement
from exports.source import ExportSource
from water_core.arrays import Array, Float32, Float64
from water_core.errors import OutputError

_EDGE_SPACINGS, _MAX_OCTREE_DEPTH, _MIN_SAMPLE_COUNT = 2.0, 11, 100
_MAX_SAMPLE_COUNT = 2_000_000
"""For several pieces. Poisson reconstruction needs all points at once: the meshes of separate pieces would not meet."""


def _reconstruct_mesh(points_m: Float64, normals: Float32, spacing_m: float) -> tuple[Float64, Array, Array]:
    """Local vertices [n, 3], faces [m, 3], and the index of each vertex's nearest point [n]."""
    edge_m, extent_m = _EDGE_SPACINGS * spacing_m, np.ptp(points_m, axis=0).max()
    depth = int(np.clip(np.ceil(np.log2(1.05 * extent_m / edge_m)), 4, _MAX_OCTREE_DEPTH))
    edge_m = max(edge_m, 1.05 * extent_m / 2**depth)
    cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points_m))
    cloud.normals = o3d.utility.Vector3dVector(normals.astype(np.float64))
    with o3d.utility.VerbosityContextManager(o3d.utility.VerbosityLevel.Error):
        mesh, _ = o3d.geometry.TriangleMesh.create_from_point_cloud_poisson(
            cloud.voxel_down_sample(edge_m / 1.3), depth=depth, scale=edge_m * 2**depth / extent_m
        )
    # The Poisson surface closes every gap, and so would give depths where nothing was observed.
    tree, radius_m = KDTree(points_m, balanced_tree=False), max(spacing_m, edge_m / 2)
    mesh.remove_vertices_by_mask(tree.query(mesh.vertices, distance_upper_bound=radius_m, workers=-1)[0] > radius_m)
    vertices_m = np.array(mesh.remove_unreferenced_vertices().vertices)
    return vertices_m, np.array(mesh.triangles), tree.query(vertices_m, workers=-1)[1]


def write_mesh(path: Path, source: ExportSource, placement: Placement) -> None:
    if source.point_count < _MIN_SAMPLE_COUNT:
        raise OutputError(path.name, f"{source.point_count} supported points are too few for a mesh", "export a cloud")
    if len(source.pieces) > 1 and source.point_count > _MAX_SAMPLE_COUNT:
        cause = f"{source.point_count:,} points are over a mesh's limit of {_MAX_SAMPLE_COUNT:,}"
        raise OutputError(path.name, cause, "give a part with `area=WEST SOUTH EAST NORTH`, or export the DEM")
    samples = concatenate_samples(piece.load_samples().select_supported() for piece in source.pieces)
    vertices_m, faces, nearest = _reconstruct_mesh(samples.points_m, samples.normals, source.spacing_m)
    vertices = build_point_table(source.to_map_samples(samples), placement)[nearest]
    vertices["x"], vertices["y"], vertices["z"] = (points := placement.from_local(vertices_m)).T
    if path.suffix.lower() == ".obj":
        colours = np.column_stack([vertices[name] for name in ("red", "green", "blue")]) / 255
        row_format = "v " + " ".join(f"%.{count}f" for count in (*placement.decimals, 3, 3, 3))
        with path.open("w") as file:
            np.savetxt(file, np.hstack([points, colours]), row_format, header="\n".join(format_tags(placement)))
            np.savetxt(file, faces + 1, "f %d %d %d")
        return
    # plyfile writes lists one at a time, which takes longer than the reconstruction.
    header = format_ply_header(len(vertices), placement)
    header += f"element face {len(faces)}\nproperty list uchar int vertex_indices\nend_header\n"
    lists = np.rec.fromarrays([np.full(len(faces), 3), faces], dtype=[("count", "u1"), ("corners", "<i4", 3)])
    path.write_bytes(header.encode() + vertices.tobytes() + lists.tobytes())
