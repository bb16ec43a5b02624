"""The `reconstruct` command."""

from pathlib import Path

from bathyfacto.cli.commands import PrepareArguments
from bathyfacto.cli.display import format_flags, print_rows, show_progress_bars


def reconstruct(source: Path, /, output: Path, preparing: PrepareArguments) -> None:
    """Find poses, lenses and points from photos or a video, and with --weights depth maps, as a prepared survey.

    Args:
        source: A video, a directory of photos, or a directory that holds images/.
        output: A new directory.
    """
    from bathyfacto.workflow.reconstruct import reconstruct
    from data_adapters.stages.dive import OPTICS_FILE, RESTORED_DIRECTORY
    from water_core.depth_files import load_points
    from water_sfm.dive.network import describe_weight_sources

    with show_progress_bars() as progress:
        survey = reconstruct(source, output, preparing, progress)
    rows = {
        "survey": f"{output}: {len(survey.photos)} photos{', under water' * survey.underwater}",
        "focal length": ", ".join(f"{lens.fy:.1f} px at {lens.width} x {lens.height}" for lens in survey.lenses[:3]),
    }
    if survey.points:
        rows["points"] = f"{survey.points}: {len(load_points(survey.points).rgb):,}"
    outputs = {"depth maps": "depths", "restored images": RESTORED_DIRECTORY, "water": OPTICS_FILE}
    rows |= {label: str(output / name) for label, name in outputs.items() if (output / name).exists()}
    if survey.underwater and "depth maps" not in rows:
        rows["depth maps"] = f"none, since no network was used; {format_flags(describe_weight_sources())}"
    print_rows(rows, survey.notes)
