"""The tile transforms of Winograd's convolution F(4 x 4, 3 x 3) on channels-last features (Lavin and Gray, 2016).

`features` (B, H, W, C) is divided into tiles at a stride of 4, indexed by image, row and column. `tiles` (36, T, C)
holds T transformed tiles, starting at the index `first_tile`.
"""

import numpy as np
from numpy import uint64

from rcnn.kernels.jit import compile_kernel


@compile_kernel(fastmath={"contract"}, inline="always")
def _write_weighted_sum(
    target: np.ndarray, offset: int, weights: np.ndarray, source: np.ndarray, start: int, stride: int, length: int
) -> None:
    """Set `target[offset + c]` to the sum of `weights[k] * source[start + k * stride + c]` for k < 6, c < `length`."""
    w0, w1, w2, w3, w4, w5 = weights[0], weights[1], weights[2], weights[3], weights[4], weights[5]
    s0, s1, s2 = uint64(start), uint64(start + stride), uint64(start + 2 * stride)
    s3, s4, s5 = uint64(start + 3 * stride), uint64(start + 4 * stride), uint64(start + 5 * stride)
    target_start = uint64(offset)
    for c in range(uint64(length)):
        partial_sum = w0 * source[s0 + c] + w1 * source[s1 + c] + w2 * source[s2 + c]
        target[target_start + c] = partial_sum + (w3 * source[s3 + c] + w4 * source[s4 + c] + w5 * source[s5 + c])


@compile_kernel(inline="always")
def _locate_tile(tile_index: int, height: int, width: int) -> tuple[int, int, int]:
    """Return the image index, top and left of a tile."""
    row_count, column_count = (height + 3) // 4, (width + 3) // 4
    row, column = tile_index // column_count % row_count, tile_index % column_count
    return tile_index // (row_count * column_count), 4 * row, 4 * column


@compile_kernel(fastmath={"contract"})
def transform_input_tiles(
    features: np.ndarray, tiles: np.ndarray, matrix: np.ndarray, padding: int, first_tile: int
) -> None:
    """Fill `tiles` with `matrix` (6, 6) @ patch @ `matrix`.T. A 6 x 6 patch starts `padding` pixels before its tile."""
    _, height, width, channels = features.shape
    source, target = features.reshape(-1), tiles.reshape(-1)
    plane_size, patch_row_size = tiles.shape[1] * channels, 6 * channels
    padded_patch = np.empty((6, 6, channels), features.dtype)
    padded_source = padded_patch.reshape(-1)
    left_product = np.empty(36 * channels, features.dtype)  # matrix @ patch
    for tile in range(tiles.shape[1]):
        image, top, left = _locate_tile(first_tile + tile, height, width)
        top, left = top - padding, left - padding
        if top >= 0 and left >= 0 and top + 6 <= height and left + 6 <= width:
            start = ((image * height + top) * width + left) * channels
            for i in range(6):
                offset = i * patch_row_size
                _write_weighted_sum(left_product, offset, matrix[i], source, start, width * channels, patch_row_size)
        else:
            padded_source[:] = 0
            for y in range(max(top, 0), min(top + 6, height)):
                for x in range(max(left, 0), min(left + 6, width)):
                    for c in range(uint64(channels)):
                        padded_patch[y - top, x - left, c] = features[image, y, x, c]
            for i in range(6):
                offset = i * patch_row_size
                _write_weighted_sum(left_product, offset, matrix[i], padded_source, 0, patch_row_size, patch_row_size)
        for i in range(6):
            for j in range(6):
                offset = (6 * i + j) * plane_size + tile * channels
                _write_weighted_sum(target, offset, matrix[j], left_product, i * patch_row_size, channels, channels)


@compile_kernel(fastmath={"contract"})
def transform_output_tiles(
    features: np.ndarray, tiles: np.ndarray, matrix: np.ndarray, bias: np.ndarray, first_tile: int
) -> None:
    """Fill the 4 x 4 tiles of `features` with `matrix` (4, 6) @ tile @ `matrix`.T + `bias` (C,)."""
    _, height, width, channels = features.shape
    source, target = tiles.reshape(-1), features.reshape(-1)
    plane_size = tiles.shape[1] * channels
    left_product = np.empty(24 * channels, features.dtype)  # matrix @ tile
    for tile in range(tiles.shape[1]):
        image, top, left = _locate_tile(first_tile + tile, height, width)
        for j in range(6):
            for i in range(4):
                offset, start = (6 * i + j) * channels, j * plane_size + tile * channels
                _write_weighted_sum(left_product, offset, matrix[i], source, start, 6 * plane_size, channels)
        for i in range(min(4, height - top)):
            for j in range(min(4, width - left)):
                offset = ((image * height + top + i) * width + left + j) * channels
                _write_weighted_sum(target, offset, matrix[j], left_product, 6 * i * channels, channels, channels)
                for c in range(uint64(channels)):
                    target[uint64(offset) + c] += bias[c]
