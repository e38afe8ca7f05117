from dataclasses import replace

import pytest
import torch
from support import build_tiny_detector, create_training_batch, parametrize_device

from rcnn.architectures.registry import ARCHITECTURES
from rcnn.training.train_step import normalize_losses


def compute_losses(detector, batch):
    """Return the normalized loss terms, summed by name."""
    terms, losses = detector.compute_losses(batch.images, batch.ground_truth, batch.seeds), {}
    for term in terms:
        losses[term.name] = losses.get(term.name, 0) + normalize_losses([term])[0]
    return losses


@parametrize_device
@pytest.mark.parametrize("model", ARCHITECTURES)
@pytest.mark.parametrize("object_counts", [(3, 0), (0, 0)])
def test_empty_images_train_as_background(model, object_counts, device):
    detector = build_tiny_detector(model).to(device)
    proposal_count = 0 if detector.proposal_generator.is_learned else 60
    losses = compute_losses(detector, create_training_batch(object_counts, proposal_count, device=device))
    sum(losses.values()).backward()
    assert losses["class"] > 0
    assert all(weight.grad.isfinite().all() for weight in detector.parameters() if weight.grad is not None)
    assert detector.box_stages[-1].classifier.bias.grad.any()


@pytest.mark.parametrize("model", ["small", "faster-rcnn"])
def test_no_gradient_passes_through_the_proposals(model):
    detector = build_tiny_detector(model)
    losses = compute_losses(detector, create_training_batch([3]))
    sum(value for name, value in losses.items() if not name.startswith("rpn_")).backward()
    assert all(weight.grad is None for weight in detector.proposal_generator.parameters())


@pytest.mark.parametrize("model", ["small", "faster-rcnn"])
def test_crowd_regions_are_not_background(model):
    batch = create_training_batch([1])
    crowd = replace(
        batch.ground_truth, boxes=torch.tensor([[[-500.0, -500, 500, 500]]]), is_crowd=torch.tensor([[True]])
    )
    assert sum(compute_losses(build_tiny_detector(model), replace(batch, ground_truth=crowd)).values()) == 0


def test_boxes_and_losses_are_float32_under_mixed_precision():
    detector, batch = build_tiny_detector().eval(), create_training_batch([3])
    with torch.autocast("cpu", torch.bfloat16):
        assert detector.detect(batch.images).boxes.dtype == torch.float32
        terms = detector.compute_losses(batch.images, batch.ground_truth, batch.seeds)
    assert all(term.total.dtype == torch.float32 and term.total.isfinite() for term in terms)
