import pytest
import torch
from support import parametrize_device
from torch.nn import functional as F
from torch.testing import assert_close

from rcnn import ops
from rcnn.ops.warp import upsample_by_matmul


@parametrize_device
def test_context_is_measured_in_output_pixels(device):
    images = torch.rand(2, 3, 40, 60, device=device)
    crops = ops.warp_regions(images, torch.tensor([[1.0, 10, 12, 30, 32]], device=device), 28, 4)
    assert_close(crops[0], images[1, :, 8:36, 6:34], atol=1e-4, rtol=0)


def test_any_aspect_ratio_fills_the_crop_and_the_outside_is_zero():
    crop = ops.warp_regions(torch.ones(1, 3, 40, 200), torch.tensor([[0.0, 0, 0, 200, 40]]), 28, 4)[0, 0]
    expected = torch.zeros(28, 28)
    expected[4:24, 4:24] = 1
    assert_close(crop, expected)


@pytest.mark.parametrize("size", [(10, 14), (5, 7), (9, 27)])
def test_matmul_upsampling_matches_interpolate(size):
    maps = torch.randn(2, 3, 5, 7, generator=torch.Generator().manual_seed(0), requires_grad=True)
    outputs = upsample_by_matmul(maps, size), F.interpolate(maps, size, mode="bilinear")
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.sin().sum(), maps) for output in outputs), atol=1e-4, rtol=1e-4)
