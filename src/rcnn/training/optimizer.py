"""The weight update: parameter groups, gradient clipping, and Muon, AdamW or SGD. On CUDA it never reads a value."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from rcnn.models.detector import Detector
from rcnn.ops.backend import has_static_shapes
from rcnn.settings.training import TrainSettings
from rcnn.training.muon import apply_muon_update, view_as_matrix

MIN_MUON_SIDE = 32
ADAMW_BETA2 = 0.99


class Optimizer:
    """Trains the detector's parameters that require gradients. `state` holds tensors by "parameter name/key"."""

    def __init__(self, detector: Detector, settings: TrainSettings) -> None:
        self.settings, self.is_static = settings, has_static_shapes(detector.device)
        self.parameters = {name: weight for name, weight in detector.named_parameters() if weight.requires_grad}
        parts = detector.get_parts().values()
        pretrained = _collect_parameters(layer for part in parts for layer in part.get_pretrained_layers())
        outputs = _collect_parameters(layer for part in parts for layer in part.get_output_layers())
        # Squeeze-and-excitation blocks hold half of MobileNet's weights, and gain too little from Muon for its cost.
        not_for_muon = outputs | _collect_parameters(detector.backbone.get_gating_layers())
        if not settings.backbone_muon:
            not_for_muon |= pretrained

        self.state: dict[str, Tensor] = {}
        self.muon_rates: dict[str, float] = {}
        self.groups: dict[tuple[float, float], list[str]] = defaultdict(list)  # by learning rate and weight decay
        for name, weight in self.parameters.items():
            rate = settings.lr
            if weight in pretrained:
                rate *= settings.backbone_lr_factor
            elif weight in outputs:
                rate *= settings.output_lr_factor
            is_matrix = weight.ndim > 1 and min(view_as_matrix(weight).shape) >= MIN_MUON_SIDE
            if settings.optimizer == "muon" and is_matrix and weight not in not_for_muon:
                self.muon_rates[name] = rate * settings.backbone_muon if weight in pretrained else rate
            else:
                self.groups[rate, settings.weight_decay if weight.ndim > 1 else 0].append(name)
                self.state |= {f"{name}/{key}": value for key, value in self._create_state(weight).items()}
            if weight in pretrained and weight.ndim == 4 and settings.optimizer != "sgd":
                self.state[f"{name}/gain"] = _compute_filter_gains(weight)
        self._create_muon_state(detector.device)
        self._expand_gains()

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        for key, value in tensors.items():
            self.state[key].copy_(value)
        self._expand_gains()

    def get_gradients(self) -> list[Tensor]:
        return [self._get_gradient(weight) for weight in self.parameters.values()]

    @torch.no_grad()
    def apply_gradients(self, rate_factor: Tensor, has_finite_loss: Tensor, loss_scale: Tensor | None = None) -> Tensor:
        """Update the weights and clear the gradients, which are `loss_scale` times too large.

        Returns whether they and the loss were finite. If they were not, nothing changes.
        """
        gradients = self.get_gradients()
        if self.gains:
            torch._foreach_div_(self.gain_weights, self.gains)
            torch._foreach_mul_([self._get_gradient(weight) for weight in self.gain_weights], self.gains)
        norm = nn.utils.get_total_norm(gradients)
        is_finite = norm.isfinite() & has_finite_loss
        if self.is_static or is_finite:
            clip_factor = self.settings.clip_norm / (norm + 1e-6)
            torch._foreach_mul_(gradients, clip_factor.clamp(max=1 if loss_scale is None else 1 / loss_scale))
            self._update_weights(rate_factor, is_finite)
        if self.gains:
            torch._foreach_mul_(self.gain_weights, self.gains)
        self.clear_gradients()
        return is_finite

    def clear_gradients(self) -> None:
        for weight in self.parameters.values():
            weight.grad = None

    def _update_weights(self, rate_factor: Tensor, is_finite: Tensor) -> None:
        settings = self.settings
        found_inf = (~is_finite).float() if self.is_static else None  # with which the fused kernels skip the step
        for (rate, weight_decay), names in self.groups.items():
            weights: list[Tensor] = [self.parameters[name] for name in names]
            gradients = [self._get_gradient(weight) for weight in weights]
            learning_rate = rate * rate_factor if self.is_static else rate * rate_factor.cpu()
            options = {"lr": learning_rate, "weight_decay": weight_decay, "found_inf": found_inf}
            options |= {"fused": True, "maximize": False}
            if settings.optimizer == "sgd":
                buffers = self._get_state(names, "momentum_buffer")
                sgd(weights, gradients, buffers, momentum=settings.momentum, dampening=0, nesterov=False, **options)  # type: ignore[arg-type]
            else:
                averages, squares, steps = (self._get_state(names, key) for key in ("exp_avg", "exp_avg_sq", "step"))
                options |= {"beta1": settings.momentum, "beta2": ADAMW_BETA2, "eps": 1e-8, "amsgrad": False}
                adamw(weights, gradients, averages, squares, [], steps, **options)  # type: ignore[arg-type]
        if self.muon_rates:
            weights, rates = [self.parameters[name] for name in self.muon_rates], list(self.muon_rates.values())
            apply_muon_update(
                weights, self.velocity, rates, rate_factor, settings.momentum, settings.weight_decay, is_finite
            )

    def _get_state(self, names: list[str], key: str) -> list[Tensor]:
        return [self.state[f"{name}/{key}"] for name in names]

    def _get_gradient(self, weight: Tensor) -> Tensor:
        if weight.grad is None:  # no loss of this phase depends on it
            weight.grad = torch.zeros_like(weight)
        return weight.grad

    def _create_state(self, weight: Tensor) -> dict[str, Tensor]:
        if self.settings.optimizer == "sgd":
            return {"momentum_buffer": torch.zeros_like(weight)}
        return {
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
            "step": weight.new_zeros(()),
        }

    def _create_muon_state(self, device: torch.device) -> None:
        """One flat buffer, so that the momentum update is one kernel. `state` holds views of it."""
        weights = {name: self.parameters[name] for name in self.muon_rates}
        sizes = [weight.numel() for weight in weights.values()]
        self.velocity = torch.zeros(sum(sizes), device=device)
        for (name, weight), values in zip(weights.items(), self.velocity.split(sizes) if sizes else (), strict=True):
            self.state[f"{name}/velocity"] = values.as_strided(weight.shape, weight.stride())

    def _expand_gains(self) -> None:
        """CUDA's multi-tensor kernels do not broadcast."""
        names = [name for name in self.parameters if f"{name}/gain" in self.state]
        self.gain_weights: list[Tensor] = [self.parameters[name] for name in names]
        self.gains = self._get_state(names, "gain")
        if self.is_static:
            self.gains = [
                torch.empty_like(w).copy_(gain) for w, gain in zip(self.gain_weights, self.gains, strict=True)
            ]


def _collect_parameters(layers: Iterable[nn.Module]) -> set[Tensor]:
    return {weight for layer in layers for weight in layer.parameters()}


def _compute_filter_gains(weight: Tensor) -> Tensor:
    """Return each filter's norm, rounded to a power of two so that dividing by it is exact.

    Folding batch norm leaves a layer's filters with very different norms. Each is updated in units of its own, as it
    would be with the normalization in place.
    """
    squared_norms = weight.detach().square().sum((1, 2, 3), keepdim=True).clamp(min=1e-8)
    return (squared_norms.log2() / 2).round().exp2()
