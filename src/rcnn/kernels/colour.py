"""The colour spaces of selective search (Uijlings et al., 2013, section 3.2), and Gaussian blur.

Each conversion takes (H, W, 3) uint8 RGB and returns (C, H, W) float32 planes in [0, 255].
"""

import numpy as np
from numpy import float32

from rcnn.kernels.jit import compile_kernel

CHROMA_GAIN = 2.5
BLUR_SIGMA = 0.8

_SRGB = np.arange(256) / 255
_SRGB_TO_LINEAR = np.where(_SRGB > 0.04045, ((_SRGB + 0.055) / 1.055) ** 2.4, _SRGB / 12.92).astype(float32)

# CIE Lab's cube root as a lookup table, which is several times faster than `cbrt`.
_XYZ = np.linspace(0, 1, 16384)
_CUBE_ROOT_TABLE = np.where(_XYZ > 0.008856, np.cbrt(_XYZ), 7.787 * _XYZ + 16 / 116).astype(float32)
_RGB_TO_XYZ = np.array([[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]])
_RGB_TO_TABLE_INDEX = (_RGB_TO_XYZ / _RGB_TO_XYZ.sum(axis=1, keepdims=True) * (len(_XYZ) - 1)).astype(float32)

_GAUSSIAN = np.exp(-0.5 * (np.arange(-3, 4) / BLUR_SIGMA) ** 2)
_BLUR_WEIGHTS = (_GAUSSIAN / _GAUSSIAN.sum()).astype(float32)


@compile_kernel(error_model="numpy")
def convert_to_hsv(rgb: np.ndarray) -> np.ndarray:
    pixels = rgb.ravel()
    planes = np.empty((3, len(pixels) // 3), float32)
    for i in range(planes.shape[1]):
        r, g, b = float32(pixels[3 * i]), float32(pixels[3 * i + 1]), float32(pixels[3 * i + 2])
        value = max(r, g, b)
        chroma = value - min(r, g, b)
        if value == r:
            hue_numerator = g - b
        elif value == g:
            hue_numerator = b - r + float32(2) * chroma
        else:
            hue_numerator = r - g + float32(4) * chroma
        hue = hue_numerator / max(float32(6) * chroma, float32(1))
        planes[0, i] = float32(255) * (hue + float32(hue < 0))  # a negative hue wraps around
        planes[1, i] = float32(255) * chroma / max(value, float32(1))
        planes[2, i] = value
    return planes.reshape(3, rgb.shape[0], rgb.shape[1])


@compile_kernel()
def convert_to_lab(rgb: np.ndarray) -> np.ndarray:
    """a and b are multiplied by CHROMA_GAIN: in photos their range is too narrow to affect histograms and edges."""
    pixels = rgb.reshape(-1, 3)
    planes = np.empty((3, len(pixels)), float32)
    for i in range(len(pixels)):
        r, g, b = _SRGB_TO_LINEAR[pixels[i, 0]], _SRGB_TO_LINEAR[pixels[i, 1]], _SRGB_TO_LINEAR[pixels[i, 2]]
        x, y, z = _look_up_cube_root(0, r, g, b), _look_up_cube_root(1, r, g, b), _look_up_cube_root(2, r, g, b)
        planes[0, i] = float32(2.55 * 116) * y - float32(2.55 * 16)
        planes[1, i] = min(max(float32(500 * CHROMA_GAIN) * (x - y) + float32(128), float32(0)), float32(255))
        planes[2, i] = min(max(float32(200 * CHROMA_GAIN) * (y - z) + float32(128), float32(0)), float32(255))
    return planes.reshape(3, rgb.shape[0], rgb.shape[1])


@compile_kernel(inline="always")
def _look_up_cube_root(axis: int, r: float, g: float, b: float) -> float:
    """Return Lab's f(X), f(Y) or f(Z), for `axis` 0, 1 or 2, of a linear RGB colour."""
    index = _RGB_TO_TABLE_INDEX[axis, 0] * r + _RGB_TO_TABLE_INDEX[axis, 1] * g + _RGB_TO_TABLE_INDEX[axis, 2] * b
    return _CUBE_ROOT_TABLE[np.uint32(index + float32(0.5))]


def convert_to_hue(rgb: np.ndarray) -> np.ndarray:
    return convert_to_hsv(rgb)[:1]


def convert_to_intensity(rgb: np.ndarray) -> np.ndarray:
    return (rgb[..., 0] * float32(0.299) + rgb[..., 1] * float32(0.587) + rgb[..., 2] * float32(0.114))[None]


def convert_to_rgi(rgb: np.ndarray) -> np.ndarray:
    """The planes are red and green, each divided by the sum of the three channels, and intensity."""
    red, green, blue = (rgb[..., channel].astype(float32) for channel in range(3))
    scale = 255 / np.maximum(red + green + blue, 1)
    return np.stack([red * scale, green * scale, convert_to_intensity(rgb)[0]])


@compile_kernel(fastmath=True)
def blur_planes(planes: np.ndarray) -> np.ndarray:
    """Apply a separable Gaussian blur of BLUR_SIGMA to (C, H, W) float32 planes, with replicate padding."""
    channels, height, width = planes.shape
    radius = len(_BLUR_WEIGHTS) // 2
    blurred = np.empty_like(planes)
    padded_row = np.empty(width + 2 * radius, float32)
    vertical_sums = padded_row[radius:-radius]
    for c in range(channels):
        for y in range(height):
            vertical_sums[:] = 0
            for tap in range(len(_BLUR_WEIGHTS)):
                row = planes[c, min(max(y + tap - radius, 0), height - 1)]
                for x in range(width):
                    vertical_sums[x] += _BLUR_WEIGHTS[tap] * row[x]
            padded_row[:radius], padded_row[-radius:] = vertical_sums[0], vertical_sums[-1]
            for x in range(width):
                total = float32(0)
                for tap in range(len(_BLUR_WEIGHTS)):
                    total += _BLUR_WEIGHTS[tap] * padded_row[x + tap]
                blurred[c, y, x] = total
    return blurred
