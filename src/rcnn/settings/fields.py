"""Value constraints, which msgspec validates, and the marks that say when a setting may change after training began."""

from dataclasses import field
from enum import Enum
from typing import Annotated

from msgspec import Meta

PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
ImageSide = Annotated[int, Meta(ge=32, le=8192)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
ProperFraction = Annotated[float, Meta(ge=0, lt=1)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1e12)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e12)]
PositiveInts = Annotated[tuple[PositiveInt, ...], Meta(min_length=1)]
PositiveFloats = Annotated[tuple[PositiveFloat, ...], Meta(min_length=1)]


class Mutability(Enum):
    PREDICTION = "`Model.with_settings` may change it"
    RESUME = "a resumed run may change it"
    FINE_TUNING = "it is derived from the data again when a trained model is fine-tuned"


PREDICTION, RESUME, FINE_TUNING = Mutability


def mark_mutable[Value](default: Value, *marks: Mutability) -> Value:
    return field(default=default, metadata={"mutability": marks})
