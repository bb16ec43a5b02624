"""The projection of tie points, and its Jacobians by finite differences, so that `Camera` is the only model."""

from dataclasses import replace

import numpy as np

from water_core.arrays import Array, Float64
from water_core.camera import Camera
from water_core.lens import Lens, project_direction
from water_core.water import Water
from water_sfm.tracks import Mask

FINITE_DIFFERENCE_STEP = 1e-6


class ReprojectionModel:
    def __init__(self, camera: Camera, points_m: Float64, may_refract: Mask) -> None:
        """Each argument has one entry per observation. Refraction is evaluated only where `may_refract` is true."""
        self._camera, self._wet_rows = camera, np.flatnonzero(may_refract)
        batch = {name: getattr(camera, name)[self._wet_rows] for name in ("rotation", "centre_m", "photo_index")}
        self._wet_camera, self._wet_points_m = replace(camera, **batch), points_m[self._wet_rows]
        self.points_camera_m = replace(camera, water=None).transform_points(points_m)
        self.points_camera_m[self._wet_rows] = self._wet_camera.transform_points(self._wet_points_m)

    def _get_directions(self) -> Float64:
        # A point behind its camera gets a huge error, which the robust loss then ignores.
        return (self.points_camera_m[:, :2] / self.points_camera_m[:, 2:].clip(1e-3)).clip(-4, 4).T

    def project_points(self) -> Float64:
        return np.column_stack(project_direction(self._camera.lens, *self._get_directions()))

    def _compute_sight_lines(self, point_step_m: Array = 0.0, **camera_changes: Array) -> Float64:
        x_m, y_m, z_m = (self._wet_points_m + point_step_m).T
        return np.column_stack(replace(self._wet_camera, **camera_changes).compute_sight_lines((x_m, y_m, z_m)))

    def compute_jacobians(self, stepped_lenses: list[Lens], stepped_waters: list[Water]) -> tuple[Float64, Float64]:
        """As in `Block.compute_jacobians`. Each lens and water has one parameter raised by `FINITE_DIFFERENCE_STEP`."""
        camera, wet, step = self._camera, self._wet_rows, FINITE_DIFFERENCE_STEP
        x, y = self._get_directions()
        pixels, by_parameter = self.project_points(), np.zeros((len(x), 4, 2, 6))

        def differentiate_pixels(lens: Lens, x: Float64, y: Float64) -> Float64:
            return (np.column_stack(project_direction(lens, x, y)) - pixels) / step

        by_x, by_y = differentiate_pixels(camera.lens, x + step, y), differentiate_pixels(camera.lens, x, y + step)
        by_camera_point = np.stack([by_x, by_y, -by_x * x[:, None] - by_y * y[:, None]], -1)
        by_camera_point /= self.points_camera_m[:, 2].clip(1e-3)[:, None, None]
        by_point = by_camera_point @ camera.rotation.mT
        by_parameter[:, 0, :, :3] = np.cross(by_camera_point, self.points_camera_m[:, None])
        by_parameter[:, 0, :, 3:] = -by_point
        for term, lens in enumerate(stepped_lenses):
            by_parameter[:, 1 + term // 6, :, term % 6] = differentiate_pixels(lens, x, y)
        lines_m = [self._compute_sight_lines(step_m) for step_m in step * np.eye(3)]
        lines_m += [self._compute_sight_lines(centre_m=self._wet_camera.centre_m + s) for s in step * np.eye(3)]
        lines_m += [self._compute_sight_lines(water=water) for water in stepped_waters]
        refracted = by_point[wet] @ ((np.stack(lines_m, -1) - self._compute_sight_lines()[..., None]) / step)
        by_point[wet], by_parameter[wet, 0, :, 3:], by_parameter[wet, 3, :, :3] = np.split(refracted, 3, axis=-1)
        return by_parameter, by_point
