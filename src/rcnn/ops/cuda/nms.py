"""Exact greedy NMS with a fixed output shape: one program per image, which visits the candidates a block at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 64


def run_nms(boxes: Tensor, groups: Tensor, order: Tensor, counts: Tensor, threshold: float, limit: int) -> Tensor:
    """Return (B, limit) kept indices, padded with -1. Image b visits the rows `order[b, :counts[b]]` of (B, N, 4)."""
    kept = order.new_full((len(boxes), limit), -1)
    with torch.cuda.device_of(boxes):
        _nms_kernel[(len(boxes),)](
            boxes.contiguous(), groups.contiguous(), order.contiguous(), counts, kept, boxes.shape[1], limit, threshold,
            BLOCK_SIZE, num_warps=8, enable_fp_fusion=False,  # without FMA, each IoU has the CPU kernel's bits
        )  # fmt: skip
    return kept


@triton.jit
def _load_boxes(boxes: tl.tensor, groups: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    x1, y1 = tl.load(boxes + 4 * rows, mask, 0), tl.load(boxes + 4 * rows + 1, mask, 0)
    x2, y2 = tl.load(boxes + 4 * rows + 2, mask, 0), tl.load(boxes + 4 * rows + 3, mask, 0)
    return x1, y1, x2, y2, tl.load(groups + rows, mask, 0)


@triton.jit
def _find_overlaps(
    boxes: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    columns: tl.tensor,
    column_mask: tl.tensor,
    threshold: tl.tensor,
) -> tl.tensor:
    """Return the (BLOCK, BLOCK) mask of the pairs of one group whose IoU is above `threshold`."""
    ax1, ay1, ax2, ay2, a_group = _load_boxes(boxes, groups, rows[:, None], row_mask[:, None])
    bx1, by1, bx2, by2, b_group = _load_boxes(boxes, groups, columns[None, :], column_mask[None, :])
    width = tl.maximum(tl.minimum(ax2, bx2) - tl.maximum(ax1, bx1), 0.0)
    height = tl.maximum(tl.minimum(ay2, by2) - tl.maximum(ay1, by1), 0.0)
    intersection = width * height
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection
    is_pair = row_mask[:, None] & column_mask[None, :] & (a_group == b_group)
    return is_pair & (tl.math.div_rn(intersection, union) > threshold)


@triton.jit(do_not_specialize=["row_count", "limit"])
def _nms_kernel(
    boxes: tl.tensor,
    groups: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    kept: tl.tensor,
    row_count: tl.tensor,
    limit: tl.tensor,
    threshold: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    boxes += image * row_count * 4
    groups += image * row_count
    order += image * row_count
    kept += image * limit
    candidate_count = tl.load(counts + image)
    lanes = tl.arange(0, BLOCK)
    start = tl.zeros((), tl.int32)
    kept_count = tl.zeros((), tl.int32)
    while (start < candidate_count) & (kept_count < limit):
        in_range = start + lanes < candidate_count
        rows = tl.load(order + start + lanes, in_range, 0)
        is_suppressed = tl.zeros((BLOCK, BLOCK), tl.int1)
        for kept_start in range(0, kept_count, BLOCK):
            kept_mask = kept_start + lanes < kept_count
            kept_rows = tl.load(kept + kept_start + lanes, kept_mask, 0)
            is_suppressed |= _find_overlaps(boxes, groups, kept_rows, kept_mask, rows, in_range, threshold)
        is_candidate = in_range & (tl.max(is_suppressed.to(tl.int32), 0) == 0)

        # Within the block, greedy NMS is the fixed point of "keep what no earlier kept box overlaps".
        overlaps = _find_overlaps(boxes, groups, rows, in_range, rows, in_range, threshold)
        overlaps &= lanes[:, None] < lanes[None, :]
        keep = is_candidate
        change_count = tl.full((), 1, tl.int32)
        while change_count > 0:
            next_keep = is_candidate & (tl.max((overlaps & keep[:, None]).to(tl.int32), 0) == 0)
            change_count = tl.sum((next_keep != keep).to(tl.int32))
            keep = next_keep

        slots = kept_count + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(kept + slots, rows, keep & (slots < limit))
        tl.debug_barrier()  # other threads load these rows in the next iteration
        kept_count += tl.sum(keep.to(tl.int32))
        start += BLOCK
