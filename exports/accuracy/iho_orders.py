"""The vertical limits of IHO S-44. Each is only one of its order's conditions."""

import numpy as np

from water_core.arrays import Array

ORDERS = {"Exclusive": (0.15, 0.0075), "Special": (0.25, 0.0075), "1a and 1b": (0.5, 0.013), "2": (1.0, 0.023)}
"""a in metres and b: the limit at 95 % is sqrt(a² + (b · depth)²)."""


def compute_order_fractions(errors_m: Array, depths_m: Array) -> dict[str, float]:
    """The fraction of `errors_m` within each order's limit. Empty if `errors_m` is."""
    masks = {name: np.abs(errors_m) <= np.hypot(a_m, b * depths_m.clip(0)) for name, (a_m, b) in ORDERS.items()}
    return {name: float(mask.mean()) for name, mask in masks.items() if len(mask)}
