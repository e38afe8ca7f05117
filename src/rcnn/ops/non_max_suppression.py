"""Exact greedy non-maximum suppression (NMS). Equal scores are visited in index order on every device."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rcnn.kernels.nms import compute_nms
from rcnn.ops.backend import uses_triton
from rcnn.ops.selection import get_capacity

PREFIX_LIMIT_RATIO = 6  # candidates per kept box that are sorted first

torch.library.define(
    "rcnn::nms", "(Tensor boxes, Tensor scores, Tensor groups, Tensor is_valid, float threshold, int limit) -> Tensor"
)
# Traced only. The ONNX exporter translates it to NonMaxSuppression.
torch.library.define("rcnn::onnx_nms", "(Tensor boxes, Tensor scores, float threshold, int limit) -> Tensor")
ONNX_NMS = torch.ops.rcnn.onnx_nms.default


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int | None = None) -> Tensor:
    """Return the indices, best first, of the (N, 4) boxes whose IoU with every better kept box is <= `iou_threshold`.

    With `limit`, the result is a prefix of the full one, at a fraction of its cost.
    """
    return batched_nms(boxes, scores, torch.zeros_like(scores, dtype=torch.long), iou_threshold, limit)


def batched_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, limit: int | None = None
) -> Tensor:
    """`nms` in which only boxes of the same group, such as a class, suppress each other. `groups` is (N,) integers."""
    if scores.ndim != 1 or boxes.shape != (len(scores), 4) or groups.shape != scores.shape:
        raise ValueError(f"expected (N, 4) boxes and (N,) scores, got {tuple(boxes.shape)} and {tuple(scores.shape)}")
    limit = len(boxes) if limit is None else limit
    if min(limit, len(boxes)) <= 0:
        return boxes.new_zeros(0, dtype=torch.long)
    is_valid = torch.ones_like(scores, dtype=torch.bool)
    indices, is_kept = run_padded_nms(boxes[None], scores[None], groups[None], is_valid[None], iou_threshold, limit)
    return indices[is_kept]


def run_padded_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, is_valid: Tensor, iou_threshold: float, limit: int
) -> tuple[Tensor, Tensor]:
    """`batched_nms` of the valid rows of (B, N, 4) `boxes`. Returns (B, M) indices and their validity, M <= limit."""
    if torch.compiler.is_exporting():
        return _trace_nms(boxes[0], scores[0], groups[0], is_valid[0], iou_threshold, limit)
    boxes = boxes.detach().to(torch.promote_types(boxes.dtype, torch.float32))
    scores = scores.detach().to(torch.promote_types(scores.dtype, torch.float32))
    indices = torch.ops.rcnn.nms(boxes, scores, groups, is_valid, iou_threshold, min(limit, scores.shape[1]))
    indices = indices[:, : get_capacity(indices >= 0)]
    return indices.clamp(min=0), indices >= 0


@torch.library.impl("rcnn::nms", "default")
def _run_kernel(
    boxes: Tensor, scores: Tensor, groups: Tensor, is_valid: Tensor, iou_threshold: float, limit: int
) -> Tensor:
    """Return (B, limit) indices, padded with -1."""
    # The largest value of the boxes' dtype that is <= `iou_threshold`, so that `>` decides as it would in float64.
    threshold = np.dtype(np.float32 if boxes.dtype == torch.float32 else np.float64).type(iou_threshold)
    if float(threshold) > iou_threshold:
        threshold = np.nextafter(threshold, -1)
    if uses_triton(boxes.device) and boxes.dtype == torch.float32:
        from rcnn.ops.cuda.nms import run_nms

        sort_keys = scores.clamp(min=torch.finfo(scores.dtype).min).masked_fill_(~is_valid, -torch.inf)
        order = sort_keys.argsort(dim=1, descending=True, stable=True)
        return run_nms(boxes, groups.long(), order, is_valid.sum(1), float(threshold), limit)
    indices = np.full((len(boxes), limit), -1)
    arrays = [tensor.contiguous().cpu().numpy() for tensor in (boxes, scores, groups.int(), is_valid)]
    for image_indices, image_boxes, image_scores, image_groups, image_is_valid in zip(indices, *arrays, strict=True):
        for sorted_rows in _iterate_sorted_prefixes(image_scores, np.flatnonzero(image_is_valid), limit):
            kept = compute_nms(image_boxes, image_groups, sorted_rows, threshold, limit)
            if len(kept) == limit:
                break
        image_indices[: len(kept)] = kept
    return torch.from_numpy(indices).to(boxes.device)


def _iterate_sorted_prefixes(scores: np.ndarray, rows: np.ndarray, limit: int) -> Iterator[np.ndarray]:
    """Yield the best of `rows` in descending order of score, if they are a small part, and then all of them.

    With many classes, sorting every candidate takes far longer than the NMS of the few that reach `limit`.
    """
    row_scores, prefix_length = scores[rows], PREFIX_LIMIT_RATIO * limit
    selections: list[Any] = [slice(None)]
    if len(rows) > PREFIX_LIMIT_RATIO * prefix_length:
        min_score = np.partition(row_scores, -prefix_length)[-prefix_length]
        selections.insert(0, ~(row_scores < min_score))  # with all ties, and NaN, which sorts first
    for selection in selections:
        yield rows[selection][torch.from_numpy(row_scores[selection]).argsort(descending=True, stable=True).numpy()]


@torch.library.register_fake("rcnn::nms")
def _infer_nms_shape(
    boxes: Tensor, scores: Tensor, groups: Tensor, is_valid: Tensor, iou_threshold: float, limit: int
) -> Tensor:
    return boxes.new_empty(boxes.shape[0], limit, dtype=torch.long)


@torch.library.register_fake(ONNX_NMS)
def _infer_onnx_nms_shape(boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.long)


def _trace_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, is_valid: Tensor, iou_threshold: float, limit: int
) -> tuple[Tensor, Tensor]:
    """The export of one image's NMS. A last, invalid row keeps the inputs of later operators from being empty."""
    # Each group is translated to its own area, so that one pass serves all groups.
    group_spacing = boxes.flatten().amax(0) + 1
    rows = is_valid.nonzero()[:, 0]
    translated = boxes[rows] + group_spacing * groups[rows, None]
    kept = rows[ONNX_NMS(translated, scores[rows], iou_threshold, limit)]
    return F.pad(kept, (0, 1))[None], F.pad(torch.ones_like(kept), (0, 1))[None] > 0
