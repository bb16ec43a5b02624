"""How a survey will be mapped, and what that will cost. The rates are fitted to the manual's tiled runs."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
from dask.system import CPU_COUNT

from bathyfacto.workflow import tiling
from bathyfacto.workflow.options import ClusterOptions, TrainOptions
from data_adapters.photos.decoding import open_image
from water_core.errors import OutputError
from water_core.survey import Survey

# Seconds of one core.
_PREPARE_S_PER_PHOTO, _PREPARE_S_PER_PIXEL = 0.65, 0.02e-6
_TRAIN_S_PER_PIXEL, _SAMPLE_S_PER_PIXEL, _TILE_S_PER_GROUND_PIXEL = 2.9e-6, 0.8e-6, 12e-6
_WRITE_S_PER_GROUND_PIXEL = 0.8e-6
_READ_S_PER_PIXEL = 1e-6  # Per pixel of one photo and per tile, which decodes dozens of whole photos.
_DEFAULT_STEPS = 2000
_MIN_TILE_PIXELS = 4e6  # A smaller tile still has the minimum batch size.
_LIBRARY_BYTES, _MAIN_PROCESS_BYTES, _MAX_PREPARE_BYTES = 1e9, 0.7e9, 3e9
_DISK_BYTES_PER_GROUND_PIXEL = 60


@dataclass(frozen=True)
class Estimate:
    """The cost of one stage. The time is that on CPU cores, even where there is a GPU."""

    description: str
    seconds: float
    memory_bytes: float
    disk_bytes: float
    is_upper_bound: bool = False

    def __str__(self) -> str:
        minutes = max(self.seconds / 60, 1)
        duration = f"{minutes:.0f} min" if minutes < 100 else f"{minutes / 60:.1f} h"
        sizes = f"{self.memory_bytes / 1e9:.1f} GB of memory and {max(self.disk_bytes / 1e9, 0.1):.1f} GB of disk"
        return f"{self.description}: {'at most ' * self.is_upper_bound}about {duration}, {sizes}"


@dataclass(frozen=True)
class Plan:
    tiles: tuple[tiling.Tile, ...]
    uses_workers: bool  # False for one model, trained in this process.
    scheduler: str | None = None
    devices: tuple[str, ...] = ("",)  # Each local worker's GPU, or an empty string.


def _assign_devices(worker_count: int | None, tile_bytes: float) -> tuple[str, ...]:
    # In a subprocess, so that torch does not occupy this process's memory while the workers run.
    gpu_count = int(subprocess.check_output([sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]))
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count)))).split(",")[:gpu_count]
    max_workers = max(int((psutil.virtual_memory().available - _MAIN_PROCESS_BYTES) / (_LIBRARY_BYTES + tile_bytes)), 1)
    # Processes use cores better than threads do, but each needs its own memory.
    worker_count = worker_count or min(len(gpus) or min(max(CPU_COUNT // 8, 2), CPU_COUNT), max_workers)
    return tuple(gpus[index % len(gpus)] if gpus else "" for index in range(worker_count))


def make_plan(survey: Survey, run: Path, options: TrainOptions, cluster: ClusterOptions) -> Plan:
    """A run that has started keeps its tiles, or its one model."""
    if (run / "config.yml").exists():
        return Plan((tiling.build_whole_survey_tile(survey),), False)
    has_tiling = (run / tiling.TILES_FILE).exists()
    tiles = tiling.load_tiling(run).tiles if has_tiling else tiling.plan_tiles(survey, options.tile_size)
    if cluster.scheduler or (len(tiles) == 1 and not has_tiling):
        return Plan(tiles, bool(cluster.scheduler), cluster.scheduler)
    devices = _assign_devices(cluster.workers, max(tile.memory_bytes for tile in tiles))
    return Plan(tiles, True, devices=devices[: len(tiles)])


def _estimate_training_s(photo_pixels: float, ground_pixels: float, options: TrainOptions) -> float:
    training_s = _TRAIN_S_PER_PIXEL * photo_pixels + _TILE_S_PER_GROUND_PIXEL * ground_pixels
    training_s *= (options.steps or _DEFAULT_STEPS) / _DEFAULT_STEPS
    return (training_s + _SAMPLE_S_PER_PIXEL * photo_pixels) / CPU_COUNT


def estimate_from_photos(paths: list[Path], downscale: int | None, options: TrainOptions) -> list[Estimate]:
    """For preparing and for mapping. The automatic downscale factor is unknown until the photos are aligned."""
    with open_image(paths[0]) as image:
        width, height = image.size
    pixels = len(paths) * width * height
    used_pixels = pixels / (downscale or 1) ** 2
    seconds = (_PREPARE_S_PER_PHOTO * len(paths) + _PREPARE_S_PER_PIXEL * pixels) / CPU_COUNT
    memory_bytes = min(_MAX_PREPARE_BYTES, _MAIN_PROCESS_BYTES + 1e6 * len(paths) + 15 * width * height)
    disk_bytes = max(sum(path.stat().st_size for path in paths), 2 * min(used_pixels, pixels / 4))
    preparing = Estimate(f"Preparing {len(paths):,} photos of {width} x {height}", seconds, memory_bytes, disk_bytes)
    ground_pixels = used_pixels / 8  # Few flights have fewer than eight views of each point.
    seconds = 1.3 * _estimate_training_s(used_pixels, ground_pixels, options)
    seconds += _WRITE_S_PER_GROUND_PIXEL * ground_pixels
    memory_bytes = min(_LIBRARY_BYTES + _MAIN_PROCESS_BYTES + 64 * used_pixels, 5.5e9)
    disk_bytes = _DISK_BYTES_PER_GROUND_PIXEL * ground_pixels
    return [preparing, Estimate("Mapping them", seconds, memory_bytes, disk_bytes, is_upper_bound=True)]


def estimate_mapping(survey: Survey, run: Path, plan: Plan, options: TrainOptions) -> Estimate:
    """For the tiles that remain."""
    assert survey.bounds is not None
    pixel_m, tiles = survey.bounds.pixel_m, plan.tiles
    pending = [tile for i, tile in enumerate(tiles) if not (tiling.get_tile_directory(run, i) / "config.yml").exists()]
    area_m2 = sum((east - west) * (north - south) for west, south, east, north in (tile.core_m for tile in tiles))
    ground_pixels = sum((t.box_m[3] - t.box_m[0]) * (t.box_m[4] - t.box_m[1]) for t in pending) / pixel_m**2
    seconds = _estimate_training_s(sum(max(t.photo_pixels, _MIN_TILE_PIXELS) for t in pending), ground_pixels, options)
    seconds += _READ_S_PER_PIXEL * max(survey.pixel_counts) * len(pending) / CPU_COUNT
    seconds += _WRITE_S_PER_GROUND_PIXEL * area_m2 / pixel_m**2
    memory_bytes = _LIBRARY_BYTES + max(tile.memory_bytes for tile in tiles)
    description = f"Mapping {area_m2 / 1e4:,.2f} ha at {pixel_m * 100:.1f} cm"
    if plan.scheduler:
        description += f" in {len(tiles)} tile{'s' * (len(tiles) > 1)}, for one worker like this machine"
    elif len(tiles) > 1:
        description += f" in {len(tiles)} tiles, on {len(plan.devices)} worker{'s' * (len(plan.devices) > 1)}"
        memory_bytes = _MAIN_PROCESS_BYTES + len(plan.devices) * memory_bytes
    return Estimate(description, seconds, memory_bytes, _DISK_BYTES_PER_GROUND_PIXEL * ground_pixels, any(plan.devices))


def require_disk_space(run: Path, estimate: Estimate) -> None:
    if (free := shutil.disk_usage(run).free) < estimate.disk_bytes:
        cause = f"its disk has {free / 1e6:,.0f} MB free, and the run needs about {estimate.disk_bytes / 1e6:,.0f} MB"
        raise OutputError(run, cause, "free some space, and repeat the command to resume")
