import pytest
import torch
import torchvision
from hypothesis import given
from support import SEEDS, create_random_boxes, parametrize_device
from torch.testing import assert_close
from torchvision.models.detection._utils import BoxCoder

from rcnn import ops

OFFSET_STD = (0.1, 0.1, 0.2, 0.2)
BOX_CODER = BoxCoder((10, 10, 5, 5))


def compute_value_and_gradients(function, *inputs):
    inputs = [input.clone().requires_grad_() for input in inputs]
    value = function(*inputs)
    return value, *torch.autograd.grad(value.sin().sum(), inputs)


@parametrize_device
@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (ops.box_iou, torchvision.ops.box_iou),
        (
            lambda a, b: ops.paired_iou(a, b, generalised=True),
            lambda a, b: torchvision.ops.generalized_box_iou(a, b).diag(),
        ),
        (lambda a, b: ops.encode_boxes(a, b, OFFSET_STD), lambda a, b: BOX_CODER.encode_single(b, a)),
        (
            lambda a, b: ops.decode_boxes(a, b / 100 - 1, OFFSET_STD),
            lambda a, b: BOX_CODER.decode_single(b / 100 - 1, a),
        ),
    ],
)
def test_values_and_gradients_match_torchvision(function, reference, device):
    a, b = create_random_boxes(30, 1).to(device), create_random_boxes(30, 2).to(device)
    assert_close(
        compute_value_and_gradients(function, a, b), compute_value_and_gradients(reference, a, b), atol=2e-3, rtol=1e-3
    )


@given(SEEDS)
def test_decoding_inverts_encoding(seed):
    a, b = create_random_boxes(20, seed, max_side=60), create_random_boxes(20, seed + 1, max_side=60)
    assert_close(ops.decode_boxes(a, ops.encode_boxes(a, b, OFFSET_STD), OFFSET_STD), b, atol=1e-3, rtol=1e-4)


@given(SEEDS)
def test_iou_is_symmetric_and_bounded(seed):
    boxes = create_random_boxes(20, seed)
    iou = ops.box_iou(boxes, boxes)
    assert_close(iou, iou.T)
    assert_close(iou.diag(), torch.ones(20))
    assert ((iou >= 0) & (iou <= 1)).all()


def test_decoded_log_scale_is_clamped():
    box = ops.decode_boxes(torch.tensor([0.0, 0, 16, 16]), torch.tensor([0, 0, 1e6, 1e6]))
    assert_close(box[2:] - box[:2], torch.tensor([1000.0, 1000.0]))


def test_zero_area_boxes_give_finite_results():
    point = torch.ones(1, 4)
    assert ops.box_iou(point, point).item() == 0
    assert ops.encode_boxes(point, create_random_boxes(1)).isfinite().all()


def test_half_precision_is_promoted_to_float32():
    large_box = torch.tensor([[0, 0, 1024, 1024]], dtype=torch.float16)  # its area overflows float16
    assert ops.box_iou(large_box, large_box).item() == 1
    assert ops.decode_boxes(large_box.float(), torch.zeros(1, 4, dtype=torch.bfloat16)).dtype == torch.float32


def test_clipping_takes_height_then_width():
    assert ops.clip_boxes(torch.tensor([-5.0, -5, 500, 500]), (10, 20)).tolist() == [0, 0, 20, 10]


@parametrize_device
def test_batched_clipping_uses_the_size_of_each_image(device):
    boxes = torch.tensor([-5.0, -5, 500, 500], device=device).expand(2, 3, 4)
    clipped = ops.clip_boxes(boxes, torch.tensor([[10.0, 20], [40, 30]], device=device))
    assert clipped.tolist() == [[[0, 0, 20, 10]] * 3, [[0, 0, 30, 40]] * 3]
