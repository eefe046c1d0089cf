import os
import subprocess

import numpy as np

from headrace.cli.main import main
from tests.support.servers.server import HEADRACE


def test_it_has_versions_limits_and_gpus_and_no_secret(tmp_path, monkeypatch, capsys):
    program = tmp_path / "nvidia-smi"
    program.write_text('#!/bin/sh\n[ "$1" = topo ] && printf "\\033[4mGPU0\\033[0m NV18" || echo "0, Test GPU"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    for name in ("HF_TOKEN", "OPENAI_API_KEY", "HEADRACE_API_KEY", "CUDA_PASSWORD", "HTTPS_PROXY"):
        monkeypatch.setenv(name, "s3cret")
    assert main(["collect-env"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    for fact in (f"numpy: {np.__version__}", "portable", "Usable cores", "Test GPU", "GPU0 NV18", "DEVICES: 2,3"):
        assert fact in said
    assert "s3cret" not in said


def test_a_reader_that_leaves_early_gets_no_traceback():
    with subprocess.Popen([*HEADRACE, "collect-env"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
