"""Train our models and torchvision's Faster R-CNN for given times, and plot AP against training time and latency.

Each point is a whole run with its last weights. Our model runs as the `rcnn train` command, so its time includes
starting Python and reading the data; torchvision's time covers only its training loop.
"""

import argparse
import itertools
import json
import statistics
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from timing import measure_command
from torchvision_baseline import TorchvisionBaseline

import rcnn
from rcnn.data import read_image
from rcnn.evaluation import score
from rcnn.storage.files import create_output_directory


def train_rcnn_model(arguments, name, minutes, seed, directory):
    """Return the model, and the command's seconds and peak memory."""
    command = ["train", arguments.data, "--model", name, "--val", "none", "--minutes", minutes, "--seed", seed]
    measurements = measure_command(
        *command, "--out", directory, *build_options(device="cpu", split=arguments.split, images=arguments.images)
    )
    return rcnn.load(directory, "cpu"), measurements


def build_options(**values):
    return [f"--{name}={value}" for name, value in values.items() if value]


def measure_model(model, test_data):
    """Return AP, and the median time from a decoded image to its boxes."""
    detections, seconds = [], []
    for sample in test_data:
        image, start_time = read_image(sample.path), time.perf_counter()
        detections.append(model.predict(image, threshold=0))
        seconds.append(time.perf_counter() - start_time)
    evaluation = score(test_data, detections)
    return {"ap": evaluation.ap, "ap50": evaluation.ap50, "milliseconds": 1000 * statistics.median(seconds)}


def plot_ap(rows, title, path, x_key="minutes"):
    """Plot AP against "minutes" or "milliseconds": a line per model and a point per budget, averaged over seeds."""
    axes = Figure(figsize=(6, 3.6), layout="constrained").subplots()
    for name in dict.fromkeys(row["model"] for row in rows):
        budgets = sorted({row["minutes"] for row in rows if row["model"] == name})
        runs = [[row for row in rows if (row["model"], row["minutes"]) == (name, budget)] for budget in budgets]
        xs, aps = ([statistics.mean(row[key] for row in seeds) for seeds in runs] for key in (x_key, "ap"))
        axes.plot(xs, [100 * ap for ap in aps], "o-", label=name)
    label = {"minutes": "minutes of training", "milliseconds": "milliseconds per image"}[x_key]
    axes.set(title=title, xlabel=label, ylabel="COCO AP", xlim=(0, None), ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.legend()
    axes.figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--split", help="the training split")
    parser.add_argument("--test", required=True, help="the test data: a split or a label file")
    parser.add_argument("--images")
    parser.add_argument("--models", nargs="+", default=["small"])
    parser.add_argument("--minutes", type=float, nargs="*", default=[1, 5])
    parser.add_argument("--peer-minutes", type=float, nargs="*", default=[5, 20])
    parser.add_argument("--peer-size", type=int, default=480, help="the short side; 320 is torchvision's 320 model")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--out", required=True)
    arguments = parser.parse_args()

    data = rcnn.read_dataset(arguments.data, split=arguments.split, images=arguments.images)
    source, split = (arguments.test, None) if Path(arguments.test).is_file() else (arguments.data, arguments.test)
    test_data = rcnn.read_dataset(source, split=split, images=arguments.images)
    directory, rows = create_output_directory(arguments.out), []

    def record_run(name, minutes, seed, model, measurements):
        rows.append({"model": name, "minutes": minutes, "seed": seed} | measurements | measure_model(model, test_data))
        print(json.dumps(rows[-1]), flush=True)

    for seed in arguments.seeds:
        for name, minutes in itertools.product(arguments.models, arguments.minutes):
            run_directory = directory / f"{name}-{minutes:g}-{seed}"
            record_run(name, minutes, seed, *train_rcnn_model(arguments, name, minutes, seed, run_directory))
        for minutes in arguments.peer_minutes:
            torch.manual_seed(seed)
            baseline = TorchvisionBaseline(data.classes, arguments.peer_size)
            record_run("torchvision", minutes, seed, baseline, {"images_per_second": baseline.train(data, minutes)})
    (directory / "results.json").write_text(json.dumps(rows, indent=2))
    plot_ap(rows, Path(arguments.data).name, directory / "ap.png")
    plot_ap(rows, Path(arguments.data).name, directory / "latency.png", "milliseconds")


if __name__ == "__main__":
    main()
