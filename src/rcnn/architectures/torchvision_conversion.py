"""Conversion of a torchvision `FasterRCNN` module to a `Config` and a `Detector` that give the same detections."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.ops import FrozenBatchNorm2d

from rcnn.architectures.torchvision import ARCHITECTURE
from rcnn.config import Config
from rcnn.errors import RcnnError
from rcnn.models.backbones.folding import fuse_conv_and_norm
from rcnn.models.backbones.pretrained import TORCHVISION_PREFIX
from rcnn.models.build import build_detector
from rcnn.models.detector import Detector
from rcnn.models.image_batch import SIZE_DIVISOR

# By the number of residual blocks, and whether they are bottlenecks.
RESNET_DEPTHS = {(8, False): 18, (16, False): 34, (16, True): 50, (33, True): 101, (50, True): 152}


@torch.no_grad()
def convert_module(module: Any, classes: Sequence[str | None]) -> tuple[Detector, Config, list[int]]:
    """Return a detector for the `classes` that are not None, its configuration, and their labels in `module`.

    `module` is not modified.
    """
    if type(module) is not FasterRCNN:
        raise RcnnError(f"expected one of torchvision's FasterRCNN models, not {type(module).__name__}")
    label_count = module.roi_heads.box_predictor.cls_score.out_features - 1
    if label_count != len(classes):
        raise RcnnError(
            f"the model has {label_count} classes besides the background, but {len(classes)} names were given"
        )
    used_labels = [label for label, name in enumerate(classes, 1) if name is not None]
    if not used_labels or len(set(classes) - {None}) < len(used_labels):
        raise RcnnError("the class names must differ from each other, and at least one must be given")
    try:
        config = _read_config(module).with_settings({"head.unused_classes": label_count - len(used_labels)})
        with torch.random.fork_rng(devices=[]):
            detector = build_detector(config, len(used_labels)).eval()
        _copy_weights(module, detector, used_labels)
    except (AttributeError, KeyError, ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise RcnnError(
            "only a Faster R-CNN with a ResNet or MobileNetV3-Large, an FPN and batch norm can be imported, "
            f"and this one differs ({type(error).__name__}: {cause})"
        ) from error
    return detector, config, used_labels


def _read_config(module: Any) -> Config:
    transform, trunk, channels = module.transform, module.backbone.body, module.backbone.out_channels
    if transform.fixed_size or transform.size_divisible != SIZE_DIVISOR:
        raise ValueError("its transform has a fixed_size or another size_divisible")
    if hasattr(trunk, "layer1"):
        blocks = [block for name, stage in trunk.named_children() if name.startswith("layer") for block in stage]
        depth = RESNET_DEPTHS[len(blocks), hasattr(blocks[0], "conv3")]
        backbone, strides, frozen_stride = f"resnet{depth}", [4, 8, 16, 32, 64], 4
    else:
        backbone, strides, frozen_stride = "mobilenet_v3_large", [32, 32, 64], 8
    settings = {
        "backbone": TORCHVISION_PREFIX + backbone,
        "input": {"short_side": transform.min_size[-1], "long_side": transform.max_size},
        "features": {"strides": strides, "pyramid_channels": channels, "frozen_stride": frozen_stride},
        "rpn": {"channels": channels, **_read_rpn_settings(module.rpn)},
        "pool": _read_pooler_settings(module.roi_heads.box_roi_pool, list(trunk.return_layers.values()), strides),
        "head": _read_head_settings(module.roi_heads),
    }
    return ARCHITECTURE.config.with_settings(settings)


def _read_rpn_settings(rpn: Any) -> dict[str, Any]:
    (anchor_ratios,) = {tuple(ratios) for ratios in rpn.anchor_generator.aspect_ratios}  # equal on all levels
    return {
        "depth": len(rpn.head.conv),
        "anchor_sides": rpn.anchor_generator.sizes,
        "anchor_ratios": anchor_ratios,
        "positive_iou": rpn.proposal_matcher.high_threshold,
        "negative_iou": rpn.proposal_matcher.low_threshold,
        "samples": rpn.fg_bg_sampler.batch_size_per_image,
        "positive_share": rpn.fg_bg_sampler.positive_fraction,
        "min_size": rpn.min_size,
        "min_score": rpn.score_thresh,
        "nms_iou": rpn.nms_thresh,
        "train_candidates": rpn._pre_nms_top_n["training"],
        "train_proposals": rpn._post_nms_top_n["training"],
        "test_candidates": rpn._pre_nms_top_n["testing"],
        "test_proposals": rpn._post_nms_top_n["testing"],
    }


def _read_pooler_settings(pooler: Any, map_names: list[str], strides: list[int]) -> dict[str, Any]:
    pooled_strides = [strides[int(name)] for name in pooler.featmap_names if name in map_names]
    if pooled_strides != strides[: len(pooled_strides)]:
        raise ValueError(f"its featmap_names {pooler.featmap_names} are not the finest levels")
    (size,) = set(pooler.output_size)  # square
    # torchvision adds 1e-6 to a box's level and rounds it down. `RoIAlign` rounds to the nearest level.
    level_offset = math.log2(strides[0]) - pooler.canonical_level + 0.5 - 1e-6
    return {
        "size": size,
        "samples": max(pooler.sampling_ratio, 0),
        "ideal_side": pooler.canonical_scale * 2**level_offset,
        "maps": len(set(pooled_strides)),
    }


def _read_head_settings(heads: Any) -> dict[str, Any]:
    return {
        "convolutions": sum(isinstance(layer, nn.Conv2d) for layer in heads.box_head.modules()),
        "width": heads.box_predictor.cls_score.in_features,
        "positive_ious": [heads.proposal_matcher.high_threshold],
        "background_iou": [0.0, heads.proposal_matcher.low_threshold],
        "offset_std": [1 / weight for weight in heads.box_coder.weights],
        "samples": heads.fg_bg_sampler.batch_size_per_image,
        "positive_share": heads.fg_bg_sampler.positive_fraction,
        "nms_iou": heads.nms_thresh,
        "min_score": max(heads.score_thresh, 0),
        "max_detections": heads.detections_per_img,
    }


def _copy_weights(module: Any, detector: Detector, used_labels: list[int]) -> None:
    """Both networks list their convolutions and linear layers in the same order."""
    backbone, head = detector.backbone, detector.box_stages[0]
    layers = {name: layer for name, layer in detector.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)}
    for (name, layer), (source, weight, bias) in zip(layers.items(), _list_folded_layers(module), strict=True):
        if layer is head.body.fc6:  # columns from (C, h, w) to (h, w, C) order
            weight = weight.unflatten(1, (backbone.channels, -1)).transpose(1, 2).flatten(1)
        elif layer is head.classifier:  # unused labels still take their share of the softmax, as background rows
            rows = [label for label in range(len(weight)) if label not in used_labels] + used_labels
            weight, bias = weight[rows], bias[rows]
        elif layer is head.box_regressor:
            weight, bias = (values.unflatten(0, (-1, 4))[used_labels].flatten(0, 1) for values in (weight, bias))
        if any(getattr(layer, option, None) != getattr(source, option, None) for option in ("stride", "dilation")):
            raise ValueError(f"{name} has another stride or dilation")
        if not (weight.isfinite().all() and bias.isfinite().all()):
            raise ValueError(f"the weights of {name} are not finite")
        layer.load_state_dict({"weight": weight, "bias": bias})
    backbone.mean.copy_(255 * torch.as_tensor(module.transform.image_mean).view(3, 1, 1))
    backbone.std.copy_(255 * torch.as_tensor(module.transform.image_std).view(3, 1, 1))


def _list_folded_layers(module: nn.Module) -> list[tuple[nn.Module, Tensor, Tensor]]:
    """Return each convolution and linear layer, with its weight and bias after folding the batch norm that follows."""
    layers: list[Any] = []
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layers.append((layer, layer.weight, layer.bias))
        elif isinstance(layer, nn.BatchNorm2d | FrozenBatchNorm2d):
            conv = layers[-1][0]
            layers[-1] = (conv, *fuse_conv_and_norm(conv, layer))
        elif list(layer.parameters(recurse=False)):
            raise ValueError(f"it has a {type(layer).__name__}")
    return layers
