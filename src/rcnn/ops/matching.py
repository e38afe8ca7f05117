"""Assignment of anchors and regions to ground-truth boxes.

Every function takes one image, or a batch with a leading axis B. A ground-truth box of zero area is padding: it
matches nothing. Memory is bounded, because the ground truth is processed in chunks.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from rcnn.ops.boxes import EPSILON, box_area, box_iou, compute_intersection, to_center_size, to_planar

POSITIVE, NEGATIVE, IGNORED = 1, 0, -1
MAX_PAIRS_PER_IMAGE = 2**20
MIN_CHUNK_SIZE = 8  # ground-truth boxes


def best_match(gt_boxes: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Return each of the (N, 4) candidates' best IoU with the (G, 4) `gt_boxes`, and that box's index (0 at IoU 0)."""
    return _reduce_max(gt_boxes, candidates, lambda chunk: box_iou(chunk, candidates))


def is_mostly_inside(regions: Tensor, candidates: Tensor) -> Tensor:
    """Return whether more than half of each of the (N, 4) `candidates` lies in one of the (G, 4) `regions`."""
    columns = to_planar(candidates)[..., None, :, :]
    is_inside = torch.zeros(_get_result_shape(regions, candidates), dtype=torch.bool, device=candidates.device)
    for _, chunk in _split_chunks(regions, candidates):
        is_inside |= compute_intersection(chunk[..., None, :], columns).amax(-2) > box_area(candidates) / 2
    return is_inside


def match_anchors(
    gt_boxes: Tensor, anchors: Tensor, positive_iou: float, negative_iou: float, is_eligible: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Label (A, 4) anchors as in Faster R-CNN, section 3.1.2 -> POSITIVE, NEGATIVE or IGNORED, and `gt_boxes` indices.

    An anchor that ties for a ground-truth box's highest IoU is positive whatever that IoU is, unless it is 0.
    Anchors outside the (A,) mask `is_eligible` are IGNORED.
    """
    is_best_for_gt = torch.zeros(_get_result_shape(gt_boxes, anchors), dtype=torch.bool, device=anchors.device)

    def compute_iou(chunk: Tensor) -> Tensor:
        iou = box_iou(chunk, anchors)
        if is_eligible is not None:
            iou *= is_eligible[..., None, :]
        is_best_for_gt.logical_or_((iou >= iou.amax(-1, keepdim=True).clamp(min=EPSILON)).any(-2))
        return iou

    best_iou, gt_indices = _reduce_max(gt_boxes, anchors, compute_iou)
    is_negative = best_iou < negative_iou
    if is_eligible is not None:
        is_negative &= is_eligible
    is_positive = is_best_for_gt | (best_iou >= max(positive_iou, EPSILON))
    return combine_labels(is_positive, is_negative), gt_indices


def match_predictions(
    gt_boxes: Tensor, anchors: Tensor, predicted_boxes: Tensor, scores: Tensor, count: int, min_radius: float
) -> tuple[Tensor, Tensor]:
    """Assign each ground-truth box the `count` anchors inside it that predict it best (TOOD, Feng et al., 2021).

    `predicted_boxes` (A, 4) and `scores` (A,) are the anchors' current outputs. A box extends at least `min_radius`
    pixels from its center, so that a thin one still contains an anchor's center. An anchor that several boxes select
    goes to the one with the highest IoU. Returns that (A,) IoU, which is 0 for negatives, and (A,) `gt_boxes` indices.
    """
    anchor_x, anchor_y = to_center_size(anchors)[0].T.contiguous()
    score_weights = scores.sqrt()[..., None, :]

    def compute_selected_iou(chunk: Tensor) -> Tensor:
        centers, sizes = to_center_size(chunk)
        radii = (sizes / 2).clamp(min=min_radius)
        is_inside = (anchor_x - centers[..., :1]).abs_() <= radii[..., :1]
        is_inside &= (anchor_y - centers[..., 1:]).abs_() <= radii[..., 1:]
        iou = box_iou(chunk, predicted_boxes) * is_inside
        alignment = iou.square().square_() * score_weights
        selected = alignment.topk(min(count, len(anchors)), sorted=False).indices
        return torch.zeros_like(iou).scatter_(-1, selected, iou.gather(-1, selected))

    return _reduce_max(gt_boxes, predicted_boxes, compute_selected_iou)


def combine_labels(is_positive: Tensor, is_negative: Tensor) -> Tensor:
    """Return POSITIVE, else NEGATIVE, else IGNORED."""
    labels = torch.full_like(is_positive, IGNORED, dtype=torch.long)
    return labels.masked_fill_(is_negative, NEGATIVE).masked_fill_(is_positive, POSITIVE)


def _get_result_shape(gt_boxes: Tensor, candidates: Tensor) -> tuple[int, ...]:
    return *gt_boxes.shape[:-2], candidates.shape[-2]


def _split_chunks(gt_boxes: Tensor, candidates: Tensor) -> Iterator[tuple[int, Tensor]]:
    if candidate_count := candidates.shape[-2]:
        chunk_size = max(MAX_PAIRS_PER_IMAGE // candidate_count, MIN_CHUNK_SIZE)
        for start in range(0, gt_boxes.shape[-2], chunk_size):
            yield start, gt_boxes[..., start : start + chunk_size, :]


def _reduce_max(
    gt_boxes: Tensor, candidates: Tensor, compute_matrix: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the maximum and argmax over G of a non-negative (G, N) matrix, computed a chunk of rows at a time."""
    best_values = torch.zeros(_get_result_shape(gt_boxes, candidates), device=candidates.device)
    best_indices = torch.zeros_like(best_values, dtype=torch.long)
    for start, chunk in _split_chunks(gt_boxes, candidates):
        values, indices = compute_matrix(chunk).max(-2)
        best_indices = torch.where(values > best_values, indices + start, best_indices)
        best_values = best_values.maximum(values)
    return best_values, best_indices
