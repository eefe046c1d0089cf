"""Ids that say where a thing is kept: a response's names its replica, and an item's its response."""

import re
import secrets

_RANDOM_DIGITS = 32
# A kind, a random part, the replica's name if there are several, and an item's position.
_ID = re.compile(rf"(?:resp|msg|rs|fc|ctc)_([0-9a-f]{{{_RANDOM_DIGITS}}})([0-9A-Za-z]{{0,32}})(?:_([0-9]{{1,9}}))?")
_ID_IN_JSON = re.compile(rf'"id"\s*:\s*"({_ID.pattern})"'.encode())


def new_response_id(replica: str) -> str:
    return f"resp_{secrets.token_hex(_RANDOM_DIGITS // 2)}{replica}"


def item_id(kind: str, response_id: str, position: int) -> str:
    return f"{kind}_{response_id.removeprefix('resp_')}_{position}"


def place_of(item: str) -> tuple[str, int] | None:
    """The id of an item's response, and the item's position in it."""
    match = _ID.fullmatch(item)
    if match is None or match[3] is None:
        return None
    return f"resp_{match[1]}{match[2]}", int(match[3])


def replica_of(any_id: str) -> str | None:
    match = _ID.fullmatch(any_id)
    return match[2] if match else None


def first_id_in(body: bytes) -> str | None:
    match = _ID_IN_JSON.search(body)
    return match[1].decode() if match else None
