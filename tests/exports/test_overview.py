import numpy as np
import pytest

from exports import overview
from exports.overview import load_or_build_overview
from exports.pieces import Piece, to_pieces
from exports.surface import Surface, SurfaceProvenance
from tests.exports.scenes import is_in_hole, make_beach


@pytest.mark.parametrize("max_count", [150, 1100, 1e6])
def test_an_overview_is_bounded_and_keeps_gaps_and_mean_colours_and_is_cached(max_count, tmp_path, monkeypatch):
    monkeypatch.setattr(overview, "_MAX_SAMPLE_COUNT", max_count)
    samples, survey = make_beach().candidates, make_beach().context.survey
    x_m, y_m, _ = samples.points_m.T
    stripes = np.where(np.floor(x_m * 10) % 2, 200, 100).astype(np.uint8)
    samples = samples._replace(rgb=np.column_stack([stripes] * 3))
    pieces = to_pieces(samples.select_rows(y_m < 0.7)) + to_pieces(samples.select_rows(y_m >= 0.7))
    provenance = SurfaceProvenance(survey, "bathyfacto", "cpu", 1, "")
    coarse = load_or_build_overview(Surface(pieces, provenance), tmp_path)
    decimated, cell_m = coarse.read_samples(), 2 * coarse.provenance.survey.bounds.pixel_m
    assert 160 / cell_m**2 <= len(decimated.wet) <= min(1.5 * max_count, len(x_m) / 3)
    assert np.array_equal(np.isinf(decimated.uncertainty_m), is_in_hole(*decimated.points_m[:, :2].T))
    off_centre_m = np.abs(decimated.points_m[:, :2] - np.round(decimated.points_m[:, :2] / cell_m) * cell_m)
    assert np.median(off_centre_m) < 0.051 and np.median(np.abs(decimated.rgb - 150.0)) < 10
    unreadable = tuple(Piece(piece.summary, None) for piece in pieces)
    assert np.array_equal(
        load_or_build_overview(Surface(unreadable, provenance), tmp_path).read_samples().points_m, decimated.points_m
    )
