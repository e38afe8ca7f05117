"""RoI align on channels-last maps of any floating dtype, computed in float32.

The backward pass accumulates in 64-bit fixed point. Integer addition is associative, so the gradient does not depend
on the order of the atomic operations, and one seed gives the same weights in every run.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

BIN_BLOCK, CHANNEL_BLOCK = 32, 32
FIXED_POINT_ONE = 2.0**40  # a resolution of 1e-12 and a range of 8e6


def run_roi_align(
    maps: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    size: Sequence[int],
    scales: Sequence[float],
    sampling_ratio: int,
    aligned: int,
) -> Tensor:
    pooled = maps[0].new_zeros(len(rois), *size, maps[0].shape[1])
    channels_last_maps = [level.permute(0, 2, 3, 1).contiguous() for level in maps]
    _launch(channels_last_maps, pooled, rois, levels, scales, sampling_ratio, aligned, is_backward=False)
    return pooled.permute(0, 3, 1, 2)


def run_roi_align_backward(
    output_gradient: Tensor,
    maps: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: Sequence[float],
    sampling_ratio: int,
    aligned: int,
) -> list[Tensor]:
    pooled_gradient = output_gradient.permute(0, 2, 3, 1).contiguous()
    sums = [rois.new_zeros(level.permute(0, 2, 3, 1).shape, dtype=torch.long) for level in maps]
    _launch(sums, pooled_gradient, rois, levels, scales, sampling_ratio, aligned, is_backward=True)
    # Integers cannot hold NaN or infinity, so this factor carries them over to the result.
    unit = pooled_gradient.sum(dtype=torch.float32) * 0 + 1 / FIXED_POINT_ONE
    return [(total * unit).to(level.dtype).permute(0, 3, 1, 2) for total, level in zip(sums, maps, strict=True)]


def _launch(
    maps: Sequence[Tensor],
    pooled: Tensor,
    rois: Tensor,
    levels: Tensor,
    scales: Sequence[float],
    sampling_ratio: int,
    aligned: int,
    is_backward: bool,
) -> None:
    """`maps` are (B, H, W, C) and `pooled` is (R, h, w, C). Programs skip the RoIs of other levels."""
    roi_count, bins_y, bins_x, channel_count = pooled.shape
    grid = roi_count, triton.cdiv(bins_y * bins_x, BIN_BLOCK), triton.cdiv(channel_count, CHANNEL_BLOCK)
    rois, levels = rois.contiguous(), levels.long().contiguous()
    with torch.cuda.device_of(rois):
        for level_index, (level, scale) in enumerate(zip(maps, scales, strict=True)):
            _roi_align_kernel[grid](
                level, pooled, rois, levels, level_index, *level.shape, bins_y, bins_x, scale, sampling_ratio, aligned,
                is_backward, FIXED_POINT_ONE, BIN_BLOCK, CHANNEL_BLOCK, enable_fp_fusion=True,
            )  # fmt: skip


@triton.jit
def _find_neighbors(position: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the two cells around `position` on one axis, and their weights: 0 beyond one cell outside the map."""
    is_inside = (position >= -1) & (position <= length)
    position = tl.where(is_inside, tl.minimum(tl.maximum(position, 0.0), length - 1), 0.0)
    low = position.to(tl.int32)
    fraction = position - low
    return low, tl.minimum(low + 1, length - 1), tl.where(is_inside, 1 - fraction, 0.0), fraction


@triton.jit(
    do_not_specialize=["level_index", "batch_size", "height", "width", "bins_y", "bins_x", "sampling_ratio", "aligned"]
)
def _roi_align_kernel(
    feature_map: tl.tensor,
    pooled: tl.tensor,
    rois: tl.tensor,
    levels: tl.tensor,
    level_index: tl.tensor,
    batch_size: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channel_count: tl.tensor,
    bins_y: tl.tensor,
    bins_x: tl.tensor,
    scale: tl.tensor,
    sampling_ratio: tl.tensor,
    aligned: tl.tensor,
    IS_BACKWARD: tl.constexpr,
    ONE: tl.constexpr,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    roi = rois + 5 * row
    image = tl.load(roi).to(tl.int64)
    if (tl.load(levels + row) == level_index) & (image >= 0) & (image < batch_size):
        left, top = tl.load(roi + 1) * scale, tl.load(roi + 2) * scale
        roi_width, roi_height = tl.load(roi + 3) * scale - left, tl.load(roi + 4) * scale - top
        step_x = tl.math.div_rn(tl.where(aligned > 0, roi_width, tl.maximum(roi_width, 1.0)), bins_x.to(tl.float32))
        step_y = tl.math.div_rn(tl.where(aligned > 0, roi_height, tl.maximum(roi_height, 1.0)), bins_y.to(tl.float32))
        count_x = tl.where(sampling_ratio > 0, sampling_ratio, tl.ceil(step_x).to(tl.int32))
        count_y = tl.where(sampling_ratio > 0, sampling_ratio, tl.ceil(step_y).to(tl.int32))
        sample_weight = 1.0 / tl.maximum(count_x * count_y, 1)

        bins = tl.program_id(1) * BINS + tl.arange(0, BINS)[:, None]
        channels = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        mask = (bins < bins_y * bins_x) & (channels < channel_count)
        outputs = pooled + (row * bins_y * bins_x + bins) * channel_count + channels
        cells = feature_map + image * height * width * channel_count + channels
        values = tl.zeros((BINS, CHANNELS), tl.float32)
        if IS_BACKWARD:
            values = tl.load(outputs, mask, 0).to(tl.float32) * (sample_weight * ONE)
        for sample_y in range(count_y):
            y = top - 0.5 * aligned + (bins // bins_x + (sample_y + 0.5) / count_y) * step_y
            y0, y1, weight_y0, weight_y1 = _find_neighbors(y, height)
            for sample_x in range(count_x):
                x = left - 0.5 * aligned + (bins % bins_x + (sample_x + 0.5) / count_x) * step_x
                x0, x1, weight_x0, weight_x1 = _find_neighbors(x, width)
                for corner in tl.static_range(4):
                    cell = (y1 if corner // 2 else y0) * width + (x1 if corner % 2 else x0)
                    weight = (weight_y1 if corner // 2 else weight_y0) * (weight_x1 if corner % 2 else weight_x0)
                    if IS_BACKWARD:
                        increment = (values * weight).to(tl.int64)
                        tl.atomic_add(cells + cell * channel_count, increment, mask & (increment != 0), sem="relaxed")
                    else:
                        values += weight * tl.load(cells + cell * channel_count, mask, 0).to(tl.float32)
        if not IS_BACKWARD:
            tl.store(outputs, values * sample_weight, mask)
