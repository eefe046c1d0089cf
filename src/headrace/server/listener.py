"""The listening socket. It opens before the model loads, so that a busy port shows at once."""

import ipaddress
import os
import resource
import socket
from contextlib import suppress

from headrace.errors import ConfigError

BACKLOG = 4096
_OPEN_FILES = (1 << 20, 10240)  # Linux's usual ceiling, and that of macOS, which calls its hard limit infinite


def raise_file_limit() -> None:
    """Each connection is a file, and the usual soft limit of 1,024 is well below the queue's."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _OPEN_FILES:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft == resource.RLIM_INFINITY or soft >= allowed:
            return
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect before the server runs wait in the backlog."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code) if code > 0 else error
        raise ConfigError(f"cannot listen on {host} port {port}: {cause}") from None


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def ip_of(listener: socket.socket) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address(listener.getsockname()[0])
