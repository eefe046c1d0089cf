"""Label the rows of a file, from labelled examples. The modules that do it are imported late, so that help is quick."""

import argparse

from headrace.cli.flags.classifier import add_classifier_flags, share
from headrace.text_files import at_home

_LABELS_HELP = "a file of labels, or their names, each perhaps as 'NAME: DESCRIPTION'"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MESSAGES] --examples FILE [FLAG ...]"
    parser.epilog = "A file is CSV, TSV, XLSX or JSON Lines; BOOK.xlsx#SHEET names a sheet. See docs/classify.md."
    parser.add_argument("messages", nargs="?", metavar="MESSAGES", help="a file, or - (default: only cross-validate)")

    add = parser.add_argument_group("classifier").add_argument
    add("--examples", metavar="FILE", help="texts with their labels")
    add("--labels", nargs="+", action="extend", metavar="LABEL", help=_LABELS_HELP)
    add_classifier_flags(add)
    add("--fallback", metavar="MODEL", help="a chat model that chooses for unsure messages")
    add("--fallback-below", type=share, metavar="P", help="the confidence below which it is asked (default: 0.6)")

    add = parser.add_argument_group("results").add_argument
    add("--output", "-o", type=at_home, metavar="FILE", help="for the labelled rows (default: standard output)")
    add(
        "--format",
        choices=("csv", "tsv", "xlsx", "jsonl"),
        help="of those rows (default: by the name of --output, or as MESSAGES)",
    )
    add("--report", type=at_home, metavar="FILE", help="an HTML page about how good the classifier is")
    add(
        "--precision",
        type=share,
        default=0.95,
        metavar="P",
        help="report how much can be answered at this precision, and with which --min-confidence (default: 0.95)",
    )
    add("--overwrite", action="store_true", help="let --output and --report replace files, but never an input")

    add = parser.add_argument_group("engine").add_argument
    add(
        "--threads",
        type=int,
        metavar="N",
        help="for the kernels (default: the physical cores that this process may use)",
    )
    add("--backend", metavar="NAME", help="cpu or torch (default: auto)")
    add("--device", metavar="NAME", help="cpu, cuda or cuda:N (default: auto)")
    add("--quantization", "-q", metavar="NAME", help="'none' keeps weights exact (default on a CPU: int8)")
    add("--download-dir", metavar="DIR", help="where downloads go (default: the Hugging Face cache)")


def run(args: argparse.Namespace) -> None:
    from headrace.cli.classify.labelling import classify

    classify(args)
