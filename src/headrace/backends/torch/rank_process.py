"""What the process of one rank does: join the others, load its share, and run the steps that it is sent."""

import contextlib
import gc
import os
import socket
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from headrace.backends.torch.backend import TorchBackend
from headrace.backends.torch.device import claim_device
from headrace.backends.torch.sharding import Rank
from headrace.config import EngineConfig
from headrace.errors import HeadraceError
from headrace.models.load import load_model

TIMEOUT = timedelta(minutes=30)  # of a collective; the first waits for the slowest rank to read its weights


def serve(
    pipe: Connection, rendezvous: socket.socket, rank: Rank, config: EngineConfig, model_path: str, tokenizer_size: int
) -> None:
    """Sends (bytes loaded, bytes in all) while loading, then a BackendInfo or an error; rank 0 then answers steps."""
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            device = claim_device(config, rank)
            _join(rendezvous, rank, device)
            model = load_model(Path(model_path))
            backend = TorchBackend(config, model, tokenizer_size, lambda *loaded: pipe.send(loaded), device, rank)
        except HeadraceError as error:
            pipe.send(error)
            pipe.recv()  # wait to be ended: leaving would fail the others with errors that hide this one
            return
        gc.freeze()
        pipe.send(backend.info)
        while True:
            drawn = backend.step(*pipe.recv())
            if rank.number == 0:
                pipe.send(drawn)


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
