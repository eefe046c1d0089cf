"""A message's content, from the parts of Responses or the blocks of Messages. The model reads only text."""

from collections.abc import Sequence

from headrace.errors import InvalidRequestError


def content_of(texts: Sequence[str]) -> str | list[dict[str, str]]:
    """Clients send the same text as a string on one turn and as a lone part on the next."""
    if len(texts) <= 1:
        return "".join(texts)
    return [{"type": "text", "text": text} for text in texts]


def note_for(kind: str, field: str, is_question: bool) -> str:
    """What stands for an image or the like.

    In the message that is to be answered it is refused. Elsewhere a refusal would end the conversation for good.
    """
    if is_question:
        raise InvalidRequestError(f"{field} is of type {kind[:40]!r}, and only text is supported", field)
    return f"[{kind[:40].removeprefix('input_')} left out: this model reads only text]"


def question_position(roles: Sequence[object]) -> int | None:
    """That of the last user's message, unless the assistant has answered it."""
    for position in reversed(range(len(roles))):
        if roles[position] == "user":
            return position
        if roles[position] == "assistant":
            break
    return None
