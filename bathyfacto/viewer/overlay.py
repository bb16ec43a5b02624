"""What the browser draws over the frame, and its initial camera. Positions are in the browser's frame."""

from itertools import pairwise

import numpy as np
import viser
from matplotlib.ticker import MaxNLocator
from nerfstudio.viewer.viewer import VISER_NERFSTUDIO_SCALE_RATIO
from scipy.spatial import KDTree

from water_core.arrays import Float64
from water_core.frames import Frames
from water_core.survey import Bounds
from water_core.water import Water

_FIELD_OF_VIEW, _PITCH = np.radians(40), np.radians(55)
_WATER_RGB, _MARK_RGB, _CAMERA_RGB = (170, 225, 255), (255, 60, 60), (255, 211, 105)
_MARK_RADIUS = 0.0025  # As a fraction of the mark's distance from the camera that clicked.


class Overlay:
    def __init__(self, scene: viser.SceneApi, frames: Frames, bounds: Bounds, water: Water) -> None:
        self._scene, self._frames, self._water = scene, frames, water
        self._box_m = np.array([bounds.low_m[:2], bounds.high_m[:2]])
        self._marks: list[viser.SceneNodeHandle] = []
        self.water_node = scene.add_frame("/water", show_axes=False)
        size_m = np.ptp(self._box_m, axis=0).max()
        self.grid_spacing_m = float(MaxNLocator(20, steps=[1, 2, 5, 10]).tick_values(0, size_m)[1])
        self._draw_water_grid()

    def _to_browser(self, points_m: Float64) -> Float64:
        return self._frames.to_scene(points_m) * VISER_NERFSTUDIO_SCALE_RATIO

    def _get_water_positions(self, xy_m: Float64) -> Float64:
        return self._to_browser(np.column_stack([xy_m, self._water.get_height_m(*xy_m.T)]))

    def _draw_water_grid(self) -> None:
        """A translucent plane would tint the colours that the legend explains."""
        for axis, (low, high) in enumerate(self._box_m.T / self.grid_spacing_m):
            for index in range(int(np.ceil(low)), int(np.floor(high)) + 1):
                xy_m = np.linspace(self._box_m[0], self._box_m[1], 32)
                xy_m[:, axis] = index * self.grid_spacing_m
                name = f"/water/{'xy'[axis]}{index}"
                self._scene.add_spline_catmull_rom(name, self._get_water_positions(xy_m), color=_WATER_RGB, segments=32)

    def fit_client_camera(self, client: viser.ClientHandle) -> None:
        """Fit the survey to the window until the user moves the camera: the window narrows when the panel opens."""
        automatic_positions, aspect = [client.camera.position], 0.0

        def fit_camera(camera: viser.CameraHandle) -> None:
            nonlocal aspect
            if camera.aspect != aspect and any(np.allclose(camera.position, p, atol=1e-3) for p in automatic_positions):
                aspect = camera.aspect
                position, target = self._compute_overview_pose(aspect)
                automatic_positions.append(position)
                with client.atomic():
                    camera.fov, camera.position, camera.look_at = float(_FIELD_OF_VIEW), position, target

        fit_camera(client.camera)
        client.camera.on_update(fit_camera)

    def _compute_overview_pose(self, aspect: float) -> tuple[Float64, Float64]:
        """The position and target of a camera that looks north and down at the whole survey."""
        corners = self._get_water_positions(np.array([(x, y) for x in self._box_m[:, 0] for y in self._box_m[:, 1]]))
        target = corners.mean(0)
        back, up = np.array([0, -np.cos(_PITCH), np.sin(_PITCH)]), np.array([0, np.sin(_PITCH), np.cos(_PITCH)])
        offsets = corners - target
        half_height = np.maximum(np.abs(offsets[:, 0]) / aspect, np.abs(offsets @ up))
        return target + back * (half_height / np.tan(_FIELD_OF_VIEW / 2) + offsets @ back).max(), target

    def draw_cameras(self, centres_m: Float64) -> viser.SceneNodeHandle:
        """A dot at each local centre [photos, 3], a tenth as wide as their median spacing."""
        positions = self._to_browser(centres_m)
        size = min(0.1 * float(np.median(KDTree(positions).query(positions, 2)[0][:, 1])), 0.12)
        return self._scene.add_point_cloud("/flight", positions, _CAMERA_RGB, size, "circle")

    def set_marks(self, labels: str, points_m: Float64, centres_m: Float64) -> None:
        """Label local points [n, 3] that were clicked from `centres_m`. A line above the water joins a pair."""
        while self._marks:
            self._marks.pop().remove()
        positions = self._to_browser(points_m)
        radii = _MARK_RADIUS * np.linalg.norm(positions - self._to_browser(centres_m), axis=1)
        for label, position, radius in zip(labels, positions, radii.tolist(), strict=True):
            self._marks.append(self._scene.add_label(f"/mark_{label}", label, position=position))
            self._marks.append(self._scene.add_icosphere(f"/dot_{label}", radius, _MARK_RGB, 2, position=position))
        if len(positions) == 2:
            raised = self._to_browser(points_m + self._water.get_depth_m(points_m).clip(0)[:, None] * [0, 0, 1])
            for i, ends in enumerate(pairwise([positions[0], *raised, positions[1]])):
                line = self._scene.add_spline_catmull_rom(f"/line_{i}", np.array(ends), line_width=2, color=_MARK_RGB)
                self._marks.append(line)
