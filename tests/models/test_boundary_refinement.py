import pytest
import torch
from support import build_tiny_detector, create_random_boxes, parametrize_device
from torch.testing import assert_close

import rcnn
from rcnn import ops
from rcnn.models.padded_instances import PaddedInstances
from rcnn.models.part import Targets


def wrap_boxes(boxes):
    return PaddedInstances(boxes[None], torch.ones_like(boxes[None, :, 0], dtype=torch.bool))


@parametrize_device
def test_zero_logits_leave_a_box_unchanged(device):
    (head,), boxes = build_tiny_detector().to(device).instance_heads, create_random_boxes(9).to(device)
    torch.nn.init.zeros_(head.edge_predictor.weight)
    positions, logits = head(torch.randn(1, 32, 80, 80, device=device), wrap_boxes(boxes))
    assert ops.paired_iou((logits.softmax(-1) * positions).sum(-1), boxes).min() > 0.9


@pytest.mark.parametrize("gt_box", [[10.3, 21.9, 33.0, 44.5], [-5.0, 20, 99, 45]])
def test_loss_is_minimal_at_the_true_edges_or_the_nearest_position(gt_box, monkeypatch):
    (head,), gt_instances = build_tiny_detector().instance_heads, wrap_boxes(torch.tensor([gt_box]))
    positions, logits = torch.linspace(0, 50, 11).expand(1, 1, 4, 11), torch.zeros(1, 1, 4, 11, requires_grad=True)
    monkeypatch.setattr(head, "compute_detail_map", lambda features: None)
    monkeypatch.setattr(head, "forward", lambda detail_map, regions: (positions, logits))
    targets = Targets(gt_instances, torch.zeros(1, 1, 4), torch.tensor([0]))
    optimizer = torch.optim.Adam([logits], 0.1, (0.9, 0.9))
    for _ in range(200):
        optimizer.zero_grad()
        (term,) = head.compute_losses(None, gt_instances, targets)
        term.total.backward()
        optimizer.step()
    assert_close((logits.softmax(-1) * positions).sum(-1), gt_instances.boxes.clamp(0, 50), atol=0.3, rtol=0)


def test_refinement_raises_ap(trained_model, squares_directory):
    unrefined_model = trained_model.with_settings({"edges.weight": 0})
    assert (
        rcnn.evaluate(trained_model, squares_directory).ap > rcnn.evaluate(unrefined_model, squares_directory).ap + 0.02
    )


def test_detections_below_min_score_are_not_refined(trained_model, squares_directory):
    path = rcnn.read_dataset(squares_directory, split="test")[0].path
    actual = trained_model.with_settings({"edges.min_score": 1}).predict(path, threshold=0)
    expected = trained_model.with_settings({"edges.weight": 0}).predict(path, threshold=0)
    assert len(actual) > 0
    assert_close(actual.boxes, expected.boxes)
