"""The histograms and geometry of segments for selective search (Uijlings et al., 2013, section 3.2).

The bin indices of each pixel are computed once for a colour space, and counted for each of its segmentations.
"""

import numpy as np
from numpy import float32, uint8

from rcnn.kernels.jit import compile_kernel

COLOUR_BIN_COUNT = 25
TEXTURE_BIN_COUNT = 10  # for each of 8 orientations
AXIS_COUNT = 4  # an axis is a pair of opposite orientations; a pixel has a positive derivative in at most one
AXIS_BIN_COUNT = 2 * TEXTURE_BIN_COUNT


@compile_kernel(fastmath=True, error_model="numpy")
def compute_bin_indices(planes: np.ndarray, blurred_planes: np.ndarray) -> np.ndarray:
    """Return (C, 1 + AXIS_COUNT, H, W) uint8 for (C, H, W) planes: the colour bin, then a texture bin for each axis.

    An axis has 10 bins for positive derivatives and 10 for negative ones, up to the largest magnitude in the plane.
    """
    channels, height, width = planes.shape
    bin_indices = np.empty((channels, 1 + AXIS_COUNT, height, width), uint8)
    for c in range(channels):
        values, colour_bins = planes[c].ravel(), bin_indices[c, 0].ravel()
        for i in range(len(values)):
            colour_bins[i] = uint8(values[i] * float32(COLOUR_BIN_COUNT / 256))
        dx, dy = _compute_gradients(blurred_planes[c])
        for axis in range(AXIS_COUNT):
            angle = np.pi * axis / AXIS_COUNT
            _bin_derivatives(dx, dy, float32(np.cos(angle)), float32(np.sin(angle)), bin_indices[c, 1 + axis].ravel())
    return bin_indices


@compile_kernel()
def _compute_gradients(plane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return flat central differences in x and y, 0 at the border. On a blurred plane they are Gaussian derivatives."""
    dx, dy = np.zeros_like(plane), np.zeros_like(plane)
    for y in range(1, plane.shape[0] - 1):
        for x in range(plane.shape[1] - 2):
            dx[y, x + 1] = plane[y, x + 2] - plane[y, x]
            dy[y, x + 1] = plane[y + 1, x + 1] - plane[y - 1, x + 1]
    return dx.ravel(), dy.ravel()


@compile_kernel(fastmath=True, error_model="numpy")
def _bin_derivatives(dx: np.ndarray, dy: np.ndarray, cos: float32, sin: float32, bin_indices: np.ndarray) -> None:
    max_magnitude = np.int32(0)  # an integer maximum vectorises
    for i in range(len(dx)):
        max_magnitude = max(max_magnitude, np.int32(abs(cos * dx[i] + sin * dy[i])))
    scale = float32(TEXTURE_BIN_COUNT / (max_magnitude + 1.01))
    for i in range(len(dx)):
        derivative = cos * dx[i] + sin * dy[i]
        bin_indices[i] = uint8(abs(derivative) * scale + float32(TEXTURE_BIN_COUNT if derivative < 0 else 0))


@compile_kernel(error_model="numpy")
def compute_histograms(
    labels: np.ndarray, segment_count: int, bin_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 25 C) colour and (N, 80 C) texture histograms of the N segments in `labels`. Rows sum to 1."""
    channels = len(bin_indices)
    flat_labels = labels.ravel()
    colour = np.empty((segment_count, channels, COLOUR_BIN_COUNT), float32)
    texture = np.empty((segment_count, channels, AXIS_COUNT, AXIS_BIN_COUNT), float32)
    for c in range(channels):
        channel_bins = bin_indices[c].reshape(1 + AXIS_COUNT, -1)
        counts = np.zeros((segment_count, 1 + AXIS_COUNT, COLOUR_BIN_COUNT), np.int32)
        for pixel in range(len(flat_labels)):
            label = flat_labels[pixel]
            for feature in range(1 + AXIS_COUNT):
                counts[label, feature, channel_bins[feature, pixel]] += 1
        for segment in range(segment_count):
            size = counts[segment, 0].sum()
            for i in range(COLOUR_BIN_COUNT):
                colour[segment, c, i] = float32(counts[segment, 0, i]) * float32(1 / (size * channels))
            for axis in range(AXIS_COUNT):
                axis_counts = counts[segment, 1 + axis]
                # A positive derivative in one orientation is a response of 0 in the opposite orientation.
                positive_count = axis_counts[:TEXTURE_BIN_COUNT].sum()
                axis_counts[0] += size - positive_count
                axis_counts[TEXTURE_BIN_COUNT] += positive_count
                texture_scale = float32(1 / (size * channels * 2 * AXIS_COUNT))
                for i in range(AXIS_BIN_COUNT):
                    texture[segment, c, axis, i] = float32(axis_counts[i]) * texture_scale
    return colour.reshape(segment_count, -1), texture.reshape(segment_count, -1)


@compile_kernel()
def measure_segments(labels: np.ndarray, segment_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the segments' (N,) pixel counts, (N, 4) boxes and (P, 2) adjacent pairs, which include duplicates."""
    height, width = labels.shape
    sizes = np.zeros(segment_count, np.int32)
    boxes = np.zeros((segment_count, 4), np.int32)
    boxes[:, 0], boxes[:, 1] = width, height
    pairs, pair_count = np.empty((3 * labels.size, 2), np.uint32), 0
    for y in range(height):
        previous_row, row, next_row = labels[max(y - 1, 0)], labels[y], labels[min(y + 1, height - 1)]
        start = 0
        for end in range(1, width + 1):
            label = row[start]
            if end < width and row[end] == label:
                continue
            sizes[label] += end - start
            boxes[label, 0], boxes[label, 1] = min(boxes[label, 0], start), min(boxes[label, 1], y)
            boxes[label, 2], boxes[label, 3] = max(boxes[label, 2], end), y + 1
            # If two runs in consecutive rows are adjacent, they are adjacent at the start of one of them.
            for neighbour in (row[min(end, width - 1)], previous_row[start], next_row[start]):
                pairs[pair_count, 0], pairs[pair_count, 1] = label, neighbour
                pair_count += neighbour != label  # branchless: the next pair overwrites one of equal labels
            start = end
    return sizes, boxes, pairs[:pair_count]
