"""What a camera file, a survey, a video or a table of points holds.

`footage` is slow to import, so it is loaded only for what may be a dive.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from pyproj import CRS

from bathyfacto.workflow.inspection import Inspection, to_json_list
from data_adapters.cameras.formats import find_camera_file, find_survey_directory, is_camera_file, open_cameras
from data_adapters.cameras.mimir import find_track
from data_adapters.photos.exif import read_metadata
from data_adapters.photos.images import attach_images
from data_adapters.photos.names import find_subdirectory, is_photo_name, is_video, list_photos
from data_adapters.photos.sources import find_source
from data_adapters.stages.inputs import GeoreferencingInputs, Viewpoint
from data_adapters.tables import read_points
from data_adapters.tables.points import read_control_frames
from water_core.arrays import Float64
from water_core.coverage import compute_coverage
from water_core.crs import parse_crs
from water_core.depth_files import load_points
from water_core.errors import SurveyError
from water_core.reproject import MissingGeoidError, convert_gnss_to_local, create_frames_from_gnss, set_output_crs
from water_core.survey import SURVEY_FILE, Survey, load_survey
from water_sfm.markers import triangulate_marker
from water_sfm.survey_checks import check_marker_heights, check_z_up, get_ground_height_notes, is_looking_down


def _describe_ground(report: Inspection, survey: Survey, ground_m: Float64 | None) -> None:
    """The ground's height comes from the markers, the points `ground_m` [n, 3], or the altitude above take-off."""
    if ground_m is None:
        sample = survey.photos[:: len(survey.photos) // 10 + 1]
        altitudes_m = ((photo, read_metadata(photo.image).relative_altitude_m) for photo in sample if photo.image)
        heights_m = [photo.local_from_camera[2, 3] - altitude_m for photo, altitude_m in altitudes_m if altitude_m]
    else:
        heights_m = ground_m[:, 2].tolist()
    if heights_m:
        report.notes += get_ground_height_notes(survey, float(np.median(heights_m)))
    markers_m = (triangulate_marker(survey, m) if m.position_m is None else m.position_m for m in survey.markers)
    if heights_m := [point_m[2] for point_m in markers_m if point_m is not None] or heights_m:
        report.coverage = compute_coverage(survey, float(np.median(heights_m)))


def _inspect_photos(directory: Path, viewpoint: Viewpoint | None) -> Inspection:
    if not (paths := list_photos(directory)):
        raise SurveyError(directory, "holds no camera file and no photos", "give a survey directory or a camera file")
    report, metadata = Inspection("photos, not aligned"), {}
    for path in paths:
        with report.record_errors():
            metadata[path] = read_metadata(path)
    cameras = {path: {"name": path.relative_to(directory).as_posix(), "position": None} for path in metadata}
    if fixes := {path: tags.lon_lat_height for path, tags in metadata.items() if tags.lon_lat_height}:
        lon_lat_height = np.array(list(fixes.values()))
        report.describe_frames(frames := create_frames_from_gnss(lon_lat_height, directory))
        positions = to_json_list(frames.to_crs(convert_gnss_to_local(frames, lon_lat_height, directory)))
        for path, position, geodetic in zip(fixes, positions, lon_lat_height.tolist(), strict=True):
            cameras[path] |= {"position": position, "lon_lat_height": geodetic}
    report.cameras, records = list(cameras.values()), metadata.values()
    lens_counts = Counter((tags.camera, tags.width, tags.height, tags.focal_px) for tags in records)
    for (camera, width, height, focal_px), count in lens_counts.items():
        report.lenses.append({"camera": camera, "width": width, "height": height, "fy": focal_px, "photos": count})
    if pairs := [(t.relative_altitude_m, t.focal_px) for t in records if t.relative_altitude_m and t.focal_px]:
        height_m, focal_px = np.median(pairs, 0)
        report.notes.append(f"Flown {height_m:.1f} m above take-off, at {100 * height_m / focal_px:.1f} cm per pixel.")
    if rtk_count := sum(bool(tags.rtk_fixed) for tags in records):
        report.notes.append(f"{rtk_count} photos have an RTK fix.")
    if viewpoint == "water" or len(fixes) < 3:
        from bathyfacto.workflow import footage

        if viewpoint == "water" or (not viewpoint and footage.detect_dive(report, list(metadata), None, directory)):
            footage.describe_unposed_dive(report, directory, paths, len(fixes) >= 3)
        else:
            cause = f"{len(fixes)} of {len(paths)} photos have a GNSS position"
            report.missing.append(f"{cause}; give a camera file, or `viewpoint=water` for a dive.")
    return report


def _inspect_point_table(path: Path, crs: CRS | None) -> Inspection:
    report = Inspection("table of points", missing=["Cameras: give it with a survey, as `control` or `water_points`."])
    survey = Survey(read_control_frames(path, crs), (), ())
    report.describe_survey(replace(survey, markers=read_points(path, survey)))
    return report


def _inspect_prepared_survey(directory: Path) -> Inspection:
    report, survey = Inspection("prepared survey"), load_survey(directory)
    if survey.underwater:
        from bathyfacto.workflow import footage

        points_m = load_points(survey.points).positions_m if survey.points else None
        footage.describe_dive(report, survey, points_m, directory)
    else:
        report.describe_survey(survey)
        report.coverage = compute_coverage(survey, survey.water.level_m) if survey.water else None
    return report


def _inspect_cameras(path: Path, source: Path, inputs: GeoreferencingInputs, viewpoint: Viewpoint | None) -> Inspection:
    has_images = source.is_dir() and find_subdirectory(source, "images")
    directory = source if has_images else find_survey_directory(path) or path.parent
    try:
        imported, geoid_error = open_cameras(path, directory, *inputs), None
    except MissingGeoidError as error:
        imported, geoid_error = open_cameras(path, directory, inputs.control_table, inputs.crs, 0.0), error
    report, survey = Inspection(imported.format), imported.survey
    has_loose_photos = source.is_dir() and any(is_photo_name(file.name) for file in directory.iterdir())
    if has_loose_photos or find_subdirectory(directory, "images"):
        with report.record_errors():
            survey = attach_images(survey, directory)
    else:
        report.missing.append("The photos, in a directory called images.")
    paths = [photo.image for photo in survey.photos if photo.image]
    is_flight = survey.photos[0].mask or (survey.frames.system.is_georeferenced and is_looking_down(survey))
    if is_dive := viewpoint == "water" or (not (viewpoint or is_flight) and bool(paths)):
        from bathyfacto.workflow import footage

        is_dive = viewpoint == "water" or footage.detect_dive(report, paths, replace(imported, survey=survey), path)
    if not is_dive:
        with report.record_errors():
            check_z_up(survey, path)
    if geoid_error:  # A geoid height of zero was substituted, so only the ellipsoidal heights are valid.
        photos = tuple(replace(photo, measured_m=None) for photo in survey.photos)
        report.describe_survey(replace(survey, photos=photos, markers=(), notes=()))
        for camera in report.cameras:
            camera["position"][2] = None
        report.missing.append(str(geoid_error))
        return report
    output_survey = set_output_crs(survey, inputs.crs, inputs.geoid_height_m) if inputs.crs else survey
    if is_dive:
        footage.describe_imported_dive(report, output_survey, imported.ground_m, path)
        return report
    with report.record_errors():
        check_marker_heights(survey, path)
    report.describe_survey(output_survey)
    _describe_ground(report, survey, imported.ground_m)
    return report


def inspect_source(
    source: Path,
    control: Path | None = None,
    crs: str | None = None,
    geoid_height: float | None = None,
    viewpoint: Viewpoint | None = None,
) -> Inspection:
    """The options have the same meaning as in `PrepareOptions`."""
    georeferencing = GeoreferencingInputs(control, parse_crs(crs, "`crs`") if crs else None, geoid_height)
    if not source.exists():
        raise SurveyError(source, "does not exist", "give a survey directory or a camera file")
    for directory in (source, source / "survey"):
        if (directory / SURVEY_FILE).is_file():
            return _inspect_prepared_survey(directory)
    track = find_track(source)
    if not (track or is_video(source)):
        if path := find_camera_file(source) if source.is_dir() else source:
            if not is_camera_file(path) and path.suffix.lower() in (".txt", ".csv", ".tsv", ".xyz"):
                return _inspect_point_table(path, georeferencing.crs)
            return _inspect_cameras(path, source, georeferencing, viewpoint)
        if not (any(map(is_video, source.iterdir())) and find_source(source).is_video):
            return _inspect_photos(find_subdirectory(source, "images") or source, viewpoint)
    from bathyfacto.workflow import footage

    return footage.inspect_track(track) if track else footage.inspect_video(find_source(source).path)
