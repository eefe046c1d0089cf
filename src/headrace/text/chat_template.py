"""A model's Jinja chat template, run in a sandbox with the helpers that transformers gives it."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser

from headrace.errors import ConfigError, InvalidRequestError
from headrace.limits import MAX_TEMPLATE_SECONDS, max_characters
from headrace.text import sandbox
from headrace.text.conversation import Message

DEFAULT_BUDGET = sandbox.Budget(MAX_TEMPLATE_SECONDS, max_characters(0))

_END_MARK = "HEADRACE_END_OF_FINAL_MESSAGE"


class SlowTemplateError(InvalidRequestError):
    """The template's time ran out."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens
        self._knows_developer = "'developer'" in source or '"developer"' in source

    def check(self) -> None:
        """Compile now. Otherwise that waits for the first chat, so a model with a broken template still completes."""
        try:
            _ = self._template
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"the chat template is wrong at line {error.lineno}: {error.message}") from None

    def render(
        self,
        messages: list[Message],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        budget: sandbox.Budget = DEFAULT_BUDGET,
    ) -> str:
        """The prompt for messages that `normalize_messages` gave."""
        variables = {**(variables or {}), "add_generation_prompt": add_generation_prompt}
        if not continue_final_message:
            return self._render(messages, variables, budget)
        field = "continue_final_message"
        if add_generation_prompt:
            raise InvalidRequestError(f"{field} needs add_generation_prompt to be false", field)
        # Cut the text where the final message ends. The space shows whether the template trims messages.
        marked = messages[-1] | {"content": f"{messages[-1]['content']}{_END_MARK} "}
        text, mark, rest = self._render([*messages[:-1], marked], variables, budget).rpartition(_END_MARK)
        if not mark:
            raise InvalidRequestError(f"{field} cannot work: the chat template leaves the final message out", field)
        return text if rest.startswith(" ") else text.rstrip()

    def _render(self, messages: list[Message], variables: Mapping[str, Any], budget: sandbox.Budget) -> str:
        if not self._knows_developer:  # OpenAI's newer name for the system role
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        context = {"tools": None, "documents": None, **self._special_tokens, **variables, "messages": messages}
        try:
            return sandbox.run(self._template, context, budget)
        except Exception as error:  # a template is a program, and can fail in any way
            kind = SlowTemplateError if isinstance(error, sandbox.OutOfTimeError) else InvalidRequestError
            raise kind(f"the chat template failed on these messages: {error}", "messages") from None

    @cached_property
    def _template(self) -> jinja2.Template:
        environment = sandbox.Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        return environment.load(self._source, {"raise_exception": _raise, "strftime_now": _strftime_now})


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
