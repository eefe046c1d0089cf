"""The tokens that go around a text to be pooled, or around a pair of texts."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from headrace.pooling import Pooling
from headrace.text.chat_format import ChatFormat
from headrace.text.marked_text import MarkedText, mask
from headrace.text.patterns import any_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_PLACEHOLDER = re.compile(r"\{(query|document|instruction)\}")
_DOCUMENT_ROLE = re.compile("['\"]document['\"]")


class Frame(NamedTuple):
    opening: list[int]
    middle: list[int]  # between the texts of a pair
    closing: list[int]
    second_segment: int | None = None  # how many of the middle's tokens are still in segment 0, if there are two

    @property
    def length(self) -> int:
        return len(self.opening) + len(self.middle) + len(self.closing)


NO_FRAME = Frame([], [], [])


def pair_frame(tokenizer: "Tokenizer") -> Frame:
    """As the tokenizer itself frames a pair."""
    probe = tokenizer.encode("a", "b")
    owners = probe.sequence_ids
    first = [position for position, owner in enumerate(owners) if owner == 0]
    second = [position for position, owner in enumerate(owners) if owner == 1]
    middle = slice(first[-1] + 1, second[0])
    second_segment = probe.type_ids[middle].count(0) if probe.type_ids[second[0]] else None
    return Frame(probe.ids[: first[0]], probe.ids[middle], probe.ids[second[-1] + 1 :], second_segment)


def pair_prompt(chat: ChatFormat | None, pooling: Pooling, has_instruction: bool) -> str | None:
    """With placeholders. A chat template that has roles for a query and a document outranks the family's prompt."""
    if chat is None or not _DOCUMENT_ROLE.search(chat.source):
        return pooling.pair_template
    messages = [{"role": role, "content": f"{{{role}}}"} for role in ("query", "document")]
    variables = dict(pooling.template_variables)
    if has_instruction:
        messages.insert(0, {"role": "system", "content": "{instruction}"})
        variables["instruction"] = "{instruction}"
    opens_answer = bool(variables.get("add_generation_prompt"))
    text = chat.template.render(messages, opens_answer, variables=variables)
    return text if "{query}" in text and "{document}" in text else pooling.pair_template


class PairTemplate:
    """A prompt that asks about a query and a document. Their own markers stay text, and so cannot answer for it.

    Its frame is what lies outside the markers nearest to the texts, and survives any cut.
    """

    def __init__(self, template: str, tokenizer: "Tokenizer", encode: Callable[[str], list[int]]) -> None:
        self._marker = any_of(token.content for token in tokenizer.get_added_tokens_decoder().values())
        places = list(_PLACEHOLDER.finditer(template))
        markers = list(self._marker.finditer(template))
        start = max((marker.end() for marker in markers if marker.end() <= places[0].start()), default=0)
        end = min((marker.start() for marker in markers if marker.start() >= places[-1].end()), default=len(template))
        self._opening = template[:start]
        self._body = template[start:end]
        self.takes_instruction = "{instruction}" in template
        self.frame = Frame(encode(template[:start]), [], encode(template[end:]))

    def is_written_in(self, query: str) -> bool:
        """Some clients put the prompt around their texts themselves."""
        return bool(self._opening) and query.startswith(self._opening)

    def fill(self, **texts: str) -> MarkedText:
        text = _PLACEHOLDER.sub(lambda place: texts[place[1]], self._body)
        masked = _PLACEHOLDER.sub(lambda place: self._masked(texts[place[1]]), self._body)
        return MarkedText(text, masked)

    def _masked(self, text: str) -> str:
        return self._marker.sub(lambda marker: mask(len(marker[0])), text)
