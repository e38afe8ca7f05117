"""RoI align and RoI pool, over one feature map or a pyramid.

Results are (R, C, h, w), channels-last unless torchvision computed them. Gradients reach the maps, never the boxes.

| Device | RoI align | RoI pool |
| CPU | numba | numba |
| CUDA | Triton, else torchvision | torchvision |
| MPS | numba on a CPU copy | numba on a CPU copy |
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rcnn.kernels.pooling import compute_roi_align, compute_roi_pool
from rcnn.ops.backend import uses_triton
from rcnn.ops.buffer_pool import allocate_array
from rcnn.ops.threads import get_shard_range, run_in_threads, to_channels_last_array

Size = int | Sequence[int]

# `align_options` is (sampling_ratio, aligned) for RoI align, and empty for RoI pool.
_ARGUMENTS = "Tensor[] maps, Tensor rois, Tensor levels, int[] size, float[] scales, int[] align_options"
torch.library.define("rcnn::pool_rois", f"({_ARGUMENTS}) -> Tensor")
torch.library.define("rcnn::pool_rois_backward", f"(Tensor output_gradient, {_ARGUMENTS}) -> Tensor[]")


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """torchvision's `roi_align`. `input` is (B, C, H, W); `boxes` is (R, 5), or a list of (N, 4), one per image."""
    return align_levels([input], to_rois(boxes), None, output_size, [spatial_scale], sampling_ratio, aligned)


def roi_pool(input: Tensor, boxes: Tensor | Sequence[Tensor], output_size: Size, spatial_scale: float = 1.0) -> Tensor:
    """torchvision's `roi_pool`, with the arguments of `roi_align`."""
    return pool_levels([input], to_rois(boxes), None, output_size, [spatial_scale])


def align_levels(
    maps: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor | None,
    size: Size,
    scales: Sequence[float],
    sampling_ratio: int = 2,
    aligned: bool = True,
) -> Tensor:
    """RoI align over a pyramid: each of the (R, 5) RoIs is pooled from the map at its index in `levels` (R,), or 0."""
    return _pool_rois(maps, rois, levels, size, scales, [int(sampling_ratio), int(aligned)])


def pool_levels(
    maps: Sequence[Tensor], rois: Tensor, levels: Tensor | None, size: Size, scales: Sequence[float]
) -> Tensor:
    """RoI pool with the arguments of `align_levels`."""
    return _pool_rois(maps, rois, levels, size, scales, [])


def to_rois(boxes: Tensor | Sequence[Tensor]) -> Tensor:
    """Convert one (N, 4) tensor per image to (R, 5) RoIs: the image index, then the box."""
    if isinstance(boxes, Tensor):
        return boxes
    return torch.cat([F.pad(image_boxes, (1, 0), value=index) for index, image_boxes in enumerate(boxes)])


def _pool_rois(
    maps: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor | None,
    size: Size,
    scales: Sequence[float],
    align_options: list[int],
) -> Tensor:
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ValueError(f"expected (R, 5) RoIs, got {tuple(rois.shape)}")
    device, dtype = maps[0].device, maps[0].dtype
    compute_dtype = torch.promote_types(dtype, torch.float32)
    rois = rois.detach().to(compute_dtype)
    levels = torch.zeros_like(rois[:, 0], dtype=torch.long) if levels is None else levels
    options = [size, size] if isinstance(size, int) else list(size), [float(scale) for scale in scales], align_options
    if align_options and compute_dtype == torch.float32 and uses_triton(device):
        return _PoolRois.apply(rois, levels, options, *maps)
    maps = [level.to(compute_dtype) for level in maps]
    if device.type == "cuda":
        return _pool_with_torchvision(maps, rois, levels, *options).to(dtype)
    return _PoolRois.apply(rois.cpu(), levels.cpu(), options, *(level.cpu() for level in maps)).to(device, dtype)


def _pool_with_torchvision(
    maps: list[Tensor], rois: Tensor, levels: Tensor, size: list[int], scales: list[float], align_options: list[int]
) -> Tensor:
    from torchvision import ops

    def pool_level(index: int, level_rois: Tensor) -> Tensor:
        if align_options:
            return ops.roi_align(maps[index], level_rois, size, scales[index], align_options[0], bool(align_options[1]))
        return ops.roi_pool(maps[index], level_rois, size, scales[index])

    if len(maps) == 1:
        return pool_level(0, rois)
    pooled = rois.new_zeros(rois.shape[0], maps[0].shape[1], *size)
    for index in range(len(maps)):  # every level pools every RoI, which keeps the shapes static
        pooled = torch.where((levels == index).view(-1, 1, 1, 1), pool_level(index, rois), pooled)
    return pooled


class _PoolRois(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rois: Tensor, levels: Tensor, options: tuple[Any, ...], *maps: Tensor) -> Tensor:
        ctx.save_for_backward(rois, levels, *maps)
        ctx.options = options
        return torch.ops.rcnn.pool_rois(maps, rois, levels, *options)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        rois, levels, *maps = ctx.saved_tensors
        return None, None, None, *torch.ops.rcnn.pool_rois_backward(output_gradient, maps, rois, levels, *ctx.options)


@torch.library.impl("rcnn::pool_rois", "default")
def _run_forward_kernel(
    maps: list[Tensor], rois: Tensor, levels: Tensor, size: list[int], scales: list[float], align_options: list[int]
) -> Tensor:
    batch_size, channel_count = maps[0].shape[:2]
    if any(level.shape[:2] != (batch_size, channel_count) or 0 in level.shape[2:] for level in maps):
        raise ValueError("the maps must not be empty, and must agree in batch size and channels")
    if rois.is_cuda:
        from rcnn.ops.cuda.roi_align import run_roi_align

        return run_roi_align(maps, rois, levels, size, scales, *align_options)
    roi_array, kernel, level_jobs = _prepare_numba_call(maps, rois, levels, scales, align_options)
    # The kernels do not check their indices.
    if not (np.isfinite(roi_array).all() and (roi_array[:, 0] >= 0).all() and (roi_array[:, 0] < batch_size).all()):
        raise ValueError(f"RoIs must be finite, with image indices from 0 to {batch_size - 1}")
    if sum(len(rows) for _, rows, _ in level_jobs) != len(rois):
        raise ValueError(f"every RoI needs a level from 0 to {len(maps) - 1}")
    pooled = allocate_array((len(rois), *size, channel_count), roi_array.dtype)

    def pool_shard(shard_index: int, shard_count: int) -> None:
        for level, rows, options in level_jobs:
            shard_rows = rows[slice(*get_shard_range(len(rows), shard_index, shard_count))]
            kernel(level, level, pooled, roi_array, shard_rows, (0, channel_count), False, *options)

    run_in_threads(pool_shard, pooled.size)
    return torch.from_numpy(pooled).permute(0, 3, 1, 2)


@torch.library.impl("rcnn::pool_rois_backward", "default")
def _run_backward_kernel(
    output_gradient: Tensor,
    maps: list[Tensor],
    rois: Tensor,
    levels: Tensor,
    size: list[int],
    scales: list[float],
    align_options: list[int],
) -> list[Tensor]:
    if rois.is_cuda:
        from rcnn.ops.cuda.roi_align import run_roi_align_backward

        return run_roi_align_backward(output_gradient, maps, rois, levels, scales, *align_options)
    roi_array, kernel, level_jobs = _prepare_numba_call(maps, rois, levels, scales, align_options)
    pooled_gradient = to_channels_last_array(output_gradient)
    map_gradients = [np.zeros_like(level) for level, _, _ in level_jobs]

    def accumulate_shard(shard_index: int, shard_count: int) -> None:
        # Regions overlap, so the threads split the channels and not the regions.
        channels = get_shard_range(pooled_gradient.shape[3], shard_index, shard_count)
        for (level, rows, options), gradient in zip(level_jobs, map_gradients, strict=True):
            kernel(level, gradient, pooled_gradient, roi_array, rows, channels, True, *options)

    run_in_threads(accumulate_shard, pooled_gradient.size)
    return [torch.from_numpy(gradient).permute(0, 3, 1, 2) for gradient in map_gradients]


def _prepare_numba_call(
    maps: list[Tensor], rois: Tensor, levels: Tensor, scales: list[float], align_options: list[int]
) -> tuple[np.ndarray, Any, list[tuple[np.ndarray, np.ndarray, tuple[Any, ...]]]]:
    """Return the RoI array, the kernel and, for each level, its (B, H, W, C) map, RoI rows and trailing arguments."""
    options = (align_options[0], bool(align_options[1])) if align_options else ()
    level_jobs = [
        (to_channels_last_array(level), np.flatnonzero(levels.numpy() == index), (scale, *options))
        for index, (level, scale) in enumerate(zip(maps, scales, strict=True))
    ]
    return rois.contiguous().numpy(), compute_roi_align if align_options else compute_roi_pool, level_jobs


@torch.library.register_fake("rcnn::pool_rois")
def _infer_pooled_shape(maps: list[Tensor], rois: Tensor, levels: Tensor, size: list[int], *options: Any) -> Tensor:
    return maps[0].new_empty(rois.shape[0], *size, maps[0].shape[1]).permute(0, 3, 1, 2)


@torch.library.register_fake("rcnn::pool_rois_backward")
def _infer_gradient_shapes(output_gradient: Tensor, maps: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [torch.empty_like(level, memory_format=torch.channels_last) for level in maps]
