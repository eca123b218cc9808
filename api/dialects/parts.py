"""A message's content in any dialect, as what a model of text alone can be shown. No type of content is refused."""

import base64
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from braid.api.dialects.body import convert
from braid.api.dialects.schema import Function, Json

MediaKind = Literal["image", "audio", "video"]


class Note(NamedTuple):
    """Text that the server wrote in place of something else. Even in an assistant's turn it is not the model's own."""

    text: str


class Reasoning(NamedTuple):
    text: str


class Media(NamedTuple):
    kind: MediaKind


class Loaded(NamedTuple):
    """A tool's definition, shown where the conversation loads it."""

    function: Function


Part = str | Note | Reasoning | Media | Loaded
Content = str | list[Json | str] | None

_MEDIA: dict[str, MediaKind] = {
    **dict.fromkeys(("image", "image_url", "input_image", "image_embeds", "computer_screenshot"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "output_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
}
# Fields that mean nothing to a model.
_OPAQUE = re.compile(r"id|call_id|tool_use_id|cache_control|caller|signature|fingerprint|encrypted_\w+")
_TOOL_DATA = ("input", "arguments", "output")  # Within these, any name may mean something.
_ENCODED = re.compile(r"data:[\w.+/-]*;base64,.*|[\w+/=-]{200,}|gAAAA[\w=-]+", re.S | re.A)


class _Block(Struct):
    """The fields of every type of part that has text."""

    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    reasoning: str | None = None
    encrypted_content: str | None = None
    title: str | None = None
    context: str | None = None
    source: Any = None
    content: Content = None
    file: Json | None = None
    file_data: str | None = None
    filename: str | None = None
    file_url: str | None = None
    video_id: str | None = None


class _Source(Struct):
    type: str | None = None
    data: str | None = None
    url: str | None = None
    content: Content = None


def parts_of(content: Content, path: str) -> list[Part]:
    """`path` is where the content sits in the body, for errors."""
    if not isinstance(content, list):
        return [content] if content else []
    return [part for number, block in enumerate(content) for part in block_parts(block, f"{path}[{number}]")]


def block_parts(block: Json | str, path: str) -> list[Part]:
    if isinstance(block, str):
        return [block]
    kind = type_of(block, "text" if "text" in block else "content", path)
    if kind in _MEDIA:
        return [Media(_MEDIA[kind])]
    if reader := _READERS.get(kind):
        return reader(convert(block, _Block, path), path)
    return [describe_block(block)]


def type_of(block: Json, default: str, path: str) -> str:
    kind = block.get("type") or default
    return kind if isinstance(kind, str) else convert(kind, str, f"{path}.type")


def describe_block(block: Json) -> Note:
    """Anything else, such as the work of a tool that another server ran: its type, and whatever it has to read."""
    fields = _readable({key: value for key, value in block.items() if key != "type"})
    return Note(f"[{block.get('type') or 'content'}] {msgspec.json.encode(fields).decode() if fields else ''}".rstrip())


def _readable(value: Any, *, every_field: bool = False) -> Any:
    if isinstance(value, list):
        return [_readable(item, every_field=every_field) for item in value]
    if isinstance(value, dict):
        if value.get("type") == "base64":
            return "(binary data)"
        return {
            key: _readable(item, every_field=every_field or key in _TOOL_DATA)
            for key, item in value.items()
            if every_field or not (item is None or _OPAQUE.fullmatch(key))
        }
    return "(binary data)" if isinstance(value, str) and _ENCODED.fullmatch(value) else value


def _text(block: _Block, path: str) -> list[Part]:
    return [block.text or block.refusal or ""]


def _reasoning(block: _Block, path: str) -> list[Part]:
    return [Reasoning(block.thinking or block.reasoning or block.text or "")]


def _encrypted(block: _Block, path: str) -> list[Part]:
    """Only OpenAI's servers encrypt it. What this server's model wrote for another agent comes back as plain text."""
    text = block.encrypted_content or ""
    return [Note("[Encrypted content was left out.]") if _ENCODED.fullmatch(text) else text]


def _file(block: _Block, path: str) -> list[Part]:
    file = convert(block.file, _Block, f"{path}.file") if block.file else block
    return _attachment(file.filename, file.file_url, _decoded(file.file_data))


def _document(block: _Block, path: str) -> list[Part]:
    source = convert(block.source or {}, _Source, f"{path}.source")
    body: list[Part] | None
    if source.type == "content":
        body = parts_of(source.content, f"{path}.source.content")
    else:
        body = parts_of(source.data, path) if source.type == "text" else _decoded(source.data)
    return [*parts_of(block.context, path), *_attachment(block.title, source.url, body)]


def _search_result(block: _Block, path: str) -> list[Part]:
    heading = Note(f"[Search result: {block.title or ''} ({block.source or ''})]")
    return [heading, *parts_of(block.content, f"{path}.content")]


def _video_reference(block: _Block, path: str) -> list[Part]:
    return [Note(f"[The video {block.video_id}]") if block.video_id else Media("video")]


def _attachment(name: str | None, url: str | None, body: list[Part] | None) -> list[Part]:
    if body is None:
        address = f"at {url}" if url and not url.startswith("data:") else None
        subject = " ".join(filter(None, ["The file", name, address]))
        return [Note(f"[{subject} was left out: you can read only plain text.]")]
    return [Note(f"[File: {name}]"), *body] if name else body


def _decoded(data: str | None) -> list[Part] | None:
    """A file in base64, bare or in a data URL. None unless it is text."""
    try:
        text = base64.b64decode((data or "").rpartition(";base64,")[2]).decode("utf-8-sig")
    except ValueError:
        return None
    return [text] if text and not text.startswith("%PDF") and "\0" not in text else None


_READERS: dict[str, Callable[[_Block, str], list[Part]]] = {
    **dict.fromkeys(("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"), _text),
    **dict.fromkeys(("thinking", "reasoning"), _reasoning),
    **dict.fromkeys(("file", "input_file"), _file),
    "redacted_thinking": lambda block, path: [],  # Another model's reasoning, which none but it can read.
    "encrypted_content": _encrypted,
    "document": _document,
    "search_result": _search_result,
    "input_video_reference": _video_reference,
}
