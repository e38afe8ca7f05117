import numpy as np
import pytest

from rcnn.errors import RcnnError
from rcnn.evaluation import compute_proposal_quality

BOX, SECOND_BOX = (0, 0, 40, 40), (200, 200, 240, 240)


def test_mabo_averages_classes_and_recall_averages_boxes(build_dataset):
    dataset = build_dataset(
        [[("cat", BOX), ("cat", SECOND_BOX, "difficult")], [("dog", BOX), ("dog", SECOND_BOX, "crowd")], [("cat", BOX)]]
    )
    proposals = [np.array([(0, 0, 40, 20), SECOND_BOX]), np.array([(0, 0, 40, 10)]), np.zeros((0, 4))]
    assert compute_proposal_quality(dataset, proposals, 2).to_dict() == pytest.approx(
        {"limit": 2, "recall": 2 / 4, "mabo": ((0.5 + 1 + 0) / 3 + 0.25) / 2, "boxes": 1}
    )
    assert compute_proposal_quality(dataset, proposals, 1).recall == 1 / 4


def test_zero_area_boxes_and_empty_images_give_zero(build_dataset):
    point = (5, 5, 5, 5)
    assert compute_proposal_quality(build_dataset([[("cat", point)]]), [np.array([point])], 5).mabo == 0
    assert compute_proposal_quality(build_dataset([[]]), [np.array([BOX])], 5).recall == 0


def test_a_limit_below_one_is_rejected(build_dataset):
    with pytest.raises(RcnnError, match="1 or more"):
        compute_proposal_quality(build_dataset([[]]), [np.array([BOX])], 0)
