"""Prediction through CUDA graphs, and the faults that users of other detectors report on GPUs."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rcnn
from rcnn import ops
from rcnn.data import read_image_array

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def model(trained_model):
    return rcnn.load(trained_model.folder, "cuda")


@pytest.fixture(scope="module")
def images(squares_directory):
    return [read_image_array(path) for path in rcnn.read_dataset(squares_directory, split="train").paths]


def assert_same_objects(actual, expected, threshold):
    """Every detection of `expected` that is clearly above `threshold` has a counterpart."""
    expected = expected[expected.scores > threshold + 0.05]
    iou = ops.box_iou(torch.tensor(expected.boxes), torch.tensor(actual.boxes)).numpy()
    is_counterpart = (iou > 0.9) & (np.abs(expected.scores[:, None] - actual.scores) < 0.03)
    assert (is_counterpart & np.equal.outer(np.array(expected.labels, object), actual.labels)).any(1).all()


def test_replays_equal_the_eager_pass(model, images):
    eager = [model.runner.predict_image(image)[0] for image in images[:5]]
    for image, expected in zip(images, eager, strict=False):
        (actual,) = model.predict_batch([image])
        np.testing.assert_array_equal(actual.boxes, expected.boxes)
        np.testing.assert_array_equal(actual.scores, expected.scores)
    assert model.runner.graphed_detect.capture_count == 1


def test_batches_of_mixed_sizes_agree_with_the_cpu(model, trained_model, images):
    sources = [image if index % 3 else np.rot90(image).copy() for index, image in enumerate(images * 2)]
    expected = rcnn.load(trained_model.folder, "cpu").predict(sources, 0)
    assert sum((detections.scores > model.threshold).sum() for detections in expected) > len(sources)
    for actual, reference in zip(model.predict(sources, 0), expected, strict=True):
        assert_same_objects(actual, reference, model.threshold)


@pytest.mark.parametrize("kind", ["black", "white", "noise"])
def test_half_precision_is_finite(model, kind):
    noise = np.random.default_rng(0).choice([0, 255], (96, 128, 3))
    image = {"black": 0 * noise, "white": 0 * noise + 255, "noise": noise}[kind].astype(np.uint8)
    for detections in [model.predict(image, 0) for _ in range(3)]:
        assert np.isfinite(detections.boxes).all()
        assert np.isfinite(detections.scores).all()


def test_an_overflow_in_half_precision_is_recomputed_in_float32(model, images):
    expected = model.predict(images[0], 0)
    with torch.no_grad():  # the normalization that follows removes this factor in float32
        for parameter in model.detector.backbone.lateral_convs[0][0].parameters():
            parameter *= 1e7
    model.runner.reload_weights()
    assert len(expected[expected.scores > model.threshold + 0.05])
    for _ in range(3):
        assert_same_objects(model.predict(images[0], 0), expected, model.threshold)


def test_memory_and_captures_stop_growing_over_varied_sizes(model):
    rng = np.random.default_rng(0)

    def predict_random_sizes():
        for size in rng.integers(20, 900, (400, 2)):
            model.predict(np.zeros((*size, 3), np.uint8), tile=0)
        return torch.cuda.memory_reserved(), model.runner.graphed_detect.capture_count

    first_bytes, first_count = predict_random_sizes()
    second_bytes, second_count = predict_random_sizes()
    assert second_count == first_count < 10
    assert second_bytes <= first_bytes + 2**26


def test_a_4k_frame_is_resized_on_the_device(model):
    devices = []

    class RecordResizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "upsample_bilinear" in function.name():
                devices.append(args[0].device.type)
            return function(*args, **(kwargs or {}))

    with RecordResizes():
        model.predict(np.zeros((2160, 3840, 3), np.uint8), tile=0)
    assert set(devices) == {"cuda"}


def test_a_model_on_cuda_exports_and_keeps_predicting(model, images, tmp_path):
    expected = [model.predict(images[0], 0) for _ in range(3)][-1]
    exported = rcnn.load(rcnn.export(model, tmp_path / "model.onnx").path, "cpu")
    assert_same_objects(exported.predict(images[0], 0), expected, model.threshold)
    assert model.predict(images[0], 0).to_dict() == expected.to_dict()
