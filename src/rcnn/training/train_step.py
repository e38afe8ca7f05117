"""One optimizer step, from micro-batches that may be spread over ranks. On CUDA the whole step is a graph replay."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from rcnn.models.detector import Detector
from rcnn.models.part import LossTerm
from rcnn.ops.backend import get_constant, select_training_dtype, use_deterministic_convolutions
from rcnn.ops.graphs import GraphedFunction
from rcnn.process_group import ProcessGroup
from rcnn.settings.training import TrainSettings
from rcnn.training.loader import TrainingBatch
from rcnn.training.optimizer import Optimizer

INITIAL_LOSS_SCALE = 1024.0  # for float16, on GPUs without bfloat16
LOSS_SCALE_GROWTH = 2 ** (1 / 2000)  # per finite step


class TrainStep:
    """Trains the detector's parameters that require gradients, on the losses of `parts`."""

    def __init__(
        self, detector: Detector, parts: Collection[str], settings: TrainSettings, process_group: ProcessGroup
    ) -> None:
        self.detector, self.parts, self.process_group, self.device = detector, parts, process_group, detector.device
        self.optimizer = Optimizer(detector, settings)
        self.dtype = get_training_dtype(detector, settings)
        self.loss_scale = torch.tensor(INITIAL_LOSS_SCALE, device=self.device) if self.dtype == torch.float16 else None
        self.loss_names: list[str] = []
        state = [*self.optimizer.parameters.values(), *self.optimizer.state.values()]
        state += [] if self.loss_scale is None else [self.loss_scale]
        self.graphed_step = GraphedFunction(self._run, self.device, detector.proposal_generator.is_learned, state)

    def __call__(self, micro_batches: Sequence[TrainingBatch], rate_factor: float) -> Tensor:
        """Return a value for each of `loss_names`, summed over the ranks, then 1 if the step was valid and else 0."""
        return self.graphed_step(list(micro_batches), torch.full((), rate_factor, device=self.device)).clone()

    def _run(self, micro_batches: list[TrainingBatch], rate_factor: Tensor) -> Tensor:
        self.optimizer.clear_gradients()  # which a failed graph capture may have left
        micro_batch_losses = []
        with use_deterministic_convolutions():
            for batch in micro_batches:
                terms = compute_loss_terms(self.detector, batch, self.dtype, self.parts)
                counts = torch.stack([term.count for term in terms]).float()
                self._all_reduce(counts)  # so that the gradient is that of one process on the joint batch
                losses = normalize_losses(terms, counts) / len(micro_batches)
                (losses.sum() if self.loss_scale is None else losses.sum() * self.loss_scale).backward()
                micro_batch_losses.append(losses.detach())
        self.loss_names = [term.name for term in terms]
        losses = torch.stack(micro_batch_losses).sum(0)
        if self.process_group.world_size > 1:
            self._all_reduce_jointly([losses, *self.optimizer.get_gradients()])
        has_finite_loss = losses.sum().isfinite()
        was_applied = self.optimizer.apply_gradients(rate_factor, has_finite_loss, self.loss_scale)
        if self.loss_scale is not None:  # an overflow of the scaled gradients is how the scale finds its level
            self.loss_scale.mul_(torch.where(was_applied, LOSS_SCALE_GROWTH, 0.5)).clamp_(min=1)
            was_applied = has_finite_loss
        return torch.cat([losses, was_applied[None]])

    def _all_reduce(self, tensor: Tensor) -> None:
        if self.process_group.world_size > 1:
            self.graphed_step.run_eagerly(lambda: tensor.copy_(self.process_group.all_reduce(tensor)))

    def _all_reduce_jointly(self, tensors: list[Tensor]) -> None:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        self._all_reduce(flat)
        for tensor, values in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(values.view(tensor.shape))


def get_training_dtype(detector: Detector, settings: TrainSettings) -> torch.dtype:
    """Return the dtype of convolutions and matrix products. Weights, losses and boxes are always float32."""
    if not settings.mixed_precision:
        return torch.float32
    return select_training_dtype(detector.device, all(stage.trains_in_cpu_bfloat16 for stage in detector.box_stages))


def compute_loss_terms(
    detector: Detector, batch: TrainingBatch, dtype: torch.dtype, parts: Collection[str]
) -> list[LossTerm]:
    with torch.autocast(detector.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
        return detector.compute_losses(batch.images, batch.ground_truth, batch.seeds, parts)


def normalize_losses(terms: Sequence[LossTerm], counts: Tensor | None = None) -> Tensor:
    """Return each term's value. `counts` replaces the terms' own."""
    counts = torch.stack([term.count for term in terms]).float() if counts is None else counts
    min_counts = get_constant([term.min_count for term in terms], counts)
    return torch.stack([term.total for term in terms]) / counts.maximum(min_counts)
