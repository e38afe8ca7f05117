"""The anchors of every cell of every feature map."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rcnn import ops
from rcnn.ops.backend import get_constant
from rcnn.settings.proposal_generators import RPNSettings


class AnchorGenerator:
    """Anchors centered on the cells (Faster R-CNN, section 3.1.1)."""

    def __init__(self, strides: Sequence[int], settings: RPNSettings) -> None:
        self.strides = tuple(strides)
        sides = settings.anchor_sides or [[scale * stride for scale in settings.anchor_scales] for stride in strides]
        self.anchors_per_cell = len(sides[0]) * len(settings.anchor_ratios)
        # For each level, the flattened (S, 4) anchors of its first cell.
        self.cell_anchors = [
            self.build_cell_anchors(level_sides, settings.anchor_ratios, stride).flatten().tolist()
            for level_sides, stride in zip(sides, strides, strict=True)
        ]

    def build_cell_anchors(self, sides: Sequence[float], ratios: Sequence[float], stride: int) -> Tensor:
        return ops.base_anchors(sides, ratios, stride)

    def get_cell_size(self, maps: Sequence[Tensor], level: int) -> tuple[int, int]:
        return self.strides[level], self.strides[level]

    def __call__(self, maps: Sequence[Tensor]) -> Tensor:
        """Return (A, 4) float32 anchors, ordered by level, row, column, shape."""
        template = maps[0].new_empty(0, dtype=torch.float32)
        anchors = []
        for level, (feature_map, cell_anchors) in enumerate(zip(maps, self.cell_anchors, strict=True)):
            base = get_constant(cell_anchors, template).view(-1, 4)
            anchors.append(ops.grid_anchors(base, self.get_cell_size(maps, level), *feature_map.shape[2:]))
        return torch.cat(anchors)


class TorchvisionAnchorGenerator(AnchorGenerator):
    """Anchors rounded to whole pixels around the cells' corners, with the cell size derived from the image size."""

    def build_cell_anchors(self, sides: Sequence[float], ratios: Sequence[float], stride: int) -> Tensor:
        return ops.base_anchors(sides, ratios, 0).round()

    def get_cell_size(self, maps: Sequence[Tensor], level: int) -> tuple[int, int]:
        height, width = (side * self.strides[0] for side in maps[0].shape[2:])
        return height // maps[level].shape[2], width // maps[level].shape[3]
