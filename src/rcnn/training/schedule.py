"""The progress of one training phase, its learning rate, and when to validate and to save a checkpoint."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rcnn.settings.training import TrainSettings
from rcnn.training.budget import TimeBudget
from rcnn.training.checkpoint import TrainingState

# Training runs for at least this multiple of the time that a validation, or a checkpoint, takes.
TRAINING_TO_VALIDATION_RATIO = 12
TRAINING_TO_CHECKPOINT_RATIO = 50
VALIDATION_COUNT = 12  # approximately, in a run that counts epochs
INITIAL_RATE_FACTOR = 0.05
LINEAR_DECAY_FRACTION = 0.7  # of a phase


def compute_rate_factor(progress: float, settings: TrainSettings) -> float:
    """Return the fraction of the full learning rate at `progress`, from 0 to 1."""
    warmup_factor = min(INITIAL_RATE_FACTOR + progress / settings.warmup, 1) if settings.warmup else 1
    if settings.decay == "step":
        return warmup_factor * (1 if progress < settings.drop_at else 0.1)
    return warmup_factor * min((1 - progress) / LINEAR_DECAY_FRACTION, 1)


@dataclass(frozen=True)
class ScheduleDecision:
    progress: float
    should_validate: bool
    should_checkpoint: bool


@dataclass
class TrainingSchedule:
    """A timed phase gets `time_share` of the remaining time. Any other has `epoch_share` of `train.epochs`.

    `estimate_validation_seconds` is None unless the phase ends with a whole detector, which is then validated.
    `closing_seconds` is reserved for the work after that.
    """

    state: TrainingState
    budget: TimeBudget
    settings: TrainSettings
    image_count: float  # per epoch
    time_share: float
    epoch_share: float
    estimate_validation_seconds: Callable[[], float] | None
    has_validation_data: bool
    closing_seconds: float

    def __post_init__(self) -> None:
        self.steps_per_epoch = self.image_count / self.settings.batch_size
        self.step_count = math.ceil(self.settings.epochs * self.epoch_share * self.steps_per_epoch)
        used_share = self.time_share * self.state.progress  # before the run was resumed
        self.deadline = self.budget.get_deadline(
            (self.time_share - used_share) / (1 - used_share) if used_share < 1 else 0
        )
        self.start_time, self.next_validation_time = self.budget.elapsed, 0.0
        self.next_checkpoint_time = self.budget.elapsed + self.settings.checkpoint_seconds

    @property
    def is_done(self) -> bool:
        return self.state.progress >= 1

    @property
    def epoch(self) -> float:
        return self.state.step / self.steps_per_epoch

    @property
    def is_at_epoch_end(self) -> bool:
        return self.is_done or int(self.epoch) > int((self.state.step - 1) / self.steps_per_epoch)

    def get_progress(self, step: int) -> float:
        return self.state.progress if self.budget.is_timed else step / self.step_count

    def limit_step_count(self, count: int) -> int:
        """Return how many of the next `count` steps can run before an epoch or the phase ends."""
        first_step, epoch = self.state.step, int(self.epoch)
        for step in range(first_step + 1, first_step + count):
            if int(step / self.steps_per_epoch) > epoch or self.get_progress(step) >= 1:
                return step - first_step
        return count

    def decide(self, step_seconds: float) -> ScheduleDecision:
        """Call this after steps that took `step_seconds`, apart from one-time set-up."""
        if self.budget.is_timed:
            # The steps used their share of the time that remained, so the phase ends on time whatever else happens.
            estimate = self.estimate_validation_seconds
            reserve = 0 if estimate is None else estimate() + self.closing_seconds
            remaining = self.deadline - reserve - self.budget.elapsed
            has_time = remaining > step_seconds
            remaining_share = remaining / (step_seconds + remaining) if has_time else 0
            self.state.progress = 1 - (1 - self.state.progress) * remaining_share
        else:
            self.state.progress = self.state.step / self.step_count
        should_validate = self.is_at_epoch_end and self._is_validation_due()
        return ScheduleDecision(self.state.progress, should_validate, self.budget.elapsed > self.next_checkpoint_time)

    def record_checkpoint(self, seconds: float) -> None:
        interval = self.settings.checkpoint_seconds  # 0 asks for a checkpoint after every step
        self.next_checkpoint_time = self.budget.elapsed + (
            interval and max(interval, TRAINING_TO_CHECKPOINT_RATIO * seconds)
        )

    def _is_validation_due(self) -> bool:
        if self.estimate_validation_seconds is None:
            return False
        if self.is_done or not self.has_validation_data:
            return self.is_done
        if not self.budget.is_timed:  # by steps and not by the clock, so that a seed always keeps the same weights
            interval = max(self.step_count / VALIDATION_COUNT, self.steps_per_epoch)
            return self.state.step % interval < self.steps_per_epoch
        seconds, now = self.estimate_validation_seconds(), self.budget.elapsed
        is_far_from_both_ends = min(now - self.start_time, self.budget.remaining) > 4 * seconds
        is_due = now >= self.next_validation_time and is_far_from_both_ends
        if is_due:
            self.next_validation_time = now + (1 + TRAINING_TO_VALIDATION_RATIO) * seconds
        return is_due
