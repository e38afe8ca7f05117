import copy
from contextlib import nullcontext

import pytest
import torch
from support import assert_identical, build_tiny_config, build_tiny_detector

from rcnn.ops.backend import force_static_shapes
from rcnn.training.optimizer import Optimizer

FULL_RATE, FINITE_LOSS = torch.tensor(1.0), torch.tensor(True)


def create_optimizer(is_static=False, **overrides):
    detector = build_tiny_detector(**overrides)
    with force_static_shapes() if is_static else nullcontext():
        return detector, Optimizer(detector, build_tiny_config(**overrides).train)


def set_random_gradients(detector, seed):
    torch.manual_seed(seed)
    for weight in detector.parameters():
        weight.grad = torch.randn_like(weight)


def test_gradients_are_clipped():
    detector, optimizer = create_optimizer(**{"train.optimizer": "sgd", "train.lr": 1, "train.output_lr_factor": 1})
    bias = detector.box_stages[0].box_regressor.bias
    (1e6 * bias.sum()).backward()
    assert optimizer.apply_gradients(FULL_RATE, FINITE_LOSS)
    assert bias.norm().item() == pytest.approx(optimizer.settings.clip_norm)


@pytest.mark.parametrize("name", ["muon", "adamw", "sgd"])
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("has_finite_loss", [False, True])
def test_non_finite_step_changes_neither_weights_nor_state(name, is_static, has_finite_loss):
    detector, optimizer = create_optimizer(is_static, **{"train.optimizer": name})
    set_random_gradients(detector, 0)
    assert optimizer.apply_gradients(FULL_RATE, FINITE_LOSS)
    expected = copy.deepcopy([detector.state_dict(), optimizer.state])
    set_random_gradients(detector, 1)
    if has_finite_loss:
        detector.box_stages[0].body.fc6.weight.grad[0, 0] = torch.inf
    assert not optimizer.apply_gradients(FULL_RATE, torch.tensor(has_finite_loss))
    assert_identical([detector.state_dict(), optimizer.state], expected)


@pytest.mark.parametrize("name", ["muon", "adamw", "sgd"])
def test_static_shapes_give_the_same_update(name):
    weights = []
    for is_static in (False, True):
        detector, optimizer = create_optimizer(is_static, **{"train.optimizer": name})
        for seed in range(2):
            set_random_gradients(detector, seed)
            optimizer.apply_gradients(FULL_RATE / 2, FINITE_LOSS)
        weights.append(detector.state_dict())
    torch.testing.assert_close(*weights)
