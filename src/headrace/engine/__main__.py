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
from headrace.engine.messages import Abort, Add, Failed, Loading, Ready, Start, Step, ToEngine
from headrace.errors import HeadraceError


def start(channel: Channel, message: Start) -> Engine:
    def report(done_bytes: int, total_bytes: int) -> None:
        channel.send(Loading(done_bytes, total_bytes))

    backend = load_backend(message.config, message.model_path, message.tokenizer_size, report)
    engine = Engine(message.config, backend)
    gc.freeze()
    channel.send(
        Ready(engine.max_model_len, backend.info.page_count * backend.info.page_size, backend.info.description)
    )
    return engine


def serve(channel: Channel, engine: Engine, messages: list[ToEngine]) -> None:
    while True:
        for message in messages:
            if isinstance(message, Add):
                engine.add(message)
            elif isinstance(message, Abort):
                engine.abort(message)
        if messages or not engine.idle:
            channel.send(Step([] if engine.idle else engine.step(), engine.stats()))
        messages = channel.wait() if engine.idle else channel.receive()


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
