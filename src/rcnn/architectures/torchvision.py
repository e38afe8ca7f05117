"""torchvision's Faster R-CNN: the architecture of the `coco-*` models and of every imported one.

    image -> ResNet or MobileNetV3 -> pyramid -> RPN, per level -> 1,000 boxes -> RoI align, 7x7 -> softmax -> NMS

It is Faster R-CNN on a feature pyramid (Lin et al., 2017): small objects are proposed on, and pooled from, fine levels.
The constants below are those that torchvision fixes in its code. `torchvision_conversion` reads all others from the
module, so that the detections are equal.

Departures from torchvision: batch norm is folded into the convolutions, so its scales and shifts do not train
separately; fine-tuning uses AdamW and this package's colour augmentation.
"""

from typing import Any

from rcnn.architectures.base import Architecture
from rcnn.architectures.faster_rcnn import run_training
from rcnn.config import Config
from rcnn.data import Dataset
from rcnn.training.autoconfig import TrainingResources

PARTS = {
    "features.normed": False,  # FPNBackbone, linear
    "proposer": "rpn",  # RPN
    "rpn.conventions": "torchvision",  # TorchvisionAnchorGenerator, and candidates and NMS per level
    "rpn.loss": "sampled",  # SampledRPNLoss
    "pooler": "align",  # RoIAlign
    "classifier": "softmax",  # SoftmaxHead
}
CONSTANTS = {
    "input.resize": "torchvision",
    "pool": {"context": 0.0, "aligned": False},
    "head.smooth_l1_beta": 1 / 9,
    "train": {
        "batch_size": 2,
        "optimizer": "adamw",
        "lr": 1e-4,
        "backbone_lr_factor": 0.5,
        "output_lr_factor": 10.0,
        "crop": 0,
        "zoom": 1.0,
        "stretch": 1.0,
        "mosaic": 0.0,
        "epochs": 12.0,
    },
}


def keep_settings(config: Config, dataset: Dataset, resources: TrainingResources, tile: int | None) -> dict[str, Any]:
    """The imported weights were trained at the imported settings, so none is derived from the data."""
    return {}


ARCHITECTURE = Architecture(Config().with_settings(PARTS | CONSTANTS), run_training, keep_settings)
