"""The mapping from the sample values of deep images (16-bit, 32-bit or float) to 8 bits."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class IntensityMapping:
    """A linear map, equal for all channels: `round(255 * (value - low) / (high - low))`, clipped to 0..255.

    8-bit images are never changed. `IntensityMapping()`, without a range, is that of a model trained on 8-bit images:
    each deep image is then scaled by the bit depth that its values suggest.
    """

    low: float | None = None  # sample value that maps to 0
    high: float | None = None  # sample value that maps to 255

    def __post_init__(self) -> None:
        if self.low is None and self.high is None:
            return
        if self.low is None or self.high is None or not 0 < self.high - self.low < math.inf:
            raise ValueError(f"low ({self.low}) and high ({self.high}) must be finite numbers with low < high")
