"""Finding the end of a JSON object in text that is still growing."""

import re

_SIGNIFICANT = re.compile(r'\\.?|["{}]', re.DOTALL)


class JsonScanner:
    def __init__(self, start: int) -> None:
        """The object's opening brace is at `start`."""
        self.position = start + 1  # the object reaches at least this far
        self._depth = 1
        self._in_string = False

    def scan(self, text: str) -> bool:
        """Go on through the text so far. True once `position` is the object's end."""
        while self._depth:
            match = _SIGNIFICANT.search(text, self.position)
            if match is None or match[0] == "\\":  # what that escapes has yet to come
                self.position = match.start() if match else len(text)
                return False
            self.position = match.end()
            if match[0] == '"':
                self._in_string = not self._in_string
            elif match[0] == "{" and not self._in_string:
                self._depth += 1
            elif match[0] == "}" and not self._in_string:
                self._depth -= 1
        return True
