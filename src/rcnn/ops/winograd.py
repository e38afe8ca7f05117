"""3 x 3 convolution on the CPU by Winograd's F(4 x 4, 3 x 3), which needs a quarter of the multiplications.

The input tiles and the filters are transformed, multiplied in 36 matrix products, and transformed back (Lavin and Gray,
2016). C is the number of input channels, K of output channels and T of tiles.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rcnn.kernels.winograd import transform_input_tiles, transform_output_tiles
from rcnn.ops.buffer_pool import allocate_array
from rcnn.ops.threads import get_shard_range, to_channels_last_array

# The paper's B^T, G and A^T.
INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    np.float32,
)
FILTER_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], np.float32) / 24
OUTPUT_TRANSFORM = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]], np.float32
)
GRAD_OUTPUT_TRANSFORM = np.pad(OUTPUT_TRANSFORM.T, ((0, 0), (0, 2))).copy()  # (6, 6)
FILTER_TRANSFORM_2D = torch.from_numpy(np.kron(FILTER_TRANSFORM, FILTER_TRANSFORM))  # (36, 9)
MAX_CHUNK_VALUES = 2**21  # a chunk of transformed tiles stays in the CPU cache between the three steps


def count_tiles(input_shape: torch.Size) -> int:
    batch_size, _, height, width = input_shape
    return batch_size * math.ceil(height / 4) * math.ceil(width / 4)


def transform_filters(weight: Tensor) -> Tensor:
    """Transform `weight` (K, C, 3, 3) to (36, C, K)."""
    return (FILTER_TRANSFORM_2D @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, *weight.shape[:2]).mT


def compute_convolution(input: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve float32 `input` (B, C, H, W) with transformed `filters`, with padding 1 and without autograd.

    The output is (B, K, H, W), channels-last.
    """
    input_array = to_channels_last_array(input)
    output_channels = filters.shape[2]
    output_array = allocate_array((*input_array.shape[:3], output_channels))
    bias_array = np.zeros(output_channels, np.float32) if bias is None else bias.detach().numpy()
    for first_tile, input_tiles, output_tiles in _iterate_chunks(input.shape, output_channels):
        transform_input_tiles(input_array, input_tiles.numpy(), INPUT_TRANSFORM, 1, first_tile)
        torch.bmm(input_tiles, filters, out=output_tiles)
        transform_output_tiles(output_array, output_tiles.numpy(), OUTPUT_TRANSFORM, bias_array, first_tile)
    return torch.from_numpy(output_array.transpose(0, 3, 1, 2))


class WinogradFunction(torch.autograd.Function):
    """`compute_convolution` for a (K, C, 3, 3) `weight`. The input and weight gradients use the same algorithm."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return compute_convolution(input, transform_filters(weight), bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        grad_output = grad_output.contiguous(memory_format=torch.channels_last)
        grad_input = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_input = compute_convolution(grad_output, transform_filters(weight.flip(2, 3)).mT, None)
        if ctx.needs_input_grad[1]:
            grad_weight = _compute_weight_gradient(input, grad_output)
        if ctx.needs_input_grad[2]:
            grad_bias = grad_output.sum((0, 2, 3))
        return grad_input, grad_weight, grad_bias


def _compute_weight_gradient(input: Tensor, grad_output: Tensor) -> Tensor:
    input_channels, output_channels = input.shape[1], grad_output.shape[1]
    input_array, grad_output_array = to_channels_last_array(input), to_channels_last_array(grad_output)
    grad_filters = torch.zeros(36, output_channels, input_channels)
    for first_tile, input_tiles, grad_tiles in _iterate_chunks(input.shape, output_channels):
        transform_input_tiles(input_array, input_tiles.numpy(), INPUT_TRANSFORM, 1, first_tile)
        transform_input_tiles(grad_output_array, grad_tiles.numpy(), GRAD_OUTPUT_TRANSFORM, 0, first_tile)
        grad_filters.baddbmm_(grad_tiles.mT, input_tiles)
    grad_weight = FILTER_TRANSFORM_2D.T @ grad_filters.flatten(1)
    return grad_weight.view(3, 3, output_channels, input_channels).permute(2, 3, 0, 1)


def _iterate_chunks(input_shape: torch.Size, output_channels: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each chunk's first tile index, and uninitialised buffers of shapes (36, T, C) and (36, T, K)."""
    tile_count, input_channels = count_tiles(input_shape), input_shape[1]
    max_chunk_size = max(MAX_CHUNK_VALUES // (36 * max(input_channels, output_channels)), 1)
    chunk_count = math.ceil(tile_count / max_chunk_size)
    row_capacity = 36 * math.ceil(tile_count / chunk_count)
    input_buffer = torch.empty(row_capacity, input_channels)
    output_buffer = torch.empty(row_capacity, output_channels)
    for chunk_index in range(chunk_count):
        start, end = get_shard_range(tile_count, chunk_index, chunk_count)
        row_count = 36 * (end - start)
        yield start, input_buffer[:row_count].unflatten(0, (36, -1)), output_buffer[:row_count].unflatten(0, (36, -1))
