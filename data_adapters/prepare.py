"""From the user's files to a prepared survey: parses `PrepareOptions` into typed inputs and calls the stages."""

from dataclasses import dataclass, replace
from pathlib import Path

from data_adapters.cameras.formats import ImportResult, find_camera_file, open_cameras
from data_adapters.cameras.mimir import find_track
from data_adapters.photos.images import attach_images
from data_adapters.photos.sources import PhotoSource, find_source
from data_adapters.photos.video import has_drone_subtitles
from data_adapters.stages.datasets import stage_track
from data_adapters.stages.dive import DiveStage
from data_adapters.stages.dive_scale import ScaleInputs
from data_adapters.stages.flight import FlightStage, read_geotagged_flight
from data_adapters.stages.inputs import GeoreferencingInputs, PoseInputs, ResolutionInputs, Viewpoint
from data_adapters.stages.viewpoint import NO_SURFACE, ViewpointEstimate, classify_viewpoint, confirm_dive
from data_adapters.stages.water_inputs import WaterInputs
from water_core.crs import parse_crs
from water_core.errors import SurveyError
from water_core.files import require_new_directory, write_atomically
from water_core.progress import Progress, ignore_progress
from water_core.refraction import compute_refractive_index
from water_core.reproject import set_output_crs
from water_core.survey import Survey, load_survey, save_survey

_AERIAL_OPTIONS = ("water_points", "water_raster", "tide", "water_polygon", "no_water")
_DIVE_OPTIONS = ("scale", "distance", "weights")
_CONFLICT_REMEDY = "give one or the other"
_RANGES = {
    "water_level": (-2e3, 3e4),
    "geoid_height": (-200, 200),
    "refractive_index": (1.0, 1.5),
    "salinity": (0, 50),
    "temperature": (-2, 45),
    "downscale": (1, 64),
    "ground_resolution": (1e-3, 10),
    "clock_offset": (-26, 26),
    "scale": (1e-6, 1e6),
}
_EXCLUSIVE_OPTIONS = (
    ("water_level", "water_points", "water_raster", "tide", "no_water"),
    *(("no_water", name) for name in ("water_polygon", "keep_poses")),
    *(("refractive_index", name) for name in ("salinity", "temperature")),
    ("scale", "distance"),
    ("ground_resolution", "downscale"),
)


@dataclass(frozen=True)
class PrepareOptions:
    """What the user knows about a survey beyond its directory."""

    cameras: Path | None = None
    """The camera file, if not the directory's own."""
    control: Path | None = None
    """A table of control and check points, if not the directory's own gcp_list.txt."""
    crs: str | None = None
    """Of the output, such as EPSG:25833 or EPSG:25833+5773; also of cameras whose file names none."""
    geoid_height: float | None = None
    """Ellipsoidal height of the height datum's zero, in metres, for when PROJ lacks the geoid's grid."""
    water_level: float | None = None
    """Height of the water surface in the survey's height system. By default, from the markers or the photos."""
    water_points: Path | None = None
    """A table of points on the waterline. They may slope, or step down a river."""
    water_raster: Path | None = None
    """A GeoTIFF of the water surface's heights."""
    tide: Path | None = None
    """A table of times and water levels. Each photo gets the level at its capture time."""
    clock_offset: float | None = None
    """Hours by which the photos' times are ahead of the tide table's. Needed unless both name their time zone."""
    water_polygon: Path | None = None
    """The water's outline, in GeoJSON. By default it is found in the photos."""
    no_water: bool = False
    """There is no water in the survey, whatever the photos seem to show."""
    keep_poses: bool = False
    """Use the given poses without matching the photos. Correct only if they allow for refraction."""
    refractive_index: float | None = None
    """Of the water; 1.34 unless given, or computed from salinity and temperature."""
    salinity: float | None = None
    """In g/kg: 0 for fresh water, about 35 for the sea. 35 if only the temperature is given."""
    temperature: float | None = None
    """Of the water, in °C. 20 if only the salinity is given."""
    downscale: int | None = None
    """Divide the photos' width and height by this. By default only a large flight's are, to pixels of at most 5 cm."""
    viewpoint: Viewpoint | None = None
    """Where the cameras were. By default it is inferred from the files and the photos."""
    scale: float | None = None
    """Under water: metres in one unit of a camera file that nothing georeferences."""
    distance: tuple[str, str, float] | None = None
    """Under water: two points, and the metres between them. Each is a camera, PHOTO, or a pixel, PHOTO@COLUMN,ROW."""
    weights: Path | None = None
    """A network to find poses and depths with: a model's directory or file, or a released model's name."""
    clip: tuple[float, float] | None = None
    """The part of a video to use: its start and its end, in seconds."""
    ground_resolution: float | None = None
    """From the air: downscale the photos until a pixel covers this many metres of ground. They are never enlarged."""

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise SurveyError(f"`{name}`", f"{value} is out of range", f"give {low:g} to {high:g}")
        for names in _EXCLUSIVE_OPTIONS:
            if len(given := _list_given(self, *names)) > 1:
                raise SurveyError(given[0], f"conflicts with {given[1]}", _CONFLICT_REMEDY)
        if self.distance and not 1e-3 <= self.distance[2] <= 1e5:
            raise SurveyError("`distance`", f"{self.distance[2]} is out of range", "give a length in metres")
        if self.clip and not 0 <= self.clip[0] < min(self.clip[1], 1e6):
            raise SurveyError("`clip`", "is not a time interval", "give its start and its end, in seconds")
        if self.viewpoint == "water" and (given := _list_given(self, *_AERIAL_OPTIONS, "ground_resolution")):
            raise SurveyError(given[0], "conflicts with `viewpoint=water`", _CONFLICT_REMEDY)


def _list_given(options: PrepareOptions, *names: str) -> list[str]:
    """Those of `names` that are set, formatted for a message. Zero counts as set."""
    return [f"`{name}`" for name in names if getattr(options, name) is not None and getattr(options, name) is not False]


def parse_water_inputs(options: PrepareOptions) -> WaterInputs:
    refractive_index = None if options.refractive_index is None else (options.refractive_index, "given")
    if _list_given(options, "salinity", "temperature"):
        salinity = 35.0 if options.salinity is None else options.salinity
        temperature = 20.0 if options.temperature is None else options.temperature
        source = f"salinity {salinity:g} g/kg at {temperature:g} °C"
        refractive_index = compute_refractive_index(salinity, temperature), source
    surface = options.water_level, options.water_points, options.water_raster, options.tide, options.clock_offset
    return WaterInputs(*surface, options.water_polygon, options.no_water, refractive_index)


def _estimate_viewpoint(
    source: PhotoSource, imported: ImportResult | None, options: PrepareOptions, prefers_dive: bool, error_source: Path
) -> ViewpointEstimate:
    posed, ground_m = (imported.survey, imported.ground_m) if imported else (None, None)
    if options.viewpoint or (posed and posed.underwater):
        return ViewpointEstimate(options.viewpoint or "water")
    if _list_given(options, *_AERIAL_OPTIONS) or (posed and posed.photos[0].mask):
        return ViewpointEstimate("air")
    if posed:
        water = WaterInputs(options.water_level).read_priors(posed, error_source).get_fallback_surface(posed)
        if water and water.get_depth_m(posed.local_from_cameras[:, :3, 3]).min() < 0 and not options.scale:
            return ViewpointEstimate("air")
    if source.is_video:
        is_aerial = has_drone_subtitles(source.path)
        return ViewpointEstimate("air") if is_aerial else ViewpointEstimate("water", "the source is a video")
    paths = [photo.image for photo in posed.photos if photo.image] if posed else source.photos
    return classify_viewpoint(paths, posed, ground_m, error_source, prefers_dive)


def _require_viewpoint(estimate: ViewpointEstimate, required: Viewpoint | None, source: Path) -> ViewpointEstimate:
    if required and estimate.viewpoint not in (required, None):
        location = "under water" if estimate.viewpoint == "water" else "in the air"
        cause = f"the cameras are {location}{f' ({estimate.reason})' * bool(estimate.reason)}, where this method fails"
        raise SurveyError(source, cause, f"use `method=water-splat`, or `viewpoint={required}` if they are not")
    return estimate if estimate.viewpoint or not required else ViewpointEstimate(required)


def _check_flight_options(options: PrepareOptions, source: PhotoSource, has_poses: bool) -> None:
    if source.is_video:
        cause = "is taken to be from the air, and its frames have no positions"
        raise SurveyError(source.path, cause, "give geotagged photos, or `viewpoint=water` for a dive")
    if given := _list_given(options, "scale", "distance", *["weights"] * has_poses):
        remedy = "use `bathyfacto reconstruct`" if given == ["`weights`"] else "georeference the flight"
        raise SurveyError(given[0], "does nothing for this survey from the air", f"{remedy}, or give `viewpoint=water`")


def _prepare_track(
    track: Path, output: Path, options: PrepareOptions, required: Viewpoint | None, progress: Progress
) -> Survey:
    """MIMIR-UW's poses are exact, and in metres."""
    names = *_AERIAL_OPTIONS, *_DIVE_OPTIONS, "cameras", "control", "crs", "geoid_height", "clip", "ground_resolution"
    if given := _list_given(options, *names) + ["`viewpoint=air`"] * (options.viewpoint == "air"):
        raise SurveyError(given[0], "does not apply to a MIMIR-UW track", "omit it")
    if required == "air":
        raise SurveyError(track, "the cameras are under water, where this method fails", "use `method=water-splat`")
    require_new_directory(output)
    inputs = parse_water_inputs(options), PoseInputs(True, None), GeoreferencingInputs(), ScaleInputs()
    with write_atomically(output) as staged:
        dive = DiveStage(*inputs, options.downscale, staged, track, progress)
        save_survey(dive.prepare_survey(stage_track(track, staged.parent), True), staged)
    return load_survey(output)


def prepare(
    source: Path,
    output: Path,
    options: PrepareOptions | None = None,
    *,
    required_viewpoint: Viewpoint | None = None,
    progress: Progress = ignore_progress,
    ignore_camera_file: bool = False,
    single_model: bool = False,
) -> Survey:
    """Read, align, bound and mask the survey, photos or video at `source`, and write the new directory `output`.

    `single_model` is for a method that cannot work in tiles: a flight is downscaled until it fits, or refused.
    """
    options = options or PrepareOptions()
    if not ignore_camera_file and (track := find_track(source)):
        return _prepare_track(track, output, options, required_viewpoint, progress)
    media = find_source(source)
    require_new_directory(output)
    if given := _list_given(options, "cameras" if media.is_video else "clip"):
        raise SurveyError(given[0], f"does not apply to {'a video' if media.is_video else 'photos'}", "omit it")
    camera_file = None if ignore_camera_file or media.is_video else options.cameras or find_camera_file(source)
    if options.keep_poses and not (camera_file or options.weights):
        raise SurveyError(source, "has no camera file, so no poses to keep", "give `cameras`, or omit `keep_poses`")
    error_source = camera_file or media.path

    crs = parse_crs(options.crs, "`crs`") if options.crs else None
    control_table = options.control or next(source.glob("gcp_list.txt"), None)
    georeferencing = GeoreferencingInputs(control_table, crs, options.geoid_height)
    water = parse_water_inputs(options)
    poses = PoseInputs(options.keep_poses, options.weights)
    resolution = ResolutionInputs(options.downscale, options.ground_resolution, single_model)
    scale = ScaleInputs(options.scale, options.distance)

    imported = open_cameras(camera_file, source, options.control, crs, options.geoid_height) if camera_file else None
    if imported:
        set_output_crs(imported.survey, crs, options.geoid_height)  # To fail before the slow steps.
        imported = replace(imported, survey=attach_images(imported.survey, source))
    has_dive_options = bool(_list_given(options, *_DIVE_OPTIONS))
    estimate = _estimate_viewpoint(media, imported, options, ignore_camera_file or has_dive_options, error_source)
    estimate = _require_viewpoint(estimate, required_viewpoint, error_source)
    with write_atomically(output) as staged:
        flight = FlightStage(water, poses, resolution, staged, error_source, progress)
        dive = DiveStage(water, poses, georeferencing, scale, options.downscale, staged, error_source, progress)
        survey = None
        if estimate.viewpoint == "air":
            _check_flight_options(options, media, bool(imported))
            survey = imported.survey if imported else read_geotagged_flight(media, source, georeferencing)
            survey = flight.prepare_survey(survey, bool(imported))
        elif imported and estimate.viewpoint is None:
            survey = None if has_dive_options else flight.prepare_if_over_water(imported.survey)
            estimate = estimate if survey else NO_SURFACE
        if survey is None:
            if given := _list_given(options, "ground_resolution"):
                raise SurveyError(given[0], "does not apply under water", "give `downscale`, or `viewpoint=air`")
            if imported:
                survey = dive.prepare_import(imported, error_source)
            else:
                survey = dive.prepare_media(media, options.clip)
                if estimate.reason:
                    confirm_dive(survey, error_source)
        save_survey(set_output_crs(survey.add_notes(*estimate.notes), crs, options.geoid_height), staged)
    return load_survey(output)
