"""A full-size network beside its authors' code, with the same seeded weights: time, peak memory and agreement.

Usage: python -m benchmarks.networks --kind wat3r --upstream CHECKOUT [--frames 10 100] [--exact] [--fused]

CHECKOUT is a copy of github.com/LSXI7/Wat3R, or of github.com/yyfz/Pi3 for `--kind pi3`. It is run as its authors run
it on a GPU: float32 weights, the backbone under bfloat16 autocast, the heads in float32, and no unused point head.
"""

import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

import numpy as np
import torch
import tyro
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy.spatial.transform import Rotation
from torch import Tensor

from water_recon.architecture import FULL_SIZE
from water_recon.devices import select_device
from water_recon.geometry import decode_cameras, to_first_camera_frame
from water_recon.loading import load_reconstructor
from water_recon.nets.blocks import configure_blocks
from water_recon.nets.encoder import IMAGENET_MEAN, IMAGENET_STD
from water_recon.nets.factory import build_network
from water_recon.reconstructor import resize_frames

Predictor = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From 8-bit frames to poses and depth."""


@dataclass(frozen=True)
class Settings:
    kind: Literal["wat3r", "pi3"] = "wat3r"
    upstream: Path | None = None
    """Without it, ours runs alone."""
    frames: tuple[int, ...] = (10, 100)
    photos: Path = Path("../shared/samples/reef_photos/images")
    """Repeated to reach the frame count."""
    exact: bool = False
    """Both in float32."""
    fused: bool = False
    """Compile our blocks."""
    warm_up: bool = True
    """Time the second call. A CPU needs none, unless the blocks are compiled."""
    device: str | None = None


def write_seeded_weights(kind: Literal["wat3r", "pi3"], path: Path) -> None:
    """Weights scaled so that every layer affects the output."""
    with torch.device("meta"):
        shapes = build_network(FULL_SIZE[kind]).state_dict()
    generator, tensors = torch.Generator().manual_seed(0), {}
    for key, meta_tensor in shapes.items():
        values = torch.empty(meta_tensor.shape).uniform_(-(3**0.5), 3**0.5, generator=generator)
        if key.endswith(".weight"):
            tensors[key] = 1 + 0.1 * values if values.ndim == 1 else values.div_(values[0].numel() ** 0.5)
        else:
            tensors[key] = 0.2 + 0.05 * values if key.endswith(".gamma") else 0.1 * values
    if kind == "pi3":
        tensors["image_mean"], tensors["image_std"] = (
            torch.tensor(v).view(1, 3, 1, 1) for v in (IMAGENET_MEAN, IMAGENET_STD)
        )
    save_file(tensors, path)


def load_predictor_under_test(settings: Settings, path: Path) -> Predictor:
    reconstructor = load_reconstructor(path, settings.device, exact=settings.exact)
    if settings.fused:
        configure_blocks(reconstructor.network, use_compiler=True)
    return lambda frames: ((output := reconstructor.predict(frames)).world_from_cameras, output.depth)


def load_upstream_predictor(settings: Settings, path: Path) -> Predictor:
    sys.path.insert(0, str(settings.upstream))
    device = select_device(settings.device)
    model = resolve_name("wat3r.models.wat3r:Wat3R" if settings.kind == "wat3r" else "pi3.models.pi3:Pi3")().eval()
    model.load_state_dict(load_file(path))
    model.to(device)
    for name in "camera_head", "depth_head", "point_head", "conf_head":
        # Upstream turns off CUDA's autocast for its heads, and no other device's.
        if head := getattr(model, name, None):
            head.forward = torch.autocast(device.type, enabled=False)(head.forward)

    @torch.no_grad()
    def predict_frames(frames: Tensor) -> tuple[Tensor, Tensor]:
        images = resize_frames(frames, FULL_SIZE[settings.kind].long_side).contiguous().to(device)[None]
        with torch.autocast(device.type, torch.bfloat16, enabled=not settings.exact):
            output = model(images, need_point=False) if settings.kind == "wat3r" else model(images)
        if settings.kind == "pi3":
            return to_first_camera_frame(output["camera_poses"][0]).cpu(), output["local_points"][0, ..., 2].cpu()
        poses, _ = decode_cameras(output["pose_enc"][0], *images.shape[-2:])
        return to_first_camera_frame(poses).cpu(), output["depth"][0, ..., 0].cpu()

    return predict_frames


def measure_predictor(
    load_predictor: Callable[[Settings, Path], Predictor], settings: Settings, path: Path, frame_count: int
) -> dict[str, Any]:
    """In a process of its own. On a CPU the peak is that of the whole process once the weights are loaded."""
    photos = [np.asarray(Image.open(path).convert("RGB")) for path in sorted(settings.photos.iterdir())]
    frames = torch.from_numpy(np.stack([photos[index % len(photos)] for index in range(frame_count)]))
    predict_frames = load_predictor(settings, path)
    if settings.warm_up:
        predict_frames(frames)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start = time.perf_counter()
    poses, depth = predict_frames(frames)
    seconds = time.perf_counter() - start
    on_gpu = select_device(settings.device).type == "cuda"
    resident_kb = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    peak = torch.cuda.max_memory_allocated() if on_gpu else 1024 * resident_kb
    return {"seconds": seconds, "peak_gb": peak / 1e9, "poses": poses.numpy(), "depth": depth.numpy()}


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(settings: Settings) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "seeded.safetensors"
        run_in_subprocess(write_seeded_weights, settings.kind, path)
        for frame_count in settings.frames:
            measured = run_in_subprocess(measure_predictor, load_predictor_under_test, settings, path, frame_count)
            size = measured["depth"].shape[1:]
            print(f"{settings.kind}, {frame_count} frames of {size}, {select_device(settings.device)}")
            print(f"  ours      {measured['seconds']:.2f} s, {measured['peak_gb']:.2f} GB", flush=True)
            if settings.upstream is None:
                continue
            reference = run_in_subprocess(measure_predictor, load_upstream_predictor, settings, path, frame_count)
            print(f"  upstream  {reference['seconds']:.2f} s, {reference['peak_gb']:.2f} GB")
            time_ratio, memory_ratio = (reference[key] / measured[key] for key in ("seconds", "peak_gb"))
            print(f"  ratio     {time_ratio:.2f} in time, {memory_ratio:.2f} in memory")
            depth = np.abs(measured["depth"] / reference["depth"] - 1)
            relative_poses = np.linalg.inv(measured["poses"]) @ reference["poses"]
            degrees = np.degrees(Rotation.from_matrix(relative_poses[:, :3, :3]).magnitude().max())
            print(
                f"  depth differs by {np.median(depth):.1e} (median), {depth.max():.1e} (max); poses by {degrees:.1e}°"
            )


if __name__ == "__main__":
    main(tyro.cli(Settings))
