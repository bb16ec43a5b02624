"""The intersection of kinked rays with an axis-aligned box."""

import torch
from torch import Tensor

from water_core.refraction import NO_INTERSECTION, KinkedRays

type RayLimits = tuple[Tensor, Tensor]
"""The near and the far distance along each ray, [rays, 1]."""


def _intersect_slabs(origins: Tensor, directions: Tensor, box: Tensor) -> RayLimits:
    inverse = 1 / torch.where(directions == 0, 1e-12, directions)
    low, high = (box[0] - origins) * inverse, (box[1] - origins) * inverse
    (x0, y0, z0), (x1, y1, z1) = torch.minimum(low, high).split(1, -1), torch.maximum(low, high).split(1, -1)
    return x0.maximum(y0).maximum(z0).clamp(min=0), x1.minimum(y1).minimum(z1)


def intersect_box(rays: KinkedRays, box: Tensor, limits: RayLimits | None = None) -> RayLimits:
    """Where each ray first enters and last leaves `box` [2, 3], within `limits`; both 0 if it misses."""
    origins, air_directions, water_directions, surface_distance = rays
    air_near, air_far = _intersect_slabs(origins, air_directions, box)
    air_far = air_far.minimum(surface_distance)
    water_near, water_far = _intersect_slabs(origins + surface_distance * air_directions, water_directions, box)
    hits_in_air, hits_in_water = air_near < air_far, (water_near < water_far) & (surface_distance < NO_INTERSECTION)
    near = torch.where(hits_in_air, air_near, (surface_distance + water_near) * hits_in_water)
    far = torch.where(hits_in_water, surface_distance + water_far, air_far * hits_in_air)
    return (near, far) if limits is None else (limits[0].clamp(near, far), limits[1].clamp(near, far))
