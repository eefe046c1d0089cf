"""What the process of one rank does: join the others, load its share, and run the steps that it is sent."""

import contextlib
import gc
import os
import socket
import threading
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from headrace.backends.torch.backend import TorchBackend
from headrace.backends.torch.device import claim_device
from headrace.backends.torch.sharding import Rank
from headrace.backends.torch.step_checks import RejectedStepError
from headrace.backends.torch.step_messages import ADAPTER_FOLLOWS, Answer, StepReader
from headrace.config import EngineConfig
from headrace.errors import CheckpointError, ConfigError, HeadraceError
from headrace.models.load import load_configured

TIMEOUT = timedelta(minutes=30)  # of a collective; one waits for the slowest rank to read its weights
FIRST_SUM_SECONDS = 60


def serve(
    pipe: Connection, rendezvous: socket.socket, rank: Rank, config: EngineConfig, model_path: str, tokenizer_size: int
) -> None:
    """Sends (bytes loaded, bytes in all) while loading, then a BackendInfo or an error; rank 0 then answers steps."""
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            device = claim_device(config, rank)
            _join(rendezvous, rank, device)
            _try_link(pipe, rank, device)
            model = load_configured(Path(model_path), config)
            backend = TorchBackend(config, model, tokenizer_size, lambda *loaded: pipe.send(loaded), device, rank)
        except HeadraceError as error:
            pipe.send(error)
            pipe.recv()  # wait to be ended: leaving would fail the others with errors that hide this one
            return
        gc.freeze()
        pipe.send(backend.info)
        _answer_steps(pipe, rank, backend)


def _answer_steps(pipe: Connection, rank: Rank, backend: TorchBackend) -> None:
    reader = StepReader()
    while True:
        message = pipe.recv_bytes()
        if message == ADAPTER_FOLLOWS:
            pipe.send(_load_adapter(backend, *pipe.recv()))
            continue
        copies, chunks = reader.read(message)
        answer: Answer | ValueError
        try:
            drawn = backend.step(copies, chunks)
            answer = Answer(drawn, backend.hidden_states() if any(chunk.hidden_rows for chunk in chunks) else None)
        except RejectedStepError as error:
            answer = error
        if rank.number == 0:
            pipe.send(answer)


def _load_adapter(backend: TorchBackend, place: int, path: str) -> CheckpointError | None:
    try:
        backend.load_adapter(place, path)
    except CheckpointError as error:
        return error
    return None


def _join(rendezvous: socket.socket, rank: Rank, device: torch.device) -> None:
    """The ranks are on one machine and nothing checks who connects, so every socket stays on loopback."""
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
    with rendezvous:
        host, port = rendezvous.getsockname()
        listener = rendezvous.detach() if rank.number == 0 else None  # given only a port, it listens on every address
    store = TCPStore(host, port, rank.ranks, rank.number == 0, TIMEOUT, master_listen_fd=listener)
    library = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(library, timeout=TIMEOUT, world_size=rank.ranks, rank=rank.number, store=store)
    # All leave together, so that a slow start is not taken for a broken link.
    store.set(f"joined {rank.number}", "")
    store.wait([f"joined {number}" for number in range(rank.ranks)])


def _try_link(pipe: Connection, rank: Rank, device: torch.device) -> None:
    """A broken link shows only in a collective, and often as a hang that NCCL's own timeout does not end."""
    hang = _broken_link(rank, f"it did not end within {FIRST_SUM_SECONDS} s")
    alarm = threading.Timer(FIRST_SUM_SECONDS, pipe.send, [hang])
    alarm.start()
    try:
        ones = torch.ones(1, device=device)
        distributed.all_reduce(ones)
        total = ones.item()
    except RuntimeError as error:
        raise _broken_link(rank, " ".join(str(error).split())) from None
    finally:
        alarm.cancel()
    if total != rank.ranks:
        raise _broken_link(rank, f"it gave {total:g}, not {rank.ranks}")


def _broken_link(rank: Rank, cause: str) -> ConfigError:
    return ConfigError(
        f"the first sum over the {rank.ranks} ranks failed on rank {rank.number}: {cause}. "
        "Try NCCL_P2P_DISABLE=1, which cards without peer access may need; NCCL_DEBUG=INFO shows the details"
    )
