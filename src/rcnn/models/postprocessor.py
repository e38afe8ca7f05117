"""From scored regions to detections."""

from dataclasses import dataclass

import torch

from rcnn.models.padded_instances import PaddedInstances
from rcnn.ops.boxes import compute_min_side
from rcnn.ops.non_max_suppression import run_padded_nms
from rcnn.ops.selection import gather_rows
from rcnn.settings.heads import BoxHeadSettings

MIN_DETECTION_SIDE = 0.01  # pixels


@dataclass(frozen=True)
class Postprocessor:
    """With `fuse_objectness`, a score is a weighted geometric mean of both stages' scores, as in CenterNet2."""

    settings: BoxHeadSettings
    fuse_objectness: bool = False

    def score_regions(self, regions: PaddedInstances) -> torch.Tensor:
        """Return the final (B, R, K) scores."""
        assert regions.class_scores is not None
        if not self.fuse_objectness or regions.scores is None:
            return regions.class_scores
        weight = self.settings.objectness_weight
        return regions.class_scores ** (1 - weight) * regions.scores[..., None] ** weight

    def select_detections(self, regions: PaddedInstances) -> PaddedInstances:
        """Apply the score threshold and per-class NMS to every pair of a region and a class. The best comes first."""
        settings, scores = self.settings, self.score_regions(regions)
        class_count = scores.shape[2]
        boxes = regions.get_class_boxes()
        has_area = compute_min_side(boxes) >= MIN_DETECTION_SIDE
        is_valid = ((scores > settings.min_score) & has_area & regions.is_valid[..., None]).flatten(1)
        labels = torch.arange(class_count, device=scores.device).expand_as(scores).flatten(1)
        boxes, scores = boxes.expand(-1, -1, class_count, -1).flatten(1, 2), scores.flatten(1)
        indices, is_kept = run_padded_nms(boxes, scores, labels, is_valid, settings.nms_iou, settings.max_detections)
        return PaddedInstances(
            gather_rows(boxes, indices) * is_kept[..., None],
            is_kept,
            gather_rows(labels, indices),
            gather_rows(scores, indices),
            proposal_indices=indices // class_count,
        )
