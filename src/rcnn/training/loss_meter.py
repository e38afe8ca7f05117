"""The mean losses of the current epoch, and the detection of divergence."""

from collections.abc import Iterable, Sequence

from rcnn.console import log_message
from rcnn.errors import RcnnError
from rcnn.training.checkpoint import TrainingState

MAX_SKIPPED_IN_A_ROW = 10


class DivergenceError(RcnnError):
    """The weights are still those of the last finite step."""


class LossMeter:
    """The sums are stored in `state`, so that a checkpoint keeps them."""

    def __init__(self, state: TrainingState) -> None:
        self.state, self.skipped_count = state, 0

    def add_step(self, names: Sequence[str], values: Sequence[float]) -> None:
        for name, value in zip(names, values, strict=True):
            self.state.loss_sums[name] = self.state.loss_sums.get(name, 0) + value
        self.state.loss_step_count += 1
        self.skipped_count = 0

    def add_skipped_step(self, image_names: Iterable[str]) -> None:
        log_message(f"Skipped a step whose loss was not finite, on {', '.join(dict.fromkeys(image_names))}")
        self.skipped_count += 1
        if self.skipped_count == MAX_SKIPPED_IN_A_ROW:
            raise DivergenceError("training diverged. Try a lower learning rate, with --set train.lr=...")

    def compute_means(self) -> dict[str, float]:
        return {name: total / self.state.loss_step_count for name, total in self.state.loss_sums.items()}

    def reset(self) -> None:
        self.state.loss_sums, self.state.loss_step_count = {}, 0
