"""The flags of `headrace bench`. Where vLLM's benchmark has one, it has that name."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from headrace.bench.clients.connect import BACKENDS
from headrace.bench.figures import LATENCIES
from headrace.cli.bench.dialect import BENCH_DIALECT, VLLM_BENCH_FLAGS
from headrace.cli.flags.foreign import add_foreign_flags, json_or_text
from headrace.text_files import at_home

T = TypeVar("T")

SHAPES = ("intent", "chat", "random", "prefix_repetition")
FILE_FORMS = ("sharegpt", "custom", "jsonl", "csv", "text")
SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logprobs",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", choices=["serve"], help=argparse.SUPPRESS)  # as in `vllm bench serve`
    parser.epilog = "vLLM's other flags are ignored with a note, or refused by name: see docs/bench.md."
    _add_server_flags(parser)
    _add_data_flags(parser)
    _add_load_flags(parser)
    _add_sampling_flags(parser)
    _add_result_flags(parser)
    add_foreign_flags(parser, VLLM_BENCH_FLAGS)
    parser.set_defaults(dialect=BENCH_DIALECT)


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("servers", "A flag with ... takes one value for all servers, or one for each.")
    each: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add.add_argument("--base-url", **each, metavar="URL", help="several are compared (default: --host and --port)")
    add.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    add.add_argument("--port", type=_positive, default=8000, help="default: %(default)s")
    add.add_argument("--backend", **each, choices=BACKENDS, metavar="NAME", help=", ".join(BACKENDS))
    add.add_argument("--endpoint", **each, metavar="PATH", help="default: the back end's own")
    add.add_argument("--model", **each, metavar="NAME", help="default: the first that the server lists")
    add.add_argument("--served-model-name", **each, metavar="NAME", help="sent in place of --model")
    add.add_argument("--label", **each, metavar="NAME", help="for tables and plots (default: the address)")
    add.add_argument(
        "--header", nargs="*", action="extend", type=_pair, default=[], metavar="KEY=VALUE", help="sent to every server"
    )
    add.add_argument(
        "--api-key", **each, metavar="KEY", help="default: $OPENAI_API_KEY, for $OPENAI_BASE_URL or OpenAI"
    )
    add.add_argument("--insecure", action="store_true", help="accept any TLS certificate")
    add.add_argument("--ready-check-timeout-sec", type=_amount, default=0, metavar="S", help="wait for each to start")
    add.add_argument(
        "--timeout", type=_rate, default=600.0, metavar="S", help="the silence that fails a request (default: 600)"
    )


def _add_data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    names = (*SHAPES, *FILE_FORMS)
    add("--dataset-name", choices=names, metavar="NAME", help=f"{', '.join(names)} (default: intent, or by the file)")
    add("--dataset-path", type=at_home, metavar="FILE", help="ShareGPT, JSONL, CSV, or a prompt on each line")
    add("--dataset-column", metavar="NAME", help="the column or field that holds the prompt")
    add("--system-prompt", type=at_home, metavar="FILE", help="text to put before every prompt")
    add("--tokenizer", metavar="PATH", help="measures ShareGPT's turns, and replies that come without counts")
    add("--num-prompts", type=_positive, default=100, metavar="N", help="for each level (default: %(default)s)")
    add("--no-oversample", action="store_true", help="do not repeat the prompts of a file that has too few")
    add("--disable-shuffle", action="store_true", help="take a file's rows in their order")
    add("--output-len", type=_positive, metavar="N", help="most tokens in each answer")
    add("--sharegpt-output-len", type=_positive, metavar="N", help="the same, for a file only")
    add("--custom-output-len", type=_length, metavar="N", help="the same, for a file that is not ShareGPT")
    add("--random-input-len", type=_positive, metavar="N", help="of a random prompt (default: 1024; 128 to embed)")
    add("--input-len", type=_positive, metavar="N", help="the same as --random-input-len")
    add("--random-output-len", type=_positive, metavar="N", help="tokens in its answer (default: 128)")
    add("--random-prefix-len", type=_count, metavar="N", help="shared, and added to the input (default: 0)")
    add("--random-batch-size", type=_positive, default=1, metavar="N", help="texts to embed or score in each request")
    add("--random-range-ratio", type=_ratio, metavar="R", help="how far lengths vary (default: 0)")
    for name, default in {"prefix-len": 256, "suffix-len": 256, "num-prefixes": 10, "output-len": 128}.items():
        add(
            f"--prefix-repetition-{name}",
            type=_count if name == "prefix-len" else _positive,
            default=default,
            metavar="N",
            help="default: %(default)s",
        )
    add("--seed", type=int, default=0, metavar="N", help="for prompts and arrival times (default: %(default)s)")


def _add_load_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("load").add_argument
    add("--max-concurrency", type=_list(_positive), metavar="N,...", help="a level for each (default: no limit)")
    add("--request-rate", type=_list(_rate), metavar="R,...", help="requests a second (default: inf)")
    add("--burstiness", type=_rate, default=1.0, metavar="B", help="1 is Poisson, less is burstier, inf is even")
    add("--num-warmups", type=_count, default=0, metavar="N", help="untimed requests before each level (default: 0)")
    add("--keep-cache", action="store_true", help="send prompts unchanged, so that a level warms the next one's cache")
    add("--ignore-eos", action="store_true", help="always generate the full length, as the built-in shapes do")


def _add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=_amount, metavar="T", help="default: 0, or the server's with one of the next three")
    add("--top-p", type=_amount, metavar="P", help="sent with each request")
    add("--top-k", type=int, metavar="N", help="likewise")
    add("--min-p", type=_amount, metavar="P", help="likewise")
    for name in ("frequency", "presence", "repetition"):
        add(f"--{name}-penalty", type=_number, metavar="X", help="likewise")
    add("--logprobs", type=_count, metavar="N", help="alternatives to return with each token")
    add("--extra-body", type=_object, default={}, metavar="JSON", help="more fields for each request")


def _add_result_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("results").add_argument
    add(
        "--percentile-metrics",
        type=_list(_latency),
        default=LATENCIES[:3],
        metavar="NAME,...",
        help="of ttft, tpot, itl and e2el (default: the first three)",
    )
    add("--metric-percentiles", type=_list(_percentile), default=[99], metavar="P,...", help="default: 99")
    add("--goodput", nargs="+", type=_limit, default=[], metavar="NAME:MS", help="limits on ttft, tpot and e2el")
    add("--no-findings", action="store_true", help="only measure")
    add("--report", type=at_home, metavar="FILE.html", help="write a page with the plot and the findings")
    add("--plot", type=at_home, metavar="FILE.svg", help="write the plot alone")
    add("--save-result", action="store_true", help="write JSON: an object, or for several levels a list")
    add("--save-detailed", action="store_true", help="the same, with each request's times and text")
    add("--append-result", action="store_true", help="add a line of JSON for each level to the file")
    add("--overwrite", action="store_true", help="replace files that exist, unless they are inputs")
    add("--disable-tqdm", action="store_true", help="show no progress bar")
    add("--result-dir", type=at_home, default=Path(), metavar="DIR", help="where the JSON goes (default: here)")
    add("--result-filename", type=at_home, metavar="NAME", help="its name; implies --save-result")
    add("--metadata", nargs="*", action="extend", type=_pair, default=[], metavar="KEY=VALUE", help="added to the JSON")


def _checked(convert: Callable[[str], T], is_valid: Callable[[T], object], wanted: str) -> Callable[[str], T]:
    def parse(text: str) -> T:
        with suppress(ValueError):
            value = convert(text)
            if is_valid(value):
                return value
        raise argparse.ArgumentTypeError(f"{text[:80]!r} is not {wanted}")

    return parse


def _list(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [parse(part.strip()) for part in text.split(",")]


def _named_number(text: str) -> tuple[str, float]:
    name, number = text.split(":")
    return name, float(number)


_positive = _checked(int, lambda value: value > 0, "a whole number above 0")
_count = _checked(int, lambda value: value >= 0, "a whole number")
_length = _checked(int, lambda value: value > 0 or value == -1, "a whole number above 0, or -1 for the file's own")
_number = _checked(float, math.isfinite, "a number")
_rate = _checked(float, lambda value: value > 0, "a number above 0")
_amount = _checked(float, lambda value: 0 <= value < math.inf, "a number of at least 0")
_ratio = _checked(float, lambda value: 0 <= value <= 1, "between 0 and 1")
_percentile = _checked(float, lambda value: 0 <= value <= 100, "between 0 and 100")
_latency = _checked(str, LATENCIES.__contains__, f"one of {', '.join(LATENCIES)}")
_object = _checked(json_or_text, lambda value: isinstance(value, dict), "a JSON object")
_pair = _checked(lambda text: text.split("=", 1), lambda pair: len(pair) == 2 and pair[0], "KEY=VALUE")
_limit = _checked(_named_number, lambda pair: pair[0] in ("ttft", "tpot", "e2el") and pair[1] >= 0, "like ttft:500")
