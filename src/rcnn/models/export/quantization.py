"""Post-training quantization of an exported graph to 8 bits.

The result is in ONNX's QDQ form: an operator between DequantizeLinear and QuantizeLinear nodes, which a runtime fuses
into one integer kernel. Activations are uint8 with one scale per tensor, and weights int8 with one scale per filter.
"""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rcnn.models.detector import Detector
from rcnn.models.export.calibration import GATE_LIMITS, collect_statistics, get_consumers, rewrite_gated_activations

MAX_WEIGHT = 64  # with larger integers, a sum of two products overflows 16 bits on x86 processors without VNNI
MAX_BIAS = 2**30
MIN_WEIGHT_COUNT = 8192  # smaller layers are limited by memory traffic, and are the most sensitive to rounding
MIN_INPUT_CHANNELS = 16
LAYER_TYPES = ("Conv", "Gemm")
BINARY_TYPES = ("Add", "Mul")
UNARY_TYPES = ("Relu", "HardSwish", "Sigmoid", "MaxPool", "GlobalAveragePool")


def quantize_graph(model: onnx.ModelProto, detector: Detector, images: Sequence[np.ndarray]) -> onnx.ModelProto:
    """Return a quantized copy of `model`, the graph of `detector`, calibrated on (H, W, 3) `images`."""
    output_layers = {layer for part in detector.get_parts().values() for layer in part.get_output_layers()}
    excluded_weights = {f"detector.{name}.weight" for name, layer in detector.named_modules() if layer in output_layers}
    model = copy.deepcopy(model)
    rewrite_gated_activations(model, _select_nodes(model.graph, excluded_weights), images)
    _QDQRewriter(model, _select_nodes(model.graph, excluded_weights), images).rewrite_graph()
    return model


def _get_data_inputs(node: onnx.NodeProto) -> list[str]:
    return node.input[: 2 if node.op_type in BINARY_TYPES else 1]


def _select_nodes(graph: onnx.GraphProto, excluded_weights: Collection[str]) -> dict[str, onnx.NodeProto]:
    """Return, by output name, the large layers and the operators that follow them, so that maps stay in 8 bits."""
    weight_shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    # (N, C, 1, 1) tensors. Squeeze-and-excitation computes its gates from them in float32, at almost no cost.
    vectors = {name for name, shape in weight_shapes.items() if shape[2:] == [1, 1]}
    for value in graph.value_info:
        if [dimension.dim_value for dimension in value.type.tensor_type.shape.dim[2:]] == [1, 1]:
            vectors.add(value.name)

    selected: dict[str, onnx.NodeProto] = {}
    for node in graph.node:
        map_inputs = set(_get_data_inputs(node)) - vectors
        is_selected = bool(map_inputs) and map_inputs <= selected.keys()
        if node.op_type in LAYER_TYPES and node.input[1] not in excluded_weights:
            has_filter_rows = node.op_type == "Conv" or helper.make_attribute("transB", 1) in node.attribute
            has_weights = has_filter_rows and all(name in weight_shapes for name in node.input[1:])
            shape = weight_shapes.get(node.input[1], (0, 0))
            is_large = np.prod(shape) >= MIN_WEIGHT_COUNT and shape[1] >= MIN_INPUT_CHANNELS
            is_selected = has_weights and bool(map_inputs) and (is_selected or is_large)
        elif node.op_type == "HardSigmoid":
            is_selected = is_selected and node.output[0].endswith("/gate")  # only those of `rewrite_gated_activations`
        elif node.op_type not in UNARY_TYPES + BINARY_TYPES:
            continue
        if is_selected:
            selected[node.output[0]] = node
    return selected


class _QDQRewriter:
    """Surrounds the `selected` nodes by QDQ nodes. A tensor keeps its name, and its integers are `{name}/integers`."""

    def __init__(
        self, model: onnx.ModelProto, selected: dict[str, onnx.NodeProto], images: Sequence[np.ndarray]
    ) -> None:
        self.graph, self.selected, self.consumers = model.graph, selected, get_consumers(model.graph)
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        inputs = {name for node in selected.values() for name in _get_data_inputs(node)}
        self.statistics = collect_statistics(model, sorted((inputs | selected.keys()) - self.constants.keys()), images)
        self.nodes: list[onnx.NodeProto] = []
        self.parameters: dict[str, tuple[float, int]] = {}  # the scale and zero point of each quantized activation

    def rewrite_graph(self) -> None:
        for node in self.graph.node:
            if node.output[0] not in self.selected:
                self.nodes.append(node)
            elif node.op_type == "HardSigmoid":
                self._add_hard_sigmoid(node)
            else:
                self._add_operator(node)
        used_names = {name for node in self.nodes for name in node.input}
        self.graph.ClearField("node")
        self.graph.node.extend(self.nodes)
        self.graph.ClearField("initializer")
        self.graph.initializer.extend(
            numpy_helper.from_array(values, name) for name, values in self.constants.items() if name in used_names
        )

    def _add_operator(self, node: onnx.NodeProto) -> None:
        (output,), rewritten = node.output, copy.deepcopy(node)
        for index, name in enumerate(_get_data_inputs(node)):
            if name not in self.selected:  # other consumers keep the float32 values
                rewritten.input[index] = f"{name}/rounded"
                if name not in self.parameters:
                    self._add_rounding(name, name, f"{name}/rounded", self._compute_parameters(name))
        if node.op_type in LAYER_TYPES:
            rewritten.input[1:] = self._add_weights(node)
        self.nodes.append(rewritten)
        # An integer kernel includes a following ReLU, as the saturation of its output.
        if [consumer.op_type for consumer in self.consumers[output]] != ["Relu"]:
            rewritten.output[0] = f"{output}/exact"
            parameters = (
                self.parameters[node.input[0]] if node.op_type == "MaxPool" else self._compute_parameters(output)
            )
            self._add_rounding(output, f"{output}/exact", output, parameters)

    def _add_hard_sigmoid(self, node: onnx.NodeProto) -> None:
        """The input's integer 0 represents -3, so the output is the same integers, clipped and scaled differently."""
        (input,), (output,) = node.input, node.output
        _, zero_point = self.parameters[input]
        limit = self._add_constant(f"{output}/limit", np.uint8(min(2 * zero_point, 255)))
        self.nodes.append(helper.make_node("Clip", [f"{input}/integers", "", limit], [f"{output}/integers"]))
        self._add_dequantization(output, output, 0.5 / zero_point, np.uint8(0))

    def _compute_parameters(self, name: str) -> tuple[float, int]:
        """Return the scale and the zero point of an activation, or of a constant operand."""
        if name in self.constants:
            low, high = self.constants[name].min(), self.constants[name].max()
        else:
            # The mean over images of their extremes. One image's outlier would coarsen the scale for all.
            low, high = self.statistics[name].minima.min(1).mean(), self.statistics[name].maxima.max(1).mean()
        low, high = min(float(low), 0), max(float(high), 1e-6)
        gates = [consumer for consumer in self.consumers[name] if consumer.output[0].endswith("/gate")]
        if gates:  # the activation is 0 below -limit
            limit = GATE_LIMITS[gates[0].op_type]
            high = limit if gates == self.consumers[name] else high
            zero_point = max(int(255 * limit / (high + limit)), 1)
            return limit / zero_point, zero_point
        if (divisors := self.constants.get(f"{name}/divisors")) is not None:  # likewise, after equalization
            (gate,) = self.consumers[f"{name}/restored"]
            low = max(low, -GATE_LIMITS[gate.op_type] / float(divisors.min()))
        scale = (high - low) / 255
        return scale, round(-low / scale)

    def _add_weights(self, node: onnx.NodeProto) -> list[str]:
        """Quantize a layer's (O, I, ...) weight and its bias, and return their names."""
        weight = self.constants[node.input[1]]
        filters = weight.reshape(*weight.shape[:2], -1)
        bias = self.constants[node.input[2]] if len(node.input) > 2 else np.zeros(len(weight))
        input_scale, _ = self.parameters[node.input[0]]
        scales = np.maximum(abs(filters).max((1, 2)) / MAX_WEIGHT, (abs(bias) + 1e-6) / (input_scale * MAX_BIAS))
        integers = np.round(filters / scales[:, None, None])

        # The bias cancels the mean error that rounding the weights causes (Nagel et al., 2019).
        group_means = self.statistics[node.input[0]].means.mean(0).reshape(-1, weight.shape[1])
        input_means = group_means.repeat(len(weight) // len(group_means), 0)
        bias = bias - ((integers * scales[:, None, None] - filters).sum(2) * input_means).sum(1)

        weight_name, bias_name = f"{node.output[0]}/weight", f"{node.output[0]}/bias"
        self._add_constant(f"{weight_name}/integers", integers.reshape(weight.shape).astype(np.int8))
        self._add_constant(f"{bias_name}/integers", np.round(bias / (input_scale * scales)).astype(np.int32))
        self._add_dequantization(weight_name, weight_name, scales, np.zeros(len(scales), np.int8))
        self._add_dequantization(bias_name, bias_name, input_scale * scales, np.zeros(len(scales), np.int32))
        return [weight_name, bias_name]

    def _add_rounding(self, name: str, input: str, output: str, parameters: tuple[float, int]) -> None:
        scale, zero_point = self.parameters[name] = parameters
        inputs = [input, f"{name}/scale", f"{name}/zero_point"]
        self.nodes.append(helper.make_node("QuantizeLinear", inputs, [f"{name}/integers"]))
        self._add_dequantization(name, output, scale, np.uint8(zero_point))

    def _add_dequantization(self, name: str, output: str, scale: Any, zero_point: Any) -> None:
        scale_name = self._add_constant(f"{name}/scale", np.float32(scale))
        inputs = [f"{name}/integers", scale_name, self._add_constant(f"{name}/zero_point", zero_point)]
        self.nodes.append(helper.make_node("DequantizeLinear", inputs, [output], axis=0 if np.ndim(scale) else None))

    def _add_constant(self, name: str, values: Any) -> str:
        self.constants[name] = np.asarray(values)
        return name
