"""The assignment of training regions to the ground truth, for box heads and instance heads."""

from dataclasses import dataclass

from torch import Tensor

from rcnn import ops
from rcnn.models.padded_instances import PaddedInstances
from rcnn.models.part import Targets
from rcnn.ops.matching import is_mostly_inside
from rcnn.ops.selection import gather_rows


@dataclass(frozen=True)
class RegionMatches:
    """For each region, the ground-truth instance that it overlaps most. Where `iou` is 0, that is arbitrary."""

    iou: Tensor  # (B, R)
    gt_boxes: Tensor  # (B, R, 4)
    gt_labels: Tensor  # (B, R) from 0 to K - 1
    is_positive: Tensor  # (B, R)
    may_be_background: Tensor  # (B, R): valid, not positive and not in an ignored area


def match_regions(regions: PaddedInstances, targets: Targets, positive_iou: float) -> RegionMatches:
    gt_instances = targets.gt_instances
    assert gt_instances.labels is not None
    iou, gt_indices = ops.best_match(gt_instances.boxes, regions.boxes)
    is_positive = (iou >= positive_iou) & (iou > 0)
    may_be_background = regions.is_valid & ~is_positive & ~is_mostly_inside(targets.ignored_boxes, regions.boxes)
    gt_boxes, gt_labels = gather_rows(gt_instances.boxes, gt_indices), gt_instances.labels.gather(1, gt_indices)
    return RegionMatches(iou, gt_boxes, gt_labels, is_positive, may_be_background)
