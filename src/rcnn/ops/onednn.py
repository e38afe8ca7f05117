"""Convolutions without autograd on x86 CPUs, by the oneDNN operators that `torch.compile` generates.

Unlike `F.conv2d`, they add a residual and apply an activation before the output is written to memory. The weights are
not prepacked: the best layout depends on the input's shape, and converting between two layouts can take 30 times as
long as the convolution.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rcnn.ops.buffer_pool import MIN_POOLED_BYTES, allocate_array

ACTIVATIONS: dict[str, Callable[..., Tensor]] = {"relu": F.relu, "hardswish": F.hardswish, "silu": F.silu}
_POST_OPERATOR_NAMES = {None: "none", "relu": "relu", "hardswish": "hardswish", "silu": "swish"}
_HAS_KERNELS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def is_available() -> bool:
    return bool(_HAS_KERNELS and torch.backends.mkldnn.enabled)


def compute_convolution(layer: nn.Conv2d, input: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
    """Return `activation(layer(input) + residual)`, channels-last. `residual` may be overwritten."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
    input = input.to(dtype).contiguous(memory_format=torch.channels_last)
    weight, bias = layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype)
    arguments = input, weight, bias, layer.padding, layer.stride, layer.dilation, layer.groups
    if residual is None:
        shape = _compute_output_shape(layer, input.shape)
        byte_count = math.prod(shape) * dtype.itemsize
        if byte_count < MIN_POOLED_BYTES:
            return torch.ops.mkldnn._convolution_pointwise(*arguments, _POST_OPERATOR_NAMES[activation], [], "")
        # Only the accumulating operator can write to a pooled buffer.
        buffer = torch.from_numpy(allocate_array([byte_count], np.uint8)).zero_()
        residual = buffer.view(dtype).view(shape).permute(0, 3, 1, 2)
    output = residual.to(dtype).contiguous(memory_format=torch.channels_last)
    post_operator = activation if activation == "relu" else None  # the accumulating operator has no other
    torch.ops.mkldnn._convolution_pointwise_.binary(output, *arguments, "add", 1.0, post_operator, [], "")
    return ACTIVATIONS[activation](output, inplace=True) if activation and not post_operator else output


def _compute_output_shape(layer: Any, input_shape: torch.Size) -> list[int]:
    """Return (B, H, W, C)."""
    axes = zip(input_shape[2:], layer.kernel_size, layer.padding, layer.stride, layer.dilation, strict=True)
    sides = [
        (side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1
        for side, kernel_size, padding, stride, dilation in axes
    ]
    return [input_shape[0], *sides, layer.out_channels]
