import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.testing import assert_close

from rcnn.ops import buffer_pool, onednn
from rcnn.ops.convolution import DepthwiseConv2d, FusedConv2d, WinogradConv2d, replace_convolutions


@torch.no_grad()
def test_large_outputs_do_not_share_a_buffer():
    replace_convolutions(network := nn.Sequential(nn.Conv2d(3, 64, 1)))
    layer = network[0]
    inputs = torch.randn(3, 2, 3, 130, 140)
    outputs = [layer(input)[:, 1:] for input in inputs]
    assert type(layer) is FusedConv2d
    assert outputs[0].nbytes > buffer_pool.MIN_POOLED_BYTES
    assert_close(outputs, [F.conv2d(input, layer.weight, layer.bias)[:, 1:] for input in inputs])


@pytest.mark.parametrize("activation", [None, "relu", "hardswish", "silu"])
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1, "bias": False},
        {"kernel_size": (3, 1), "stride": 2, "padding": (2, 0), "dilation": 2},
        {"kernel_size": 5, "stride": 2, "padding": 2, "groups": 128},
        {"kernel_size": 3, "padding": 1},
    ],
)
def test_fused_convolution_matches_separate_operators(options, is_pooled, has_residual, activation, monkeypatch):
    monkeypatch.setattr(onednn, "MIN_POOLED_BYTES", 0 if is_pooled else 2**30)
    torch.manual_seed(0)
    reference, input = nn.Conv2d(128, 128, **options), torch.randn(2, 128, 17, 14)
    replace_convolutions(network := nn.Sequential(copy.deepcopy(reference)))
    expected = reference(input)
    residual = torch.randn_like(expected) if has_residual else None
    expected = expected + residual if has_residual else expected
    expected = getattr(F, activation)(expected) if activation else expected
    for needs_gradient in (True, False):
        with torch.set_grad_enabled(needs_gradient):
            actual = network[0](input, residual, activation)
        assert actual.requires_grad == needs_gradient
        assert_close(actual, expected, atol=1e-4, rtol=0)


@torch.inference_mode()
def test_layers_created_in_inference_mode_run():
    replace_convolutions(network := create_network())
    assert network(torch.zeros(1, 3, 32, 32)).shape == (1, 128, 32, 32)


@pytest.mark.parametrize(
    ("kernel_size", "stride", "size"), [(5, 1, (9, 14)), (5, 2, (10, 15)), (7, 1, (2, 3)), (7, 3, (8, 19))]
)
@pytest.mark.parametrize("use_autocast", [False, True])
def test_depthwise_gradients_match_conv2d(kernel_size, stride, size, use_autocast):
    torch.manual_seed(0)
    reference = nn.Conv2d(11, 11, kernel_size, stride, kernel_size // 2, groups=11, bias=stride < 3)
    replace_convolutions(network := nn.Sequential(copy.deepcopy(reference)))
    replacement = network[0]
    input = torch.randn(2, 11, *size, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=use_autocast):
        output = replacement(input)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(output.float().sin().sum(), [input, *layer.parameters()])
        for layer, output in ((replacement, output), (reference, reference(input)))
    )
    assert type(replacement) is DepthwiseConv2d
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert (actual - expected).norm() <= (2e-2 if use_autocast else 1e-5) * expected.norm()


def test_buffer_is_reused_only_after_its_last_view_is_released():
    shape = (buffer_pool.MIN_POOLED_BYTES,)
    view = buffer_pool.allocate_array(shape)[:5]
    second_array, address = buffer_pool.allocate_array(shape), view.ctypes.data
    assert not np.shares_memory(view, second_array)
    del view
    assert buffer_pool.allocate_array(shape).ctypes.data == address


def create_network():
    return nn.Sequential(
        nn.Conv2d(3, 128, 1), nn.Conv2d(128, 128, 3, padding=1), nn.Conv2d(128, 128, 5, padding=2, groups=128)
    )


def test_replacement_keeps_parameters_hooks_mode_and_generator_state():
    network, output_shapes = create_network().eval(), []
    network[1].register_forward_hook(lambda _, __, output: output_shapes.append(output.shape))
    original_layers, generator_state = list(network), torch.get_rng_state()
    expected_parameters = [(name, id(value)) for name, value in network.state_dict(keep_vars=True).items()]
    replace_convolutions(network)
    assert [type(layer) for layer in network] == [FusedConv2d, WinogradConv2d, DepthwiseConv2d]
    assert [type(layer) for layer in original_layers] == [nn.Conv2d] * 3
    assert [(name, id(value)) for name, value in network.state_dict(keep_vars=True).items()] == expected_parameters
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert not any(layer.training for layer in network)
    network(torch.zeros(1, 3, 4, 4))
    assert output_shapes == [(1, 128, 4, 4)]


def test_replaced_layers_accept_fake_tensors():
    with FakeTensorMode():
        replace_convolutions(network := create_network())
        network(torch.zeros(1, 3, 128, 128)).sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
