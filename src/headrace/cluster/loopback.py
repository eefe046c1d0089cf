"""Ray Serve opens a gRPC port in every replica, on all interfaces, and has no setting for that."""

from unittest.mock import patch

import grpc
import ray


def keep_to_loopback() -> None:
    """On a node whose address is loopback, so is that port's. Call it in the constructor: the port opens afterwards."""
    from ray._common.tls_utils import add_port_to_grpc_server

    if ray.util.get_node_ip_address() != "127.0.0.1":
        return

    def add_port(server: grpc.aio.Server, _: str) -> object:
        return add_port_to_grpc_server(server, "127.0.0.1:0")

    patch("ray.serve._private.replica.add_port_to_grpc_server", add_port).start()
