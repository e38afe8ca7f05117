import pytest
import torch
from support import build_tiny_detector, create_training_batch
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision.models.detection.roi_heads import fastrcnn_loss

from rcnn import ops
from rcnn.architectures.registry import ARCHITECTURES
from rcnn.models.box_heads.bodies import FullyConnectedBody
from rcnn.models.box_heads.softmax import sample_regions
from rcnn.models.part import Targets
from rcnn.settings.heads import BoxHeadSettings
from rcnn.training.train_step import normalize_losses


def create_targets(batch):
    return Targets(batch.ground_truth, torch.zeros(len(batch.seeds), 1, 4), batch.seeds)


@pytest.mark.parametrize(("model", "batch_size", "group_sizes"), [("fast-rcnn", 2, [64, 64]), ("rcnn", 8, [128])])
def test_a_quarter_of_the_sampled_regions_are_positive(model, batch_size, group_sizes):
    config = ARCHITECTURES[model].config
    assert config.train.batch_size == batch_size
    batch = create_training_batch([20] * batch_size, proposal_count=600)
    sampled = sample_regions(batch.images.proposals, create_targets(batch), config.head)
    assert sampled.is_valid.all()
    assert [(classes > 0).sum() for classes in sampled.classes.split(group_sizes)] == [n // 4 for n in group_sizes]
    gt_boxes = batch.ground_truth.boxes[sampled.rois[:, 0].long()]
    best_iou = ops.paired_iou(gt_boxes, sampled.rois[:, None, 1:]).amax(1)
    assert torch.equal(sampled.classes > 0, best_iou >= 0.5)
    assert best_iou.min() >= config.head.background_iou[0]


def test_multi_task_loss_matches_torchvision():
    detector = build_tiny_detector("fast-rcnn", 3, **{"head.smooth_l1_beta": 1 / 9}).eval()
    (head,), batch = detector.box_stages, create_training_batch([20, 1], proposal_count=50)
    for layer in head.get_output_layers():
        torch.nn.init.normal_(layer.weight, std=0.2)
    features, targets = detector.backbone(batch.images), create_targets(batch)
    _, terms = head.compute_losses(features, batch.images.proposals, targets)

    sampled = sample_regions(batch.images.proposals, targets, head.settings)
    rois, gt_boxes, classes = (values[sampled.is_valid] for values in (sampled.rois, sampled.gt_boxes, sampled.classes))
    assert classes.unique().tolist() == [0, 1, 2]
    hidden = head.body(head.pooler(features, rois))
    target_offsets = ops.encode_boxes(rois[:, 1:], gt_boxes, head.settings.offset_std)
    expected = fastrcnn_loss(
        head.classifier(hidden), F.pad(head.box_regressor(hidden), (4, 0)), [classes], [target_offsets]
    )
    assert_close(normalize_losses(terms), torch.stack(expected))


def test_truncated_svd_is_the_best_low_rank_approximation():
    body = FullyConnectedBody(50, BoxHeadSettings(width=20))
    u, s, v = torch.linalg.svd(body.fc6.weight.detach(), full_matrices=False)
    body.apply_truncated_svd([5])
    assert_close(body.fc6[1].weight @ body.fc6[0].weight, u[:, :5] * s[:5] @ v[:5], atol=1e-4, rtol=0)
