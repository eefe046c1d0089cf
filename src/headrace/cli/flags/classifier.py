"""The flags that `classify` and `serve --classifier` share."""

import argparse
import math
from collections.abc import Callable


def add_classifier_flags(add: Callable[..., object]) -> None:
    add("--encoder", metavar="MODEL", help="the embedding model (default: by the examples' language)")
    add("--min-confidence", type=share, default=0.0, metavar="P", help="give no label below this (default: 0)")
    add("--text-column", action="append", metavar="NAME", help="the column of texts; repeat it if files differ")
    add("--label-column", action="append", metavar="NAME", help="the column of labels; likewise")
    add("--encoding", metavar="NAME", help="of files that are not in Unicode, such as gbk or cp1252")


def share(text: str) -> float:
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")
    return value
