"""RoI align and RoI pool on channels-last features, so that every inner loop reads contiguous memory.

Each kernel implements the forward and the backward pass, which iterate over the same bins. The shared parameters:

    features       (B, H, W, C)
    grad_features  (B, H, W, C); the backward pass accumulates into it, and the forward pass ignores it
    pooled         (R, h, w, C); the output of the forward pass, or its gradient in the backward pass
    rois           (R, 5): image index, x1, y1, x2, y2
    roi_indices    the rows of `rois` to process
    channel_range  the half-open range of channels to process

The kernels do not check bounds.
"""

import numpy as np
from numpy import float32, uint32, uint64

from rcnn.kernels.jit import compile_kernel


@compile_kernel(inline="always")
def _compute_linear_weights(position: float, size: int) -> tuple[int, int, float32, float32]:
    """Return the two indices around `position` on an axis and their weights, which are 0 outside [-1, `size`]."""
    if not -1 <= position <= size:
        return 0, 0, float32(0), float32(0)
    position = min(max(position, 0), size - 1)
    low = int(position)
    return low, min(low + 1, size - 1), float32(low + 1 - position), float32(position - low)


@compile_kernel(fastmath={"contract"}, error_model="numpy")
def compute_roi_align(
    features: np.ndarray,
    grad_features: np.ndarray,
    pooled: np.ndarray,
    rois: np.ndarray,
    roi_indices: np.ndarray,
    channel_range: tuple[int, int],
    backward: bool,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> None:
    """Average `sampling_ratio` squared bilinear samples in each bin, or one for each feature pixel if it is <= 0."""
    channel_start, channel_end = uint64(channel_range[0]), uint64(channel_range[1])
    output_height, output_width = pooled.shape[1:3]
    offset = 0.5 if aligned else 0.0
    for roi in roi_indices:
        image = int(rois[roi, 0])
        roi_width = (rois[roi, 3] - rois[roi, 1]) * spatial_scale
        roi_height = (rois[roi, 4] - rois[roi, 2]) * spatial_scale
        if not aligned:
            roi_width, roi_height = max(roi_width, 1.0), max(roi_height, 1.0)
        left, top = rois[roi, 1] * spatial_scale - offset, rois[roi, 2] * spatial_scale - offset
        bin_width, bin_height = roi_width / output_width, roi_height / output_height
        x_sample_count = sampling_ratio if sampling_ratio > 0 else int(np.ceil(float32(bin_width)))
        y_sample_count = sampling_ratio if sampling_ratio > 0 else int(np.ceil(float32(bin_height)))
        sample_weight = float32(1 / max(x_sample_count * y_sample_count, 1))
        for i in range(output_height):
            for j in range(output_width):
                if not backward:
                    for c in range(channel_start, channel_end):
                        pooled[roi, i, j, c] = 0
                for y_sample in range(y_sample_count):
                    sample_y = top + (i + (y_sample + 0.5) / y_sample_count) * bin_height
                    y0, y1, wy0, wy1 = _compute_linear_weights(sample_y, features.shape[1])
                    wy0, wy1 = wy0 * sample_weight, wy1 * sample_weight
                    for x_sample in range(x_sample_count):
                        sample_x = left + (j + (x_sample + 0.5) / x_sample_count) * bin_width
                        x0, x1, wx0, wx1 = _compute_linear_weights(sample_x, features.shape[2])
                        w00, w01, w10, w11 = wy0 * wx0, wy0 * wx1, wy1 * wx0, wy1 * wx1
                        if backward:
                            for y, x, weight in ((y0, x0, w00), (y0, x1, w01), (y1, x0, w10), (y1, x1, w11)):
                                for c in range(channel_start, channel_end):
                                    grad_features[image, y, x, c] += weight * pooled[roi, i, j, c]
                        else:
                            for c in range(channel_start, channel_end):
                                top_sum = w00 * features[image, y0, x0, c] + w01 * features[image, y0, x1, c]
                                bottom_sum = w10 * features[image, y1, x0, c] + w11 * features[image, y1, x1, c]
                                pooled[roi, i, j, c] += top_sum + bottom_sum


@compile_kernel(inline="always")
def _compute_bin_range(
    roi_start: float, roi_end: float, spatial_scale: float, bin_index: int, bin_count: int, size: int
) -> tuple[int, int]:
    """Return the half-open index range of a bin on one axis. The arithmetic is float32, to round like torchvision."""
    start = float(float32(roi_start) * float32(spatial_scale))
    end = float(float32(roi_end) * float32(spatial_scale))
    first, last = int(start + np.copysign(0.5, start)), int(end + np.copysign(0.5, end))
    bin_size = float32(max(last - first + 1, 1)) / float32(bin_count)
    low = first + int(np.floor(float32(bin_index) * bin_size))
    high = first + int(np.ceil(float32(bin_index + 1) * bin_size))
    return min(max(low, 0), size), min(max(high, 0), size)


@compile_kernel(error_model="numpy")
def compute_roi_pool(
    features: np.ndarray,
    grad_features: np.ndarray,
    pooled: np.ndarray,
    rois: np.ndarray,
    roi_indices: np.ndarray,
    channel_range: tuple[int, int],
    backward: bool,
    spatial_scale: float,
) -> None:
    """Take the maximum of each bin, or 0 for an empty bin. The gradient flows to the first maximal pixel."""
    channel_start, channel_end = uint64(channel_range[0]), uint64(channel_range[1])
    output_height, output_width = pooled.shape[1:3]
    height, width, channel_count = features.shape[1:]
    # Recomputing the argmax in the backward pass is faster than storing one for each output value.
    maxima, argmax = np.empty(channel_count, features.dtype), np.empty(channel_count, uint32)
    grad_pixels = grad_features.reshape(len(grad_features), height * width, channel_count)
    for roi in roi_indices:
        image = int(rois[roi, 0])
        for i in range(output_height):
            top, bottom = _compute_bin_range(rois[roi, 2], rois[roi, 4], spatial_scale, i, output_height, height)
            for j in range(output_width):
                left, right = _compute_bin_range(rois[roi, 1], rois[roi, 3], spatial_scale, j, output_width, width)
                is_empty = bottom <= top or right <= left
                maxima[:] = 0 if is_empty else -np.inf
                argmax[:] = top * width + left
                for y in range(top, bottom):
                    for x in range(left, right):
                        if backward:
                            pixel = uint32(y * width + x)
                            for c in range(channel_start, channel_end):
                                # Unconditional loads let the compiler vectorise the selection.
                                value, maximum, maximum_pixel = features[image, y, x, c], maxima[c], argmax[c]
                                argmax[c] = pixel if value > maximum else maximum_pixel
                                maxima[c] = max(maximum, value)
                        else:
                            for c in range(channel_start, channel_end):
                                maxima[c] = max(maxima[c], features[image, y, x, c])
                if not backward:
                    for c in range(channel_start, channel_end):
                        pooled[roi, i, j, c] = maxima[c]
                elif not is_empty:
                    for c in range(channel_start, channel_end):
                        grad_pixels[image, argmax[c], c] += pooled[roi, i, j, c]
