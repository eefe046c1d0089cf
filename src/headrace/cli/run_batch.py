"""Answer a file of requests in OpenAI's batch format."""

import argparse
import asyncio
import logging
import sys
from contextlib import closing
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from headrace.batch.journal import Journal
from headrace.batch.lines import Lines
from headrace.batch.run import run_batch
from headrace.checkpoints.adapters.files import find_adapter
from headrace.cli.flags.model import add_model_flags
from headrace.cli.result_files import check_outputs, naming, prepare_folder
from headrace.cli.serve.flags import add_model_names_flag
from headrace.cli.serve.models import Wishes
from headrace.errors import ConfigError
from headrace.progress import progress_bar
from headrace.registry import Loader, Model, Registry
from headrace.registry.model import Adapter
from headrace.settings.foreign import pass_over
from headrace.settings.vllm_settings import VLLM_FLAGS
from headrace.text_files import at_home

logger = logging.getLogger(__name__)

# A run goes on only with the same. Others, such as those of memory, may have to change after a failure.
_DECIDING_SETTINGS = (
    "model",
    "revision",
    "tokenizer",
    "load_format",
    "runner",
    "convert",
    "pooler_config",
    "dtype",
    "quantization",
    "seed",
    "generation_config",
    "override_generation_config",
    "default_chat_template_kwargs",
    "tool_call_parser",
    "reasoning_parser",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_batch_flags(parser)
    add_model_names_flag(parser)
    add_model_flags(parser, several=True)
    parser.usage = "%(prog)s MODEL -i FILE -o FILE [FLAG ...]"


def _add_batch_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("batch").add_argument
    add("--input-file", "-i", type=_file, required=True, metavar="FILE", help="a request on each line")
    add("--output-file", "-o", type=_file, required=True, metavar="FILE", help="a result on each line, in their order")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    add("--max-inflight", type=int, metavar="N", help="requests at a time (default: twice --max-num-seqs)")


def run(args: argparse.Namespace) -> None:
    pass_over(VLLM_FLAGS, args.foreign)  # `Wishes` would take those that `serve` honours, and nothing would read them
    output = _checked_output(args)
    models = Wishes(args.argv, _add_batch_flags).models()
    if not models:
        raise ConfigError("name a model, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    with closing(Lines(args.input_file)) as lines:
        with naming(output):
            journal = Journal(output, _job(lines, models), may_discard=args.overwrite)
        with closing(journal), naming(output):
            if len(journal):
                logger.info("Going on after %d of %d requests", len(journal), len(lines))
            asyncio.run(_answer_all(args, models, lines, journal))
            failures = journal.finish()
    logger.info("Wrote %s: %d of %d requests failed", output, failures, len(lines))


async def _answer_all(args: argparse.Namespace, models: list[Model], lines: Lines, journal: Journal) -> None:
    config = models[0].slot.config
    in_flight = args.max_inflight or 2 * config.max_num_seqs
    for model in models:  # nobody is waiting, so nothing is refused
        model.slot.config = replace(
            model.slot.config, max_num_queued_reqs=sys.maxsize, max_num_queued_tokens=sys.maxsize, max_ttft=None
        )
    with closing(Loader()) as loader:
        registry = Registry(models, loader)
        await registry.start()
        with progress_bar("Answering", shown=sys.stderr.isatty()) as progress:
            await run_batch(registry, lines, journal, in_flight, config.seed or 0, progress)


def _checked_output(args: argparse.Namespace) -> Path:
    output: Path = args.output_file
    if args.max_inflight is not None and args.max_inflight < 1:
        raise ConfigError(f"--max-inflight must be at least 1, not {args.max_inflight}")
    may_exist = ["--output-file"] if args.overwrite else []
    check_outputs({"--output-file": output}, {"--input-file": args.input_file}, may_exist)
    if output.exists() and not output.is_file():
        raise ConfigError(f"--output-file: {output} must be a plain file, since the progress is kept beside it")
    prepare_folder(output)
    return output.resolve()


def _job(lines: Lines, models: list[Model]) -> str:
    settings = [
        [*model.names, model.slot.chat_template, *(getattr(model.slot.config, name) for name in _DECIDING_SETTINGS)]
        for model in models
    ]
    adapters = [_adapter_digest(model) for model in models]
    return sha256(ascii((lines.digest, settings, adapters)).encode()).hexdigest()


def _adapter_digest(model: Model) -> str | None:
    config = model.slot.config
    if not isinstance(model.attachment, Adapter):
        return None
    return find_adapter(model.attachment.source, config.download_dir, config.hf_token).digest


def _file(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError("URLs are not supported: name a file on this machine")
    return at_home(text)
