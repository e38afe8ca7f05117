"""Baseline proposals: windows of several scales and aspect ratios on regular grids, independent of image content."""

import numpy as np

from rcnn.errors import RcnnError

ASPECT_RATIOS = (1.0, 0.5, 2.0)  # height / width
SCALE_STEP = 2**-0.5
MAX_RELATIVE_STRIDE = 0.4  # stride / window size; with a larger stride, some objects match no window
MIN_WINDOW_SIZE = 16  # pixels


def sliding_window(width: int, height: int, limit: int = 2000) -> np.ndarray:
    """Return at most `limit` distinct (N, 4) float32 boxes in pixels, by descending area. The first is the whole image.

    As many window sizes are used as fit in `limit` at MAX_RELATIVE_STRIDE. The stride is then reduced to fill `limit`.
    """
    if min(width, height, limit) < 1:
        raise RcnnError(f"width, height and limit must be 1 or more, got {width}, {height} and {limit}")
    image_size = np.array([width, height], np.float64)
    window_sizes = _generate_window_sizes(image_size)
    cumulative_counts = _compute_grid_shapes(image_size, window_sizes, MAX_RELATIVE_STRIDE).prod(axis=1).cumsum()
    window_sizes = window_sizes[cumulative_counts <= limit]
    relative_strides = np.geomspace(1 / image_size.max(), MAX_RELATIVE_STRIDE, 200).clip(max=MAX_RELATIVE_STRIDE)
    for relative_stride in [*relative_strides, MAX_RELATIVE_STRIDE]:
        grid_shapes = _compute_grid_shapes(image_size, window_sizes, relative_stride)
        if grid_shapes.prod(axis=1).sum() <= limit:
            break
    grids = [_generate_grid(image_size, size, shape) for size, shape in zip(window_sizes, grid_shapes, strict=True)]
    return np.concatenate(grids, dtype=np.float32)


def _generate_window_sizes(image_size: np.ndarray) -> np.ndarray:
    """Return (S, 2) distinct widths and heights, clipped to `image_size`, by descending area."""
    scale_count = max(int(np.log(MIN_WINDOW_SIZE / image_size.max()) / np.log(SCALE_STEP)), 0) + 1
    scales = image_size.max() * SCALE_STEP ** np.arange(scale_count)
    sizes = np.array([(scale / ratio**0.5, scale * ratio**0.5) for scale in scales for ratio in ASPECT_RATIOS])
    sizes = np.unique(np.minimum([image_size, *np.ceil(sizes.round(6))], image_size), axis=0)
    return sizes[np.argsort(-sizes.prod(axis=1), kind="stable")]


def _compute_grid_shapes(image_size: np.ndarray, window_sizes: np.ndarray, relative_stride: float) -> np.ndarray:
    """Return the (S, 2) column and row counts of grids that span the image."""
    strides = np.maximum(window_sizes * relative_stride, 1)  # a stride under 1 pixel would give near-duplicates
    return np.ceil((image_size - window_sizes) / strides).astype(np.int64) + 1


def _generate_grid(image_size: np.ndarray, window_size: np.ndarray, grid_shape: np.ndarray) -> np.ndarray:
    max_offsets = image_size - window_size
    offsets = [np.linspace(0, max_offset, count) for max_offset, count in zip(max_offsets, grid_shape, strict=True)]
    top_left = np.stack(np.meshgrid(*offsets), axis=-1).reshape(-1, 2)
    return np.hstack([top_left, top_left + window_size])
