"""The main job: prepare, train and export, in a directory where the same call can resume it."""

import glob
import hashlib
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, fields
from pathlib import Path

from bathyfacto.workflow import planning
from bathyfacto.workflow.export import SURFACE_DIRECTORY, sample_run, write_extra_deliverable
from bathyfacto.workflow.locking import lock_output_directory
from bathyfacto.workflow.options import CloudFormat, ClusterOptions, TrainOptions
from data_adapters.cameras.colmap_workspace import find_workspace
from data_adapters.cameras.formats import find_camera_file
from data_adapters.cameras.mimir import find_track
from data_adapters.photos.names import find_subdirectory, list_photos
from data_adapters.photos.sources import find_source
from data_adapters.prepare import PrepareOptions, prepare
from exports.context import check_options
from exports.options import ExportOptions
from exports.report.record import REPORT_FILE, Report
from exports.surface import Surface, save_surface
from water_core.errors import RunError, SurveyError
from water_core.progress import Progress, ignore_progress
from water_core.records import encode_record
from water_core.survey import SURVEY_FILE, load_survey

_INPUT_PATTERNS = "*", "images/**/*", "medium_masks/**/*", "pose_groundtruth/*", "auv0/pose_groundtruth/*"
"""The last two are a MIMIR-UW track's. Stored digests depend on them, so extend `_compute_media_digest` instead."""
_ALWAYS_HASHED = {"no_water", "keep_poses", "method", "hold_out", "refraction"}
"""Stored digests include these even at their defaults. Never extend it: unfinished runs would not resume."""


def _compute_digest(paths: Iterable[Path], options: Iterable[tuple[str, str]] = ()) -> str:
    files = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file())
    return hashlib.sha256(repr((files, sorted(options))).encode()).hexdigest()


def compute_request_digest(source: Path, preparing: PrepareOptions, training: TrainOptions) -> str:
    """Changes with any input file or option, but not when an option is added, or renamed with `StoredAs`."""
    paths = [source, *(path for pattern in _INPUT_PATTERNS for path in source.glob(pattern))]
    paths += [value for value in vars(preparing).values() if isinstance(value, Path)]
    hashed = {}
    for options in (preparing, training):
        for key, field in zip(encode_record(options), fields(options), strict=True):
            if (value := getattr(options, field.name)) != getattr(type(options)(), field.name) or key in _ALWAYS_HASHED:
                hashed[key] = str(value)
    hashed.pop("tile_size", None)  # The tiling's digest covers it, and the prepared survey stays valid.
    return _compute_digest(paths, hashed.items())


def _compute_cameras_digest(source: Path, preparing: PrepareOptions) -> str:
    """Of camera files in a directory of their own, as COLMAP's are."""
    if preparing.cameras:
        return _compute_digest(preparing.cameras.glob("*"))
    camera_file = find_camera_file(source) if source.is_dir() else None
    return _compute_digest(camera_file.parent.glob("*") if camera_file and camera_file.parent != source else [])


def _compute_media_digest(source: Path) -> str:
    """Of photos, masks, subtitles and depth maps, as the readers find them: in any letter case, and through links."""
    paths = list(source.parent.glob(f"{glob.escape(source.stem)}.srt", case_sensitive=False))
    for root in filter(None, (source, workspace := find_workspace(source))):
        for directory in filter(None, (find_subdirectory(root, name) for name in ("images", "medium_masks"))):
            paths += list_photos(directory)
    paths += workspace.glob("stereo/depth_maps/**/*") if workspace else ()
    paths += track.glob("*/cam*/**/*") if (track := find_track(source)) else ()
    return _compute_digest(paths)


def _train_and_sample(prepared: Path, run: Path, options: TrainOptions, progress: Progress) -> tuple[Surface, float]:
    """Also returns the time at which training ended."""
    from bathyfacto.workflow.training import build_training_config, train_model  # Deferred: a bad survey fails fast.

    config = build_training_config(prepared, run, options)
    pipeline = train_model(config, progress)
    trained_s = time.perf_counter()
    surface = sample_run(pipeline, run, options.method, config.max_num_iterations, progress)
    save_surface([surface.read_samples()], surface.provenance, run / SURFACE_DIRECTORY)
    for name in pipeline.model.extra_deliverables:
        write_extra_deliverable(pipeline.model, surface, name, run / name, progress)
    return surface, trained_s


def run(
    source: Path,
    output: Path,
    preparing: PrepareOptions | None = None,
    training: TrainOptions | None = None,
    cloud_format: CloudFormat = "laz",
    progress: Progress | None = None,
    exporting: ExportOptions | None = None,
    cluster: ClusterOptions | None = None,
    announce: Callable[[planning.Estimate], None] = lambda _: None,
) -> Report:
    """Map the survey in `source`, raw or prepared, into the directory `output`.

    For the method bathyfacto, `announce` is called with each stage's estimated cost before the stage starts.
    """
    preparing, training = preparing or PrepareOptions(), training or TrainOptions()
    exporting, cluster = exporting or ExportOptions(), cluster or ClusterOptions()
    progress = progress or ignore_progress
    start_s = time.perf_counter()
    prepared = source if (source / SURVEY_FILE).is_file() else output / "survey"
    if prepared is source and preparing != PrepareOptions():
        raise SurveyError(source, "is already prepared, so the survey options would do nothing", "give the raw survey")
    if cluster.scheduler and not training.may_tile:
        raise RunError("`scheduler`", f"{training.method} has no tiles to distribute", "omit it")
    digest, remedy = compute_request_digest(source, preparing, training), "choose another, or use `bathyfacto export`"
    cameras_digest, media_digest = _compute_cameras_digest(source, preparing), _compute_media_digest(source)
    with lock_output_directory(output, digest, REPORT_FILE, remedy, cameras_digest, media_digest):
        if cluster.scheduler:
            from bathyfacto.workflow.cluster import connect_to_scheduler

            with connect_to_scheduler(cluster.scheduler):  # Rejects a wrong address before the survey is prepared.
                pass
        if not prepared.is_dir():
            if training.may_tile and not find_track(source) and (photos := find_source(source).photos):
                for estimate in planning.estimate_from_photos(photos, preparing.downscale, training):
                    announce(estimate)
            progress("Preparing", 0, None)
            viewpoint, single = training.required_viewpoint, not training.may_tile
            prepare(source, prepared, preparing, required_viewpoint=viewpoint, progress=progress, single_model=single)
        check_options(survey := load_survey(prepared), exporting)
        prepared_s = time.perf_counter()
        plan = None
        if training.may_tile and not survey.underwater:
            plan = planning.make_plan(survey, output, training, cluster)
            announce(estimate := planning.estimate_mapping(survey, output, plan, training))
            planning.require_disk_space(output, estimate)
        if plan and plan.uses_workers:
            from bathyfacto.workflow.tiled_run import join_tiles, map_tiles

            map_tiles(prepared, survey, output, plan, training, progress)
            trained_s = time.perf_counter()
            surface = join_tiles(survey, output, progress)
        else:
            surface, trained_s = _train_and_sample(prepared, output, training, progress)
        from exports.package import write_package

        seconds = {"prepare": prepared_s - start_s, "train": trained_s - prepared_s}
        seconds["export"] = time.perf_counter() - trained_s
        settings = asdict(preparing) | asdict(training) | {"steps": surface.provenance.steps}
        # Reports go to clients, who should not see the user's directories.
        settings = {name: value.name if isinstance(value, Path) else value for name, value in settings.items()}
        title, cloud_name = source.resolve().name, f"cloud.{cloud_format}"
        return write_package(output, title, surface, exporting, cloud_name, settings, seconds, progress)
