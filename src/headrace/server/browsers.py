"""Keeps the pages of other sites away from whatever needs no key.

A browser lets any page post to any address unasked, and CORS only hides the reply. So such a request is refused.
A site can also point its own name at this machine, and then read replies too. Only `Host` gives that away.
"""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Scope

from headrace.server.access import Access

_LOOPBACK_ADDRESS = re.compile(r"(::ffff:)?127(\.\d+){3}|::1")
_ADDRESS = re.compile(r"(\d+(\.\d+){3}|\[[\da-f:.]+\])(:\d+)?")
_LOCAL_ORIGIN = re.compile(
    r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?|(app|file|tauri|vscode-file|vscode-webview)://.*"
)
# Names for this machine that no site can own. Containers reach it by the last.
_LOCAL_HOST = re.compile(
    r"(127(\.\d+){3}|0\.0\.0\.0|\[::1?\]|([\w-]+\.)*localhost\.?|host\.(docker|containers)\.internal)(:\d*)?",
    re.IGNORECASE,
)


class Browsers:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._hosts = [_host_name(host) for host in access.hosts or ()]
        self._origins = [origin.lower().rstrip("/") for origin in access.origins or ()]

    def objection(self, scope: Scope, headers: dict[bytes, bytes]) -> str | None:
        """Why a request without a key is refused, if it is."""
        host = headers.get(b"host", b"").decode("latin-1")
        if not self._admits_host(host, scope):
            return f"this server does not answer to the name {host[:200]!r}: admit a proxy's with --allowed-hosts"
        if not self._admits_page(headers):
            return "pages of other sites may not call this server: admit one with --allowed-origins"
        return None

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        """Answers preflights, and lets the pages that are admitted read replies."""
        access = self._access
        if access.origins is not None:
            origins, pattern = self._origins, None
        elif access.roster.needs_key:
            origins, pattern = ["*"], None
        else:
            origins, pattern = [], _LOCAL_ORIGIN.pattern
        return CORSMiddleware(
            app,
            allow_origins=origins,
            allow_origin_regex=pattern,
            allow_methods=access.methods,
            allow_headers=access.headers,
            allow_credentials=access.credentials,
        )

    def _admits_host(self, host: str, scope: Scope) -> bool:
        if not host or _LOCAL_HOST.fullmatch(host):  # a browser always names one
            return True
        if self._access.hosts is None:
            own_address, _ = scope.get("server") or ("", None)
            return not _LOOPBACK_ADDRESS.fullmatch(own_address)
        name = _host_name(host)
        return any(fnmatchcase(name, pattern) for pattern in self._hosts)

    def _admits_page(self, headers: dict[bytes, bytes]) -> bool:
        if "*" in self._origins:
            return True
        if b"origin" not in headers:  # a page that loads us as an image or a script does not say which it is
            return headers.get(b"sec-fetch-site") != b"cross-site" or headers.get(b"sec-fetch-dest") == b"document"
        origin = headers[b"origin"].decode("latin-1").lower()
        if self._is_own_page(origin, headers.get(b"host", b"").decode("latin-1").lower()):
            return True
        if self._access.origins is None:
            return bool(_LOCAL_ORIGIN.fullmatch(origin))
        return origin in self._origins

    def _is_own_page(self, origin: str, host: str) -> bool:
        """Only under an address, or a name that the operator has given: another site could own any other name."""
        if origin not in (f"http://{host}", f"https://{host}"):
            return False
        if _LOCAL_HOST.fullmatch(host) or _ADDRESS.fullmatch(host):
            return True
        name = _host_name(host)
        return any(fnmatchcase(name, pattern) for pattern in self._hosts if pattern != "*")


def is_from_this_machine(client: str, headers: Mapping[bytes, bytes]) -> bool:
    """Whatever names and pages the operator has admitted."""
    host = headers.get(b"host", b"localhost").decode("latin-1")
    if not (_LOOPBACK_ADDRESS.fullmatch(client) and _LOCAL_HOST.fullmatch(host)):
        return False
    if b"origin" in headers:
        return bool(_LOCAL_ORIGIN.fullmatch(headers[b"origin"].decode("latin-1").lower()))
    return headers.get(b"sec-fetch-site") != b"cross-site"


def _host_name(address: str) -> str:
    """Without any scheme, port or closing dot, and in lower case."""
    try:
        name = urlsplit(address if "://" in address else f"//{address}").hostname
    except ValueError:
        name = None
    return (name or address).rstrip(".")
