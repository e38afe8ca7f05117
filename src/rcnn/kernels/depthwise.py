"""The weight gradient of a depthwise convolution, on channels-last features."""

import numpy as np
from numpy import uint64

from rcnn.kernels.jit import compile_kernel


@compile_kernel(fastmath={"contract"})
def accumulate_weight_gradient(
    input: np.ndarray, grad_output: np.ndarray, grad_weight: np.ndarray, stride: int
) -> None:
    """Add to `grad_weight` (k, k, C), for `input` (B, H, W, C) with padding k // 2 and `grad_output` (B, h, w, C)."""
    batch_size, height, width, channels = input.shape
    _, output_height, output_width, _ = grad_output.shape
    inputs, gradients, sums = input.reshape(-1), grad_output.reshape(-1), grad_weight.reshape(-1)
    kernel_size = len(grad_weight)
    padding = kernel_size // 2
    output_step, input_step = uint64(channels), uint64(stride * channels)  # flat offsets of one output column
    for image in range(batch_size):
        for row in range(output_height):
            # Kernel rows `i` and output columns are limited to those whose input pixel is not padding.
            for i in range(max(padding - row * stride, 0), min(kernel_size, height + padding - row * stride)):
                y = row * stride + i - padding
                for j in range(kernel_size):
                    column = max((padding - j + stride - 1) // stride, 0)
                    column_end = min((width - 1 + padding - j) // stride + 1, output_width)
                    weight_offset = uint64((i * kernel_size + j) * channels)
                    while column < column_end:
                        # g0 to g3 are offsets in `gradients`, and x0 to x3 the matching ones in `inputs`.
                        g0 = uint64(((image * output_height + row) * output_width + column) * channels)
                        x0 = uint64(((image * height + y) * width + column * stride + j - padding) * channels)
                        if column + 4 <= column_end:  # unrolled: four columns for each store
                            g1, g2, g3 = g0 + output_step, g0 + uint64(2) * output_step, g0 + uint64(3) * output_step
                            x1, x2, x3 = x0 + input_step, x0 + uint64(2) * input_step, x0 + uint64(3) * input_step
                            for c in range(uint64(channels)):
                                first_pair = gradients[g0 + c] * inputs[x0 + c] + gradients[g1 + c] * inputs[x1 + c]
                                second_pair = gradients[g2 + c] * inputs[x2 + c] + gradients[g3 + c] * inputs[x3 + c]
                                sums[weight_offset + c] += first_pair + second_pair
                            column += 4
                        else:
                            for c in range(uint64(channels)):
                                sums[weight_offset + c] += gradients[g0 + c] * inputs[x0 + c]
                            column += 1
