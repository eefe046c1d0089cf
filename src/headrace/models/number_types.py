"""Types for the numbers in a model's settings."""

from typing import Annotated

from msgspec import Meta

Count = Annotated[int, Meta(gt=0, lt=2**31)]
Positive = Annotated[float, Meta(gt=0, lt=1e30)]
