"""Preparing a survey taken from the air: align, store, bound and mask it."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from data_adapters.photos import decoding, exif, images
from data_adapters.photos.sources import PhotoSource
from data_adapters.photos.unposed_survey import read_unposed_flight
from data_adapters.stages.inputs import GeoreferencingInputs, PoseInputs, ResolutionInputs
from data_adapters.stages.water_inputs import WaterInputs
from data_adapters.tables import read_points
from water_core.arrays import Array
from water_core.errors import SurveyError
from water_core.medium_labels import MediumLabels
from water_core.photo_cache import DownscaledPhotoCache
from water_core.progress import Progress
from water_core.reproject import set_geoid_height, set_output_crs
from water_core.survey import Photo, Survey
from water_core.water import Water
from water_core.water_priors import WaterPriors, is_dry
from water_mvs.bounds import bound_survey, check_flight_size, choose_downscale_factor, compute_min_downscale_factor
from water_mvs.masks.photo_masks import add_masks
from water_sfm.dive.network import find_cached_weights
from water_sfm.flight.align import align_through_water
from water_sfm.flight.initial import InitialAlignment, align_by_network, align_without_refraction
from water_sfm.survey_checks import check_aerial_survey


def read_geotagged_flight(source: PhotoSource, directory: Path, georeferencing: GeoreferencingInputs) -> Survey:
    survey = read_unposed_flight(source.photos, source.path)
    survey = replace(survey, frames=set_geoid_height(survey.frames, georeferencing.geoid_height_m))
    if georeferencing.control_table:
        survey = replace(survey, markers=read_points(georeferencing.control_table, survey))
    survey = images.attach_images(survey, directory)
    set_output_crs(survey, georeferencing.crs, georeferencing.geoid_height_m)  # To fail before the slow steps.
    return survey


def _check_cameras_in_air(survey: Survey, water: Water, error_source: Path | str) -> None:
    depths_m = water.get_depth_m(survey.local_from_cameras[:, :3, 3])
    if depths_m.max() >= 0:
        cause = f"camera {survey.photos[depths_m.argmax()].name!r} is {depths_m.max():.2f} m under the water surface"
        raise SurveyError(error_source, cause, "check that the water level is in the cameras' height system")


@dataclass(frozen=True)
class FlightStage:
    water: WaterInputs
    poses: PoseInputs
    resolution: ResolutionInputs
    output_directory: Path
    error_source: Path
    progress: Progress

    def prepare_survey(self, survey: Survey, has_poses: bool) -> Survey:
        check_flight_size(survey, has_poses, self.error_source)
        survey = check_aerial_survey(survey, self.error_source) if has_poses else survey
        priors = self.water.read_priors(survey, self.error_source)
        survey = replace(survey, water=priors.given_surface)
        if has_poses and priors.given_surface:
            _check_cameras_in_air(survey, priors.given_surface, priors.error_source)
        with tempfile.TemporaryDirectory(dir=self.output_directory.parent) as scratch_name:
            if not (has_poses and self.poses.keep_poses) and (initial := self._align_initially(survey, has_poses)):
                survey, labels, cache = self._store_and_align(initial, priors, Path(scratch_name))
                del initial  # Frees the tracks.
            else:
                survey, labels = self._accept_given_poses(survey, priors), MediumLabels()
                survey, _, cache = self._store_photos(survey, survey, Path(scratch_name), False)
            survey, ground_m = bound_survey(survey, cache, labels.ground_m, self.error_source, self.progress)
            np.save(ground_path := self.output_directory / "ground.npy", ground_m)
            survey = add_masks(survey, cache, ground_m, labels, priors.polygon, self._save_mask, self.progress)
            return replace(survey, ground=ground_path)

    def _save_mask(self, photo: Photo, kind: str, mask: Array) -> Path:
        assert photo.image is not None
        return decoding.save_png(mask, self.output_directory / kind / f"{photo.image.stem}.png")

    def prepare_if_over_water(self, survey: Survey) -> Survey | None:
        """Return None, and leave no output, unless the cameras prove to look through a water surface."""
        with suppress(SurveyError):
            if (flight := self.prepare_survey(survey, True)).water and not is_dry(flight.water):
                return flight
        shutil.rmtree(self.output_directory, ignore_errors=True)
        return None

    def _align_initially(self, survey: Survey, has_poses: bool) -> InitialAlignment | None:
        """Use the network if it is requested, or if feature matching fails and its weights are cached."""
        if not (weights := self.poses.network_weights):
            paths = {photo.lens_index: photo.image for photo in survey.photos if has_poses and photo.image}
            focals_px = {lens_index: exif.read_metadata(path).focal_px for lens_index, path in paths.items()}
            try:
                return align_without_refraction(survey, has_poses, self.error_source, self.progress, images, focals_px)
            except SurveyError as error:
                if has_poses:
                    raise
                if not (weights := find_cached_weights()):
                    raise SurveyError(error.error_source, error.cause, f"{error.remedy}, or give `weights`") from error
        return align_by_network(survey, weights, self.error_source, self.progress, images)

    def _store_and_align(
        self, initial: InitialAlignment, priors: WaterPriors, scratch_directory: Path
    ) -> tuple[Survey, MediumLabels, DownscaledPhotoCache]:
        check_flight_size(initial.block.survey, True, self.error_source)
        ground_survey = replace(initial.block.survey, water=Water(float(np.median(initial.block.points_m[:, 2]))))
        stored, factor, cache = self._store_photos(initial.block.initial_survey, ground_survey, scratch_directory, True)
        if stored.water and stored.water.tide_m:  # Unaligned photos were dropped, and their tide levels with them.
            priors = replace(priors, base_surface=stored.water, given_surface=stored.water)
        initial = initial.downscale_observations(stored, factor)
        survey, labels = align_through_water(initial, cache, priors, self.error_source, self.progress, images)
        images.remove_unused_files(stored, survey)
        return survey, labels, cache

    def _accept_given_poses(self, survey: Survey, priors: WaterPriors) -> Survey:
        if (water := priors.get_fallback_surface(survey)) is None:
            reason = "`keep_poses` skips the matching" if self.poses.keep_poses else "there are too few tie points"
            cause = f"nothing gives the water level, and {reason}"
            raise SurveyError(self.error_source, cause, "give `water_level` or `water_points`")
        _check_cameras_in_air(survey, water, priors.error_source)
        notes = [] if self.poses.keep_poses else ["The photos have too few tie points to check the given poses."]
        return replace(survey, water=water).add_notes(*notes)

    def _store_photos(
        self, survey: Survey, ground_survey: Survey, scratch_directory: Path, has_tracks: bool
    ) -> tuple[Survey, float, DownscaledPhotoCache]:
        """Also returns the downscale factor. It is chosen from `ground_survey`, whose water is at about the ground."""
        given_factor, ground_pixel_m, single_model = self.resolution
        factor, pixel_m = choose_downscale_factor(ground_survey, ground_pixel_m, single_model)
        factor = given_factor or factor
        if single_model and compute_min_downscale_factor(ground_survey) > 3 * factor:
            remedy = f"raise `{'ground_resolution' if ground_pixel_m else 'downscale'}`, or omit it"
            raise SurveyError(self.error_source, "the survey is too large at this resolution", remedy)
        if factor > 1:
            survey = survey.add_notes(f"The photos are downscaled by a factor of {factor:.3g}.")
        if ground_pixel_m:
            survey = survey.add_notes(f"A pixel covers {pixel_m:.3f} m of ground{', at full size' * (factor == 1)}.")
        lenses = [lens.downscale_intrinsics(factor) for lens in survey.lenses]
        cache = DownscaledPhotoCache(scratch_directory, lenses, has_tracks)
        images.require_disk_space(survey, self.output_directory, factor, cache.estimate_bytes_per_pixel())
        on_stored = partial(cache.add_photo, reader=images)
        return images.store_images(survey, self.output_directory, factor, self.progress, on_stored), factor, cache
