"""What users build on: the package's names, the command line and the routes. public_surface.txt is the record.

After a change that is meant, run `python -m tests.test_public_surface` and read the diff: a lost line breaks someone.
"""

import argparse
import enum
import inspect
import re
import tempfile
from importlib import import_module
from pathlib import Path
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

RECORD = Path(__file__).with_name("public_surface.txt")
REACHED_THROUGH_OUTPUTS = [Logprob, RequestMetrics]
MAILBOX = ["get", "__aiter__", "__enter__", "__exit__"]  # what the manual promises of `add_request`'s result
FOR_OUR_OTHER_LAYERS = {  # they have no underscore, but are not documented and may change
    "AsyncEngineArgs.keeps_floats",
    "AsyncLLM.check_admission",
    "AsyncLLM.sequences_of",
    "AsyncLLM.stats",
    "SamplingParams.stop_strings",
    "SamplingParams.validate",
    "StructuredOutputsParams.kind",
    "StructuredOutputsParams.validate",
}


def plain(parameter):
    return parameter.replace(annotation=parameter.empty)


def signature(function):
    parameters = [plain(each) for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature(parameters))


def describe_class(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in kind)
        return
    if issubclass(kind, Exception):
        yield f"{name} extends {', '.join(base.__name__ for base in kind.__bases__)}"
    if "__init__" in vars(kind):
        yield name + signature(kind.__init__)
    fields = kind.__struct_fields__ if issubclass(kind, msgspec.Struct) else ()
    if fields:
        yield from (f"{name}.{plain(field)}" for field in inspect.signature(kind).parameters.values())
    for member in vars(kind):
        if not (member.startswith("_") or member in fields or f"{name}.{member}" in FOR_OUR_OTHER_LAYERS):
            value = getattr(kind, member)
            waits = inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value)
            yield f"{'async ' * waits}{name}.{member}{signature(value) if callable(value) else ''}"


def python_names():
    first_names = {}
    for name in headrace.__all__:
        first = first_names.setdefault(kind := getattr(headrace, name), name)
        yield from describe_class(name, kind) if first == name else [f"{name} is {first}"]
    for kind in REACHED_THROUGH_OUTPUTS:
        yield from describe_class(kind.__name__, kind)
    yield from (f"Mailbox.{member}{signature(getattr(Mailbox, member))}" for member in MAILBOX)


def flags(command):
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"headrace.cli.{command.replace('-', '_')}").add_arguments(parser)
    for action in parser._actions:
        words = [", ".join(action.option_strings) or action.metavar or action.dest]
        if action.option_strings and action.nargs != 0:
            words.append("VALUE" if action.nargs is None else "VALUE ...")
        if action.choices:
            words.append(f"one of {', '.join(map(str, action.choices))}")
        if action.default not in (None, "", []) and action.default is not False:
            words.append(f"(default {action.default})")
        yield " ".join(words + ["(not in --help)"] * (action.help == argparse.SUPPRESS))


def routes(folder):
    with (
        patch.object(Route, "__init__", autospec=True, side_effect=Route.__init__) as made,
        serve_in_thread(ScriptedModel(folder).config(), api_keys=["key"]) as server,
    ):
        for route in (call.args[0] for call in made.call_args_list):
            methods = sorted(route.methods - {"HEAD"})
            status, _ = server.request(methods[0], re.sub(r"\{.*?\}", "test", route.path))
            yield f"{route.path_format} {', '.join(methods)}{'' if status == 401 else ' (needs no key)'}"


def surface(folder):
    sections = {
        "Python": python_names(),
        **{f"headrace {command}": sorted(flags(command)) for command in _COMMANDS},
        "HTTP": sorted(routes(folder)),
        "gRPC": sorted(method.full_name for method in SERVICE.methods),
    }
    return "\n".join(f"# {title}\n" + "".join(f"{line}\n" for line in lines) for title, lines in sections.items())


def test_the_public_surface_is_as_recorded(tmp_path):
    assert surface(tmp_path).splitlines() == RECORD.read_text().splitlines(), __doc__


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        RECORD.write_text(surface(Path(scratch)))
