"""Large workloads: tiles against single images, a 20,000 px image, 10,000 images, and ten times the training data."""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from timing import measure_command

import rcnn
from rcnn.data import Dataset, Sample, build_ground_truth, read_image, write_dataset


def build_mosaic(samples, grid_side, size=None):
    """Return a `grid_side` x `grid_side` mosaic of equally sized images, and each one's top left corner."""
    width, height = samples[0].width, samples[0].height
    mosaic = Image.new("RGB", size or (grid_side * width, grid_side * height))
    images = [read_image(sample.path) for sample in samples]
    corners = [(x * width, y * height) for y in range(grid_side) for x in range(grid_side)]
    for image, corner in zip(itertools.cycle(images), corners, strict=False):
        mosaic.paste(image, corner)
    return mosaic, corners


def benchmark_tiles(model, test, directory):
    test, mosaic_samples = test[: len(test) // 16 * 16], []
    for start in range(0, len(test), 16):
        samples, path = test[start : start + 16], directory / f"{start}.png"
        mosaic, corners = build_mosaic(samples, 4)
        mosaic.save(path, compress_level=1)
        boxes = np.concatenate(
            [sample.boxes + np.tile(corner, 2) for sample, corner in zip(samples, corners, strict=True)]
        )
        mosaic_samples.append(Sample(path, path.name, start, *mosaic.size, build_ground_truth(boxes, samples.labels)))
    tiled = rcnn.evaluate(
        model, Dataset.from_samples(mosaic_samples, test.classes), tile=test[0].width, max_detections=1600
    )
    untiled = rcnn.evaluate(model, test)
    print(f"AP50: {100 * untiled.ap50:.1f} on single images, {100 * tiled.ap50_at_max_detections:.1f} in 4 x 4 mosaics")


def benchmark_huge_image(model, test, directory):
    build_mosaic(test, 20_000 // min(test[0].width, test[0].height) + 1, (20_000, 20_000))[0].save(
        directory / "huge.jpg"
    )
    command = ["predict", model, directory / "huge.jpg", "--tile", test[0].width, "--out", directory / "out"]
    print("20,000 x 20,000", measure_command(*command))


def benchmark_many_images(model, test, directory):
    rng, image = np.random.default_rng(0), read_image(test[0].path)
    for index in range(500):
        image.resize(rng.integers(100, 1200, 2).tolist()).save(directory / f"{index}.jpg")
    for count in (1000, 10_000):
        (link_directory := directory / str(count)).mkdir()
        for index in range(count):
            (link_directory / f"{index}.jpg").symlink_to(directory / f"{index % 500}.jpg")
        print(f"{count:,} images", measure_command("predict", model, link_directory, "--json"))


def benchmark_training(model, test, directory):
    for copy_count in (10, 100):
        samples = [test[index % len(test)] for index in range(copy_count * len(test))]
        data = write_dataset(Dataset.from_samples(samples, test.classes), directory / str(copy_count), "coco")
        command = ["train", data, "--val", "none", "--minutes", 0.5, "--set", "train.cache_megabytes=50"]
        print(
            f"training on {len(samples):,} images", measure_command(*command, "--out", directory / f"run{copy_count}")
        )


def main():
    benchmarks = {
        "tiles": benchmark_tiles,
        "huge": benchmark_huge_image,
        "many": benchmark_many_images,
        "training": benchmark_training,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", help="with a test split of images of one size, such as BCCD")
    parser.add_argument("--parts", nargs="+", choices=benchmarks, default=list(benchmarks))
    arguments = parser.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as directory:
            benchmarks[name](arguments.model, rcnn.read_dataset(arguments.data, split="test"), Path(directory))


if __name__ == "__main__":
    main()
