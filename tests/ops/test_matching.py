import torch
import torchvision
from hypothesis import given
from support import SEEDS, create_random_boxes, parametrize_device
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision.models.detection._utils import Matcher

from rcnn import ops
from rcnn.ops import matching


def create_anchor_grid():
    """Return 8 x 8 anchors of side 32, at stride 8."""
    return ops.grid_anchors(ops.base_anchors([32], [1], 8), 8, 8, 8)


@given(SEEDS)
def test_anchor_labels_match_torchvision(seed):
    gt_boxes, anchors = create_random_boxes(6, seed, extent=100), create_random_boxes(800, seed + 1, extent=100)
    iou = torchvision.ops.box_iou(gt_boxes, anchors)
    has_overlap = iou.amax(1) > 0  # torchvision makes every anchor positive for a box that overlaps none
    expected = Matcher(0.7, 0.3, allow_low_quality_matches=True)(iou[has_overlap])
    labels, gt_indices = ops.match_anchors(gt_boxes[has_overlap], anchors, 0.7, 0.3)
    assert torch.equal(labels, torch.where(expected >= 0, 1, expected + 1))
    assert torch.equal(gt_indices[labels == 1], expected[labels == 1])


@parametrize_device
def test_box_without_overlap_has_no_positives(device):
    anchors, scores = create_random_boxes(100).to(device), torch.ones(100, device=device)
    for gt_boxes in (anchors[:1] + 1000, anchors[:0], torch.zeros_like(anchors[:3])):
        assert not ops.match_anchors(gt_boxes, anchors, 0.7, 0.3)[0].any()
        assert not ops.match_predictions(gt_boxes, anchors, anchors, scores, 8, 4)[0].any()


def test_dense_ground_truth_is_matched_in_bounded_chunks(monkeypatch):
    gt_boxes, anchors = create_random_boxes(1000, 1, extent=2000), create_random_boxes(10_000, 2, extent=2000)
    pair_counts = []
    monkeypatch.setattr(matching, "box_iou", lambda a, b: pair_counts.append(len(a) * len(b)) or ops.box_iou(a, b))
    iou, gt_indices = ops.best_match(gt_boxes, anchors)
    ops.match_anchors(gt_boxes, anchors, 0.7, 0.3)
    ops.match_predictions(gt_boxes, anchors, anchors, torch.ones(len(anchors)), 8, 4)
    assert max(pair_counts) <= matching.MAX_PAIRS_PER_IMAGE < len(gt_boxes) * len(anchors)
    expected = torchvision.ops.box_iou(gt_boxes, anchors).max(0)
    assert_close(iou, expected.values)
    assert torch.equal(gt_indices, expected.indices)


@parametrize_device
def test_padded_batch_matches_single_images(device):
    anchors = create_anchor_grid().to(device)
    image_boxes = [create_random_boxes(count, count, 40, 30).to(device) for count in (5, 0, 2)]
    padded_boxes = torch.stack([F.pad(boxes, (0, 0, 0, 7 - len(boxes))) for boxes in image_boxes])
    predicted_boxes = anchors + torch.randn(3, 64, 4, generator=torch.Generator().manual_seed(0)).to(device)
    scores = torch.linspace(0.1, 1, 3 * 64, device=device).view(3, 64)

    def run_matchers(gt_boxes, predicted_boxes, scores):
        return [
            *ops.best_match(gt_boxes, predicted_boxes),
            *ops.match_anchors(gt_boxes, anchors, 0.7, 0.3),
            *ops.match_predictions(gt_boxes, anchors, predicted_boxes, scores, 4, 4),
            matching.is_mostly_inside(gt_boxes, predicted_boxes),
        ]

    batched = run_matchers(padded_boxes, predicted_boxes, scores)
    for index, gt_boxes in enumerate(image_boxes):
        assert_close(
            [values[index] for values in batched], run_matchers(gt_boxes, predicted_boxes[index], scores[index])
        )


@parametrize_device
def test_best_predictions_inside_a_box_are_its_positives(device):
    anchors, gt_boxes = create_anchor_grid().to(device), torch.tensor([[8.0, 8, 40, 40]], device=device)
    predicted_boxes = anchors + 100
    shifts = torch.tensor([[0.0], [1], [2], [9]], device=device)
    predicted_boxes[[0, 18, 19, 27]] = gt_boxes + shifts  # the center of anchor 0 is outside the box
    iou, _ = ops.match_predictions(gt_boxes, anchors, predicted_boxes, torch.ones(64, device=device), 2, 4)
    assert iou.nonzero().flatten().tolist() == [18, 19]


def test_box_smaller_than_a_cell_has_a_positive():
    anchors = create_anchor_grid()
    assert ops.match_predictions(torch.tensor([[14.0, 14, 17, 17]]), anchors, anchors, torch.ones(64), 8, 4)[0].any()
