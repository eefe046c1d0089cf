"""What the fields of a request mean, for /openapi.json and for the manual's tables."""

import msgspec


def means(description: str) -> msgspec.Meta:
    return msgspec.Meta(description=description)
