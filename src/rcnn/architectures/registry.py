"""The architectures by name."""

from collections.abc import Callable

from rcnn.architectures import fast_rcnn, faster_rcnn, large, medium, rcnn, small, sppnet, torchvision
from rcnn.architectures.base import Architecture
from rcnn.config import Config
from rcnn.training.trainer import Trainer

CLASSICS = {
    "rcnn": rcnn.ARCHITECTURE,
    "sppnet": sppnet.ARCHITECTURE,
    "fast-rcnn": fast_rcnn.ARCHITECTURE,
    "faster-rcnn": faster_rcnn.ARCHITECTURE,
}
ARCHITECTURES = {"small": small.ARCHITECTURE, "medium": medium.ARCHITECTURE, "large": large.ARCHITECTURE, **CLASSICS}
_SCHEDULES = {
    "joint": faster_rcnn.run_training,
    "alternating": faster_rcnn.run_alternating_training,
    "staged": rcnn.run_training,
}


def get_architecture(name: str) -> Architecture:
    """Return the architecture of a model's `metadata.name`. Any other name is that of an imported model."""
    return ARCHITECTURES.get(name, torchvision.ARCHITECTURE)


def get_training_function(architecture: Architecture, config: Config) -> Callable[[Trainer], None]:
    """Return the architecture's own phases, unless the setting `schedule` asks for those of another."""
    return architecture.run_training if config.schedule == architecture.config.schedule else _SCHEDULES[config.schedule]
