"""Rasters and contours, against a sloping plane."""

import sqlite3
from contextlib import closing

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from PIL import Image
from pyproj import CRS

from exports.rasters.colour import fit_water_colour, remove_water_colour
from tests.exports.scenes import (
    DEGREES,
    FEET,
    LOCAL,
    UTM,
    compute_beach_height_m,
    export_file,
    is_in_hole,
    is_on_deck,
    make_beach,
)
from water_core.optics import decode_srgb


def read_raster(path, frames):
    """The bands with NaN for no data, and the local x and y of the cells' centres."""
    with rasterio.open(path) as raster:
        assert raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG" and raster.transform.e < 0
        rows, columns = np.indices(raster.shape) + 0.5
        x, y = raster.transform * (columns, rows)
        local = frames.from_crs(np.dstack([x, y, np.full_like(x, frames.origin[2])]))
        return raster.read(masked=True).astype(float).filled(np.nan), local[..., 0], local[..., 1]


@pytest.mark.parametrize("frames", [UTM, FEET, DEGREES, LOCAL], ids=["utm", "feet", "degrees", "local"])
def test_rasters_hold_the_plane_and_nothing_where_it_was_not_seen(tmp_path, frames):
    names = "dem", "depth", "uncertainty", "water_surface"
    layers = [read_raster(export_file(tmp_path / f"{name}.tif", make_beach(frames)), frames) for name in names]
    ((dem,), x, y), ((depth,), *_), (bounds, *_), ((water,), *_) = layers
    seen, true_m = (np.abs(x) < 7.8) & (np.abs(y) < 4.8) & ~is_in_hole(x, y, 0.2), compute_beach_height_m(x, y)
    unit_m, wet, hole = 1200 / 3937 if frames is FEET else 1, seen & (true_m < -0.05), is_in_hole(x, y, -0.15)
    assert np.abs((dem - frames.origin[2]) * unit_m - true_m)[seen].max() < 0.004
    assert np.abs(depth + true_m)[wet].max() < 0.004 and np.isnan(depth[true_m > 0.05]).all()
    assert np.allclose(bounds[0, seen], 0.05, atol=0.001) and np.allclose(bounds[1, wet], 0.075, atol=0.001)
    assert (np.isnan(bounds) == np.isnan([dem, depth])).all() and np.isnan([dem[hole], depth[hole]]).all()
    assert np.abs(water[wet | hole] - frames.origin[2]).max() < 0.001
    with rasterio.open(tmp_path / "dem.tif") as raster:
        assert raster.units == ("US survey foot" if frames is FEET else "metre",) and raster.nodata == -9999
        assert frames is LOCAL or CRS(raster.crs.to_wkt()).equals(CRS(frames.crs_wkt), ignore_axis_order=True)


def test_another_tiff_reader_finds_the_depths_and_their_datum(tmp_path):
    beach = make_beach(chart_datum=39.0, chart_datum_name="LAT <&>", cell_size=0.5)
    with Image.open(export_file(tmp_path / "depth.tif", beach)) as image:
        depth, (_, _, _, west, north, _), (cell, _, _) = np.array(image), image.tag_v2[33922], image.tag_v2[33550]
    x, y, _ = UTM.from_crs(np.array([west + 10.5 * cell, north - 15.5 * cell, 40]))
    is_in_cell = (np.abs(beach.points[:, :2] - [west + 10.5 * cell, north - 15.5 * cell]) < cell / 2).all(1)
    expected_m = min(-1 - compute_beach_height_m(x, y), 39 - beach.points[is_in_cell, 2].max() + 0.05)
    assert cell == 0.5 and depth[15, 10] == pytest.approx(expected_m, abs=0.003)
    with rasterio.open(tmp_path / "depth.tif") as raster:
        assert raster.tags()["depth_reference"] == "LAT <&>, at height 39.000"


def test_a_deck_is_in_the_elevation_the_bed_under_it_in_the_depth_and_its_edge_is_uncertain(tmp_path):
    (dem,), x, y = read_raster(export_file(tmp_path / "dem.tif", make_beach(deck=True, cell_size=0.15)), UTM)
    (depth,), (bound, _) = (
        read_raster(export_file(tmp_path / n, make_beach(deck=True, cell_size=0.15)), UTM)[0]
        for n in ("depth.tif", "uncertainty.tif")
    )
    under, near = is_on_deck(x, y, -0.1), is_on_deck(x, y, 0.5)
    assert np.allclose(dem[under], 41, atol=0.001) and np.allclose(
        depth[under], -compute_beach_height_m(x, y)[under], atol=0.004
    )
    assert np.minimum(np.abs(dem - 41), np.abs(dem - 40 - compute_beach_height_m(x, y)))[near].max() < 0.01
    is_wrong = near & (np.abs(dem - np.where(is_on_deck(x, y), 41, 40 + compute_beach_height_m(x, y))) > 0.05)
    assert is_wrong.any() and bound[is_wrong].min() > 0.3


def test_gaps_are_filled_only_to_the_requested_distance_and_flagged(tmp_path):
    (depth, filled), x, y = read_raster(export_file(tmp_path / "depth.tif", make_beach(fill_gaps=0.8)), UTM)
    ring = is_in_hole(x, y, -0.15) & ~is_in_hole(x, y, -0.5)
    assert (filled[ring] == 1).all() and np.abs(depth + compute_beach_height_m(x, y))[ring].max() < 0.15
    assert (
        np.isnan(depth[is_in_hole(x, y, -1.0)]).all()
        and np.nansum(filled[~is_in_hole(x, y, 0.15) & (np.abs(y) < 4.8)]) == 0
    )
    assert np.isnan(
        read_raster(export_file(tmp_path / "uncertainty.tif", make_beach(fill_gaps=0.8)), UTM)[0][:, ring]
    ).all()
    (_, filled), x, y = read_raster(export_file(tmp_path / "dem.tif", make_beach(fill_gaps=0.8)), UTM)
    assert (filled[ring] == 1).all() and np.isnan(filled[np.abs(y) > 5.15]).all()


def export_layers(directory, beach):
    """The bands of elevation, depth and water surface, with heights in metres; and each supported point's cell."""
    frames, names = beach.context.frames, ("dem", "depth", "water_surface")
    dem, depth, water = (read_raster(export_file(directory / f"{name}.tif", beach), frames)[0] for name in names)
    for bands in (dem, water):
        bands[0] = (bands[0] - frames.origin[2]) * frames.system.height_unit_m
    with rasterio.open(directory / "depth.tif") as raster:
        return dem, depth, water, rasterio.transform.rowcol(raster.transform, *beach.points[:, :2].T)


@pytest.mark.parametrize(("frames", "cell", "datum"), [(UTM, 0.1, None), (UTM, 2.0, 39.0), (FEET, 6.0, None)])
def test_no_cell_is_deeper_than_a_point_in_it_beyond_its_bound(tmp_path, frames, cell, datum):
    beach = make_beach(frames, cell_size=cell, chart_datum=datum, fill_gaps=5.0)
    x, y, z = beach.candidates.points_m.T
    z[np.hypot(x + 7.05, y + 2.95) < 0.01] += 2.2
    is_isolated = np.hypot(x + 4.05, y - 1.05) < 0.01  # In a gap, and too small to give a coarse cell a value.
    z[is_isolated] = -0.3
    beach.candidates.uncertainty_m[is_isolated] = beach.candidates.depth_uncertainty_m[is_isolated] = 0.05
    (dem, _), (depth, _), (water,), cells = export_layers(tmp_path, beach)
    excess_m = (depth[cells] - beach.depth_m)[beach.samples.wet]
    is_interior = (np.abs(beach.samples.points_m[beach.samples.wet, :2] + [3, 0]) < [4.2, 3.2]).all(1)
    assert np.nanmax(excess_m) < 0.0501 and np.isfinite(excess_m[is_interior]).all()
    is_bed = np.isfinite(depth) & (dem < -0.4)
    assert is_bed.sum() > 10 and np.abs(dem + depth - (water if datum is None else -1))[is_bed].max() < 0.001


@pytest.mark.parametrize(("frames", "datum"), [(UTM, None), (FEET, None), (UTM, 39.0)])
def test_a_filled_bed_beside_a_high_bank_is_submerged_and_agrees_with_its_depth(tmp_path, frames, datum):
    beach = make_beach(frames, fill_gaps=10.0, chart_datum=datum)
    samples = beach.candidates
    samples.points_m[~samples.wet, 2] += 5
    samples.uncertainty_m[samples.wet & (samples.points_m[:, 0] > 0)] = np.inf
    (dem, is_dem_filled), (depth, is_filled), (water,), _ = export_layers(tmp_path, beach)
    is_bed = (is_dem_filled == 1) & np.isfinite(water)
    assert is_bed.sum() > 3000 and (is_filled[is_bed] == 1).all() and (dem <= water)[is_bed].all()
    assert np.abs(dem + depth - (water if datum is None else -1))[is_bed].max() < 0.001


def test_the_orthophoto_is_transparent_where_nothing_was_seen(tmp_path):
    _, x, y = read_raster(export_file(tmp_path / "ortho.tif", make_beach()), UTM)
    with Image.open(tmp_path / "ortho.tif") as image:
        rgba = np.array(image)
    assert (rgba[(x > 6) & (x < 7) & (np.abs(y) < 4)] == [200, 150, 90, 255]).all()
    assert not rgba[is_in_hole(x, y, -0.15), 3].any()


def test_the_waters_colour_is_removed():
    rng = np.random.default_rng(0)
    depth, bed = rng.uniform(0, 4, 20_000), rng.uniform(0.3, 1.4, (20_000, 1)) * [0.5, 0.42, 0.3]
    transmittance = np.exp(-depth[:, None] * [0.7, 0.2, 0.25])
    seen, dry = (
        (255 * (1.055 * c ** (1 / 2.4) - 0.055)).round()
        for c in (bed * transmittance + (1 - transmittance) * [0.02, 0.15, 0.17], bed)
    )
    depth[:100] = np.nan
    water = fit_water_colour(decode_srgb(seen[100:] / 255), depth[100:])
    restored = remove_water_colour(seen.astype(np.uint8), depth, water)
    assert np.abs(seen - dry).mean() > 20 and np.abs(restored - dry)[100:].mean() < 2
    assert (restored[:100] == seen[:100]).all()


def test_contours_lie_at_their_depth_and_stop_at_the_hole(tmp_path):
    with closing(sqlite3.connect(export_file(tmp_path / "a.gpkg", make_beach(contour_interval=0.5)))) as package:
        assert package.execute("select srs_id from gpkg_contents").fetchall() == [(25833,)]
        rows = package.execute("select depth_m, reference, geom from depth_contours").fetchall()
    assert sorted(row[0] for row in rows) == [0.5, 1, 1.5, 2, 2, 2.5, 3]
    for depth_m, reference, blob in rows:
        line = shapely.get_coordinates(shapely.from_wkb(blob[40:]).segmentize(0.1))  # Past the header and envelope.
        x, y, _ = UTM.from_crs(np.column_stack([line, np.full(len(line), 40)])).T
        assert np.abs(compute_beach_height_m(x, y) + depth_m).max() < 0.025 and not is_in_hole(x, y, -0.1).any()
        assert "mid-survey" in reference


@pytest.mark.parametrize(("rise_m", "rings"), [(0.5, 1), (-0.5, 0)])
def test_a_tiny_ring_is_kept_only_around_a_shoal(tmp_path, rise_m, rings):
    beach = make_beach(LOCAL, contour_interval=1.0)
    points = beach.candidates.points_m
    points[:, 2] = -2 - np.sign(rise_m) * 0.06 + rise_m * (np.hypot(points[:, 0] - 0.05, points[:, 1] - 0.05) < 0.01)
    assert pyogrio.read_info(export_file(tmp_path / "a.gpkg", beach))["features"] == rings


def test_a_steep_slope_beside_unseen_water_gets_no_height(tmp_path):
    beach = make_beach()
    beach.candidates.normals[:] = [-0.6, 0, 0.8]
    for name in ("dem.tif", "depth.tif"):
        (values,), x, y = read_raster(export_file(tmp_path / name, beach), UTM)
        assert np.isnan(values[is_in_hole(x, y, 0.15)]).all()
        assert np.isfinite(values[is_in_hole(x, y, 1.0) & ~is_in_hole(x, y, 0.6)]).all()


def test_the_bound_of_a_cell_includes_the_centroid_offset_on_its_slope(tmp_path):
    beach = make_beach()
    beach.candidates.normals[:] = [-0.6, 0, 0.8]
    (bound_m, _), x, y = read_raster(export_file(tmp_path / "uncertainty.tif", beach), UTM)
    # The offset is 0.15 spacings of 0.1 m, on a slope of 0.75.
    assert bound_m[(x > 0) & (x < 7) & (np.abs(y) < 4)] == pytest.approx(np.hypot(0.05, 1.96 * 0.015 * 0.75), rel=1e-4)
