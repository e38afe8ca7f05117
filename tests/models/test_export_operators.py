"""The hand-written parts of the ONNX graph, against Pillow, torchvision and the float32 graph."""

import numpy as np
import onnx
import pytest
import torch
import torchvision
from onnx import TensorProto, numpy_helper
from PIL import Image
from support import build_tiny_config, create_random_boxes

from rcnn import ops
from rcnn.inference.onnx_model import create_session
from rcnn.models.build import build_detector
from rcnn.models.export import resizing
from rcnn.models.export.calibration import rewrite_gated_activations
from rcnn.models.export.quantization import quantize_graph
from rcnn.models.export.translations import get_translations
from rcnn.settings.backbone import InputSettings

MEAN = (10, 20, 30)
parametrize_activation = pytest.mark.parametrize(
    "activation",
    ["activated = HardSwish(expanded)", "gate = Sigmoid(expanded) activated = Mul(expanded, gate)"],
    ids=["hard-swish", "silu"],
)


@pytest.mark.parametrize(
    "size", [(640, 480), (333, 517), (100, 37), (1, 1), (2000, 1), (3, 900), (200, 120), (4200, 4000)]
)
def test_resizing_equals_pillows(size):
    graph = resizing.build_preprocessing(InputSettings(long_side=200), MEAN)
    image = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    pixels, sizes, _ = create_session(graph.SerializeToString()).run(None, {"image": image})
    height, width = sizes[0].astype(int)
    assert max(height, width) == 200
    expected = np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
    errors = abs(pixels[0, :, :height, :width].transpose(1, 2, 0) + MEAN - expected)
    assert errors.max() <= 1
    assert errors.mean() < (0.02 if min(size) > 3 else 0.3)  # equal weights give many exact halves
    assert not pixels[:, :, height:].any()
    assert not pixels[:, :, :, width:].any()


class PyramidAlign(torch.nn.Module):
    def forward(self, fine_map, coarse_map, rois, levels):
        maps, scales = [fine_map, coarse_map], [1 / 4, 1 / 8]
        return [ops.align_levels(maps, rois, levels, 3, scales, sampling_ratio) for sampling_ratio in (1, 2)]


def test_roi_align_equals_torchvisions():
    torch.manual_seed(0)
    maps, levels = [torch.randn(1, 5, 20, 30), torch.randn(1, 5, 10, 15)], torch.randint(2, (60,))
    boxes = create_random_boxes(60, extent=160) - 30  # many cross the border, or lie beyond it
    inputs = *maps, torch.nn.functional.pad(boxes, (1, 0)), levels
    program = torch.onnx.export(
        PyramidAlign().eval(), inputs, opset_version=18, custom_translation_table=get_translations(), verbose=False
    )
    feed = {value.name: tensor.numpy() for value, tensor in zip(program.model.graph.inputs, inputs, strict=True)}
    outputs = create_session(program.model_proto.SerializeToString()).run(None, feed)
    for sampling_ratio, actual in enumerate(outputs, 1):
        fine, coarse = (
            torchvision.ops.roi_align(level, [boxes], 3, scale, sampling_ratio, aligned=True)
            for level, scale in zip(maps, (1 / 4, 1 / 8), strict=True)
        )
        np.testing.assert_allclose(actual, torch.where(levels.view(-1, 1, 1, 1) == 0, fine, coarse), atol=1e-4, rtol=0)


def build_inverted_residual(activation):
    """Return a MobileNet block in which every other channel is weak, and is amplified by the depthwise layer."""
    rng = np.random.default_rng(0)
    gains = np.tile([8, 0.3], 64).reshape(-1, 1, 1, 1)
    weights = {
        "expand": rng.normal(size=(128, 64, 1, 1)) * gains / 8,
        "bias": rng.normal(size=128) * 0.3,
        "depthwise": rng.normal(size=(128, 1, 3, 3)) / gains / 3,
        "project": rng.normal(size=(64, 128, 1, 1)) / 11,
    }
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 18]>
        block (float[1, 64, 12, 12] image) => (float[1, 64, 12, 12] output) {{
            expanded = Conv(image, expand, bias)
            {activation}
            filtered = Conv<group = 128, pads = [1, 1, 1, 1]>(activated, depthwise)
            hidden = HardSwish(filtered)
            projected = Conv(hidden, project)
            output = Add(projected, image)
        }}
    """)
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(array), name) for name, array in weights.items())
    return model, list(rng.normal(size=(8, 1, 64, 12, 12)).astype(np.float32))


def run_graph(model, image):
    return create_session(model.SerializeToString()).run(None, {"image": image})[0]


@parametrize_activation
def test_equalization_keeps_the_function(activation):
    model, images = build_inverted_residual(activation)
    expected = run_graph(model, images[0])
    rewrite_gated_activations(model, ["activated", "hidden"], images)
    assert "expanded/divisors" in {tensor.name for tensor in model.graph.initializer}
    np.testing.assert_allclose(run_graph(model, images[0]), expected, atol=1e-4)


@parametrize_activation
def test_quantization_error_is_small_despite_weak_channels(activation):
    model, (image, *calibration_images) = build_inverted_residual(activation)
    quantized = quantize_graph(model, build_detector(build_tiny_config("small"), 2), calibration_images)
    onnx.checker.check_model(quantized, full_check=True)
    filter_types = [
        tensor.data_type for tensor in quantized.graph.initializer if tensor.name.endswith("weight/integers")
    ]
    assert filter_types == [TensorProto.INT8] * 3
    expected = run_graph(model, image) - image
    assert np.std(run_graph(quantized, image) - image - expected) < 0.1 * np.std(expected)
