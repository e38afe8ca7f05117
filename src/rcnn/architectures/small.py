"""`small`, the default: a Faster R-CNN with a feature pyramid, tuned to learn from few images in few steps.

    image -> MobileNetV3 -> pyramid -> RPN -> 96 boxes -> RoI align, 5x5 -> fc6, fc7 -> NMS -> edge head

Both stages learn to predict IoU, on every anchor and region, so nothing is sampled. The constants are the defaults of
the classes in `settings/`, and `fit_to_data` adapts the sizes, limits and augmentation.
"""

from rcnn.architectures.base import Architecture
from rcnn.config import Config
from rcnn.training.autoconfig import fit_to_data
from rcnn.training.trainer import Trainer

PARTS = {
    "backbone": "mobilenetv3_large_100.ra_in1k",
    "features.pyramid_channels": 64,  # FPNBackbone
    "proposer": "rpn",  # RPN, with one square anchor per cell
    "rpn.loss": "quality",  # QualityRPNLoss
    "pooler": "align",  # RoIAlign
    "classifier": "quality",  # QualityHead
    "edges.channels": 32,  # BoundaryRefinementHead
}


def run_training(trainer: Trainer) -> None:
    trainer.train_phase("training")


ARCHITECTURE = Architecture(Config().with_settings(PARTS), run_training, fit_to_data)
