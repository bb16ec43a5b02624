"""Preparing a survey taken under water: store, pose, georeference, scale and bound it."""

import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from data_adapters.cameras.formats import ImportResult
from data_adapters.cameras.georeferencing import georeference_from_control
from data_adapters.photos import images, video
from data_adapters.photos.sources import PhotoSource
from data_adapters.photos.unposed_survey import read_unposed_dive
from data_adapters.stages.datasets import attach_dense_depths, subsample_photos
from data_adapters.stages.dive_scale import ScaleInputs, parse_endpoint
from data_adapters.stages.inputs import GeoreferencingInputs, PoseInputs
from data_adapters.stages.water_inputs import WaterInputs
from data_adapters.tables import read_points
from water_core.depth_files import PointCloud, save_points
from water_core.errors import SurveyError
from water_core.frames import transform_points
from water_core.optics import Optics
from water_core.photo_cache import MAX_SIDE
from water_core.progress import Progress
from water_core.records import RecordFormat, write_record
from water_core.reproject import set_geoid_height
from water_core.survey import Georeference, Survey
from water_mvs.bounds import MAX_PHOTO_PIXELS
from water_sfm.dive import depth_maps, georeferencing, solve
from water_sfm.dive.georeferencing import Scene, compute_camera_spread_m
from water_sfm.dive.pose_estimator import PoseEstimator
from water_sfm.dive.refinement import PoseFit
from water_sfm.dive.scene import concatenate_points, sample_depth_points, set_scene_bounds
from water_sfm.markers import triangulate_control_points

POINTS_FILE, OPTICS_FILE, RESTORED_DIRECTORY = "points.ply", "optics.json", "restored"
OPTICS_FORMAT = RecordFormat("bathyfacto predicted optics", 1)


def _choose_downscale_factor(survey: Survey) -> int:
    """The smallest that keeps the photos within the pixel limits of splatting."""
    max_side = max(max(lens.width, lens.height) for lens in survey.lenses)
    return math.ceil(max(max_side / MAX_SIDE, math.sqrt(sum(survey.pixel_counts) / MAX_PHOTO_PIXELS)))


@dataclass(frozen=True)
class DiveStage:
    water: WaterInputs
    poses: PoseInputs
    georeferencing: GeoreferencingInputs
    scale: ScaleInputs
    downscale_factor: int | None
    output_directory: Path
    error_source: Path
    progress: Progress

    def prepare_import(self, imported: ImportResult, camera_file: Path) -> Survey:
        if (survey := attach_dense_depths(imported.survey, camera_file)) is not imported.survey:
            survey = subsample_photos(survey)
        return self.prepare_survey(survey, True, imported.points)

    def prepare_media(self, source: PhotoSource, clip_s: tuple[float, float] | None) -> Survey:
        if not source.is_video:  # A control table's pixels are those of the photos as stored.
            apply_orientation = self.georeferencing.control_table is None
            return self.prepare_survey(read_unposed_dive(source.photos, source.path, apply_orientation), False)
        (frame_directory := self.output_directory / "frames").mkdir(parents=True)
        paths = video.extract_frames(source.path, frame_directory, clip_s, self.progress)
        survey = read_unposed_dive(paths, frame_directory, apply_orientation=False)
        survey = self.prepare_survey(survey.add_notes(f"{len(paths)} frames are taken from {source.path.name}."), False)
        shutil.rmtree(frame_directory)
        return survey

    def prepare_survey(self, survey: Survey, has_poses: bool, file_points: PointCloud | None = None) -> Survey:
        for endpoint in self.scale.distance[:2] if self.scale.distance else ():
            parse_endpoint(survey, endpoint)  # To fail before the slow steps.
        if (factor := self.downscale_factor or _choose_downscale_factor(survey)) > 1:
            survey = survey.add_notes(f"The photos are downscaled by a factor of {factor}.")
        photos = tuple(replace(photo, mask=None) for photo in survey.photos)
        stored = images.store_images(replace(survey, photos=photos, underwater=True), self.output_directory, factor)
        scratch_directory = self.output_directory / "predicted"
        keep_poses, weights = self.poses
        estimator = PoseEstimator(stored, weights, scratch_directory, self.progress, images)
        if has_poses:
            scene, fit = solve.refine_given_poses(estimator, file_points, keep_poses, self.error_source, images)
            scene = self._ensure_upright(*scene)
        else:
            scene, fit = solve.find_poses(estimator, keep_poses, self.error_source, images)
            scene = self._georeference_scene(*scene, factor)
        survey, points = self.scale.apply_to_scene(*scene, factor)
        if not survey.scaled and self.water.level is not None:
            raise SurveyError("`water_level`", "the survey has no scale or heights", "give `control`, or omit it")
        solve.scale_depth_maps(survey, compute_camera_spread_m(survey) / compute_camera_spread_m(scene[0]))
        if estimator.network_estimate and (fit or not has_poses) and not any(photo.depth for photo in stored.photos):
            survey = self._store_network_outputs(survey, estimator, fit)
            depth_points = sample_depth_points(survey, images)
            points = concatenate_points(points, depth_points) if fit else depth_points
        shutil.rmtree(scratch_directory, ignore_errors=True)
        images.remove_unused_files(stored, survey)
        survey = set_scene_bounds(self._set_water_surface(survey), points.positions_m, self.error_source)
        return replace(survey, points=save_points(points, self.output_directory / POINTS_FILE))

    def _ensure_upright(self, survey: Survey, points: PointCloud) -> Scene:
        is_arbitrary_frame = survey.georeference is Georeference.ASSUMED and self.water.level is None
        if not is_arbitrary_frame or georeferencing.is_upright(survey):
            return survey, points
        survey = replace(survey, frames=replace(survey.frames, origin=(0.0, 0.0, 0.0)), scaled=False)
        note = "The camera file's z axis does not point up, so the scene is rotated until it approximately does."
        return georeferencing.align_with_gravity(survey.add_notes(note), points)

    def _georeference_scene(self, survey: Survey, points: PointCloud, downscale_factor: int) -> Scene:
        if table := self.georeferencing.control_table:
            survey, points = self._fit_control(*georeferencing.normalize_frame(survey, points), table, downscale_factor)
        elif scene := solve.georeference_by_gnss(survey, points):
            survey, points = scene
        else:
            if survey.frames.system.is_georeferenced:
                survey = survey.add_notes("The photos' positions do not follow the dive, and are not used.")
            survey, points = georeferencing.normalize_frame(survey, points)
        return replace(survey, frames=set_geoid_height(survey.frames, self.georeferencing.geoid_height_m)), points

    def _fit_control(self, survey: Survey, points: PointCloud, table: Path, factor: int) -> Scene:
        """The pixels in `table` are those of the photos before they were downscaled by `factor`."""
        lenses = tuple(lens.resize_intrinsics(lens.width * factor, lens.height * factor) for lens in survey.lenses)
        if not (result := georeference_from_control(replace(survey, lenses=lenses), table, self.georeferencing.crs)):
            cause = "fewer than three of its control points are marked in two posed photos each"
            raise SurveyError(table, cause, "mark more, or omit it and give `distance`")
        fitted, similarity = result
        survey = images.replace_lenses(replace(fitted, markers=read_points(table, fitted), scaled=True), survey.lenses)
        triangulated_m, surveyed_m = triangulate_control_points(survey, survey.markers)
        spread_m = float(np.sqrt(surveyed_m.var(0).sum()))
        survey = georeferencing.set_georeferencing_sigmas(survey, triangulated_m - surveyed_m, spread_m)
        return survey, points._replace(positions_m=transform_points(similarity, points.positions_m))

    def _store_network_outputs(self, survey: Survey, estimator: PoseEstimator, fit: PoseFit | None) -> Survey:
        """Write the depth maps, the restored images and the optics, in the survey's final unit."""
        estimate = estimator.network_estimate
        assert estimate is not None
        survey, scale = solve.attach_network_depths(survey, estimate.survey, fit)
        for photo in survey.photos:
            if photo.depth and photo.image and (restored := photo.depth.with_suffix(".png")).is_file():
                (self.output_directory / RESTORED_DIRECTORY).mkdir(exist_ok=True)
                restored.rename(self.output_directory / RESTORED_DIRECTORY / f"{photo.image.stem}.png")
        if estimate.water is not None:
            rows = (estimate.water / [[scale], [scale], [1]]).tolist()
            write_record(self.output_directory / OPTICS_FILE, OPTICS_FORMAT, Optics(*map(tuple, rows)))
        notes = [note for note in estimate.survey.notes if note not in (*survey.notes, *estimator.survey.notes)]
        return depth_maps.filter_depth_maps(survey, self.output_directory / "depths").add_notes(*notes)

    def _set_water_surface(self, survey: Survey) -> Survey:
        if self.water.level is None:
            return replace(survey, water=None)
        water = self.water.read_priors(survey, self.error_source).base_surface
        heights_m = -water.get_depth_m(survey.local_from_cameras[:, :3, 3])
        if (height_m := heights_m.max()) > 0:
            cause = f"camera {survey.photos[heights_m.argmax()].name!r} is {height_m:.2f} m above the water surface"
            raise SurveyError("`water_level`", cause, "give the level in the cameras' height system")
        return replace(survey, water=water)
