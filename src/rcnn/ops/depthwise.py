"""Depthwise convolution with a fast backward pass on the CPU.

oneDNN's backward pass is optimised for 3 x 3 kernels only. For larger kernels it is 10 to 30 times slower than this.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rcnn.kernels.depthwise import accumulate_weight_gradient
from rcnn.ops.threads import to_channels_last_array


class DepthwiseFunction(torch.autograd.Function):
    """`input` is (B, C, H, W), `weight` (C, 1, k, k) with an odd k, and `bias` (C,) or None. The padding is k // 2."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.stride = stride
        return F.conv2d(input, weight, bias, stride, weight.shape[-1] // 2, groups=len(weight))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        grad_input = (
            _compute_input_gradient(input, weight, grad_output, ctx.stride) if ctx.needs_input_grad[0] else None
        )
        grad_output = grad_output.float()
        grad_weight = compute_weight_gradient(input.float(), grad_output, weight.shape[-1], ctx.stride)
        grad_bias = grad_output.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return grad_input, grad_weight, grad_bias, None


def compute_weight_gradient(input: Tensor, grad_output: Tensor, kernel_size: int, stride: int) -> Tensor:
    """Return the (C, 1, k, k) gradient for float32 `input` (B, C, H, W) and `grad_output` (B, C, h, w)."""
    grad_weight = np.zeros((kernel_size, kernel_size, input.shape[1]), np.float32)
    accumulate_weight_gradient(to_channels_last_array(input), to_channels_last_array(grad_output), grad_weight, stride)
    return torch.from_numpy(grad_weight).permute(2, 0, 1)[:, None]


def _compute_input_gradient(input: Tensor, weight: Tensor, grad_output: Tensor, stride: int) -> Tensor:
    """Compute the transposed convolution as a forward one: a flipped `weight` over the zero-dilated `grad_output`."""
    dilated_gradient = grad_output
    if stride > 1:
        dilated_gradient = torch.zeros_like(input, dtype=grad_output.dtype)
        dilated_gradient[:, :, ::stride, ::stride] = grad_output
    flipped_weight = weight.flip(2, 3).to(grad_output.dtype)
    return F.conv2d(dilated_gradient, flipped_weight, padding=weight.shape[-1] // 2, groups=len(weight))
