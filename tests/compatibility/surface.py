"""What users can build on, a line each: the package's names, the command line and the routes."""

import argparse
import enum
import inspect
import re
from collections import defaultdict
from importlib import import_module
from unittest.mock import patch

import msgspec
from starlette.routing import Route

import headrace
from headrace.cli.main import _COMMANDS
from headrace.delivery.mailbox import Mailbox
from headrace.outputs import Logprob, RequestMetrics
from headrace.protocols.triton.rpc.messages import SERVICE
from tests.support.backends.scripted import ScriptedModel
from tests.support.servers.server import serve_in_thread

_REACHED_THROUGH_OUTPUTS = [Logprob, RequestMetrics]
_MAILBOX = ["get", "__aiter__", "__enter__", "__exit__"]  # what the manual promises of `add_request`'s result
_NAMESAKES = {"stop_strings"}  # the manual means the key of generation_config.json, not SamplingParams's property


class Manual:
    """The words that some pages set as code. Where they stand, and in which order, makes no difference."""

    def __init__(self, pages):
        code = " ".join(span for page in pages for span in re.findall(r"```.*?```|`[^`]+`", page, re.DOTALL))
        self._words = _words(code)
        self._names = _words(re.sub(r"[\w.{}]*/[\w./{}]*", " ", code))  # not the words of routes and files

    def shows(self, word):
        return word.replace("-", "_") in self._words

    def shows_name(self, name):
        """Python's settings are shown as flags."""
        return not self._names.isdisjoint(_words(f"{name} --{name} --no-{name}"))


def _words(text):
    return {word.replace("-", "_") for word in re.findall(r"[\w-]+", text)}


def surface(manual, scratch):
    """The lines that `manual` shows, by section."""
    return {
        "Python": list(_python_names(manual)),
        **_flags_by_commands(manual),
        "HTTP": sorted(set(_routes(manual, scratch))),
        "gRPC": sorted(method.full_name for method in SERVICE.methods if manual.shows(method.name)),
    }


def _python_names(manual):
    first_names = {}
    for name in filter(manual.shows, headrace.__all__):
        kind = getattr(headrace, name)
        first = first_names.setdefault(kind, name)
        yield from _describe_class(name, kind, manual) if first == name else [f"{name} is {first}"]
    for kind in _REACHED_THROUGH_OUTPUTS:
        yield from _describe_class(kind.__name__, kind, manual)
    yield from (f"Mailbox.{member}{_signature(getattr(Mailbox, member), manual)}" for member in _MAILBOX)


def _describe_class(name, kind, manual):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in kind if manual.shows(member.name))
        return
    if issubclass(kind, Exception):
        yield f"{name} extends {', '.join(base.__name__ for base in kind.__bases__)}"
    if "__init__" in vars(kind):
        yield name + _signature(kind.__init__, manual)
    fields = inspect.signature(kind).parameters if issubclass(kind, msgspec.Struct) else {}
    yield from (f"{name}.{_plain(field)}" for field in fields.values() if manual.shows_name(field.name))
    for member in vars(kind):
        if manual.shows_name(member) and not member.startswith("_") and member not in {*fields, *_NAMESAKES}:
            value = getattr(kind, member)
            waits = inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value)
            yield f"{name}.{member}{_signature(value, manual) if callable(value) else ''}{' is async' * waits}"


def _signature(function, manual):
    """A caller may rely on the place of a parameter without knowing its name."""
    parameters = [
        _plain(parameter)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and (parameter.kind != parameter.KEYWORD_ONLY or manual.shows_name(parameter.name))
    ]
    return str(inspect.Signature(parameters))


def _plain(parameter):
    return parameter.replace(annotation=parameter.empty)


def _flags_by_commands(manual):
    """A flag that several commands share stands once."""
    commands_of = defaultdict(list)
    for command in filter(manual.shows, _COMMANDS):
        for line in _flags(command, manual):
            commands_of[line].append(command)
    sections = defaultdict(list)
    for line, commands in sorted(commands_of.items()):
        sections[f"headrace {', '.join(commands)}"].append(line)
    return dict(sorted(sections.items()))


def _flags(command, manual):
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"headrace.cli.{command.replace('-', '_')}").add_arguments(parser)
    for action in parser._actions:
        spellings = list(filter(manual.shows, action.option_strings))
        if action.option_strings and not spellings:
            continue
        words = [", ".join(spellings) or action.metavar or action.dest]
        if action.option_strings and action.nargs != 0:
            words.append("VALUE" if action.nargs is None else "VALUE ...")
        if choices := list(filter(manual.shows, map(str, action.choices or ()))):
            words.append(f"one of {', '.join(choices)}")
        if action.default not in (None, "", [], argparse.SUPPRESS) and action.default is not False:
            words.append(f"(default {action.default})")
        yield " ".join(words)


def _routes(manual, scratch):
    with (
        patch.object(Route, "__init__", autospec=True, side_effect=Route.__init__) as made,
        serve_in_thread(ScriptedModel(scratch).config(), api_keys=["key"]) as server,
    ):
        for route in (call.args[0] for call in made.call_args_list):
            fixed_words = re.findall(r"[\w-]+", re.sub(r"\{.*?\}", "", route.path))
            if route.include_in_schema and all(map(manual.shows, fixed_words)):
                methods = sorted(route.methods - {"HEAD"})
                status, _ = server.request(methods[0], re.sub(r"\{.*?\}", "test", route.path))
                yield f"{route.path_format} {', '.join(methods)}{'' if status == 401 else ' (needs no key)'}"


def as_text(sections):
    return "\n".join(f"# {title}\n" + "".join(f"{line}\n" for line in lines) for title, lines in sections.items())
