import json
from types import SimpleNamespace

import pytest

from headrace.cli.main import main


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    """Runs `headrace bench` against a URL. Gives its status, what it printed, and its JSON."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(url, flags="", *more):
        result = tmp_path / "result.json"
        result.unlink(missing_ok=True)
        status = main(["bench", "--base-url", url, *flags.split(), *map(str, more), "--result-filename", str(result)])
        out, err = capsys.readouterr()
        figures = json.loads(result.read_text()) if result.exists() else None
        return SimpleNamespace(status=status, out=out, err=err, words=" ".join(out.split()), figures=figures)

    return run
