"""The test tools hold some libraries back, so the other tests can pass with versions that no user gets."""

import subprocess
import sys
import venv

import pytest

from tests.support.servers.server import REAL_MODEL, ROOT


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_a_plain_install_answers_without_pytorch_or_transformers(tmp_path):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    venv.create(tmp_path / "plain", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "plain/bin/python"]
    run(*pip, "install", "--quiet", ROOT, f"--config-settings=build-dir={tmp_path / 'build'}")
    installed = {line.partition("==")[0] for line in run(*pip, "freeze").splitlines()}
    assert "tokenizers" in installed and not installed & {"torch", "transformers"}
    (licences,) = tmp_path.glob("plain/lib/*/site-packages/headrace-*.dist-info/licenses")
    assert "Wenzel Jakob" in (licences / "nanobind/LICENSE").read_text()
    assert "MIT License" in (licences / "robin-map/LICENSE").read_text()
    chat = [tmp_path / "plain/bin/headrace", "chat", REAL_MODEL, "--temperature", "0", "--max-tokens", "20"]
    assert "Paris" in run(*chat, input="What is the capital of France?\n")
