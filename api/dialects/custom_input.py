"""A custom tool's free text, which the model writes as the one argument of a function."""

import json
import re

import msgspec

_CUSTOM_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_WHOLE_CHARS = re.compile(r'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]..\\u.{4}|\\u(?![dD][89abAB]).{4})*+', re.S)


class CustomInput:
    """The text of `{"input": "..."}`, unescaped as its JSON arrives."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._fragments: list[str] = []
        self._unread = ""
        self._inside = False

    def feed(self, fragment: str) -> str:
        self._fragments.append(fragment)
        self._unread += fragment
        if not self._inside and (start := _CUSTOM_START.match(self._unread)):
            self._unread = self._unread[start.end() :]
            self._inside = True
        if not self._inside or not (whole := _WHOLE_CHARS.match(self._unread)):
            return ""
        self._unread = self._unread[whole.end() :]
        try:
            self.texts.append(json.loads(f'"{whole[0]}"', strict=False).encode(errors="replace").decode())
        except ValueError:  # An escape that JSON lacks stays as it was written.
            self.texts.append(whole[0])
        return self.texts[-1]

    def finish(self) -> str:
        """The text still owed where the model named its one argument otherwise."""
        written = "".join(self._fragments)
        try:
            values = [] if self._inside else list(msgspec.json.decode(written, type=dict).values())
        except (ValueError, RecursionError):
            values = []
        if not values:
            return ""
        self.texts.append(values[0] if len(values) == 1 and isinstance(values[0], str) else written)
        return self.texts[-1]
