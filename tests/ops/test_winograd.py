import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from rcnn.ops import winograd
from rcnn.ops.convolution import FusedConv2d, WinogradConv2d, replace_convolutions

sizes = st.integers(1, 14)


@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), sizes, sizes, st.sampled_from([1, 2000, 2**21]))
def test_output_and_gradients_match_conv2d(batch_size, input_channels, output_channels, height, width, chunk_values):
    torch.manual_seed(0)
    shapes = (batch_size, input_channels, height, width), (output_channels, input_channels, 3, 3), (output_channels,)
    arguments = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = F.conv2d(*arguments, padding=1)
    grad_output = torch.randn_like(expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "MAX_CHUNK_VALUES", chunk_values)
        output = winograd.WinogradFunction.apply(*arguments)
        gradients = torch.autograd.grad(output, arguments, grad_output)
    assert_close(output, expected, atol=1e-3, rtol=0)
    assert_close(gradients, torch.autograd.grad(expected, arguments, grad_output), atol=2e-3, rtol=0)


def test_cached_filters_are_invalidated_by_optimizer_steps():
    network = nn.Sequential(nn.Conv2d(128, 128, 3, padding=1), nn.Conv2d(128, 128, 3, 2, 1))
    replace_convolutions(network)
    assert [type(layer) for layer in network] == [WinogradConv2d, FusedConv2d]
    layer, input = network[0], torch.randn(1, 128, 64, 64)
    optimizer = torch.optim.AdamW(layer.parameters(), 0.01, fused=True)
    for _ in range(2):
        with torch.no_grad():
            assert_close(layer.eval()(input), F.conv2d(input, layer.weight, layer.bias, padding=1), atol=1e-3, rtol=0)
        layer.train()(input).relu_().sum().backward()
        optimizer.step()
