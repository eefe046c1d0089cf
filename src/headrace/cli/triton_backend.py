"""Write a back end for Triton Inference Server."""

import argparse
from pathlib import Path

from headrace.errors import ConfigError

_SOURCE = b'''\
"""headrace as a Python-based back end of Triton. The package must be installed for Triton's Python."""

from headrace.protocols.triton.backend.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="such as /opt/tritonserver/backends/vllm")


def run(args: argparse.Namespace) -> None:
    file = args.folder / "model.py"
    try:
        if file.exists() and file.read_bytes() != _SOURCE:
            raise ConfigError(f"{file} is another back end: move it away first")
        args.folder.mkdir(parents=True, exist_ok=True)
        file.write_bytes(_SOURCE)
    except OSError as error:
        raise ConfigError(f"cannot write {file}: {error.strerror}") from None
    print(f'Wrote {file}. It runs the models whose config.pbtxt says backend: "{args.folder.resolve().name}".')
