"""Tracks where features cannot be matched: a target photo is warped onto a source photo by depth and pose, and the
source's patches are aligned to it by intensity. This needs no descriptor, so it works with far less contrast."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from water_core.arrays import Array, Float32, Float64
from water_core.camera import Camera, project_through_lens
from water_core.contrast import normalize_contrast_uint8
from water_core.frames import transform_points
from water_core.lens import Lens, unproject_pixel
from water_core.photo_reader import PhotoReader
from water_core.progress import map_in_threads
from water_core.survey import Photo, Survey
from water_sfm.dive.depth_priors import DepthPrior, DepthPriors, unproject_depth_map
from water_sfm.dive.scene import sample_nearest
from water_sfm.matching.features import read_photo
from water_sfm.similarity import make_affine, replace_poses
from water_sfm.tracks import Tracks

type Level = list[NDArray[np.uint8]]  # The contrast-normalized image of every photo at one pyramid level.
_LEVEL_SIDES_PX = (160, 300, 560, 1040)
_PATCH_PX, _SEARCH_RADIUS_PX = 17, 26
"""In a level's pixels. On the coarsest level, the search radius is about 12 degrees."""
_OFFSETS = np.dstack(np.meshgrid(*[np.arange(_PATCH_PX) - _PATCH_PX // 2] * 2)).reshape(-1, 2).astype(np.float32)
_MIN_CORRELATION, _MIN_PATCHES, _MIN_OVERLAP, _MAX_PARALLAX, _MAX_STEP_ERROR_RAD = 0.55, 6, 0.15, 1.0, 0.07
_STRONG_CORRELATION, _MIN_STRONG_FRACTION = 0.7, 0.08
"""Between unrelated photos an eighth of the patches reach a correlation of 0.5, but at most 5 % reach this one."""


class WeightedTracks(NamedTuple):
    tracks: Tracks  # A point's first observation is its source patch.
    relative_sigmas: Float64  # Of each observation, up to a factor that all levels share.

    def append_tracks(self, other: WeightedTracks) -> WeightedTracks:
        return WeightedTracks(self.tracks + other.tracks, np.append(self.relative_sigmas, other.relative_sigmas))


class _View(NamedTuple):
    """A photo at one pyramid level. OpenCV's pixel coordinates are half a pixel less than those of `lens`."""

    image: NDArray[np.uint8]
    lens: Lens


def build_pyramid(survey: Survey, reader: PhotoReader) -> list[Level]:
    """The coarsest level comes first."""
    longest = max(max(lens.width, lens.height) for lens in map(survey.get_lens, survey.photos))
    sides = [*(side for side in _LEVEL_SIDES_PX[:-1] if 1.3 * side < longest), min(longest, _LEVEL_SIDES_PX[-1])]

    def make_images(photo: Photo) -> list[NDArray[np.uint8]]:
        rgba, images = read_photo(survey, photo, reader), []
        weight = (rgba[..., 3] == 255).astype(np.float32)
        if photo.rejected:
            weight *= ~reader.read_mask(photo.rejected, survey.get_lens(photo))
        grey = cv2.cvtColor(rgba.astype(np.float32), cv2.COLOR_RGBA2GRAY)
        for side in sides:
            size = [round(length * side / max(grey.shape)) for length in grey.shape[::-1]]
            image, coverage = (cv2.resize(layer, size, interpolation=cv2.INTER_AREA) for layer in (grey, weight))
            image = normalize_contrast_uint8(cv2.GaussianBlur(image, (0, 0), 0.8), 4.0)
            images.append(np.where(cv2.erode(coverage, np.ones((5, 5))) > 0.99, image, np.uint8(128)))
        return images

    return list(map(list, zip(*map_in_threads(make_images, survey.photos), strict=True)))


def select_target_photos(survey: Survey, priors: DepthPriors, near_count: int, far_count: int) -> list[list[int]]:
    """For each photo, the `near_count` with the most similar view, and `far_count` more at increasing baselines."""
    poses, targets = survey.local_from_cameras, list[list[int]]([] for _ in priors)
    if not (depth_maps := {index: prior.depth_m for index, prior in enumerate(priors) if prior}):
        return targets
    centres_m, median_depth_m = poses[:, :3, 3], np.median(list(map(np.median, depth_maps.values())))
    keys_m = np.hstack([centres_m, centres_m + median_depth_m * poses[:, :3, 2]])
    nearest = KDTree(keys_m).query(keys_m, list(range(1, min(len(poses), 40) + 1)))[1]
    for index, depth_m in depth_maps.items():
        lens, others = survey.get_lens(survey.photos[index]), nearest[index][nearest[index] != index]
        points_m = transform_points(poses[index], unproject_depth_map(lens, depth_m)[3::6, 3::6].reshape(-1, 3))
        weights = 1 / depth_m[3::6, 3::6].ravel()  # Near ground counts for more, since the water attenuates the rest.
        is_visible = Camera.from_pose(lens, poses[others, None]).project_points(points_m).is_visible
        overlap = is_visible @ weights / weights.sum()
        parallax = np.linalg.norm(centres_m[others] - centres_m[index], axis=1) * np.median(weights)
        order = np.argsort(parallax + 0.5 * (1 - overlap), kind="stable")
        candidates = others[order][((overlap > _MIN_OVERLAP) & (parallax < _MAX_PARALLAX))[order]].tolist()
        # Adjacent frames come first: their relative poses are accurate even after drift.
        candidates.sort(key=lambda other: abs(other - index) > 1)
        near, far = candidates[:near_count], candidates[near_count:]
        targets[index] = near + [far[k] for k in sorted({len(far) * k // far_count for k in range(far_count) if far})]
    return targets


def _detect_corners(image: Array, count: int) -> Float32:
    """The strongest corner in each of about `count` cells, as (column, row), [n, 2]."""
    margin, cell = _PATCH_PX // 2 + 1, max(round((image.size / count) ** 0.5), _PATCH_PX // 2)
    # The blur suppresses the corners of noise more than those of texture.
    scores = cv2.cornerMinEigenVal(cv2.blur(image, (3, 3)), _PATCH_PX // 2)[margin:-margin, margin:-margin]
    rows, columns = (length // cell for length in scores.shape)
    cells = scores[: rows * cell, : columns * cell].reshape(rows, cell, columns, cell).swapaxes(1, 2)
    best = cells.reshape(rows, columns, -1).argmax(-1)
    row, column = np.indices(best.shape) * cell + np.divmod(best, cell)
    return np.column_stack([column.ravel(), row.ravel()])[scores[row, column].ravel() > 0].astype(np.float32) + margin


def _is_inside(lens: Lens, pixels: Array) -> Array:
    return (pixels[..., 0] > 0) & (pixels[..., 1] > 0) & (pixels[..., 0] < lens.width) & (pixels[..., 1] < lens.height)


def _sample_bilinear(image: Array, coordinates: Float32) -> Array:
    """At (column, row) [n, m, 2]."""
    return cv2.remap(image, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]


def _sample_patches(image: Array, centres: Float32) -> Float32:
    """Each with zero mean and unit norm, [n, pixels]."""
    patches = _sample_bilinear(image, centres[:, None] + _OFFSETS).astype(np.float32)
    patches -= patches.mean(1, keepdims=True)
    return patches / (np.sqrt(np.einsum("np,np->n", patches, patches))[:, None] + np.float32(1e-3))


class _PatchTracker:
    """Finds the patches of one source photo in target photos. A `pose` is target_from_source."""

    def __init__(self, source: _View, prior: DepthPrior, count: int) -> None:
        self._source, self._depth_m, self.corners = source, prior.depth_m, _detect_corners(source.image, count)
        self._surface_m = unproject_depth_map(source.lens, prior.depth_m)
        self._patches = _sample_patches(source.image, self.corners) if len(self.corners) else self.corners

    def _warp_target(self, target: _View, pose: Float64) -> tuple[Array, Array, Array]:
        """The target as the source would show it, each pixel's target coordinates, and the corners that it covers."""
        x, y, z = np.moveaxis(transform_points(pose, self._surface_m), -1, 0)
        # Interpolation needs cells beyond the target's border too, but not those that the distortion folds back.
        is_valid = (z > 0) & (x * x + y * y < 1.5 * target.lens.max_radius_sq * z * z)
        pixels = np.dstack(project_through_lens(target.lens, (x, y, z), 0.0)[:2])
        coarse = np.where(is_valid[..., None], pixels - 0.5, -1e4).astype(np.float32)
        warp = cv2.resize(coarse, self._source.image.shape[::-1])
        warped = cv2.remap(target.image, warp, None, cv2.INTER_LINEAR, borderValue=128)  # type: ignore[call-overload]
        column, row = self.corners.astype(int).T
        return warped, warp, np.flatnonzero(_is_inside(target.lens, warp[row, column]))

    def search_pose(self, target: _View, pose: Float64) -> Float64 | None:
        """A better `pose`, from a wide search for each patch; None if it has too few inliers."""
        warped, warp, covered = self._warp_target(target, pose)
        if len(covered) < _MIN_PATCHES:
            return None
        corners, lens, span = self.corners[covered], self._source.lens, _PATCH_PX + 2 * _SEARCH_RADIUS_PX
        padded, peaks = np.pad(warped.astype(np.float32) - 128, _SEARCH_RADIUS_PX), []
        for column, row in corners.astype(int) - _PATCH_PX // 2:
            patch = self._source.image[row : row + _PATCH_PX, column : column + _PATCH_PX].astype(np.float32) - 128
            # The contrast is normalized already, so a plain product ranks the positions as a correlation would.
            scores = cv2.matchTemplate(padded[row : row + span, column : column + span], patch, cv2.TM_CCORR)
            peaks.append(cv2.minMaxLoc(scores)[3])
        pixels = _sample_bilinear(warp, (corners + np.array(peaks, np.float32) - _SEARCH_RADIUS_PX)[None])[0] + 0.5
        if (mask := _is_inside(target.lens, pixels)).sum() < _MIN_PATCHES:
            return None
        depths_m = sample_nearest(self._depth_m, lens, centres := corners[mask].astype(float) + 0.5)
        points_m = Camera.from_pose(lens, np.eye(4)).unproject_pixels(centres, depths_m)
        directions = np.column_stack(unproject_pixel(target.lens, *pixels[mask].astype(float).T))
        pinhole = np.eye(3), np.zeros(4)
        is_solved, _, _, inliers = cv2.solvePnPRansac(
            points_m, directions, *pinhole, None, None, False, 300, 2.5 / lens.fy, flags=cv2.SOLVEPNP_AP3P
        )
        if not is_solved or len(rows := inliers.ravel().astype(int)) < _MIN_PATCHES:
            return None
        # Start from `pose`, since planar ground has a second, mirrored solution.
        start = Rotation.from_matrix(pose[:3, :3]).as_rotvec()[:, None], pose[:3, 3:].copy()
        rotation_vector, translation_m = cv2.solvePnPRefineLM(points_m[rows], directions[rows], *pinhole, *start)
        return make_affine(cv2.Rodrigues(rotation_vector)[0], translation_m)

    def track_corners(self, target: _View, pose: Float64, octaves: int) -> tuple[Array, Float64, Float64]:
        """The indices of the corners that are found in the target, their pixels there, and their relative sigmas."""
        warped, warp, covered = self._warp_target(target, pose)
        if len(covered) < _MIN_PATCHES:
            return covered[:0], np.empty((0, 2)), np.empty(0)
        criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 0.01
        centres, status, _ = cv2.calcOpticalFlowPyrLK(  # type: ignore[call-overload]
            self._source.image, warped, self.corners[covered], None, None, None, (_PATCH_PX,) * 2, octaves, criteria
        )
        correlations = np.einsum("np,np->n", self._patches[covered], _sample_patches(warped, centres)).astype(float)
        outlines = _sample_bilinear(warp, centres[:, None] + _OFFSETS[[0, _PATCH_PX - 1, -_PATCH_PX, -1]])
        mask = (status.ravel() > 0) & (correlations > _MIN_CORRELATION)
        mask &= _is_inside(target.lens, outlines).all(1) & _is_inside(self._source.lens, centres)
        mask &= (correlations[mask] > _STRONG_CORRELATION).sum() >= max(_MIN_PATCHES, _MIN_STRONG_FRACTION * len(mask))
        relative_sigmas = np.sqrt((1.02 - correlations[mask]) / correlations[mask])
        return covered[mask], _sample_bilinear(warp, centres[None])[0][mask].astype(float) + 0.5, relative_sigmas


def _make_views(survey: Survey, level: Level) -> list[_View]:
    resize_lens = cache(Lens.resize_intrinsics)  # Photos that share a lens then share its cached properties.
    pairs = zip(level, survey.photos, strict=True)
    return [_View(image, resize_lens(survey.get_lens(photo), *image.shape[::-1])) for image, photo in pairs]


def correct_sequence_poses(survey: Survey, level: Level, priors: DepthPriors) -> Survey:
    """Measure the relative pose of each two consecutive photos, and use it where the survey's is far off.

    The search starts from the survey's relative pose, then from the previous one, then from the identity.
    """
    views, poses, step = _make_views(survey, level), survey.local_from_cameras, np.eye(4)
    for index, given_step in enumerate(np.linalg.inv(poses[1:]) @ poses[:-1]):
        guesses, step = (given_step, step, np.eye(4)), given_step
        if prior := priors[index]:
            tracker, target, max_count = _PatchTracker(views[index], prior, 100), views[index + 1], 0
            for guess in guesses:
                pose = tracker.search_pose(target, guess)
                if pose is not None and (count := len(tracker.track_corners(target, pose, 1)[0])) > max_count:
                    step, max_count = pose, count
                if max_count > len(tracker.corners) / 3:
                    break
        error_rad = Rotation.from_matrix(given_step[:3, :3].T @ step[:3, :3]).magnitude()
        poses[index + 1] = poses[index] @ np.linalg.inv(step if error_rad > _MAX_STEP_ERROR_RAD else given_step)
    return replace_poses(survey, poses)


def track_patches(
    survey: Survey, level: Level, priors: DepthPriors, target_counts: tuple[int, int], count: int, octaves: int | None
) -> WeightedTracks:
    """Track about `count` patches of each photo into its near and far targets (see `select_target_photos`).

    A patch is tracked over about 4 · 2^octaves pixels. With None, each pair's relative pose is searched for first.
    """
    views, poses = _make_views(survey, level), survey.local_from_cameras
    targets = select_target_photos(survey, priors, *target_counts)

    def track_photo(source: int) -> Float64:
        """The point key, photo index, pixel and relative sigma of each observation, [n, 5]."""
        if not (prior := priors[source]) or not targets[source]:
            return np.empty((0, 5))
        tracker, results, tables = _PatchTracker(views[source], prior, count), [], []
        for target in targets[source]:
            pose = np.linalg.inv(poses[target]) @ poses[source]
            if octaves is not None or (pose := tracker.search_pose(views[target], pose)) is not None:
                results.append((target, *tracker.track_corners(views[target], pose, 1 if octaves is None else octaves)))
        min_sigmas = np.full(len(tracker.corners), np.inf)
        for _, corners, _, sigmas in results:
            min_sigmas[corners] = np.minimum(min_sigmas[corners], sigmas)
        used = np.flatnonzero(np.isfinite(min_sigmas))
        for index, corners, pixels, sigmas in [(source, used, tracker.corners[used] + 0.5, min_sigmas[used]), *results]:
            lens, keys = survey.get_lens(survey.photos[index]), source * 1e6 + corners
            scale = np.divide((lens.width, lens.height), level[index].shape[::-1])
            tables.append(np.column_stack([keys, np.full(len(keys), index), pixels * scale, sigmas * scale[0]]))
        return np.vstack(tables)

    table = np.vstack(list(map_in_threads(track_photo, range(len(views)))))
    table = table[np.argsort(table[:, 0], kind="stable")]
    point_index = np.unique(table[:, 0], return_inverse=True)[1].astype(np.int64)
    return WeightedTracks(Tracks(point_index, table[:, 1].astype(np.int64), table[:, 2:4]), table[:, 4])
