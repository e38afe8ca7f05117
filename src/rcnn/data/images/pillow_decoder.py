"""Decoding through Pillow, and through imagecodecs where Pillow would drop bits or is slower."""

import math
import os
import struct
from contextlib import nullcontext, suppress
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from rcnn.data.images.library_scopes import override_pillow_pixel_limit
from rcnn.data.images.samples import RawImage, convert_to_8_bits, scale_by_own_maximum, split_alpha
from rcnn.data.limits import MAX_IMAGE_PIXELS
from rcnn.errors import require_extra
from rcnn.structures.intensity import IntensityMapping

LARGE_IMAGE_PIXELS = 2**26  # larger images are never copied or prefetched, since two might not fit in memory

_HEIF_BRANDS = frozenset({b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1"})
_JPEG_FORMATS = ("JPEG", "MPO")
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG2000_START_MARKERS = b"\xff\x4f\xff\x51"  # SOC and SIZ
_JPEG2000_DEPTH_OFFSET = 42  # from SOC to Ssiz: the first component's sign bit, and its bit depth minus 1
_JPEG2000_MAX_HEADER_BYTES = 2**18
_PNG_DEPTH_OFFSET = 24
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class PillowDecoder:
    """An open image file. The constructor reads only the header, and the pixels can be decoded once."""

    def __init__(self, file: BinaryIO, frame_index: int = 0) -> None:
        self.file = file
        try:
            self.image = _open_frame(file, frame_index)
        except Image.DecompressionBombError:
            with override_pillow_pixel_limit():
                self.image = _open_frame(file, frame_index)
        self.pixel_count = self.image.width * self.image.height
        self.sampled_pixel_count = self.pixel_count  # the number that `read_raw_samples` decodes
        if self.pixel_count > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        self.orientation = _read_orientation(self.image)
        is_transposed = self.orientation >= 5 and self.image.format != "TIFF"  # Pillow gives a TIFF's upright size
        self.size = self.image.size[::-1] if is_transposed else self.image.size

    def count_pages(self) -> int:
        return 1

    def is_deep(self) -> bool:
        """Return whether the samples have over 8 bits. Pillow's mode shows this only for gray images."""
        match self.image.format:
            case "PNG":
                return self._read_bytes(_PNG_DEPTH_OFFSET, 1) == bytes([16])
            case "JPEG2000":
                header = self._read_bytes(0, _JPEG2000_MAX_HEADER_BYTES)
                if (start := header.find(_JPEG2000_START_MARKERS)) >= 0:
                    return header[start + _JPEG2000_DEPTH_OFFSET] >= 8
            case "PPM" if self.image.tile[0].codec_name == "ppm":  # binary, with a maximum that is not Pillow's own
                return self.image.tile[0].args[-1] > 255  # type: ignore[index, operator]
        return _has_deep_mode(self.image)

    def decode(self, scale: float, mapping: IntensityMapping | None, prefer_array: bool) -> Image.Image | np.ndarray:
        """Return the upright RGB image at `scale` or more times its size: as (H, W, 3) uint8 only if `prefer_array`."""
        if mapping is not None and self.is_deep():
            return build_rgb_image(convert_to_8_bits(self.read_raw_samples(), mapping), self.orientation)
        if scale < 1:
            self.image.draft(None, compute_reduced_size(self.image.size, scale))
        if prefer_array and (pixels := self._decode_plain_jpeg()) is not None:
            return pixels
        self._load_pixels()
        image: Image.Image = self.image
        is_large_png = image.format == "PNG" and self.pixel_count > LARGE_IMAGE_PIXELS
        if is_large_png and scale <= 0.5 and mapping is not None and image.mode in ("L", "LA", "RGB", "RGBA"):
            # PNG has no reduced decoding, but resizing first avoids the conversion's full-size copies.
            image = image.resize(compute_reduced_size(image.size, scale), Image.Resampling.BILINEAR, reducing_gap=2)
        return convert_to_upright_rgb(image, mapping, self.orientation)

    def read_raw_samples(self) -> RawImage:
        """Return the samples of a deep image, in stored orientation."""
        import imagecodecs

        match self.image.format:
            case "PNG":
                return split_alpha(imagecodecs.png_decode(self._read_bytes(0)))
            case "JPEG2000":
                return split_alpha(imagecodecs.jpeg2k_decode(self._read_bytes(0), planar=False))
            case "PPM" if self.image.tile[0].codec_name == "ppm":
                shape = (self.image.height, self.image.width, len(self.image.getbands()))
                data = self._read_bytes(self.image.tile[0].offset)
                return RawImage(np.frombuffer(data, ">u2", math.prod(shape)).reshape(shape))
        return split_alpha(np.asarray(self.image))

    def verify(self) -> list[str]:
        """Raise if the file is damaged, and return notes on unused content. A large JPEG or PNG is not decompressed."""
        is_large = self.pixel_count > LARGE_IMAGE_PIXELS
        is_animated = self.image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(self.image, "is_animated", False)
        if is_large and self.image.format == "PNG":
            self.image.verify()  # compares the checksum of each chunk
        elif not (is_large and self._is_complete_jpeg()):
            self.image.draft("L", (1, 1))
            self._load_pixels()
        return ["is an animation; only its first frame is used"] if is_animated else []

    def _load_pixels(self) -> None:
        # Pillow checks its pixel limit again while it decodes these formats: half of the limit for AVIF.
        host_limit = Image.MAX_IMAGE_PIXELS or math.inf
        is_refused = self.image.format in ("AVIF", "TIFF") and self.pixel_count > host_limit / 2
        with override_pillow_pixel_limit() if is_refused else nullcontext():
            self.image.load()

    def _decode_plain_jpeg(self) -> np.ndarray | None:
        """Decode straight into an array, without the GIL. Both libraries use libjpeg-turbo, so the pixels are equal."""
        is_full_size = self.image.size == self.size
        if self.orientation != 1 or not is_full_size or self.image.mode == "CMYK":
            return None
        if not self._is_complete_jpeg():  # imagecodecs would pad a truncated file with gray
            return None
        with suppress(ImportError, RuntimeError):  # the caller then uses Pillow. `Jpeg8Error` is a `RuntimeError`.
            import imagecodecs

            return imagecodecs.jpeg8_decode(self._read_bytes(0), outcolorspace="RGB")
        return None

    def _is_complete_jpeg(self) -> bool:
        if self.image.format not in _JPEG_FORMATS:
            return False
        self.file.seek(-len(_JPEG_END_MARKER), os.SEEK_END)
        return self.file.read() == _JPEG_END_MARKER

    def _read_bytes(self, offset: int, byte_count: int = -1) -> bytes:
        self.file.seek(offset)
        return self.file.read(byte_count)


def compute_reduced_size(size: tuple[int, int], scale: float) -> tuple[int, int]:
    return max(1, math.ceil(size[0] * scale)), max(1, math.ceil(size[1] * scale))


def convert_to_upright_rgb(
    image: Image.Image, mapping: IntensityMapping | None, orientation: int | None = None
) -> Image.Image:
    """Return `image` itself if it is upright RGB already. By default, `orientation` is read from its metadata."""
    if image.format == "TIFF":  # Pillow applies a TIFF's orientation while decoding
        orientation = 1
    orientation = orientation or _read_orientation(image)
    image.load()
    if _has_deep_mode(image):
        samples = np.asarray(image)
        if mapping is not None:
            return build_rgb_image(convert_to_8_bits(split_alpha(samples), mapping), orientation)
        image = Image.fromarray(scale_by_own_maximum(samples))
    if image.has_transparency_data:  # composited over white, as labeling tools display it
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return _apply_orientation(image, orientation)


def build_rgb_image(pixels: np.ndarray, orientation: int = 1) -> Image.Image:
    """Return the upright RGB image of (H, W, 1) or (H, W, 3) uint8 `pixels`."""
    if pixels.shape[2] == 1:
        return _apply_orientation(Image.fromarray(pixels[..., 0]), orientation).convert("RGB")
    return _apply_orientation(Image.fromarray(pixels), orientation)


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    if orientation == 1:
        return image
    upright_image = image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
    upright_image.info = {}  # otherwise a second read would apply the orientation again
    return upright_image


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation from 1 to 8, or 1 if it is absent or invalid."""
    try:
        # The base class's method reads only the header, whereas PNG's override decodes all pixels first.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error):
        return 1
    return orientation if isinstance(orientation, int) and orientation in _TRANSPOSE_BY_ORIENTATION else 1


def _has_deep_mode(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _open_frame(file: BinaryIO, frame_index: int) -> ImageFile.ImageFile:
    try:
        # Given a path instead of a file, Pillow memory-maps some TIFFs and then applies their orientation incorrectly.
        image = Image.open(file)
    except UnidentifiedImageError:
        file.seek(4)
        if file.read(4) != b"ftyp" or file.read(4) not in _HEIF_BRANDS:
            raise
        with require_extra("heic"):
            from pi_heif import HeifImageFile
        file.seek(0)
        return HeifImageFile(file)  # `register_heif_opener` would change the host's `Image.open`
    if image.format == "EPS":  # decoding it would run Ghostscript
        raise UnidentifiedImageError
    if frame_index:
        image.seek(frame_index)
    return image
