"""What defines an architecture, and what the four classic systems have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rcnn.config import Config
from rcnn.data import Dataset
from rcnn.training.autoconfig import TrainingResources, fit_common_limits
from rcnn.training.trainer import Trainer

# From a configuration, the training data, the resources and the user's `input.tile`, to changed settings.
SettingsRule = Callable[[Config, Dataset, TrainingResources, int | None], dict[str, Any]]

# VGG16 at stride 16, two fully connected layers of 4,096, and SGD with one tenfold drop, on whole images.
CLASSIC_CONFIG = Config().with_settings(
    {
        "backbone": "vgg16.tv_in1k",
        "input": {"short_side": 600, "long_side": 1000},
        "features": {"strides": [16], "pyramid_channels": 0, "frozen_stride": 2},
        "pool": {"size": 7, "samples": 2, "context": 0.0, "ideal_side": 224.0},
        "head": {"width": 4096, "dropout": 0.5, "nms_iou": 0.3},
        "train": {
            "optimizer": "sgd",
            "lr": 0.001,
            "backbone_lr_factor": 1.0,
            "output_lr_factor": 1.0,
            "weight_decay": 5e-4,
            "decay": "step",
            "crop": 0,
            "zoom": 1.0,
            "mosaic": 0.0,
            "colour": 0.0,
        },
    }
)


@dataclass(frozen=True)
class Architecture:
    config: Config
    run_training: Callable[[Trainer], None]
    fit_settings: SettingsRule
    can_train_trunk: bool = True

    def derive_settings(
        self, config: Config, dataset: Dataset, resources: TrainingResources, tile: int | None = None
    ) -> dict[str, Any]:
        """Return the settings of `config` that the rules change. `tile` is the user's `input.tile`, if given."""
        settings = self.fit_settings(config, dataset, resources, tile)
        if not config.pretrained and self.can_train_trunk:  # random layers are not worth freezing
            settings["features.frozen_stride"] = 0
            settings["train.backbone_lr_factor"] = max(config.train.backbone_lr_factor, 0.1)
        settings |= fit_common_limits(config.with_settings(settings), dataset, resources)
        current = config.to_flat_dict()
        return {name: value for name, value in settings.items() if value != current[name]}
