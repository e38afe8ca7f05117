"""Selective search against OpenCV's, and the sliding window: time, recall and MABO from the first 2,000 boxes.

python benchmarks/selective_search.py voc2007-part --split val --images 40
"""

import argparse
import time
from functools import partial

import cv2
import numpy as np

from rcnn.data import read_dataset, read_image
from rcnn.evaluation import compute_proposal_quality
from rcnn.proposals.selective_search import selective_search
from rcnn.proposals.sliding_window import sliding_window

PROPOSAL_LIMIT = 2000


def run_opencv_search(pixels: np.ndarray, mode: str) -> np.ndarray:
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
    {"fast": search.switchToSelectiveSearchFast, "quality": search.switchToSelectiveSearchQuality}[mode]()
    boxes = search.process()
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


PROPOSERS = {
    "sliding window": lambda pixels: sliding_window(pixels.shape[1], pixels.shape[0], PROPOSAL_LIMIT),
    "single": partial(selective_search, mode="single"),
    "fast": partial(selective_search, mode="fast"),
    "fast, OpenCV": partial(run_opencv_search, mode="fast"),
    "quality": partial(selective_search, mode="quality"),
    "quality, OpenCV": partial(run_opencv_search, mode="quality"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--split", default="val")
    parser.add_argument("--images", type=int, default=40, help="the number of images, from the start of the split")
    arguments = parser.parse_args()
    dataset = read_dataset(arguments.data, split=arguments.split)[: arguments.images]
    images = [np.asarray(read_image(sample.path)) for sample in dataset]

    print(f"{len(dataset)} images, {len(dataset.boxes)} ground-truth boxes, OpenCV {cv2.__version__}\n")
    print("| Proposer | ms per image | CPU ms | Boxes | Recall | MABO |\n|---|--:|--:|--:|--:|--:|")
    for name, propose in PROPOSERS.items():
        propose(images[0][:64, :64])  # compiles or loads the kernels
        start_times = np.array([time.perf_counter(), time.process_time()])
        proposals = [propose(image) for image in images]
        wall_ms, cpu_ms = 1000 * ([time.perf_counter(), time.process_time()] - start_times) / len(images)
        quality = compute_proposal_quality(dataset, proposals, PROPOSAL_LIMIT)
        mean_box_count = np.mean([len(boxes) for boxes in proposals])
        times = f"{wall_ms:,.1f} | {cpu_ms:,.1f}"
        print(f"| {name} | {times} | {mean_box_count:,.0f} | {quality.recall:.3f} | {quality.mabo:.3f} |")


if __name__ == "__main__":
    main()
