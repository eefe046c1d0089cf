"""Engines take turns at the cores. A lock belongs to a process, so each engine here is a child."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import pytest

from headrace.engine import turns
from headrace.engine.turns import Turns

# It writes its letter as a step begins, and the capital as the step ends.
STEPPER = """
import os, sys, time
from headrace.engine import turns
turns.TURN_SECONDS = 0
turns.PATIENCE_SECONDS = 600
own = turns.Turns(int(sys.argv[1]))
while True:
    own.take()
    os.write(1, sys.argv[2].encode())
    time.sleep(float(sys.argv[3]))
    os.write(1, sys.argv[2].upper().encode())
"""


@contextmanager
def stepper(file, letter, step_seconds, output=subprocess.PIPE):
    command = [sys.executable, "-c", STEPPER, str(file.fileno()), letter, str(step_seconds)]
    with subprocess.Popen(command, pass_fds=[file.fileno()], stdout=output) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def file():
    with tempfile.TemporaryFile() as file:
        yield file


def test_busy_engines_never_step_together_and_none_is_left_out(file):
    reading, writing = os.pipe()
    marks = ""
    with stepper(file, "a", 0.002, writing), stepper(file, "b", 0.002, writing), stepper(file, "c", 0.002, writing):
        while min(map(marks.count, "abc")) < 10:
            marks += os.read(reading, 1).decode()
    os.close(reading)
    os.close(writing)
    assert marks[1::2] == marks[:-1:2].upper()


@pytest.mark.parametrize(("fault", "pauses"), [(signal.SIGKILL, 0), (signal.SIGSTOP, 1)])
def test_a_holder_that_is_killed_or_stopped_costs_the_others_one_wait_at_most(file, monkeypatch, fault, pauses):
    slept = []
    with stepper(file, "a", 600) as holder:
        holder.stdout.read(1)
        holder.send_signal(fault)
        if fault == signal.SIGKILL:
            holder.wait()
        with monkeypatch.context() as patch:
            patch.setattr(turns.time, "monotonic", lambda: len(slept) * turns.PATIENCE_SECONDS)
            patch.setattr(turns.time, "sleep", slept.append)
            own = Turns(file.fileno())
            for _ in range(5):
                own.take()
    assert len(slept) == pauses
