"""Conversion of decoded samples of any type and band count to 8 bits."""

import math
from dataclasses import dataclass

import numpy as np

from rcnn.structures.intensity import IntensityMapping

NOMINAL_MAXIMA = tuple(2**bit_count - 1 for bit_count in (8, 10, 12, 14, 16))  # sensors store these in 16-bit files
FLOAT_OVERSHOOT = 0.25  # fraction by which resampled or calibrated floats may leave their nominal range
MIN_FLOAT_8_BIT_MAXIMUM = 32  # floats that stay below this are physical units, and would be black on a scale to 255
MAX_STATISTICS_PIXELS = 2**20  # larger images are subsampled for statistics
OUTLIER_FRACTION = 1e-4  # of the pixels at each end of the range: dead and hot pixels
MIN_OUTLIER_PIXELS = 4
CONVENTIONAL_NO_DATA = (-9999, -32768)  # often not declared
MAX_VALID_MAGNITUDE = 1e30  # the extremes of float32 also mark missing data
CHUNK_PIXELS = 2**18  # bounds the float64 temporaries


@dataclass(frozen=True)
class RawImage:
    samples: np.ndarray  # (H, W, C) in the file's type, with C from 1 to 3
    alpha: np.ndarray | None = None  # (H, W)
    is_premultiplied: bool = False
    no_data_value: float | None = None


def split_alpha(samples: np.ndarray) -> RawImage:
    """Interpret (H, W) or (H, W, C) samples by their band count: gray, gray and alpha, RGB, RGBA, or spectral bands."""
    samples = np.atleast_3d(samples)
    if samples.shape[2] in (2, 4):
        return RawImage(samples[..., :-1], samples[..., -1])
    return RawImage(samples[..., :3])


def is_transparency(alpha: np.ndarray) -> bool:
    """Return whether an (H, W) band is a real alpha channel, in which most visible pixels are fully opaque.

    GDAL and other writers tag the fourth band of any image as alpha, even when it is near infrared.
    """
    alpha = _subsample(alpha)
    opaque_count = np.count_nonzero(alpha >= _get_opaque_value(alpha))
    return bool(2 * opaque_count > np.count_nonzero(alpha))


def extract_valid_values(image: RawImage) -> np.ndarray:
    """Return the (N,) float64 values of a subsample of the pixels, without transparent and no-data ones."""
    samples = _subsample(image.samples)
    if image.alpha is not None:
        samples = samples[_subsample(image.alpha) > 0]
    values = samples[~_find_no_data(samples, image.no_data_value)].astype(np.float64)
    return values[(np.abs(values) < MAX_VALID_MAGNITUDE) & ~np.isin(values, CONVENTIONAL_NO_DATA)]


def measure_value_range(values: np.ndarray, band_count: int) -> tuple[float, float]:
    """Return the minimum and maximum of the (N,) `values`, N > 0, without outliers."""
    outlier_count = max(MIN_OUTLIER_PIXELS * band_count, int(OUTLIER_FRACTION * len(values)))
    outlier_count = min(outlier_count, len(values) // 100)
    indices = [outlier_count, len(values) - 1 - outlier_count]
    low, high = np.partition(values, indices)[indices]
    if low == high:  # the outliers are the only content
        return float(values.min()), float(values.max())
    return float(low), float(high)


def choose_nominal_range(low: float, high: float, is_float: bool) -> tuple[float, float]:
    """Return the smallest conventional range that holds `low` to `high`, or that range itself if there is none."""
    maxima = (1, *NOMINAL_MAXIMA) if is_float else NOMINAL_MAXIMA
    tolerance = FLOAT_OVERSHOOT if is_float else 0
    maximum = next((maximum for maximum in maxima if high <= maximum * (1 + tolerance)), high)
    if is_float and maximum > 1 and high < MIN_FLOAT_8_BIT_MAXIMUM:
        maximum = high
    if low < -tolerance * high and low < high:  # signed data
        return low, high
    return 0, maximum


def convert_to_8_bits(image: RawImage, mapping: IntensityMapping) -> np.ndarray:
    """Return (H, W, 1) or (H, W, 3) uint8 pixels. No-data samples become black, and transparent pixels white."""
    pixels = image.samples if image.samples.dtype == np.uint8 else _apply_mapping(image, mapping)
    if pixels.shape[2] == 2:  # two bands become red and green
        pixels = np.pad(pixels, ((0, 0), (0, 0), (0, 1)))
    if image.alpha is None:
        return pixels
    opaque_value = _get_opaque_value(image.alpha)
    composite = np.empty(pixels.shape, np.uint8)
    for rows in _split_rows(pixels):
        opacity = np.nan_to_num(image.alpha[rows, :, None] / opaque_value).clip(0, 1)
        foreground = pixels[rows] if image.is_premultiplied else pixels[rows] * opacity
        composite[rows] = (foreground + 255 * (1 - opacity)).clip(0, 255).round()
    return composite


def scale_by_own_maximum(samples: np.ndarray) -> np.ndarray:
    """Return uint8 samples as models without an `IntensityMapping` were trained on them. The result must not change."""
    values = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = min(float(values.min()), 0.0), float(values.max())
    if low == 0:
        maxima = (1, *NOMINAL_MAXIMA) if samples.dtype.kind in "bf" else NOMINAL_MAXIMA
        high = next((maximum for maximum in maxima if high <= maximum), high)
    values -= low
    values *= 255 / ((high - low) or 1)
    return values.round().astype(np.uint8)


def _apply_mapping(image: RawImage, mapping: IntensityMapping) -> np.ndarray:
    samples = image.samples
    if mapping.low is not None and mapping.high is not None:
        low, high = mapping.low, mapping.high
    else:
        values = extract_valid_values(image)
        low, high = measure_value_range(values, samples.shape[2]) if len(values) else (0, 0)
        low, high = choose_nominal_range(low, high, is_float=samples.dtype.kind == "f")
    pixels = np.empty(samples.shape, np.uint8)
    for rows in _split_rows(samples):
        levels = samples[rows].astype(np.float64).clip(low, high)
        levels -= low
        levels *= 255
        levels /= high - low
        levels[_find_no_data(samples[rows], image.no_data_value)] = 0
        pixels[rows] = levels.round()
    return pixels


def _find_no_data(samples: np.ndarray, no_data_value: float | None) -> np.ndarray:
    is_no_data = ~np.isfinite(samples)
    if no_data_value is not None:
        is_no_data |= samples == no_data_value
    return is_no_data


def _get_opaque_value(alpha: np.ndarray) -> int:
    if alpha.max() == 255:  # 8-bit masks also accompany deep samples
        return 255
    return 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max


def _subsample(array: np.ndarray) -> np.ndarray:
    step = math.ceil(math.sqrt(array.shape[0] * array.shape[1] / MAX_STATISTICS_PIXELS))
    return array[::step, ::step]


def _split_rows(array: np.ndarray) -> list[slice]:
    row_count = math.ceil(CHUNK_PIXELS / array.shape[1])
    return [slice(start, start + row_count) for start in range(0, len(array), row_count)]
