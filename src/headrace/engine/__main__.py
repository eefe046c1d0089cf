"""The engine's process: `python -m headrace.engine CHANNEL LIFELINE`, two sockets that lead to the front."""

import contextlib
import gc
import os
import socket
import sys

from headrace.backends.load import load_backend
from headrace.engine.channel import Channel
from headrace.engine.engine import Engine
from headrace.engine.grammars.compiler import GrammarCompiler
from headrace.engine.grammars.matcher import Matcher
from headrace.engine.lifeline import hold_lifeline
from headrace.engine.messages import (
    Abort,
    Add,
    Failed,
    Loading,
    Ready,
    Refused,
    SetPins,
    Start,
    Step,
    ToEngine,
    UseTokenizer,
)
from headrace.errors import HeadraceError

COMPILER_POLL_MILLISECONDS = 1


def start(channel: Channel, message: Start) -> Engine:
    def report(done_bytes: int, total_bytes: int) -> None:
        channel.send(Loading(done_bytes, total_bytes))

    backend = load_backend(message.config, message.model_path, message.tokenizer_size, report)
    engine = Engine(message.config, backend, message.pinned)
    gc.freeze()
    info = backend.info
    capacity = info.page_count * info.page_size
    channel.send(Ready(engine.max_model_len, capacity, info.description, info.vocabulary_size, info.on_gpu))
    return engine


def serve(channel: Channel, engine: Engine, messages: list[ToEngine]) -> None:
    compiler = GrammarCompiler()
    admitted: list[int] = []
    refusals: list[Refused] = []

    def add(spec: Add, grammar: Matcher | None = None) -> None:
        refusals.extend(engine.add(spec, grammar))
        if engine.is_safe(spec.request):
            admitted.append(spec.request)

    while True:
        for message in messages:
            match message:
                case Add(grammar=None):
                    add(message)
                case Add():
                    compiler.add(message)
                case Abort():
                    compiler.abort(message.request)
                    engine.abort(message)
                case SetPins():
                    engine.pin(message.prompts)
                case UseTokenizer():
                    compiler.start(message)
        updates = compiler.hand_over(add) if compiler.pending else []
        refusals.extend(engine.refuse_overdue())
        if refusals:  # these do not wait for the step
            channel.send(*refusals)
        if messages or updates or refusals or not engine.idle:
            channel.send(Step(updates if engine.idle else updates + engine.step(), engine.stats(), admitted))
        admitted.clear()
        refusals.clear()
        if engine.idle:
            messages = channel.wait(COMPILER_POLL_MILLISECONDS if compiler.pending else None)
        else:
            messages = channel.receive()


def main() -> None:
    os.setpgid(0, 0)  # if the front dies while we are suspended, the OS ends our process group
    hold_lifeline(socket.socket(fileno=int(sys.argv[2])))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's pool would only spin beside ours
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    with contextlib.suppress(ConnectionError):
        first, *messages = channel.wait()
        assert isinstance(first, Start)
        try:
            engine = start(channel, first)
        except HeadraceError as error:
            channel.send(Failed(type(error).__name__, str(error)))
            channel.wait()
        else:
            serve(channel, engine, messages)


if __name__ == "__main__":
    main()
