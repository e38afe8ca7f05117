"""Parts that are defined outside the package train with `Trainer`. docs/architecture.md refers to these examples."""

import copy

import torch
from support import CLASS_COLOURS, build_tiny_config, read_metrics
from torch import nn
from torch.nn import functional as F

import rcnn
from rcnn import ops
from rcnn.models.backbones.base import Backbone
from rcnn.models.backbones.pretrained import Trunk
from rcnn.models.box_heads.bodies import FullyConnectedBody
from rcnn.models.box_heads.quality import QualityHead
from rcnn.models.detector import Detector
from rcnn.models.instance_heads.base import InstanceHead
from rcnn.models.model import Model
from rcnn.models.part import LossTerm
from rcnn.models.poolers import RoIAlign
from rcnn.models.postprocessor import Postprocessor
from rcnn.models.proposal_generators.anchor_generator import AnchorGenerator
from rcnn.models.proposal_generators.rpn import RPN
from rcnn.models.proposal_generators.rpn_losses import QualityRPNLoss
from rcnn.models.region_matching import match_regions
from rcnn.storage.metadata import ModelMetadata
from rcnn.training.trainer import Trainer

CHANNELS = 32


class PlainNetwork(nn.Module):
    """Returns feature maps at strides 4 and 8."""

    def __init__(self):
        super().__init__()
        self.stem, self.downsample = nn.Conv2d(3, CHANNELS, 4, 4), nn.Conv2d(CHANNELS, CHANNELS, 3, 2, 1)

    def forward(self, pixels):
        fine_map = self.stem(pixels).relu()
        return [fine_map, self.downsample(fine_map).relu()]


class DilatedBackbone(Backbone):
    """One map at stride 8, whose receptive field a dilated convolution widens."""

    def __init__(self):
        super().__init__(Trunk(PlainNetwork(), channels=[CHANNELS, CHANNELS], strides=[4, 8]), strides=[8])
        self.channels = CHANNELS
        self.dilated_conv = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=2, dilation=2)

    def combine_maps(self, trunk_maps):
        return [trunk_maps[0] + self.dilated_conv(trunk_maps[0])]


class OffsetRefinementHead(InstanceHead):
    """Regresses each detection's box once more."""

    def __init__(self, pooler):
        super().__init__()
        self.pooler, self.regressor = pooler, nn.Linear(pooler.output_width, 4)

    def get_output_layers(self):
        return [self.regressor]

    def forward(self, features, regions):
        offsets = self.regressor(self.pooler(features, regions.to_rois())).view_as(regions.boxes)
        return ops.decode_boxes(regions.boxes, offsets, (0.02,) * 4)

    def predict(self, features, detections):
        return detections.with_boxes(self(features, detections))

    def compute_losses(self, features, regions, targets):
        matches = match_regions(regions, targets, positive_iou=0.6)
        losses = F.l1_loss(self(features, regions), matches.gt_boxes, reduction="none").mean(2) / 10
        return [LossTerm("refinement", (losses * matches.is_positive).sum(), matches.is_positive.sum())]


def test_external_backbone_and_head_train_and_predict(squares_directory, tmp_path):
    torch.manual_seed(0)
    config = build_tiny_config(**{"train.epochs": 15, "train.backbone_lr_factor": 0.5, "train.mixed_precision": False})
    backbone, pooler = DilatedBackbone(), RoIAlign(config.pool, CHANNELS)
    rpn = RPN(CHANNELS, config.rpn, AnchorGenerator(backbone.strides, config.rpn), QualityRPNLoss(config.rpn, 8))
    box_head = QualityHead(pooler, FullyConnectedBody(pooler.output_width, config.head), config.head, class_count=2)
    detector = Detector(backbone, rpn, [box_head], Postprocessor(config.head), [OffsetRefinementHead(pooler)])
    initial_weights = copy.deepcopy(dict(detector.named_parameters()))

    dataset = rcnn.read_dataset(squares_directory)
    model = Model(detector, config, ModelMetadata("custom", dataset.classes, dataset.class_ids))
    Trainer(model, dataset.split("train"), None, tmp_path).run(lambda trainer: trainer.train_phase("training"))

    assert not [name for name, weight in detector.named_parameters() if torch.equal(weight, initial_weights[name])]
    first, *_, last = read_metrics(tmp_path)
    assert last["losses"]["refinement"] < first["losses"]["refinement"]
    assert set(model.predict(dataset[0].path).labels) == set(CLASS_COLOURS)
    assert rcnn.evaluate(model, dataset).ap50 > 0.8
