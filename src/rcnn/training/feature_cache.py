"""The fine-tuned network's features of the training regions, for the SVMs and the box regressors."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load, save
from torch import Tensor

from rcnn import ops
from rcnn.data import Sample, read_image_array
from rcnn.models.model import Model
from rcnn.ops.matching import is_mostly_inside
from rcnn.storage.files import report_write_errors


@dataclass(frozen=True)
class RegressionExamples:
    features: np.ndarray  # (N, D) pool5 of proposals near a ground-truth box
    labels: np.ndarray  # (N,)
    offsets: np.ndarray  # (N, 4) to that box
    candidate_count: int  # of which these are a sample


@dataclass(frozen=True)
class ImageFeatures:
    proposal_features: np.ndarray  # (R, D) fc7
    is_negative: np.ndarray  # (R, K) whether each proposal is a negative for each class
    gt_features: np.ndarray  # (G, D) fc7
    gt_labels: np.ndarray  # (G,)
    regression_examples: RegressionExamples


class FeatureCache:
    """The proposals' features are on disk as float16, one file per image. The few positives stay in memory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.image_count = self.region_count = 0
        self.norm_sum = 0.0  # over the regions
        self.gt_features: list[np.ndarray] = []
        self.gt_labels: list[np.ndarray] = []
        self.regression_examples: list[RegressionExamples] = []

    def add_image(self, image: ImageFeatures) -> None:
        features = image.proposal_features.clip(max=np.finfo(np.float16).max).astype(np.float16)
        with report_write_errors(self.directory):
            self.directory.mkdir(exist_ok=True)
            contents = save({"features": features, "is_negative": image.is_negative})
            (self.directory / str(self.image_count)).write_bytes(contents)
        self.image_count += 1
        self.region_count += len(features)
        self.norm_sum += float(np.linalg.norm(image.proposal_features, axis=1).sum())
        self.gt_features.append(image.gt_features)
        self.gt_labels.append(image.gt_labels)
        self.regression_examples.append(image.regression_examples)

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each image's `proposal_features` and `is_negative`."""
        for index in range(self.image_count):
            arrays = load((self.directory / str(index)).read_bytes())
            yield arrays["features"].astype(np.float32), arrays["is_negative"]


@torch.inference_mode()
def extract_image_features(
    model: Model, sample: Sample, proposals: np.ndarray, proposal_count: int, regression_count: int
) -> ImageFeatures:
    """Use the first `proposal_count` of the (R, 4) `proposals`, and the first `regression_count` near an object."""
    settings, head = model.config.svm, model.detector.box_stages[0]
    gt_boxes, gt_labels = torch.tensor(sample.boxes[~sample.is_crowd]), sample.labels[~sample.is_crowd]
    all_proposals = torch.from_numpy(proposals)
    iou, gt_indices = ops.best_match(gt_boxes, all_proposals)
    candidate_rows = (iou > settings.ridge_iou).nonzero()[:, 0]
    regression_rows = candidate_rows[:regression_count]
    boxes = torch.cat([all_proposals[regression_rows], gt_boxes, all_proposals[:proposal_count]])

    batch = model.runner.prepare_image(read_image_array(sample.path, model.metadata.intensity_mapping), boxes.numpy())
    assert batch.proposals is not None
    features, rois = model.detector.backbone(batch), batch.proposals.to_rois()[: len(boxes)]
    regression_rois, classification_rois = rois.split([len(regression_rows), len(rois) - len(regression_rows)])
    pool5 = torch.cat(list(head.pooler.pool_in_chunks(features, regression_rois))).cpu().numpy()
    fc7 = torch.cat([head.body(pooled) for pooled in head.pooler.pool_in_chunks(features, classification_rois)])

    matched = gt_indices[regression_rows]
    offsets = ops.encode_boxes(all_proposals[regression_rows], gt_boxes[matched], model.config.head.offset_std)
    return ImageFeatures(
        fc7[len(gt_boxes) :].cpu().numpy(),
        _find_negatives(sample, all_proposals[:proposal_count], len(model.classes), settings.negative_iou),
        fc7[: len(gt_boxes)].cpu().numpy().copy(),  # a view would keep all of `fc7` in memory
        gt_labels,
        RegressionExamples(pool5, gt_labels[matched.numpy()], offsets.numpy(), len(candidate_rows)),
    )


def _find_negatives(sample: Sample, boxes: Tensor, class_count: int, negative_iou: float) -> np.ndarray:
    """Return (R, K). A region that overlaps an object is neither a positive nor a negative of that object's class."""
    is_negative = np.ones((len(boxes), class_count), bool)
    for label in np.unique(sample.labels):
        is_of_class = sample.labels == label
        iou, _ = ops.best_match(torch.tensor(sample.boxes[is_of_class]), boxes)
        is_in_crowd = is_mostly_inside(torch.tensor(sample.boxes[is_of_class & sample.is_crowd]), boxes)
        is_negative[:, label] = ((iou < negative_iou) & ~is_in_crowd).numpy()
    return is_negative
