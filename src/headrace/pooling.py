"""How the hidden states of an input become one vector, and what a request may ask of it."""

from typing import Annotated, Any, Literal

import msgspec

from headrace.checks import check_fields, check_text, whole_number, wrong_value

Method = Literal["cls", "max", "mean", "mean_sqrt_len", "weighted_mean", "last"]
Squash = Literal["softmax", "sigmoid", "none"]


class Pooling(msgspec.Struct, frozen=True, kw_only=True):
    """What a checkpoint says of its vectors."""

    methods: tuple[Method, ...]  # their results are joined
    normalizes: bool = False  # an embedding is scaled to length 1
    labels: tuple[str, ...] = ()  # if there are any, the vector is a logit for each, and no embedding
    squash: Squash = "none"  # what turns the logits into scores
    max_length: int | None = None  # the longest input that it was trained on
    prompts: dict[str, str] = {}  # by name; one of them may be put before a text
    default_prompt: str | None = None  # a name
    pools_prompt: bool = True  # whether the prompt's own tokens count
    lowers_case: bool = False
    is_matryoshka: bool = False  # the start of an embedding is an embedding too
    dimensions: tuple[int, ...] = ()  # the lengths that it may be cut to; empty if any
    pair_template: str | None = None  # a prompt with {query}, {document} and perhaps {instruction}
    instruction: str = ""  # for a request that gives none
    template_variables: dict[str, Any] = {}  # for a chat template that takes a query and a document


class PoolingParams(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The settings of a request for vectors or scores, with vLLM's names where it has them."""

    dimensions: Annotated[int, whole_number(1)] | None = None
    use_activation: bool | None = None  # the last scaling to length 1, softmax or sigmoid; None is as the model says
    truncate_prompt_tokens: Annotated[int, whole_number(-1)] | None = None  # -1 keeps what fits; None cuts nothing
    truncation_side: Literal["left", "right"] | None = None  # the one that is cut; None is the right
    add_special_tokens: bool = True
    prompt_name: str | None = None  # one of the model's prompts, to put before each text
    prompt: str | None = None  # or the caller's own
    instruction: str | None = None  # for a reranker that takes one
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        self.validate()

    def validate(self) -> None:
        """Raise InvalidRequestError for the first field that is wrong whatever the model."""
        check_fields(self)
        if self.truncate_prompt_tokens == 0:
            raise wrong_value("truncate_prompt_tokens", "-1 or a number of tokens", 0)
        check_text("prompt", self.prompt or "")
        check_text("instruction", self.instruction or "")


def purpose(pooling: Pooling | None) -> str:
    """What a model does, for the message that refuses it another job."""
    if pooling is None:
        return "generates text"
    if not pooling.labels:
        return "makes embeddings"
    return "scores and reranks" if len(pooling.labels) == 1 else "classifies"
