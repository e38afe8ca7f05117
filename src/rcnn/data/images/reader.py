"""Reading the pixels, size or integrity of any image source."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from PIL import Image

from rcnn.data.images.library_scopes import suppress_decoder_messages
from rcnn.data.images.pillow_decoder import LARGE_IMAGE_PIXELS, PillowDecoder, build_rgb_image, convert_to_upright_rgb
from rcnn.data.images.samples import convert_to_8_bits, is_transparency, scale_by_own_maximum, split_alpha
from rcnn.data.images.sources import EncodedSource, ImageSource, open_source, report_read_errors
from rcnn.errors import RcnnError
from rcnn.structures.intensity import IntensityMapping

if TYPE_CHECKING:
    from rcnn.data.images.tiff_decoder import TiffDecoder

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def read_image(
    source: ImageSource, intensity_mapping: IntensityMapping | None = None, page_index: int = 0
) -> Image.Image:
    """Return `source` as an upright RGB image. An array is (H, W) or (H, W, C).

    `intensity_mapping` is the model's. `None` reproduces the input of models that were saved without one; for display
    without a model, pass `fit_intensity_mapping(paths)` or `IntensityMapping()`.
    """
    if isinstance(source, np.ndarray):
        return _convert_array(source, intensity_mapping)
    if isinstance(source, Image.Image):
        return _convert_pillow_image(source, intensity_mapping)
    return _decode_image(source, 1, intensity_mapping, page_index)


def read_reduced_image(
    source: ImageSource, scale: float, intensity_mapping: IntensityMapping | None = None
) -> Image.Image:
    """As `read_image`, but smaller where that is faster: between `scale` and 1 times the full size."""
    if isinstance(source, np.ndarray | Image.Image):
        return read_image(source, intensity_mapping)
    return _decode_image(source, scale, intensity_mapping, 0)


def read_image_array(
    source: ImageSource, intensity_mapping: IntensityMapping | None = None, scale: float = 1.0, page_index: int = 0
) -> np.ndarray:
    """Return the pixels of `read_reduced_image` as a new (H, W, 3) uint8 array, by the fastest decoder."""
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] == (3,) and source.size:
        return source.copy()
    if isinstance(source, np.ndarray | Image.Image):
        return np.array(read_image(source, intensity_mapping))
    with open_decoder(source, page_index) as decoder:
        decoded = decoder.decode(scale, intensity_mapping, prefer_array=True)
        return np.require(decoded, requirements=("C", "W")) if isinstance(decoded, np.ndarray) else np.array(decoded)


def read_image_size(source: EncodedSource) -> tuple[int, int]:
    """Return the upright width and height, without decoding pixels."""
    return read_image_header(source)[:2]


def read_image_header(source: EncodedSource) -> tuple[int, int, int]:
    """Return the upright width, the upright height and the EXIF orientation (1 to 8)."""
    with open_decoder(source) as decoder:
        return *decoder.size, decoder.orientation


def count_image_pages(source: EncodedSource) -> int:
    """Return the number of valid values of `page_index`: more than 1 only for a multi-page TIFF."""
    with open_decoder(source) as decoder:
        return decoder.count_pages()


def verify_image(source: EncodedSource) -> tuple[str, ...]:
    """Raise `RcnnError` if the file is damaged, at the lowest cost that its format allows.

    Returns a note for each part of the file that training does not use, such as further bands or pages.
    """
    with open_decoder(source) as decoder:
        return tuple(decoder.verify())


def crop_image(image: Image.Image, box: Sequence[int]) -> Image.Image:
    """Return `image.crop(box)` for an RGB image, without the check against Pillow's pixel limit."""
    left, top, right, bottom = box
    crop = Image.new(image.mode, (right - left, bottom - top))
    crop.paste(image, (-left, -top))
    return crop


@contextmanager
def open_decoder(source: EncodedSource, page_index: int = 0) -> Iterator["PillowDecoder | TiffDecoder"]:
    """Yield the decoder for the content of `source`. Errors inside the block become an `RcnnError` that names it."""
    with report_read_errors(source), suppress_decoder_messages(), open_source(source) as file:
        yield _create_decoder(file, page_index)


def _create_decoder(file: BinaryIO, page_index: int) -> "PillowDecoder | TiffDecoder":
    if file.read(4) in _TIFF_SIGNATURES:
        from rcnn.data.images.tiff_decoder import TiffDecoder

        with suppress(Exception):  # Pillow accepts some malformed headers that tifffile rejects
            return TiffDecoder(file, page_index)
    if page_index:
        raise RcnnError(f"has no readable page with index {page_index}")
    return PillowDecoder(file)


def _decode_image(
    source: EncodedSource, scale: float, mapping: IntensityMapping | None, page_index: int
) -> Image.Image:
    with open_decoder(source, page_index) as decoder:
        image = decoder.decode(scale, mapping, prefer_array=False)
    assert isinstance(image, Image.Image)
    return image


def _convert_pillow_image(image: Image.Image, mapping: IntensityMapping | None) -> Image.Image:
    with report_read_errors(image), suppress_decoder_messages():
        if 0 in image.size:
            raise ValueError("it has no pixels")
        rgb_image = convert_to_upright_rgb(image, mapping)
    if rgb_image is image and image.width * image.height <= LARGE_IMAGE_PIXELS:
        return image.copy()  # results refer to it, and the caller may change or close the original
    return rgb_image


def _convert_array(array: np.ndarray, mapping: IntensityMapping | None) -> Image.Image:
    # More bands than rows or columns indicates a channels-first array.
    is_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= max(4, min(array.shape[:2]) - 1))
    if not is_image_shape or not array.size or array.dtype.kind not in "buif":
        raise RcnnError(
            f"an image array must be numeric with shape (height, width, 3), not {array.dtype} {array.shape}"
        )
    samples = np.atleast_3d(array)
    if samples.shape[2] > 4:
        samples = samples[..., :3]
    if samples.dtype != np.uint8:
        if mapping is not None and samples.dtype != bool:
            image = split_alpha(samples)
            if image.alpha is not None and not is_transparency(image.alpha):
                image = replace(image, alpha=None)
            return build_rgb_image(convert_to_8_bits(image, mapping))
        samples = scale_by_own_maximum(samples)
    return convert_to_upright_rgb(Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples), mapping)
