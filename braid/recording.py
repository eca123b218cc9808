"""Traffic without its text: lengths, times, and which prompts start alike. `docs/benchmarking.md` has the format."""

import logging
import queue
import secrets
import threading
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from braid.config import ConfigError
from braid.files import read_saved_text
from braid.protocol import Output, Request

log = logging.getLogger(__name__)

BLOCK_TOKENS = 64  # Part of the format.
BACKLOG = 1024
REMEMBERED_BLOCKS = 1 << 18
Tokens = Annotated[int, Meta(ge=0, le=1 << 24)]
Seconds = Annotated[float, Meta(ge=0)]


class Record(Struct):
    version: Literal[1]
    at: Seconds
    duration_s: Seconds
    prompt_tokens: Tokens
    output_tokens: Tokens = 0
    cached_tokens: Tokens = 0
    first_token_s: Seconds | None = None
    after: str | None = None  # The hash of the prompt's last block that an earlier line has.
    blocks: list[str] = []  # The hashes of its whole blocks from there on.


class Recorder:
    """One ingress's file. A thread hashes and writes, so a slow or full disk costs records and never requests.

    Blocks are hashed under `key`. Ingresses share it, so that their files fit together, and it is never written.
    """

    def __init__(self, folder: str, key: bytes) -> None:
        self._path = Path(folder) / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}.jsonl"
        self._key, self._dropped = key, 0
        self._written: set[str] = set()
        self._backlog: queue.Queue[tuple[Request, Record]] = queue.Queue(BACKLOG)
        threading.Thread(target=self._write, name="braid-recorder", daemon=True).start()

    async def watch(self, request: Request, outputs: AsyncGenerator[Output, None]) -> AsyncGenerator[Output, None]:
        """`outputs`, unchanged. A request that reached an engine is recorded when it ends, however it ends."""
        record = Record(version=1, at=round(time.time(), 4), duration_s=0, prompt_tokens=len(request.prompt))
        start = time.monotonic()
        wanted = len(request.prompt) > 1  # A health probe has one token.
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    if record.first_token_s is None and output.tokens:
                        record.first_token_s = round(time.monotonic() - start, 4)
                        record.cached_tokens = output.cached_tokens
                    record.output_tokens += len(output.tokens)
                    yield output
        except Exception:
            wanted &= record.output_tokens > 0  # Otherwise it was turned away, and its client will send it again.
            raise
        finally:
            record.duration_s = round(time.monotonic() - start, 4)
            if wanted:
                self._submit(request, record)

    def _submit(self, request: Request, record: Record) -> None:
        try:
            self._backlog.put_nowait((request, record))
        except queue.Full:
            self._dropped += 1
            if self._dropped.bit_count() == 1:
                log.warning("the recording %s has fallen behind, and lacks %d requests", self._path, self._dropped)

    def _write(self) -> None:
        try:
            path = self._path.expanduser()
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                log.info("recording requests in %s", path)
                while True:
                    file.write(msgspec.json.encode(self._hashed(*self._backlog.get())) + b"\n")
                    file.flush()
        except Exception as error:  # For good, so that only the file's last line can be cut short.
            log.error("recording_dir: stopped recording in %s: %s", self._path, error)
        while True:
            self._backlog.get()

    def _hashed(self, request: Request, record: Record) -> Record:
        if len(self._written) > REMEMBERED_BLOCKS:
            self._written.clear()
        running = blake2b(repr(request.cache_salt).encode(), key=self._key, digest_size=8)
        tokens = request.prompt
        for start in range(0, len(tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            running.update(tokens[start : start + BLOCK_TOKENS])
            if (block_hash := running.hexdigest()) in self._written:
                record.after = block_hash
            else:
                record.blocks.append(block_hash)
        self._written.update(record.blocks)
        return record


def read(path: Path) -> list[Record]:
    """The records of a file, or of a folder's `*.jsonl`, in order of arrival. Raises `ConfigError`."""
    records = []
    for file in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
        try:
            lines = read_saved_text(file, maybe_cut=True).rstrip().split("\n")
        except OSError as error:
            raise ConfigError(f"cannot read the recording {file}: {error.strerror}") from None
        for number, line in enumerate((line.lstrip("\ufeff").strip() for line in lines), 1):
            if number == len(lines) and line.startswith("{") and "}" not in line:
                log.warning("%s, line %d: cut short, and left out", file, number)
            elif line:
                records.append(_parse(line, f"{file}, line {number}"))
    if not records:
        raise ConfigError(f"the recording {path} has no whole record")
    return sorted(records, key=lambda record: record.at)


def _parse(line: str, where: str) -> Record:
    try:
        fields = msgspec.json.decode(line, type=dict)
        if fields.get("version", 1) != 1:
            raise ConfigError(f"{where}: its version is {fields['version']!r}, and this release reads only 1")
        record = msgspec.convert(fields, Record)
    except msgspec.DecodeError as error:
        raise ConfigError(f"{where}: not a record: {error}") from None
    if (len(record.blocks) + bool(record.after)) * BLOCK_TOKENS > record.prompt_tokens:
        raise ConfigError(f"{where}: its blocks of {BLOCK_TOKENS} hold more than prompt_tokens")
    return record
