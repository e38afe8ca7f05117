"""The CUDA kernels against the CPU kernels."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rcnn import ops
from rcnn.ops.backend import uses_triton
from rcnn.ops.warp import render_crops, resize_images

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def generate_boxes(count, extent, generator):
    corners = (torch.rand(count, 2, generator=generator) * extent).round()
    return torch.cat([corners, corners + 1 + (torch.rand(count, 2, generator=generator) * 60).round()], 1)


def test_triton_runs():
    assert uses_triton(torch.device("cuda", 0))


@pytest.mark.parametrize(("count", "limit"), [(1, None), (63, None), (700, 50), (12_000, 2000), (5000, None)])
@pytest.mark.parametrize("iou_threshold", [0.0, 0.5, 0.7])
def test_nms_breaks_ties_as_the_cpu_does(count, limit, iou_threshold):
    generator = torch.Generator().manual_seed(count)
    boxes = generate_boxes(count, 200, generator)  # whole pixels, so that some IoUs equal the threshold
    scores, groups = (
        torch.randint(5, (count,), generator=generator) / 5,
        torch.randint(3, (count,), generator=generator),
    )
    expected = ops.batched_nms(boxes, scores, groups, iou_threshold, limit)
    actual = ops.batched_nms(boxes.cuda(), scores.cuda(), groups.cuda(), iou_threshold, limit)
    assert actual.tolist() == expected.tolist()


def test_nms_is_exact_on_a_long_chain_of_overlaps():
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(500)[:, None] * torch.tensor([2.0, 0, 2, 0])
    assert ops.nms(boxes.cuda(), -torch.arange(500.0).cuda(), 0.5).tolist() == list(range(0, 500, 2))


@pytest.mark.parametrize(("sampling_ratio", "aligned"), [(1, True), (2, False), (0, True)])
def test_roi_align_and_its_gradient_equal_the_cpus(sampling_ratio, aligned):
    generator = torch.Generator().manual_seed(0)
    maps = [torch.randn(2, 40, side, side + 3, generator=generator) for side in (24, 12)]
    rois = torch.cat(
        [torch.randint(2, (90, 1), generator=generator), generate_boxes(90, 120, generator) * 1.01 - 20], 1
    )
    levels, output_gradient = (
        torch.randint(2, (90,), generator=generator),
        torch.randn(90, 40, 7, 6, generator=generator),
    )

    def compute(device):
        inputs = [level.to(device, copy=True).requires_grad_() for level in maps]
        pooled = ops.align_levels(
            inputs, rois.to(device), levels.to(device), (7, 6), [1 / 4, 1 / 8], sampling_ratio, aligned
        )
        return [pooled, *torch.autograd.grad(pooled, inputs, output_gradient.to(device))]

    assert_close(compute("cuda"), compute("cpu"), check_device=False, atol=1e-4, rtol=1e-4)
    assert_close(compute("cuda"), compute("cuda"), atol=0, rtol=0)


def test_rendered_crops_equal_the_cpus():
    rng = np.random.default_rng(0)
    images = [
        torch.from_numpy(rng.integers(0, 256, (50, 70, 3), np.uint8)),
        None,
        torch.zeros(9, 9, 3, dtype=torch.uint8),
    ]
    tiles = np.zeros((1, 3, 15), np.float32)
    tiles[0, 0] = [3, 0, 40, 33, 0, -1.7, 66, 1.4, 0, -2, 2, 1.3, -0.2, 5, 0.6]
    tiles[0, 2] = [20, 10, 64, 64, 1, 0, 0, 0, 1, 0, 1, 1, 0, 0, 0.4]
    expected = render_crops(images, tiles, (64, 96), (1, 2, 3), torch.device("cpu"))
    cuda_images = [None if image is None else image.cuda() for image in images]
    actual = render_crops(cuda_images, tiles, (64, 96), (1, 2, 3), torch.device("cuda", 0))
    assert_close(actual.cpu(), expected, atol=0.02, rtol=0)


def test_resizing_equals_the_cpus_up_to_rounding():
    image = torch.randint(256, (1, 2160, 3840, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert_close(
        resize_images(image.cuda(), (252, 448)).cpu(), resize_images(image, (252, 448)).float(), atol=1, rtol=0
    )
