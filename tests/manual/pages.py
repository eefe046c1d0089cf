"""The manual's pages, and the commands, programs and files that they show."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

FENCE = re.compile(r"^ *```(?P<language>\w*) ?(?P<file>\S*)\n(?P<text>.*?)^ *```$", re.DOTALL | re.MULTILINE)
# A command goes on past the end of a line after a backslash, within quotes, and through a here-document.
_COMMAND = re.compile(r"""^ *(?P<command>\S(?:<<END\n.*?\nEND|\\\n|'[^']*'|"[^"]*"|(?! \#)[^\n])*)""", re.S | re.M)


class Example(NamedTuple):
    kind: str  # "sh" for one command, "python" for a program, or "file"
    text: str
    file: str = ""


def name_of(page):
    return str(page.relative_to(ROOT))


def examples(page):
    """In the order of reading."""
    for block in FENCE.finditer(page.read_text()):
        if block["file"]:
            yield Example("file", block["text"], block["file"])
        elif block["language"] == "python":
            yield Example("python", block["text"])
        elif block["language"] == "sh":
            yield from (Example("sh", found["command"].strip()) for found in _COMMAND.finditer(block["text"]))


def commands():
    return [example.text for page in PAGES for example in examples(page) if example.kind == "sh"]
