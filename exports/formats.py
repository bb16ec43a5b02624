"""Chooses a file's layer and format, and writes it atomically."""

import re
from dataclasses import dataclass
from pathlib import Path

from exports.clouds.point_clouds import WRITERS
from exports.options import RASTER_LAYERS, Frame, Layer
from exports.placing import Placement, get_placement_path, write_placement
from exports.source import ExportSource
from water_core.errors import OutputError
from water_core.files import write_atomically

_LAYERS: dict[str, tuple[Layer, ...]] = {
    **dict.fromkeys(WRITERS, ("cloud",)),
    ".ply": ("cloud", "mesh"),
    ".obj": ("mesh",),
    **dict.fromkeys((".tif", ".tiff"), RASTER_LAYERS),
    ".gpkg": ("contours",),
}
"""The first layer is the suffix's default."""
_NAME_PATTERNS: dict[Layer, str] = {
    "mesh": "mesh",
    "uncertainty": "uncertaint",
    "orthophoto": "ortho",
    "depth": "depth",
    "water-surface": "water.?(surface|level)",
}
"""The first pattern that matches the file's name selects its layer, as in depth_uncertainty.tif."""


@dataclass(frozen=True)
class Target:
    path: Path
    layer: Layer
    frame: Frame = "map"


def choose_target(path: Path, layer: Layer | None = None, frame: Frame = "map", overwrite: bool = False) -> Target:
    """Raises OutputError for a target that could not be written, before any work is done."""
    if (layers := _LAYERS.get(path.suffix.lower())) is None:
        raise OutputError(path, "its suffix names no format", f"use {', '.join(_LAYERS)}, or none for a directory")
    if path.name.lower().endswith(".copc.laz"):
        raise OutputError(path, "cloud-optimised LAZ (COPC) is not supported", "use .laz without .copc")
    matches = (name for name, regex in _NAME_PATTERNS.items() if name in layers and re.search(regex, path.stem.lower()))
    target = Target(path, layer or next(matches, layers[0]), frame)
    if target.layer not in layers:
        suffixes = " or ".join(suffix for suffix, allowed in _LAYERS.items() if layer in allowed)
        raise OutputError(path, f"a {path.suffix} file cannot hold the {layer}", f"use {suffixes}")
    if frame != "map" and target.layer not in ("cloud", "mesh"):
        raise OutputError(path, "rasters and contours exist only in the map frame", "omit `frame`")
    for file in (path, get_placement_path(path)):
        if file.is_dir() or (file.exists() and not overwrite):
            raise OutputError(file, "already exists", "choose another name" + ", or give `overwrite`" * file.is_file())
    return target


def write_target(target: Target, source: ExportSource) -> Path:
    """Each writer is imported when needed: a cloud needs neither GDAL nor Open3D."""
    placement = Placement.from_context(source, target.frame)
    needs_sidecar = target.frame != "map" or target.path.suffix.lower() in (".csv", ".xyz", ".obj")
    if target.layer in source.missing_layers:
        raise OutputError(target.path, *source.missing_layers[target.layer])
    with write_atomically(target.path) as staged_path:
        if target.layer == "cloud":
            WRITERS[staged_path.suffix.lower()](staged_path, source, placement)
        elif target.layer == "mesh":
            from exports.clouds.meshes import write_mesh

            write_mesh(staged_path, source, placement)
        else:
            from exports.rasters.writer import write_maps

            write_maps(source, {target.layer: staged_path})
        if needs_sidecar:
            write_placement(target.path, placement)
    if not needs_sidecar:
        get_placement_path(target.path).unlink(missing_ok=True)  # A stale sidecar would misplace the new file.
    return target.path
