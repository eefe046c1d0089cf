"""The flags of every command that loads a model."""

import argparse
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

from headrace.cli.flags.dialects import SERVE_DIALECT
from headrace.cli.flags.files import read_text
from headrace.cli.flags.foreign import add_foreign_flags, json_or_text
from headrace.config import Dtype, EngineConfig
from headrace.errors import ConfigError
from headrace.limits import MAX_UNLIMITED_LOGPROBS
from headrace.settings.engine_args import SPECULATION_KEYS, engine_config, size
from headrace.settings.foreign import as_flag
from headrace.settings.vllm_settings import VLLM_FLAGS

if TYPE_CHECKING:
    from headrace.llm.async_llm import AsyncLLM

_DEFAULT = EngineConfig(model="")


def add_model_flags(parser: argparse.ArgumentParser, several: bool = False) -> None:
    """A flag named after a field of `EngineConfig` sets it; one that is left out keeps that field's default."""
    parser.usage = "%(prog)s [MODEL ...] [FLAG ...]" if several else "%(prog)s MODEL [FLAG ...]"
    parser.epilog = "vLLM's other flags are ignored with a note, or refused by name: see docs/from-vllm.md."
    forms = "a Hugging Face name, a folder or a GGUF file"
    if several:
        parser.add_argument("model", nargs="*", metavar="MODEL", help=f"{forms} (default: all on this machine)")
    else:
        parser.add_argument("model", nargs="?", type=lambda name: [name], metavar="MODEL", help=forms)
    parser.add_argument("--model", dest="model_flag", action="append", help=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags; the command line wins")

    add = parser.add_argument_group("model").add_argument
    add("--revision", metavar="REV", help="the hub's branch, tag or commit (default: main)")
    add("--download-dir", metavar="DIR", help="where downloads go (default: the Hugging Face cache)")
    add("--hf-token", nargs="?", metavar="TOKEN", help="for private and gated models (default: HF_TOKEN)")
    add("--no-hf-token", dest="hf_token", action="store_const", const=None, help=argparse.SUPPRESS)
    add("--tokenizer", metavar="MODEL", help="take the tokenizer and template from another model")
    add("--dtype", choices=get_args(Dtype), metavar="TYPE", help="float32, float16 or bfloat16 keeps weights exact")
    add("--quantization", "-q", metavar="NAME", help="'none' keeps weights exact (default on a CPU: int8)")
    add("--load-format", metavar="NAME", help="'dummy' makes up weights of the model's shapes, and fetches none")
    add(
        "--max-model-len",
        type=_length,
        metavar="SIZE",
        help="most tokens in a prompt and answer (default: the model's, if the cache holds it)",
    )

    add = parser.add_argument_group("prompts and answers").add_argument
    add(
        "--chat-template",
        type=_optional,
        metavar="FILE",
        help="a Jinja file, or its text, to use instead of the model's",
    )
    add("--default-chat-template-kwargs", action=_Merge, metavar="JSON", help="variables for the chat template")
    add(
        "--generation-config",
        metavar="DIR",
        help="where sampling defaults come from: auto (the model's), vllm (none) or a folder",
    )
    add("--override-generation-config", action=_Merge, metavar="JSON", help="keys that win over those; null drops one")
    add("--tool-call-parser", metavar="NAME", help="hermes, mistral, ... or none (default: from the template)")
    add("--reasoning-parser", metavar="NAME", help="qwen3, mistral, gemma4, ... or none (default: from the template)")
    add("--pin-prompt", action="append", metavar="FILE", help="keep this prompt or question computed; may be repeated")

    add = parser.add_argument_group("embeddings and scores").add_argument
    add(
        "--runner",
        choices=("auto", "generate", "pooling"),
        help="pooling makes any model embed or score; generate makes an embedder that has a head generate",
    )
    add(
        "--convert",
        choices=("auto", "none", "embed", "classify"),
        help="what to make of a model that generates; classify needs a head or classifier_from_token",
    )
    add("--pooler-config", action=_Merge, metavar="JSON", help="how hidden states become a vector or a score")

    add = parser.add_argument_group("LoRA adapters").add_argument
    if several:
        add(
            "--lora-modules",
            nargs="+",
            action="extend",
            metavar="NAME=PATH",
            help="adapters to serve by these names; implies --enable-lora",
        )
    add("--enable-lora", action=argparse.BooleanOptionalAction, help="keep room for adapters that are loaded later")
    add("--max-loras", type=int, metavar="N", help=f"most adapters in memory (default: {_DEFAULT.max_loras})")
    add("--max-lora-rank", type=int, metavar="N", help=f"the largest rank of one (default: {_DEFAULT.max_lora_rank})")

    add = parser.add_argument_group("engine").add_argument
    add("--backend", metavar="NAME", help="cpu or torch (default: auto)")
    add("--device", metavar="NAME", help="cpu, cuda, cuda:N for the GPUs from N up, or cuda:3,1 (default: auto)")
    add("--tensor-parallel-size", "-tp", type=int, metavar="N", help="GPUs to split the model over (default: 1)")
    add(
        "--gpu-memory-utilization",
        type=float,
        metavar="SHARE",
        help="of a GPU's memory, weights included (default: 0.9)",
    )
    add(
        "--threads",
        type=int,
        metavar="N",
        help="for the kernels (default: the physical cores that this process may use)",
    )
    add(
        "--kv-cache-memory-bytes",
        type=read_size,
        metavar="SIZE",
        help="for keys and values, such as 2G (default: VLLM_CPU_KVCACHE_SPACE GiB, or from the free memory)",
    )
    add("--engine-memory-bytes", type=read_size, metavar="SIZE", help="for one model's weights and caches, on a CPU")
    add(
        "--max-num-seqs",
        type=int,
        metavar="N",
        help=f"most sequences that run at once (default: {_DEFAULT.max_num_seqs})",
    )
    add(
        "--max-num-batched-tokens",
        type=read_size,
        metavar="SIZE",
        help="most tokens in one step (default: the back end's)",
    )
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="reuse computed prompts (default: on)")
    add(
        "--max-logprobs",
        type=int,
        metavar="N",
        help=f"most alternatives at a position; -1 means {MAX_UNLIMITED_LOGPROBS} (default: {_DEFAULT.max_logprobs})",
    )
    add("--seed", type=int, metavar="N", help="seeds the requests that bring no seed")
    add(
        "--scheduling-policy",
        choices=("priority", "fcfs"),
        help="fcfs serves each tenant's requests strictly by arrival (default: priority)",
    )

    add = parser.add_argument_group("speculation, which changes no answer").add_argument
    add(
        "--speculation",
        action=argparse.BooleanOptionalAction,
        help="guess tokens from the request's own text (default: on a CPU)",
    )
    add("--speculative-config", action=_Merge, metavar="JSON", help="vLLM's settings, of which these are short")
    add("--spec-model", metavar="MODEL", help="a small model with the same vocabulary, which guesses too")
    add("--spec-method", metavar="NAME", help="ngram or draft_model")
    add("--spec-tokens", metavar="N", help="the longest draft (default: 7)")
    for older_name in (name for name in SPECULATION_KEYS if not name.startswith("spec_")):
        add(as_flag(older_name), help=argparse.SUPPRESS)

    add = parser.add_argument_group("overload and faults").add_argument
    add(
        "--max-num-queued-reqs",
        type=int,
        metavar="N",
        help=f"most requests that wait or run (default: {_DEFAULT.max_num_queued_reqs})",
    )
    add("--max-num-queued-tokens", type=read_size, metavar="SIZE", help="most uncached tokens that wait (default: 2M)")
    add("--max-ttft", type=float, metavar="SECONDS", help="refuse a request whose first token would come later")
    add(
        "--step-timeout",
        type=float,
        metavar="SECONDS",
        help=f"restart an engine whose step takes longer (default: {_DEFAULT.step_timeout:g})",
    )

    add_foreign_flags(parser, VLLM_FLAGS)
    parser.set_defaults(dialect=SERVE_DIALECT)


def read_config(args: argparse.Namespace, defaults: Mapping[str, Any] | None = None) -> EngineConfig:
    """`defaults` are vLLM's engine arguments, which the flags override."""
    names = (*EngineConfig.__struct_fields__, *SPECULATION_KEYS)
    flags = {as_flag(name): getattr(args, name, None) for name in names} | args.foreign
    flags = {flag: value for flag, value in flags.items() if value is not None and flag != "--model"}
    given = {name: value for name, value in (defaults or {}).items() if as_flag(name) not in flags} | flags
    if args.pin_prompt:
        given["--pin-prompt"] = read_pins(args.pin_prompt)
    models = args.model or args.model_flag
    if models:
        given["--model"] = models[0]
    elif "model" not in given:
        raise ConfigError("name a model, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    return engine_config(given)


def load_model(args: argparse.Namespace) -> "AsyncLLM":
    from headrace.llm.async_llm import AsyncLLM

    template = None if args.chat_template is None else read_template(args.chat_template)
    return AsyncLLM(read_config(args), chat_template=template)


def read_pins(paths: Sequence[str]) -> list[str]:
    return [_read_pinned(path) for path in paths]


def read_template(argument: str) -> str:
    if "{{" in argument or "{%" in argument:
        return argument
    text = read_text(argument, "--chat-template")
    if "{{" not in text:
        raise ConfigError(f"--chat-template: {argument} is not a Jinja template: it has no '{{{{'")
    return text


class _Merge(argparse.Action):
    """A JSON object. Several add up, as when each dotted key is a flag of its own."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        given = json_or_text(values)
        if not isinstance(given, dict):
            raise argparse.ArgumentError(self, f"{values[:80]!r} is not a JSON object")
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | given)


def read_size(text: str) -> int | None:
    if text == "None":  # as vLLM spells the default
        return None
    try:
        return size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _optional(text: str) -> str | None:
    return None if text == "None" else text


def _length(text: str) -> int | None:
    return -1 if text in ("auto", "-1") else read_size(text)


def _read_pinned(path: str) -> str:
    text = read_text(path, "--pin-prompt")
    if not text.strip():
        raise ConfigError(f"--pin-prompt: {path} is empty")
    return text
