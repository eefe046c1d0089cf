"""A model's Jinja chat template, run in a sandbox with the helpers that transformers gives it."""

import json
from collections.abc import Callable, Mapping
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
from headrace.text.content_forms import ContentForms
from headrace.text.messages import Message, parts_of, without_developer_role
from headrace.text.samples import Sampler
from headrace.text.template_source import TemplateWords, read_words

DEFAULT_BUDGET = sandbox.Budget(MAX_TEMPLATE_SECONDS, max_characters(0))

_END_MARK = "HEADRACE_END_OF_FINAL_MESSAGE"


class SlowTemplateError(InvalidRequestError):
    """The template's time ran out."""


class ChatTemplate:
    def __init__(self, source: str, defaults: Mapping[str, Any]) -> None:
        """`defaults` are the variables that every chat gets, such as `bos_token`."""
        self._source = source
        self._defaults = {"tools": None, "documents": None, **defaults}
        self._knows_developer = "'developer'" in source or '"developer"' in source
        self._forms = ContentForms()

    def check(self) -> None:
        """Compile now. Otherwise that waits for the first chat, so a model with a broken template still completes."""
        try:
            _ = self._template
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"the chat template is wrong at line {error.lineno}: {error.message}") from None

    @cached_property
    def words(self) -> TemplateWords:
        try:
            return read_words(_environment().parse(self._source))
        except jinja2.TemplateSyntaxError as error:
            raise _failure(error) from None

    def render(
        self,
        messages: list[Message],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        budget: sandbox.Budget = DEFAULT_BUDGET,
    ) -> str:
        """The text for messages that `normalize_messages` gave."""
        variables = {**(variables or {}), "add_generation_prompt": add_generation_prompt}
        if not continue_final_message:
            return self._render(messages, variables, budget)
        field = "continue_final_message"
        if add_generation_prompt:
            raise InvalidRequestError(f"{field} needs add_generation_prompt to be false", field)
        # Cut the text where the final message ends. The space shows whether the template trims messages.
        *earlier_parts, last_part = parts_of(messages[-1]["content"])
        marked = messages[-1] | {"content": [*earlier_parts, f"{last_part}{_END_MARK} "]}
        text, mark, rest = self._render([*messages[:-1], marked], variables, budget).rpartition(_END_MARK)
        if not mark:
            raise InvalidRequestError(f"{field} cannot work: the chat template leaves the final message out", field)
        return text if rest.startswith(" ") else text.rstrip()

    def sampler(self, budget: sandbox.Budget) -> Sampler:
        return _sampler(self._render, budget)

    def _render(self, messages: list[Message], variables: Mapping[str, Any], budget: sandbox.Budget) -> str:
        if not self._knows_developer:
            messages = without_developer_role(messages)
        sample = _sampler(self._run, budget)
        return self._run([self._forms.adapt(message, sample) for message in messages], variables, budget)

    def _run(self, messages: list[Message], variables: Mapping[str, Any], budget: sandbox.Budget) -> str:
        try:
            return sandbox.run(self._template, {**self._defaults, **variables, "messages": messages}, budget)
        except Exception as error:  # a template is a program, and can fail in any way
            raise _failure(error) from None

    @cached_property
    def _template(self) -> jinja2.Template:
        return _environment().load(self._source, {"raise_exception": _raise, "strftime_now": _strftime_now})


def _sampler(render: Callable[[list[Message], dict[str, Any], sandbox.Budget], str], budget: sandbox.Budget) -> Sampler:
    def sample(messages: list[Message], **variables: Any) -> str:
        try:
            return render(messages, {"add_generation_prompt": False, **variables}, budget)
        except SlowTemplateError:  # which says nothing about these messages
            raise
        except InvalidRequestError:
            return ""

    return sample


def _failure(error: Exception) -> InvalidRequestError:
    kind = SlowTemplateError if isinstance(error, sandbox.OutOfTimeError) else InvalidRequestError
    cause = str(error).encode(errors="replace").decode()  # it may quote a stand-in
    return kind(f"the chat template failed on these messages: {cause}", "messages")


def _environment() -> sandbox.Sandbox:
    extensions = [jinja2.ext.loopcontrols, _GenerationTag]
    environment = sandbox.Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    return environment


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
