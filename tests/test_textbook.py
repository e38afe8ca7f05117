from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from numpy.testing import assert_allclose, assert_array_equal

from rcnn import textbook

BOXES = np.array([[20, 30, 400, 500], [300, 400, 700, 600]], np.float32)


def build_anchors(height, width):
    return textbook.enumerate_shifted_anchor(textbook.generate_anchor_base(), 16, height // 16, width // 16)


@pytest.fixture(params=[np.asarray, torch.as_tensor], ids=["numpy", "torch"])
def reference(request, real_data):
    """A reference implementation's inputs and outputs."""
    return SimpleNamespace(**{key: request.param(value) for key, value in np.load(real_data / "textbook.npz").items()})


def assert_same_type_and_values(actual, expected):
    assert type(actual) is type(expected)
    assert_allclose(np.asarray(actual), np.asarray(expected), atol=1e-3, rtol=1e-5)


def test_box_functions_match_the_reference(reference):
    assert_allclose(textbook.generate_anchor_base(), np.asarray(reference.anchor_base), atol=1e-4)
    assert_same_type_and_values(textbook.enumerate_shifted_anchor(reference.anchor_base, 16, 38, 50), reference.anchor)
    assert_same_type_and_values(textbook.bbox_iou(reference.roi_test, reference.bbox), reference.iou)
    assert_same_type_and_values(textbook.loc2bbox(reference.anchor[:500], reference.loc[:500]), reference.decoded)
    assert_same_type_and_values(textbook.bbox2loc(reference.anchor[:5], reference.bbox), reference.encoded)


def test_proposals_match_the_reference(reference):
    arguments = reference.loc, reference.score, reference.anchor, reference.img_size, float(reference.scale)
    assert_same_type_and_values(textbook.ProposalCreator()(*arguments), reference.roi_train)
    assert_same_type_and_values(
        textbook.ProposalCreator(SimpleNamespace(training=False))(*arguments), reference.roi_test
    )


def test_targets_match_the_reference(reference):
    loc, label = textbook.AnchorTargetCreator(n_sample=10**6)(reference.bbox, reference.anchor, reference.img_size)
    assert_same_type_and_values(loc, reference.anchor_loc)
    assert_same_type_and_values(label, reference.anchor_label)
    actual = textbook.ProposalTargetCreator(n_sample=10**6)(reference.roi_train, reference.bbox, reference.label)
    expected = reference.sample_roi, reference.gt_roi_loc, reference.gt_roi_label
    actual_order, expected_order = np.lexsort(np.asarray(actual[0]).T), np.lexsort(np.asarray(expected[0]).T)
    for actual_column, expected_column in zip(actual, expected, strict=True):
        assert_same_type_and_values(actual_column[actual_order], expected_column[expected_order])


def test_shapes_and_counts_of_the_worked_example():
    x = torch.randn(1, 512, 64, 64)
    locs, scores, rois, indices, anchor = textbook.RegionProposalNetwork()(x, (1024, 1024))
    assert (locs.shape, scores.shape, anchor.shape) == ((1, 36864, 4), (1, 36864, 2), (36864, 4))
    assert (rois.shape, indices.shape) == ((2000, 4), (2000,))
    assert_allclose(anchor.numpy(), build_anchors(1024, 1024))

    argmax, label = textbook.AnchorTargetCreator().create_label(BOXES, anchor, (1024, 1024))
    assert len(argmax) == len(label) == 18376
    assert (label >= 0).sum() == 256

    sample, loc, label = textbook.ProposalTargetCreator()(rois, BOXES, np.array([6, 8]))
    assert (sample.shape, loc.shape) == ((128, 4), (128, 4))
    positive_count = int((label > 0).sum())
    assert 2 <= positive_count <= 32
    assert set(label[:positive_count].tolist()) <= {7, 9}

    head = textbook.RoIHead(21)
    assert [weight.shape for weight in head.parameters()][:3] == [(4096, 25088), (4096,), (4096, 4096)]
    assert [output.shape for output in head(x, sample, torch.zeros(128))] == [(128, 84), (128, 21)]


def test_custom_classifier_receives_torchvision_roi_pool_output():
    classifier, classifier_inputs = torch.nn.Sequential(torch.nn.Linear(3 * 49, 10)), []
    classifier.register_forward_pre_hook(lambda _, inputs: classifier_inputs.extend(inputs))
    x = torch.randn(2, 3, 50, 50)
    textbook.RoIHead(4, classifier=classifier)(x, BOXES, np.array([1, 0]))
    rois = torch.tensor([[1.0, 30, 20, 500, 400], [0, 400, 300, 600, 700]])
    assert torch.equal(classifier_inputs[0], torchvision.ops.roi_pool(x, rois, 7, 1 / 16).flatten(1))


def test_an_image_without_objects_is_all_background():
    no_boxes = np.zeros((0, 4), np.float32)
    loc, label = textbook.AnchorTargetCreator()(no_boxes, build_anchors(600, 800), (600, 800))
    assert ((label == 0).sum(), (label == 1).sum(), loc.any()) == (256, 0, False)
    sample, loc, label = textbook.ProposalTargetCreator()(build_anchors(600, 800)[:500], no_boxes, np.zeros(0, int))
    assert (len(sample), label.any(), loc.any()) == (128, False, False)


def test_box_that_overlaps_no_anchor_gives_no_positives():
    _, label = textbook.AnchorTargetCreator()(np.array([[0, 0, 2, 2]]), build_anchors(600, 800), (600, 800))
    assert not (label == 1).any()


def test_a_small_image_still_has_positives():
    _, label = textbook.AnchorTargetCreator()(np.array([[10, 10, 90, 90]]), build_anchors(96, 96), (96, 96))
    assert (label == 1).any()


def test_network_anchors_equal_enumerated_anchors_at_stride_8():
    anchor = textbook.RegionProposalNetwork(4, 4, feat_stride=8)(torch.zeros(1, 4, 3, 5), (24, 40))[4]
    assert_allclose(anchor, textbook.enumerate_shifted_anchor(textbook.generate_anchor_base(), 8, 3, 5), atol=1e-4)


def test_sampling_follows_the_global_torch_seed():
    anchors = build_anchors(800, 800)

    def sample_targets(seed):
        torch.manual_seed(seed)
        _, anchor_labels = textbook.AnchorTargetCreator()(BOXES, anchors, (800, 800))
        rois, _, _ = textbook.ProposalTargetCreator()(anchors, BOXES, np.array([0, 1]))
        return anchor_labels, rois

    for first, repeated, other in zip(sample_targets(0), sample_targets(0), sample_targets(1), strict=True):
        assert_array_equal(first, repeated)
        assert not np.array_equal(first, other)


def test_decoding_cannot_overflow():
    assert np.isfinite(textbook.loc2bbox(BOXES, np.full((2, 4), 1000))).all()


def test_a_batch_gives_each_image_its_own_rois():
    network, x = textbook.RegionProposalNetwork(8, 8).eval(), torch.randn(3, 8, 20, 20)
    _, _, rois, indices, _ = network(x, (320, 320))
    assert_array_equal(indices.unique(), [0, 1, 2])
    assert len(rois) <= 900
    assert_allclose(rois[indices == 2], network(x[2:], (320, 320))[2], atol=1e-3)
