"""One of torchvision's models against its imported form, with the same weights: agreement, inference and training.

The weights come from torchvision's own training for --minutes, or from an earlier run's --state.
"""

import argparse
import copy
import io
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from timing import measure_latencies, print_latencies
from torchvision_baseline import TorchvisionBaseline, load_example

import rcnn
from rcnn.data import read_image
from rcnn.evaluation import score
from rcnn.inference.onnx_runtime import onnxruntime
from rcnn.models.detector import PART_NAMES
from rcnn.models.image_batch import create_image_batch
from rcnn.models.padded_instances import PaddedInstances
from rcnn.ops.backend import supports_bfloat16
from rcnn.process_group import ProcessGroup
from rcnn.structures import concatenate_instances
from rcnn.structures.affine import build_affine
from rcnn.training.loader import TrainingBatch
from rcnn.training.train_step import TrainStep

MAX_BOX_ERROR, MAX_SCORE_ERROR = 0.5, 0.001  # for two detections to agree


def compare_detections(baseline, model, dataset):
    images = [read_image(path) for path in dataset.paths]
    expected_results = [baseline.predict(image, 0) for image in images]
    actual_results = [model.predict(image, 0) for image in images]
    errors = []  # (box error, score error) of each expected detection's nearest detection of its class
    for expected, actual in zip(expected_results, actual_results, strict=True):
        box_errors = np.abs(expected.boxes[:, None] - actual.boxes).max(2)
        box_errors[np.not_equal.outer(expected.labels, actual.labels)] = np.inf
        errors += zip(box_errors.min(1), np.abs(expected.scores - actual.scores[box_errors.argmin(1)]), strict=True)
    errors = np.array(errors)
    is_match = (errors <= (MAX_BOX_ERROR, MAX_SCORE_ERROR)).all(1)
    box_error, score_error = errors[is_match].max(0)
    print(f"{is_match.sum()} of {len(errors)} detections agree, within {box_error:.4f} px and {score_error:.6f}")

    results = {"torchvision": expected_results, "rcnn": actual_results}
    if supports_bfloat16(model.detector.device):
        bfloat16_model = model.with_settings({"bfloat16": True})
        results["rcnn bfloat16"] = [bfloat16_model.predict(image, 0) for image in images]
    print("AP", *(f"{name} {100 * score(dataset, result).ap:.2f}" for name, result in results.items()), sep="; ")


def export_onnx_functions(baseline, model, image):
    """Return the prediction functions of both sides' ONNX exports, by name."""

    def to_pixels(image):
        return np.asarray(image, np.float32).transpose(2, 0, 1) / 255

    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as directory:
        buffer, inputs = io.BytesIO(), ([torch.from_numpy(to_pixels(image))],)
        torch.onnx.export(copy.deepcopy(baseline.network), inputs, buffer, dynamo=False, input_names=["image"])
        session = onnxruntime.InferenceSession(buffer.getvalue())
        onnx_model = rcnn.load(rcnn.export(model, Path(directory, "model.onnx")).path)
    return {
        "rcnn ONNX": onnx_model.predict,
        "torchvision ONNX": lambda image: session.run(None, {"image": to_pixels(image)}),
    }


def benchmark_inference(baseline, model, images, with_onnx):
    functions = {"torchvision": baseline.predict, "rcnn": model.predict}
    if supports_bfloat16(model.detector.device):
        functions["rcnn bfloat16"] = model.with_settings({"bfloat16": True}).predict
    if with_onnx:
        functions |= export_onnx_functions(baseline, model, images[0])
    title = f"inference, {len(model.propose(images[0]))} proposals"
    print_latencies(title, measure_latencies(functions, images, pause_seconds=0.1))


def benchmark_training(baseline, model, samples, step_count):
    """Both steps start from decoded images, and include their resizing."""
    network, detector = baseline.network.train(), model.detector.train()
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-6)
    pixels, targets = zip(*map(load_example, samples), strict=True)

    def run_torchvision_step(_):
        optimizer.zero_grad()
        sum(network(list(pixels), list(targets)).values()).backward()
        torch.nn.utils.clip_grad_norm_(weights, 10)
        optimizer.step()

    train_step = TrainStep(detector, PART_NAMES, model.config.train, ProcessGroup())
    arrays = [np.array(read_image(sample.path)) for sample in samples]
    instances = concatenate_instances([sample.instances for sample in samples])
    counts = [len(sample.instances) for sample in samples]
    image_indices = np.arange(len(samples)).repeat(counts)

    def run_rcnn_step(_):
        images = create_image_batch(arrays, model.config.input, detector.backbone.mean)
        resized = instances.apply_affine(build_affine([images.scales[0].item()] * 2))
        gt_instances = PaddedInstances.from_instances(resized, image_indices, len(arrays), max(counts), detector.device)
        train_step([TrainingBatch(images, gt_instances, torch.arange(len(arrays)))], rate_factor=0.01)

    functions = {"torchvision": run_torchvision_step, "rcnn": run_rcnn_step}
    print_latencies(f"training step of {len(samples)} images", measure_latencies(functions, range(step_count)))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="with the splits trainval and test, and images of one size, such as BCCD")
    parser.add_argument("architecture", choices=["mobilenet", "resnet50", "resnet50-v2"])
    parser.add_argument("--minutes", type=float, default=5, help="0 keeps the heads' random weights")
    parser.add_argument("--train-size", type=int, default=480, help="the short side for training and agreement")
    parser.add_argument("--state", type=Path, help="the file that caches the trained weights")
    parser.add_argument("--parts", nargs="*", default=["agreement", "inference", "onnx", "training"], help="or int8")
    parser.add_argument("--repeats", type=int, default=5)
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    dataset, parts = rcnn.read_dataset(arguments.data), arguments.parts
    test_split = dataset.split("test")
    baseline = TorchvisionBaseline(dataset.classes, arguments.train_size, arguments.architecture)
    if arguments.state and arguments.state.exists():
        baseline.network.load_state_dict(torch.load(arguments.state, weights_only=True))
    elif arguments.minutes:
        images_per_second = baseline.train(dataset.split("trainval"), arguments.minutes)
        print(f"torchvision trained on {images_per_second:.2f} images a second")
        if arguments.state:
            torch.save(baseline.network.state_dict(), arguments.state)

    def import_model():
        return rcnn.from_torchvision(baseline.network.eval(), dataset.classes)

    if "agreement" in parts:
        compare_detections(baseline, import_model(), test_split)
    if "int8" in parts:
        with tempfile.TemporaryDirectory() as directory:
            print(rcnn.export(import_model(), Path(directory, "model.onnx"), int8=dataset))
    baseline.network.transform.min_size, baseline.network.transform.max_size = (800,), 1333  # torchvision's defaults
    if "inference" in parts:
        images = [read_image(path) for path in test_split.paths[: arguments.repeats]]
        benchmark_inference(baseline, import_model(), images, "onnx" in parts)
    if "training" in parts:
        benchmark_training(baseline, import_model(), test_split[:2], max(arguments.repeats // 2, 1))


if __name__ == "__main__":
    main()
