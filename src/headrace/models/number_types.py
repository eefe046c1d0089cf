"""Types for the numbers in a model's settings."""

from typing import Annotated

from msgspec import Meta

MAX_SIZE = 2**18

Count = Annotated[int, Meta(gt=0, lt=2**31)]
Positive = Annotated[float, Meta(gt=0, lt=1e30)]
Size = Annotated[int, Meta(gt=0, le=MAX_SIZE)]  # of a vector, or a number of heads
LayerCount = Annotated[int, Meta(gt=0, le=4096)]
ExpertCount = Annotated[int, Meta(ge=0, le=4096)]
