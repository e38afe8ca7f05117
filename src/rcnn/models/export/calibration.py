"""Statistics of a float32 graph's activations, and an equivalent graph whose activations quantize better."""

import copy
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rcnn.inference.onnx_model import create_session

# Hard-swish and SiLU are x * gate(x). Beyond plus or minus its limit, a gate is constant to within 8 bits.
GATE_LIMITS = {"HardSigmoid": 3, "Sigmoid": 6}


@dataclass(frozen=True)
class ChannelStatistics:
    """Each field is (images, channels)."""

    minima: np.ndarray
    maxima: np.ndarray
    means: np.ndarray


def collect_statistics(
    model: onnx.ModelProto, names: Collection[str], images: Sequence[np.ndarray]
) -> dict[str, ChannelStatistics]:
    """Run `model` on (H, W, 3) `images`, and reduce each of the named (N, C, ...) tensors to its channels."""
    if not names:
        return {}
    probe = copy.deepcopy(model)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = create_session(probe.SerializeToString())
    rows = defaultdict(list)
    for image in images:
        for name, values in zip(names, session.run(list(names), {"image": image}), strict=True):
            axes = (0, *range(2, values.ndim))
            rows[name].append((values.min(axes), values.max(axes), values.mean(axes)))
    return {name: ChannelStatistics(*np.stack(rows[name], 1)) for name in names}


def get_consumers(graph: onnx.GraphProto) -> dict[str, list[onnx.NodeProto]]:
    consumers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            consumers[name].append(node)
    return consumers


def _find_gated_activations(graph: onnx.GraphProto) -> dict[str, tuple[str, str]]:
    """Return the input and the gate type of each hard-swish and SiLU that is its input's only consumer, by output."""
    activations = {}
    for name, consumers in get_consumers(graph).items():
        first, last = consumers[0], consumers[-1]
        types = [node.op_type for node in consumers]
        if types == ["HardSwish"]:
            activations[last.output[0]] = name, "HardSigmoid"
        elif types == ["Sigmoid", "Mul"] and first.output[0] in last.input:
            activations[last.output[0]] = name, "Sigmoid"
    return activations


def rewrite_gated_activations(model: onnx.ModelProto, names: Collection[str], images: Sequence[np.ndarray]) -> None:
    """Rewrite each hard-swish and SiLU whose output is in `names` as x * gate(x), where the gate is named `{x}/gate`.

    Before a depthwise convolution, which amplifies weak channels, one scale per tensor is too coarse. There the
    channels of x are also equalized (Nagel et al., 2019): x / d * gate(x), with the divisors d folded into the
    convolutions on both sides.
    """
    graph, consumers = model.graph, get_consumers(model.graph)
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    producers = {node.output[0]: node for node in graph.node}
    activations = {name: value for name, value in _find_gated_activations(graph).items() if name in names}
    inputs = {input for input, _ in activations.values()}

    def is_conv_with_own_weights(node: onnx.NodeProto) -> bool:
        has_own_weights = all(name in initializers and len(consumers[name]) == 1 for name in node.input[1:])
        return node.op_type == "Conv" and has_own_weights

    def can_equalize(input: str, output: str) -> bool:
        consumer, *other_consumers = consumers[output]
        if other_consumers or not all(map(is_conv_with_own_weights, (producers[input], consumer))):
            return False
        filter_count, input_channels, *_ = initializers[consumer.input[1]].dims
        return input_channels == 1 and filter_count == helper.get_node_attr_value(consumer, "group")

    def scale_filters(name: str, factors: np.ndarray) -> None:
        scaled = numpy_helper.to_array(initializers[name]).T * factors
        initializers[name].CopyFrom(numpy_helper.from_array(scaled.T, name))

    equalized_names = [input for output, (input, _) in activations.items() if can_equalize(input, output)]
    statistics = collect_statistics(model, equalized_names, images)
    nodes = []
    for node in graph.node:
        output = node.output[0]
        if output not in activations:
            if inputs.isdisjoint(node.input):  # otherwise it is the Sigmoid of a SiLU
                nodes.append(node)
            continue
        input, gate_type = activations[output]
        gate_input = input
        if input in statistics:
            divisors = _compute_divisors(statistics[input], GATE_LIMITS[gate_type])
            for name in producers[input].input[1:]:
                scale_filters(name, 1 / divisors)
            scale_filters(consumers[output][0].input[1], divisors)
            graph.initializer.append(numpy_helper.from_array(divisors.reshape(1, -1, 1, 1), f"{input}/divisors"))
            gate_input = f"{input}/restored"
            nodes.append(helper.make_node("Mul", [input, f"{input}/divisors"], [gate_input]))
        slope = 1 / 6 if gate_type == "HardSigmoid" else None
        nodes.append(helper.make_node(gate_type, [gate_input], [f"{input}/gate"], alpha=slope))
        nodes.append(helper.make_node("Mul", [input, f"{input}/gate"], [output]))
    graph.ClearField("node")
    graph.node.extend(nodes)


def _compute_divisors(statistics: ChannelStatistics, gate_limit: float) -> np.ndarray:
    """Return each channel's range relative to the widest one's, as a multiple of 1 / 255, which uint8 holds exactly."""
    ranges = np.maximum(statistics.maxima.max(0), gate_limit)
    return (np.ceil(255 * ranges / ranges.max()) / 255).astype(np.float32)
