"""Box geometry and box coding. Half-precision inputs are promoted to float32."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rcnn.ops.backend import get_constant

MAX_LOG_SCALE = math.log(1000 / 16)  # bounds the exponent in decoding, so that a large offset cannot overflow
EPSILON = 1e-12


def _promote(boxes: Tensor) -> Tensor:
    return boxes if boxes.dtype in (torch.float32, torch.float64) else boxes.float()


def to_center_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Convert (..., 4) boxes to (..., 2) centers and (..., 2) sizes, x first."""
    low, high = _promote(boxes).chunk(2, -1)
    return (low + high) / 2, high - low


def from_center_size(centers: Tensor, sizes: Tensor) -> Tensor:
    half_sizes = sizes / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], -1)


def grow_boxes(boxes: Tensor, fraction: float) -> Tensor:
    """Return (..., 4) boxes with the same centers, and sides that are longer by `fraction`."""
    centers, sizes = to_center_size(boxes)
    return from_center_size(centers, sizes * (1 + fraction))


def compute_min_side(boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.minimum(x2 - x1, y2 - y1)


def box_area(boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = _promote(boxes).unbind(-1)
    return (x2 - x1) * (y2 - y1)


def compute_intersection(a: Tensor, b: Tensor) -> Tensor:
    """Return the intersection areas of (..., 4) boxes. Shapes broadcast."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = _promote(a).unbind(-1), _promote(b).unbind(-1)
    return (ax2.minimum(bx2) - ax1.maximum(bx1)).relu_() * (ay2.minimum(by2) - ay1.maximum(by1)).relu_()


def paired_iou(a: Tensor, b: Tensor, generalised: bool = False) -> Tensor:
    """Return the elementwise IoU of (..., 4) boxes. Shapes broadcast, and a box of zero area gives 0.

    Generalized IoU (Rezatofighi et al., 2019) keeps decreasing, to -1, as disjoint boxes move apart.
    """
    intersection = compute_intersection(a, b)
    union = (box_area(a) + box_area(b) - intersection).clamp(min=EPSILON)
    if not generalised:
        return intersection / union
    enclosing_box = torch.cat([a[..., :2].minimum(b[..., :2]), a[..., 2:].maximum(b[..., 2:])], -1)
    enclosing_area = box_area(enclosing_box).clamp(min=EPSILON)
    return intersection / union - (enclosing_area - union) / enclosing_area


def to_planar(boxes: Tensor) -> Tensor:
    """Return (..., N, 4) boxes with each coordinate contiguous in memory, so that loops over N vectorize."""
    return boxes.mT.contiguous().mT


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the (..., N, M) IoU matrix of (..., N, 4) and (..., M, 4) boxes."""
    return paired_iou(a[..., None, :], to_planar(b)[..., None, :, :])


def clip_boxes(boxes: Tensor, size: tuple[int, int] | Tensor) -> Tensor:
    """Clip (..., 4) boxes to an image of `size` (H, W), or (B, ..., 4) boxes to the images of (B, 2) sizes."""
    if not isinstance(size, Tensor):
        return boxes.clamp(min=0).minimum(boxes.new_tensor([size[1], size[0]] * 2))
    heights, widths = size.unbind(1)
    limits = torch.stack([widths, heights, widths, heights], 1)
    return boxes.clamp(min=0).minimum(limits.view(-1, *[1] * (boxes.ndim - 2), 4))


def encode_boxes(source: Tensor, target: Tensor, std: Sequence[float] = (1, 1, 1, 1)) -> Tensor:
    """Return the (..., 4) offsets (dx, dy, dw, dh) from `source` to `target`, divided by `std` (R-CNN, appendix C)."""
    (source_center, source_size), (target_center, target_size) = to_center_size(source), to_center_size(target)
    source_size = source_size.clamp(min=EPSILON)
    shift = (target_center - source_center) / source_size
    log_scale = (target_size.clamp(min=EPSILON) / source_size).log()
    return torch.cat([shift, log_scale], -1) / get_constant(std, shift)


def decode_boxes(source: Tensor, offsets: Tensor, std: Sequence[float] = (1, 1, 1, 1)) -> Tensor:
    """Invert `encode_boxes`. Shapes broadcast. A side grows by a factor of 62.5 at most."""
    center, size = to_center_size(source)
    shift, log_scale = (offsets.to(size.dtype) * get_constant(std, size)).chunk(2, -1)
    return from_center_size(center + shift * size, size * log_scale.clamp(max=MAX_LOG_SCALE).exp())
