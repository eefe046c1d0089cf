"""What can be held against the code without running a model."""

import re
import shlex
from functools import cache

import pytest

from headrace.cli.main import _COMMANDS, parse_arguments
from tests.manual.not_run import NOT_RUN
from tests.manual.pages import FENCE, PAGES, ROOT, commands, name_of
from tools.manual_tables import PLACE, TABLES, refreshed

SOURCE_FOLDERS = ("benchmarks", "csrc", "deploy", "examples", "src", "tests", "tools")
LINK = re.compile(r"\]\((?!https?:)(?P<file>[^)#]*)#?(?P<anchor>[^)]*)\)")
PATH = re.compile(
    r"(?<![\w/.~-])(?:[a-z_0-9]+/)+[a-z_0-9]+\.(?:py|h|cpp|sh)\b|(?<![\w/])(?:tests|csrc)(?:/\w+)+(?:\.\w+)?"
)
MODULE = re.compile(r"python -m ((?:benchmarks|tests|tools)(?:\.\w+)+)")

every_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


@cache
def source_paths():
    return [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*") if "__pycache__" not in path.parts]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_the_generated_tables_are_fresh(page):
    assert page.read_text() == refreshed(page.read_text()), "run `python -m tools.manual_tables`"


def test_each_generated_table_stands_once():
    placed = [place["name"] for page in PAGES for place in PLACE.finditer(page.read_text())]
    assert sorted(placed) == sorted(TABLES)


@pytest.mark.parametrize("command", _COMMANDS)
def test_the_tables_have_every_flag_of_the_help(command, capsys):
    with pytest.raises(SystemExit):
        parse_arguments([command, "--help"])
    offered = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    listed = set(re.findall(r"^\| `(--[\w-]+)", (ROOT / "docs/cli.md").read_text(), re.MULTILINE))
    assert offered - listed == set()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    def is_broken(link):
        target = page.parent / link["file"] if link["file"] else page
        return not target.exists() or (link["anchor"] and link["anchor"] not in anchors(target))

    assert [link[0] for link in LINK.finditer(page.read_text()) if is_broken(link)] == []


def test_the_index_has_every_page():
    index = ROOT / "docs/README.md"
    linked = {link["file"] for link in LINK.finditer(index.read_text())}
    assert {page.name for page in PAGES} - linked == {index.name}


@every_page
def test_the_source_files_that_a_page_names_exist(page):
    text = page.read_text()
    known = [str(path) for path in source_paths()]
    modules = [module.replace(".", "/") for module in MODULE.findall(text)]

    def exists(name):
        return any(path.endswith((f"/{name}", f"/{name}.py", f"/{name}.h")) for path in known)

    assert [name for name in PATH.findall(text) + modules if not exists(name)] == []


def test_the_pages_that_the_source_names_exist():
    texts = [path.read_text() for path in source_paths() if path.suffix in (".py", ".h", ".cpp", ".yaml", ".service")]
    named = {name for text in texts for name in re.findall(r"\bdocs/[\w-]+\.md", text)}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_headrace_command_has_flags_that_exist():
    """Those too that cannot run here. A flag that does not exist ends the parser."""
    lines = [shlex.split(command) for command in commands() if re.match(r"(\w+=\S+ )*headrace ", command)]
    assert len(lines) > 20
    for words in lines:
        arguments = [word for word in words[words.index("headrace") + 1 :] if word != "\n"]
        if "--config" not in arguments:  # which would be read
            parse_arguments(arguments)


def test_whatever_is_said_not_to_run_is_still_in_the_manual():
    starts = [start for group in NOT_RUN.values() for start in group]
    assert [start for start in starts if not any(command.startswith(start) for command in commands())] == []
