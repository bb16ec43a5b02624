"""The cameras that splats are rendered from, and the geometry of their sight lines.

Vectors are stored as [3, n], so that elementwise operations vectorise on a CPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from nerfstudio.cameras.cameras import Cameras, CameraType
from torch import Tensor, nn

from water_core.camera import Camera
from water_core.errors import RunError
from water_core.lens import Lens
from water_core.optics import compute_fresnel_reflectance
from water_core.studio.exits import HostError
from water_core.survey import Survey
from water_core.water import Water


@dataclass(frozen=True)
class View(Camera):
    camera_index: int | None = None
    """Among the training photos. It selects the exposure; None gives the mean exposure."""


class Viewpoints(nn.Module):
    """`water` is the surface that the cameras look through, if they are above it."""

    def __init__(self, survey: Survey, training_indices: Sequence[int], water: Water | None) -> None:
        super().__init__()
        assert survey.bounds is not None
        self.survey, self.water = survey, water
        self._camera_indices = {photo_index: index for index, photo_index in enumerate(training_indices)}
        self.typical_range_m = survey.bounds.pixel_m * float(np.median([lens.fy for lens in survey.lenses]))
        self.poses: Tensor = nn.Buffer(torch.from_numpy(survey.local_from_cameras[:, :3]).float(), persistent=False)

    def get_photo_view(self, photo_index: int) -> View:
        lens, pose = self.survey.lenses[self.survey.photos[photo_index].lens_index], self.poses[photo_index]
        return View(lens, pose[:, :3], pose[:, 3], self.water, photo_index, self._camera_indices.get(photo_index))

    def get_camera_view(self, camera: Cameras) -> View:
        """A survey's photo gets its exact lens, pose and exposure."""
        width, height = int(camera.width), int(camera.height)
        if (photo_index := (camera.metadata or {}).get("photo_index")) is not None:
            view = self.get_photo_view(int(photo_index))
            return replace(view, lens=view.lens.resize_intrinsics(width, height))
        if int(camera.camera_type) != CameraType.PERSPECTIVE.value:
            raise HostError(RunError("the camera path", "water-splat renders only perspective cameras", "choose one"))
        lens = Lens(width, height, *(float(term) for term in (camera.fx, camera.fy, camera.cx, camera.cy)))
        pose = camera.camera_to_worlds.reshape(3, 4).to(self.poses)
        centre_m = self.survey.frames.from_scene(pose[:, 3])
        is_in_air = self.water and float(self.water.get_depth_m(centre_m)) < 0
        return View(lens, pose[:, :3] * pose.new_tensor([1, -1, -1]), centre_m, self.water if is_in_air else None)


class ViewGeometry(NamedTuple):
    apparent_m: Float[Tensor, "3 n"]
    """Where each point appears, in the camera frame."""
    view_directions: Float[Tensor, "3 n"]
    """Unit vectors from the camera, in the local frame."""
    normals: Float[Tensor, "3 n"]
    """In the local frame, with either sign."""
    range_m: Float[Tensor, " n"]
    """Along the kinked ray."""
    water_path_m: Float[Tensor, " n"]
    """From the air, it includes the daylight's path down."""
    fresnel_reflectance: Float[Tensor, " n"] | float = 0.0
    apparent_depth_ratio: Float[Tensor, " n"] | float = 1.0


def compute_norms(vectors: Float[Tensor, "3 n"]) -> Float[Tensor, " n"]:
    return (vectors.square().sum(0) + 1e-20).sqrt()


def compute_view_geometry(view: Camera, points_m: Tensor, normals: Tensor, is_floodable: Tensor) -> ViewGeometry:
    x_m, y_m, z_m = points_m.unbind()
    sight_lines_m = torch.stack(view.compute_sight_lines((x_m, y_m, z_m), is_floodable))
    apparent_m, distance_m = view.rotation.T @ sight_lines_m, compute_norms(sight_lines_m)
    directions = sight_lines_m / distance_m
    if (water := view.water) is None:
        return ViewGeometry(apparent_m, directions, normals, distance_m, distance_m * is_floodable)
    depth_m = (water.get_height_m(x_m, y_m, view.photo_index) - z_m).clamp(min=0) * is_floodable
    lift_m = sight_lines_m[2] - (z_m - view.centre_m[2])
    cos_air = (-directions[2]).clamp(min=1e-2)
    cos_water = (1 - (1 - cos_air * cos_air) / water.refractive_index**2).sqrt()
    range_m = distance_m - (depth_m - lift_m) / cos_air + depth_m / cos_water
    fresnel = compute_fresnel_reflectance(cos_air.detach(), cos_water.detach(), water.refractive_index) * (depth_m > 0)
    depth_ratio = 1 - lift_m.detach() / depth_m.detach().clamp(min=1e-3)
    return ViewGeometry(apparent_m, directions, normals, range_m, depth_m / cos_water + depth_m, fresnel, depth_ratio)
