"""Greedy non-maximum suppression."""

import numpy as np

from rcnn.kernels.jit import compile_kernel

BLOCK_SIZE = 256  # kept boxes that are compared with a candidate between two early-exit checks


@compile_kernel(error_model="numpy")
def compute_nms(
    boxes: np.ndarray, groups: np.ndarray, order: np.ndarray, iou_threshold: float, max_count: int
) -> np.ndarray:
    """Visit `boxes` (N, 4) in `order`, and return the indices of the first `max_count` that are kept.

    A box is suppressed if its IoU with a kept box of the same `groups` value exceeds `iou_threshold`.
    """
    kept_indices = np.empty(max_count, np.int64)
    kept_groups = np.empty(max_count, groups.dtype)
    # One contiguous row for each coordinate, so that the comparison with all kept boxes vectorises.
    kept = np.empty((5, max_count), boxes.dtype)
    kept_x1, kept_y1, kept_x2, kept_y2, kept_areas = kept[0], kept[1], kept[2], kept[3], kept[4]
    zero = boxes.dtype.type(0)
    count = 0
    for index in order:
        if count == max_count:
            break
        x1, y1, x2, y2 = boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]
        area, group = (x2 - x1) * (y2 - y1), groups[index]
        is_suppressed = False
        for start in range(0, count, BLOCK_SIZE):
            for k in range(np.uint64(start), np.uint64(min(start + BLOCK_SIZE, count))):
                width = max(min(x2, kept_x2[k]) - max(x1, kept_x1[k]), zero)
                height = max(min(y2, kept_y2[k]) - max(y1, kept_y1[k]), zero)
                intersection = width * height
                iou = intersection / (kept_areas[k] + area - intersection)
                is_suppressed |= (iou > iou_threshold) & (kept_groups[k] == group)
            if is_suppressed:
                break
        if not is_suppressed:
            kept_x1[count], kept_y1[count], kept_x2[count], kept_y2[count] = x1, y1, x2, y2
            kept_areas[count], kept_indices[count], kept_groups[count] = area, index, group
            count += 1
    return kept_indices[:count]
