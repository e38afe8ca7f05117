"""The Triton kernels against the numba kernels, on CPU tensors.

Triton selects its interpreter when a kernel is defined, so the checks run in a subprocess: this file, as a script.
"""

import importlib.util
import itertools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rcnn import ops
from rcnn.ops.non_max_suppression import run_padded_nms
from rcnn.ops.warp import render_crops


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
def test_interpreted_kernels_match_numba():
    from support import start_python, wait_for_process

    stdout, _ = wait_for_process(start_python(__file__, TRITON_INTERPRET="1"))
    assert stdout.split() == [check.__name__ for check in CHECKS]


def check_nms():
    from rcnn.ops.cuda.nms import run_nms

    # Integer coordinates give IoUs exactly at the threshold. 200 rows span four blocks, and the kept ones two.
    corners = torch.randint(20, (3, 200, 2))
    boxes = torch.cat([corners, corners + torch.randint(9, (3, 200, 2))], 2).float()
    scores, groups = torch.rand(3, 200).round(decimals=1), torch.randint(2, (3, 200))
    is_valid = torch.rand(3, 200) < torch.tensor([[1.0], [0.3], [0.0]])
    order = scores.masked_fill(~is_valid, -torch.inf).argsort(dim=1, descending=True, stable=True)
    for threshold, limit in ((0.25, 200), (0.5, 70)):
        indices, is_kept = run_padded_nms(boxes, scores, groups, is_valid, threshold, limit)
        expected = torch.full((3, limit), -1)
        expected[:, : indices.shape[1]] = indices.masked_fill(~is_kept, -1)
        assert torch.equal(run_nms(boxes, groups, order, is_valid.sum(1), threshold, limit), expected)


def check_roi_align():
    from rcnn.ops.cuda.roi_align import run_roi_align, run_roi_align_backward

    maps = [torch.randn(2, 35, *size, requires_grad=True) for size in ((9, 11), (5, 6))]
    rois = torch.tensor([[0, 3.3, 4.1, 30.2, 21.7], [1, -9, 12.5, 50, 47], [1, 5, 5, 41, 30], [0, 0, 0, 0, 0]])
    levels, size, scales = torch.tensor([0, 0, 1, 1]), (7, 5), [0.25, 0.125]
    detached_maps = [level.detach() for level in maps]
    for sampling_ratio, aligned in ((2, 1), (0, 0), (0, 1)):
        expected = ops.align_levels(maps, rois, levels, size, scales, sampling_ratio, aligned)
        actual = run_roi_align(detached_maps, rois, levels, size, scales, sampling_ratio, aligned)
        assert_close(actual, expected, atol=1e-5, rtol=1e-4)
        output_gradient = torch.randn_like(expected)
        gradients = run_roi_align_backward(
            output_gradient, detached_maps, rois, levels, scales, sampling_ratio, aligned
        )
        assert_close(gradients, list(torch.autograd.grad(expected, maps, output_gradient)), atol=1e-5, rtol=1e-4)


def check_render_crops():
    from rcnn.ops.cuda.warp import run_render_crops

    image, fill, size = torch.randint(256, (19, 23, 3), dtype=torch.uint8), (120.0, 110.0, 100.0), (16, 20)
    tiles = np.zeros((2, 2, 15), np.float32)
    tiles[0, 0] = 0, 0, 12, 16, -0.9, 0, 20, 0, 1.1, 2, 1, 1.3, -0.1, -20, 0.6  # flipped, with saturated pixels
    tiles[0, 1] = 5, 3, 20, 14, 0, 2, -4, -2, 0, 41, 2, 0.8, 0.1, 5, 0.4  # rotated and reduced
    tiles[1, 0] = 0, 0, 20, 16, 1, 0, 0, 0, 1, 0, 1, 1, 0, 0, 1
    sources = torch.tensor([*itertools.repeat((image.data_ptr(), 19, 23), 3), (0, 0, 0)])
    actual = run_render_crops(sources, torch.from_numpy(tiles), torch.tensor(fill), size).permute(0, 3, 1, 2)
    expected = render_crops([image, image, image, None], tiles, size, fill, torch.device("cpu"))
    assert_close(actual, expected, atol=1e-2, rtol=0)
    assert_close(expected[1].permute(1, 2, 0), image[:16, :20].float(), atol=1e-3, rtol=0)


CHECKS = [check_nms, check_roi_align, check_render_crops]

if __name__ == "__main__":
    torch.manual_seed(0)
    for check in CHECKS:
        check()
        print(check.__name__)
