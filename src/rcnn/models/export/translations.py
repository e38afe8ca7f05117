"""Translations of torch operators to standard ONNX operators: our own kernels, and those that have a faster form."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from onnx.numpy_helper import from_array
from onnxscript import opset18

from rcnn.ops.non_max_suppression import ONNX_NMS

op: Any = opset18  # its annotations omit the Python constants that it accepts


def get_translations() -> dict[Any, Callable[..., Any]]:
    return {
        ONNX_NMS: translate_nms,
        torch.ops.rcnn.pool_rois.default: translate_pool_rois,
        torch.ops.aten.mean.dim: translate_mean,
        torch.ops.aten.conv1d.default: translate_conv1d,
    }


def translate_nms(boxes: Any, scores: Any, threshold: float, limit: int) -> Any:
    limits = op.Constant(value_ints=[limit]), op.Constant(value_floats=[threshold])
    kept = op.NonMaxSuppression(op.Unsqueeze(boxes, [0]), op.Unsqueeze(scores, [0, 1]), *limits)
    return op.Gather(kept, 2, axis=1)


def translate_mean(input: Any, dim: Sequence[int], keepdim: bool = False) -> Any:
    """ONNX Runtime keeps its blocked channel layout through GlobalAveragePool, but not through ReduceMean."""
    if keepdim and len(input.shape) == 4 and sorted(axis % 4 for axis in dim) == [2, 3]:
        return op.GlobalAveragePool(input)
    return op.ReduceMean(input, list(dim), keepdims=keepdim)


def translate_conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Any:
    """ONNX Runtime's fast convolution kernels are two-dimensional."""
    options = {"strides": [1, *stride], "pads": [0, *padding] * 2, "dilations": [1, *dilation], "group": groups}
    return op.Squeeze(op.Conv(op.Unsqueeze(input, [2]), op.Unsqueeze(weight, [2]), bias, **options), [2])


def translate_pool_rois(
    maps: Any, rois: Any, levels: Any, size: Sequence[int], scales: Sequence[float], align_options: Sequence[int]
) -> Any:
    """RoI align or RoI pool of one image's maps. The arguments are those of `rcnn::pool_rois`."""
    if list(align_options) == [1, 1] and size[0] == size[1]:
        return _align_by_gather(maps, op.Slice(rois, [1], [5], [1]), levels, size[0], scales)

    def pool_level(index: int, level_rois: Any) -> Any:
        if not align_options:
            return op.MaxRoiPool(maps[index], level_rois, pooled_shape=size, spatial_scale=scales[index])
        sampling_ratio, aligned = align_options
        return op.RoiAlign(
            maps[index],
            op.Slice(level_rois, [1], [5], [1]),
            op.Cast(op.Gather(level_rois, 0, axis=1), to=TensorProto.INT64),
            coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
            output_height=size[0],
            output_width=size[1],
            sampling_ratio=max(sampling_ratio, 0),
            spatial_scale=scales[index],
        )

    if len(maps) == 1:
        return pool_level(0, rois)
    level_rows = [op.Squeeze(op.NonZero(op.Equal(levels, index)), [0]) for index in range(len(maps))]
    pooled = op.Concat(*(pool_level(index, op.Gather(rois, rows)) for index, rows in enumerate(level_rows)), axis=0)
    _, inverse_permutation = op.TopK(op.Concat(*level_rows, axis=0), op.Shape(levels), largest=0)
    return op.Gather(pooled, inverse_permutation)


def _align_by_gather(maps: Sequence[Any], boxes: Any, levels: Any, size: int, scales: Sequence[float]) -> Any:
    """Aligned RoI align with one sample per bin, from a table of all levels' cells. S is `size`.

    ONNX Runtime's RoiAlign interpolates one channel at a time. Here all channels of a cell are gathered together,
    and two matrix products interpolate them.
    """
    channel_count = int(maps[0].shape[1])
    cell_tables = [op.Reshape(op.Transpose(level, perm=[0, 2, 3, 1]), [-1, channel_count]) for level in maps]
    first_rows = op.CumSum(op.Concat(*(op.Shape(table, end=1) for table in cell_tables), axis=0), 0, exclusive=1)
    map_sizes = op.Reshape(op.Concat(*(op.Shape(level, start=2) for level in maps), axis=0), [-1, 2, 1, 1])
    map_sizes = op.Gather(map_sizes, levels)  # (R, 2, 1, 1) height and width

    # A (4, 2 S) matrix maps (x1, y1, x2, y2) to the centers of the bins: their y, then their x.
    fractions, zeros = (np.arange(size) + 0.5) / size, np.zeros(size)
    box_to_centers = np.block([[zeros, 1 - fractions], [1 - fractions, zeros], [zeros, fractions], [fractions, zeros]])
    scaled_boxes = op.Mul(boxes, op.Gather(_create_constant(np.array(scales)[:, None]), levels))
    centers = op.MatMul(scaled_boxes, _create_constant(box_to_centers))
    centers = op.Reshape(op.Sub(centers, 0.5), [-1, 2, 1, size])  # (R, 2, 1, S) y and x, in cells

    limits = op.Cast(map_sizes, to=TensorProto.FLOAT)
    is_inside = op.And(op.GreaterOrEqual(centers, -1.0), op.LessOrEqual(centers, limits))
    last_cells = op.Sub(limits, 1.0)
    centers = op.Min(op.Relu(centers), last_cells)
    neighbors = op.Add(op.Floor(centers), _create_constant([[0], [1]]))  # (R, 2, 2, S): the cells before and after
    weights = op.Mul(op.Sub(1.0, op.Abs(op.Sub(neighbors, centers))), op.Cast(is_inside, to=TensorProto.FLOAT))
    cells = op.Cast(op.Min(neighbors, last_cells), to=TensorProto.INT64)

    rows, columns = op.Split(cells, axis=1, num_outputs=2)
    row_weights, column_weights = op.Split(weights, axis=1, num_outputs=2)
    row_starts = op.Mul(op.Transpose(rows, perm=[0, 3, 2, 1]), op.Slice(map_sizes, [1], [2], [1]))
    row_starts = op.Add(row_starts, op.Reshape(op.Gather(first_rows, levels), [-1, 1, 1, 1]))  # (R, S, 2, 1)
    indices = op.Add(row_starts, op.Reshape(columns, [-1, 1, 1, 2 * size]))
    values = op.Gather(op.Concat(*cell_tables, axis=0), indices)  # (R, S, 2, 2 S, C)

    values = op.Reshape(values, [-1, size, 2, 2 * size * channel_count])
    values = op.MatMul(op.Transpose(row_weights, perm=[0, 3, 1, 2]), values)
    column_matrix = op.Mul(op.Reshape(column_weights, [-1, 1, 1, 2 * size]), _create_constant(np.tile(np.eye(size), 2)))
    values = op.MatMul(column_matrix, op.Reshape(values, [-1, size, 2 * size, channel_count]))  # (R, S, S, C)
    return op.Transpose(values, perm=[0, 3, 1, 2])


def _create_constant(values: Any) -> Any:
    return op.Constant(value=from_array(np.asarray(values, np.float32)))
