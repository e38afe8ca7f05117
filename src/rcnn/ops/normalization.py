"""Normalization of pixels, and of a whole feature map."""

import torch
from torch import Tensor, nn


def normalize_pixels(pixels: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Normalize channels-last (B, 3, H, W) `pixels` by the (3, 1, 1) `mean` and `std`."""
    if pixels.is_cpu and not torch.compiler.is_exporting():
        # Repeated along a row, they give the CPU an inner loop of 3 W values and not 3, which it can vectorize.
        mean, std = (values.view(1, 1, 3).repeat(1, pixels.shape[3], 1).permute(2, 0, 1) for values in (mean, std))
    return (pixels - mean).div_(std)


class MapNorm(nn.GroupNorm):
    """Group normalization with one group.

    torch's CUDA kernel reduces each image in a single thread block and discards the channels-last layout, so on CUDA
    the same result is computed from reductions that use the whole device.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(1, channels)

    def forward(self, input: Tensor) -> Tensor:
        return self.normalize_by_reductions(input) if input.is_cuda else super().forward(input)

    def normalize_by_reductions(self, input: Tensor) -> Tensor:
        values = input.float()
        variance, mean = torch.var_mean(values, (1, 2, 3), correction=0, keepdim=True)
        scale = self.weight[:, None, None] * (variance + self.eps).rsqrt()
        return torch.addcmul(self.bias[:, None, None] - mean * scale, values, scale).to(input.dtype)
