"""The chat templates of published models, of which the trl package holds copies."""

import sys
from importlib.metadata import files

import pytest

if sys.version_info < (3, 11):
    pytest.skip("trl needs Python 3.11", allow_module_level=True)

_FILES = {
    path.stem: path
    for path in files("trl")
    if path.suffix == ".jinja" and path.parent.name == "chat_templates" and not path.stem.endswith("_training")
}
NAMES = sorted(_FILES)


def real_template(name):
    return _FILES[name].read_text(encoding="utf-8")
