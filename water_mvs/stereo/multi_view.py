"""The photo-consistent surface of a dive: match each photo against its source views, coarse to fine, and fuse."""

from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from water_core.arrays import Array, Float32, Float64
from water_core.camera import rotate_to_camera
from water_core.camera_table import project_straight
from water_core.kernels import serial_kernel
from water_core.lens import Lens
from water_core.photo_store import PhotoStore
from water_core.photo_views import build_photo_views
from water_core.progress import map_in_threads
from water_mvs.components import remove_small_components
from water_mvs.source_views import MATCHED_VIEW_COUNT
from water_mvs.stereo.patch_match import compute_pixel_maps, pack_neighbours, refine_planes
from water_mvs.stereo.pinholes import compute_normalized_coordinates
from water_mvs.surfels import Surfels, SurfelVisibility, make_surfels, normalize_vectors

_MIN_SCORE, _MIN_COMPONENT_NODES = 0.12, 24
_MIN_COARSEST_SIDE_PX = 100


class _Level(NamedTuple):
    """The planes of every photo at one downscale factor, as `patch_match` defines them."""

    factor: int
    cameras: Array
    source_views: list[Array]
    planes: Float32
    """Photo by photo, in row-major order: [nodes, 3]."""
    scores: Float32

    def get_photo_nodes(self, index: int) -> tuple[Float32, Float32]:
        """Views of one photo's planes [rows, columns, 3] and scores [rows, columns]."""
        width, height, pixel_offset = (int(self.cameras[name][index]) for name in ("width", "height", "pixel_offset"))
        nodes = slice(pixel_offset // 4, (pixel_offset + width * height) // 4)
        return self.planes[nodes].reshape(-1, width // 2, 3), self.scores[nodes].reshape(-1, width // 2)


def upsample_planes(planes: Float32) -> Float32:
    """The same planes at the next finer level."""
    finer = planes.repeat(2, 0).repeat(2, 1) * np.array([1, 0.5, 0.5], np.float32)
    row, column = np.ogrid[: finer.shape[0], : finer.shape[1]]
    finer[..., 0] += finer[..., 1] * (column % 2 * 2 - 1) + finer[..., 2] * (row % 2 * 2 - 1)
    return finer


def _match_level(store: PhotoStore, source_views: list[Array], factor: int, initial: list, is_first: bool) -> _Level:
    cameras, intensity, _ = build_photo_views(store, None, factor)
    images = zip(np.split(intensity, cameras["pixel_offset"][1:]), cameras["width"].astype(int), strict=True)
    words = np.concatenate([pack_neighbours(image.reshape(-1, width)) for image, width in images])
    all_planes = np.concatenate([planes.reshape(-1, 3) for planes in initial])
    level = _Level(factor, cameras, source_views, all_planes, np.zeros(len(all_planes), np.float32))
    pass_count = 6 if is_first else 3 if factor > 1 else 2
    random_normals = np.random.default_rng(0).standard_normal((pass_count, 1024, 3), np.float32)

    def match_photo(index: int) -> None:
        planes, scores = level.get_photo_nodes(index)
        if len(table := cameras[[index, *source_views[index][:MATCHED_VIEW_COUNT]]]) > 1:
            search_limit = 2 * float(np.quantile(planes[..., 0], 0.95)) if factor > 1 or is_first else 0.0
            scores[:] = refine_planes(words, table, compute_pixel_maps(table), planes, random_normals, search_limit)
            for k in (1, 2):  # A slope is far noisier than a depth, so the median of its neighbours is better.
                planes[..., k] = cv2.medianBlur(planes[..., k].copy(), 5)

    list(map_in_threads(match_photo, range(len(store))))
    return level


@serial_kernel
def _check_consistency(
    cameras: Array, planes: Float32, scores: Float32, rays: Float64, normals: Float64, tolerances: Float64
) -> Array:
    """Compare the ends of `rays` [n, 3] from the first camera with the planes of the other cameras.

    Returns [n, 4]: the number that agree within the relative depth `tolerances`, the sum of their offsets along the
    normal, whether any of them is nearer, and the number that see past the point.
    """
    result, origin = np.zeros((len(rays), 4)), cameras[0].centre_m
    for camera in cameras[1:]:
        for k in range(len(rays)):
            x, y, z = rays[k, 0] + origin[0], rays[k, 1] + origin[1], rays[k, 2] + origin[2]
            u, v = project_straight(camera, x, y, z)
            node = camera.pixel_offset // 4 + int(v) // 2 * (int(camera.width) // 2) + int(u) // 2
            if u < 0 or scores[node] < _MIN_SCORE:
                continue
            x, y, z = x - camera.centre_m[0], y - camera.centre_m[1], z - camera.centre_m[2]
            inverse_depth = planes[node, 0] + planes[node, 1] * (u % 2 - 1) + planes[node, 2] * (v % 2 - 1)
            offset = 1 / (inverse_depth * rotate_to_camera(camera.rotation, (x, y, z))[2]) - 1
            along_normal = x * normals[k, 0] + y * normals[k, 1] + z * normals[k, 2]
            if abs(offset) < tolerances[k] and along_normal < 0:
                result[k, 0], result[k, 1] = result[k, 0] + 1, result[k, 1] + offset * along_normal
                if x * x + y * y + z * z < rays[k, 0] ** 2 + rays[k, 1] ** 2 + rays[k, 2] ** 2:
                    result[k, 2] = 1
            result[k, 3] += offset > 4 * tolerances[k]
    return result


def create_plane_surfels(planes: Float32, lens: Lens, rotation: Float64, mask: Array) -> Surfels:
    """At the nodes of `planes` [rows, columns, 3] in `mask`, in local axes relative to the camera's centre."""
    (inverse_depth, by_u, by_v), (x, y) = planes[mask].T, compute_normalized_coordinates(lens, 2)[:, mask]
    by_x, by_y = by_u * lens.fx, by_v * lens.fy
    normals = -normalize_vectors(np.column_stack([by_x, by_y, inverse_depth - by_x * x - by_y * y])) @ rotation.T
    rays_m = np.column_stack([x, y, np.ones(len(x))]) / inverse_depth[:, None] @ rotation.T
    surfels = make_surfels(rays_m, normals, normalize_vectors(rays_m), 2 / (lens.fx * inverse_depth))
    return surfels._replace(ranges_m=np.linalg.norm(rays_m, axis=1))


def _fuse_photo(
    level: _Level, store: PhotoStore, existing: SurfelVisibility | None, min_count: int, index: int
) -> Surfels:
    """Surfels in a photo's gaps among the `existing` ones, where `min_count` sources agree and none is nearer."""
    cameras = level.cameras[[index, *level.source_views[index]]]
    (planes, scores), lens = level.get_photo_nodes(index), store.lenses[index].downscale_intrinsics(level.factor)
    is_matched, centres_m = scores >= _MIN_SCORE, cameras["centre_m"]
    surfels = create_plane_surfels(planes, lens, cameras["rotation"][0], is_matched)
    baselines_m = np.linalg.norm(centres_m[1 : MATCHED_VIEW_COUNT + 1] - centres_m[0], axis=1)
    disparities_px = planes[is_matched, 0] * lens.fx * (baselines_m.mean() if len(baselines_m) else 1)
    tolerances = (1 / (disparities_px + 1e-9)).clip(0.002, 0.05)  # About one pixel of disparity.
    rays_m, normals = surfels.centres_m, surfels.normals
    checks = _check_consistency(cameras, level.planes, level.scores, rays_m, normals, tolerances)
    count, offset_sum_m, has_nearer, conflict_count = checks.T
    is_selected = np.zeros_like(is_matched)
    is_selected[is_matched] = (count >= min_count) & (3 * conflict_count < count)
    is_selected = remove_small_components(is_selected, _MIN_COMPONENT_NODES)
    if existing:
        is_selected &= find_gaps(existing, index, 2 * level.factor)
    surfels = surfels._replace(centres_m=centres_m[0] + rays_m + normals * (offset_sum_m / (count + 1))[:, None])
    return surfels.select_rows(is_selected[is_matched] & (has_nearer == 0))


def find_gaps(visibility: SurfelVisibility, index: int, step: int) -> Array:
    """Whether each block of `step` x `step` pixels of a photo is mostly free of surfels, [rows, columns]."""
    is_empty = np.isinf(visibility.render_ranges(index)[0]).astype(np.float32)
    return cv2.resize(is_empty, None, None, 2 / step, 2 / step, cv2.INTER_AREA) > 0.4


def remove_superseded_surfels(surfels: Surfels, occluders: Surfels, store: PhotoStore) -> Surfels:
    """Remove those that another photo sees from much nearer."""
    combined = Surfels.concatenate_rows([surfels, occluders._replace(ranges_m=0 * occluders.ranges_m)])
    is_retained = np.ones(len(surfels.ranges_m), bool)
    for superseded in map_in_threads(SurfelVisibility(combined, store, None).find_superseded, range(len(store))):
        is_retained[superseded] = False
    return surfels.select_rows(is_retained)


def match_photos(store: PhotoStore, source_views: list[Array], inverse_depths: list[Array]) -> tuple[Surfels, Surfels]:
    """The surfels that three photos agree on, and those that only two do.

    `store` holds pinhole photos, and `inverse_depths` an initial value for each block of 16 x 16 pixels of each.
    """
    max_side_px, indices = max(max(lens.width, lens.height) for lens in store.lenses), range(len(store))
    factors = [factor for factor in (8, 4, 2, 1) if max_side_px >= _MIN_COARSEST_SIDE_PX * factor or factor == 1]
    planes = [(values[..., None] * [1, 0, 0]).astype(np.float32) for values in inverse_depths]
    planes = [values.repeat(8 // factors[0], 0).repeat(8 // factors[0], 1) for values in planes]
    levels = [_match_level(store, source_views, factors[0], planes, True)]
    for factor in factors[1:]:
        planes = [upsample_planes(levels[-1].get_photo_nodes(index)[0]) for index in indices]
        levels.append(_match_level(store, source_views, factor, planes, False))
    parts: list[Surfels] = []
    # Faint texture matches only at a coarser level, and needs no finer surfels. The last pass accepts two photos.
    for level, min_count in [*((level, 2) for level in reversed(levels)), (levels[-2:][0], 1)]:
        existing = SurfelVisibility(Surfels.concatenate_rows(parts), store, None) if parts else None
        new = Surfels.concatenate_rows(map_in_threads(partial(_fuse_photo, level, store, existing, min_count), indices))
        parts.append(remove_superseded_surfels(new, existing.surfels if existing else new.select_rows(slice(0)), store))
    return Surfels.concatenate_rows(parts[:-1]), parts[-1]
