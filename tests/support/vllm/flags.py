"""The names of vLLM's real flags."""

import re
from pathlib import Path
from typing import NamedTuple


class Flag(NamedTuple):
    names: list[str]
    since: str
    count: str


def real_flags(command):
    text = Path(__file__).with_name(f"{command}_flags.txt").read_text()
    sections = re.findall(r"^\[(\S+) (\S)\]\n([^[]+)", text, re.MULTILINE)
    return [Flag(word.split(","), since, count) for since, count, words in sections for word in words.split()]


def shortenings(flags):
    """Each with its flag, as argparse finds them among `flags`."""
    spellings = {name: flag.names[0] for flag in flags for name in flag.names if name.startswith("--")}
    opposites = [f"--no-{name[2:]}" for name in spellings if name.startswith("--enable-")]
    spellings |= {name: name for name in opposites}
    spellings["--help"] = "--help"
    meanings = {}
    for spelling, name in spellings.items():
        for length in range(3, len(spelling)):
            meanings.setdefault(spelling[:length], set()).add(name)
    return {short: names.pop() for short, names in meanings.items() if len(names) == 1 and short not in spellings}
