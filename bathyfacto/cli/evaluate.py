"""`bathyfacto evaluate`."""

from dataclasses import asdict
from json import dumps
from pathlib import Path

from bathyfacto.cli.display import print_rows, print_to_stderr, show_progress_bars

_LABELS_AND_BASELINES = {
    "abs_rel_scale": ("AbsRel, scale", "best fixed map"),
    "delta_scale": ("δ < 1.25, scale", "best fixed map"),
    "abs_rel_scale_shift": ("AbsRel, scale and shift", "best fixed map"),
    "delta_scale_shift": ("δ < 1.25, scale and shift", "best fixed map"),
    "rmse_scale_shift": ("RMSE, scale and shift", "best fixed map"),
    "log10_scale_shift": ("log10, scale and shift", "best fixed map"),
    "rotation_median_deg": ("rotation error, median, degrees", "no rotation"),
    **{f"auc_{limit}": (f"pose AUC at {limit} degrees", "") for limit in (5, 15, 30)},
    "ate": ("ATE", ""),
    "rpe_translation": ("RPE, translation", ""),
    "rpe_rotation_deg": ("RPE, rotation, degrees", ""),
    **{f"accuracy_{name}": (f"point accuracy, {name}", "") for name in ("mean", "median")},
    **{f"completeness_{name}": (f"point completeness, {name}", "") for name in ("mean", "median")},
    "psnr_db": ("restored PSNR, dB", "the input"),
    "ssim": ("restored SSIM", "the input"),
}


def _print_metrics(model: dict[str, float], baseline: dict[str, float]) -> None:
    rows = {"": f"{'model':>8}{'baseline':>10}"}
    for name, (label, source) in _LABELS_AND_BASELINES.items():
        if name in model:
            rows[label] = f"{model[name]:8.3f}" + (f"{baseline[name]:10.3f}  {source}" if name in baseline else "")
    print_rows(rows, ("",))


def evaluate(
    data: list[Path],
    /,
    weights: str,
    frames: int = 10,
    stride: int | None = None,
    shuffle: bool = False,
    max_depth: float = 30.0,
    device: str | None = None,
    json: bool = False,
) -> None:
    """Evaluate a feed-forward network's depths, poses, points and restored images against labelled data.

    Args:
        data: Simulated sets, surveys, RGB-D directories, MIMIR-UW tracks, or directories of those. Each gets a table.
        weights: A model directory, a checkpoint file, or a released model's name.
        frames: Frames per clip. 1 measures monocular depth; Ren et al. use 10 for depth and 20 for points.
        stride: The interval between a clip's frames. By default a clip is spread evenly over up to 100 frames.
        shuffle: Give each clip's frames in a random order, as Ren et al. do.
        max_depth: Greater true depths are not scored. In metres; it does not apply to data without a scale.
        device: Such as cpu or cuda:1. By default a GPU if there is one.
        json: Print JSON.
    """
    from bathyfacto.workflow.evaluate import FORMAT, Protocol, evaluate_network
    from water_recon.evaluation.scores import has_evo

    protocol = Protocol(frames, stride, shuffle, max_depth)
    with show_progress_bars() as progress:
        results = evaluate_network(data, weights, protocol, device, progress, print_to_stderr)
    if json:
        content = {"weights": weights, "protocol": asdict(protocol), "sources": list(map(asdict, results))}
        print(dumps(FORMAT.header | content, indent=1))
    else:
        for result in results:
            print(f"{result.source}: {result.clips} clips, {result.frames} frames. Lengths are in its own unit.")
            _print_metrics(result.model, result.baseline)
    if not has_evo() and any("rotation_median_deg" in result.model for result in results):
        print_to_stderr("ATE and RPE need evo, which is under the GPL and is not installed: pip install evo")
