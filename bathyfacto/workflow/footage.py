"""The part of an inspection that concerns underwater footage. It decodes a sample of the frames."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from bathyfacto.workflow.inspection import Inspection
from data_adapters.cameras.formats import ImportResult
from data_adapters.cameras.mimir import read_track
from data_adapters.clips.image_files import open_image_sequence, open_survey_sequence
from data_adapters.clips.sequences import FrameSequence
from data_adapters.clips.videos import open_video_sequence
from data_adapters.photos.video import MAX_SECONDS, has_drone_subtitles, open_video
from data_adapters.stages import datasets
from data_adapters.stages.viewpoint import classify_viewpoint
from water_core.arrays import Float64
from water_core.survey import Georeference, Survey
from water_sfm.difficulty import compute_delentropy, compute_motion_diversity
from water_sfm.dive.georeferencing import is_upright
from water_sfm.dive.scene import compute_median_range_m

_MAX_SAMPLED_FRAMES, _MAX_SAMPLED_PIXELS = 24, 40e6
_NO_SCALE_NOTE = "Lengths will not be metres without `distance` or `control`."


def detect_dive(report: Inspection, paths: list[Path], imported: ImportResult | None, error_source: Path) -> bool:
    """Classify the viewpoint as `prepare` would, and note the reason."""
    posed, ground_m = (imported.survey, imported.ground_m) if imported else (None, None)
    with report.record_errors():
        estimate = classify_viewpoint(paths, posed, ground_m, error_source, False)
        if estimate.viewpoint is None:
            report.notes.append("The photos may be from under water. Only matching them, or `viewpoint`, can decide.")
        elif estimate.viewpoint == "water":
            report.notes += estimate.notes
            return True
    return False


def _measure_delentropy(sequence: FrameSequence) -> dict[str, float]:
    first = next(iter(sequence.read_frames([0]))).image
    sample_count = int(np.clip(_MAX_SAMPLED_PIXELS / first[..., 0].size, 2, _MAX_SAMPLED_FRAMES))
    indices = np.unique(np.linspace(0, sequence.frame_count - 1, sample_count).round().astype(int))[1:].tolist()
    bits = [compute_delentropy(first), *(compute_delentropy(frame.image) for frame in sequence.read_frames(indices))]
    return {"mean": float(np.mean(bits)), "min": min(bits), "max": max(bits), "frames": len(bits)}


def describe_dive(report: Inspection, survey: Survey, ground_m: Float64 | None, error_source: Path) -> None:
    """The path is that of the camera with the most photos, in name order."""
    report.describe_survey(survey)
    report.underwater, report.scaled = True, survey.scaled
    poses = survey.local_from_cameras[max(datasets.group_photos_by_camera(survey), key=len)]
    report.path_length = float(np.linalg.norm(np.diff(poses[:, :3, 3], axis=0), axis=1).sum())
    report.motion_diversity = asdict(compute_motion_diversity(poses)) if len(poses) > 3 else None
    with report.record_errors():
        distance = datasets.estimate_median_depth(survey)
        distance = distance or (np.nan if ground_m is None else compute_median_range_m(survey, ground_m))
        report.scene_distance = distance if np.isfinite(distance) else None
    if all(photo.image for photo in survey.photos):
        photos = tuple(replace(photo, depth=None, rejected=None) for photo in survey.photos)
        with report.record_errors():
            report.delentropy = _measure_delentropy(open_survey_sequence(replace(survey, photos=photos), error_source))


def describe_imported_dive(report: Inspection, survey: Survey, ground_m: Float64 | None, camera_file: Path) -> None:
    survey = datasets.attach_dense_depths(survey, camera_file)
    if survey.georeference is Georeference.ASSUMED and not (survey.scaled and is_upright(survey)):
        survey = replace(survey.clear_assumed_georeference(), scaled=False)
        survey = survey.add_notes("Lengths will not be metres without `scale`, `distance` or `control`.")
    describe_dive(report, survey, ground_m, camera_file)


def describe_unposed_dive(report: Inspection, directory: Path, paths: list[Path], is_scaled: bool) -> None:
    report.underwater, report.scaled = True, is_scaled
    report.notes += [] if is_scaled else [_NO_SCALE_NOTE]
    with report.record_errors():
        report.delentropy = _measure_delentropy(open_image_sequence(directory, paths))


def inspect_track(directory: Path) -> Inspection:
    survey = datasets.build_track_survey(read_track(directory))
    describe_dive(report := Inspection("MIMIR-UW"), survey, None, directory)
    if len(survey.photos) > datasets.MAX_PHOTOS:
        report.notes.append(f"A run keeps at most {datasets.MAX_PHOTOS} of the frames.")
    if report.scene_distance is None:
        report.notes.append("No usable depth map was found, so the initial points must come from matching.")
    return report


def inspect_video(path: Path) -> Inspection:
    report = Inspection("video", underwater=not has_drone_subtitles(path), scaled=False)
    sequence = open_video_sequence(path)
    with open_video(path) as stream:
        size = {"width": stream.width, "height": stream.height}
        seconds = sequence.frame_count / float(stream.average_rate or stream.guessed_rate or 25)
    report.video = size | {"frames": sequence.frame_count, "seconds": seconds}
    report.delentropy = _measure_delentropy(sequence)
    report.notes += [_NO_SCALE_NOTE] if report.underwater else []
    if not report.underwater:
        report.missing.append("Geotagged photos: its subtitles are a drone's, and its frames have no positions.")
    elif seconds > MAX_SECONDS:
        report.missing.append(f"A part of at most {MAX_SECONDS // 60} minutes, selected with `clip`.")
    return report
