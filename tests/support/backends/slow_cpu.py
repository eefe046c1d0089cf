"""The native back end, slowed so that a tiny model's long answer outlasts what a test does meanwhile."""

import time

from headrace.backends.cpu.backend import CpuBackend

BACKEND = "tests.support.backends.slow_cpu:SlowBackend"
_LONG_ANSWER = 32  # tokens; shorter answers run at full speed


class SlowBackend(CpuBackend):
    def step(self, copies, chunks):
        if any(draw.position - draw.prompt_length > _LONG_ANSWER for chunk in chunks for draw in chunk.draws):
            time.sleep(0.05)
        return super().step(copies, chunks)
