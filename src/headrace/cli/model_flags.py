"""The flags of every command that loads a model."""

import argparse
import codecs
import re
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from headrace.config import Dtype, EngineConfig
from headrace.errors import ConfigError

if TYPE_CHECKING:
    from headrace.llm.async_llm import AsyncLLM

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """A flag named after a field of `EngineConfig` sets it; one that is left out keeps that field's default."""
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, a folder or a GGUF file")

    add = parser.add_argument_group("model").add_argument
    add("--revision", metavar="REV", help="the hub's branch, tag or commit")
    add("--download-dir", metavar="DIR", help="where downloads go (default: the Hugging Face cache)")
    add("--dtype", choices=get_args(Dtype), metavar="TYPE", help="auto, or a float type, which keeps weights exact")
    add("--quantization", "-q", metavar="NAME", help="'none' keeps weights exact (default on a CPU: int8)")
    add("--chat-template", metavar="FILE", help="a Jinja file, or its text, to use instead of the model's")
    add("--max-model-len", type=size, metavar="N", help="most tokens in a prompt and its answer (default: the model's)")

    add = parser.add_argument_group("engine").add_argument
    add("--backend", metavar="NAME", help="what runs the model (default: auto)")
    add("--device", metavar="NAME", help="where the model runs (default: auto)")
    add("--tensor-parallel-size", "-tp", type=int, metavar="N", help="GPUs to split the model over (default: 1)")
    add("--gpu-memory-utilization", type=float, metavar="SHARE", help="the share of a GPU's memory to use")
    add("--threads", type=int, metavar="N", help="default: the physical cores that this process may use")
    add("--kv-cache-memory-bytes", type=size, metavar="N", help="such as 2G (default: from the free memory)")
    add("--max-num-seqs", type=int, metavar="N", help="most sequences that run at once (default: 256)")
    add("--max-num-batched-tokens", type=size, metavar="N", help="most tokens in one step")
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="reuse computed prompts (default: on)")
    add("--max-logprobs", type=int, metavar="N", help="most alternatives that a request may ask for (default: 20)")
    add("--seed", type=int, metavar="N", help="seeds the requests that bring no seed")


def load_model(args: argparse.Namespace) -> "AsyncLLM":
    from headrace.llm.async_llm import AsyncLLM

    given = {name: value for name in EngineConfig.__struct_fields__ if (value := getattr(args, name, None)) is not None}
    template = None if args.chat_template is None else read_template(args.chat_template)
    return AsyncLLM(EngineConfig(**given), chat_template=template)


def size(text: str) -> int:
    """As in vLLM, 1k is 1000 and 1K is 1024."""
    if not (match := re.fullmatch(r"(\d+|\d+\.\d+(?=\D))([kmgKMG]?)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 32k or 2G")
    return int(Decimal(match[1]) * _UNITS[match[2]])


def read_template(argument: str) -> str:
    if "{{" in argument or "{%" in argument:
        return argument
    try:
        data = Path(argument).expanduser().read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"--chat-template: cannot read {argument}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"--chat-template: {argument} is not UTF-8 text") from None
    if "{{" not in text:
        raise ConfigError(f"--chat-template: {argument} is not a Jinja template: it has no '{{{{'")
    return text
