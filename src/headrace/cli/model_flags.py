"""The flags of every command that loads a model."""

import argparse
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

from headrace.cli.files import read_text
from headrace.config import Dtype, EngineConfig
from headrace.errors import ConfigError
from headrace.inputs.engine_args import (
    IGNORED_OPTIONS,
    IGNORED_SWITCHES,
    NEEDLESS_SWITCHES,
    REFUSED,
    engine_config,
    size,
)

if TYPE_CHECKING:
    from headrace.llm.async_llm import AsyncLLM

_FOREIGN = [*IGNORED_SWITCHES, *NEEDLESS_SWITCHES, *IGNORED_OPTIONS, *REFUSED]
_FOREIGN.remove("data_parallel_size")  # a flag of `serve`
_SHORT = {
    "api_server_count": ["-asc"],
    "compilation_config": ["-cc"],
    "optimization_level": ["-O"],
    "pipeline_parallel_size": ["-pp"],
}


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """A flag named after a field of `EngineConfig` sets it; one that is left out keeps that field's default."""
    parser.usage = "%(prog)s MODEL [FLAG ...]"
    parser.epilog = "vLLM's other flags are ignored with a note, or refused by name: see docs/from-vllm.md."
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a Hugging Face name, a folder or a GGUF file")
    parser.add_argument("--model", dest="model_flag", help=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags; the command line wins")

    add = parser.add_argument_group("model").add_argument
    add("--revision", metavar="REV", help="the hub's branch, tag or commit")
    add("--download-dir", metavar="DIR", help="where downloads go (default: the Hugging Face cache)")
    add("--tokenizer", metavar="MODEL", help="take the tokenizer and template from another model")
    add("--dtype", choices=get_args(Dtype), metavar="TYPE", help="auto, or a float type, which keeps weights exact")
    add("--quantization", "-q", metavar="NAME", help="'none' keeps weights exact (default on a CPU: int8)")
    add("--max-model-len", type=_length, metavar="N", help="most tokens in a prompt and answer (default: the model's)")

    add = parser.add_argument_group("prompts and answers").add_argument
    add("--chat-template", metavar="FILE", help="a Jinja file, or its text, to use instead of the model's")
    add("--default-chat-template-kwargs", action=_Merge, metavar="JSON", help="variables for the template")
    add("--generation-config", metavar="DIR", help="where sampling defaults come from: auto, vllm (none) or a folder")
    add("--override-generation-config", action=_Merge, metavar="JSON", help="sampling defaults")
    add("--tool-call-parser", metavar="NAME", help="hermes, llama3_json or mistral (default: from the template)")
    add("--reasoning-parser", metavar="NAME", help="qwen3, deepseek_r1, mistral or none (default: from the template)")
    add("--pin-prompt", action="append", metavar="FILE", help="keep this system prompt computed")

    add = parser.add_argument_group("engine").add_argument
    add("--backend", metavar="NAME", help="cpu or torch (default: auto)")
    add("--device", metavar="NAME", help="cpu, cuda or cuda:N (default: auto)")
    add("--tensor-parallel-size", "-tp", type=int, metavar="N", help="GPUs to split the model over (default: 1)")
    add("--gpu-memory-utilization", type=float, metavar="SHARE", help="the share of a GPU's memory to use")
    add("--threads", type=int, metavar="N", help="default: the physical cores that this process may use")
    add("--kv-cache-memory-bytes", type=_size, metavar="N", help="such as 2G (default: from the free memory)")
    add("--max-num-seqs", type=int, metavar="N", help="most sequences that run at once (default: 256)")
    add("--max-num-batched-tokens", type=_size, metavar="N", help="most tokens in one step")
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="reuse computed prompts (default: on)")
    add("--max-logprobs", type=int, metavar="N", help="most alternatives that a request may ask for (default: 20)")
    add("--seed", type=int, metavar="N", help="seeds the requests that bring no seed")
    add("--scheduling-policy", choices=("priority", "fcfs"), help="fcfs serves strictly by arrival (default: priority)")

    add = parser.add_argument_group("overload and faults").add_argument
    add("--max-num-queued-reqs", type=int, metavar="N", help="most requests that wait or run (default: 4096)")
    add("--max-num-queued-tokens", type=_size, metavar="N", help="most uncached tokens that wait (default: 2M)")
    add("--max-ttft", type=float, metavar="SECONDS", help="refuse a request whose first token would come later")
    add(
        "--step-timeout", type=float, metavar="SECONDS", help="restart an engine whose step takes longer (default: 300)"
    )

    for name in _FOREIGN:
        flags = [f"--{name.replace('_', '-')}", *_SHORT.get(name, ())]
        add = partial(parser.add_argument, *flags, help=argparse.SUPPRESS)
        if name in IGNORED_SWITCHES or name in NEEDLESS_SWITCHES or (name in REFUSED and REFUSED[name].is_switch):
            add(action=argparse.BooleanOptionalAction)
        elif name in REFUSED and not REFUSED[name].harmless:
            add(nargs="*")
        else:
            add(type=_value)


def read_config(args: argparse.Namespace, defaults: Mapping[str, Any] | None = None) -> EngineConfig:
    """`defaults` are vLLM's engine arguments, which the flags override."""
    given = {**(defaults or {})}
    for name in (*EngineConfig.__struct_fields__, *_FOREIGN):
        if (value := getattr(args, name, None)) is not None:
            given[f"--{name.replace('_', '-')}"] = value
    if args.pin_prompt:
        given["--pin-prompt"] = [_read_pinned(path) for path in args.pin_prompt]
    if model := args.model or args.model_flag:
        given["--model"] = model
    elif "model" not in given:
        raise ConfigError("name a model, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    return engine_config(given)


def load_model(args: argparse.Namespace, defaults: Mapping[str, Any] | None = None) -> "AsyncLLM":
    from headrace.llm.async_llm import AsyncLLM

    template = None if args.chat_template is None else read_template(args.chat_template)
    return AsyncLLM(read_config(args, defaults), chat_template=template)


def read_template(argument: str) -> str:
    if "{{" in argument or "{%" in argument:
        return argument
    if "{{" not in (text := read_text(argument, "--chat-template")):
        raise ConfigError(f"--chat-template: {argument} is not a Jinja template: it has no '{{{{'")
    return text


class _Merge(argparse.Action):
    """A JSON object. Several add up, as when each dotted key is a flag of its own."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if not isinstance(given := _value(values), dict):
            raise argparse.ArgumentError(self, f"{values!r} is not a JSON object")
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | given)


def _value(text: str) -> object:
    with suppress(ValueError):
        return json.loads(text)
    return text


def _size(text: str) -> int:
    try:
        return size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _length(text: str) -> int:
    return -1 if text in ("auto", "-1") else _size(text)


def _read_pinned(path: str) -> str:
    if not (text := read_text(path, "--pin-prompt")).strip():
        raise ConfigError(f"--pin-prompt: {path} is empty")
    return text
