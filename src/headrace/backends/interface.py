"""What the engine asks of a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from headrace.sampling import SamplingParams

if TYPE_CHECKING:  # the front imports this module, and starts without NumPy
    from headrace.models.blocks import Pooler, Vector

Progress = Callable[[int, int], None]  # (bytes loaded, bytes in all)

NO_TOKEN = -1  # drawn from a row that has no finite distribution


class TokenLogprobs(NamedTuple):
    """Log probabilities under the model's own distribution, before penalties, bias and temperature."""

    logprob: float
    rank: int  # 1 is the most likely token
    top_ids: list[int]  # most likely first
    top_logprobs: list[float]


@dataclass(slots=True)
class Draw:
    """A request for the token that follows `history[:position]`."""

    params: SamplingParams
    seed: int  # with `position`, all that the random numbers depend on
    history: list[int]  # the same list at every draw of a sequence; it only grows
    position: int
    prompt_length: int
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    candidates: Sequence[int] = ()  # with `logprobs`, report these tokens, in this order, in place of the most likely
    given: int | None = None  # score this token instead of choosing one
    banned: Sequence[int] = ()
    allowed: bytes | None = None  # bit i % 8 of byte i // 8 is set if token i may be chosen

    @property
    def reads_history(self) -> bool:
        params = self.params
        return params.repetition_penalty != 1 or params.frequency_penalty != 0 or params.presence_penalty != 0

    def penalized(self) -> tuple[list[int], int]:
        """The tokens that the penalties see, and how many at their start only `repetition_penalty` sees."""
        if window := self.params.penalty_window:
            return self.history[max(0, self.position - window) : self.position], 0
        return self.history[: self.position], self.prompt_length


class Drawn(NamedTuple):
    token: int
    logprobs: TokenLogprobs | None = None


class StateMove(NamedTuple):
    """The slots that a chunk reads its recurrent state from and writes it to. They may be the same.

    A slot holds the state after a chunk's sure tokens, and the inputs of its drafted ones. So the chunk that reads it
    may start after any number of those. No chunk reads a slot that another of its step writes.
    """

    source: int | None  # None at position 0
    target: int


@dataclass(slots=True)
class Chunk:
    """The tokens of one sequence that a step computes. For a model that is not causal: a whole input, and no pages."""

    tokens: list[int]
    start: int  # position of the first; all before it are in the KV cache
    pages: list[int]  # the sequence's page table, covering these tokens too
    draws: list[Draw]  # by ascending position; each reads the logits of the token at `position - 1`
    drafted: int = 0  # how many of the last tokens are guesses, at most `BackendInfo.max_draft`
    window_pages: Sequence[int] = ()  # the page table of the window layers; only the pages that these tokens see exist
    states: StateMove | None = None  # for a model with recurrent layers
    hidden_rows: int = 0  # how many of the last tokens' hidden states are wanted; such a chunk has no draws
    second_segment: int | None = None  # the position from which tokens are in segment 1, and not in 0
    adapter: int | None = None  # the place of the adapter that these tokens are computed with


class PageCopy(NamedTuple):
    source: int
    target: int
    of_window: bool = False  # in the window layers' pool


class InstructionSets(NamedTuple):
    used: str
    best: str  # that the CPU has


@dataclass(frozen=True)
class BackendInfo:
    description: str
    context_length: int  # the longest sequence that the model was made for
    page_size: int
    page_count: int
    max_step_tokens: int
    attention_cost: float  # of attending to one position, where one token's projections cost 1
    draw_cost: float  # of one row of logits, in the same unit
    vocabulary_size: int | None = None  # ids from here up have no row in the model; None if every id has one
    on_gpu: bool = False
    min_step_work: float = 32.0  # in the costs' unit. A smaller step is bound by reading the weights, and is no shorter
    padded_sizes: tuple[int, ...] = ()  # ascending; a step costs as much as the next of these numbers of tokens
    window: int | None = None  # the widest window, if window layers have a pool of their own
    window_page_count: int = 0
    state_count: int = 0  # slots for recurrent states; 0 if the model has none
    max_draft: int = 0  # the most drafted tokens that a chunk may have
    is_causal: bool = True  # if not, there are no pages, and `max_step_tokens` must hold the longest input
    generates: bool = True  # if not, the model has no head, and no chunk has draws
    pooler: "Pooler | None" = None  # the model's
    adapter_places: int = 0
    instruction_sets: InstructionSets | None = None  # of our native kernels


class Backend(Protocol):
    info: BackendInfo

    def step(self, copies: Sequence[PageCopy], chunks: Sequence[Chunk]) -> list[Drawn]:
        """Make the copies in order, write the chunks' keys and values to their pages, and answer every draw.

        A ValueError, IndexError, TypeError or OverflowError blames an argument, and comes before anything is written.
        """

    def hidden_states(self) -> "Vector":
        """The rows that the last step's chunks asked for, after the final norm: [rows, hidden size], in their order.

        Such chunks are the last of their step. The next step may overwrite the result.
        """

    def load_adapter(self, place: int, path: str) -> None:
        """Put an adapter in a place, for later steps. After a CheckpointError the place holds nothing of use."""
