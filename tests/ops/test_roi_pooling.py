import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICES, SEEDS, create_random_boxes, parametrize_device
from torch.testing import assert_close

from rcnn import ops
from rcnn.ops import roi_pooling, threads

OUTPUT_SIZES = st.tuples(st.integers(1, 7), st.integers(1, 7))


def create_inputs(seed, roi_count=24):
    """Return the maps of two images, and RoIs of which some cross the boundary or lie outside it."""
    maps = torch.randn(2, 5, 13, 17, generator=torch.Generator().manual_seed(seed))
    image_indices = torch.arange(roi_count)[:, None] % 2
    return maps, torch.cat([image_indices, create_random_boxes(roi_count, seed, 110, 50) - 30], 1)


def assert_matches_torchvision(name, maps, rois, *arguments, device="cpu"):
    """Compare the values and the gradients with those of torchvision's CPU kernel."""
    results = []
    for library, library_device in ((ops, device), (torchvision.ops, "cpu")):
        input = maps.to(library_device, copy=True).requires_grad_()
        device_rois = rois if isinstance(rois, list) else rois.to(library_device)
        pooled = getattr(library, name)(input, device_rois, *arguments).cpu()
        weights = torch.arange(pooled.numel()).view(pooled.shape).sin()
        (gradient,) = torch.autograd.grad((pooled * weights).sum(), input)
        results.append((pooled, gradient.cpu()))
    assert_close(*results, atol=1e-4, rtol=1e-4)


@given(SEEDS, OUTPUT_SIZES, st.sampled_from([-1, 1, 2, 3]), st.booleans(), st.sampled_from(DEVICES))
def test_roi_align_matches_torchvision(seed, size, sampling_ratio, aligned, device):
    assert_matches_torchvision("roi_align", *create_inputs(seed), size, 0.25, sampling_ratio, aligned, device=device)


@given(SEEDS, OUTPUT_SIZES, st.booleans())
def test_roi_pool_matches_torchvision(seed, size, has_ties):
    maps, rois = create_inputs(seed)
    if has_ties:
        maps, rois = maps.relu().round(), rois.round()
    assert_matches_torchvision("roi_pool", maps, rois, size, 0.25)


@pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
def test_threads_box_lists_layouts_and_dtypes(name, monkeypatch):
    monkeypatch.setattr(threads, "MIN_VALUES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    maps, rois = create_inputs(0)
    channels_last_maps = maps.contiguous(memory_format=torch.channels_last)
    assert_matches_torchvision(name, channels_last_maps, [rois[:9, 1:], rois[:0, 1:]], 3, 0.2)
    assert_matches_torchvision(name, maps.double(), rois.double(), 3, 0.2)
    assert getattr(ops, name)(maps.bfloat16(), rois[:0], 3).shape == (0, 5, 3, 3)


@parametrize_device
def test_each_roi_is_pooled_from_its_level(device):
    fine_map, rois = create_inputs(1)
    levels, scales = torch.arange(len(rois)) % 3 % 2, [0.25, 0.125]
    maps = [fine_map.requires_grad_(), fine_map.detach()[:, :, :7, :9].flip(1).requires_grad_()]
    actual = ops.align_levels([level.to(device) for level in maps], rois.to(device), levels.to(device), 4, scales).cpu()
    expected = torch.cat(
        [
            torchvision.ops.roi_align(maps[level], roi[None], 4, scales[level], 2, True)
            for roi, level in zip(rois, levels, strict=True)
        ]
    )
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(pooled.square().sum(), maps) for pooled in (actual, expected)]
    assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("function", "align_options"), [(ops.align_levels, [2, 1]), (ops.pool_levels, [])])
def test_torchvision_fallback_matches_numba(function, align_options):
    maps, rois = create_inputs(2)
    pyramid, levels, scales = [maps, maps * 2, maps * 3], torch.arange(len(rois)) % 2, [0.25, 0.125, 0.1]
    actual = roi_pooling._pool_with_torchvision(pyramid, rois, levels, [3, 3], scales, align_options)
    assert_close(actual, function(pyramid, rois, levels, 3, scales), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("function", [ops.roi_align, ops.roi_pool])
def test_mps_tensors_are_pooled_by_the_cpu_kernel(function, monkeypatch):
    """The values and the gradients are the CPU's, and torchvision's MPS kernels are never called."""
    maps, rois = create_inputs(3)
    expected = function(maps.requires_grad_(), rois, 3, 0.25)
    convert_tensor, mps_transfers = torch.Tensor.to, []

    class SimulatedMPSTensor(torch.Tensor):
        device = torch.device("mps")
        is_cpu = False

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    def record_mps_transfer(tensor, target, *arguments):
        if target != SimulatedMPSTensor.device:
            return convert_tensor(tensor, target, *arguments)
        mps_transfers.append(tensor.device.type)
        return tensor

    monkeypatch.delattr(roi_pooling, "_pool_with_torchvision")
    monkeypatch.setattr(torch.Tensor, "to", record_mps_transfer)
    actual = function(maps.as_subclass(SimulatedMPSTensor), rois, 3, 0.25)
    assert mps_transfers == ["cpu"]
    assert_close(actual, expected, atol=0, rtol=0)
    assert_close(*(torch.autograd.grad(pooled.square().sum(), maps) for pooled in (actual, expected)), atol=0, rtol=0)


@pytest.mark.parametrize("roi", [[2, 0, 0, 5, 5], [-1, 0, 0, 5, 5], [0, 0, 0, float("nan"), 5], [0, 0, 5, 5]])
def test_invalid_rois_are_rejected(roi):
    with pytest.raises(ValueError, match="RoIs"):
        ops.roi_align(create_inputs(0)[0], torch.tensor([roi]), 2)
