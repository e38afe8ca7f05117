import pytest
import torch
from torch import nn
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d

from rcnn.architectures.torchvision_names import TORCHVISION_BUILDERS


@pytest.fixture(scope="session")
def build_torchvision_model():
    """A function that builds torchvision's models, with random weights that give varied scores and boxes."""

    def build_model(architecture, num_classes=4, frozen_eps=None, **options):
        torch.manual_seed(0)
        options = {"min_size": 150, "max_size": 250, "rpn_post_nms_top_n_test": 30} | options
        name = TORCHVISION_BUILDERS[architecture]
        model = models.get_model(name, num_classes=num_classes, weights_backbone=None, **options)
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.momentum = None
                nn.init.uniform_(norm.weight, 0.2, 0.6)
                nn.init.uniform_(norm.bias, 0, 0.5)
        target = {"boxes": torch.tensor([[9.0, 9, 60, 60]]), "labels": torch.tensor([1])}
        with torch.no_grad():
            model.roi_heads.fg_bg_sampler.batch_size_per_image = 16
            model.train()([torch.rand(3, 100, 130)] * 2, [target] * 2)  # sets the running statistics
            for layer in (model.rpn.head.cls_logits, model.roi_heads.box_predictor.cls_score):
                layer.weight *= 10
        for layer_name, norm in list(model.backbone.body.named_modules()):
            if frozen_eps is not None and isinstance(norm, nn.BatchNorm2d):
                frozen_norm = FrozenBatchNorm2d(norm.num_features, frozen_eps)
                frozen_norm.load_state_dict(norm.state_dict())
                model.backbone.body.set_submodule(layer_name, frozen_norm)
        return model.eval()

    return build_model
