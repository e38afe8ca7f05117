"""Anchors: reference boxes repeated at every cell of a feature map (Faster R-CNN, section 3.1.1)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rcnn.ops.boxes import from_center_size


def base_anchors(sides: Sequence[float], ratios: Sequence[float], stride: float) -> Tensor:
    """Return (ratios x sides, 4) boxes centered on the first cell. A ratio is height / width, and varies slowest."""
    sizes = torch.tensor([(side / ratio**0.5, side * ratio**0.5) for ratio in ratios for side in sides], device="cpu")
    return from_center_size(torch.full_like(sizes, stride / 2), sizes)


def grid_anchors(base: Tensor, stride: float | tuple[int, int], height: int, width: int) -> Tensor:
    """Shift `base` (S, 4) to every cell -> (H W S, 4), ordered by row, column, shape. `stride` may be (y, x)."""
    stride_y, stride_x = stride if isinstance(stride, tuple) else (stride, stride)
    rows = torch.arange(height, device=base.device) * stride_y
    columns = torch.arange(width, device=base.device) * stride_x
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return (torch.stack([x, y, x, y], -1).view(-1, 1, 4) + base).flatten(0, 1)
