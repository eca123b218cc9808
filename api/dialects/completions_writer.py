"""Writes an answer in OpenAI's two older dialects: chat completions and plain completions."""

import secrets
from dataclasses import dataclass
from itertools import accumulate

from msgspec import Raw, json

from braid.api.dialects.chat import LEGACY_KIND
from braid.api.dialects.conversation import Chat
from braid.api.dialects.custom_input import CustomInput
from braid.api.dialects.events import Delta
from braid.api.dialects.reply import event
from braid.api.dialects.schema import CompletionRequest, Json, StreamOptions
from braid.api.errors import ApiError
from braid.api.generation import Generation
from braid.protocol import Logprob

DONE = b"data: [DONE]\n\n"
LOGPROB_FLOOR = -9999.0


def _floored(value: float) -> float:
    return value if value > LOGPROB_FLOOR else LOGPROB_FLOOR


def _encoded(entry: object) -> Raw:
    """One token's scores. Encoding a long answer's in one call would hold the GIL, and so every stream."""
    return Raw(json.encode(entry))


class _Writer:
    def __init__(self, generation: Generation, prefix: str, kind: str) -> None:
        self._generation = generation
        self._options = generation.job.options
        self._head = {
            "id": f"{prefix}-{generation.id}",
            "object": kind,
            "created": generation.created,
            "model": generation.model,
        }
        asked = self._options.stream_options or StreamOptions()
        self._final_usage = asked.include_usage
        self._running_usage = asked.continuous_usage_stats

    def ping(self) -> bytes:
        return b": keep-alive\n\n"

    def end(self) -> bytes:
        return (event(self._head | {"choices": [], "usage": self._usage()}) if self._final_usage else b"") + DONE

    def failure(self, error: ApiError) -> bytes:
        return event(error.openai()) + DONE

    def _chunk(self, choice: Json, **more: object) -> bytes:
        if self._running_usage:
            more["usage"] = self._usage()
        return event({**self._head, "choices": [choice], **more})

    def _choice(self, delta: Delta, /, **fields: object) -> Json:
        choice = {"index": delta.index, **fields, "finish_reason": delta.finish, "stop_reason": delta.stop_reason}
        if self._options.return_token_ids:
            choice["token_ids"] = delta.tokens
        return choice

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }

    def _spelled(self, token: int) -> str:
        if self._options.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._generation.tokenizer.bytes_of(token).decode(errors="replace")

    def _prompt_logprobs(self, index: int) -> Json:
        """The `prompt_logprobs` field of choice `index`, if it was asked for."""
        if (count := self._options.prompt_logprobs) is None:
            return {}
        scores = self._generation.prompt_logprobs[index // self._options.n]
        entries: list[Raw | None] = [None]
        for token, score in zip(self._generation.job.requests[index].prompt[1:], scores, strict=True):
            ranked = [(token, score.value, score.rank)]
            ranked += zip(score.top_ids, score.top_values, range(1, count + 1), strict=False)
            entry = {
                str(one): {"logprob": _floored(value), "rank": rank, "decoded_token": self._spelled(one)}
                for one, value, rank in ranked
            }
            entries.append(_encoded(entry))
        return {"prompt_logprobs": entries}


@dataclass
class _Calls:
    """One choice's calls so far."""

    count: int = 0
    custom: CustomInput | None = None  # While the latest is a custom tool's.


class ChatWriter(_Writer):
    def __init__(self, generation: Generation, chat: Chat, reasoning_field: str) -> None:
        super().__init__(generation, "chatcmpl", "chat.completion.chunk" if chat.stream else "chat.completion")
        self._chat = chat
        self._reasoning_fields = ("reasoning", "reasoning_content") if reasoning_field == "both" else (reasoning_field,)
        self._calls: dict[int, _Calls] = {}  # Of each choice that has opened.
        self._legacy = any(tool.kind == LEGACY_KIND for tool in chat.tools.known.values())

    def delta(self, delta: Delta) -> bytes:
        data = b""
        if delta.index not in self._calls:
            opening = {"index": delta.index, "delta": {"role": "assistant", "content": ""}}
            about = {} if self._calls else self._about_prompt()
            data = self._chunk(opening | {"logprobs": None, "finish_reason": None}, **about)
        message = self._message(delta)
        if delta.pieces or delta.finish or delta.logprobs or self._chat.return_token_ids or self._running_usage:
            data += self._chunk(self._chat_choice(delta, delta=message))
        return data

    def whole(self, choices: list[Delta]) -> Json:
        written = []
        for choice in choices:
            message: Json = {"role": "assistant", "refusal": None} | dict.fromkeys(self._reasoning_fields)
            message |= self._message(choice)
            for call in message.get("tool_calls", ()):
                del call["index"]
            if not any(map(message.get, ("tool_calls", "function_call", *self._reasoning_fields))):
                message["content"] = message["content"] or ""
            written.append(self._chat_choice(choice, message=message))
        extras = self._about_prompt() | self._prompt_logprobs(0)
        return self._head | {"choices": written, "usage": self._usage()} | extras

    def _message(self, delta: Delta) -> Json:
        message: Json = {"content": None}  # Some clients fail on a delta without the key.
        made = self._calls.setdefault(delta.index, _Calls())
        calls: list[Json] = []

        def extend(text: str) -> None:
            """The latest call's arguments, or its free text."""
            kind, field = ("custom", "input") if made.custom else ("function", "arguments")
            if not calls:
                calls.append({"index": made.count - 1, kind: {field: ""}})
            calls[-1][kind][field] += text

        def finish_custom() -> None:
            if made.custom and (rest := made.custom.finish()):
                extend(rest)

        for kind, text in delta.pieces:
            if kind == "call":
                finish_custom()
                calls.append(self._open_call(made, text))
            elif kind == "arguments":
                extend(made.custom.feed(text) if made.custom else text)
            else:
                for name in self._reasoning_fields if kind == "reasoning" else ("content",):
                    message[name] = (message.get(name) or "") + text
        if delta.finish:
            finish_custom()
        if calls:
            message |= {"function_call": calls[0]["function"]} if self._legacy else {"tool_calls": calls}
        return message

    def _open_call(self, made: _Calls, name: str) -> Json:
        tool = self._chat.tools.known.get(name)
        made.custom = CustomInput() if tool and tool.kind == "custom" else None
        made.count += 1
        call = {"index": made.count - 1, "id": f"call_{secrets.token_hex(12)}"}
        if made.custom:
            return call | {"type": "custom", "custom": {"name": name, "input": ""}}
        return call | {"type": "function", "function": {"name": name, "arguments": ""}}

    def _chat_choice(self, source: Delta, **fields: object) -> Json:
        logprobs = None
        if self._chat.logprobs:
            entries = [
                _encoded(
                    self._entry(token, score.value)
                    | {"top_logprobs": list(map(self._entry, score.top_ids, score.top_values))}
                )
                for token, score in zip(source.tokens, source.logprobs, strict=True)
            ]
            logprobs = {"content": entries, "refusal": None}
        choice = self._choice(source, **fields, logprobs=logprobs)
        if source.finish == "tool_calls" and self._chat.tool_choice.named:
            choice["finish_reason"] = "stop"
        elif source.finish == "tool_calls" and self._legacy:
            choice["finish_reason"] = "function_call"
        return choice

    def _entry(self, token: int, value: float) -> Json:
        spelling = list(self._generation.tokenizer.bytes_of(token))
        return {"token": self._spelled(token), "logprob": _floored(value), "bytes": spelling}

    def _about_prompt(self) -> Json:
        job = self._generation.job
        about: Json = {}
        if self._chat.return_token_ids:
            about["prompt_token_ids"] = job.prompts[0].tolist()
        about |= self._generation.extras
        if self._chat.return_prompt_text:
            about["prompt_text"] = job.prompt_text
        return about


class CompletionWriter(_Writer):
    def __init__(self, generation: Generation, body: CompletionRequest) -> None:
        super().__init__(generation, "cmpl", "text_completion")
        self._body = body
        self._offsets: dict[int, int] = {}  # Where the next token begins, in each choice that has opened.

    def delta(self, delta: Delta) -> bytes:
        return self._chunk(self._written(delta))

    def whole(self, choices: list[Delta]) -> Json:
        written = [self._written(choice) | self._prompt_logprobs(choice.index) for choice in choices]
        return self._head | {"choices": written, "usage": self._usage()}

    def _written(self, delta: Delta) -> Json:
        text = "".join(piece.text for piece in delta.pieces)
        tokens = delta.tokens
        scores: list[Logprob | None] = [*delta.logprobs]
        if self._body.echo and delta.index not in self._offsets:
            prompt = self._generation.job.requests[delta.index].prompt.tolist()
            given = self._body.prompts[delta.index // self._body.n]
            as_given = isinstance(given, str) and self._body.truncate_prompt_tokens is None
            text = (given if as_given else self._generation.tokenizer.decode(prompt)) + text
            tokens = prompt + tokens
            scores = [None, *self._generation.prompt_logprobs[delta.index // self._body.n], *scores]
        logprobs = None
        offset = self._offsets.get(delta.index, 0)
        if self._body.logprobs is not None:
            # A character is counted at its first byte.
            sizes = (
                sum(byte & 0xC0 != 0x80 for byte in self._generation.tokenizer.bytes_of(token)) for token in tokens
            )
            *offsets, offset = accumulate(sizes, initial=offset)
            logprobs = {
                "tokens": list(map(self._spelled, tokens)),
                "token_logprobs": [score and _floored(score.value) for score in scores],
                "top_logprobs": [
                    score and _encoded(self._top(token, score)) for token, score in zip(tokens, scores, strict=True)
                ],
                "text_offset": offsets,
            }
        choice = self._choice(delta, text=text, logprobs=logprobs)
        if self._body.return_token_ids and delta.index not in self._offsets:
            choice["prompt_token_ids"] = self._generation.job.requests[delta.index].prompt.tolist()
        self._offsets[delta.index] = offset
        return choice

    def _top(self, token: int, score: Logprob) -> dict[str, float]:
        top: dict[str, float] = {}
        best = zip(score.top_ids[: self._body.logprobs], score.top_values, strict=False)
        for one, value in (*best, (token, score.value)):
            top.setdefault(self._spelled(one), _floored(value))  # Of tokens with one spelling, the likeliest.
        return top
