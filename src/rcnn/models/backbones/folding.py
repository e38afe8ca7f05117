"""Batch norm folding and layer freezing, which make any pretrained network fast to fine-tune."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

TRACE_IMAGE_SIZE = 128
STRIDE_TOLERANCE = 1.4  # unpadded layers shrink a feature map, so a measured stride can exceed the nominal one


@dataclass(frozen=True)
class _ModuleCall:
    module: nn.Module
    input: Tensor
    output: Tensor


def fold_and_freeze(network: nn.Module, frozen_stride: int) -> None:
    """Fold each batch norm that is the only consumer of a convolution, and freeze the layers up to `frozen_stride`.

    The data flow and the strides come from one traced forward pass, so this works for any architecture. `network` maps
    images to a list of feature maps. It must remain in eval mode, so that unfolded batch norms keep their statistics.
    """
    calls, outputs = _trace_calls(network.eval().requires_grad_(True))
    consumer_counts = _count_consumers(outputs)
    conv_by_output = {id(call.output): call.module for call in calls if isinstance(call.module, nn.Conv2d)}
    module_names = {module: name for name, module in network.named_modules()}
    is_trainable = False
    for call in calls:
        module, conv = call.module, conv_by_output.get(id(call.input))
        # A 1 x 1 output belongs to a squeeze-and-excitation branch, and does not indicate the stride.
        if isinstance(module, nn.Conv2d) and call.output.shape[-1] > 1:
            stride = TRACE_IMAGE_SIZE / call.output.shape[-1]
            is_trainable = is_trainable or stride > STRIDE_TOLERANCE * frozen_stride
        if isinstance(module, nn.BatchNorm2d) and conv is not None and consumer_counts[call.input.grad_fn] == 1:
            weight, bias = fuse_conv_and_norm(conv, module)
            conv.bias = nn.Parameter(bias, conv.weight.requires_grad)
            conv.weight = nn.Parameter(weight, conv.weight.requires_grad)
            # timm's norm layers contain their activation.
            network.set_submodule(module_names[module], getattr(module, "act", nn.Identity()))
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(is_trainable)


@torch.no_grad()
def fuse_conv_and_norm(conv: Any, norm: Any) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a convolution equal to `conv` followed by `norm`, a plain or frozen batch norm."""
    weight, bias = nn.utils.fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
    return weight.detach(), bias.detach()


def _trace_calls(network: nn.Module) -> tuple[list[_ModuleCall], list[Tensor]]:
    """Return the calls of the modules that have parameters, in execution order, and the outputs of `network`."""
    calls: list[_ModuleCall] = []

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append(_ModuleCall(module, inputs[0], output))

    modules = [module for module in network.modules() if list(module.parameters(recurse=False))]
    hooks = [module.register_forward_hook(record_call) for module in modules]
    with torch.enable_grad():
        outputs = network(torch.zeros(1, 3, TRACE_IMAGE_SIZE, TRACE_IMAGE_SIZE))
    for hook in hooks:
        hook.remove()
    return calls, outputs


def _count_consumers(outputs: list[Tensor]) -> Counter[object]:
    """Return the number of consumers of each node in the autograd graph of `outputs`."""
    consumer_counts: Counter[object] = Counter()
    stack = [output.grad_fn for output in outputs]
    while stack:
        node = stack.pop()
        consumer_counts[node] += 1
        if node is not None and consumer_counts[node] == 1:
            stack.extend(producer for producer, _ in node.next_functions)
    return consumer_counts
