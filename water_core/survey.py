"""The `Survey` record that every reader produces and every stage consumes. Positions are in the local frame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np

from water_core.arrays import Float64
from water_core.frames import Frames, migrate_geoid_source
from water_core.lens import Lens, Window
from water_core.records import JsonObject, RecordFormat, StoredAs, read_record, write_record
from water_core.water import IndexOrigin, Water, WaterPresence

SURVEY_FILE = "survey.json"
_ASSUMED_NOTE = "Nothing georeferences the cameras: their coordinates are taken as metres, z up."


class Georeference(StrEnum):
    GIVEN = auto()
    ASSUMED = auto()
    """Nothing georeferences the camera file. Its coordinates are taken as metres, z up."""


def migrate_prose_to_enums(survey: JsonObject) -> None:
    """Derive the enums of version 4 from the text that version 3 compared."""
    migrate_geoid_source(survey["frames"])
    if any(note.startswith("Nothing georeferences the cameras: their") for note in survey.get("notes", ())):
        survey["georeference"] = Georeference.ASSUMED
    if water := survey.get("water"):
        if water["source"] == "no water in the photos":
            water["presence"] = WaterPresence.ABSENT
        if water["index_source"] != "default":
            water["index_origin"] = IndexOrigin.SPECIFIED


_FORMAT = RecordFormat("bathyfacto survey", 4, {3: migrate_prose_to_enums})


@dataclass(frozen=True)
class Photo:
    name: str
    """As the camera file has it."""
    lens_index: Annotated[int, StoredAs("lens")]
    """Index into `Survey.lenses`."""
    local_from_camera: Float64
    """[4, 4]; camera axes are x right, y down, z forward."""
    measured_m: Float64 | None = None
    """The position that GNSS recorded, [3]."""
    measured_sigma_m: Float64 | None = None
    """Its stated accuracy, [3]."""
    image: Path | None = None
    mask: Path | None = None
    """The medium mask: 0 land, 255 water."""
    rejected: Path | None = None
    """255 on glint, foam and moving objects, whatever their medium."""
    depth: Path | None = None
    """A depth map, measured or predicted."""
    window: Window | None = None
    """The part in use, as in a tile; None for the whole photo."""


@dataclass(frozen=True)
class Observation:
    """A marker in one photo."""

    photo_index: Annotated[int, StoredAs("photo")]
    """Index into `Survey.photos`."""
    u: float
    v: float


@dataclass(frozen=True)
class Marker:
    name: str
    position_m: Float64 | None
    """As surveyed, [3]; None where the marker has only observations."""
    sigma_m: Float64 | None = None
    is_check: bool = False
    """A check point: surveyed, but excluded from the adjustment."""
    observations: Annotated[tuple[Observation, ...], StoredAs("sightings")] = ()


@dataclass(frozen=True)
class Bounds:
    """The box that holds the ground seen in the photos."""

    low_m: tuple[float, float, float]
    high_m: tuple[float, float, float]
    pixel_m: float
    """The typical size of a pixel on that ground."""


@dataclass(frozen=True)
class MarkerError:
    name: str
    is_check: bool
    error_m: tuple[float, float, float]
    """The triangulated minus the surveyed position: east, north, up."""


@dataclass(frozen=True)
class Alignment:
    """How well the poses are known. Sigmas are standard uncertainties that all points near one another share."""

    adjusted: bool
    """False where the given poses were kept."""
    tie_points: int
    noise_px: float
    """Of a tie point's pixel coordinate."""
    plan_sigma_m: float
    height_sigma_m: float
    """Of the ground in the CRS. With consumer GPS and no control these two are metres, though depths are not."""
    depth_sigma: float
    """The relative standard error of every depth, from the focal length and the scale."""
    markers: tuple[MarkerError, ...] = ()


@dataclass(frozen=True)
class Survey:
    """A prepared survey has its bounds, its images and, from the air, its water. One just read may not."""

    frames: Frames
    lenses: tuple[Lens, ...]
    photos: tuple[Photo, ...]
    markers: tuple[Marker, ...] = ()
    water: Water | None = None
    bounds: Bounds | None = None
    notes: tuple[str, ...] = ()
    """What the user should know about how the input was understood."""
    alignment: Alignment | None = None
    """None where the poses were not checked against the photos."""
    underwater: bool = False
    """The cameras were in the water, so no ray bends. `water` is then None unless the user gave its level."""
    scaled: bool = True
    """False where nothing gave a scale. Every length called metres is then in some other unit."""
    points: Path | None = None
    """Sparse points on the scene."""
    ground: Path | None = None
    """From the air: a .npy of points [n, 3] on the ground and on what stands on it, wherever the photos agree."""
    georeference: Georeference = Georeference.GIVEN

    @property
    def local_from_cameras(self) -> Float64:
        """[photos, 4, 4]"""
        return np.stack([photo.local_from_camera for photo in self.photos])

    @property
    def pixel_counts(self) -> list[int]:
        """Of each photo's window."""
        return [lens.width * lens.height for lens in map(self.get_lens, self.photos)]

    def get_lens(self, photo: Photo) -> Lens:
        """Cropped to the photo's window."""
        return (
            self.lenses[photo.lens_index].crop_intrinsics(photo.window)
            if photo.window
            else self.lenses[photo.lens_index]
        )

    def add_notes(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def assume_georeference(self) -> Self:
        return replace(self.add_notes(_ASSUMED_NOTE), georeference=Georeference.ASSUMED)

    def clear_assumed_georeference(self) -> Self:
        notes = tuple(note for note in self.notes if note != _ASSUMED_NOTE)
        return replace(self, georeference=Georeference.GIVEN, notes=notes)

    def select_photos(self, photo_indices: Sequence[int]) -> Self:
        """Keep only these photos, and renumber the observations and tides that refer to them."""
        new_indices = {int(old_index): new_index for new_index, old_index in enumerate(photo_indices)}

        def select_observations(marker: Marker) -> Marker:
            selected = (item for item in marker.observations if item.photo_index in new_indices)
            renumbered = (replace(item, photo_index=new_indices[item.photo_index]) for item in selected)
            return replace(marker, observations=tuple(renumbered))

        water = self.water
        if water and water.tide_m:
            water = replace(water, tide_m=tuple(water.tide_m[index] for index in new_indices))
        photos = tuple(self.photos[index] for index in new_indices)
        return replace(self, photos=photos, markers=tuple(map(select_observations, self.markers)), water=water)


def _map_paths(survey: Survey, convert_path: Callable[[Path], Path]) -> Survey:
    def convert_record(record: Any) -> Any:
        paths = {name: convert_path(value) for name, value in vars(record).items() if isinstance(value, Path)}
        return replace(record, **paths)

    return replace(convert_record(survey), photos=tuple(map(convert_record, survey.photos)))


def save_survey(survey: Survey, directory: Path) -> None:
    """The survey's images and masks must lie inside `directory`, so that it can be moved."""
    write_record(directory / SURVEY_FILE, _FORMAT, _map_paths(survey, lambda path: path.relative_to(directory)))


def load_survey(directory: Path) -> Survey:
    return _map_paths(read_record(directory / SURVEY_FILE, _FORMAT, Survey), directory.joinpath)
