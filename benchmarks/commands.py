"""Every command, as a process and as a Python call, on a small and a large input.

RUN is a model trained on `bccd`. DATA is the directory with `bccd`, `facades` and `nuclei`.
"""

import argparse
import dataclasses
import itertools
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
from timing import measure_command

import rcnn
from rcnn.console import console
from rcnn.data import Dataset, read_image, write_dataset
from rcnn.inference.video import open_video_writer
from rcnn.structures.affine import build_affine

PHOTO_SIZE, PHOTO_COUNT = (4000, 3000), 16
FRAME_COUNTS = {"short video": 25, "long video": 500}
TRAINING_CROP_COUNT = 20


def write_photos(dataset, directory):
    """Write the first images of `dataset`, enlarged to 12 megapixels, with their labels."""
    directory.mkdir()
    samples = []
    for sample in dataset[:PHOTO_COUNT]:
        path = directory / sample.path.name
        read_image(sample.path).resize(PHOTO_SIZE).save(path, quality=90)
        instances = sample.instances.apply_affine(build_affine(np.divide(PHOTO_SIZE, (sample.width, sample.height))))
        samples.append(
            dataclasses.replace(sample, path=path, width=PHOTO_SIZE[0], height=PHOTO_SIZE[1], instances=instances)
        )
    return write_dataset(Dataset.from_samples(samples, dataset.classes), directory.with_name("photos"), "coco")


def write_many_classes(dataset, directory):
    labels = np.random.default_rng(0).integers(100, size=len(dataset.labels))
    instances = dataclasses.replace(dataset.instances, labels=labels)
    classes = tuple(f"class {index}" for index in range(100))
    relabelled = dataclasses.replace(dataset, instances=instances, classes=classes, class_ids=tuple(range(1, 101)))
    return write_dataset(dataclasses.replace(relabelled, class_ids_by_split={}), directory, "coco")


def write_video(image, frame_count, path):
    """A 720p pan across `image`."""
    scene = image.resize((2560, 1440))
    with open_video_writer(path, Fraction(25)) as writer:
        for index in range(frame_count):
            writer.write_frame(scene.crop((2 * index, index, 2 * index + 1280, index + 720)), index / 25)
    return path


class Runner:
    def __init__(self, directory):
        self.output_paths = (directory / f"output-{index}" for index in itertools.count())

    def measure(self, command, title, *arguments, suffix="", positional_out=False, **options):
        """Print one row of the table, and return the output path of the Python call."""
        process_out, call_out = (next(self.output_paths).with_suffix(suffix) for _ in range(2))
        flags = [word for name, value in options.items() for word in (f"--{name}", value)]
        out_words = [process_out] if positional_out else ["--out", process_out]
        process = measure_command(command, *arguments, *out_words, *flags)
        start_time = time.perf_counter()
        getattr(rcnn, command)(*arguments, out=call_out, **options)
        seconds = time.perf_counter() - start_time
        print(
            f"| `{command}` | {title} | {process['seconds']:.1f} | {process['peak_gigabytes']:.2f} | {seconds:.1f} |",
            flush=True,
        )
        return call_out


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="*", default=["data", "training", "prediction", "export"])
    arguments = parser.parse_args()
    console.quiet = True
    with tempfile.TemporaryDirectory() as name:
        directory, runner = Path(name), Runner(Path(name))
        smears = rcnn.read_dataset(arguments.data / "bccd", split="test")
        datasets = {
            "facades": arguments.data / "facades",
            "nuclei": arguments.data / "nuclei",
            "12 megapixels": write_photos(smears, directory / "enlarged"),
            "100 classes": write_many_classes(rcnn.read_dataset(arguments.data / "facades"), directory / "classes"),
        }
        rcnn.load(arguments.run).predict(smears[0].path)  # Python calls are timed without the imports
        print("| Command | Input | Process, s | Peak, GB | Python call, s |\n|---|---|--:|--:|--:|")
        for title, data in datasets.items():
            if "data" in arguments.parts:
                runner.measure("check", title, data, suffix=".txt")
                runner.measure("convert", title, data, positional_out=True, to="yolo")
            if "training" in arguments.parts:
                epochs = TRAINING_CROP_COUNT / len(rcnn.read_dataset(data))
                run = runner.measure("train", f"{title}, 5 steps", data, epochs=epochs, val="none")
                if title != "12 megapixels":
                    runner.measure("evaluate", title, run, data)
        if "prediction" in arguments.parts:
            photo = rcnn.read_dataset(datasets["12 megapixels"])[0].path
            runner.measure("evaluate", "12 megapixels", arguments.run, datasets["12 megapixels"])
            runner.measure("predict", "one image", arguments.run, smears[0].path)
            runner.measure("predict", "facades", arguments.run, arguments.data / "facades/val")
            runner.measure("predict", "12 megapixels", arguments.run, photo.parent)
            for title, frame_count in FRAME_COUNTS.items():
                video = write_video(read_image(smears[0].path), frame_count, directory / f"{frame_count}.mp4")
                runner.measure("predict", f"{title}, {frame_count} frames", arguments.run, video)
            runner.measure("explain", "one image", arguments.run, smears[0].path, suffix=".html")
            runner.measure("explain", "12 megapixels", arguments.run, photo, suffix=".html")
        if "export" in arguments.parts:
            runner.measure("export", "small", arguments.run, suffix=".onnx", positional_out=True)


if __name__ == "__main__":
    main()
