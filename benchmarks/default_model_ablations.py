"""Ablations of the default model: train without each component, on one thread, and evaluate on held-out images.

Runs have equal steps and not equal time, since a shared machine's speed varies by more than most components' effect.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from timing import measure_command

import rcnn
from rcnn.data import write_dataset

# The settings that remove each component.
ABLATIONS = {
    "nothing": [],
    "Muon": ["train.optimizer=adamw", "train.lr=0.001", "train.backbone_lr_factor=0.1"],
    "the backbone's low rate": ["train.backbone_lr_factor=0.17", "train.backbone_muon=0"],
    "mosaic and class balance": ["train.mosaic=0", "train.balance=0"],
    "Muon on the backbone": ["train.backbone_muon=0"],
    "the edge head": ["edges.channels=0"],
    "quality-aware anchor matching": ["rpn.loss=sampled"],
    "90-degree rotations": ["train.turn=0"],
    "mixup": ["train.mixup=0"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--test", required=True, help="the split to evaluate on")
    parser.add_argument("--images", type=int, default=60, help="from the split train; few, to allow many epochs")
    parser.add_argument("--epochs", type=float, default=30, help="rotations and mixup need 30 or more")
    parser.add_argument("--jobs", type=int, default=1, help="concurrent runs")
    arguments = parser.parse_args()
    dataset = rcnn.read_dataset(arguments.data, split="train")
    training_data = dataset.subset(np.random.default_rng(0).permutation(len(dataset))[: arguments.images])

    def train_model(assignments):
        with tempfile.TemporaryDirectory() as directory:
            data_directory = write_dataset(training_data, Path(directory, "data"), "coco")
            run_directory = Path(directory, "run")
            options = ["--val", "none", "--epochs", arguments.epochs, "--out", run_directory]
            options += [f"--set={assignment}" for assignment in assignments]
            measurement = measure_command("train", data_directory, *options, thread_count=1)
            return rcnn.load(run_directory), measurement["seconds"]

    with ThreadPoolExecutor(arguments.jobs) as pool:
        models = dict(zip(ABLATIONS, pool.map(train_model, ABLATIONS.values()), strict=True))
    baseline, baseline_seconds = models["nothing"]
    models["objectness in the score"] = baseline.with_settings({"head.objectness_weight": 0}), baseline_seconds
    print("| Without | AP | AP50 | Seconds |\n|---|---|---|---|")
    for name, (model, seconds) in models.items():
        evaluation = rcnn.evaluate(model, arguments.data, split=arguments.test)
        print(f"| {name} | {100 * evaluation.ap:.1f} | {100 * evaluation.ap50:.1f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
