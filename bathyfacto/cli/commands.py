"""The commands' arguments and messages. Each imports its workflow when called, which keeps start-up short."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from bathyfacto.cli.display import print_notice, print_rows, show_progress_bars
from bathyfacto.workflow.options import CloudFormat, ClusterOptions, TrainOptions
from data_adapters.prepare import PrepareOptions
from exports.options import ExportOptions, Frame, Layer

if TYPE_CHECKING:
    from exports.report.record import Report

PrepareArguments = Annotated[PrepareOptions, tyro.conf.arg(name="")]
TrainArguments = Annotated[TrainOptions, tyro.conf.arg(name="")]
ClusterArguments = Annotated[ClusterOptions, tyro.conf.arg(name="")]
ExportArguments = Annotated[ExportOptions, tyro.conf.arg(name="")]


def print_report(report: Report, directory: Path) -> None:
    rows = {}
    unit, pixel_m = "m" if report.scaled else "units", report.ground_pixel_m
    if report.depth_m and report.depth_uncertainty_m:
        depths = f"to {report.depth_m.maximum:.2f} m over {report.bed_area_m2:,.0f} m²"
        rows["depths"] = f"{depths}, typically ± {report.depth_uncertainty_m.median:.2f} m at 95 %"
    elif report.underwater and (bound_m := report.bed_uncertainty_m):
        area = format(report.bed_area_m2, ",.0f" if report.bed_area_m2 >= 10 else ".2g")
        rows["heights"] = f"over {area} {unit}², typically ± {bound_m.median:.2g} {unit} at 95 %"
    on_land = "" if report.underwater else f", {report.land_points:,} on land"
    rows["cloud"] = f"{directory / report.cloud}: {report.bed_points:,} points on the bed{on_land}"
    rows["ground pixel"] = f"{pixel_m * 100:.1f} cm" if report.scaled else f"{pixel_m:.2g} units"
    if report.water_source:
        rows["water level"] = f"{report.water_level:.3f} ({report.water_source})"
    if report.refractive_index:
        rows["refractive index"] = f"{report.refractive_index:.4f} ({report.refractive_index_source})"
    if optics := report.optics:
        rgb, length_unit = "red {:.3f}, green {:.3f}, blue {:.3f}", "metre" if report.scaled else "unit"
        rows["attenuation"] = f"{rgb.format(*optics.attenuation_per_m)} per {length_unit}"
        rows["backscatter"] = f"{rgb.format(*optics.backscatter_per_m)} per {length_unit}"
        rows["veiling light"] = rgb.format(*optics.veiling_light)
        if optics.jerlov_type:
            rows["nearest water"] = f"Jerlov {optics.jerlov_type}"
    if report.seam_m:
        rows["tiles"] = f"{report.tiles}, typically {report.seam_m[0] * 100:.1f} cm apart at the seams before blending"
    rows["time"] = f"{sum(report.seconds.values()):.0f} s on {report.device}"
    print_rows(rows | {"report": str(directory / "report.html")}, report.notes)


def demo(output: Path | None = None) -> None:
    """Simulate a small survey, map it, and print the error against the ground truth.

    Args:
        output: A new directory; by default, one under outputs/.
    """
    from bathyfacto.workflow.demo import run_demo

    output = output or Path(f"outputs/demo-{datetime.now():%Y-%m-%d_%H%M%S}")
    with show_progress_bars() as progress:
        report, errors = run_demo(output, progress)
    print_report(report, output / "run")
    print("\nAgainst the simulated truth:")
    rows = {
        "bed, mean error": f"{errors.bed_mean_m * 100:.1f} cm",
        "bed, bias": f"{errors.bed_median_m * 100:+.1f} cm",
        "bed with a point within 10 cm": f"{errors.bed_complete:.1%}",
        "land, mean error": f"{errors.land_mean_m * 100:.1f} cm",
    }
    print_rows(rows)


def run(
    survey: Path,
    /,
    output: Path,
    preparing: PrepareArguments,
    training: TrainArguments,
    exporting: ExportArguments,
    cluster: ClusterArguments,
    cloud_format: CloudFormat = "laz",
) -> None:
    """Prepare, train and export. The same command resumes a run that was stopped.

    Args:
        survey: The directory that holds images/, or a prepared survey.
        output: A new directory for the run.
        cloud_format: The cloud's format.
    """
    from bathyfacto.workflow.run import run

    with show_progress_bars() as progress:
        report = run(survey, output, preparing, training, cloud_format, progress, exporting, cluster, print_notice)
    print_report(report, output)


def prepare(survey: Path, /, output: Path, preparing: PrepareArguments) -> None:
    """Read and check a survey, and write the directory that training needs.

    Args:
        survey: The directory that holds images/, a directory of photos, or a video.
        output: A new directory.
    """
    from data_adapters.prepare import prepare
    from exports.context import compute_water_level

    with show_progress_bars() as progress:
        progress("Preparing", 0, None)
        prepared = prepare(survey, output, preparing, progress=progress)
    rows = {"prepared": f"{output}: {len(prepared.photos)} photos{', under water' * prepared.underwater}"}
    if prepared.water:
        rows["water level"] = f"{compute_water_level(prepared):.3f} ({prepared.water.source})"
    if prepared.water and not prepared.underwater:
        rows["refractive index"] = f"{prepared.water.refractive_index:.4f} ({prepared.water.index_source})"
    print_rows(rows, prepared.notes)


def export(
    run: Path,
    /,
    output: Path,
    exporting: ExportArguments,
    layer: Layer | None = None,
    frame: Frame = "map",
    overwrite: bool = False,
) -> None:
    """Write a trained run's cloud, raster, contours or mesh, or a directory of deliverables with a report.

    Args:
        run: A run's directory, or its config.yml.
        output: A .laz, .las, .ply, .csv, .xyz, .tif, .gpkg or .obj file; with no suffix, a new directory.
        layer: What a .tif or .ply holds. By default its name decides, as in depth.tif; else elevation, or the cloud.
        frame: For clouds and meshes. Outside the map frame, the transform is written beside the file.
        overwrite: Replace the file if it exists.
    """
    from bathyfacto.workflow.export import export

    with show_progress_bars() as progress:
        print(export(run, output, overwrite, progress, exporting, layer, frame))


def view(run: Path, /, port: int | None = None) -> None:
    """Open a run in Nerfstudio's viewer, reachable from this machine only.

    Args:
        run: A run's directory, or its config.yml.
        port: By default 7007, or any free one if that is taken.
    """
    from bathyfacto.workflow.view import view_run

    view_run(run, port)
