"""Some templates read a message's content as a string, some as a list of parts, and some as either."""

import re

from headrace.text.messages import Message, joined
from headrace.text.samples import ANSWER, CALL, MARK, QUESTION, RESULT, SYSTEM, Sampler

_FIRST = f"{MARK}_1"
_SECOND = f"{MARK}_2"
_PRINTED_PART = re.compile(f"""['"]text['"]: ['"]{MARK}_""")


class ContentForms:
    """Finds out by trial, once for each role, since one template may treat its roles differently."""

    def __init__(self) -> None:
        self._readable: dict[tuple[str, int], bool] = {}  # by role and number of parts; 0 parts is a string

    def adapt(self, message: Message, sample: Sampler) -> Message:
        """Content keeps its form if the template reads all of it so. Otherwise its parts are joined."""
        role = message["role"]
        content = message["content"]
        if isinstance(content, str):
            if self._reads(role, 0, sample):
                return message
        elif len(content) > 1 and self._reads(role, 2, sample):
            return message | {"content": _parts(*content)}
        text = joined(content)
        if not self._reads(role, 0, sample) and self._reads(role, 1, sample):
            return message | {"content": _parts(text)}
        return message | {"content": text}

    def _reads(self, role: str, part_count: int, sample: Sampler) -> bool:
        if (role, part_count) not in self._readable:
            marks = [_FIRST, _SECOND][: part_count or 1]
            content = _parts(*marks) if part_count else _FIRST
            text = sample(self._chat_around(role, content, sample))
            shown = all(mark in text for mark in marks)
            self._readable[role, part_count] = shown and not _PRINTED_PART.search(text)
        return self._readable[role, part_count]

    def _chat_around(self, role: str, content: object, sample: Sampler) -> list[Message]:
        if role == "user":
            return [QUESTION | {"content": content}]
        question = self.adapt(QUESTION, sample)
        if role in ("system", "developer"):
            return [SYSTEM | {"role": role, "content": content}, question]
        if role == "tool":
            return [question, self.adapt(CALL, sample), RESULT | {"content": content}]
        return [question, ANSWER | {"role": role, "content": content}, question]


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]
