"""What `headrace classify` does. All that can be wrong with the files shows before a model is loaded."""

import argparse
import logging
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from headrace.cli import result_files
from headrace.cli.classify.rows import Job
from headrace.errors import ConfigError
from headrace.learning.assessment import Assessment
from headrace.learning.classifier import FALLBACK_BELOW, Classifier
from headrace.learning.examples import Examples, gather
from headrace.learning.files import Reading, described_labels, read_examples, read_labels, split_labels
from headrace.learning.report import report
from headrace.tables.table import FORMS_BY_SUFFIX, Form, locate

logger = logging.getLogger(__name__)

_ENGINE_FLAGS = ("threads", "backend", "device", "quantization", "download_dir")
_UNWRITTEN_SUFFIXES = (".xls", ".xlsm", ".ods", ".parquet", ".json")


def classify(args: argparse.Namespace) -> None:
    _check_flags(args)
    outputs = {flag: path for flag, path in (("--output", args.output), ("--report", args.report)) if path}
    result_files.check_outputs(outputs, _inputs(args), may_exist=outputs if args.overwrite else ())
    reading = Reading(args.text_column or (), args.label_column or (), args.encoding)
    examples = _read_examples(args, reading)
    job = Job(args.messages, reading, _named_form(args), has_fallback=bool(args.fallback)) if args.messages else None
    reading.check_named()
    for path in outputs.values():
        result_files.prepare_folder(path)

    with _classifier(args, examples) as classifier:
        assessment = Assessment(
            examples,
            classifier.encoder,
            classifier.is_calibrated,
            classifier.suspects(),
            args.precision,
            has_fallback=bool(args.fallback),
        )
        if job:
            writing = result_files.writing(args.output, args.overwrite) if args.output else None
            with writing or nullcontext(sys.stdout.buffer) as file:
                job.run(classifier, file, assessment, to_file=bool(args.output))
            sys.stdout.flush()
        assessment.evaluation = assessment.evaluation or classifier.cross_validate()
    for line in assessment.lines():
        logger.info(line)
    if args.report:
        result_files.write(args.report, report(assessment), args.overwrite)


def _check_flags(args: argparse.Namespace) -> None:
    if str(args.output) == "-":
        args.output = None
    if not args.examples and not args.labels:
        raise ConfigError("give --examples FILE, or --labels")
    if not args.messages and (args.output or not args.examples):
        raise ConfigError("name the file of MESSAGES to classify, before the flags")
    if args.fallback_below is not None and not args.fallback:
        raise ConfigError("--fallback-below needs --fallback MODEL")
    if args.format == "xlsx" and not args.output and sys.stdout.isatty():
        raise ConfigError("--format xlsx needs --output FILE")


def _inputs(args: argparse.Namespace) -> dict[str, Path]:
    named = {"MESSAGES": args.messages, "--examples": args.examples, "--labels": _labels_file(args)}
    return {flag: locate(name)[0] for flag, name in named.items() if name}


def _named_form(args: argparse.Namespace) -> Form | None:
    suffix = args.output.suffix.lower() if args.output else ""
    if suffix in _UNWRITTEN_SUFFIXES and not args.format:
        raise ConfigError(f"--output: {suffix} files are not written: name a .csv, .tsv, .xlsx or .jsonl file")
    return args.format or FORMS_BY_SUFFIX.get(suffix)


def _read_examples(args: argparse.Namespace, reading: Reading) -> Examples:
    described = _read_labels(args, reading)
    return read_examples(args.examples, reading, described) if args.examples else gather([], described, "--labels")


def _labels_file(args: argparse.Namespace) -> str | None:
    if len(args.labels or ()) != 1:
        return None
    name: str = args.labels[0]
    path, _ = locate(name)
    return name if os.path.lexists(path) or path.suffix.lower() in (".txt", *FORMS_BY_SUFFIX) else None


def _read_labels(args: argparse.Namespace, reading: Reading) -> dict[str, str]:
    """A lone value is a file or a list."""
    if name := _labels_file(args):
        return read_labels(name, reading)
    entries: list[str] = args.labels or []
    return described_labels(split_labels(entries[0]) if len(entries) == 1 else entries)


def _classifier(args: argparse.Namespace, examples: Examples) -> Classifier:
    return Classifier(
        examples,
        encoder=args.encoder,
        min_confidence=args.min_confidence,
        fallback=args.fallback,
        fallback_below=FALLBACK_BELOW if args.fallback_below is None else args.fallback_below,
        **{name: getattr(args, name) for name in _ENGINE_FLAGS},
    )
