import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICES

from rcnn.ops.backend import force_static_shapes
from rcnn.ops.selection import get_capacity, select_top_k

SCORES = st.sampled_from([-math.inf, -1.0, -0.0, 0.0, 1.0, math.inf]) | st.floats(width=32, allow_nan=False)


@given(st.lists(SCORES, min_size=1, max_size=40), st.integers(0, 50), st.sampled_from(DEVICES))
def test_top_k_is_a_prefix_of_the_stable_sort(scores, count, device):
    expected = sorted(range(len(scores)), key=lambda index: -scores[index])[:count]
    assert select_top_k(torch.tensor([scores], device=device), count).tolist() == [expected]
    assert torch.tensor(scores).argsort(descending=True, stable=True)[:count].tolist() == expected  # the CUDA code


def test_capacity_is_trimmed_only_without_static_shapes():
    is_valid = torch.arange(10) < torch.tensor([[3], [5]])
    assert [get_capacity(is_valid, multiple) for multiple in (1, 4, 32)] == [5, 8, 10]
    assert get_capacity(is_valid & False) == 1
    with force_static_shapes():
        assert get_capacity(is_valid) == 10
