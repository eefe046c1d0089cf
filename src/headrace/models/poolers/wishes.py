"""What the operator asks of a model, with vLLM's `runner`, `convert` and `pooler_config`."""

from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import structs

from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.models.number_types import Size
from headrace.pooling import Method, Pooling

_METHODS: dict[str, Method] = {"CLS": "cls", "LAST": "last", "MEAN": "mean"}


class PoolerConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    seq_pooling_type: Literal["CLS", "LAST", "MEAN"] | None = None
    pooling_type: Literal["CLS", "LAST", "MEAN"] | None = None  # its older name
    use_activation: bool | None = None
    normalize: bool | None = None  # and two of this one's
    activation: bool | None = None
    is_matryoshka: bool | None = None
    matryoshka_dimensions: tuple[Size, ...] | None = None
    classifier_from_token: Annotated[tuple[str, ...], msgspec.Meta(min_length=2, max_length=2)] | None = None  # no, yes

    def over(self, pooling: Pooling) -> Pooling:
        if name := self.seq_pooling_type or self.pooling_type:
            if len(pooling.methods) > 1:
                raise ConfigError("pooler_config cannot replace the pooling of a model that joins several")
            pooling = structs.replace(pooling, methods=(_METHODS[name],))
        switches = {self.use_activation, self.normalize, self.activation}
        if False in switches:
            pooling = structs.replace(pooling, normalizes=False, squash="none")
        elif True in switches:
            pooling = structs.replace(pooling, normalizes=not pooling.labels)
        if self.is_matryoshka or self.matryoshka_dimensions:
            pooling = structs.replace(pooling, is_matryoshka=True, dimensions=self.matryoshka_dimensions or ())
        return pooling


class PoolingWishes(NamedTuple):
    runner: str = "auto"
    convert: str = "auto"
    pooler: PoolerConfig = PoolerConfig()

    @classmethod
    def of(cls, config: EngineConfig) -> "PoolingWishes":
        try:
            wishes = cls(config.runner, config.convert, msgspec.convert(config.pooler_config or {}, PoolerConfig))
        except msgspec.ValidationError as error:
            raise ConfigError(f"pooler_config is wrong or not supported: {error}") from None
        if wishes.runner == "generate" and wishes.asks_to_pool:
            raise ConfigError("runner generate cannot go with convert or classifier_from_token")
        return wishes

    @property
    def asks_to_pool(self) -> bool:
        is_converted = self.convert in ("embed", "classify") or self.pooler.classifier_from_token is not None
        return self.runner == "pooling" or is_converted


NO_WISHES = PoolingWishes()
