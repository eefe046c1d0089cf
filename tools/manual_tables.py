"""Writes the manual's tables of flags and request fields from the code: `python -m tools.manual_tables`.

A page marks a table's place with `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is a key of `TABLES`.
"""

import argparse
import json
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from importlib import import_module
from pathlib import Path

import msgspec
from msgspec.structs import FieldInfo

from headrace.cli.flags.model import add_model_flags
from headrace.cli.main import _COMMANDS
from headrace.protocols.anthropic.requests import MessagesRequest
from headrace.protocols.body import ModelRequest
from headrace.protocols.openai.embeddings import EmbeddingRequest
from headrace.protocols.openai.requests import ChatRequest, CompletionRequest, GenerationRequest
from headrace.protocols.openai.scores import RerankRequest, ScoreRequest
from headrace.protocols.pooling import PoolingRequest
from headrace.protocols.responses.requests import ResponsesRequest
from headrace.protocols.sampling_fields import SamplingFields
from headrace.sampling import SamplingParams

DOCS = Path(__file__).parents[1] / "docs"
PLACE = re.compile(r"<!-- generated: (?P<name>.+?) -->\n.*?<!-- end -->", re.DOTALL)

# What would be read as Markdown or HTML in a help text, or reads better as code: flags, variables and patterns.
_CODE_IN_HELP = re.compile(r"--[\w-]+|\$?[A-Z]+(?:_[A-Z]+)+|\*[.\w]*")


def table(heads: list[str], rows: Iterable[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def command_flags(command: str) -> str:
    """Without the model's flags, which have tables of their own."""
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"headrace.cli.{command.replace('-', '_')}").add_arguments(parser)
    shared = {action.dest for action in _model_parser()._actions if action.help != argparse.SUPPRESS}
    has_model_flags = "--config" in parser._option_string_actions
    return _flag_tables(parser, left_out=shared if has_model_flags else ())


def model_flags() -> str:
    return _flag_tables(_model_parser(), left_out=())


def _model_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    add_model_flags(parser, several=True)
    return parser


def _flag_tables(parser: argparse.ArgumentParser, left_out: Collection[str]) -> str:
    """One for each group of `--help`."""
    groups: dict[str, list[list[str]]] = {}
    for group in parser._action_groups:
        is_unnamed = group in (parser._positionals, parser._optionals)
        title = "Argument" if is_unnamed else _capitalised(str(group.title))
        for action in group._group_actions:
            if action.help != argparse.SUPPRESS and action.dest not in left_out:
                groups.setdefault(title, []).append([_usage(action), _help(action)])
    return "\n\n".join(table([title, "Meaning"], rows) for title, rows in groups.items())


def _usage(action: argparse.Action) -> str:
    value = str(action.metavar or r"\|".join(action.choices or ()) or action.dest.upper())
    if action.nargs in ("+", "*"):
        value += " ..."
    if not action.option_strings:
        return f"`{value}`"
    name, *others = action.option_strings
    if isinstance(action, argparse.BooleanOptionalAction):
        others = []
    first = name if action.nargs == 0 else f"{name} {value}"
    return ", ".join(f"`{spelling}`" for spelling in (first, *others))


def _help(action: argparse.Action) -> str:
    assert action.help, f"{action.dest} has no help"
    return _CODE_IN_HELP.sub(r"`\g<0>`", action.help % vars(action))


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


def request_fields(request: type[ModelRequest], beyond: type[ModelRequest] | None = None) -> str:
    """`beyond` is a base class, whose fields have a table of their own."""
    inherited = beyond.__struct_fields__ if beyond else ()
    fields = [field for field in msgspec.structs.fields(request) if field.name not in inherited]
    rows = [[f"`{field.name}`", _default(field), _meaning(field)] for field in fields]
    return table(["Field", "Default", "Meaning"], rows)


def _default(field: FieldInfo) -> str:
    if field.required:
        return "required"
    default = field.default
    if default is None and field.name in (*SamplingFields.__struct_fields__, "n"):
        default = getattr(SamplingParams(), field.name, None)
    return "" if default in (None, "") else f"`{json.dumps(default)}`"


def _meaning(field: FieldInfo) -> str:
    described = msgspec.inspect.type_info(field.type)
    assert isinstance(described, msgspec.inspect.Metadata), f"{field.name} does not say what it `means`"
    return str((described.extra_json_schema or {})["description"])


def refused_fields(requests: dict[str, type[ModelRequest]]) -> str:
    """Of the requests of several routes."""
    names = {route: set(request.unsupported) for route, request in requests.items()}
    common = set.intersection(*names.values())
    rows = {"Any of these": common} | {route: own - common for route, own in names.items()}
    return table(["Route", "Refused fields"], [[route, _listed(own)] for route, own in rows.items() if own])


def _listed(names: set[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


TABLES: dict[str, Callable[[], str]] = {
    **{f"flags of {command}": partial(command_flags, command) for command in _COMMANDS if command != "collect-env"},
    "flags of models": model_flags,
    "fields of generation": partial(request_fields, GenerationRequest),
    "fields of chat": partial(request_fields, ChatRequest, beyond=GenerationRequest),
    "fields of completions": partial(request_fields, CompletionRequest, beyond=GenerationRequest),
    "fields of pooling": partial(request_fields, PoolingRequest),
    "fields of embeddings": partial(request_fields, EmbeddingRequest, beyond=PoolingRequest),
    "fields of rerank": partial(request_fields, RerankRequest, beyond=PoolingRequest),
    "fields of score": partial(request_fields, ScoreRequest, beyond=PoolingRequest),
    "refused in generation": partial(refused_fields, {"Chat": ChatRequest, "Completions": CompletionRequest}),
    "refused in pooling": partial(refused_fields, {"Embeddings": EmbeddingRequest, "Rerank and score": ScoreRequest}),
    "refused for agents": partial(refused_fields, {"Responses": ResponsesRequest, "Messages": MessagesRequest}),
}


def refreshed(page: str) -> str:
    def fill(place: re.Match[str]) -> str:
        return f"<!-- generated: {place['name']} -->\n\n{TABLES[place['name']]()}\n\n<!-- end -->"

    return PLACE.sub(fill, page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(refreshed(path.read_text()))
