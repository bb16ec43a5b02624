"""All the pixels of a prepared survey in one flat array, four bytes each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from water_core.arrays import Array, Float64
from water_core.camera import Camera
from water_core.lens import Lens, gather_lenses
from water_core.photo_reader import PhotoReader, count_decoding_threads
from water_core.progress import map_in_threads
from water_core.survey import Photo, Survey
from water_core.water import Water

NO_DATA, LAND, WATER = 0, 1, 2
"""A pixel's fourth byte. A `WATER` ray refracts if it reaches the surface; without a mask all pixels are `WATER`."""


def mark_media(image: NDArray[np.uint8], photo: Photo, lens: Lens, reader: PhotoReader) -> None:
    """Replace the alpha of the photo's window, [height, width, 4], by the medium. `lens` is the whole photo's."""
    media = (image[..., 3] == 255).view(np.uint8)
    media *= LAND + reader.read_mask(photo.mask, lens, photo.window).astype(np.uint8) if photo.mask else np.uint8(WATER)
    if photo.rejected:
        media *= ~reader.read_mask(photo.rejected, lens, photo.window)
    image[..., 3] = media


def subsample_image(image: NDArray[np.uint8], factor: int) -> NDArray[np.uint8]:
    """The centre pixel of each complete `factor` x `factor` block."""
    return image[factor // 2 :: factor, factor // 2 :: factor][: len(image) // factor, : image.shape[1] // factor]


@dataclass(frozen=True)
class PhotoStore:
    pixels: NDArray[np.uint8]
    """sRGB and medium, [pixels, 4]: photo by photo, in row-major order."""
    pixel_offsets: NDArray[np.int64]
    """Each photo's first pixel, then the total: [photos + 1]."""
    lenses: tuple[Lens, ...]
    """One for each photo."""
    local_from_cameras: Float64
    """[photos, 4, 4]"""
    photo_indices: tuple[int, ...]
    """Each photo's index into `Survey.photos`."""

    @classmethod
    def allocate_pixels(cls, lenses: Sequence[Lens], poses: Float64, photo_indices: Sequence[int]) -> Self:
        offsets = np.cumsum([0, *(lens.width * lens.height for lens in lenses)])
        return cls(np.empty((offsets[-1], 4), np.uint8), offsets, tuple(lenses), poses, tuple(photo_indices))

    @classmethod
    def from_survey(cls, survey: Survey, reader: PhotoReader, photo_indices: Sequence[int] | None = None) -> Self:
        photo_indices = range(len(survey.photos)) if photo_indices is None else photo_indices
        photos = [survey.photos[index] for index in photo_indices]
        poses = np.stack([photo.local_from_camera for photo in photos])
        store = cls.allocate_pixels(list(map(survey.get_lens, photos)), poses, photo_indices)

        def read_photo(index: int) -> None:
            photo, image = photos[index], store.get_image(index)
            assert photo.image is not None
            image[:] = reader.read_image(photo.image, survey.lenses[photo.lens_index], photo.window)
            mark_media(image, photo, survey.lenses[photo.lens_index], reader)

        list(map_in_threads(read_photo, range(len(photos)), max_workers=count_decoding_threads(survey)))
        return store

    def __len__(self) -> int:
        return len(self.lenses)

    def get_image(self, index: int) -> NDArray[np.uint8]:
        """A view of one photo, [height, width, 4]."""
        start, end = self.pixel_offsets[index : index + 2]
        return self.pixels[start:end].reshape(self.lenses[index].height, self.lenses[index].width, 4)

    @cached_property
    def _lens_indices(self) -> NDArray[np.int64]:
        """For each photo, the last photo with an equal lens."""
        indices = {lens: index for index, lens in enumerate(self.lenses)}
        return np.array([indices[lens] for lens in self.lenses])

    def get_camera(self, index: Array, water: Water | None = None) -> Camera:
        """The camera of one photo, or a batch for an array of indices."""
        photo_index = np.take(self.photo_indices, index) if np.ndim(index) else self.photo_indices[index]
        lens = gather_lenses(self.lenses, self._lens_indices[index])
        return Camera.from_pose(lens, self.local_from_cameras[index], water, photo_index)
