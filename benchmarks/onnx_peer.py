"""ONNX files of `rcnn export` against a one-stage peer on ONNX Runtime, from a decoded image to its boxes.

The peer's file takes a (1, 3, H, W) float32 image of a fixed size and needs no NMS. Ultralytics is AGPL, so export
YOLO26n in an environment of its own, with its analytics off. Its random weights do not affect its time.

    yolo settings sync=False
    yolo export model=yolo26n.yaml format=onnx imgsz=320,416 simplify=False
"""

import argparse
import functools
from pathlib import Path

import cv2
import numpy as np
from timing import measure_latencies, print_latencies

import rcnn
from rcnn.data import read_image_array
from rcnn.evaluation import score
from rcnn.inference.onnx_model import OnnxModel
from rcnn.inference.onnx_runtime import onnxruntime

LETTERBOX_COLOUR = (114, 114, 114)
PAUSE_SECONDS = 0.1  # longer than an idle thread of ONNX Runtime spins


def predict_with_peer(session, image):
    """Return the peer's (N, 6) boxes, scores and classes, with the bilinear letterbox that it is trained with."""
    (graph_input,) = session.get_inputs()
    height, width = graph_input.shape[2:]
    scale = min(height / image.shape[0], width / image.shape[1])
    resized = cv2.resize(image, (round(image.shape[1] * scale), round(image.shape[0] * scale)))
    bottom, right = height - resized.shape[0], width - resized.shape[1]
    padded = cv2.copyMakeBorder(resized, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=LETTERBOX_COLOUR)
    pixels = np.multiply(padded.transpose(2, 0, 1)[None], np.float32(1 / 255), order="C")
    detections = session.run(None, {graph_input.name: pixels})[0][0]
    detections[:, :4] /= scale
    return detections


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path, help="the peer's ONNX file")
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path, nargs="+", help="files written by `rcnn export`")
    parser.add_argument("--split", default="test")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()

    cv2.setNumThreads(1)  # its pool would compete with ONNX Runtime's
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    peer = onnxruntime.InferenceSession(arguments.peer, options, ["CPUExecutionProvider"])
    functions = {arguments.peer.name: functools.partial(predict_with_peer, peer)}

    dataset = rcnn.read_dataset(arguments.data, split=arguments.split)
    images = [read_image_array(sample.path) for sample in dataset]
    for path in arguments.models:
        model = OnnxModel(path, "cpu", arguments.threads)
        functions[path.name] = functools.partial(model.predict, tile=0)
        detections = model.predict(images, threshold=0, tile=0)
        print(f"{path.name}: AP {100 * score(dataset, detections).ap:.1f} at {model.config.input.long_side} px")
    print_latencies(f"{arguments.threads} threads", measure_latencies(functions, images, PAUSE_SECONDS))


if __name__ == "__main__":
    main()
