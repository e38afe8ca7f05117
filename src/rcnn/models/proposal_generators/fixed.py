"""The proposal generators that learn nothing."""

import numpy as np

from rcnn.data import Sample
from rcnn.models.part import Observer, ignore_values
from rcnn.models.proposal_generators.base import ProposalGenerator
from rcnn.proposals.cache import cached_selective_search
from rcnn.proposals.selective_search import selective_search
from rcnn.proposals.sliding_window import sliding_window
from rcnn.settings.proposal_generators import SearchSettings
from rcnn.structures.intensity import IntensityMapping


class SelectiveSearch(ProposalGenerator):
    def __init__(self, settings: SearchSettings) -> None:
        super().__init__()
        self.settings = settings

    def compute_proposals(self, image: np.ndarray, observer: Observer = ignore_values) -> np.ndarray:
        return selective_search(image, self.settings.mode, 0, observer)[: self.settings.limit]

    def load_proposals(self, sample: Sample, intensity_mapping: IntensityMapping | None) -> np.ndarray:
        return cached_selective_search(sample.path, self.settings.mode, 0, intensity_mapping)[: self.settings.limit]

    def describe_prediction(self) -> str:
        return "The boxes are ranked, with duplicates removed and near-duplicates last, and the first ones are kept."


class SlidingWindow(ProposalGenerator):
    def __init__(self, settings: SearchSettings) -> None:
        super().__init__()
        self.settings = settings

    def compute_proposals(self, image: np.ndarray, observer: Observer = ignore_values) -> np.ndarray:
        return sliding_window(image.shape[1], image.shape[0], self.settings.limit)

    def load_proposals(self, sample: Sample, intensity_mapping: IntensityMapping | None) -> np.ndarray:
        return sliding_window(sample.width, sample.height, self.settings.limit)

    def describe_prediction(self) -> str:
        return "Windows of several sizes and aspect ratios cover the image, whatever its content."
