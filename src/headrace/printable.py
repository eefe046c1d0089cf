"""Text from a server, a file or a flag, made safe to show."""


def printable(text: str) -> str:
    """Spells out what would steer a terminal, break an SVG or fail to encode, as in `\\x1b`."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
