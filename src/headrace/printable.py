"""Text from a server, a file or a flag, made safe to show."""


def printable(text: str) -> str:
    """Spells out what would steer a terminal, break an SVG or fail to encode, as in `\\x1b`."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def encodable(text: str) -> str:
    """Spells out only what would fail to encode, as in a name from a path that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
