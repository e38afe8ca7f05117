import pytest
import torch
from support import build_tiny_detector
from torch.testing import assert_close

from rcnn import RcnnError
from rcnn.models.transfer import transfer_weights


@pytest.mark.parametrize("model", ["small", "fast-rcnn", "sppnet"])
def test_rows_of_shared_classes_are_kept(model):
    source, target = (build_tiny_detector(model, class_count).eval() for class_count in (3, 2))
    (source_head,), (target_head,) = source.box_stages, target.box_stages
    for weight in source_head.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    transfer_weights(source, ["a", "b", "c"], target, ["c", "z"])
    pooled = torch.rand(5, source_head.pooler.output_width)
    source_logits, target_logits = (head.classifier(head.body(pooled)) for head in (source_head, target_head))
    (_, source_offsets), (_, target_offsets) = source_head.predict_pooled(pooled), target_head.predict_pooled(pooled)
    assert_close(target_logits[:, -2], source_logits[:, -1])
    assert_close(target_offsets[:, :4], source_offsets[:, -4:])


def test_different_architecture_is_rejected():
    with pytest.raises(RcnnError, match=r"does not fit these settings, at box_stages\.0"):
        transfer_weights(build_tiny_detector(), "ab", build_tiny_detector(**{"head.width": 32}), "ab")
