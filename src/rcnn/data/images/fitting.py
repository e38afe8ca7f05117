"""Fitting one `IntensityMapping` to the images of a data set."""

import random
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from rcnn.data.images.reader import open_decoder
from rcnn.data.images.samples import choose_nominal_range, extract_valid_values, measure_value_range
from rcnn.errors import RcnnError
from rcnn.storage.files import PathLike
from rcnn.structures.intensity import IntensityMapping

MAX_SAMPLED_IMAGES = 256
MAX_DECODED_PIXELS = 2**27  # sampling stops once this many are decoded
TYPICAL_QUANTILE = 0.9  # of the images' minima and maxima


def fit_intensity_mapping(paths: Sequence[PathLike]) -> IntensityMapping:
    """Return the mapping whose range spans the deep images in a seeded sample of `paths`.

    Only the headers of 8-bit images are read, and if there are no others the result is `IntensityMapping()`.
    Unreadable files are skipped: the data set's checks report them.
    """
    value_ranges = []
    decoded_pixel_count = 0
    is_float = False
    for index in random.Random(0).sample(range(len(paths)), min(len(paths), MAX_SAMPLED_IMAGES)):
        with suppress(RcnnError), open_decoder(paths[index]) as decoder:
            if not decoder.is_deep():
                continue
            decoded_pixel_count += decoder.sampled_pixel_count
            image = decoder.read_raw_samples()
            is_float |= image.samples.dtype.kind == "f"
            if len(values := extract_valid_values(image)):
                value_ranges.append(measure_value_range(values, image.samples.shape[2]))
            del image  # before the next one is decoded
        if decoded_pixel_count >= MAX_DECODED_PIXELS:
            break
    if not value_ranges:
        return IntensityMapping()
    low, high = _merge_ranges(np.array(value_ranges))
    if low == high:
        low, high = choose_nominal_range(low, high, is_float)
    return IntensityMapping(float(low), float(high))


def _merge_ranges(value_ranges: np.ndarray) -> tuple[float, float]:
    """Return the union of the (N, 2) ranges, without bounds far outside the typical range, such as a blank frame's."""
    lows, highs = value_ranges.T
    typical_low = np.quantile(lows, 1 - TYPICAL_QUANTILE, method="lower")
    typical_high = np.quantile(highs, TYPICAL_QUANTILE, method="higher")
    margin = 2 * (typical_high - typical_low) or np.inf
    return lows[lows >= typical_low - margin].min(), highs[highs <= typical_high + margin].max()
