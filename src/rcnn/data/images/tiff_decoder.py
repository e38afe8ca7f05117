"""Decoding of TIFF files: deep samples, spectral bands, no-data values, pages and overviews."""

import io
import math
import re
from collections.abc import Sequence
from typing import Any, BinaryIO, cast

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from rcnn.data.images.pillow_decoder import LARGE_IMAGE_PIXELS, PillowDecoder, build_rgb_image, compute_reduced_size
from rcnn.data.images.samples import RawImage, convert_to_8_bits, is_transparency
from rcnn.data.limits import MAX_IMAGE_PIXELS
from rcnn.errors import RcnnError
from rcnn.structures.intensity import IntensityMapping

MAX_PAGE_BYTES = 16 * MAX_IMAGE_PIXELS  # four float32 bands at the pixel limit
SAMPLED_PIXELS = 2**23  # of a large page, for statistics and verification
OVERSAMPLING = 4  # samples kept per requested pixel and axis when a large page is subsampled, which limits aliasing


class TiffDecoder:
    """One page of an open TIFF file, with the interface of `PillowDecoder`."""

    def __init__(self, file: BinaryIO, page_index: int = 0) -> None:
        self.file = file
        file.seek(0)
        self.tiff = tifffile.TiffFile(file, name="image.tif")  # some suffixes select vendor-specific parsing
        self.ifd_index = self._list_page_ifds()[page_index] if page_index else 0
        self.page = cast(Any, self.tiff.pages.get(self.ifd_index))
        width, height = int(self.page.imagewidth), int(self.page.imagelength)
        self.pixel_count = width * height
        if not self.pixel_count:
            raise ValueError("it has no pixels")
        if self.pixel_count > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        is_seekable = self.page.is_final or len(self.page.dataoffsets) > self.page.shaped[0]  # parts decode separately
        is_sampled = is_seekable and self.pixel_count > LARGE_IMAGE_PIXELS
        self.sampled_pixel_count = SAMPLED_PIXELS if is_sampled else self.pixel_count
        self.orientation = self._read_orientation()
        self.size = (height, width) if self.orientation >= 5 else (width, height)

    def count_pages(self) -> int:
        return len(self._list_page_ifds())

    def is_deep(self) -> bool:
        return self._has_direct_samples() and self.page.dtype != np.uint8

    def decode(self, scale: float, mapping: IntensityMapping | None, prefer_array: bool) -> Image.Image | np.ndarray:
        """Return the upright RGB image at `scale` or more times its size."""
        if mapping is None or self._is_ordinary():
            try:
                return PillowDecoder(self.file, self.ifd_index).decode(scale, mapping, prefer_array)
            except Exception:  # Pillow lacks some codecs and most sample layouts
                if not self._has_direct_samples():
                    raise
        page = self._select_overview(scale)
        samples = self._read_page(page)
        if samples.shape[0] * samples.shape[1] > LARGE_IMAGE_PIXELS and scale < 1:
            page_scale = scale * self.page.imagewidth / page.imagewidth
            step = max(1, min(int(1 / (OVERSAMPLING * page_scale)), *samples.shape[:2]))
            samples = samples[step // 2 :: step, step // 2 :: step]
        pixels = convert_to_8_bits(self._select_bands(samples), mapping or IntensityMapping())
        if prefer_array and self.orientation == 1 and pixels.shape[2] == 3:
            return pixels  # possibly memory-mapped; a Pillow image would be a second copy
        return build_rgb_image(pixels, self.orientation)

    def read_raw_samples(self) -> RawImage:
        """Return the samples in stored orientation. For a large page they are a subsample, in no spatial order."""
        page = self.page
        if page.is_final or self.sampled_pixel_count == self.pixel_count:
            return self._select_bands(self._read_page(page))
        self._check_page(page)
        plane_count = page.shaped[0]
        segment_count = len(page.dataoffsets) // plane_count  # strips or tiles in each plane
        sampled_count = math.ceil(segment_count * SAMPLED_PIXELS / self.pixel_count)
        indices = np.random.default_rng(0).choice(segment_count, sampled_count, replace=False).tolist()
        planes = [
            np.concatenate([self._read_segment(plane_index * segment_count + index) for index in indices])
            for plane_index in range(plane_count)
        ]
        return self._select_bands(np.concatenate(planes, axis=1)[:, None])

    def verify(self) -> list[str]:
        """Raise if the page is damaged, and return notes on unused content. A large page is decompressed in part."""
        notes = []
        if (page_count := self.count_pages()) > 1:
            notes.append(f"has {page_count} pages; only the first is used")
        if self._is_ordinary():
            self.decode(1, IntensityMapping(), prefer_array=False)
            return notes
        image = self.read_raw_samples()
        band_count = self.page.samplesperpixel
        alpha_index = self._find_alpha_index()
        if alpha_index is not None and image.alpha is None:
            notes.append(f"band {alpha_index + 1} is tagged as alpha but is mostly not opaque, so it is ignored")
        elif band_count - (alpha_index is not None) > 3:
            notes.append(f"has {band_count} bands; bands 1, 2 and 3 are used as red, green and blue")
        return notes

    def _list_page_ifds(self) -> Sequence[int]:
        """Return the indices of the image file directories (IFDs) that are not overviews, thumbnails or masks."""
        if self.tiff.pages.first.is_svs:  # slide scans do not flag their overviews
            return [0]
        ifd_count = len(self.tiff.pages)

        def is_page(index: int) -> bool:
            page: Any = self.tiff.pages.get(index)
            return index == 0 or not (page.is_reduced or page.is_mask)

        # Parsing every IFD of a long stack for each of its pages would take quadratic time.
        if ifd_count > 2 and is_page(1) and is_page(ifd_count - 1):
            return range(ifd_count)
        return [index for index in range(ifd_count) if is_page(index)]

    def _read_orientation(self) -> int:
        orientation = self.page.tags.valueof("Orientation")
        xmp = self.page.tags.valueof("XMP")
        if orientation is None and isinstance(xmp, bytes):  # the fallback that Pillow also applies
            match = re.search(rb'tiff:Orientation(?:="|>)([0-9])', xmp)
            orientation = int(match[1]) if match else None
        return int(orientation) if orientation in range(1, 9) else 1

    def _has_direct_samples(self) -> bool:
        """Return whether tifffile decodes the page to intensities, not to palette indices, inks or packed bits."""
        page = self.page
        if page.dtype is None or page.dtype.kind not in "uif" or np.max(page.bitspersample) < 8:
            return False
        if page.photometric == PHOTOMETRIC.YCBCR:
            return page.compression == COMPRESSION.JPEG
        if page.photometric == PHOTOMETRIC.MINISWHITE:  # Pillow inverts only 8-bit samples
            return page.dtype != np.uint8 or page.samplesperpixel > 1
        return page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)

    def _is_ordinary(self) -> bool:
        """Return whether Pillow is the decoder to try first."""
        if not self._has_direct_samples():
            return True
        has_extra_bands = len(self.page.extrasamples) > 0 or self.page.samplesperpixel not in (1, 3)
        return not (self.is_deep() or has_extra_bands or self.pixel_count > LARGE_IMAGE_PIXELS)

    def _select_overview(self, scale: float) -> Any:
        """Return the smallest stored resolution of the page that has `scale` or more times its size."""
        page = self.page
        if scale > 0.5 or self.count_pages() > 1:
            return page
        min_width, min_height = compute_reduced_size((page.imagewidth, page.imagelength), scale)
        candidates = [
            overview
            for overview in (*self.tiff.pages, *(page.pages or ()))
            if isinstance(overview, tifffile.TiffPage)
            and overview.imagewidth >= min_width
            and overview.imagelength >= min_height
            and (overview.dtype, overview.samplesperpixel) == (page.dtype, page.samplesperpixel)
            and not overview.is_mask
            and abs(overview.imagewidth * page.imagelength / page.imagewidth - overview.imagelength) <= 1
        ]
        return min(candidates, key=lambda overview: overview.imagewidth, default=page)

    def _check_page(self, page: Any) -> None:
        if page.nbytes > MAX_PAGE_BYTES:
            raise RcnnError(f"has {page.nbytes:,} bytes of samples, more than the limit of {MAX_PAGE_BYTES:,}")
        end_offsets = (offset + count for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True))
        if max(end_offsets) > self.tiff.filehandle.size:
            raise ValueError("the file is truncated")

    def _read_page(self, page: Any) -> np.ndarray:
        """Return (H, W, C) samples. A large uncompressed page is memory-mapped, so a subsample reads only its rows."""
        self._check_page(page)
        if page.is_final and self.pixel_count > LARGE_IMAGE_PIXELS and not isinstance(self.file, io.BytesIO):
            dtype = page.dtype.newbyteorder(self.tiff.byteorder)
            samples = np.asarray(np.memmap(self.file, dtype, "r", page.dataoffsets[0], page.shaped))
        else:
            samples = page.asarray(squeeze=False)
        # The axes are (planar bands, depth, H, W, interleaved bands), and one of the band axes has length 1.
        return samples[0, 0] if len(samples) == 1 else np.moveaxis(samples[:, 0, :, :, 0], 0, -1)

    def _read_segment(self, index: int) -> np.ndarray:
        """Return the (N, C) samples of one strip or tile, without the padding beyond the image."""
        page = self.page
        self.file.seek(page.dataoffsets[index])
        data = self.file.read(page.databytecounts[index]) or None
        samples, (_, _, top, left, _), shape = page.decode(data, index, jpegtables=page.jpegtables)
        if samples is None:  # an omitted tile of a sparse file
            samples = np.full(shape, page.nodata, page.dtype)
        return samples[0, : page.imagelength - top, : page.imagewidth - left].reshape(-1, shape[-1])

    def _find_alpha_index(self) -> int | None:
        page = self.page
        if page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4 and not page.extrasamples:
            return 3  # as OpenCV writes RGBA
        for index, extra_sample in enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples)):
            if extra_sample != EXTRASAMPLE.UNSPECIFIED:
                return index
        return None

    def _select_bands(self, samples: np.ndarray) -> RawImage:
        """Keep up to three bands of (H, W, C) `samples`, and the alpha band if it holds transparency."""
        no_data_value = self._read_no_data_value()
        alpha_index = self._find_alpha_index()
        if alpha_index is None:
            return RawImage(samples[..., :3], no_data_value=no_data_value)
        alpha = samples[..., alpha_index]
        return RawImage(
            samples[..., : min(alpha_index, 3)],
            alpha if is_transparency(alpha) else None,
            is_premultiplied=EXTRASAMPLE.ASSOCALPHA in self.page.extrasamples,
            no_data_value=no_data_value,
        )

    def _read_no_data_value(self) -> float | None:
        # `page.nodata` is 0 both when the tag is absent and when its value does not fit the sample type.
        try:
            return float(self.page.tags.valueof("GDAL_NODATA", "").replace(",", "."))
        except ValueError:
            return None
