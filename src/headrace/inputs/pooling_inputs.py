"""From texts, ids or pairs to the inputs of a pooling request. What is too long is refused, or cut on request."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from headrace.checks import check_count, check_integer, check_text, wrong_value
from headrace.errors import ContextOverflowError, InvalidRequestError
from headrace.inputs.frames import NO_FRAME, Frame, PairTemplate, pair_frame, pair_prompt
from headrace.inputs.prompts import COUNTED_EXCESS, PromptBuilder, check_salt
from headrace.inputs.truncation import encode_end
from headrace.inputs.workers import INLINE_SIZE
from headrace.limits import MAX_INPUT_CHARACTERS, MAX_INPUT_TOKENS, MAX_INPUTS
from headrace.pooling import Pooling, PoolingParams
from headrace.text.encoder import TooManyTokensError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_TEXTS_A_CALL = 64  # of the tokenizer, whose results take a hundred times their texts' memory
_SIZE_OF_AN_INPUT = 16  # in characters, beside its own


@dataclass(slots=True)
class Inputs:
    cache_salt: str | None
    token_ids: list[list[int]] = field(default_factory=list)
    second_segments: list[int] = field(default_factory=list)
    skipped: int = 0  # leading tokens of each that are not pooled
    truncated: int = 0  # how many were cut
    tokens: int = 0


class InputBuilder:
    def __init__(self, tokenizer: "Tokenizer", prompts: PromptBuilder) -> None:
        self.tokenizer = tokenizer
        self.prompts = prompts
        self._pair_templates: dict[bool, PairTemplate | None] = {}

    @cached_property
    def pair_frame(self) -> Frame:
        return pair_frame(self.tokenizer)

    async def from_texts(self, texts: Sequence[Any], pooling: Pooling, params: PoolingParams) -> Inputs:
        """Each is a text, or a list of ids that is taken as it is."""
        _check_list("input", texts)
        job = _Job(self, pooling, params, "input")
        prompt = prompt_of(pooling, params.prompt_name, params.prompt)
        size = _size(texts) + len(prompt) * len(texts)
        return await self._run(partial(job.texts, texts, prompt), size, "input")

    async def from_pairs(self, pairs: Sequence[tuple[str, str]], pooling: Pooling, params: PoolingParams) -> Inputs:
        """Each query and document as one input."""
        check_pairs(pairs)
        job = _Job(self, pooling, params, "pair")
        instruction = params.instruction or prompt_of(pooling, params.prompt_name, params.prompt)
        template = self._pair_template(pooling, bool(instruction))
        if params.instruction and not (template and template.takes_instruction):
            raise InvalidRequestError("this model takes no instruction", "instruction")
        if template and not all(template.is_written_in(query) for query, _ in pairs):
            work = partial(job.templated_pairs, pairs, template, instruction or pooling.instruction)
        else:
            work = partial(job.pairs, pairs, "" if template else instruction)
        size = _size(text for pair in pairs for text in pair) + len(instruction) * len(pairs)
        return await self._run(work, size, "documents")

    async def _run(self, work: Callable[[], Inputs], size: int, name: str) -> Inputs:
        if size > MAX_INPUT_CHARACTERS:
            cause = f"the inputs come to about {size:,} characters"
            raise InvalidRequestError(f"{cause}, and the limit of a request is {MAX_INPUT_CHARACTERS:,}", name)
        return await self.prompts.workers.run(work, size)

    def _pair_template(self, pooling: Pooling, has_instruction: bool) -> PairTemplate | None:
        if has_instruction not in self._pair_templates:
            text = pair_prompt(self.prompts.chat, pooling, has_instruction)
            encode = partial(self.prompts.encoder.encode, add_special_tokens=False)
            self._pair_templates[has_instruction] = PairTemplate(text, self.tokenizer, encode) if text else None
        return self._pair_templates[has_instruction]


def check_pairs(pairs: Sequence[tuple[str, str]]) -> None:
    _check_list("documents", pairs)
    for pair in pairs:
        if not isinstance(pair, list | tuple) or len(pair) != 2 or not all(isinstance(text, str) for text in pair):
            raise wrong_value("documents", "texts, each with a query", pair)


def prompt_of(pooling: Pooling, name: str | None, own: str | None) -> str:
    """What goes before each text."""
    if own is not None:
        return own
    if name is None:
        return pooling.prompts.get(pooling.default_prompt or "", "")
    if name not in pooling.prompts:
        raise wrong_value("prompt_name", f"one of the model's ({', '.join(pooling.prompts) or 'it has none'})", name)
    return pooling.prompts[name]


class _Job:
    """The building of one request's inputs."""

    def __init__(self, builder: InputBuilder, pooling: Pooling, params: PoolingParams, noun: str) -> None:
        check_salt(params.cache_salt)
        self._builder = builder
        self._prompts = builder.prompts
        self._pooling = pooling
        self._params = params
        self._noun = noun
        self._field = "input" if noun == "input" else "documents"
        self._side = params.truncation_side or "right"
        self._may_cut = params.truncate_prompt_tokens is not None
        self._longest = self._prompts.max_model_len
        if params.truncate_prompt_tokens not in (None, -1):
            check_integer("truncate_prompt_tokens", params.truncate_prompt_tokens, 1, self._longest)
            self._longest = params.truncate_prompt_tokens or self._longest
        self._inputs = Inputs(params.cache_salt)

    def texts(self, texts: Sequence[Any], prompt: str) -> Inputs:
        encoder = self._prompts.encoder
        frame = Frame(encoder.opening, [], encoder.closing) if self._params.add_special_tokens else NO_FRAME
        encoded = self._encode_all(prompt + text for text in texts if isinstance(text, str))
        for index, text in enumerate(texts):
            if isinstance(text, str):
                self._add(frame, next(encoded), [])
            elif isinstance(text, list | tuple):
                self._add(NO_FRAME, list(text), [])
                self._prompts.check_ids(self._inputs.token_ids[-1], f"input[{index}]")
            else:
                raise wrong_value(f"input[{index}]", "a text or a list of token ids", text)
        if prompt and not self._pooling.pools_prompt and all(isinstance(text, str) for text in texts):
            self._inputs.skipped = len(frame.opening) + len(next(self._encode_all([prompt])))
        return self._inputs

    def pairs(self, pairs: Sequence[tuple[str, str]], prompt: str) -> Inputs:
        queries = self._encode_all(dict.fromkeys(prompt + query for query, _ in pairs))  # most often there is one
        documents = self._encode_all(document for _, document in pairs)
        known: dict[str, list[int]] = {}
        for query, _ in pairs:
            if query not in known:
                known[query] = next(queries)
            self._add(self._builder.pair_frame, known[query], next(documents))
        return self._inputs

    def templated_pairs(self, pairs: Sequence[tuple[str, str]], template: PairTemplate, instruction: str) -> Inputs:
        for query, document in pairs:
            check_text(self._field, query + document)
            marked = template.fill(query=query, document=document, instruction=instruction)
            self._add(template.frame, self._encode_long(marked.text, marked.masked), [])
        return self._inputs

    def _encode_all(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """Short texts go to the tokenizer together."""
        remaining = (text.lower() for text in texts) if self._pooling.lowers_case else iter(texts)
        while group := list(islice(remaining, _TEXTS_A_CALL)):
            for text in group:
                check_text(self._field, text)
            short = [text for text in group if len(text) <= INLINE_SIZE]
            encodings = iter(self._builder.tokenizer.encode_batch_fast(short, add_special_tokens=False))
            for text in group:
                yield next(encodings).ids if len(text) <= INLINE_SIZE else self._encode_long(text, None)

    def _encode_long(self, text: str, masked: str | None) -> list[int]:
        """Its cost is bounded by the context, however long the text is. It has yet to be cut."""

        def encode(start: int, end: int, limit: int | None = None) -> list[int]:
            part_masked = masked and masked[start:end]
            return self._prompts.encoder.encode(text[start:end], False, self._params.cache_salt, part_masked, limit)

        self._prompts.check_characters(len(text), self._field)
        if self._may_cut:
            ids, _ = encode_end(encode, len(text), self._longest, self._side)
            return ids
        try:
            return encode(0, len(text), self._longest + COUNTED_EXCESS)
        except TooManyTokensError:
            raise self._overflow(f"{len(text):,} characters, which make far more") from None

    def _add(self, frame: Frame, first: list[int], second: list[int]) -> None:
        inputs = self._inputs
        length = frame.length + len(first) + len(second)
        if length == 0:
            raise InvalidRequestError(f"{self._name()} must hold at least one token", self._field)
        if length > self._longest:
            if not self._may_cut:
                raise self._overflow(f"{length} tokens")
            first, second = self._cut(frame, first, second)
            inputs.truncated += 1
        ids = frame.opening + first + frame.middle + second + frame.closing
        inputs.token_ids.append(ids)
        if frame.second_segment is not None:
            inputs.second_segments.append(len(frame.opening) + len(first) + frame.second_segment)
        inputs.tokens += len(ids)
        if inputs.tokens > MAX_INPUT_TOKENS:
            cause = f"the first {len(inputs.token_ids):,} {self._noun}s have {inputs.tokens:,} tokens"
            raise InvalidRequestError(f"{cause}, and the limit of a request is {MAX_INPUT_TOKENS:,}", self._field)

    def _cut(self, frame: Frame, first: list[int], second: list[int]) -> tuple[list[int], list[int]]:
        """The frame stays. The longer text gives way, until the two are as long."""
        check_integer("truncate_prompt_tokens", self._longest, frame.length + 1)
        room = self._longest - frame.length
        shorter = min(len(first), len(second), room // 2)
        kept_first = room - shorter if len(first) > len(second) else shorter
        return self._end(first, kept_first), self._end(second, room - kept_first)

    def _end(self, ids: list[int], kept: int) -> list[int]:
        return ids[:kept] if self._side == "right" else ids[max(0, len(ids) - kept) :]

    def _name(self) -> str:
        return f"{self._noun} {len(self._inputs.token_ids)}"

    def _overflow(self, amount: str) -> ContextOverflowError:
        limit = f"this model's maximum context length is {self._longest} tokens"
        return ContextOverflowError(f"{limit}, and {self._name()} has {amount}", self._field)


def _check_list(name: str, entries: Sequence[object]) -> None:
    if not isinstance(entries, list | tuple) or not entries:
        raise wrong_value(name, "a list with at least one entry", entries)
    check_count(name, entries, MAX_INPUTS)


def _size(texts: Iterable[object]) -> int:
    return sum(len(text) + _SIZE_OF_AN_INPUT for text in texts if isinstance(text, str | list | tuple))
