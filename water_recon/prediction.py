"""A reconstructor's output for S frames. Lengths share one arbitrary unit, which differs from call to call."""

from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor


class Prediction(NamedTuple):
    """Float32, on the CPU. The h x w maps span the whole frame, so their two axes may be scaled differently."""

    world_from_cameras: Float[Tensor, "S 4 4"]
    """In OpenCV axes: x right, y down, z forward. The world is the first camera's frame."""
    intrinsics: Float[Tensor, "S 4"]
    """fx, fy, cx, cy in pixels of the depth map, with the first pixel's centre at 0.5."""
    depth: Float[Tensor, "S h w"]
    """The camera's z, not the range."""
    confidence: Float[Tensor, "S h w"]
    """Positive, and higher is better. Its scale depends on the network: use it for ranks and relative weights."""
    restored: Float[Tensor, "S 3 h w"] | None = None
    """The frames without the water, as sRGB in [0, 1]."""
    water: Float[Tensor, "S 3 3"] | None = None
    """Linear RGB rows: attenuation and backscatter per unit of range (that of `depth`), then the veiling light."""
