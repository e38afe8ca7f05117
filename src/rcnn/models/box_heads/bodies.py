"""The hidden layers of a box head: from (R, D) pooled features to (R, width)."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rcnn.models.initialization import SkipInitialization
from rcnn.settings.heads import BoxHeadSettings


def create_linear(input_width: int, output_width: int, std: float, bias: float = 0) -> nn.Linear:
    """Return a layer with N(0, `std`) weights. Skipping the default initialization saves a second for VGG16's fc6."""
    with SkipInitialization():
        layer = nn.Linear(input_width, output_width)
    nn.init.normal_(layer.weight, std=std)
    nn.init.constant_(layer.bias, bias)
    return layer


class FullyConnectedBody(nn.Sequential):
    """fc6 and fc7, each with ReLU and dropout."""

    def __init__(self, input_width: int, settings: BoxHeadSettings) -> None:
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for number, width in ((6, input_width), (7, settings.width)):
            layers[f"fc{number}"] = create_linear(width, settings.width, (2 / width) ** 0.5)
            layers[f"relu{number}"] = nn.ReLU(inplace=True)
            layers[f"drop{number}"] = nn.Dropout(settings.dropout)
        super().__init__(layers)

    @torch.no_grad()
    def load_pretrained(self, layers: Sequence[tuple[Tensor, Tensor]], grid_sizes: Sequence[int]) -> None:
        """Initialize from an ImageNet fc6 and fc7. The finest grid takes fc6's resampled weights, and others 0."""
        (weight6, bias6), (weight7, bias7) = layers
        finest = max(grid_sizes)
        resampled = F.adaptive_avg_pool2d(weight6, finest) * (weight6.shape[-1] / finest) ** 2
        start = sum(size**2 for size in grid_sizes[: grid_sizes.index(finest)]) * weight6.shape[1]
        weight = torch.zeros_like(self.get_parameter("fc6.weight"))
        weight[:, start : start + resampled[0].numel()] = resampled.permute(0, 2, 3, 1).flatten(1)
        self.load_state_dict({"fc6.weight": weight, "fc6.bias": bias6, "fc7.weight": weight7, "fc7.bias": bias7})

    @torch.no_grad()
    def apply_truncated_svd(self, ranks: Sequence[int]) -> None:
        """Replace fc6, then fc7, by two layers that keep `ranks` singular values (Fast R-CNN, section 3.1)."""
        for name, rank in zip(("fc6", "fc7"), ranks, strict=False):
            layer = self.get_submodule(name)
            if not isinstance(layer, nn.Linear):
                continue  # already factorized by a run that was killed as it ended
            # The left singular vectors are the Gram matrix's eigenvectors: far faster than an SVD of 4,096 x 25,088.
            gram = layer.weight @ layer.weight.T
            left = torch.linalg.eigh(gram.cpu()).eigenvectors[:, -rank:].to(gram.device)
            weights = {"0.weight": left.T @ layer.weight, "1.weight": left, "1.bias": layer.bias}
            self._factorize_layer(name, left.shape[1]).load_state_dict(weights)

    def _factorize_layer(self, name: str, rank: int) -> nn.Module:
        weight = self.get_parameter(f"{name}.weight")
        factors = nn.Sequential(
            nn.Linear(weight.shape[1], rank, bias=False, device=weight.device),
            nn.Linear(rank, weight.shape[0], device=weight.device),
        )
        self.set_submodule(name, factors)
        return factors

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *arguments: Any) -> None:
        """Take the structure of the stored layers, which are factorized once a run with `svd_ranks` has finished."""
        for name in ("fc6", "fc7"):
            first_factor = state_dict.get(f"{prefix}{name}.0.weight")
            if first_factor is not None and isinstance(self.get_submodule(name), nn.Linear):
                self._factorize_layer(name, len(first_factor))
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class ConvolutionalBody(nn.Module):
    """3 x 3 convolutions on a region's grid, then fc6."""

    def __init__(self, grid_size: int, channels: int, settings: BoxHeadSettings) -> None:
        super().__init__()
        self.grid_shape = (grid_size, grid_size, channels)
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(settings.convolutions))
        for conv in self.convs:
            nn.init.kaiming_normal_(conv.get_parameter("weight"))
        input_width = grid_size * grid_size * channels
        self.fc6 = create_linear(input_width, settings.width, (2 / input_width) ** 0.5)

    def forward(self, pooled: Tensor) -> Tensor:
        grid = pooled.unflatten(1, self.grid_shape).permute(0, 3, 1, 2)
        for conv in self.convs:
            grid = conv(grid).relu_()
        return self.fc6(grid.permute(0, 2, 3, 1).flatten(1)).relu_()
