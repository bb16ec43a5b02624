"""Array types shared by every package."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = Any
"""A NumPy array, a torch tensor or a scalar. A function returns the kind that it is given."""
type Vector = tuple[Array, Array, Array]
"""The x, y and z components, each [...]. Arithmetic on components runs unchanged in NumPy, torch and numba."""

# Plain assignments, because msgspec resolves these in stored records.
Float64 = NDArray[np.float64]
Float32 = NDArray[np.float32]


def is_all_true(mask: Array) -> bool:
    return mask if isinstance(mask, bool) else bool(mask.all())
