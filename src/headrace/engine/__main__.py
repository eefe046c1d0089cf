"""The engine's process: `python -m headrace.engine FD`, where FD is a socket that leads to the front."""

import contextlib
import gc
import os
import signal
import socket
import sys

from headrace.backends.load import load_backend
from headrace.engine.channel import Channel
from headrace.engine.engine import Engine
from headrace.engine.grammar import GrammarCompiler
from headrace.engine.messages import Abort, Add, Failed, Loading, Ready, Start, Step, ToEngine, UseTokenizer
from headrace.errors import HeadraceError

COMPILER_POLL_MILLISECONDS = 1


def start(channel: Channel, message: Start) -> Engine:
    def report(done_bytes: int, total_bytes: int) -> None:
        channel.send(Loading(done_bytes, total_bytes))

    backend = load_backend(message.config, message.model_path, message.tokenizer_size, report)
    engine = Engine(message.config, backend, message.pinned)
    gc.freeze()
    channel.send(
        Ready(engine.max_model_len, backend.info.page_count * backend.info.page_size, backend.info.description)
    )
    return engine


def serve(channel: Channel, engine: Engine, messages: list[ToEngine]) -> None:
    compiler = GrammarCompiler()
    while True:
        for message in messages:
            match message:
                case Add(grammar=None):
                    engine.add(message)
                case Add():
                    compiler.add(message)
                case Abort():
                    compiler.abort(message.request)
                    engine.abort(message)
                case UseTokenizer():
                    compiler.start(message)
        updates = compiler.hand_over(engine.add) if compiler.pending else []
        if messages or updates or not engine.idle:
            channel.send(Step(updates if engine.idle else updates + engine.step(), engine.stats()))
        if engine.idle:
            messages = channel.wait(COMPILER_POLL_MILLISECONDS if compiler.pending else None)
        else:
            messages = channel.receive()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the front's to handle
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
