"""Where the common data layouts keep a prompt, and its parts."""

import json
import re
import reprlib
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from headrace.bench.job import BenchError, Message
from headrace.limits import MAX_JSON_DEPTH
from headrace.tables.records import plain_key, plain_keys

PROMPT_KEYS = ("prompt", "text", "question", "query", "instruction", "input", "inputs", "problem")

# The parts of a prompt, in the order in which they are sent.
_PARTS = (
    *("instruction", "prompt"),
    *("context", "contexts", "passage", "article", "document", "documents"),
    *("text", "input", "inputs", "problem", "question", "query"),
)
_ASKING_KEYS = ("instruction", "problem", "question", "query")
_ANSWER_KEYS = ("output", "response", "completion", "answer")
_SYSTEM_KEYS = ("system", "system_prompt", "system_message")
_LENGTH_KEYS = ("output_tokens", "max_tokens", "max_completion_tokens")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_CALL_KEYS = ("name", "tool_calls", "tool_call_id")

Fields = dict[str, Any]


class Row(NamedTuple):
    messages: list[Message]  # empty if the row holds no prompt
    max_tokens: int | None = None
    answers: list[str] | None = None  # of a ShareGPT conversation only: its second turn, if it has one
    tools: Sequence[Any] = ()


def read_row(value: object, column: str | None) -> Row:
    """With a `column`, that field alone is the user's message."""
    if isinstance(value, str):
        return Row(_turn("user", value))
    if not isinstance(value, dict):
        raise BenchError(f"expected an object or a string, not {_shown(value)}")
    fields = plain_keys(value)
    if column not in fields and isinstance(fields.get("body"), dict):  # a line of OpenAI's batch format
        fields = plain_keys(fields["body"])
    if column not in fields and isinstance(fields.get("conversations", ""), list | None):
        return _sharegpt(fields)
    turns = _prompt_turns(fields, column)
    return Row(_under_system(fields, turns), _max_tokens(fields), tools=_tools(fields))


def _prompt_turns(fields: Fields, column: str | None) -> list[Message]:
    if column in fields:
        return _turns_or_text(fields[column])
    for key in ("messages", "conversation"):
        if isinstance(fields.get(key), list):
            return _without_answer(_turns(fields[key]))
    if not column and _is_conversation(fields.get("prompt")):
        return _without_answer(_turns(fields["prompt"]))
    if not column and any(key in fields for key in PROMPT_KEYS):
        user = _turn("user", "\n\n".join([*_parts(fields), *_choices(fields)]))
        return user and _history(fields) + user
    if not column and isinstance(fields.get("turns"), list):  # MT-Bench: the later ones need the model's answers
        return _turn("user", fields["turns"][:1])
    for key in ("messages", "conversations"):
        if key in fields:
            raise BenchError(f"a conversation must be a list of objects, not {_shown(fields[key])}")
    wanted = column or ", ".join(PROMPT_KEYS)
    raise BenchError(
        f"no field is called {wanted}, messages or conversations (there are {', '.join(fields)[:80]}); "
        "name the prompt's with --dataset-column"
    )


def _parts(fields: Fields) -> list[str]:
    """Such as Alpaca's instruction and input, or SQuAD's context and question."""
    parts = {key: _text(fields[key]) for key in _PARTS if key in fields}
    parts = {key: text for key, text in parts.items() if text.strip()}
    for key in ("text", "prompt"):
        others = {name: text for name, text in parts.items() if name != key}
        if key in parts and _is_made_from(parts[key], others):
            if not _ends_in_the_answer(parts[key], fields):
                return [parts[key]]
            parts = others
    return list(parts.values())


def _is_made_from(whole: str, parts: dict[str, str]) -> bool:
    """Many data sets add a field in which the others have already been put into a template."""
    return any(key in parts for key in _ASKING_KEYS) and all(part.strip() in whole for part in parts.values())


def _ends_in_the_answer(whole: str, fields: Fields) -> bool:
    answers = [fields[key].strip() for key in _ANSWER_KEYS if isinstance(fields.get(key), str)]
    return any(answer and whole.rstrip().endswith(answer) for answer in answers)


def _choices(fields: Fields) -> list[str]:
    """A question's choices, from a list as in MMLU, an object as in ARC, or columns called A, B and so on."""
    choices = fields.get("choices") or fields.get("options")
    if isinstance(choices, str):
        return [choices]
    if isinstance(choices, dict):
        choices = choices.get("text") or [text for letter, text in choices.items() if len(letter) == 1]
    if not choices and "a" in fields and "b" in fields:
        choices = [fields[letter] for letter in "abcde" if fields.get(letter)]
    if not isinstance(choices, list):
        return []
    lines = []
    for index, choice in enumerate(choices):
        label = ascii_uppercase[index] if index < len(ascii_uppercase) else index + 1
        lines.append(f"{label}. {choice if isinstance(choice, int | float) else _text([choice])}")
    return ["\n".join(lines)] if lines else []


def _history(fields: Fields) -> list[Message]:
    """Earlier turns, as messages or as pairs of a question and its answer."""
    history = fields.get("history")
    if not isinstance(history, list):
        return []
    if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return [turn for question, answer in history for turn in _turn("user", question) + _turn("assistant", answer)]
    return _turns(history)


def _sharegpt(fields: Fields) -> Row:
    """The first turn is the prompt and the second the answer, whoever speaks them."""
    turns = _turns(fields["conversations"] or [])
    system = turns[:1] if turns and turns[0]["role"] == "system" else []
    texts = [turn["content"] for turn in turns[len(system) :]]
    user = _turn("user", texts[:1])
    return Row(_under_system(fields, user and system + user), answers=texts[1:2], tools=_tools(fields))


def _under_system(fields: Fields, turns: list[Message]) -> list[Message]:
    system = [turn for key in _SYSTEM_KEYS for turn in _turn("system", fields.get(key))]
    if not turns or turns[:1] == system:
        return turns
    return system + turns


def _tools(fields: Fields) -> Sequence[Any]:
    """In OpenAI's form. Training sets often keep them as JSON text, and without the wrapper."""
    tools = fields.get("tools")
    if isinstance(tools, str) and tools.lstrip().startswith("["):
        try:
            tools = json.loads(tools)
        except ValueError:
            raise BenchError(f"tools is not JSON: {_shown(tools)}") from None
    if not tools or not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        return ()
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in _checked(tools)]


def _is_conversation(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(turn, dict) and "text" not in turn for turn in value)


def _turns_or_text(value: object) -> list[Message]:
    return _without_answer(_turns(value)) if _is_conversation(value) else _turn("user", value)


def _without_answer(turns: list[Message]) -> list[Message]:
    return turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns


def _turns(value: object) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise BenchError(f"a conversation must be a list of objects, not {_shown(value)}")
    turns = []
    for turn in map(plain_keys, value):
        if not any(key in turn for key in ("value", "content", "tool_calls")):
            raise BenchError(f"a turn has neither `value` nor `content`: {_shown(turn)}")
        role = plain_key(_text(turn.get("role") or turn.get("from") or "user"))
        content = _text(turn.get("value", turn.get("content")))
        calls = {key: _checked(turn[key]) for key in _CALL_KEYS if turn.get(key)}
        turns.append({"role": _ROLES.get(role, role), "content": content, **calls})
    return turns


def _turn(role: str, value: object) -> list[Message]:
    content = _text(value)
    return [{"role": role, "content": content}] if content.strip() else []


def _text(value: object) -> str:
    """Of a string, or of a list of strings or of parts that have a `text`."""
    parts = value if isinstance(value, list) else [value]
    texts: list[Any] = [part["text"] if isinstance(part, dict) and "text" in part else part for part in parts]
    if not all(isinstance(text, str | None) for text in texts):
        raise BenchError(f"expected text, not {_shown(value)}")
    return "\n".join(filter(None, texts)).encode(errors="replace").decode()  # JSON can spell half a character


def _checked(value: Any, depth: int = 0) -> Any:
    """JSON that is sent on as it is, if it is shallow enough to be written again."""
    if depth > MAX_JSON_DEPTH:
        raise BenchError(f"it is nested more than {MAX_JSON_DEPTH} deep")
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _checked(inner, depth + 1)
    return value


def _max_tokens(fields: Fields) -> int | None:
    for key in _LENGTH_KEYS:
        value = fields.get(key)
        text = "" if value is None else str(value).strip()
        if not text:
            continue
        if re.fullmatch(r"[1-9]([.,][0-9]+)?[eE]\+?0?[0-8]", text):  # a spreadsheet's "3.2E+01"
            text = f"{float(text.replace(',', '.')):.10g}"
        # "1.000" could be one or a thousand; a spreadsheet's "32.0" or "32,00" cannot be mistaken.
        whole = re.fullmatch(r"0*([1-9][0-9]{0,8})([.,]00?)?", text)
        if not whole:
            raise BenchError(f"{key} must be a whole number of at least 1, in digits alone, not {_shown(value)}")
        return int(whole[1])
    return None


def _shown(value: object) -> str:
    return reprlib.repr(value)[:60]
