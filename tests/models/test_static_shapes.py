"""Every model with an RPN must be able to run without the host reading a tensor's value."""

import copy
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from support import build_tiny_config, create_training_batch
from torch._subclasses.fake_tensor import FakeCopyMode, FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from rcnn.models.build import build_detector
from rcnn.models.detector import PART_NAMES
from rcnn.ops.backend import force_static_shapes
from rcnn.process_group import ProcessGroup
from rcnn.training.train_step import TrainStep, normalize_losses

TORCHVISION_SETTINGS = {
    "classifier": "softmax",
    "features": {"strides": [4, 8, 16, 32, 64], "normed": False},
    "rpn": {"conventions": "torchvision", "loss": "sampled", "depth": 2, "anchor_ratios": [0.5, 1, 2]},
    "pool": {"aligned": False, "maps": 4, "context": 0.0},
    "head": {"convolutions": 1, "samples": 32},
    "train": {"optimizer": "adamw"},
}
CONFIGS = {
    "small": build_tiny_config(),
    "cascade": build_tiny_config(**{"head.positive_ious": [0.5, 0.6]}),
    "faster-rcnn": build_tiny_config("faster-rcnn", **{"head.dropout": 0}),
    "torchvision": build_tiny_config().with_settings(TORCHVISION_SETTINGS),
}


class OperatorCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operator_count, self.data_dependent = 0, Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.operator_count += 1
        if operator.name().startswith(("aten::index.", "aten::index_put")):  # only a mask makes these data-dependent
            is_data_dependent = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        else:
            is_data_dependent = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        if is_data_dependent:
            self.data_dependent[operator.name()] += 1
        return operator(*arguments, **(keywords or {}))


@pytest.fixture(params=CONFIGS)
def config(request):
    return CONFIGS[request.param].with_settings({"train.mixed_precision": False})


@pytest.fixture
def detector(config):
    torch.manual_seed(0)
    return build_detector(config, 2).train()


def compute_losses_and_gradients(detector, batch):
    losses = normalize_losses(detector.compute_losses(batch.images, batch.ground_truth, batch.seeds))
    weights = [weight for weight in detector.parameters() if weight.requires_grad]
    return losses, torch.autograd.grad(losses.sum(), weights)


def test_detection_and_training_step_run_on_fake_tensors(detector, config):
    """A fake tensor raises if its values are read, or if they determine a shape."""
    batch = create_training_batch([3, 0], capacity=16)
    with force_static_shapes(), FakeTensorMode(allow_non_fake_inputs=True) as mode:
        with FakeCopyMode(mode):
            detector, batch = copy.deepcopy((detector, batch))
        train_step = TrainStep(detector, PART_NAMES, config.train, ProcessGroup())
        assert train_step([batch, batch], 1.0).shape == (len(train_step.loss_names) + 1,)
        detections = detector.eval().detect(batch.images)
    assert detections.boxes.shape == (2, config.head.max_detections, 4)


def test_padding_changes_neither_losses_nor_gradients(detector):
    expected = compute_losses_and_gradients(detector, create_training_batch([3, 0, 7]))
    assert expected[0].all()
    for capacity, scope in ((40, nullcontext), (7, force_static_shapes), (40, force_static_shapes)):
        with scope():
            actual = compute_losses_and_gradients(detector, create_training_batch([3, 0, 7], capacity=capacity))
        assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_padding_does_not_change_detections(detector):
    images = create_training_batch([0, 0, 0]).images
    images.sizes[1:] = torch.tensor([[40, 30], [0, 0]])  # these have fewer proposals, and none
    for stage in detector.eval().box_stages:
        torch.nn.init.zeros_(stage.classifier.bias)  # so that some scores reach `edges.min_score`
        torch.nn.init.normal_(stage.classifier.weight, std=0.3)
    trimmed = detector.detect(images).to_instances()
    with force_static_shapes():
        static = detector.detect(images).to_instances()
    assert [len(instances) > 0 for instances in trimmed] == [True, True, False]
    for actual, expected in zip(static, trimmed, strict=True):
        assert_close(actual.get_fields(), expected.get_fields(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("is_static", [False, True])
def test_operator_count_does_not_grow_with_the_batch(detector, config, is_static, record_property):
    counters = {batch_size: OperatorCounter() for batch_size in (2, 8)}
    with force_static_shapes() if is_static else nullcontext():
        train_step = TrainStep(detector, PART_NAMES, config.train, ProcessGroup())
        for batch_size, counter in counters.items():
            batch = create_training_batch(range(3, 3 + batch_size))
            with counter:
                train_step([batch], 1.0)
            record_property(f"batch {batch_size}", (counter.operator_count, counter.data_dependent.total()))
    assert counters[8].operator_count <= 1.15 * counters[2].operator_count
    assert counters[8].data_dependent.total() <= (0 if is_static else 8), counters[8].data_dependent
