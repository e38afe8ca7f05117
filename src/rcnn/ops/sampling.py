"""Random sampling of training examples, with fixed output shapes."""

import torch
from torch import Tensor

from rcnn.ops.matching import NEGATIVE, POSITIVE
from rcnn.ops.selection import select_top_k, sort_valid_first

_MASK_32 = 2**32 - 1


def draw_uniform(seeds: Tensor, counters: Tensor, stream: int) -> Tensor:
    """Return (B, N) float32 values in (0, 1]: a hash of `seeds` (B,), `counters` (N,) or (B, N), and `stream`.

    Having no generator state, an image's values depend on neither the device, the batch nor the rank that holds it,
    and a CUDA graph can replay them. Different uses within a step take different streams.
    """
    state = counters * 0x61C88647 + (seeds[:, None] + stream * 0x3C6EF372)
    for _ in range(2):
        state &= _MASK_32
        state = (state ^ (state >> 16)) * 0x45D9F3B
    return (((state & _MASK_32) >> 8) + 1) * 2.0**-24


def draw_priorities(seeds: Tensor, is_valid: Tensor, stream: int) -> Tensor:
    """Return `draw_uniform` values for the valid rows of a (B, N) mask, whatever padding lies between them, else 0."""
    return draw_uniform(seeds, is_valid.cumsum(1), stream) * is_valid


def subsample_labels(labels: Tensor, priorities: Tensor, count: int, positive_fraction: float) -> tuple[Tensor, Tensor]:
    """Select up to `count` examples per image from (B, N) `labels`, highest positive `priorities` first.

    Positives come first and take at most `positive_fraction` of `count`. Negatives fill the rest. Returns indices
    and their validity, both (B, M) with M <= count.
    """
    indices, is_valid = [], []
    for label, limit in ((POSITIVE, round(count * positive_fraction)), (NEGATIVE, count)):
        label_priorities = priorities * (labels == label)
        indices.append(select_top_k(label_priorities, limit))
        is_valid.append(label_priorities.gather(1, indices[-1]) > 0)
    order = sort_valid_first(torch.cat(is_valid, 1))[:, :count]
    return torch.cat(indices, 1).gather(1, order), torch.cat(is_valid, 1).gather(1, order)


def sample(
    labels: Tensor, count: int, positive_share: float, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Return the indices of random positives and negatives among (N,) `labels`, at most `count` in total.

    `generator` is a CPU generator, so that a seed draws the same sample on every device.
    """
    priorities = 1 - torch.rand(1, len(labels), generator=generator).to(labels.device)
    indices, is_valid = subsample_labels(labels[None], priorities, count, positive_share)
    indices = indices[is_valid]
    return indices[labels[indices] == POSITIVE], indices[labels[indices] == NEGATIVE]
