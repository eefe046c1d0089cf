"""Those who race. Each starts afresh for a lap, and has the machine to itself.

A side's `settings` for a race are those worth trying, the one that is usually fastest first.
"""

import json
import os
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.race.races import Lap, Race
from benchmarks.serving import duration, run, serving
from headrace.backends.cpu.resources import usable_cores
from headrace.checkpoints.locate import locate
from tests.support.servers.peers import made_once
from tests.support.servers.server import HEADRACE

NO_TELEMETRY = {"CI": "true"}  # OpenVINO's
_SLOT_TOKENS = 1024  # llama.cpp's context for one request


@dataclass(frozen=True)
class Headrace:
    model: str
    name = "headrace"

    def settings(self, race: Race) -> list[str]:
        """The races ignore the end of an answer, so a small model loops, and drafts would flatter us."""
        return ["--no-speculation"]

    def lap(self, race: Race, settings: str) -> Lap:
        return _served_lap([*HEADRACE, "serve", self.model, *settings.split()], race)


@dataclass(frozen=True)
class LlamaCpp:
    program: Path
    model: Path
    name = "llama.cpp"

    def settings(self, race: Race) -> list[str]:
        """Each slot computes a shared prompt again, so `intent` is fastest with one."""
        best, other = (1, min(4, race.clients)) if race.name == "intent" else (race.clients, -(-race.clients // 4))
        settings = [_llama_cpp_flags(best, "on"), _llama_cpp_flags(best, "off"), _llama_cpp_flags(other, "on")]
        settings.append(f"{settings[0]} --no-repack")  # leaves AMX unused, whose kernels are slow on small batches
        return list(dict.fromkeys(settings))

    def command(self, settings: str) -> list[str | Path]:
        return [self.program, "--model", self.model, "--threads", str(usable_cores()), *settings.split()]

    def lap(self, race: Race, settings: str) -> Lap:
        return _served_lap(self.command(settings), race)


@dataclass(frozen=True)
class OpenVino:
    python: Path
    model: Path
    name = "OpenVINO GenAI"

    def settings(self, race: Race) -> list[str]:
        usual = "--step-tokens 512" + (" --prefix-caching" if race.name == "intent" else "")
        half_cache = f"{usual} --property KV_CACHE_PRECISION=f16"
        in_floats = f"{usual} --property INFERENCE_PRECISION_HINT=f32"
        best, second = (in_floats, half_cache) if race.clients == 1 else (half_cache, in_floats)
        return [best, second, usual, f"{usual} --step-tokens 2048"]

    def lap(self, race: Race, settings: str) -> Lap:
        command = [self.python, Path(__file__).with_name("openvino_lap.py"), self.model, *settings.split()]
        work = {"warm_up": race.warm_up, "jobs": race.jobs, "clients": race.clients}
        sent = json.dumps(work, default=asdict)
        return Lap(**json.loads(subprocess.check_output(command, input=sent, text=True, env=os.environ | NO_TELEMETRY)))


Side = Headrace | LlamaCpp | OpenVino


def as_gguf(model: str) -> Path:
    """In Q8_0, by llama.cpp's own converter."""

    def make(folder):
        from tests.support.models.gguf_models import convert_with_llama_cpp  # late, since it imports PyTorch

        folder.mkdir()
        convert_with_llama_cpp(locate(model), folder / "model.gguf", "--outtype=q8_0")

    return made_once(f"{Path(model).name}-q8_0", model, make) / "model.gguf"


def as_openvino(model: str, python: Path) -> Path:
    """With weights in int8, by OpenVINO's own exporter."""

    def make(folder):
        export = [python, "-m", "optimum.commands.optimum_cli", "export", "openvino", "--model", locate(model)]
        options = ["--task", "text-generation-with-past", "--weight-format", "int8"]
        subprocess.run([*export, *options, folder], check=True, env=os.environ | NO_TELEMETRY)

    return made_once(f"{Path(model).name}-openvino", model, make)


def _llama_cpp_flags(slots: int, flash_attention: str) -> str:
    """A cache of its own for each slot, and no copies of prompts that will not come again."""
    cache = f"--ctx-size {slots * _SLOT_TOKENS} --no-kv-unified --cache-ram 0"
    return f"--parallel {slots} {cache} --flash-attn {flash_attention}"


def _served_lap(command: list[str | Path], race: Race) -> Lap:
    with serving(command) as url:
        run(url, race.warm_up)
        outcomes = run(url, race.jobs, race.clients)
    tokens_in = [outcome.prompt_tokens for outcome in outcomes]
    return Lap(duration(outcomes), tokens_in, [outcome.output_tokens for outcome in outcomes])
