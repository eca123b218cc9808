"""API keys: the file that holds them, and who a request comes from."""

import asyncio
import hashlib
import hmac
import logging
import math
import re
import time
from dataclasses import dataclass
from pathlib import Path

from starlette.datastructures import Headers

from braid.api.backend import Unavailable
from braid.api.errors import ApiError
from braid.config import Config, ConfigError
from braid.files import read_saved_text

log = logging.getLogger("braid.api")

SETTLE_S = 0.5  # A file that changed more recently than this may be only half written.
# One word of ASCII, then perhaps `# name`. What other formats take for a comment, a heading or a rule is no key.
KEY_LINE = re.compile(r"(?!;|//|\[)(?=\S*[A-Za-z0-9])(?P<secret>[!-~]+)(?<!:)(?:\s+#\s*(?P<name>.*))?")


@dataclass(frozen=True)
class Key:
    secret: str
    name: str
    maybe_cut: bool  # It ends the file, with no newline after it.

    def is_among(self, digests: list[bytes]) -> bool:
        own = hashlib.sha256(self.secret.encode()).digest()
        return any([hmac.compare_digest(own, digest) for digest in digests])


def key_digests(headers: Headers) -> list[bytes]:
    """The caller's keys as digests. Those have one length, so a comparison's time tells nothing of a key's."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [hashlib.sha256(key.encode("latin-1")).digest() for key in keys]


def parse_keys(text: str) -> tuple[list[Key], list[int]]:
    """The keys, and the numbers of the lines that are neither a key nor a comment."""
    keys, bad_lines = list[Key](), list[int]()
    lines = text.split("\n")
    for number, line in enumerate(map(str.strip, lines), start=1):
        if not line or line.startswith("#"):
            continue
        if found := KEY_LINE.fullmatch(line):
            secret = found["secret"]
            name = found["name"] or f"key-{hashlib.sha256(secret.encode()).hexdigest()[:8]}"
            keys.append(Key(secret, name, maybe_cut=number == len(lines) and line == secret))
        else:
            bad_lines.append(number)
    return keys, bad_lines


def _read(file: Path) -> str:
    """Keys are ASCII, so a comment may be in any code page."""
    return read_saved_text(file, maybe_cut=True, errors="replace")


class Keys:
    """The file is read for each request, so a change takes effect at once.

    A wrong line admits nobody, and must lock no other caller out, even when it is a replacement ingress that meets it.
    """

    def __init__(self, config: Config, *, strict: bool = False) -> None:
        """`strict`: refuse a wrong line, as a check does before a server starts."""
        self._file = Path(config.api_key_file).expanduser() if config.api_key_file else None
        if self._file is None:
            return
        try:
            self._text = _read(self._file)
        except OSError as error:
            raise ConfigError(f"api_key_file '{self._file}' cannot be read: {error.strerror}") from None
        self._keys, bad_lines = parse_keys(self._text)
        if bad_lines and (strict or not self._keys):
            raise ConfigError(self._describe_bad_line(bad_lines[0]))
        self._warn_of(bad_lines)
        if not self._keys:
            raise ConfigError(f"api_key_file '{self._file}' holds no key")
        self._secrets_seen = {key.secret for key in self._keys}
        self._settled_at = -math.inf

    async def check(self, headers: Headers) -> str | None:
        """The name of the caller's key, or None if the server needs no key. Raises for any other caller."""
        if self._file is None:
            return None
        digests = key_digests(headers)
        key = self._find(self._file, digests)
        if key is None and time.monotonic() < self._settled_at:  # The rest of the file may be on its way.
            await asyncio.sleep(SETTLE_S)
            key = self._find(self._file, digests)
        if key:
            return key.name
        if not self._keys:
            raise Unavailable("The server cannot read its API keys")
        raise ApiError("The API key is missing or wrong", status=401)

    def _find(self, file: Path, digests: list[bytes]) -> Key | None:
        self._reload(file)
        settled = time.monotonic() >= self._settled_at
        matches = [key for key in self._keys if key.is_among(digests) and (settled or not key.maybe_cut)]
        return matches[0] if matches else None

    def _reload(self, file: Path) -> None:
        try:
            text = _read(file)
        except OSError as error:
            text = ""
            if self._text:
                log.error("api_key_file '%s' cannot be read: %s", file, error.strerror)
        if text == self._text:
            return
        self._text = text
        self._settled_at = time.monotonic() + SETTLE_S
        keys, bad_lines = parse_keys(text)
        self._warn_of(bad_lines)
        self._keys = [key for key in keys if not self._was_cut(key)]
        self._secrets_seen.update(key.secret for key in self._keys)

    def _was_cut(self, key: Key) -> bool:
        """A write that fails, as on a full disk, leaves the start of a former key at the end of the file for good."""
        if not key.maybe_cut or any(key.secret == current.secret for current in self._keys):
            return False
        cut = any(seen != key.secret and seen.startswith(key.secret) for seen in self._secrets_seen)
        if cut:
            log.warning(
                "api_key_file '%s' ends in the start of another key. If that is a key, add a newline", self._file
            )
        return cut

    def _warn_of(self, bad_lines: list[int]) -> None:
        for number in bad_lines:
            log.warning("%s. It is ignored", self._describe_bad_line(number))

    def _describe_bad_line(self, number: int) -> str:
        return f"api_key_file '{self._file}', line {number}: write `KEY`, `KEY # name` or `# comment`, in ASCII"
