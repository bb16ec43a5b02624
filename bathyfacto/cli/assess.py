"""`bathyfacto assess`."""

import json as json_module
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from bathyfacto.cli.display import print_rows, show_progress_bars

if TYPE_CHECKING:
    from exports.accuracy.assessment import Assessment

_HEADINGS = "points", "bias", "median", "deviation", "RMSE", "95 %", "distance", "in bound"
_DATUM_MISMATCH_M, _NO_DEPTHS = 2.0, "no depths; give --water-level if the cloud has none"


def _format_fractions(fractions: dict[str, float]) -> str:
    return ", ".join(f"{name}: {fraction:.1%}" for name, fraction in fractions.items())


def _print_assessment(result: Assessment) -> None:
    print(f"Cloud minus reference ({result.reference}), in metres; positive is too shallow. Nothing was fitted.\n")
    rows = {"": "".join(f"{heading:>10}" for heading in _HEADINGS)}
    for name, errors in (result.errors | result.by_depth).items():
        sizes_m = errors.deviation_m, errors.rmse_m, errors.p95_m, errors.distance_mean_m
        sizes = "".join(f"{value:10.3f}" for value in sizes_m)
        within = "" if errors.within_uncertainty is None else f"{errors.within_uncertainty:10.1%}"
        rows[name] = f"{errors.count:10,}{errors.bias_m:+10.3f}{errors.median_m:+10.3f}{sizes}{within}"
    print_rows(rows)
    print()
    rows = {
        "covered": f"{result.covered:.1%} of {result.reference_points:,} reference points",
        "complete within": _format_fractions(result.completeness),
        "within IHO S-44": _format_fractions(result.iho_orders) or _NO_DEPTHS,
    }
    print_rows(rows)
    if result.check_points:
        print()
        for name, error_m in result.check_points:
            printable = "".join(letter if letter.isprintable() else "?" for letter in name)
            print(f"{printable:<20}{'not covered' if error_m is None else f'{error_m:+.3f}':>12}")
    if abs(result.errors["all"].median_m) > _DATUM_MISMATCH_M:
        print("\nThe two differ by metres throughout. Check that both are heights, on one datum and in one unit.")


def assess(
    cloud: Path,
    /,
    reference: Path,
    water_level: float | None = None,
    crs: str | None = None,
    reference_crs: str | None = None,
    geoid_height: float | None = None,
    json: bool = False,
) -> None:
    """Compare a cloud with check points, a cloud, a DEM or a mesh, with no fitting first.

    Args:
        cloud: A cloud, a DEM, or a run's directory.
        reference: A table of points, or a .laz, .las, .ply, .tif, .obj or .stl file, with heights up.
        water_level: In the cloud's height system, for a cloud that holds no depths.
        crs: The cloud's, if it declares none.
        reference_crs: The reference's, if it declares none and is not in the cloud's.
        geoid_height: In metres above the ellipsoid, where only one of the two is on a geoid and PROJ lacks its grid.
        json: Print JSON.
    """
    from bathyfacto.workflow.assess import assess_cloud
    from exports.accuracy.assessment import FORMAT

    with show_progress_bars() as progress:
        progress("Comparing", 0, None)
        result = assess_cloud(cloud, reference, water_level, crs, reference_crs, geoid_height)
    if json:
        print(json_module.dumps(FORMAT.header | asdict(result), indent=1))
    else:
        _print_assessment(result)
