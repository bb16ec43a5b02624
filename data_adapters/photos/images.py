"""A survey's photo and mask files: finding, reading and storing them. This module is a `PhotoReader`."""

import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from data_adapters.photos import decoding
from data_adapters.photos.depth_formats import read_depth
from data_adapters.photos.names import NameIndex, find_subdirectory, list_photos
from water_core.depth_files import save_depth
from water_core.errors import OutputError, SurveyError
from water_core.lens import Lens, Window
from water_core.photo_reader import count_decoding_threads
from water_core.progress import Progress, ignore_progress, map_in_threads
from water_core.survey import Observation, Photo, Survey

_PNG_BYTES_PER_PIXEL = 2.5  # Of a noisy photo.


def _find_files(names: list[str], directory: Path, kind: str) -> list[Path]:
    """The one file for each name. No name can select a file outside `directory`."""
    files = list_photos(directory)
    relative_names = [file.relative_to(directory).as_posix() for file in files]
    matches = list(zip(names, map(NameIndex(relative_names).find_matches, names), strict=True))
    if missing := [name for name, file_indices in matches if not file_indices]:
        cause = f"no {kind} for camera {missing[0]!r}{f' and {len(missing) - 1} more' if missing[1:] else ''}"
        raise SurveyError(directory, cause, "give each one, under the camera's name")
    camera_names: dict[int, str] = {}
    for name, (file_index, *other_indices) in matches:
        if other_indices:
            cause = f"{relative_names[file_index]} and {relative_names[other_indices[0]]} both match camera {name!r}"
            raise SurveyError(directory, cause, "remove one, or include the directories in the camera labels")
        if file_index in camera_names:
            cause = f"cameras {camera_names[file_index]!r} and {name!r} both match this {kind}"
            raise SurveyError(files[file_index], cause, "keep the directories that distinguish them")
        camera_names[file_index] = name
    return [files[file_index] for file_index in camera_names]


def replace_lenses(survey: Survey, lenses: tuple[Lens, ...]) -> Survey:
    """Set resampled lenses, and scale the marker observations to match."""

    def scale_observation(observation: Observation) -> Observation:
        lens_index = survey.photos[observation.photo_index].lens_index
        old, new = survey.lenses[lens_index], lenses[lens_index]
        return replace(observation, u=observation.u * new.fx / old.fx, v=observation.v * new.fy / old.fy)

    markers = (replace(item, observations=tuple(map(scale_observation, item.observations))) for item in survey.markers)
    return replace(survey, lenses=lenses, markers=tuple(markers))


def _resize_lenses_to_images(survey: Survey, paths: list[Path]) -> Survey:
    """Resize each lens whose photos were all resized alike. Any other difference in size is an error."""
    paths_by_lens: dict[int, dict[tuple[int, int], list[Path]]] = defaultdict(lambda: defaultdict(list))
    for photo, path in zip(survey.photos, paths, strict=True):
        with decoding.open_image(path) as image:
            size = decoding.get_calibrated_size(image, survey.lenses[photo.lens_index])
        paths_by_lens[photo.lens_index][size].append(path)
    lenses, notes = list(survey.lenses), []
    for lens_index, paths_by_size in paths_by_lens.items():
        lens = lenses[lens_index]
        if not (other_sizes := [size for size in paths_by_size if size != (lens.width, lens.height)]):
            continue
        width, height = size = min(other_sizes, key=lambda size: len(paths_by_size[size]))
        # Undistorted copies are a few per cent smaller or larger, and need a different calibration.
        is_resized = abs(height - lens.height * width / lens.width) < 1 and not 0.85 < width / lens.width < 1.15
        if len(paths_by_size) > 1 or not is_resized:
            raise decoding.create_size_error(paths_by_size[size][0], size, lens)
        lenses[lens_index] = lens.resize_intrinsics(width, height)
        notes.append(f"Photos calibrated at {lens.width} x {lens.height} are taken as resized to {width} x {height}.")
    return replace_lenses(survey, tuple(lenses)).add_notes(*dict.fromkeys(notes))


def attach_images(survey: Survey, directory: Path) -> Survey:
    """Find each photo in images/, and its mask if there is a medium_masks/. Reads headers only."""
    image_directory = find_subdirectory(directory, "images") or directory
    images = _find_files([photo.name for photo in survey.photos], image_directory, "photo")
    photos = [replace(photo, image=image) for photo, image in zip(survey.photos, images, strict=True)]
    if (mask_directory := find_subdirectory(directory, "medium_masks")) and list_photos(mask_directory):
        masks = _find_files([image.relative_to(image_directory).as_posix() for image in images], mask_directory, "mask")
        photos = [replace(photo, mask=mask) for photo, mask in zip(photos, masks, strict=True)]
    return _resize_lenses_to_images(replace(survey, photos=tuple(photos)), images)


def to_rgba_array(image: Image.Image, lens: Lens) -> NDArray[np.uint8]:
    """sRGB and alpha, [height, width, 4]. Alpha 0 marks a pixel with no data or no ray."""
    pixels = np.array(image.convert("RGBA"))
    if np.isfinite(lens.max_valid_radius):
        radii = lens.get_pixel_radius(np.arange(lens.width) + 0.5, np.arange(lens.height)[:, None] + 0.5)
        pixels[radii > lens.max_valid_radius, 3] = 0
    return pixels


def read_image(path: Path, lens: Lens, window: Window | None = None, downscale_factor: float = 1) -> NDArray[np.uint8]:
    image = decoding.decode_image(path, lens, downscale_factor=downscale_factor, window=window)
    if downscale_factor != 1:
        lens = lens.downscale_intrinsics(downscale_factor)
    return to_rgba_array(image, lens.crop_intrinsics(window) if window else lens)


read_mask = decoding.decode_mask


def _find_white_level(paths: list[Path]) -> int:
    """Cameras store 12 or 14 bits in 16-bit files. One white level for the survey keeps the photos comparable."""
    sample = map(decoding.read_16_bit_pixels, paths[:: len(paths) // 8 + 1])
    max_value = max((int(pixels[..., :3].max()) for pixels in sample if pixels is not None), default=65535)
    return next(level for level in (4095, 16383, 65535) if max_value <= level)


def _can_copy_file(path: Path) -> bool:
    """True if every program decodes the file to the same pixels."""
    with decoding.open_image(path) as image:
        return image.format == "JPEG" and image.mode == "RGB" and decoding.get_exif_orientation(image) == 1


def require_disk_space(survey: Survey, directory: Path, downscale_factor: float, extra_bytes_per_pixel: float) -> None:
    """Fail early if `store_images`, plus `extra_bytes_per_pixel` of each stored photo, would fill the disk."""
    required_bytes = 0.0
    for photo, pixel_count in zip(survey.photos, np.divide(survey.pixel_counts, downscale_factor**2), strict=True):
        assert photo.image is not None
        is_copied = downscale_factor == 1 and _can_copy_file(photo.image)
        image_bytes = photo.image.stat().st_size if is_copied else _PNG_BYTES_PER_PIXEL * pixel_count
        required_bytes += image_bytes + extra_bytes_per_pixel * pixel_count
    if required_bytes > (free_bytes := shutil.disk_usage(directory.parent).free):
        cause = f"the photos need about {required_bytes / 1e9:.1f} GB, and its disk has {free_bytes / 1e9:.1f} GB free"
        raise OutputError(directory.name, cause, "free some space, or give a coarser `ground_resolution`")


def store_images(
    survey: Survey,
    directory: Path,
    downscale_factor: float,
    progress: Progress = ignore_progress,
    on_stored: Callable[[Photo, NDArray[np.uint8]], None] | None = None,
) -> Survey:
    """Write the photos, masks and depth maps into `directory`. `on_stored` receives each photo while it is decoded.

    File names come from the files that were found, never from a camera file.
    """
    sources = [Path(photo.image or "") for photo in survey.photos]
    stems = [source.stem for source in sources]
    if len({stem.lower() for stem in stems}) < len(stems):
        stems = [f"{index:05d}_{stem}" for index, stem in enumerate(stems)]
    if (min_side := min(min(lens.width, lens.height) for lens in survey.lenses)) < downscale_factor:
        raise SurveyError(
            "`downscale`", f"{downscale_factor:g} exceeds a side of {min_side} pixels", "give a smaller factor"
        )
    white_level = _find_white_level(sources)
    stored_lenses = tuple(lens.downscale_intrinsics(downscale_factor) for lens in survey.lenses)

    def store_photo(photo_index: int) -> Photo:
        photo, source, stem = survey.photos[photo_index], sources[photo_index], stems[photo_index]
        lens = survey.lenses[photo.lens_index]

        def store_mask(path: Path, subdirectory: str) -> Path:
            with decoding.open_image(source) as file:
                orientation = decoding.get_exif_orientation(file)
            mask = Image.fromarray(read_mask(path, lens, None, orientation)).convert("L")
            mask = decoding.downscale_image(mask, downscale_factor, stored_lenses[photo.lens_index])
            return decoding.save_png((np.asarray(mask) > 127) * np.uint8(255), directory / subdirectory / f"{stem}.png")

        image = decoding.decode_image(source, lens, white_level, downscale_factor)
        if downscale_factor == 1 and _can_copy_file(source):
            image_path = shutil.copyfile(source, directory / "images" / f"{stem}{source.suffix}")
        else:
            image_path = decoding.save_png(np.asarray(image), directory / "images" / f"{stem}.png")
        mask = photo.mask and store_mask(photo.mask, "medium_masks")
        rejected = photo.rejected and store_mask(photo.rejected, "rejected")
        depth = photo.depth and save_depth(read_depth(photo.depth), directory / "depths" / f"{stem}.npy")
        photo = replace(photo, image=image_path, mask=mask, rejected=rejected, depth=depth)
        if on_stored:
            on_stored(photo, to_rgba_array(image, stored_lenses[photo.lens_index]))
        return photo

    (directory / "images").mkdir(parents=True, exist_ok=True)
    thread_count = count_decoding_threads(survey)
    photos = tuple(map_in_threads(store_photo, range(len(sources)), "Storing the photos", progress, thread_count))
    return replace_lenses(replace(survey, photos=photos), stored_lenses)


def remove_unused_files(stored: Survey, retained: Survey) -> None:
    """Delete the files of the photos in `stored` that `retained` does not refer to."""

    def list_paths(survey: Survey) -> set[Path]:
        return {value for photo in survey.photos for value in vars(photo).values() if isinstance(value, Path)}

    for path in list_paths(stored) - list_paths(retained):
        path.unlink()
