import itertools
import math

import torch
from support import parametrize_device
from torch.testing import assert_close

from rcnn import ops


@parametrize_device
def test_grid_anchors_match_nested_loops(device):
    expected = []
    for row, column, ratio, side in itertools.product(range(2), range(3), (0.5, 2), (32, 64)):
        x, y = 8 * column + 4, 8 * row + 4
        width, height = side / math.sqrt(ratio), side * math.sqrt(ratio)
        expected.append([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
    cell_anchors = ops.base_anchors((32, 64), (0.5, 2), 8).to(device)
    assert_close(ops.grid_anchors(cell_anchors, 8, 2, 3).cpu(), torch.tensor(expected))
