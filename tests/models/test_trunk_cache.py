import copy
import json

import pytest
import torch
from support import start_python, wait_for_process
from torch import nn
from torch.nn import functional as F

from rcnn.config import Config
from rcnn.models.backbones.folding import fold_and_freeze
from rcnn.models.backbones.pretrained import load_trunk
from rcnn.models.backbones.recording import RecordedNetwork, record_network
from rcnn.models.backbones.trunk_cache import build_empty_trunk, build_trunk
from rcnn.models.build import build_detector
from rcnn.models.model import Model
from rcnn.storage.metadata import ModelMetadata


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def assert_nearly_equal(actual_tensors, expected_tensors):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).norm() <= 1e-3 * expected.norm()


@pytest.mark.parametrize(
    "name",
    ["mobilenetv3_small_050", "test_efficientnet", "test_resnet", "alexnet", "torchvision-mobilenet_v3_large"],
)
def test_recorded_trunk_equals_the_original(name):
    torch.manual_seed(0)
    original = load_trunk(name, pretrained=False)
    fold_and_freeze(original.network, 8)
    build_trunk(name, 8, pretrained=False)
    recorded = build_empty_trunk(name, 8)
    assert isinstance(recorded.network, RecordedNetwork)
    assert (recorded.channels, recorded.strides) == (original.channels, original.strides)
    expected_flags, actual_flags = (
        [(key, parameter.requires_grad) for key, parameter in trunk.network.named_parameters()]
        for trunk in (original, recorded)
    )
    assert actual_flags == expected_flags

    recorded.network.load_state_dict(original.network.state_dict())
    images = torch.randn(2, 3, 97, 150)  # not the recorded size
    expected = original.network(images)
    with torch.no_grad():
        assert_nearly_equal(copy.deepcopy(recorded.network)(images), expected)
    expected_gradients, actual_gradients = (
        torch.autograd.grad(
            sum(level.square().sum() for level in network(images)),
            [parameter for parameter in network.parameters() if parameter.requires_grad],
        )
        for network in (original.network, recorded.network)
    )
    assert_nearly_equal(actual_gradients, expected_gradients)


def test_fusion_preserves_tensors_that_are_read_later():
    class Network(nn.ModuleList):
        def forward(self, input):
            first = self[0](input)
            second = self[1](first) + first  # the residual is an output
            third = self[2](second) + second  # the residual is the convolution's input
            fourth = self[3](third)
            return [first, F.relu(fourth) + fourth, self[4](third) + input, input * 2]

    network, input = Network(nn.Conv2d(3, 3, 3, padding=1) for _ in range(5)), torch.randn(1, 3, 9, 9)
    recorded = RecordedNetwork(record_network(network))
    recorded.load_state_dict(network.state_dict())
    with torch.no_grad():
        input = input.contiguous(memory_format=torch.channels_last)
        assert_nearly_equal(recorded(input.clone()), network(input))


@pytest.mark.parametrize(
    "function",
    [
        lambda maps: maps + 1 if maps.shape[2] > 100 else maps,
        lambda maps: maps + 1 if maps.mean() > 0 else maps,
        lambda maps: maps * torch.ones(1),
        lambda maps: maps.tanh(),
    ],
)
def test_control_flow_and_unknown_operators_are_not_recorded(function):
    class Network(nn.Sequential):
        def forward(self, input):
            return [function(super().forward(input))]

    assert record_network(Network(nn.Conv2d(3, 2, 1))) is None


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet_gn"])
def test_other_trunks_are_built_by_timm(name):
    expected_keys = list(build_trunk(name, 8, pretrained=False).network.state_dict())
    assert list(build_empty_trunk(name, 8).network.state_dict()) == expected_keys


@pytest.mark.parametrize(
    ("old", "new"), [("}", ""), ('"relu"', '"eval"'), ('"operand_indices":[0]', '"operand_indices":[9]')]
)
def test_damaged_entry_is_replaced(cache_directory, old, new):
    build_trunk("test_resnet", 8, pretrained=False)
    (path,) = cache_directory.glob("trunks/*")
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
    build_empty_trunk("test_resnet", 8)
    assert path.read_text() == text


def test_unwritable_cache_is_ignored(cache_directory):
    cache_directory.write_text("a file, not a directory")
    assert build_empty_trunk("test_resnet", 8).strides[-1] == 32


def test_loading_a_model_imports_no_slow_library(tmp_path):
    config = Config()
    Model(build_detector(config, 1), config, ModelMetadata("small", ("a",), (1,))).save(tmp_path / "a.safetensors")
    script = """
import json, sys, numpy, rcnn
rcnn.load(sys.argv[1], "cpu").predict(numpy.zeros((64, 64, 3), "uint8"))
print(json.dumps(list(sys.modules)))
"""
    output, _ = wait_for_process(start_python("-c", script, tmp_path / "a.safetensors"))
    assert not {"timm", "torchvision", "torch._dynamo", "sympy"} & set(json.loads(output))
