"""API keys."""

import hashlib
import hmac
from pathlib import Path

from starlette.datastructures import Headers

from braid.api.backend import Unavailable
from braid.api.errors import ApiError
from braid.config import Config, ConfigError
from braid.files import read_saved_text


def offered(headers: Headers) -> list[bytes]:
    """The caller's keys as digests. Those have one length, so a comparison's time tells nothing of a key's."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [hashlib.sha256(key.encode("latin-1")).digest() for key in keys]


class Keys:
    def __init__(self, config: Config) -> None:
        self._key = config.api_key
        self._file = Path(config.api_key_file).expanduser() if config.api_key_file else None
        if self._file and not self._valid():
            raise ConfigError(f"api_key_file '{self._file}' cannot be read, or holds no key")

    def check(self, headers: Headers) -> None:
        if not self._key and not self._file:
            return
        if not (valid := self._valid()):
            raise Unavailable("The server cannot read its API keys")
        digests = offered(headers)
        if not sum(hmac.compare_digest(digest, hashlib.sha256(key).digest()) for key in valid for digest in digests):
            raise ApiError("The API key is missing or wrong", status=401)

    def _valid(self) -> list[bytes]:
        """The file, one key a line, is read for each request, so a change takes effect at once."""
        if self._file is None:
            return [self._key.encode()] if self._key else []
        try:
            return [key.encode() for line in read_saved_text(self._file).splitlines() if (key := line.strip())]
        except OSError:
            return []
