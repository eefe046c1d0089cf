"""From the flags of `headrace bench` to what it sends, where, and how hard."""

import logging
import math
from argparse import Namespace
from dataclasses import replace
from itertools import product

from headrace.bench.clients.address import base_url, request_headers
from headrace.bench.clients.client import Target
from headrace.bench.data.files import read_rows
from headrace.bench.data.selection import select
from headrace.bench.data.shapes import chat_jobs, intent_jobs
from headrace.bench.data.synthetic import prefix_repetition_jobs, random_jobs
from headrace.bench.data.text import read_text
from headrace.bench.data.tokens import CountTokens, estimate_tokens
from headrace.bench.job import BenchError, Job
from headrace.bench.load import Load
from headrace.bench.printable import printable
from headrace.cli.bench_flags import FILE_FORMS, SHAPES

logger = logging.getLogger(__name__)

_INTENT_LEVELS = (5, 10, 20, 30, 40, 50)


def dataset_name(args: Namespace) -> str:
    lengths = (args.random_input_len, args.random_output_len, args.random_prefix_len, args.random_range_ratio)
    shape = "intent" if all(value is None for value in lengths) else "random"
    name: str = args.dataset_name or ("custom" if args.dataset_path else shape)
    if (name in FILE_FORMS) != bool(args.dataset_path):
        raise BenchError(f"--dataset-name {name} {'takes no' if args.dataset_path else 'needs a'} --dataset-path")
    return name


def jobs(args: Namespace, count_tokens: CountTokens) -> list[Job]:
    system = read_text(args.system_prompt).strip() if args.system_prompt else ""
    made = _from_file(args, count_tokens) if args.dataset_path else _from_shape(args)
    return [replace(job.under(system), max_tokens=args.output_len or job.max_tokens) for job in made]


def loads(args: Namespace) -> list[Load]:
    sweeps = dataset_name(args) == "intent" and not args.request_rate
    levels = args.max_concurrency or (_INTENT_LEVELS if sweeps else [None])
    return [Load(level, rate, args.burstiness) for level, rate in product(levels, args.request_rate or [math.inf])]


def targets(args: Namespace) -> list[Target]:
    host = f"[{args.host}]" if ":" in args.host else args.host
    urls = [base_url(url) for given in args.base_url or [f"{host}:{args.port}"] for url in given.split(",")]

    def each(flag: str, values: list[str] | None) -> list[str]:
        if values and len(values) not in (1, len(urls)):
            raise BenchError(f"{flag} has {len(values)} values for {len(urls)} servers: give one, or one for each")
        return (values or [""]) * (len(urls) // len(values or [""]))

    built_in = dataset_name(args) in SHAPES
    sampling: dict[str, float] = {"ignore_eos": True} if args.ignore_eos or built_in else {}
    if args.temperature is not None or built_in:
        sampling["temperature"] = args.temperature or 0
    headers = request_headers(args.api_key, args.header)

    columns = each("--backend", args.backend), each("--endpoint", args.endpoint), each("--label", args.label)
    models = each("--model", args.served_model_name or args.model)
    made: list[Target] = []
    for url, backend, endpoint, label, model in zip(urls, *columns, models, strict=True):
        label = printable(label or url.partition("://")[2])
        if any(label == other.label for other in made):
            label += f" ({len(made) + 1})"
        backend = backend or _default_backend(args, endpoint)
        path = endpoint and f"/{endpoint.lstrip('/')}"
        made.append(Target(url, backend, model, label, path, headers, sampling, args.extra_body, args.timeout))
    return made


def _default_backend(args: Namespace, endpoint: str) -> str:
    chat = endpoint.endswith("chat/completions") if endpoint else dataset_name(args) in ("intent", "chat")
    return "openai-chat" if chat else "openai"


def _from_file(args: Namespace, count_tokens: CountTokens) -> list[Job]:
    rows = read_rows(args.dataset_path, dataset_name(args), args.dataset_column)
    if count_tokens is estimate_tokens and any(row.answer for row in rows):
        logger.warning("Without --tokenizer, the lengths of the file's turns are estimated from their characters.")
    return select(rows, args.num_prompts, args.seed, count_tokens, args.output_len, not args.no_oversample)


def _from_shape(args: Namespace) -> list[Job]:
    name, count, seed = dataset_name(args), args.num_prompts, args.seed
    if name == "random":
        lengths = args.random_input_len or 1024, args.random_output_len or 128, args.random_prefix_len or 0
        return random_jobs(count, seed, *lengths, args.random_range_ratio or 0)
    if name == "prefix_repetition":
        parts = ("prefix_len", "suffix_len", "num_prefixes", "output_len")
        return prefix_repetition_jobs(count, seed, *(getattr(args, f"prefix_repetition_{part}") for part in parts))
    return (intent_jobs if name == "intent" else chat_jobs)(count, seed)
