"""The photos' pixels as rays, on the training device. A camera index counts only the photos in use."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt8
from nerfstudio.cameras.rays import RayBundle
from torch import Tensor

from data_adapters.photos import images
from water_core.arrays import Array, Float32
from water_core.camera import Camera
from water_core.frames import Frames
from water_core.lens import compute_pixel_directions
from water_core.photo_store import PhotoStore
from water_core.survey import Survey

_BLOCK_PX = 16


class PixelRays(NamedTuple):
    """Unrefracted rays in the local frame, and their pixels."""

    origins_m: Float[Tensor, "rays 3"]
    directions: Float[Tensor, "rays 3"]
    camera_indices: Int[Tensor, "rays 1"]
    photo_indices: Int[Tensor, "rays 1"]
    rgb: Float[Tensor, "rays 3"]
    medium: UInt8[Tensor, "rays 1"]

    def to_ray_bundle(self, frames: Frames) -> RayBundle:
        """In the scene frame. `medium` in the metadata marks a bundle whose caller allows for refraction."""
        origins, pixel_area = frames.to_scene(self.origins_m), self.directions.new_zeros(1, 1)
        metadata = {"medium": self.medium, "photo_index": self.photo_indices}
        return RayBundle(origins, self.directions, pixel_area, self.camera_indices, metadata=metadata)


def _build_direction_table(survey: Survey, photo_indices: Sequence[int]) -> tuple[Float32, Array]:
    """Directions [n, 3] of each lens's pixels in use; and each photo's offset and row stride in them, [photos, 2]."""
    photos = [survey.photos[index] for index in photo_indices]
    tables, layout = list[Float32](), np.empty((len(photos), 2), np.int64)
    for lens_index in {photo.lens_index for photo in photos}:
        lens = survey.lenses[lens_index]
        users = [index for index, photo in enumerate(photos) if photo.lens_index == lens_index]
        windows = np.array([photos[index].window or (0, 0, lens.width, lens.height) for index in users])
        corners = windows[:, :2] - (origin := windows[:, :2].min(0))
        width, height = (corners + windows[:, 2:]).max(0).tolist()
        layout[users, 0], layout[users, 1] = sum(map(len, tables)) + corners @ (1, width), width
        lens = lens.crop_intrinsics((*origin.tolist(), width, height))
        tables.append(compute_pixel_directions(lens, np.float32).reshape(-1, 3))
    return tables[0] if len(tables) == 1 else np.concatenate(tables), layout


def _to_planar(values: Float[Tensor, "*batch channels"]) -> Float[Tensor, "rays channels"]:
    """Store channel by channel, so that elementwise operations vectorise on a CPU."""
    return values.movedim(-1, 0).contiguous().flatten(1).T


class PhotoRays:
    """Some of a survey's photos. Rays use the full lens model, which Nerfstudio's cameras cannot represent."""

    def __init__(self, survey: Survey, photo_indices: Sequence[int], device: torch.device | str) -> None:
        self.store, self.device = PhotoStore.from_survey(survey, images, photo_indices), device
        directions, layout = _build_direction_table(survey, photo_indices)
        self._directions, self._layout = torch.from_numpy(directions).to(device), torch.from_numpy(layout).to(device)
        self._pixels = torch.from_numpy(self.store.pixels).view(torch.int32)[:, 0].to(device)
        self._pixel_offsets = torch.from_numpy(self.store.pixel_offsets).to(device)
        self._sizes = torch.tensor([(lens.height, lens.width) for lens in self.store.lenses], device=device)
        self._poses = torch.from_numpy(self.store.local_from_cameras[:, :3]).float().to(device)
        self._photo_indices = torch.tensor(list(photo_indices), device=device)
        shapes = ((1, *(max(int(size / _BLOCK_PX + 0.5), 1) for size in sizes)) for sizes in self._sizes.tolist())
        blocks = [np.argwhere(np.ones(shape)) * _BLOCK_PX + [index, 0, 0] for index, shape in enumerate(shapes)]
        self._blocks = torch.from_numpy(np.concatenate(blocks)).to(device)
        """The camera index, top and left of each square of pixels that rays are sampled from, [blocks, 3]."""

    def _gather_rays(self, camera_indices: Int[Tensor, "groups 1"], rows: Tensor, columns: Tensor) -> PixelRays:
        """`rows` and `columns` are [groups, rays per group]."""
        pixel_indices = self._pixel_offsets[camera_indices] + rows * self._sizes[camera_indices, 1] + columns
        pixels = _to_planar(self._pixels.index_select(0, pixel_indices.flatten()).view(torch.uint8).view(-1, 4))
        offsets, strides = self._layout[camera_indices].unbind(-1)
        directions = self._directions.index_select(0, (offsets + rows * strides + columns).flatten())
        # The cached directions stand for each photo's own lens, so the camera's is not used.
        camera = Camera.from_pose(self.store.lenses[0], self._poses[camera_indices])
        origins_m, directions = map(_to_planar, camera.cast_directions(_to_planar(directions).view(*rows.shape, 3))[:2])
        indices = camera_indices.expand_as(rows).reshape(-1, 1)
        photo_indices = self._photo_indices[indices]
        return PixelRays(origins_m, directions, indices, photo_indices, pixels[:, :3] / 255, pixels[:, 3:])

    def cast_block_centres(self) -> PixelRays:
        centres = torch.minimum(self._blocks[:, 1:] + _BLOCK_PX // 2, self._sizes[self._blocks[:, 0]] - 1)
        return self._gather_rays(self._blocks[:, :1], centres[:, :1], centres[:, 1:])

    def select_blocks(self, mask: Bool[Tensor, " blocks"]) -> int:
        """Sample only these of `cast_block_centres`, unless there are none. Returns the remaining pixel count."""
        self._blocks = self._blocks[mask] if mask.any() else self._blocks
        return len(self._blocks) * _BLOCK_PX**2

    def sample_rays(self, ray_count: int, patch_px: int = 1) -> PixelRays:
        """About `ray_count` random rays, in consecutive square patches of `patch_px` a side."""
        patch_count = max(ray_count // patch_px**2, 1)
        uniforms = torch.rand((patch_count, 3), dtype=torch.float64, device=self.device)
        # Stratified over the blocks, so that a batch covers the ground evenly.
        strata = (torch.arange(patch_count, device=self.device) + uniforms[:, 0]) * (len(self._blocks) / patch_count)
        camera_indices, corners = self._blocks[strata.long().clamp(max=len(self._blocks) - 1)].split([1, 2], 1)
        # A photo's last block extends to its border.
        remainder = self._sizes[camera_indices[:, 0]] - patch_px + 1 - corners
        extent = torch.where(remainder < 1.5 * _BLOCK_PX - patch_px + 1, remainder, _BLOCK_PX)
        top, left = (corners + (uniforms[:, 1:] * extent).long()).split(1, 1)
        offsets = torch.arange(patch_px**2, device=self.device)
        return self._gather_rays(camera_indices, top + offsets // patch_px, left + offsets % patch_px)

    def _make_pixel_grid(self, camera_index: int, stride: int) -> tuple[Tensor, ...]:
        """The camera index [1, 1], and the row and the column of the central pixel of each square of `stride`."""
        lens = self.store.lenses[camera_index]
        axes = [torch.arange(size // stride, device=self.device) for size in (lens.height, lens.width)]
        grid = torch.meshgrid(*(axis * stride + stride // 2 for axis in axes), indexing="ij")
        return torch.tensor([[camera_index]], device=self.device), *grid

    def cast_photo_rays(self, camera_index: int) -> PixelRays:
        """Every pixel, in row-major order."""
        camera_indices, rows, columns = self._make_pixel_grid(camera_index, 1)
        return self._gather_rays(camera_indices, rows.reshape(1, -1), columns.reshape(1, -1))

    def cast_near_blocks(self, camera_index: int, stride: int, chunk_size: int) -> Iterator[tuple[Tensor, PixelRays]]:
        """Chunks of the squares of `stride` in or beside the selected blocks: their row-major indices, and rays."""
        lens, blocks = self.store.lenses[camera_index], self._blocks[self._blocks[:, 0] == camera_index] // _BLOCK_PX
        mask = torch.zeros(1, lens.height // _BLOCK_PX + 1, lens.width // _BLOCK_PX + 1, device=self.device)
        mask[0, blocks[:, 1], blocks[:, 2]] = 1
        camera_indices, rows, columns = self._make_pixel_grid(camera_index, stride)
        is_near = (torch.max_pool2d(mask, 3, 1, 1)[0] > 0)[rows[:, 0] // _BLOCK_PX][:, columns[0] // _BLOCK_PX]
        for indices in is_near.flatten().nonzero()[:, 0].split(chunk_size) if is_near.any() else ():
            yield indices, self._gather_rays(camera_indices, rows.take(indices)[None], columns.take(indices)[None])
