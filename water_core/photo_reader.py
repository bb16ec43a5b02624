"""How the stages below the file adapters obtain pixels without knowing an image format."""

from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from water_core.lens import Lens, Window
from water_core.survey import Survey

_MAX_DECODED_PIXELS = 100e6  # About 1.5 GB while decoding.


class PhotoReader(Protocol):
    """`lens` is that of the whole photo, and `window` the part to return. `data_adapters.photos.images` is one."""

    def read_image(
        self, path: Path, lens: Lens, window: Window | None = None, downscale_factor: float = 1
    ) -> NDArray[np.uint8]:
        """sRGB and alpha, [height, width, 4]; alpha 0 marks no data or no ray. Only a whole photo is downscaled."""

    def read_mask(self, path: Path, lens: Lens, window: Window | None = None) -> NDArray[np.bool_]:
        """[height, width]"""


def count_decoding_threads(survey: Survey) -> int:
    """The number of the survey's photos that may be decoded at once within the memory limit."""
    return max(1, int(_MAX_DECODED_PIXELS / max(lens.width * lens.height for lens in survey.lenses)))
