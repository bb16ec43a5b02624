"""The encodings of the deliverables that only splats have: the photos without the water, and the Gaussians."""

import io
from pathlib import Path

import numpy as np
import torch
from nerfstudio.models.splatfacto import RGB2SH
from PIL import Image
from plyfile import PlyData, PlyElement

from water_core.arrays import Array
from water_splat.gaussians import Gaussians
from water_splat.layers import Layers, restore_photo

_PLY_PROPERTIES = "x y z nx ny nz f_dc_0 f_dc_1 f_dc_2 opacity scale_0 scale_1 scale_2 rot_0 rot_1 rot_2 rot_3"


def encode_restored_jpeg(pixels: Array, layers: Layers) -> bytes:
    """`pixels` are a photo from a `PhotoStore`."""
    restored = restore_photo(torch.from_numpy(pixels[..., :3]).to(layers.light.device) / 255, layers)
    image = Image.fromarray((255 * restored).round().byte().cpu().contiguous().numpy())
    image.save(buffer := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return buffer.getvalue()


@torch.no_grad()
def write_splat_ply(gaussians: Gaussians, path: Path) -> None:
    """In the layout of Kerbl et al. (2023), which splat viewers read; in the local frame, without the water."""
    harmonics, quats = RGB2SH(gaussians.compute_srgb()), torch.nn.functional.normalize(gaussians.quats, dim=0)
    parts = gaussians.means, gaussians.compute_axes()[2], harmonics, gaussians.opacities, gaussians.scales, quats
    vertices = np.rec.fromarrays(torch.cat(parts).cpu().numpy(), [(name, "f4") for name in _PLY_PROPERTIES.split()])
    PlyData([PlyElement.describe(vertices, "vertex")], comments=["Vertical Axis: z"]).write(path)
