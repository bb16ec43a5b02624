"""Helpers that start the viewer, render its frames, and trace the same rays through the simulated site."""

from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import pytest
import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.viewer.viewer import Viewer
from scipy.spatial import KDTree

import water_core.studio.viewer
from bathyfacto.viewer.layers import LAYERS
from bathyfacto.viewer.renderer import OUTPUTS, FrameRenderer, RenderSettings
from water_core.refraction import kink_rays

CENTRE_M, SIZE_PX, FOCAL_PX = np.array([-1.0, 0.0, 10.0]), 96, 64.0
"""A nadir camera, in the simulator's frame."""


@contextmanager
def start_viewer(command, module=water_core.studio.viewer):
    """Run a command that would serve indefinitely, and yield its viewer. `module` is the one that sleeps."""
    viewers, init_scene = [], Viewer.init_scene

    def record_viewer(viewer, *args, **kwargs):
        viewers.append(viewer)
        init_scene(viewer, *args, **kwargs)

    with mock.patch.object(Viewer, "init_scene", record_viewer), mock.patch.object(module, "time") as clock:
        clock.sleep.side_effect = KeyboardInterrupt
        with suppress(KeyboardInterrupt):
            command()
    try:
        yield viewers[0]
    finally:
        viewers[0].viser_server.stop()


def get_listening_addresses(viewer):
    return [listener.getsockname()[0] for listener in viewer.viser_server._websock_server._ws_server.sockets]


def get_panel(viewer):
    return viewer.pipeline.model.viewer_hook.panel


def to_survey_frame(frames, flight, points_m):
    """From the simulator's frame to the local frame of `frames`."""
    return frames.from_crs(flight.frames.to_crs(np.asarray(points_m, float)))


def render_frame(model, flight, surface, name, refraction=True, crop=None):
    """One output of the camera at CENTRE_M, [pixels, 3]."""
    centre = model.survey.frames.to_scene(to_survey_frame(model.survey.frames, flight, CENTRE_M))
    pose = torch.from_numpy(np.column_stack([np.eye(3), centre])).float()
    camera = Cameras(pose[None], FOCAL_PX, FOCAL_PX, SIZE_PX / 2, SIZE_PX / 2)
    renderer = FrameRenderer(model, lambda: RenderSettings((name,), refraction, surface))
    outputs = renderer.get_outputs_for_camera(camera, crop)
    assert tuple(outputs) == OUTPUTS
    return outputs[name].flatten(0, 1).numpy()


def trace_true_points(flight, origins_m, directions, refractive_index):
    """Where rays end on the simulated site, and whether that is on one of its structures."""
    rays = kink_rays(origins_m, directions, np.array([0.0, 0.0, 1.0]), 0.0, refractive_index)
    distance_m, is_on_box = flight.site.intersect_rays(origins_m, directions)
    is_wet = distance_m > rays.surface_distance[:, 0]
    entries_m = rays.get_points(rays.surface_distance)[is_wet]
    water_path_m, is_on_box[is_wet] = flight.site.intersect_rays(entries_m, rays.water_directions[is_wet])
    distance_m[is_wet] = rays.surface_distance[is_wet, 0] + water_path_m
    return rays.get_points(distance_m[:, None]), is_on_box


def trace_true_frame(flight, refractive_index):
    rows, columns = np.indices((SIZE_PX, SIZE_PX)).reshape(2, -1) + 0.5 - SIZE_PX / 2
    directions = np.column_stack([columns, -rows, np.full(SIZE_PX**2, -FOCAL_PX)])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return trace_true_points(flight, np.tile(CENTRE_M, (SIZE_PX**2, 1)), directions, refractive_index)


def read_legend(rgb, name, surface):
    """The values that the legend gives for these colours; NaN for a colour that is not on its bar."""
    layer, fractions = LAYERS[name], np.linspace(0, 1, 256)
    distances, nearest = KDTree(layer.colormap(fractions)[:, :3]).query(rgb)
    return np.where(distances < 0.01, layer.compute_scale(surface).inverse(fractions[nearest]), np.nan)


def has_colour(rgb, colour):
    return np.isclose(rgb, colour, atol=1e-3).all(1)


def assert_section_follows_bed(surface, flight, start_m, end_m):
    start_m, end_m = np.array([start_m, end_m], float)
    section = surface.extract_section(*to_survey_frame(surface.frames, flight, [start_m, end_m]))
    assert section.length_m == pytest.approx(np.linalg.norm(end_m - start_m), abs=0.01)
    x_m, y_m, _ = (start_m + section.stations_m[:, None] / section.length_m * (end_m - start_m)).T
    expected_m = flight.site.sample_height_m(x_m, y_m)
    assert np.median(np.abs(section.readings.elevation - flight.origin[2] - expected_m)) < 0.04
    assert np.nanmedian(np.abs(section.readings.depth_m + expected_m)) < 0.04
    assert np.histogram(section.stations_m, 20, (0, section.length_m))[0].all()
