"""gRPC streams whose clients never read hold a bounded number of bytes."""

import asyncio
import json

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from headrace.limits import MAX_STREAM_BYTES, MAX_TENANT_STREAM_BYTES
from headrace.protocols.triton.rpc.room import SharedRoom
from headrace.protocols.triton.rpc.stream import InferStream
from headrace.registry import Model, Registry, Slot
from headrace.tenants.caller import Caller, current_caller
from headrace.tenants.roster import Roster

LONG_ID = "i" * (4 << 20)


def request(request_id="r", text="a", **sampling):
    message = service_pb2.ModelInferRequest(model_name="test", id=request_id)
    for name, value in (("text_input", text), ("sampling_parameters", json.dumps(sampling))):
        message.inputs.add(name=name, datatype="BYTES", shape=[1]).contents.bytes_contents.append(value.encode())
    return message


class Client:
    """gRPC's context for a client that sends one message many times, and reads only once it is told to."""

    def __init__(self, message, count):
        self.message, self.count = message, count
        self.taken = 0
        self.reading = asyncio.Event()
        self.errors = []

    def peer(self):
        return "ipv4:127.0.0.1:5000"

    def invocation_metadata(self):
        return ()

    async def read(self):
        if self.taken == self.count:
            return grpc.aio.EOF
        self.taken += 1
        return self.message

    async def write(self, data):
        await self.reading.wait()
        self.errors.append(service_pb2.ModelStreamInferResponse.FromString(data).error_message)


@pytest.fixture(scope="module")
def registry(_shared_script):
    slot = Slot(_shared_script.config())
    llm = slot.load()
    yield Registry([Model(slot, ["test"])])
    llm.shutdown()


async def open_stream(registry, client, shared):
    current_caller.set(Caller(Roster(), {}))
    task = asyncio.create_task(InferStream(registry, client, shared).run())
    for _ in range(3):  # the reader takes all that it will without waiting for anything
        await asyncio.sleep(0)
    return task


async def test_a_full_stream_is_not_read_until_its_client_reads(registry, script):
    client, shared = Client(request(LONG_ID), 12), SharedRoom()
    running = await open_stream(registry, client, shared)
    assert 1 < client.taken < 12 and client.taken * len(LONG_ID) < MAX_STREAM_BYTES
    client.reading.set()
    await running
    assert (client.errors, shared.held) == ([""] * 12, 0)


@pytest.mark.parametrize(
    "message",
    [request(text="a" * 8000, n=128, max_tokens=1), request(max_tokens=1000, logprobs=20)],
    ids=["echo", "logprobs"],
)
async def test_a_small_request_counts_for_its_large_response(registry, script, message):
    client, shared = Client(message, 100), SharedRoom()
    running = await open_stream(registry, client, shared)
    assert 1 < client.taken < MAX_STREAM_BYTES >> 20  # each response has about a MiB, or more
    running.cancel()
    while shared.held:
        await asyncio.sleep(0)


async def test_many_streams_share_a_bound_and_a_small_request_still_gets_in(registry, script):
    shared = SharedRoom()
    hoarders = [Client(request(LONG_ID), 6) for _ in range(8)]
    small = Client(request(), 1)
    running = [await open_stream(registry, client, shared) for client in (*hoarders, small)]
    assert shared.held <= MAX_TENANT_STREAM_BYTES
    for client in (*hoarders, small):
        client.reading.set()
    await asyncio.gather(*running)
    assert (hoarders[0].errors, small.errors, shared.held) == ([""] * 6, [""], 0)
    assert all("overloaded" in error for error in hoarders[-1].errors) and len(hoarders[-1].errors) == 6


async def test_a_real_client_that_never_reads_is_held_back(server):
    sent = 0

    async def send():
        nonlocal sent
        for _ in range(24):
            await call.write(request(LONG_ID))
            sent += 1

    options = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
    async with grpc.aio.insecure_channel(server.grpc_address, options) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer()
        sending = asyncio.create_task(send())
        for answered in range(24):
            await asyncio.wait([sending], timeout=1 if answered == 0 else 0)
            assert (sent - answered) * len(LONG_ID) < MAX_STREAM_BYTES
            assert not (await call.read()).error_message
        await sending
