"""Training and prediction on one CUDA device, beside torchvision. It prints one table, in under 8 minutes."""

import argparse
import functools
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d

import rcnn
from rcnn.architectures.torchvision_names import TORCHVISION_BUILDERS
from rcnn.data import read_image

COMMAND = [sys.executable, "-m", "rcnn"]
JPEG_SIDE, JPEG_COUNT = 640, 12_000
PEER_IMAGE_COUNT = 64
FROZEN_LAYER_COUNTS = {"mobilenet": 7, "resnet50": 5}  # torchvision's default for a pretrained backbone


def print_row(title, value):
    print(f"{title:<72}{value}", flush=True)


def measure_milliseconds(function, inputs):
    """Return the median over `inputs`, after two passes that compile and capture."""
    for _ in range(3):
        durations = []
        for item in inputs:
            start_time = time.perf_counter()
            function(item)
            torch.cuda.synchronize()
            durations.append(time.perf_counter() - start_time)
    return 1000 * statistics.median(durations)


def compute_crop_rate(model, first_epoch):
    """Return crops per second from the end of `first_epoch` to the last epoch that has no validation."""
    records = [json.loads(line) for line in (model.folder / "metrics.jsonl").read_text().splitlines()]
    first, last = records[first_epoch - 1], records[-2]
    return model.config.train.batch_size * (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])


def benchmark_training(arguments, directory):
    options = ["--split", "train", "--val", "none", "--minutes", "1", "--seed", str(arguments.seed), "--out", directory]
    start_time, first_epoch_seconds = time.monotonic(), None
    with subprocess.Popen([*COMMAND, "train", arguments.data, *options], stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if first_epoch_seconds is None and "epoch 1" in line:
                first_epoch_seconds = time.monotonic() - start_time
    if process.returncode:
        sys.exit(f"training failed: {line}")
    total_seconds, model = time.monotonic() - start_time, rcnn.load(directory)
    print_row(
        f"small, training at batch {model.config.train.batch_size}", f"{compute_crop_rate(model, 1):,.0f} crops/s"
    )
    ap = rcnn.evaluate(model, arguments.data, split=arguments.test).ap
    print_row(f"AP with --minutes 1 (the process took {total_seconds:.0f} s)", f"{100 * ap:.1f}")
    print_row("Command's start to the end of its first epoch", f"{first_epoch_seconds:.1f} s")
    return model


def benchmark_prediction(model, images, directory):
    arrays = [np.asarray(image) for image in images]
    print_row("small, array on the host to boxes on the host", f"{measure_milliseconds(model.predict, arrays):.1f} ms")
    frames = [np.asarray(image.resize((3840, 2160))) for image in images[:8]]
    frame_milliseconds = measure_milliseconds(functools.partial(model.predict, tile=0), frames)
    print_row("The same for a 4K frame, whole", f"{frame_milliseconds:.1f} ms")

    directory.mkdir()
    for index in range(JPEG_COUNT):
        path = directory / f"{index:05}.jpg"
        if index < len(images):
            scale = JPEG_SIDE / max(images[index].size)
            images[index].resize([round(side * scale) for side in images[index].size]).save(path, quality=90)
        else:
            path.hardlink_to(directory / f"{index % len(images):05}.jpg")
    start_time = time.monotonic()
    with subprocess.Popen([*COMMAND, "predict", model.folder, directory, "--json"], stdout=subprocess.PIPE) as process:
        line_times = [time.monotonic() for _ in process.stdout]
    rate = (len(line_times) - 1) / (line_times[-1] - line_times[0])
    title = f"predict --json on {len(line_times):,} JPEGs (the first line after {line_times[0] - start_time:.1f} s)"
    print_row(title, f"{rate:,.0f} images/s")


def build_peer(architecture, class_count, pixels):
    """Return torchvision's model with random weights, frozen as it would be with pretrained ones."""
    network = models.get_model(
        TORCHVISION_BUILDERS[architecture], num_classes=class_count + 1, weights_backbone=None
    ).cuda()
    torch.optim.swa_utils.update_bn([network.transform(pixels[:4])[0].tensors], network.backbone)
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            frozen_norm = FrozenBatchNorm2d(layer.num_features, layer.eps).cuda()
            frozen_norm.load_state_dict(layer.state_dict())
            network.set_submodule(name, frozen_norm)
    for layer in list(network.backbone.body.values())[: FROZEN_LAYER_COUNTS[architecture]]:
        layer.requires_grad_(False)
    return network


def benchmark_imported(architecture, dataset, directory):
    """The peer gets the faster of float32 and autocast, and trains on images that are already on the device."""
    arrays = [np.array(read_image(path)) for path in dataset.paths]
    pixels = [torch.from_numpy(array).cuda().permute(2, 0, 1) / 255 for array in arrays]
    targets = [{"boxes": torch.tensor(s.boxes).cuda(), "labels": torch.tensor(s.labels).cuda() + 1} for s in dataset]
    network = build_peer(architecture, len(dataset.classes), pixels)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-4, fused=True)

    def train_peer(use_autocast, start):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=use_autocast):
            losses = network(pixels[start : start + 2], targets[start : start + 2])
        sum(losses.values()).backward()
        nn.utils.clip_grad_norm_(weights, 10)
        optimizer.step()

    @torch.inference_mode()
    def predict_peer(use_autocast, array):
        with torch.autocast("cuda", torch.float16, enabled=use_autocast):
            (detections,) = network([torch.from_numpy(array).cuda().permute(2, 0, 1) / 255])
        return [values.cpu() for values in detections.values()]

    def measure_peer(function, inputs):
        return min(measure_milliseconds(functools.partial(function, flag), inputs) for flag in (False, True))

    network.train()
    peer_step = measure_peer(train_peer, range(0, 32, 2))
    model = rcnn.from_torchvision(network.eval(), dataset.classes)
    peer_image, our_image = measure_peer(predict_peer, arrays[:24]), measure_milliseconds(model.predict, arrays[:24])
    print_row(
        f"Imported {architecture}, an image",
        f"{our_image:.1f} ms against {peer_image:.1f}: {peer_image / our_image:.1f}x",
    )
    directory.mkdir()
    model.save(directory / "model.safetensors")
    tuned = rcnn.train(dataset, model=directory, val="none", epochs=8, out=directory / "run")
    our_step = 2000 / compute_crop_rate(tuned, 4)
    print_row(
        f"Imported {architecture}, a step of 2 images",
        f"{our_step:.1f} ms against {peer_step:.1f}: {peer_step / our_step:.1f}x",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="with a split `train`, such as aquarium")
    parser.add_argument("--test", default="valid", help="the split to score")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parts", nargs="*", default=["small", *FROZEN_LAYER_COUNTS])
    arguments = parser.parse_args()
    dataset = rcnn.read_dataset(arguments.data)
    print_row("Device", f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if "small" in arguments.parts:
            model = benchmark_training(arguments, directory / "small")
            images = [read_image(path) for path in dataset.split(arguments.test).paths]
            benchmark_prediction(model, images, directory / "jpegs")
        usable = (index for index, sample in enumerate(dataset) if (sample.boxes[:, 2:] > sample.boxes[:, :2]).all())
        subset = dataset.subset(list(itertools.islice(usable, PEER_IMAGE_COUNT)))
        for architecture in FROZEN_LAYER_COUNTS:
            if architecture in arguments.parts:
                benchmark_imported(architecture, subset, directory / architecture)


if __name__ == "__main__":
    main()
