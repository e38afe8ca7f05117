"""The pixel warp of training augmentation.

A tile is a row of float32 values:

    0-3    x1, y1, x2, y2   the output pixels that it covers
    4-9    a 2 x 3 affine matrix from output coordinates to source coordinates
    10     samples per axis and output pixel; more than 1 antialiases a reduction
    11-13  the colour transform: gain of the channel, gain of the luma, offset
    14     the tile's weight, below 1 under mixup
"""

import numpy as np

from rcnn.kernels.jit import compile_kernel

TILE_COLUMN_COUNT = 15
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
f32 = np.float32


@compile_kernel(fastmath=True, error_model="numpy")
def add_warped_tile(crop: np.ndarray, image: np.ndarray, tile: np.ndarray, fill: np.ndarray) -> None:
    """Add `weight * (colour - fill)` to the tile's pixels of `crop` (H, W, 3). `image` (h, w, 3) is uint8."""
    height, width = image.shape[:2]
    pixels = image.reshape(-1)
    count = int(tile[10])
    step = f32(1 / count)
    max_x, max_y = f32(width - 1), f32(height - 1)
    gain, luma_gain, offset, weight = tile[11] * step * step, tile[12] * step * step, tile[13], tile[14]
    for y in range(int(tile[1]), min(int(tile[3]), crop.shape[0])):
        for x in range(int(tile[0]), min(int(tile[2]), crop.shape[1])):
            red = green = blue = f32(0)
            for sample_row in range(count):
                sample_y = f32(y) + (f32(sample_row) + f32(0.5)) * step
                for sample_column in range(count):
                    sample_x = f32(x) + (f32(sample_column) + f32(0.5)) * step
                    source_x = tile[4] * sample_x + tile[5] * sample_y + tile[6] - f32(0.5)
                    source_y = tile[7] * sample_x + tile[8] * sample_y + tile[9] - f32(0.5)
                    source_x, source_y = min(max(source_x, f32(0)), max_x), min(max(source_y, f32(0)), max_y)
                    x0, y0 = int(source_x), int(source_y)
                    right, below = source_x - f32(x0), source_y - f32(y0)
                    x1, y1 = min(x0 + 1, width - 1), min(y0 + 1, height - 1)
                    for cell, cell_weight in (
                        (y0 * width + x0, (f32(1) - below) * (f32(1) - right)),
                        (y0 * width + x1, (f32(1) - below) * right),
                        (y1 * width + x0, below * (f32(1) - right)),
                        (y1 * width + x1, below * right),
                    ):
                        # Unsigned indices avoid numba's check for negative ones.
                        red += cell_weight * f32(pixels[np.uint64(3 * cell)])
                        green += cell_weight * f32(pixels[np.uint64(3 * cell + 1)])
                        blue += cell_weight * f32(pixels[np.uint64(3 * cell + 2)])
            luma = f32(LUMA_WEIGHTS[0]) * red + f32(LUMA_WEIGHTS[1]) * green + f32(LUMA_WEIGHTS[2]) * blue
            shift = luma_gain * luma + offset
            crop[y, x, 0] += weight * (min(max(gain * red + shift, f32(0)), f32(255)) - fill[0])
            crop[y, x, 1] += weight * (min(max(gain * green + shift, f32(0)), f32(255)) - fill[1])
            crop[y, x, 2] += weight * (min(max(gain * blue + shift, f32(0)), f32(255)) - fill[2])
