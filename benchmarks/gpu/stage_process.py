"""Runs a stage in a process of its own: a fault on a GPU spoils its process, and only a signal ends a hang."""

import contextlib
import faulthandler
import json
import math
import multiprocessing
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pkgutil import resolve_name
from typing import TextIO

from benchmarks.gpu.setting import Row, Setting
from benchmarks.gpu.stages import Stage

_STACK_SECONDS = 1  # before its deadline, a stage says where it is
_EXIT_SECONDS = 2
_READ_BYTES = 1 << 16


class Log:
    def __init__(self, file: TextIO) -> None:
        self._files = (sys.stdout, file)

    def write(self, text: str) -> None:
        for file in self._files:
            file.write(text)
            file.flush()


@dataclass
class Outcome:
    status: str = "not run"  # or "passed", "failed", "timed out" or "interrupted"
    seconds: float = 0.0
    error: str | None = None
    figures: list[Row] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.status} ({self.seconds:.0f} s)" + (f": {self.error}" if self.error else "")


class StageRunner:
    def __init__(self, setting: Setting, log: Log) -> None:
        self.machine: Row = {}  # as the first stage that starts finds it
        self._setting = setting
        self._log = log
        # Stages are forked from a process that has made the slow imports. It must not touch a GPU, as transformers may.
        self._context = multiprocessing.get_context("forkserver")
        in_rehearsal = ["torch", "triton", "transformers.models.qwen2.modeling_qwen2", "benchmarks.gpu.kernel_cases"]
        self._context.set_forkserver_preload(setting.choose(["torch"], in_rehearsal))

    def run(self, stage: Stage, deadline: float, outcome: Outcome) -> None:
        """Fills in `outcome` as figures come, so that those before a failure are kept."""
        began = time.monotonic()
        messages, their_messages = self._context.Pipe(duplex=False)
        output, their_output = self._context.Pipe(duplex=False)
        arguments = (stage.function, self._setting, deadline, their_messages, their_output)
        process = self._context.Process(target=_run_stage, args=arguments)
        outcome.status = "interrupted"
        with their_messages, their_output:
            process.start()
        try:
            outcome.status = self._follow(messages, output, deadline, outcome)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any server that it started
            process.kill()
            process.join(_EXIT_SECONDS)
            outcome.seconds = round(time.monotonic() - began, 1)
        if outcome.status == "failed" and outcome.error is None:
            outcome.error = f"its process ended with status {process.exitcode}"

    def _follow(self, messages: Connection, output: Connection, deadline: float, outcome: Outcome) -> str:
        """Returns the status."""
        sources = [output, messages]
        while time.monotonic() < deadline:
            ready = wait(sources, deadline - time.monotonic())
            if output in ready:
                text = os.read(output.fileno(), _READ_BYTES)
                self._log.write(text.decode(errors="replace"))
                if not text:
                    sources.remove(output)
            elif messages in ready:
                try:
                    kind, content = json.loads(messages.recv_bytes())
                except EOFError:
                    return "failed"
                if kind == "end":
                    outcome.error = content or _failed_checks(outcome.figures)
                    return "failed" if outcome.error else "passed"
                if kind == "figures":
                    outcome.figures.append(content)
                    self._log.write(_line(content))
                elif not self.machine:
                    self.machine = content
                    self._log.write(_line(content))
        return "timed out"


def _failed_checks(figures: list[Row]) -> str | None:
    failed = [row["name"] for row in figures if row.get("passed") is False]
    return f"{len(failed)} checks failed, the first being {failed[0]}" if failed else None


def _line(row: Row) -> str:
    cells = [f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in row.items()]
    return ", ".join(cells).removeprefix("name ") + "\n"


def _run_stage(function: str, setting: Setting, deadline: float, messages: Connection, output: Connection) -> None:
    def send(kind: str, content: object) -> None:
        messages.send_bytes(json.dumps([kind, content]).encode())

    os.setsid()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output.fileno(), stream.fileno())
        stream.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(deadline - time.monotonic() - _STACK_SECONDS, _STACK_SECONDS))
    try:
        send("machine", _describe_machine(setting))
        for row in resolve_name(f"benchmarks.gpu.stages.{function}")(setting):
            send("figures", {key: _finite_or_none(value) for key, value in row.items()})
    except Exception as error:
        traceback.print_exc()
        advice = " (`make gpu-wheels` fetches small packages)" if isinstance(error, ModuleNotFoundError) else ""
        send("end", " ".join(f"{type(error).__name__}: {error}".split())[:500] + advice)
    else:
        send("end", None)


def _finite_or_none(value: object) -> object:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _describe_machine(setting: Setting) -> Row:
    import torch
    import triton

    versions = {"torch": torch.__version__, "triton": triton.__version__}
    if setting.rehearsal:
        return {"device": "CPU", **versions}
    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} finds no GPU; --rehearse runs on the CPU")
    return {"device": torch.cuda.get_device_name(), **versions}
