"""One request to send, and what came of it."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.errors import HeadraceError

Message = dict[str, Any]  # in OpenAI's form, with its content as one string


class BenchError(HeadraceError):
    """A benchmark cannot run: its data is unreadable, or its server cannot be reached."""


@dataclass(frozen=True)
class Job:
    messages: list[Message]
    max_tokens: int
    tools: Sequence[Any] = ()
    further_inputs: Sequence[str] = ()  # of a request for vectors or scores

    @classmethod
    def of(cls, user: str, max_tokens: int, system: str = "") -> "Job":
        return cls([{"role": "user", "content": user}], max_tokens).under(system)

    @property
    def text(self) -> str:
        """The prompt for a route that has no chat template."""
        parts = [text_of(message) for message in self.messages]
        if self.tools:
            parts.insert(1, _as_json(self.tools))  # behind the first message, whose start makes a level cold
        return "\n\n".join(parts)

    @property
    def inputs(self) -> list[str]:
        return [self.text, *self.further_inputs]

    def under(self, system: str) -> "Job":
        return replace(self, messages=[{"role": "system", "content": system}, *self.messages]) if system else self

    def opening_with(self, tag: str) -> "Job":
        first, *rest = self.messages
        messages = [first | {"content": tag + first["content"]}, *rest]
        return replace(self, messages=messages, further_inputs=[tag + text for text in self.further_inputs])


def in_batches(jobs: Sequence[Job], size: int) -> list[Job]:
    """Each has the inputs of `size` jobs."""
    batches = [jobs[first : first + size] for first in range(0, len(jobs), size)]
    return [replace(first, further_inputs=[job.text for job in rest]) for first, *rest in batches]


@dataclass
class Outcome:
    """A client fills it in as the reply arrives. Times are on the clock of `time.perf_counter`."""

    sent: float = field(default_factory=time.perf_counter)
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # of the chunks that held text
    pieces: list[str] = field(default_factory=list)
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    results: int = 0  # vectors or scores, where nothing is generated
    estimated: bool = False  # the server gave no counts
    error: str = ""

    def add_text(self, text: str | None) -> None:
        if text:
            self.arrivals.append(time.perf_counter())
            self.pieces.append(text)

    def check_types(self) -> None:
        """Raises TypeError if the server sent something else for a count or for text."""
        counts = self.prompt_tokens, self.output_tokens, self.cached_tokens or 0
        if set(map(type, counts)) - {int} or set(map(type, self.pieces)) - {str}:
            raise TypeError

    @property
    def ttft(self) -> float:
        """Tokens that show no text, such as special ones, are seen only when the reply ends."""
        return (self.arrivals[0] if self.arrivals else self.ended) - self.sent

    @property
    def e2el(self) -> float:
        return (self.arrivals[-1] if self.arrivals else self.ended) - self.sent

    @property
    def tpot(self) -> float | None:
        return (self.e2el - self.ttft) / (self.output_tokens - 1) if self.output_tokens > 1 else None


def text_of(message: Message) -> str:
    """With its calls of tools."""
    content: str = message["content"]
    return content + _as_json(message.get("tool_calls"))


def _as_json(value: object) -> str:
    return json.dumps(value) if value else ""
