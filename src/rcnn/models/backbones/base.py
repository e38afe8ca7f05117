"""The interface of a backbone: an `ImageBatch` in, `Features` out."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from rcnn.errors import RcnnError
from rcnn.models.backbones.pretrained import Trunk
from rcnn.models.image_batch import ImageBatch
from rcnn.models.part import Features, Part
from rcnn.ops.normalization import normalize_pixels

FINE_STRIDE = 4


class Backbone(Part):
    """A pretrained trunk, whose maps a subclass combines into one map of `channels` for each of `strides`."""

    channels: int
    mean: Tensor  # (3, 1, 1) RGB from 0 to 255
    std: Tensor

    def __init__(self, trunk: Trunk, strides: Sequence[int]) -> None:
        super().__init__()
        self.trunk_spec, self.trunk, self.strides = trunk, trunk.network, tuple(strides)
        self.register_buffer("mean", 255 * torch.tensor(trunk.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(trunk.std).view(3, 1, 1))
        self.map_indices = _select_trunk_maps(trunk.strides, self.strides)
        self.map_channels = [trunk.channels[index] for index in self.map_indices]
        self.fine_index = max(sum(stride <= FINE_STRIDE for stride in trunk.strides) - 1, 0)
        self.fine_channels, self.fine_stride = trunk.channels[self.fine_index], trunk.strides[self.fine_index]

    def combine_maps(self, trunk_maps: list[Tensor]) -> list[Tensor]:
        """Convert the trunk's maps at `map_indices`, finest first, to one map per stride."""
        raise NotImplementedError

    def forward(self, images: ImageBatch) -> Features:
        maps, fine_map = self.compute_maps(self.normalize(images.pixels))
        return Features(maps, [1 / stride for stride in self.strides], images.sizes, fine_map)

    def normalize(self, pixels: Tensor) -> Tensor:
        return normalize_pixels(pixels, self.mean, self.std)

    def compute_maps(self, normalized_pixels: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the map of each stride, and the trunk's map at `fine_stride`."""
        trunk_maps = self.trunk(normalized_pixels)
        return self.combine_maps([trunk_maps[index] for index in self.map_indices]), trunk_maps[self.fine_index]

    def get_pretrained_layers(self) -> list[nn.Module]:
        return [self.trunk]

    def get_gating_layers(self) -> list[nn.Module]:
        """Return the trunk's squeeze-and-excitation blocks, which timm names `se`."""
        return [child for module in self.trunk.modules() for name, child in module.named_children() if name == "se"]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.trunk.eval()  # a detector's batches are too small to estimate batch norm statistics
        return self


def _select_trunk_maps(trunk_strides: Sequence[int], strides: tuple[int, ...]) -> list[int]:
    """Return the index of the trunk's last map at each stride from `strides[0]` on. A repeated stride selects all."""
    has_repeated_stride = len(set(strides)) < len(strides)
    if strides[0] not in trunk_strides or (
        has_repeated_stride and tuple(trunk_strides) != strides[: len(trunk_strides)]
    ):
        raise RcnnError(f"features.strides={list(strides)}: the backbone has maps at strides {list(trunk_strides)}")
    if has_repeated_stride:
        return list(range(len(trunk_strides)))
    return list({stride: index for index, stride in enumerate(trunk_strides) if stride >= strides[0]}.values())
