import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICES, SEEDS, create_random_boxes, parametrize_device

from rcnn import ops
from rcnn.ops.non_max_suppression import run_padded_nms

IOU_THRESHOLDS = st.sampled_from([0, 0.1, 0.3, 0.5, 0.7, 1])


@given(SEEDS, st.integers(0, 700), IOU_THRESHOLDS, st.booleans(), st.sampled_from(DEVICES))
def test_nms_matches_torchvision(seed, count, threshold, has_ties, device):
    boxes, scores = create_random_boxes(count, seed), torch.rand(count, generator=torch.Generator().manual_seed(seed))
    if has_ties:  # equal scores, boxes of zero area, and IoUs exactly at the threshold
        boxes, scores = (boxes / 20).round(), scores.round(decimals=1)
    kept = ops.nms(boxes.to(device), scores.to(device), threshold)
    assert torch.equal(kept.cpu(), torchvision.ops.nms(boxes, scores, threshold))


@parametrize_device
@pytest.mark.parametrize("limit", [None, 0, 7, 10_000])
def test_groups_are_suppressed_separately_up_to_the_limit(limit, device):
    boxes, scores, groups = create_random_boxes(500), torch.linspace(0, 1, 500), torch.arange(500) % 3
    expected = torchvision.ops.batched_nms(boxes, scores, groups, 0.3)[:limit]
    kept = ops.batched_nms(boxes.to(device), scores.to(device), groups.to(device), 0.3, limit)
    assert kept.device.type == device
    assert torch.equal(kept.cpu(), expected)


@parametrize_device
def test_padded_nms_ignores_invalid_rows(device):
    boxes, scores = create_random_boxes(300, extent=100).view(3, 100, 4), torch.linspace(0, 1, 300).view(3, 100)
    is_valid = torch.stack([torch.arange(100) % 2 == 0, torch.arange(100) < 0, torch.arange(100) < 5])
    inputs = [tensor.to(device) for tensor in (boxes, scores, torch.zeros(3, 100, dtype=torch.long), is_valid)]
    indices, is_kept = run_padded_nms(*inputs, 0.3, 12)
    for image_index, mask in enumerate(is_valid):
        rows = mask.nonzero()[:, 0]
        expected = rows[torchvision.ops.nms(boxes[image_index, rows], scores[image_index, rows], 0.3)][:12]
        assert indices[image_index][is_kept[image_index]].tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int64])
def test_any_numeric_dtype_is_accepted(dtype):
    boxes = torch.tensor([[0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]], dtype=dtype)
    assert ops.nms(boxes, torch.tensor([1, 3, 2], dtype=dtype), 0.5).tolist() == [1, 2]


def test_mismatched_shapes_are_rejected():
    with pytest.raises(ValueError, match="expected"):
        ops.nms(create_random_boxes(3), torch.ones(4), 0.5)


@pytest.mark.parametrize("extent", [5, 2000])  # the best candidates reach the limit only if they are spread out
def test_a_limit_far_below_the_candidate_count_gives_a_prefix_of_the_full_result(extent):
    boxes = create_random_boxes(3000, extent=extent)
    scores = torch.randint(200, (3000,), generator=torch.Generator().manual_seed(0)) / 200
    assert ops.nms(boxes, scores, 0.2, 8).tolist() == ops.nms(boxes, scores, 0.2)[:8].tolist()
