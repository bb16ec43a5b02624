import pytest


@pytest.fixture
def omit_figures(monkeypatch):
    """Drawing takes most of the time of a small export."""
    monkeypatch.setattr("exports.package.draw_figures", lambda *_: {})
