"""What crosses the socket between the front and the engine.

The front sends `Start`; the engine answers with any number of `Loading`, then `Ready` or `Failed`. From then on the
front sends `Add`, `Pool` and `Abort`, and the engine one `Step` a step, after a `Refused` for each request that it
turns away. The engine exits when the socket closes.
"""

from typing import Literal

import msgspec

from headrace.backends.interface import InstructionSets, TokenLogprobs
from headrace.config import EngineConfig
from headrace.engine.grammars.parser import TokenizerSpec
from headrace.engine.grammars.source import GrammarSource
from headrace.pooling import Method, Pooling
from headrace.sampling import SamplingParams
from headrace.tenants import CacheScope, Terms

FinishReason = Literal["stop", "length", "error"]


class Message(msgspec.Struct, tag=True, array_like=True):
    """Base of the messages; the class's name is its tag."""


class DraftSource(msgspec.Struct):
    config: EngineConfig
    model_path: str


class Speculation(msgspec.Struct, frozen=True):
    """None leaves a choice to the engine."""

    is_on: bool | None = None  # with a `draft`: whether lookup takes its place if it cannot be used
    longest_draft: int | None = None
    shortest_match: int | None = None  # in tokens, for lookup
    longest_match: int | None = None
    draft: DraftSource | None = None  # a model that guesses where lookup cannot


class Start(Message):
    config: EngineConfig
    model_path: str  # a local folder or file: the front has done any download
    tokenizer_size: int  # ids from here up are padding in the output layer, and are never sampled
    pinned: list[list[int]] = []  # prefixes to compute now and keep for good
    speculation: Speculation = Speculation()
    own_adapter: str | None = None  # the path of one that is part of the model, so that every request gets it


class UseTokenizer(Message):
    """Comes once, before the first request that has a grammar."""

    tokenizer: TokenizerSpec


class Add(Message):
    """A request that the front has validated; it holds at least one token, and leaves room for one more."""

    request: int
    prompt: list[int]
    params: SamplingParams  # `max_tokens` is set; the engine ignores the fields about text
    stop_ids: list[int]  # `stop_token_ids`, and the model's own unless `ignore_eos`
    scope: CacheScope = CacheScope()
    priority: int = 0
    grammar: GrammarSource | None = None
    refusable: bool = False
    arrived: float = 0.0  # by `time.monotonic`, which all processes of a machine share
    terms: Terms = Terms()  # its tenant's, which hold from now on for those that came before it too
    landmarks: list[int] = []  # places in the prompt that later requests are likely to go on from
    adapter: int | None = None  # the place of the one that `scope` names
    held_seconds: float = 0.0  # for which the front kept it, until its adapter had a place

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt)


class Pool(Message):
    """A request for a vector of each of some inputs, which the front has validated. None of them is empty."""

    request: int
    inputs: list[list[int]]
    methods: tuple[Method, ...]
    second_segments: list[int] = []  # for pairs, the position in each input where the second text begins
    skipped: int = 0  # leading tokens of each input that are not pooled
    scope: CacheScope = CacheScope()
    priority: int = 0
    refusable: bool = False
    arrived: float = 0.0
    terms: Terms = Terms()
    adapter: int | None = None
    held_seconds: float = 0.0

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.inputs))


class SetPins(Message):
    """Keep these prefixes in place of those that are pinned."""

    prompts: list[list[int]]


class LoadAdapter(Message):
    """For a place that no request is using. The engine answers with `AdapterLoaded`."""

    place: int
    path: str


class AdapterLoaded(Message):
    place: int
    error: str | None = None


class Abort(Message):
    """Drop one choice of a request, or all of them. Nothing is sent back; an unknown request is no error."""

    request: int
    choice: int | None = None


class Loading(Message):
    done_bytes: int
    total_bytes: int


class Ready(Message):
    max_model_len: int
    kv_capacity_tokens: int
    description: str  # for the start-up line: weights, instruction set, threads
    vocabulary_size: int | None = None  # ids from here up have no row in the model
    on_gpu: bool = False
    generates: bool = True
    pooling: Pooling | None = None
    needs_landmarks: bool = False  # the model has states or windows, which are kept only at a few places
    has_draft_model: bool = False
    adapter_places: int = 0
    instruction_sets: InstructionSets | None = None


class Failed(Message):
    error: str  # the name of a class in `headrace.errors`
    message: str


class Refused(Message):
    """For a request that has had no token: a new one, one that gives way, or one that would be late."""

    request: int
    setting: str  # the field of `EngineConfig` or of `Terms` that refused it
    cause: str
    retry_after: int  # seconds
    closed_seconds: float = 0.0  # for this long the front may refuse, unasked, what would queue behind it
    is_quota: bool = False  # the tenant has passed its own terms, however idle the server is


class Update(msgspec.Struct, array_like=True, omit_defaults=True):
    """A drawn token, after any that a grammar forced. A stop id is included; an error comes with no token."""

    request: int
    choice: int
    tokens: list[int]
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprobs] | None = None  # one for each of `tokens`
    cached_tokens: int | None = None  # on a choice's first update; the same for all choices of a request
    queued_seconds: float | None = None  # likewise: its wait for an adapter's place, and then for the engine to begin
    prompt_logprobs: list[TokenLogprobs] | None = None  # on choice 0's first update; from the prompt's second token
    error: str | None = None
    param: str | None = None  # the field that is to blame for the error, if the request is
    vectors: bytes | None = None  # the one update of a `Pool`: [inputs, width] in float32


class DraftCounts(msgspec.Struct, array_like=True):
    drafts: int = 0
    verified_by_position: list[int] = []  # in a draft
    accepted_by_position: list[int] = []
    light_steps: int = 0  # with no prompt and few streams, which are the only ones that get drafts
    light_streams: int = 0  # summed over those steps
    light_seconds: float = 0.0  # their time in the back end
    guess_seconds: float = 0.0

    @property
    def verified(self) -> int:
        return sum(self.verified_by_position)

    @property
    def accepted(self) -> int:
        return sum(self.accepted_by_position)


class Stats(msgspec.Struct, array_like=True):
    """The engine's state after a step, and totals since it started."""

    running: int = 0
    waiting: int = 0
    used_pages: int = 0  # see `PrefixCache.used_pages`
    total_pages: int = 0
    steps: int = 0
    computed_tokens: int = 0
    preemptions: int = 0
    rejected_steps: int = 0  # that the back end raised an error for, and that were then run a sequence at a time
    backend_seconds: float = 0.0
    engine_seconds: float = 0.0  # the rest of the steps: scheduling and bookkeeping
    recomputed_tokens: int = 0  # whose pages were cached, but not their state or window
    lost_snapshots: int = 0  # states and window pages that were given up for want of room
    capped_turns: int = 0  # at which a request could not start because of its tenant's `max_running`
    turn_seconds: float = 0.0  # spent waiting while other engines had the cores
    drafts: DraftCounts = msgspec.field(default_factory=DraftCounts)


class Step(Message):
    """Also sent, with no updates, when an abort leaves nothing to run."""

    updates: list[Update]
    stats: Stats
    admitted: list[int] = []  # new requests that are unlikely to be refused, so that their streams may begin
    unenforced: dict[int, tuple[str, ...]] = {}  # for new requests, the keywords that their grammars leave out


ToEngine = Start | UseTokenizer | SetPins | LoadAdapter | Add | Pool | Abort
FromEngine = Loading | Ready | Failed | AdapterLoaded | Refused | Step
