"""The chat templates of published models, of which the trl package holds copies."""

from importlib.metadata import files

_FILES = {
    path.stem: path
    for path in files("trl")
    if path.suffix == ".jinja" and path.parent.name == "chat_templates" and not path.stem.endswith("_training")
}
NAMES = sorted(_FILES)


def real_template(name):
    return _FILES[name].read_text(encoding="utf-8")
