"""Samples split into pieces and gridded in small blocks must give the files of one piece on one grid."""

import json
import resource
from contextlib import contextmanager
from dataclasses import replace

import laspy
import numpy as np
import pyogrio.raw
import pytest
import rasterio
import rasterio.shutil
import shapely
from pyproj import CRS
from scipy.ndimage import binary_fill_holes, gaussian_filter

from bathyfacto.workflow.assess import assess_cloud
from exports import package
from exports.accuracy import reading, subsampling
from exports.clouds import point_clouds
from exports.formats import choose_target, write_target
from exports.options import ExportOptions
from exports.pieces import to_pieces
from exports.rasters import gridding, tiled_file
from exports.rasters.filling import include_holes
from exports.rasters.grid import RasterGrid
from exports.report import accumulator
from exports.source import ExportSource
from exports.surface import Surface, SurfaceProvenance
from tests.exports.scenes import DEGREES, LOCAL, UTM, export_file, make_beach
from water_core.crs import to_wkt
from water_core.errors import OutputError
from water_core.frames import Frames

ROTATED = Frames(to_wkt(CRS("EPSG:3413")), (900_000.0, -1_400_000.0, 30.0))
"""Polar stereographic, whose grid is rotated by 33 degrees there."""


def make_shore(frames):
    """The beach with relief, varying colour and steep normals, and with a bay removed."""
    beach, rng = make_beach(frames, deck=True), np.random.default_rng(0)
    samples = beach.candidates
    x, y, z = samples.points_m.T
    samples.points_m[:, :2] += rng.uniform(-0.01, 0.01, (len(x), 2))
    z += 0.3 * np.sin(2 * x) * np.cos(1.5 * y)
    samples.normals[y > 1] = [-0.6, 0, 0.8]
    samples.rgb[:] = rng.uniform(100, 200, (len(x), 1)) * np.exp(z.clip(None, 0)[:, None] * [0.3, 0.1, 0.1])
    samples.uncertainty_m[:] *= rng.uniform(1, 4, len(x))
    samples.depth_uncertainty_m[:] *= rng.uniform(1, 4, len(x))
    return samples._replace(wet=z < 0).select_rows((np.abs(x - 3) > 4) | (y < -2)), beach.context.survey


def split_into_pieces(samples):
    x, y, _ = samples.points_m.T
    piece_indices = np.digitize(x, [-4.2, -0.4, 5]) * 3 + np.digitize(y, [-2.9, 1.3])
    return sum((to_pieces(samples.select_rows(piece_indices == index)) for index in range(12)), ())


def use_small_blocks(monkeypatch):
    monkeypatch.setattr(RasterGrid, "block_size", 32)
    monkeypatch.setattr(tiled_file, "TILE_SIZE", 128)  # The minimum that GDAL accepts.
    monkeypatch.setattr(point_clouds, "_WATER_CHUNK_SIZE", 7)


def export_package(directory, pieces, survey, **options):
    surface = Surface(pieces, SurfaceProvenance(survey, "bathyfacto", "cpu", 1, ""))
    package.write_package(directory, "", surface, ExportOptions(**options), "cloud.laz", {}, {}, lambda *_: None)
    return json.loads((directory / "report.json").read_text())


def read_sorted_points(path):
    cloud = laspy.read(path)
    assert np.array([cloud.header.mins, cloud.header.maxs]) == pytest.approx(np.quantile(cloud.xyz, [0, 1], 0), 1e-12)
    return np.sort(cloud.points.array, order=["X", "Y", "Z"]).tobytes()


def read_contours(path):
    _, _, lines, (depths_m, _) = pyogrio.raw.read(path)
    return {depth_m: shapely.from_wkb(lines[depths_m == depth_m]) for depth_m in set(depths_m)}


@pytest.mark.parametrize(
    ("frames", "cell"), [(UTM, 0.1), (DEGREES, 0.1), (ROTATED, 0.25)], ids=["utm", "degrees", "rotated and coarse"]
)
def test_many_pieces_give_the_same_files_as_one(tmp_path, monkeypatch, omit_figures, frames, cell):
    (samples, survey), one, many = make_shore(frames), tmp_path / "one", tmp_path / "many"
    options = {"fill_gaps": 0.9, "water_surface": True, "cell_size": cell}
    expected = export_package(one, to_pieces(samples), survey, **options)
    use_small_blocks(monkeypatch)
    monkeypatch.setattr(gridding, "_MAX_CACHED_SAMPLES", 5000)
    monkeypatch.setattr("exports.rasters.contours._BATCH_VERTICES", 600)
    report = export_package(many, split_into_pieces(samples), survey, **options)
    for name in "refraction_correction_m", "seconds":  # The first is of a subsample that depends on the order.
        assert name == "seconds" or report[name] == pytest.approx(expected[name], abs=0.03)
        del report[name], expected[name]
    assert report == expected and {path.name for path in many.iterdir()} == {path.name for path in one.iterdir()}
    assert read_sorted_points(many / "cloud.laz") == read_sorted_points(one / "cloud.laz")
    for path in one.glob("*.tif"):
        with rasterio.open(path) as whole, rasterio.open(many / path.name) as merged:
            assert (merged.transform, merged.crs, merged.tags()) == (whole.transform, whole.crs, whole.tags())
            assert merged.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG" and merged.descriptions == whole.descriptions
            np.testing.assert_allclose(merged.read(), whole.read(), rtol=1e-6, atol=1e-6, err_msg=path.name)
            size = whole.res[0]
    lines, whole_lines = read_contours(many / "contours.gpkg"), read_contours(one / "contours.gpkg")
    assert set(lines) == set(whole_lines) and len(lines) > 5
    for depth_m, level in lines.items():
        assert sorted(shapely.is_closed(level)) == sorted(shapely.is_closed(whole_lines[depth_m]))
        # A ring is simplified from wherever it starts, each time by up to a tenth of a cell.
        assert shapely.hausdorff_distance(*map(shapely.multilinestrings, (level, whole_lines[depth_m]))) < size / 4


@pytest.mark.parametrize("suffix", ["ply", "csv", "xyz"])
def test_other_clouds_have_the_same_points_under_one_header(tmp_path, suffix):
    (samples, survey), rows = make_shore(UTM), []
    for index, pieces in enumerate((to_pieces(samples), split_into_pieces(samples))):
        source = ExportSource(pieces, survey, ExportOptions(water_surface=True))
        content = write_target(choose_target(tmp_path / f"{index}.{suffix}"), source).read_bytes()
        if suffix == "ply":
            header, body = content.split(b"end_header\n")
            assert f"element vertex {len(body) / 54:.0f}\n".encode() in header
            content = b"\n".join(body[offset : offset + 54].hex().encode() for offset in range(0, len(body), 54))
        rows.append(sorted(content.splitlines()))
    assert rows[0] == rows[1] and len(rows[0]) > source.point_count + 100


@pytest.mark.parametrize("name", ["dem.tif", "ortho.tif"])
def test_empty_tiles_are_omitted_and_overviews_match_gdal(tmp_path, monkeypatch, name):
    monkeypatch.setattr(RasterGrid, "block_size", 128)
    monkeypatch.setattr(tiled_file, "TILE_SIZE", 128)
    samples, survey = make_shore(ROTATED)
    distant = (to_pieces(samples._replace(points_m=samples.points_m + shift_m)) for shift_m in ([0, 0, 0], [7, -52, 0]))
    path = write_target(choose_target(tmp_path / name), ExportSource(sum(distant, ()), survey, ExportOptions()))
    options = {"blocksize": 128, "overviews": "ignore_existing", "overview_resampling": "average"}
    rasterio.shutil.copy(path, tmp_path / "gdal.tif", "COG", **options)
    with rasterio.open(path) as raster:
        for tile, window in raster.block_windows():
            assert bool(tiled_file.get_tile_end(raster, tile)) == raster.read_masks(1, window=window).any()
        assert not tiled_file.get_tile_end(raster, (0, 3)) and len(raster.overviews(1)) == 3
        mapped = raster.read_masks(1).mean()
    for level in range(3):
        with (
            rasterio.open(path, overview_level=level) as actual,
            rasterio.open(tmp_path / "gdal.tif", overview_level=level) as expected,
        ):
            if actual.nodata:
                np.testing.assert_allclose(actual.read(), expected.read(), atol=1e-4)
            else:  # At the photo's edge GDAL's cells are opaque, whereas the exported alpha is the covered fraction.
                opaque = actual.read(4) == 255
                np.testing.assert_allclose(actual.read()[:, opaque], expected.read()[:, opaque], atol=1)
                assert opaque.sum() > 100 and actual.read(4).mean() == pytest.approx(mapped, rel=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_holes_are_found_across_blocks(monkeypatch, seed):
    monkeypatch.setattr(RasterGrid, "block_size", 8)
    mapped = np.abs(gaussian_filter(np.random.default_rng(seed).normal(size=(61, 75)), 5)) < 0.015
    grid = RasterGrid(np.zeros(2), np.ones(2), 1.0, mapped.shape)

    def crop_block(values, block):
        return values[8 * block[0] :, 8 * block[1] :][:8, :8]

    blocks, expected = grid.find_blocks(grid.span), binary_fill_holes(mapped)
    covered = [block for block in blocks if crop_block(mapped, block).any()]
    read_mask = include_holes(grid, covered, lambda block: crop_block(mapped, block))
    assert all((read_mask(block) == crop_block(expected, block)).all() for block in blocks)


def test_a_histogram_has_the_quantiles_of_its_values():
    values, histogram = np.random.default_rng(0).lognormal(0, 1, (5, 301)).astype(np.float32), accumulator.Histogram()
    for part in values:
        histogram.add_values(np.append(part, np.nan))
    assert list(vars(histogram.summary).values()) == pytest.approx(np.percentile(values, [0, 50, 95, 100]), abs=1e-4)


def test_a_large_survey_is_drawn_from_an_overview_and_one_block(tmp_path, monkeypatch):
    use_small_blocks(monkeypatch)
    monkeypatch.setattr(accumulator, "_MAX_OVERVIEW_SIZE", 40)
    drawn, draw = [], package.draw_figures
    monkeypatch.setattr(package, "draw_figures", lambda *args: drawn.append(args[1]) or draw(*args))
    samples, survey = make_shore(UTM)
    export_package(tmp_path, split_into_pieces(samples), survey)
    with rasterio.open(tmp_path / "depth.tif") as raster:
        for stack in drawn[0].overview, drawn[0].detail:
            xy = stack.to_map(np.argwhere(np.ones(stack.shape))[:, ::-1] + 0.5).T
            depths_m = raster.read(1, masked=True).filled(np.nan)[rasterio.transform.rowcol(raster.transform, *xy)]
            np.testing.assert_array_equal(stack.depth_m.ravel(), depths_m)
    assert all(f'id="{name}"' in (tmp_path / "report.html").read_text() for name in ("depth", "detail", "sections"))


def test_an_area_is_a_crop_of_the_full_export(tmp_path):
    (samples, survey), (x, y, _) = make_shore(ROTATED), ROTATED.origin
    area = x - 6, y - 3, x - 1.5, y + 2
    part, whole = (ExportSource(split_into_pieces(samples), survey, ExportOptions(area=box)) for box in (area, None))
    points, all_points = (
        laspy.read(write_target(choose_target(tmp_path / f"{n}.las"), w)).xyz for n, w in enumerate((part, whole))
    )
    assert len(points) == pytest.approx(
        ((all_points[:, :2] >= area[:2]) & (all_points[:, :2] < area[2:])).all(1).sum(), abs=3
    )
    paths = [write_target(choose_target(tmp_path / f"{n}.tif"), w) for n, w in enumerate((part, whole))]
    with rasterio.open(paths[0]) as small, rasterio.open(paths[1]) as large:
        assert small.bounds == pytest.approx(area, abs=0.01)
        np.testing.assert_allclose(small.read(), large.read(window=large.window(*area).round_offsets().round_lengths()))


def test_oversized_or_disjoint_requests_are_refused(tmp_path, monkeypatch):
    samples, survey = make_shore(LOCAL)
    monkeypatch.setattr("exports.clouds.meshes._MAX_SAMPLE_COUNT", 1000)
    far = split_into_pieces(samples) + to_pieces(samples._replace(points_m=samples.points_m + np.array([3e6, 0, 0])))
    wide = replace(survey, bounds=replace(survey.bounds, high_m=(900.0, 900.0, 2.0)))
    attempts = {
        "`area=WEST": lambda: write_target(
            choose_target(tmp_path / "a.obj"), ExportSource(far, survey, ExportOptions())
        ),
        "integers of LAS": lambda: write_target(
            choose_target(tmp_path / "a.las"), ExportSource(far, survey, ExportOptions())
        ),
        "centre is at 100 200": lambda: ExportSource(far, survey, ExportOptions(area=(0, 0, 1, 1))),
        "no ground in it": lambda: ExportSource(far, survey, ExportOptions(area=(102, 200, 104, 202))),
        "empty box": lambda: ExportOptions(area=(0, 1, 1, np.nan)),
        "up to 100,": lambda: ExportSource(far, wide, ExportOptions(fill_gaps=500)),
    }
    for message, attempt in attempts.items():
        with pytest.raises(OutputError, match=message):
            attempt()
    assert not any(tmp_path.iterdir())


@contextmanager
def limit_file_size(size):
    """Writing past the limit fails as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("name", ["dem.tif", "a.laz", "a.las", "a.ply", "a.gpkg"])
def test_a_full_disk_raises_and_leaves_nothing(tmp_path, monkeypatch, name):
    use_small_blocks(monkeypatch)
    samples, survey = make_shore(LOCAL)
    source = ExportSource(to_pieces(samples.select_rows(samples.points_m[:, 0] < -2)), survey, ExportOptions())
    size = write_target(target := choose_target(tmp_path / name), source).stat().st_size
    target.path.unlink()
    for limit in size // 20, size // 2, size * 9 // 10, size - 20:
        with pytest.raises(OutputError, match="free space"), limit_file_size(limit):
            write_target(target, source)
        assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.laz", "a.ply", "a.tif", "shuffled.las"])
def test_a_cloud_too_large_for_memory_gives_the_same_assessment(tmp_path, monkeypatch, name):
    use_small_blocks(monkeypatch)
    (samples, survey), rng = make_shore(ROTATED), np.random.default_rng(0)
    samples = samples.select_rows(rng.permutation(len(samples.wet))) if "shuffled" in name else samples
    path = export_file(tmp_path / name, replace(make_beach(ROTATED), candidates=samples))
    checks = survey.frames.to_crs(rng.uniform([-9, -6, -2], [9, 6, 0], (100, 3)))
    np.savetxt(tmp_path / "checks.csv", checks, delimiter=",", header="x,y,z", comments="")
    expected = assess_cloud(path, tmp_path / "checks.csv")
    monkeypatch.setattr(subsampling, "MAX_LOADED_POINTS", 4000)
    monkeypatch.setattr(subsampling, "SUBSAMPLE_SIZE", 150)
    monkeypatch.setattr(reading, "_CHUNK_POINTS", 900)
    result = assess_cloud(path, tmp_path / "checks.csv")
    assert not subsampling.subsample_chunks(reading.read_chunks(path))[1] and 0.3 < result.covered < 0.7
    errors, expected_errors = (np.array([error for _, error in r.check_points], float) for r in (result, expected))
    np.testing.assert_allclose(errors, expected_errors, atol=2e-3)
    assert result.completeness == expected.completeness
