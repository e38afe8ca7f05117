"""Row selection in padded (B, N, ...) tensors. On CUDA no result's shape depends on a tensor's values."""

from typing import cast

import torch
from torch import Tensor

from rcnn.ops.backend import has_static_shapes


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return (B, M, ...) rows of `values` (B, N, ...) at `indices` (B, M)."""
    if torch.compiler.is_exporting():  # the batch size is 1, and ONNX's Gather is faster than GatherElements
        return values.index_select(1, indices[0])
    expanded = indices.view(*indices.shape, *[1] * (values.ndim - 2)).expand(-1, -1, *values.shape[2:])
    return values.gather(1, expanded)


def select_top_k(scores: Tensor, count: int) -> Tensor:
    """Return the (B, count) indices of the highest float32 (B, N) `scores`, descending. The lower index wins a tie."""
    count = cast(int, torch.sym_min(count, scores.shape[1]))
    if torch.compiler.is_exporting():
        return scores.topk(count).indices  # ONNX's TopK specifies this tie rule
    if not scores.is_cpu:
        return scores.argsort(dim=1, descending=True, stable=True)[:, :count]
    # A partial sort is faster on a CPU, but not stable. These unique keys order as (score, -index) does.
    bits = scores.contiguous().view(torch.int32).long()
    keys = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits) * 2**32 - torch.arange(scores.shape[1])
    return keys.topk(count).indices


def sort_valid_first(is_valid: Tensor) -> Tensor:
    """Return the (B, N) permutation that moves the valid rows to the front and keeps their order."""
    return select_top_k(is_valid.float(), is_valid.shape[1])


def get_capacity(is_valid: Tensor, multiple: int = 1) -> int:
    """Return the number of rows to keep of a (B, N) mask whose valid rows come first.

    That is N under static shapes. Otherwise it is what the batch needs, at least 1, rounded up to `multiple`.
    """
    row_count = is_valid.shape[1]
    if torch.compiler.is_exporting():
        capacity = cast(int, is_valid.sum().clamp(min=1).item())
        torch._check(capacity >= 1)
        torch._check(capacity <= row_count)
        return capacity
    if has_static_shapes(is_valid.device):
        return row_count
    required = max(int(is_valid.sum(1).max()), 1)
    return min(-(-required // multiple) * multiple, row_count)
