"""From the flags of `headrace bench` to what it sends, where, and how hard."""

import logging
import math
import os
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from itertools import product

from headrace.bench.clients.address import base_url, request_headers
from headrace.bench.clients.client import Target
from headrace.bench.clients.connect import POOLING_BACKENDS
from headrace.bench.data.files import read_rows
from headrace.bench.data.selection import select
from headrace.bench.data.shapes import chat_jobs, intent_jobs
from headrace.bench.data.synthetic import prefix_repetition_jobs, random_jobs
from headrace.bench.data.tokens import CountTokens, TokenCounter, estimate_tokens, token_counter
from headrace.bench.job import BenchError, Job, in_batches
from headrace.bench.traffic import Load
from headrace.cli.bench.flags import FILE_FORMS, SAMPLING, SHAPES
from headrace.cli.flags.files import read_text
from headrace.printable import printable

logger = logging.getLogger(__name__)

_INTENT_LEVELS = (5, 10, 20, 30, 40, 50)
_ENCODER_INPUT_LEN = 128  # most encoders take no more than 256 or 512 tokens


def dataset_name(args: Namespace) -> str:
    lengths = (
        args.input_len,
        args.random_input_len,
        args.random_output_len,
        args.random_prefix_len,
        args.random_range_ratio,
    )
    shape = "intent" if all(value is None for value in lengths) and not _pools(args) else "random"
    name: str = args.dataset_name or ("custom" if args.dataset_path else shape)
    if (name in FILE_FORMS) != bool(args.dataset_path):
        raise BenchError(f"--dataset-name {name} {'takes no' if args.dataset_path else 'needs a'} --dataset-path")
    return name


def tokenizer_name(args: Namespace) -> str | None:
    """As in vLLM it defaults to the model, if that is a path or a name on the hub."""
    name: str | None = args.tokenizer
    models = set(args.model or ())
    if name is None and len(models) == 1:
        (model,) = models
        if "/" in model or os.path.exists(model):  # noqa: PTH110 (pathlib raises on names that cannot be paths)
            name = model
    return name


def jobs(args: Namespace, tokenizer: TokenCounter | None) -> list[Job]:
    system = read_text(args.system_prompt, "--system-prompt").strip() if args.system_prompt else ""
    made = _from_file(args, tokenizer) if args.dataset_path else _from_shape(args)
    made = [replace(job.under(system), max_tokens=args.output_len or job.max_tokens) for job in made]
    return in_batches(made, args.random_batch_size) if _pools(args) else made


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
        values = values or [""]
        return values * len(urls) if len(values) == 1 else values

    backends = each("--backend", args.backend)
    endpoints = each("--endpoint", args.endpoint)
    labels = each("--label", args.label)
    models = each("--model", args.served_model_name or args.model)
    keys = each("--api-key", args.api_key)
    made: list[Target] = []
    for url, backend, endpoint, label, model, key in zip(urls, backends, endpoints, labels, models, keys, strict=True):
        label = printable(label or url.partition("://")[2])
        if any(label == other.label for other in made):
            label += f" ({len(made) + 1})"
        if args.insecure and backend == "triton-grpc":
            raise BenchError("--insecure is not supported with triton-grpc: gRPC always checks the certificate")
        target = Target(
            url,
            backend=backend or _default_backend(args, endpoint),
            model=model,
            label=label,
            endpoint=endpoint and f"/{endpoint.lstrip('/')}",
            headers=request_headers(url, key, args.header),
            sampling=_sampling(args),
            extra_body=args.extra_body,
            timeout=args.timeout,
            insecure=args.insecure,
        )
        made.append(target)
    return made


def _pools(args: Namespace) -> bool:
    """Whether the requests are for vectors or scores."""
    kinds = {backend in POOLING_BACKENDS for backend in args.backend or ()}
    if len(kinds) > 1:
        raise BenchError("--backend names some that generate and some that do not, whose loads cannot be compared")
    return True in kinds


def _sampling(args: Namespace) -> dict[str, float]:
    """Greedy, as `benchmark_serving.py` is, unless a flag says how to sample."""
    sampling = {name: getattr(args, name) for name in SAMPLING if getattr(args, name) is not None}
    if not sampling.keys() & {"temperature", "top_p", "top_k", "min_p"}:
        sampling["temperature"] = 0
    if args.ignore_eos or dataset_name(args) in SHAPES:
        sampling["ignore_eos"] = True
    return sampling


def _default_backend(args: Namespace, endpoint: str) -> str:
    chat = endpoint.endswith("chat/completions") if endpoint else dataset_name(args) in ("intent", "chat")
    return "openai-chat" if chat else "openai"


def _from_file(args: Namespace, tokenizer: TokenCounter | None) -> list[Job]:
    rows = read_rows(args.dataset_path, dataset_name(args), args.dataset_column)
    output_len = args.output_len or args.sharegpt_output_len
    count_tokens: CountTokens = estimate_tokens
    if any(row.answers for row in rows):
        count_tokens = _turn_counter(args, tokenizer)
    elif not output_len and args.custom_output_len != -1:
        output_len = args.custom_output_len
    seed = None if args.disable_shuffle else args.seed
    return select(rows, args.num_prompts, seed, count_tokens, output_len, not args.no_oversample)


def _turn_counter(args: Namespace, tokenizer: TokenCounter | None) -> CountTokens:
    name = tokenizer_name(args)
    if tokenizer is None and name:
        with suppress(BenchError):  # a server may call its model anything
            tokenizer = token_counter(name)
    if tokenizer:
        return tokenizer.with_special_tokens
    logger.warning("Without --tokenizer, the lengths of the file's turns are estimated from their characters.")
    return estimate_tokens


def _from_shape(args: Namespace) -> list[Job]:
    name = dataset_name(args)
    count = args.num_prompts
    seed = args.seed
    if name == "random":
        ratio = args.random_range_ratio or 0
        return random_jobs(
            count,
            seed,
            input_len=args.input_len or args.random_input_len or (_ENCODER_INPUT_LEN if _pools(args) else 1024),
            output_len=args.random_output_len or 128,
            prefix_len=args.random_prefix_len or 0,
            ratio=0 if ratio == 1 else ratio,  # 1 is how the old script says "exactly", and the new one refuses it
        )
    if name == "prefix_repetition":
        parts = ("prefix_len", "suffix_len", "num_prefixes", "output_len")
        return prefix_repetition_jobs(count, seed, *(getattr(args, f"prefix_repetition_{part}") for part in parts))
    return (intent_jobs if name == "intent" else chat_jobs)(count, seed)
