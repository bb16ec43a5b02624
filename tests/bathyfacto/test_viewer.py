"""The viewer, on a run whose true shape is known: its frames, its server, and its page in Chromium."""

import copy
import dataclasses
import http.client
import re
import shutil
import threading
import time
from types import SimpleNamespace
from unittest import mock

import laspy
import numpy as np
import pyproj
import pytest
import rasterio
import torch
from nerfstudio.data.scene_box import OrientedBox
from nerfstudio.scripts.viewer import run_viewer
from nerfstudio.viewer.viewer import VISER_NERFSTUDIO_SCALE_RATIO
from selenium.webdriver import ActionChains
from selenium.webdriver.support.wait import WebDriverWait

from bathyfacto.cli.main import main
from bathyfacto.viewer.charts import draw_legend, escape_text
from bathyfacto.viewer.layers import BED_RGB, LAND_RGB, LAYERS, UNSUPPORTED_RGB
from bathyfacto.viewer.readout import describe_point, format_position, get_height_unit
from bathyfacto.viewer.renderer import OUTPUTS
from bathyfacto.viewer.saving import FILE_NAMES, save_deliverable
from bathyfacto.viewer.surface import Readings, SupportedSurface
from bathyfacto.viewer.tile_cache import TileCache
from bathyfacto.workflow.export import load_saved_surface
from bathyfacto.workflow.training import METHODS
from tests import viewers
from tests.browser import open_chromium
from tests.viewers import get_panel, has_colour, read_legend, render_frame, to_survey_frame, trace_true_frame
from water_core.errors import BathyfactoError
from water_core.frames import Frames
from water_core.optics import encode_srgb

TIMEOUT_S = 120
CANVAS_XPATH = "//canvas[@data-engine]"


@pytest.fixture(scope="module")
def viewer(trained_run, tmp_path_factory):
    moved = shutil.copytree(trained_run, tmp_path_factory.mktemp("viewed") / "run")
    with viewers.start_viewer(lambda: main(["view", str(moved)])) as viewer:
        yield viewer


@pytest.fixture(scope="module")
def model(viewer):
    return viewer.pipeline.model


@pytest.fixture(scope="module")
def surface(viewer):
    return get_panel(viewer)._checker.get_surface()


@pytest.fixture(scope="module")
def candidates(trained_run):
    return load_saved_surface(trained_run).read_samples()


@pytest.mark.parametrize("refraction", [True, False])
def test_colours_read_as_the_true_depths_where_the_rays_end(model, surface, flight, refraction):
    shown_m = read_legend(render_frame(model, flight, surface, "water depth", refraction), "water depth", surface)
    refracted_m, straight_m = (-trace_true_frame(flight, index)[0][:, 2] for index in (flight.refractive_index, 1.0))
    expected_m, other_m = (refracted_m, straight_m) if refraction else (straight_m, refracted_m)
    assert np.isfinite(shown_m[expected_m > 0.1]).mean() > 0.7
    assert np.isnan(shown_m[expected_m < -0.1]).mean() > 0.98
    errors_m, differs = np.abs(shown_m - expected_m), np.abs(expected_m - other_m) > 0.1
    assert np.nanmedian(errors_m) < 0.04
    assert np.nanmedian(errors_m[differs]) < 0.5 * np.nanmedian(np.abs(shown_m - other_m)[differs])


def test_elevation_medium_and_uncertainty_match_the_site(model, surface, flight):
    expected_m = trace_true_frame(flight, flight.refractive_index)[0][:, 2]
    elevation, bound_m = (
        read_legend(render_frame(model, flight, surface, name), name, surface) for name in ("elevation", "uncertainty")
    )
    errors_m = np.abs(elevation - flight.origin[2] - expected_m)
    assert np.nanmedian(errors_m) < 0.04
    assert (errors_m < bound_m + 0.02)[np.isfinite(errors_m)].mean() > 0.8  # The colours are quantized to 2 cm.
    assert np.nanmedian(bound_m) < 0.25
    medium = render_frame(model, flight, surface, "medium")
    assert (expected_m[has_colour(medium, BED_RGB)] < 0).mean() > 0.98
    assert (expected_m[has_colour(medium, LAND_RGB)] > 0).mean() > 0.95


def test_removing_the_water_restores_the_albedo_of_the_bed(model, surface, flight):
    points_m, is_on_box = trace_true_frame(flight, 1.0)
    expected = encode_srgb(flight.site.sample_albedo(flight.site.to_texture_xy_m(points_m, is_on_box)))
    plain, restored = (render_frame(model, flight, surface, name, False) for name in ("rgb", "without water"))
    is_deep = (points_m[:, 2] < -1) & ~has_colour(restored, UNSUPPORTED_RGB)
    assert np.median(np.abs(restored - expected)[is_deep]) < 0.5 * np.median(np.abs(plain - expected)[is_deep])


def test_an_unsupported_point_shows_no_depth(model, surface, candidates, flight):
    border_m = to_survey_frame(surface.frames, flight, [-4, 2, -2])
    uncertainty_m = np.where(candidates.points_m[:, 0] < border_m[0], np.inf, candidates.uncertainty_m)
    eastern = SupportedSurface(candidates._replace(uncertainty_m=uncertainty_m), model.survey, 1)
    is_western = trace_true_frame(flight, flight.refractive_index)[0][:, 0] < -4.5
    rgb = render_frame(model, flight, eastern, "water depth")
    assert np.isnan(read_legend(rgb, "water depth", eastern)[is_western]).all()
    assert has_colour(rgb, UNSUPPORTED_RGB)[is_western].mean() > 0.8
    points_m = surface.samples.points_m
    point_m = points_m[np.linalg.norm(points_m - border_m + [1, 0, 0], axis=1).argmin()]
    assert describe_point(surface, point_m)[-1].startswith("Water depth")
    assert describe_point(eastern, point_m)[2:] == ["No depth: the photos do not support this point."]
    section = eastern.extract_section(point_m, point_m + np.array([6, 0, 0]))
    assert section.stations_m.min() > border_m[0] - point_m[0] - 0.01
    assert np.isnan(read_legend(render_frame(model, flight, None, "water depth"), "water depth", surface)).all()


def test_a_wholly_unsupported_surface_is_grey_and_not_exported(model, candidates, flight, tmp_path):
    unsupported = SupportedSurface(
        candidates._replace(uncertainty_m=candidates.uncertainty_m + np.inf), model.survey, 1
    )
    for name, layer in LAYERS.items():
        assert has_colour(render_frame(model, flight, unsupported, name), UNSUPPORTED_RGB).mean() > 0.8
        assert layer.title in draw_legend(layer, unsupported)
    with pytest.raises(BathyfactoError, match="support no part"):
        save_deliverable(unsupported, tmp_path, "cloud.laz")


def test_a_crop_box_keeps_what_lies_inside_it(model, surface, flight):
    frames = model.survey.frames
    centre = torch.tensor(frames.to_scene(to_survey_frame(frames, flight, np.zeros(3)))).float()
    box = OrientedBox(torch.eye(3), centre, torch.tensor([6, 6, 12]) / frames.scene_unit_m)
    whole, cropped = (render_frame(model, flight, surface, "elevation", False, crop) for crop in (None, box))
    distances_m = np.abs(trace_true_frame(flight, 1.0)[0][:, :2]).max(1)
    assert np.median(np.abs(cropped - whole)[distances_m < 2.5]) < 0.01
    assert (cropped[distances_m > 3.5] == 0).mean() > 0.98


@pytest.mark.parametrize(
    ("crs", "origin", "position", "unit", "bound"),
    [
        ("EPSG:4979", (14.25, 44.5, 40.0), "Longitude 14.2500000, latitude 44.5000000", "m", "0.61"),
        ("EPSG:2236", (700_000.25, 600_000.5, 10.0), "E 700000.25, N 600000.50", "ft", "2.00"),
        (None, (3.0, 4.0, 5.0), "X 3.00, Y 4.00", "m", "0.61"),
    ],
)
def test_a_point_is_described_in_the_surveys_crs_and_units(crs, origin, position, unit, bound):
    frames = Frames(crs and pyproj.CRS(crs).to_wkt(), origin)
    assert (format_position(frames, np.zeros(3)), get_height_unit(frames)) == (position, unit)
    readings = Readings(*np.array([[1], [1.5], [7], [0.6096], [0.25]]))
    lines = describe_point(SimpleNamespace(frames=frames, measure_point=lambda _: readings), np.zeros(3))
    assert lines[2].startswith(f"Elevation 7.00 ± {bound} {unit}, ") and lines[3] == "Water depth 1.50 ± 0.25 m"


def test_a_cross_section_follows_the_true_bed(surface, flight):
    viewers.assert_section_follows_bed(surface, flight, (-6, 0.5, 0), (6, -1, 0))


def test_a_click_is_marked_where_the_bed_appears_along_its_straight_ray(viewer, surface, flight):
    panel, direction = get_panel(viewer), np.array([-0.3, 0.0, -1.0]) / np.hypot(0.3, 1)
    centre_m = to_survey_frame(surface.frames, flight, viewers.CENTRE_M)
    origin = surface.frames.to_scene(centre_m) * VISER_NERFSTUDIO_SCALE_RATIO
    click = SimpleNamespace(ray_origin=origin.tolist(), ray_direction=direction.tolist())
    with mock.patch.object(panel._overlay, "set_marks") as set_marks:
        panel._measure_clicks("AB", None, [click])
    (mark_m,) = set_marks.call_args.args[1]
    assert mark_m - centre_m == pytest.approx(direction * np.linalg.norm(mark_m - centre_m), abs=1e-3)
    assert surface.water.get_depth_m(mark_m) > 0.5


def test_saving_writes_only_listed_files_and_replaces_none(surface, flight, tmp_path):
    assert "depth.tif" in FILE_NAMES
    path = save_deliverable(surface, tmp_path, "depth.tif")
    with rasterio.open(path) as raster:
        (depth_m,) = raster.sample([flight.frames.to_crs(np.array([-2.0, 1.0, 0.0]))[:2]])
    assert depth_m[0] == pytest.approx(-flight.site.sample_height_m(np.array(-2.0), np.array(1.0)), abs=0.1)
    for name, cause in (("depth.tif", "already exists"), ("../cloud.laz", "not a file that the viewer writes")):
        with pytest.raises(BathyfactoError, match=cause):
            save_deliverable(surface, tmp_path, name)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]


def test_the_tile_cache_is_bounded_and_cancelled_tiles_are_never_loaded():
    loaded, errors, may_load = [], [], threading.Event()

    def load_tile(index):
        may_load.wait(TIMEOUT_S)
        loaded.append(index)
        return 1 / (index - 999) and index

    cache = TileCache(np.zeros((1000, 2, 2)), load_tile)
    cache.on_loaded = errors.append
    cache.request_tiles(range(900, 999))
    (last,) = cache.request_tiles([5])
    may_load.set()
    assert last.result() == 5 and set(loaded) <= {900, 5}
    for first in range(0, 100, 3):
        results = [future.result() for future in cache.request_tiles(range(first, 1000))]
        assert results == list(range(first, first + 6)) and set(results) <= set(cache.get_loaded_tiles())
        assert len(cache.get_loaded_tiles()) <= 8
    assert max(map(loaded.count, range(6, 100))) == 1
    assert isinstance(cache.request_tiles([999])[0].exception(), ZeroDivisionError)
    assert cache.request_tiles([0])[0].result() == 0
    assert 999 not in cache.get_loaded_tiles() and sum(map(bool, errors)) == 1


def get_status(viewer, path="/", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", viewer.viser_server.get_port(), timeout=TIMEOUT_S)
    connection.request("GET", path, headers=headers)
    return connection.getresponse().status


def test_the_server_answers_only_its_own_page(viewer):
    assert viewers.get_listening_addresses(viewer) == ["127.0.0.1"]
    assert get_status(viewer) == get_status(viewer, Host="localhost:8000", Origin="http://localhost:8000") == 200
    assert get_status(viewer, Origin="https://elsewhere.invalid", Upgrade="websocket") == 403
    assert get_status(viewer, Host="elsewhere.invalid") == 403
    assert get_status(viewer, "/../package.json") == 403


def test_an_unavailable_port_is_rejected(viewer, trained_run, capsys):
    for port in (viewer.viser_server.get_port(), 70_000):
        assert main(["view", str(trained_run), "--port", str(port)]) == 1
        assert f"--port: {port} is not a free port" in capsys.readouterr().err


def test_ns_viewer_computes_the_same_surface_on_loopback(trained_run, surface):
    with viewers.start_viewer(run_viewer.RunViewer(trained_run / "config.yml").main, run_viewer) as viewer:
        assert viewers.get_listening_addresses(viewer) == ["127.0.0.1"]
        computed = get_panel(viewer)._checker.get_surface()
    assert computed.steps == surface.steps
    np.testing.assert_allclose(computed.samples.points_m, surface.samples.points_m, atol=1e-4)


@pytest.mark.parametrize("method", ["bathyfacto", "bathyfacto-paper"])
def test_a_trainer_serves_frames_on_loopback_without_changing_its_model(method, prepared, flight, tmp_path):
    config = copy.deepcopy(METHODS[method])
    config.data, config.output_dir = prepared, tmp_path / "outputs"
    config.logging.local_writer.enable = False
    trainer = config.setup()
    trainer.setup()
    viewer, model = trainer.viewer_state, trainer.pipeline.model
    try:
        assert viewers.get_listening_addresses(viewer) == ["127.0.0.1"]
        state, water = copy.deepcopy(model.state_dict()), dataclasses.replace(model.water)
        get_panel(viewer)._refraction.value = False
        camera = trainer.pipeline.datamanager.train_dataset.cameras[5:6]
        camera.rescale_output_resolution(1 / 12)
        outputs = viewer.get_model().get_outputs_for_camera(camera)
        assert tuple(outputs) == OUTPUTS
        assert outputs["rgb"].shape == (18, 24, 3) and 0.1 < outputs["rgb"].mean() < 0.9
        assert model.water == water and water.refractive_index == pytest.approx(flight.refractive_index)
        torch.testing.assert_close(model.state_dict(), state)
    finally:
        trainer.shutdown()


class Page:
    """`right` and `down` are in pixels from the centre of the canvas."""

    def __init__(self, browser):
        self.browser = browser

    def wait_until(self, condition):
        return WebDriverWait(self.browser, TIMEOUT_S, 0.1).until(lambda _: condition())

    def find_text(self, pattern):
        return self.wait_until(
            lambda: re.search(pattern, self.browser.execute_script("return document.body.innerText"))
        )

    def find_element(self, xpath):
        return self.wait_until(lambda: self.browser.find_element("xpath", xpath))

    def click_element(self, xpath):
        self.browser.execute_script("arguments[0].click()", self.find_element(xpath))

    def click_button(self, label):
        self.click_element(f'//button[.//*[text()="{label}"]]')

    def click_input(self, label):
        self.click_element(f'//input[@id=//label[text()="{label}"]/@for]')

    def click_canvas(self, right, down):
        canvas = self.find_element(CANVAS_XPATH)
        ActionChains(self.browser, duration=0).move_to_element_with_offset(canvas, right, down).click().perform()

    def start_picking(self, button_label):
        self.click_button(button_label)
        self.wait_until(lambda: self.find_element(CANVAS_XPATH).value_of_css_property("cursor") == "pointer")

    def get_colour(self, right, down):
        script = """
            const canvas = arguments[0], context = new OffscreenCanvas(1, 1).getContext("2d");
            const scale = canvas.width / canvas.clientWidth;
            const x = canvas.width / 2 + scale * arguments[1], y = canvas.height / 2 + scale * arguments[2];
            context.drawImage(canvas, x, y, 1, 1, 0, 0, 1, 1);
            return Array.from(context.getImageData(0, 0, 1, 1).data.slice(0, 3));
        """
        return np.array(self.browser.execute_script(script, self.find_element(CANVAS_XPATH), right, down)) / 255


def trace_true_click(viewer, page, flight, right, down):
    """The point of the simulated site that lies under a pixel of the browser's camera."""
    (client,) = viewer.viser_server.get_clients().values()
    camera, frames = client.camera, viewer.pipeline.model.survey.frames
    forward = (camera.look_at - camera.position) / np.linalg.norm(camera.look_at - camera.position)
    focal_px = page.find_element(CANVAS_XPATH).size["height"] / 2 / np.tan(camera.fov / 2)
    direction = focal_px * forward + right * np.array([1, 0, 0]) + down * np.cross(forward, [1, 0, 0])
    direction /= np.linalg.norm(direction)
    centre_m = flight.frames.from_crs(frames.to_crs(frames.from_scene(camera.position / VISER_NERFSTUDIO_SCALE_RATIO)))
    return viewers.trace_true_points(flight, centre_m[None], direction[None], flight.refractive_index)[0][0]


def test_in_a_browser_a_user_reads_a_depth_draws_a_section_and_exports(viewer, surface, flight):
    with open_chromium(900, 800) as browser:
        browser.get(f"http://127.0.0.1:{viewer.viser_server.get_port()}")
        page, pixel = Page(browser), (-25, -5)
        page.click_button("Hide Train Cams")
        page.click_input("Water surface")
        page.click_input("Output type")
        page.click_element('//*[@role="option"][@value="water depth"]')
        page.find_element('//img[@alt="Legend: Water depth (m)"]')
        page.find_text("Resolution: .*512")

        def get_expected_colour():
            layer, depth_m = LAYERS["water depth"], -trace_true_click(viewer, page, flight, *pixel)[2]
            return layer.colormap(layer.compute_scale(surface)(depth_m))[:3]

        page.wait_until(lambda: np.abs(page.get_colour(*pixel) - get_expected_colour()).max() < 0.08)
        expected_m = trace_true_click(viewer, page, flight, *pixel)
        page.start_picking("Pick a point")
        page.click_canvas(*pixel)
        readout = page.find_text(r"(?s)E (\S+), N (\S+).*Elevation (\S+).*Water depth (\S+)")
        *position, depth_m = map(float, readout.groups())
        assert position == pytest.approx(flight.frames.to_crs(expected_m), abs=0.12)
        assert depth_m == pytest.approx(-expected_m[2], abs=0.1) and depth_m > 1

        page.click_input("Refraction")
        page.wait_until(lambda: not get_panel(viewer)._get_settings().refraction)
        page.start_picking("Draw a cross-section")
        page.click_canvas(-40, 0)
        time.sleep(0.1)  # The page drops clicks that come within 20 ms.
        page.click_canvas(60, 0)
        start, end, length_m = map(float, page.find_text(r"(?s)A: E (\S+),.*B: E (\S+),.*\n(\S+) m long").groups())
        assert length_m == pytest.approx(end - start, rel=0.05) and length_m > 3
        page.find_element('//img[@alt="Cross-section"]')

        page.click_button("Write the file")  # Refraction is still off for the frames.
        points_m = flight.frames.from_crs(laspy.read(page.find_text(r"Wrote (.*cloud\.laz)")[1]).xyz)
        assert np.median(np.abs(flight.site.compute_distance_m(points_m[points_m[:, 2] < -1.5]))) < 0.05

        markup = "{1 + 1} <b>*bay*</b> ![](http://elsewhere.invalid/a.png)"
        get_panel(viewer)._status.content = escape_text(markup)
        page.find_text(re.escape(markup))
        assert not [entry["message"] for entry in browser.get_log("browser") if entry["source"] == "network"]
