"""Faster R-CNN under the names that courses use, which come from ChainerCV and simple-faster-rcnn-pytorch.

Only here are boxes (y_min, x_min, y_max, x_max) and offsets (dy, dx, dh, dw). Sizes are (H, W), after resizing.
Functions and creators return NumPy arrays for NumPy arrays, and tensors for tensors. The library's own parts do the
work: this module swaps x and y, adds a batch axis of 1, and removes the padding. Sampling follows torch's global seed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rcnn import ops
from rcnn.models.box_heads.bodies import FullyConnectedBody
from rcnn.models.box_heads.softmax import SoftmaxHead, sample_regions
from rcnn.models.padded_instances import PaddedInstances
from rcnn.models.part import Targets
from rcnn.models.poolers import RoIPool
from rcnn.models.proposal_generators.anchor_generator import AnchorGenerator
from rcnn.models.proposal_generators.rpn import RPN, select_proposals
from rcnn.models.proposal_generators.rpn_losses import SampledRPNLoss
from rcnn.ops.matching import IGNORED
from rcnn.settings.heads import BoxHeadSettings, PoolerSettings
from rcnn.settings.proposal_generators import RPNSettings

__all__ = [
    "AnchorTargetCreator",
    "ProposalCreator",
    "ProposalTargetCreator",
    "RegionProposalNetwork",
    "RoIHead",
    "bbox2loc",
    "bbox_iou",
    "enumerate_shifted_anchor",
    "generate_anchor_base",
    "loc2bbox",
]

Array = np.ndarray | Tensor
_SWAP_XY = [1, 0, 3, 2]
_ANCHOR_BASE_SIZE = 16  # pixels; the courses' RPN keeps it at every stride
_VGG16_CHANNELS, _VGG16_FC_WIDTH = 512, 4096


def generate_anchor_base(
    base_size: float = 16, ratios: Sequence[float] = (0.5, 1, 2), anchor_scales: Sequence[float] = (8, 16, 32)
) -> np.ndarray:
    """Return (ratios x scales, 4) anchors centered on the first cell. A ratio is height / width, and varies slowest."""
    return ops.base_anchors([base_size * scale for scale in anchor_scales], ratios, base_size)[:, _SWAP_XY].numpy()


def enumerate_shifted_anchor(anchor_base: Array, feat_stride: float, height: int, width: int) -> Array:
    """Return (H W A, 4) anchors: `anchor_base` at every cell, ordered by row, column, shape."""
    return _to_yxyx(ops.grid_anchors(_to_xyxy(anchor_base), feat_stride, height, width), anchor_base)


def bbox_iou(a: Array, b: Array) -> Array:
    """Return the (N, K) IoU of (N, 4) and (K, 4) boxes."""
    return _convert_like(ops.box_iou(_to_xyxy(a), _to_xyxy(b, a)), a)


def bbox2loc(src: Array, dst: Array) -> Array:
    """Return the (R, 4) offsets that transform the boxes `src` into `dst`."""
    return _to_yxyx(ops.encode_boxes(_to_xyxy(src), _to_xyxy(dst, src)), src)


def loc2bbox(src: Array, loc: Array) -> Array:
    """Return the (R, 4) boxes `src` with the (R, 4) offsets `loc` applied."""
    return _to_yxyx(ops.decode_boxes(_to_xyxy(src, loc), _to_xyxy(loc)), loc if isinstance(loc, Tensor) else src)


class ProposalCreator:
    """Selects one image's RoIs from the RPN's outputs. `n_test_*` apply if `parent_model` is in eval mode."""

    def __init__(
        self,
        parent_model: Any = None,
        nms_thresh: float = 0.7,
        n_train_pre_nms: int = 12000,
        n_train_post_nms: int = 2000,
        n_test_pre_nms: int = 6000,
        n_test_post_nms: int = 300,
        min_size: float = 16,
    ) -> None:
        self.parent_model = parent_model
        self.settings = RPNSettings(
            nms_iou=nms_thresh,
            train_candidates=n_train_pre_nms,
            train_proposals=n_train_post_nms,
            test_candidates=n_test_pre_nms,
            test_proposals=n_test_post_nms,
            min_size=min_size,
        )

    def __call__(self, loc: Array, score: Array, anchor: Array, img_size: Sequence[int], scale: float = 1.0) -> Array:
        """From (S, 4) offsets, (S,) foreground scores and (S, 4) anchors, return (R, 4) RoIs, best first."""
        boxes = ops.decode_boxes(_to_xyxy(anchor, loc), _to_xyxy(loc))
        scores = _to_tensor(score, loc).float().reshape(1, -1)
        is_training = self.parent_model is None or self.parent_model.training
        _, proposals = select_proposals(
            boxes[None], scores, _build_sizes(img_size, boxes), boxes.new_tensor([scale]), self.settings, is_training
        )
        return _to_yxyx(proposals.boxes[proposals.is_valid], loc)


class RegionProposalNetwork(nn.Module):
    """The RPN, with its anchors and its `ProposalCreator`."""

    def __init__(
        self,
        in_channels: int = 512,
        mid_channels: int = 512,
        ratios: Sequence[float] = (0.5, 1, 2),
        anchor_scales: Sequence[float] = (8, 16, 32),
        feat_stride: int = 16,
        proposal_creator_params: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        sides = tuple(_ANCHOR_BASE_SIZE * scale for scale in anchor_scales)
        settings = RPNSettings(channels=mid_channels, anchor_ratios=tuple(ratios), anchor_sides=(sides,))
        self.rpn = RPN(in_channels, settings, AnchorGenerator([feat_stride], settings), SampledRPNLoss(settings))
        self.anchor_offset = (_ANCHOR_BASE_SIZE - feat_stride) / 2  # from a cell's center to that of the anchor base
        self.proposal_layer = ProposalCreator(self, **(proposal_creator_params or {}))

    def forward(self, x: Tensor, img_size: Sequence[int], scale: float = 1.0) -> tuple[Tensor, ...]:
        """From a (N, C, H, W) map, return five tensors.

        `rpn_locs` (N, HWA, 4), `rpn_scores` (N, HWA, 2), `rois` (R, 4), `roi_indices` (R,) and `anchor` (HWA, 4).
        """
        output = self.rpn([x])
        locs, anchor = output.offsets[..., _SWAP_XY], output.anchors[:, _SWAP_XY] + self.anchor_offset
        rois = [
            _to_tensor(self.proposal_layer(loc, score, anchor, img_size, scale))
            for loc, score in zip(locs.detach(), output.objectness.detach(), strict=True)
        ]
        roi_counts = torch.tensor([len(image_rois) for image_rois in rois], device=x.device)
        return locs, output.logits, torch.cat(rois), torch.repeat_interleave(roi_counts), anchor


class RoIHead(nn.Module):
    """RoI pooling, two fully connected layers, and the output layers. `n_class` includes the background.

    `classifier` replaces the two layers. Its input is (R, C x roi_size x roi_size), flattened with the channels
    outermost, as torchvision's VGG16 classifier expects.
    """

    def __init__(
        self, n_class: int, roi_size: int = 7, spatial_scale: float = 1 / 16, classifier: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.n_class, self.roi_size, self.spatial_scale = n_class, roi_size, spatial_scale
        pooler, settings = RoIPool(PoolerSettings(roi_size), _VGG16_CHANNELS), BoxHeadSettings(width=_VGG16_FC_WIDTH)
        if classifier is None:
            classifier = FullyConnectedBody(pooler.output_width, settings)
        widths = [layer.out_features for layer in classifier.modules() if isinstance(layer, nn.Linear)]
        settings = replace(settings, width=widths[-1] if widths else pooler.output_width)
        self.head = SoftmaxHead(pooler, classifier, settings, n_class - 1)

    def forward(self, x: Tensor, rois: Array, roi_indices: Array) -> tuple[Tensor, Tensor]:
        """Return `roi_cls_locs` (R, 4 n_class), whose background offsets are 0, and `roi_scores` (R, n_class)."""
        indexed_rois = torch.cat([_to_tensor(roi_indices, x).float()[:, None], _to_xyxy(rois, x)], 1)
        hidden = self.head.body(ops.roi_pool(x, indexed_rois, self.roi_size, self.spatial_scale).flatten(1))
        locs = self.head.box_regressor(hidden).unflatten(1, (-1, 4))[..., _SWAP_XY].flatten(1)
        return nn.functional.pad(locs, (4, 0)), self.head.compute_logits(hidden)


class AnchorTargetCreator:
    """Computes the RPN's training targets."""

    def __init__(
        self, n_sample: int = 256, pos_iou_thresh: float = 0.7, neg_iou_thresh: float = 0.3, pos_ratio: float = 0.5
    ) -> None:
        settings = RPNSettings(
            samples=n_sample, positive_iou=pos_iou_thresh, negative_iou=neg_iou_thresh, positive_share=pos_ratio
        )
        self.loss = SampledRPNLoss(settings)

    def __call__(self, bbox: Array, anchor: Array, img_size: Sequence[int]) -> tuple[Array, Array]:
        """Return `loc` (S, 4) and `label` (S,) for all anchors. A label is 1, 0, or -1 to ignore the anchor."""
        anchors, gt_boxes = _to_xyxy(anchor), _to_xyxy(bbox, anchor)
        gt_indices, labels, is_inside = self._label_anchors(gt_boxes, anchors, img_size)
        offsets = ops.encode_boxes(anchors, gt_boxes[gt_indices] if len(gt_boxes) else anchors)
        return _to_yxyx(torch.where(is_inside[:, None], offsets, 0), anchor), _convert_like(labels, anchor)

    def create_label(self, bbox: Array, anchor: Array, img_size: Sequence[int]) -> tuple[Array, Array]:
        """Return `argmax_ious` and `label` for the anchors inside the image."""
        gt_indices, labels, is_inside = self._label_anchors(_to_xyxy(bbox, anchor), _to_xyxy(anchor), img_size)
        return _convert_like(gt_indices[is_inside], anchor), _convert_like(labels[is_inside], anchor)

    def _label_anchors(self, gt_boxes: Tensor, anchors: Tensor, img_size: Sequence[int]) -> tuple[Tensor, ...]:
        """Return each anchor's ground-truth index, its label, and whether it lies inside the image, all (S,)."""
        sizes, targets = _build_sizes(img_size, anchors), _build_targets(gt_boxes, gt_boxes.new_zeros(len(gt_boxes)))
        indices, sampled_labels, gt_indices = self.loss.sample_anchors(anchors, sizes, targets)
        is_sampled = sampled_labels != IGNORED
        labels = torch.full_like(gt_indices[0], IGNORED)
        labels[indices[is_sampled]] = sampled_labels[is_sampled]
        return gt_indices[0], labels, self.loss.find_eligible_anchors(anchors, sizes)[0]


class ProposalTargetCreator:
    """Samples the RoIs that the head trains on, and computes their targets."""

    def __init__(
        self,
        n_sample: int = 128,
        pos_ratio: float = 0.25,
        pos_iou_thresh: float = 0.5,
        neg_iou_thresh_hi: float = 0.5,
        neg_iou_thresh_lo: float = 0.0,
    ) -> None:
        self.settings = BoxHeadSettings(
            samples=n_sample,
            positive_share=pos_ratio,
            positive_ious=(pos_iou_thresh,),
            background_iou=(neg_iou_thresh_lo, neg_iou_thresh_hi),
        )

    def __call__(
        self,
        roi: Array,
        bbox: Array,
        label: Array,
        loc_normalize_mean: Sequence[float] = (0, 0, 0, 0),
        loc_normalize_std: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    ) -> tuple[Array, Array, Array]:
        """Return `sample_roi`, `gt_roi_loc` and `gt_roi_label`. Positives come first, and label 0 is background."""
        gt_boxes = _to_xyxy(bbox, roi)
        targets = _build_targets(gt_boxes, _to_tensor(label, roi))
        sampled = sample_regions(_pad_boxes(torch.cat([_to_xyxy(roi), gt_boxes])), targets, self.settings)
        boxes = sampled.rois[sampled.is_valid, 1:]
        loc = ops.encode_boxes(boxes, sampled.gt_boxes[sampled.is_valid] if len(gt_boxes) else boxes)[:, _SWAP_XY]
        loc = (loc - loc.new_tensor(loc_normalize_mean)) / loc.new_tensor(loc_normalize_std)
        return _to_yxyx(boxes, roi), _convert_like(loc, roi), _convert_like(sampled.classes[sampled.is_valid], roi)


def _pad_boxes(boxes: Tensor) -> PaddedInstances:
    """Return (N, 4) `boxes` as a batch of one image. One padding row is added, since the parts need a row."""
    is_valid = torch.arange(len(boxes) + 1, device=boxes.device) < len(boxes)
    return PaddedInstances(nn.functional.pad(boxes, (0, 0, 0, 1))[None], is_valid[None])


def _build_targets(gt_boxes: Tensor, gt_labels: Tensor) -> Targets:
    gt_instances = replace(_pad_boxes(gt_boxes), labels=nn.functional.pad(gt_labels.long(), (0, 1))[None])
    seeds = torch.randint(2**31, (1,), device="cpu").to(gt_boxes.device)
    return Targets(gt_instances, gt_boxes.new_zeros(1, 0, 4), seeds)


def _build_sizes(img_size: Sequence[int], template: Tensor) -> Tensor:
    height, width = img_size
    return template.new_tensor([[int(height), int(width)]])


def _to_tensor(values: Array, template: Array | None = None) -> Tensor:
    """Return `values` as a tensor, on the device of `template` if that is a tensor."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    return tensor.to(template.device) if isinstance(template, Tensor) else tensor


def _to_xyxy(boxes: Array, template: Array | None = None) -> Tensor:
    tensor = _to_tensor(boxes, template).float()
    if tensor.numel() and tensor.shape[-1] != 4:
        raise ValueError(f"expected (N, 4) boxes or offsets, got {tuple(tensor.shape)}")
    return (tensor if tensor.numel() else tensor.view(0, 4))[..., _SWAP_XY]


def _to_yxyx(boxes: Tensor, template: Array) -> Array:
    return _convert_like(boxes[..., _SWAP_XY], template)


def _convert_like(result: Tensor, template: Array) -> Array:
    """Return `result` as a NumPy array, unless `template` is a tensor."""
    return result if isinstance(template, Tensor) else result.detach().cpu().numpy()
