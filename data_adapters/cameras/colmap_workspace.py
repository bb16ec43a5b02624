"""COLMAP's dense workspace, as in Water3D: sparse/, stereo/depth_maps/, and images/ beside or above them."""

from dataclasses import replace
from pathlib import Path

from data_adapters.cameras.formats import open_cameras
from data_adapters.photos.decoding import get_stored_size, open_image
from data_adapters.photos.images import attach_images
from data_adapters.photos.names import find_subdirectory, list_photos
from water_core.survey import Survey

_DEPTH_MAPS = "stereo/depth_maps"


def is_workspace(directory: Path) -> bool:
    return (directory / "sparse").is_dir() and any(directory.glob(f"{_DEPTH_MAPS}/*"))


def find_workspace(scene_directory: Path) -> Path | None:
    return next(filter(is_workspace, (scene_directory / name for name in ("output", "dense", ""))), None)


def attach_depth_maps(survey: Survey, workspace: Path) -> Survey:
    """The maps are in the model's own unit, and in a format that `read_depth` reads."""
    directory = workspace / _DEPTH_MAPS
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*.bin")}
    photos = tuple(
        replace(photo, depth=paths.get(f"{photo.name}.geometric.bin") or paths.get(f"{photo.name}.photometric.bin"))
        for photo in survey.photos
    )
    return replace(survey, photos=photos, scaled=False)


def read_workspace(workspace: Path) -> Survey:
    """Without undistorted photos of its own, the parent's are assumed to span the same view, as by Ren et al."""
    survey, directory = open_cameras(workspace / "sparse", workspace / "sparse").survey, workspace
    if not find_subdirectory(directory, "images"):
        directory = workspace.absolute().parent
        if (images := find_subdirectory(directory, "images")) and (photo_paths := list_photos(images)):
            with open_image(photo_paths[0]) as image:
                lenses = tuple(lens.resize_intrinsics(*get_stored_size(image)) for lens in survey.lenses)
            survey = replace(survey, lenses=lenses)
    return attach_depth_maps(attach_images(survey, directory), workspace)
