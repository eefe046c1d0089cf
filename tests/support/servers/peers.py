"""Real programs whose requirements clash with ours, each in an environment of its own under build/peers.

Tests make an environment on first use.
`python -m tests.support.servers.peers` makes Triton's and FastChat's ahead of time.
"""

import fcntl
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

PEERS = Path(__file__).parents[3] / "build" / "peers"


def triton_environment():
    """Triton's stub needs NumPy 1. Everything else, headrace included, comes from our own environment."""
    return _environment("triton", ["nvidia-pytriton==0.7.0", "numpy==1.26.4"], shares_ours=True)


def fastchat_environment():
    """Only what the controller and the gateway import; they were written for pydantic 1."""
    needs = ["aiohttp", "fastapi==0.110.3", "httpx", "numpy", "pydantic<2", "requests", "shortuuid", "tiktoken"]
    return _environment("fastchat", ["fschat==0.2.36"], [*needs, "uvicorn"])


def lm_eval_environment():
    """Its own back end takes PyTorch and transformers from our environment."""
    return _environment("lm-eval", ["accelerate"], ["lm-eval[api]==0.4.13"], shares_ours=True)


def ollama_program():
    """The machine's own, or else conda-forge's."""
    program = Path(shutil.which("ollama") or PEERS / "ollama/bin/ollama")
    if not program.exists():
        create = ["micromamba", "create", "--yes", "--quiet", "-p", PEERS / "ollama", "-c", "conda-forge"]
        subprocess.run([*create, "ollama=*=cpu*"], check=True)
    return program


def site_packages(environment):
    return Path(sysconfig.get_path("purelib", vars={"base": environment}))


def _environment(name, alone, with_dependencies=(), shares_ours=False):
    folder = PEERS / name
    recipe = repr((alone, with_dependencies, sys.prefix, sys.version))
    PEERS.mkdir(parents=True, exist_ok=True)
    with (PEERS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        made = folder / "recipe"  # written last, so an interrupted attempt starts again
        if made.exists() and made.read_text() == recipe:
            return folder
        shutil.rmtree(folder, ignore_errors=True)
        venv.create(folder, symlinks=True)
        install = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet", "--no-compile"]
        subprocess.run([*install, "--no-deps", *alone], check=True)
        if with_dependencies:
            subprocess.run([*install, *with_dependencies], check=True)
        if shares_ours:
            ours = sysconfig.get_path("purelib")
            (site_packages(folder) / "ours.pth").write_text(f"import site; site.addsitedir({ours!r})\n")
        made.write_text(recipe)
    return folder


if __name__ == "__main__":
    print(triton_environment(), fastchat_environment(), sep="\n")
