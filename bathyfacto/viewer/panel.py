"""The survey's controls in Nerfstudio's viewer, and their callbacks."""

import threading
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import viser
from nerfstudio.viewer.viewer import VISER_NERFSTUDIO_SCALE_RATIO, Viewer

from bathyfacto.viewer.charts import draw_legend, draw_section, escape_text
from bathyfacto.viewer.layers import LAYERS
from bathyfacto.viewer.overlay import Overlay
from bathyfacto.viewer.readout import describe_point, format_position
from bathyfacto.viewer.renderer import MEASURED_OUTPUTS, OUTPUTS, FrameRenderer, RenderSettings
from bathyfacto.viewer.saving import FILE_NAMES, save_deliverable
from bathyfacto.viewer.support import SupportChecker
from bathyfacto.viewer.surface import SupportedSurface
from bathyfacto.viewer.tiled_model import TiledModel
from water_core.arrays import Float64
from water_core.camera import Camera
from water_core.errors import BathyfactoError
from water_core.studio.viewer import hide_tab

type Formatter = Callable[[SupportedSurface, Float64], str]
"""From clicked local points [clicks, 3] to the MDX that the panel shows."""


def _format_point(surface: SupportedSurface, points_m: Float64) -> str:
    return escape_text(*describe_point(surface, points_m[0]))


def _format_section(surface: SupportedSurface, ends_m: Float64) -> str:
    section = surface.extract_section(*ends_m)
    lines = [f"{label}: {format_position(surface.frames, end_m)}" for label, end_m in zip("AB", ends_m, strict=True)]
    if not len(section.stations_m):
        return escape_text(*lines, "The photos support no point on this line.")
    depths_m = section.readings.depth_m
    depth = "all on land" if np.isnan(depths_m).all() else f"at most {np.nanmax(depths_m):.2f} m deep"
    return f"{draw_section(section, surface.frames)}\n{escape_text(*lines, f'{section.length_m:.2f} m long, {depth}')}"


class Panel:
    def __init__(self, viewer: Viewer, saved_surface: SupportedSurface | None) -> None:
        model, server = viewer.pipeline.model, viewer.viser_server
        self._viewer, self._survey = viewer, model.survey
        self._checker = SupportChecker(viewer, saved_surface, self._show_progress)
        self._renderer = FrameRenderer(model, self._get_settings)
        self._overlay = Overlay(server.scene, model.survey.frames, model.survey.bounds, model.water)
        self._is_check_started, self._measure_lock = False, threading.Lock()
        self._legend_key: tuple[tuple[str, ...], SupportedSurface | None] = (), None
        self._reported_surface: SupportedSurface | None = None
        viewer.get_model = lambda: self._renderer
        hide_tab(viewer, "Export")  # Its commands would put the points on straight rays.
        if isinstance(model, TiledModel):
            hide_tab(viewer, "Render")  # ns-render opens one model.
            model.tiles.on_loaded = self._show_loaded_tile
        with server.gui.add_folder("Survey", order=-3):
            self._add_frame_controls(server.gui)
        with server.gui.add_folder("Measure", order=-2):
            server.gui.add_button("Pick a point").on_click(partial(self._collect_clicks, "P", _format_point))
            server.gui.add_button("Draw a cross-section").on_click(partial(self._collect_clicks, "AB", _format_section))
            self._measurement = server.gui.add_markdown("")
        with server.gui.add_folder("Export", order=-1):
            self._file_name = server.gui.add_dropdown("File", FILE_NAMES)
            server.gui.add_button("Write the file").on_click(self._export_file)
            self._export_status = server.gui.add_markdown("")
        server.on_client_connect(self._overlay.fit_client_camera)
        if viewer.trainer is None:
            viewer.pause_train.visible = False
            viewer.update_scene = self._show_finished_run

    def _show_finished_run(self, step: int) -> None:
        """Replaces Nerfstudio's last call as it opens a finished run, the only one that passes the step."""
        self._viewer.step = step
        self._viewer.update_step(step + 1)
        if not self._viewer.camera_handles:
            self._viewer.camera_handles[0] = self._overlay.draw_cameras(self._survey.local_from_cameras[:, :3, 3])
        self._start_check()

    def _show_loaded_tile(self, error: BaseException | None) -> None:
        if error:
            self._status.content = escape_text(error)
        self._viewer._trigger_rerender()

    def _add_frame_controls(self, gui: viser.GuiApi) -> None:
        controls = self._viewer.control_panel
        # Moves Nerfstudio's list of outputs next to its legend.
        controls._output_render.set_hidden(True)
        controls._output_render.gui_handle = None
        controls._output_render.install(self._viewer.viser_server)
        controls.update_output_options(list(OUTPUTS))
        controls._max_res.value = self._viewer.pipeline.model.viewer_resolution_px
        self._legend = gui.add_markdown("")
        grid = gui.add_checkbox("Water surface", True, hint=f"A grid of {self._overlay.grid_spacing_m:g} m squares")
        grid.on_update(lambda _: setattr(self._overlay.water_node, "visible", grid.value))
        self._refraction = gui.add_checkbox(
            "Refraction", True, hint="For the rendered frame only, not training or exports"
        )
        self._refraction.on_update(lambda _: self._viewer._trigger_rerender())
        self._status, self._progress_bar = gui.add_markdown(""), gui.add_progress_bar(0, visible=False)
        check_button = gui.add_button("Check against the photos now", visible=self._viewer.trainer is not None)
        check_button.on_click(lambda _: self._start_check(force_recompute=True))

    def _get_settings(self) -> RenderSettings:
        """Called once per frame. It also updates the legend."""
        controls, surface = self._viewer.control_panel, self._checker.surface
        names = (controls.output_render, controls.split_output_render) if controls.split else (controls.output_render,)
        if not self._is_check_started and set(names) & set(MEASURED_OUTPUTS):
            self._start_check()
        if (names, surface) != self._legend_key:
            self._legend_key = names, surface
            legends = [draw_legend(LAYERS[name], surface) for name in names if surface and name in LAYERS]
            self._legend.content = "\n".join(legends)
        return RenderSettings(names, self._refraction.value, surface)

    def _show_progress(self, stage: str, completed: int, total: int | None) -> None:
        self._progress_bar.visible, self._progress_bar.value = True, 100 * completed / (total or 1)
        self._status.content = escape_text("Checking the surface against the photos...")

    def _start_check(self, force_recompute: bool = False) -> None:
        self._is_check_started = True
        threading.Thread(target=self._check_surface, args=(force_recompute,), daemon=True).start()

    def _check_surface(self, force_recompute: bool = False) -> SupportedSurface | None:
        """On failure, show the error and return None."""
        try:
            surface = self._checker.get_surface(force_recompute)
        except BathyfactoError as error:
            self._status.content = escape_text(error)
            return None
        finally:
            self._progress_bar.visible = False
        if surface is not self._reported_surface:
            self._reported_surface, count = surface, surface.supported_count
            self._status.content = escape_text(f"After {surface.steps:,} steps the photos support {count:,} points.")
            self._viewer._trigger_rerender()
        return surface

    def _collect_clicks(self, labels: str, formatter: Formatter, event: viser.GuiEvent) -> None:
        """Take one click for each label. The callback disables camera control, so it is removed afterwards."""
        assert event.client is not None
        scene, clicks = event.client.scene, []
        self._measurement.content = escape_text(f"Click on the ground at {' and then '.join(labels)}.")

        @scene.on_pointer_event("click")
        def handle_click(click: viser.ScenePointerEvent) -> None:
            clicks.append(click)
            if len(snapshot := list(clicks)) == len(labels):
                scene.remove_pointer_callback()
            with self._measure_lock:
                if len(snapshot) == min(len(clicks), len(labels)):  # Otherwise a later click supersedes this one.
                    try:
                        self._measure_clicks(labels, formatter, snapshot)
                    except BathyfactoError as error:
                        self._measurement.content = escape_text(error)

    def _measure_clicks(self, labels: str, formatter: Formatter, clicks: list[viser.ScenePointerEvent]) -> None:
        """Mark the points under `clicks`, and show the measurement once each label has one."""
        rays = torch.tensor([[click.ray_origin, click.ray_direction] for click in clicks], device=self._renderer.device)
        origins, settings = rays[:, 0] / VISER_NERFSTUDIO_SCALE_RATIO, self._get_settings()
        with self._viewer.train_lock:
            points_m = self._renderer.pick_points(origins, rays[:, 1], settings)
        if np.isnan(points_m).any():
            self._overlay.set_marks("", points_m[:0], points_m[:0])
            self._measurement.content = escape_text("A click missed the ground.")
            return
        # The browser does not refract, so it gets the apparent points. They depend on neither lens nor rotation.
        centres_m = self._survey.frames.from_scene(origins.double().cpu().numpy())
        camera = Camera(self._survey.lenses[0], np.eye(3), centres_m, self._renderer.get_water(settings))
        self._overlay.set_marks(labels[: len(clicks)], centres_m + camera.transform_points(points_m), centres_m)
        if len(clicks) == len(labels):
            self._measurement.content = escape_text("Measuring...")
            surface = self._check_surface()
            self._measurement.content = formatter(surface, points_m) if surface else ""

    def _export_file(self, event: viser.GuiEvent) -> None:
        def show_progress(stage: str, count: int, total: int | None) -> None:
            self._export_status.content = escape_text(f"{stage}: {count:,} of {total:,}" if total else f"{stage}...")

        event.target.disabled = True
        show_progress("Writing", 0, None)
        message, run = "", self._viewer.log_filename.parent
        try:
            if surface := self._check_surface(force_recompute=True):
                with self._checker.get_kernel_lock():
                    message = f"Wrote {save_deliverable(surface, run, self._file_name.value, show_progress)}"
        except BathyfactoError as error:
            message = str(error)
        finally:
            event.target.disabled, self._export_status.content = False, escape_text(message)
