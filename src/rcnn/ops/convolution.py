"""Subclasses of `nn.Conv2d` with the same parameters and outputs, and faster CPU implementations."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from rcnn.ops import depthwise, onednn, winograd
from rcnn.ops.backend import supports_bfloat16

MIN_WINOGRAD_CHANNELS = 128  # with fewer channels, the transforms take as long as the smaller products save
MIN_INFERENCE_TILES = 32
MIN_TRAINING_TILES = 256  # training transforms the filters again at every step
MAX_WINOGRAD_THREADS = 8  # the transforms are single-threaded


class FusedConv2d(nn.Conv2d):
    """Computes `activation(convolution + residual)`. Without autograd, an x86 CPU does so in one pass over memory.

    `activation` is a key of `onednn.ACTIVATIONS`. `residual` may be overwritten.
    """

    def forward(self, input: Tensor, residual: Tensor | None = None, activation: str | None = None) -> Tensor:
        if not self._needs_gradient(input, residual) and self._prefers_onednn(input):
            return onednn.compute_convolution(self, input, residual, activation)
        output = self._compute_convolution(input)
        if residual is not None:
            output = output + residual
        return onednn.ACTIVATIONS[activation](output, inplace=True) if activation else output

    def _compute_convolution(self, input: Tensor) -> Tensor:
        return super().forward(input)

    def _prefers_onednn(self, input: Tensor) -> bool:
        # For the 1 x 1 maps of squeeze-and-excitation, reordering the weight takes longer than the product.
        if not (_is_eager_cpu(input) and input.numel() > self.in_channels and onednn.is_available()):
            return False
        if torch.is_autocast_enabled("cpu"):
            return torch.get_autocast_dtype("cpu") == torch.bfloat16 and supports_bfloat16(input.device)
        return self.weight.dtype == input.dtype == torch.float32

    def _needs_gradient(self, *inputs: Tensor | None) -> bool:
        if not torch.is_grad_enabled():
            return False
        return any(tensor is not None and tensor.requires_grad for tensor in (self.weight, self.bias, *inputs))


class WinogradConv2d(FusedConv2d):
    """3 x 3 convolution by Winograd's algorithm."""

    # The weight's (address, version), and the filters that were transformed from it.
    _filter_cache: tuple[tuple[int, int], Tensor] | None = None

    def train(self, mode: bool = True) -> Self:
        if self.weight.requires_grad:
            self._filter_cache = None  # fused optimizers update a weight without incrementing its version
        return super().train(mode)

    def _compute_convolution(self, input: Tensor) -> Tensor:
        if not self._prefers_winograd(input):
            return super()._compute_convolution(input)
        if self._needs_gradient(input):
            return winograd.WinogradFunction.apply(input, self.weight, self.bias)
        version = 0 if self.weight.is_inference() else self.weight._version  # an inference tensor has none
        cache_key = self.weight.data_ptr(), version
        if self._filter_cache is None or self._filter_cache[0] != cache_key:
            self._filter_cache = cache_key, winograd.transform_filters(self.weight.detach())
        return winograd.compute_convolution(input, self._filter_cache[1], self.bias)

    def _prefers_onednn(self, input: Tensor) -> bool:
        return not self._prefers_winograd(input) and super()._prefers_onednn(input)

    def _prefers_winograd(self, input: Tensor) -> bool:
        is_float32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (_is_eager_cpu(input) and is_float32) or torch.get_num_threads() > MAX_WINOGRAD_THREADS:
            return False
        min_tile_count = MIN_TRAINING_TILES if self._needs_gradient(input) else MIN_INFERENCE_TILES
        return winograd.count_tiles(input.shape) >= min_tile_count


class DepthwiseConv2d(FusedConv2d):
    """Depthwise convolution with a kernel larger than 3 x 3."""

    def _compute_convolution(self, input: Tensor) -> Tensor:
        needs_weight_gradient = self.weight.requires_grad and torch.is_grad_enabled()
        if needs_weight_gradient and _is_eager_cpu(input) and self.weight.dtype == torch.float32:
            return depthwise.DepthwiseFunction.apply(input, self.weight, self.bias, self.stride[0])
        return super()._compute_convolution(input)


def replace_convolutions(network: nn.Module) -> None:
    """Replace the `nn.Conv2d` submodules of `network` that have a faster subclass.

    A replacement has the parameters, hooks and mode of its original, so the state dict is unchanged.
    """
    for name, layer in list(network.named_modules(remove_duplicate=False)):
        if is_plain_convolution(layer):
            subclass = _select_subclass(layer)
            # As in `copy.copy`, `__init__` is not called: it would initialise new weights from the global generator.
            replacement = subclass.__new__(subclass)
            replacement.__setstate__(layer.__getstate__())
            network.set_submodule(name, replacement)


def is_plain_convolution(layer: nn.Module) -> bool:
    """Return whether `layer` is an `nn.Conv2d`, and no subclass, with numeric zero padding."""
    return type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def compile_convolution_kernels(network: nn.Module, training: bool) -> None:
    """Compile the numba kernels that the layers of `network` use, or load them from numba's cache."""
    layer_types = {type(layer) for layer in network.modules()}
    input = torch.zeros(1, 2, 4, 4)
    if WinogradConv2d in layer_types:
        winograd.compute_convolution(input, torch.zeros(36, 2, 2), None)
    if training and DepthwiseConv2d in layer_types:
        depthwise.compute_weight_gradient(input, input, kernel_size=5, stride=1)


def _select_subclass(layer: Any) -> type[FusedConv2d]:
    kernel_size, stride = layer.kernel_size[0], layer.stride[0]
    is_square = layer.kernel_size == (kernel_size, kernel_size) and layer.stride == (stride, stride)
    has_same_padding = kernel_size % 2 == 1 and layer.padding == (kernel_size // 2, kernel_size // 2)
    if is_square and has_same_padding and layer.dilation == (1, 1):
        if kernel_size > 3 and layer.groups == layer.in_channels == layer.out_channels:
            return DepthwiseConv2d
        is_wide = min(layer.in_channels, layer.out_channels) >= MIN_WINOGRAD_CHANNELS
        if kernel_size == 3 and stride == layer.groups == 1 and is_wide:
            return WinogradConv2d
    return FusedConv2d


def _is_eager_cpu(input: Tensor) -> bool:
    """Return whether `input` has CPU memory that numba can read. Fake and traced tensors are subclasses with none."""
    return type(input) is Tensor and input.is_cpu and not torch.compiler.is_exporting()
