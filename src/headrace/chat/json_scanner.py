"""Finding the end of a JSON object, array or string in text that is still growing."""

import re

_SIGNIFICANT = re.compile(r'\\.?|["{}\[\]]', re.DOTALL)


class JsonScanner:
    def __init__(self, start: int) -> None:
        """The value's opening bracket or quote is at `start`."""
        self.position = start  # the value reaches at least this far
        self._depth = 0
        self._in_string = False

    def scan(self, text: str) -> bool:
        """Go on through the text so far. True if `position` is now the value's end."""
        while True:
            match = _SIGNIFICANT.search(text, self.position)
            if match is None or match[0] == "\\":  # what that escapes has yet to come
                self.position = match.start() if match else len(text)
                return False
            self.position = match.end()
            if match[0] == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                continue
            elif match[0] in "{[":
                self._depth += 1
            elif match[0] in "}]":
                self._depth -= 1
            if not self._depth and not self._in_string:
                return True
