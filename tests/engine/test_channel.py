import socket
import threading

import pytest

from headrace.engine.channel import Channel
from headrace.engine.framing import FrameReader, frame
from headrace.engine.messages import Abort, FromEngine, Stats, Step, ToEngine, Update


def test_sending_never_waits_for_the_reader_and_loses_nothing():
    ours, front = socket.socketpair()
    with ours, front:
        channel = Channel(ours)
        sent = [Step([Update(number, 0, [1 << 20] * 1000)], Stats()) for number in range(1000)]  # 5 MB
        for message in sent:
            channel.send(message)

        waiter = threading.Thread(target=channel.wait)
        waiter.start()
        reader, received = FrameReader(FromEngine), []
        while len(received) < len(sent):
            received += reader.feed(front.recv(1 << 16))
        front.sendall(frame(Abort(0)))
        waiter.join()
        assert received == sent


def test_the_engine_learns_that_the_front_has_gone():
    ours, front = socket.socketpair()
    front.close()
    with ours, pytest.raises(ConnectionError):
        Channel(ours).wait()


def test_messages_survive_being_cut_anywhere():
    messages, reader = [Abort(1), Abort(2, 3)], FrameReader(ToEngine)
    assert [each for byte in b"".join(map(frame, messages)) for each in reader.feed(bytes([byte]))] == messages
