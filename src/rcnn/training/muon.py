"""Muon (Jordan et al., 2024): Nesterov momentum, approximately orthogonalized for each weight matrix.

torch's implementation takes only 2-D parameters and computes in bfloat16, which most CPUs emulate slowly.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATION_COUNT = 5
BLOCK_ROWS = 64  # orthogonalizing blocks of rows trains as well as whole matrices do, in a quarter of the time
ADAMW_UPDATE_RMS = 0.2  # updates are scaled to AdamW's size (Liu et al., 2025), so the two share a learning rate


def orthogonalize(matrices: Sequence[Tensor]) -> list[Tensor]:
    """In each block along a matrix's shorter axis, move the singular values near 1 and keep the singular vectors."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    is_tall = [matrix.shape[0] > matrix.shape[1] for matrix in matrices]
    blocks = [_split_blocks(matrix.T if tall else matrix) for matrix, tall in zip(matrices, is_tall, strict=True)]
    # Each iteration multiplies a block by a polynomial of its Gram matrix. Accumulating those small factors and
    # applying their product once saves most of the arithmetic, and batches the blocks of all matrices.
    gram = torch.cat([block @ block.mT for block in blocks])
    squared_norms = gram.diagonal(0, 1, 2).sum(1).clamp(min=1e-24)[:, None, None]
    gram = gram / squared_norms
    factors: list[Tensor] = []
    for iteration in range(ITERATION_COUNT):
        if iteration:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(0, 1, 2).add_(a)
    products = functools.reduce(torch.matmul, reversed(factors)) * squared_norms.rsqrt()
    results = []
    for product, block, matrix, tall in zip(
        products.split(list(map(len, blocks))), blocks, matrices, is_tall, strict=True
    ):
        rows = (product @ block).flatten(0, 1)[: min(matrix.shape)]
        results.append(rows.T if tall else rows)
    return results


def view_as_matrix(weight: Tensor) -> Tensor:
    """Return (outputs, inputs), which shares memory with a contiguous or channels-last `weight`."""
    return (weight.permute(0, 2, 3, 1) if weight.ndim == 4 else weight).flatten(1)


def apply_muon_update(
    weights: Sequence[Tensor],
    velocity: Tensor,
    base_rates: Sequence[float],
    rate_factor: Tensor,
    momentum: float,
    weight_decay: float,
    is_finite: Tensor,
) -> None:
    """Update `weights` from their gradients, unless `is_finite` is false. `velocity` is flat, in their order."""
    gradient = torch.cat([view_as_matrix(weight.grad).flatten() for weight in weights if weight.grad is not None])
    gradient = gradient.nan_to_num_(0, 0, 0)
    velocity.lerp_(gradient, (1 - momentum) * is_finite)
    matrices = [view_as_matrix(weight) for weight in weights]
    lookaheads = gradient.lerp_(velocity, momentum).split([matrix.numel() for matrix in matrices])
    directions = orthogonalize([values.view_as(matrix) for values, matrix in zip(lookaheads, matrices, strict=True)])
    rate_factor = rate_factor * is_finite
    for matrix, direction, base_rate in zip(matrices, directions, base_rates, strict=True):
        update_scale = ADAMW_UPDATE_RMS * max(matrix.shape) ** 0.5
        update = torch.add(direction, matrix, alpha=weight_decay / update_scale)
        matrix.addcmul_(update, rate_factor, value=-base_rate * update_scale)


def _split_blocks(matrix: Tensor) -> Tensor:
    if padding := -len(matrix) % BLOCK_ROWS:
        matrix = F.pad(matrix, (0, 0, 0, padding))
    return matrix.unflatten(0, (-1, BLOCK_ROWS))
