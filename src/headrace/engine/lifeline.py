"""A second socket to the front, served by a thread, so that it works while the engine loads or computes."""

import contextlib
import os
import socket
import threading


def hold_lifeline(connection: socket.socket) -> None:
    """Echo the front's pings, which tells a slow engine from a frozen one. End the process once the front has gone."""

    def echo() -> None:
        with contextlib.suppress(ConnectionError):
            while ping := connection.recv(64):
                connection.sendall(ping)
        os._exit(0)

    threading.Thread(target=echo, name="lifeline", daemon=True).start()
