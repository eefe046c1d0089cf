"""The engine's process: `python -m headrace.engine CHANNEL LIFELINE [TURNS]`.

The first two are sockets that lead to the front. The third is the file of engines that take turns at the cores.
"""

import contextlib
import gc
import os
import socket
import sys

from headrace.engine.channel import Channel
from headrace.engine.engine import Engine
from headrace.engine.lifeline import hold_lifeline
from headrace.engine.loop import Loop
from headrace.engine.messages import Failed, Loading, Start
from headrace.engine.startup import start_engine
from headrace.engine.turns import Turns
from headrace.errors import HeadraceError


def start(channel: Channel, message: Start) -> Engine:
    def report(done_bytes: int, total_bytes: int) -> None:
        channel.send(Loading(done_bytes, total_bytes))

    engine, ready = start_engine(message, report)
    gc.freeze()
    channel.send(ready)
    return engine


def main() -> None:
    os.setpgid(0, 0)  # if the front dies while we are suspended, the OS ends our process group
    hold_lifeline(socket.socket(fileno=int(sys.argv[2])))
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    turns = Turns(int(sys.argv[3])) if len(sys.argv) > 3 else None
    with contextlib.suppress(ConnectionError):
        first, *messages = channel.wait()
        assert isinstance(first, Start)
        try:
            engine = start(channel, first)
        except HeadraceError as error:
            channel.send(Failed(type(error).__name__, str(error)))
            channel.wait()
        else:
            Loop(channel, engine, turns).run(messages)


if __name__ == "__main__":
    main()
