"""B clips of S frames, and their geometric labels."""

from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from water_recon.geometry import Points, build_poses, to_first_camera_frame, transform_points, unproject_depth


class Batch(NamedTuple):
    images: Float[Tensor, "B S 3 H W"]
    """sRGB in [0, 1]. Footage has no other field."""
    depth: Float[Tensor, "B S H W"] | None = None
    """The camera's z; 0 where unknown."""
    world_from_cameras: Float[Tensor, "B S 4 4"] | None = None
    intrinsics: Float[Tensor, "B S 4"] | None = None
    static: Bool[Tensor, "B S H W"] | None = None
    clear: Float[Tensor, "B S 3 H W"] | None = None


class Geometry(NamedTuple):
    """Ground truth, or a teacher's pseudo-labels."""

    depth: Float[Tensor, "B S H W"]
    world_from_cameras: Float[Tensor, "B S 4 4"]
    intrinsics: Float[Tensor, "B S 4"]

    @property
    def camera_points(self) -> Points:
        return unproject_depth(self.depth, self.intrinsics)

    def normalise_frame(self) -> Self:
        """Transform to the first camera's frame, and scale the valid points to a mean distance of 1."""
        poses = to_first_camera_frame(self.world_from_cameras)
        distances = transform_points(poses, self.camera_points).norm(dim=-1)
        scale = compute_masked_mean(distances, self.depth > 0, (1, 2, 3)).clamp(min=1e-6)[:, None, None]
        poses = build_poses(poses[..., :3, :3], poses[..., :3, 3] / scale)
        return self._replace(depth=self.depth / scale[..., None], world_from_cameras=poses)

    def select_pixels(self, pixels: slice) -> Self:
        """Keep the rows and columns in `pixels`, and adjust the intrinsics to match."""
        start, _, stride = pixels.indices(self.depth.shape[-1])
        focal, centre = self.intrinsics.chunk(2, -1)
        intrinsics = torch.cat([focal / stride, (centre - start - 0.5) / stride + 0.5], -1)
        return self._replace(depth=self.depth[..., pixels, pixels], intrinsics=intrinsics)


def compute_masked_mean(values: Tensor, mask: Tensor, dims: tuple[int, ...] | None = None) -> Tensor:
    """0 where `mask` is empty."""
    return torch.where(mask, values, 0).sum(dims) / mask.expand_as(values).sum(dims).clamp(min=1)
