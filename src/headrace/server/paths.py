"""What a request's path tells before any model is at hand: what the route is for."""

import re

from starlette.types import ASGIApp, Receive, Scope, Send

METRICS = "/metrics"
DIAGNOSTICS = "/diagnostics"
OVERVIEW = "/overview"
LIVE = "/live"

_HEALTH = re.compile(r"/health|/ping|/v2/health/(live|ready)|/v2/models/.+/ready")
_WORKER = re.compile(r"/worker_\w+|/count_token|/model_details")
_CHANGING_MODELS = ("/api/pull", "/v2/repository/models/", "/v1/load_lora_adapter", "/v1/unload_lora_adapter")
# Of the routes that take a POST, those that run no model. Any other counts against a quota.
_FREE = re.compile(
    r"/ping|/(de)?tokenize|/v1/messages/count_tokens|/api/show|/api/pull|/v2/repository/.+"
    r"|/worker_get_(status|conv_template)|/count_token|/model_details|/v1/(un)?load_lora_adapter"
)


def is_health_check(scope: Scope) -> bool:
    if scope["method"] in ("GET", "HEAD"):
        return bool(_HEALTH.fullmatch(scope["path"]))
    return (scope["method"], scope["path"]) == ("POST", "/ping")


def changes_models(scope: Scope) -> bool:
    path: str = scope["path"]
    return scope["method"] == "POST" and path.startswith(_CHANGING_MODELS)


def is_metered(scope: Scope) -> bool:
    return scope["method"] == "POST" and not _FREE.fullmatch(scope["path"])


def is_polled(path: str) -> bool:
    """Whether probes, Prometheus or the page ask for it every few seconds."""
    return path in (LIVE, METRICS, OVERVIEW) or bool(_HEALTH.fullmatch(path))


def is_worker_route(path: str) -> bool:
    return bool(_WORKER.fullmatch(path))


def under_root(root_path: str, app: ASGIApp) -> ASGIApp:
    """Takes the prefix off the paths that have it, so a proxy may strip it or not."""

    async def rooted(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path == root_path or path.startswith(f"{root_path}/"):
            path = path.removeprefix(root_path) or "/"
        await app({**scope, "path": path, "root_path": ""}, receive, send)

    return rooted if root_path else app
