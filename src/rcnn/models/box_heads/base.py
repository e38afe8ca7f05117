"""The interface of a box head, and the prediction that all box heads share."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from rcnn import ops
from rcnn.models.box_heads.bodies import FullyConnectedBody
from rcnn.models.padded_instances import PaddedInstances
from rcnn.models.part import Features, LossTerm, Observer, Part, Targets, ignore_values
from rcnn.models.poolers import Pooler
from rcnn.settings.heads import BoxHeadSettings


class BoxHead(Part):
    """One stage: `pooler`, then `body`, then the `classifier` and `box_regressor` that a subclass defines.

    `stage_weight` is its share of the scores and of the loss: 1 / the number of stages of a cascade.
    """

    classifier: nn.Linear
    box_regressor: nn.Linear
    trains_in_cpu_bfloat16 = False  # heads for wide trunks are faster in float32, where Winograd applies

    def __init__(self, pooler: Pooler, body: nn.Module, settings: BoxHeadSettings, stage_weight: float = 1.0) -> None:
        super().__init__()
        self.pooler, self.body, self.settings, self.stage_weight = pooler, body, settings, stage_weight

    def predict_pooled(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """From (R, D) features, return (R, K) float32 scores from 0 to 1, and (R, 4 K or 4) offsets."""
        raise NotImplementedError

    def add_training_regions(
        self, proposals: PaddedInstances, targets: Targets, image_sizes: Tensor
    ) -> PaddedInstances:
        """Return the training regions of the first stage. The ground truth lets it learn before the RPN has."""
        return proposals.append_boxes(targets.gt_instances)

    def compute_losses(
        self, features: Features, regions: PaddedInstances, targets: Targets
    ) -> tuple[PaddedInstances, list[LossTerm]]:
        """Return the regions for the next stage, and the loss terms."""
        raise NotImplementedError

    def predict(
        self, features: Features, regions: PaddedInstances, observer: Observer = ignore_values
    ) -> PaddedInstances:
        """Add this stage's `class_scores` to `regions`, and regress their boxes."""
        chunk_outputs = []
        for pooled in self.pooler.pool_in_chunks(features, regions.to_rois()):
            observer("regions", pooled_shape=pooled.shape)
            chunk_outputs.append(self.predict_pooled(pooled))
            observer("regions", classified_count=pooled.shape[0])
        scores, offsets = (
            torch.cat(chunks).view(*regions.is_valid.shape, chunks[0].shape[1])
            for chunks in zip(*chunk_outputs, strict=True)
        )
        class_scores = scores if self.stage_weight == 1 else self.stage_weight * scores
        if regions.class_scores is not None:
            class_scores = regions.class_scores + class_scores
        refined = replace(regions, class_scores=class_scores)
        if self.settings.regress:
            boxes = ops.decode_boxes(regions.boxes[:, :, None], offsets.unflatten(2, (-1, 4)), self.settings.offset_std)
            boxes = ops.clip_boxes(boxes, features.image_sizes)
            refined = refined.with_boxes(boxes[:, :, 0]) if boxes.shape[2] == 1 else replace(refined, class_boxes=boxes)
        observer("regions", regions=regions, refined=refined, scores=scores)
        return refined

    def get_output_layers(self) -> list[nn.Module]:
        return [self.classifier, self.box_regressor]

    def describe_prediction(self) -> str:
        return "The head scores each region and regresses its box."

    def compress_weights(self) -> None:
        if isinstance(self.body, FullyConnectedBody):
            self.body.apply_truncated_svd(self.settings.svd_ranks)
