"""public_surface.txt records what the manual shows of the package's names, the command line and the routes.

After a change to either that is meant, run `python -m tests.test_public_surface` and read the diff. A line that the
product has lost breaks someone, and needs its step in CHANGELOG.md.
"""

import tempfile
from pathlib import Path

from tests.compatibility.surface import Manual, as_text, surface
from tests.support.servers.server import ROOT

RECORD = Path(__file__).with_name("public_surface.txt")


def shown_today(scratch):
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    return as_text(surface(Manual(page.read_text() for page in pages), scratch))


def test_the_public_surface_is_as_recorded(tmp_path):
    assert shown_today(tmp_path).splitlines() == RECORD.read_text().splitlines(), __doc__


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        RECORD.write_text(shown_today(Path(folder)))
