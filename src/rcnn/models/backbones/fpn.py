"""The feature pyramid network (Lin et al., 2017): coarse, semantic maps are added to fine, well-localized ones."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rcnn.models.backbones.base import Backbone
from rcnn.models.backbones.pretrained import Trunk
from rcnn.ops.normalization import MapNorm
from rcnn.settings.backbone import FeatureSettings


class FPNBackbone(Backbone):
    """Levels beyond the trunk's last map subsample the previous level.

    The paper's pyramid is linear. With `settings.normed` there is a normalization and a ReLU between its two layers:
    activations differ a hundredfold between trunks, and the normalization lets one learning rate suit all.
    """

    def __init__(self, trunk: Trunk, settings: FeatureSettings) -> None:
        super().__init__(trunk, settings.strides)
        self.channels, self.is_normalized = settings.pyramid_channels, settings.normed
        self.lateral_convs = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(channels, self.channels, 1), MapNorm(self.channels) if settings.normed else nn.Identity()
            )
            for channels in self.map_channels
        )
        self.output_convs = nn.ModuleList(
            nn.Conv2d(self.channels, self.channels, 3, padding=1) for _ in self.map_channels[: len(self.strides)]
        )

    def combine_maps(self, trunk_maps: Sequence[Tensor]) -> list[Tensor]:
        merged = [conv(level) for conv, level in zip(self.lateral_convs, trunk_maps, strict=True)]
        for index in reversed(range(len(merged) - 1)):
            _add_upsampled(merged[index], merged[index + 1])
        outputs = [
            conv(F.relu(level) if self.is_normalized else level)
            for conv, level in zip(self.output_convs, merged, strict=False)
        ]
        while len(outputs) < len(self.strides):
            outputs.append(F.max_pool2d(outputs[-1], 1, 2))
        return outputs


def _add_upsampled(fine: Tensor, coarse: Tensor) -> None:
    is_eager_inference = not (torch.is_grad_enabled() or torch.compiler.is_exporting())
    if is_eager_inference and fine.shape[2:] == (2 * coarse.shape[2], 2 * coarse.shape[3]):
        fine.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).add_(coarse[:, :, :, None, :, None])  # no upsampled copy
    else:
        fine += F.interpolate(coarse, size=fine.shape[2:])
