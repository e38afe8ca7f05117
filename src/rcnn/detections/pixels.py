"""The pixels of a decoded image, in forms that never copy all of a huge one."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from rcnn.data.images import LARGE_IMAGE_PIXELS, crop_image

ROWS_PER_STRIP = 64  # of the downscaled image


@dataclass(frozen=True)
class PillowPixels:
    """An RGB image that is sliced like an (H, W, 3) uint8 array. Converting it whole would need 3 times its memory."""

    image: Image.Image

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.image.height, self.image.width, 3

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        top, bottom, row_step = index[0].indices(self.image.height)
        left, right, column_step = index[1].indices(self.image.width)
        return np.asarray(crop_image(self.image, (left, top, right, bottom)))[::row_step, ::column_step]


Pixels = np.ndarray | PillowPixels  # (H, W, 3) uint8 RGB


def convert_to_pixels(image: Image.Image | np.ndarray) -> Pixels:
    is_huge = isinstance(image, Image.Image) and image.width * image.height > LARGE_IMAGE_PIXELS
    return PillowPixels(image) if is_huge else np.asarray(image)  # type: ignore[arg-type]


def extract_region(pixels: Pixels, box: tuple[int, int, int, int], downscale_factor: int = 1) -> np.ndarray:
    """Return the pixels in `box` (x1, y1, x2, y2), averaged over square blocks of side `downscale_factor`."""
    left, top, right, bottom = box
    if downscale_factor == 1:
        return pixels[top:bottom, left:right]
    strip_height = ROWS_PER_STRIP * downscale_factor
    strips = (pixels[y : min(y + strip_height, bottom), left:right] for y in range(top, bottom, strip_height))
    return np.concatenate([np.asarray(Image.fromarray(strip).reduce(downscale_factor)) for strip in strips])
