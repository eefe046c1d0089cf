"""A back end that computes nothing and takes a step every 3 ms, as a fast GPU would."""

import time

from headrace.backends.interface import BackendInfo, Drawn

STEP_SECONDS = 0.003
_WORDS = range(1000, 2000)  # ordinary tokens in any real vocabulary


class PacedBackend:
    info = BackendInfo(
        description="paced",
        context_length=8192,
        page_size=16,
        page_count=1 << 15,
        max_step_tokens=1 << 15,
        attention_cost=0.0,
        draw_cost=0.0,
    )

    def __init__(self, config, model_path, tokenizer_size, progress):
        self._due = 0.0

    def step(self, copies, chunks):
        self._due = max(self._due + STEP_SECONDS, time.monotonic())  # a late step is never made up for
        time.sleep(max(0.0, self._due - time.monotonic()))
        return [Drawn(_WORDS[draw.position % len(_WORDS)]) for chunk in chunks for draw in chunk.draws]
