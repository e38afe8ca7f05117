"""The interface of a proposal generator."""

import numpy as np

from rcnn.data import Sample
from rcnn.models.image_batch import ImageBatch
from rcnn.models.padded_instances import PaddedInstances
from rcnn.models.part import Features, LossTerm, Observer, Part, Targets, ignore_values
from rcnn.structures.intensity import IntensityMapping


class ProposalGenerator(Part):
    """Either a network that overrides `predict` and `compute_losses`, or an algorithm on the host's pixels.

    The latter overrides `compute_proposals` and `load_proposals`, whose boxes reach it again in the `ImageBatch`.
    """

    is_learned = False

    def compute_proposals(self, image: np.ndarray, observer: Observer = ignore_values) -> np.ndarray:
        """Return (R, 4) proposals, best first, for an (H, W, 3) uint8 image."""
        raise NotImplementedError

    def load_proposals(self, sample: Sample, intensity_mapping: IntensityMapping | None) -> np.ndarray:
        """`compute_proposals` for an image of a data set, from a cache where that is faster."""
        raise NotImplementedError

    def predict(self, features: Features, images: ImageBatch, observer: Observer = ignore_values) -> PaddedInstances:
        if images.proposals is None:
            raise ValueError(f"{type(self).__name__} needs precomputed proposals in the ImageBatch")
        return images.proposals

    def compute_losses(
        self, features: Features, images: ImageBatch, targets: Targets
    ) -> tuple[PaddedInstances, list[LossTerm]]:
        """Return the training proposals, through whose coordinates no gradient passes, and the loss terms."""
        return self.predict(features, images), []
