"""A conversation, into which all three chat dialects translate."""

from collections import defaultdict, deque
from copy import copy
from itertools import takewhile
from typing import Any, Literal

import msgspec
from msgspec import Struct

from braid.api import limits
from braid.api.dialects.parts import Note, Part, Reasoning
from braid.api.dialects.schema import ChatOptions, ConversationOptions, Function, Json
from braid.api.dialects.tools import Toolbox, ToolChoice
from braid.api.errors import ApiError

Role = Literal["system", "developer", "user", "assistant", "tool"]
LABEL_CHARS = 200  # Of a call's arguments, where a result must say which call it answers.
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give full and detailed answers."}


class Call(Struct):
    name: str
    arguments: str | Json | None = None
    id: str | None = None


class Message(Struct):
    role: Role
    path: str  # Where it starts in the request's body.
    parts: list[Part] = []
    calls: list[Call] = []
    call_id: str | None = None  # Of the call that it answers.
    name: str | None = None


class Chat(ChatOptions, kw_only=True):
    messages: list[Message]
    tools: Toolbox
    tool_choice: ToolChoice = ToolChoice()

    def callable_functions(self) -> list[Function]:
        names = self.tool_choice.names
        available = self.tools.available if self.tool_choice.mode != "none" else []
        return [function for function in available if names is None or function.name in names]


def as_chat(body: ConversationOptions, messages: list[Message], **translated: Any) -> Chat:
    """A dialect's request as a `Chat`: the fields that they share, under those that it translated."""
    if not 0 < len(messages) <= limits.MESSAGES:
        raise ApiError(f"A request needs from 1 to {limits.MESSAGES} messages", "messages")
    if isinstance(body, ChatOptions):
        shared = {name: getattr(body, name) for name in ChatOptions.__struct_fields__}
    elif body.n != 1:
        raise ApiError("n must be 1 on this route", "n")
    else:
        shared = {name: getattr(body, name) for name in ConversationOptions.__struct_fields__}
        shared |= {"stream_options": None, "prompt_logprobs": None}
    translated = {name: value for name, value in translated.items() if value is not None}
    chat = Chat(messages=_in_call_order(messages), **shared | translated)
    _add_hints(chat)
    if chat.tool_choice.mode == "required" and not chat.callable_functions():
        raise ApiError("tool_choice asks for a tool that is not in tools", "tool_choice")
    return chat


def _add_hints(chat: Chat) -> None:
    """Puts the fields that only advise the model into words, after the opening system messages."""
    form = (chat.response_format or {}).get("json_schema")
    purpose = form.get("description") if isinstance(form, dict) else None
    hints = [_VERBOSITY.get(chat.verbosity or ""), purpose and f"About the JSON that you must answer with: {purpose}"]
    if parts := list[Part](Note(hint) for hint in hints if hint):
        opening = list(takewhile(lambda message: message.role in ("system", "developer"), chat.messages[:-1]))
        chat.messages.insert(len(opening), Message("system", "preamble", parts))


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """For a template whose turns hold either text or one call. Each call is followed by its result."""
    split: list[Message] = []
    waiting: deque[Message] = deque()  # Calls that are not yet shown.
    for message in messages:
        if message.role == "tool" and waiting:
            split.append(waiting.popleft())
        elif waiting and not message.calls:
            split += waiting
            waiting.clear()
        if not message.calls or any(part and not isinstance(part, Reasoning) for part in message.parts):
            split.append(msgspec.structs.replace(message, calls=[]))
        waiting.extend(Message(message.role, message.path, calls=[call]) for call in message.calls)
    return [*split, *waiting]


def _in_call_order(messages: list[Message]) -> list[Message]:
    """Templates show no ids, so the model pairs the results after a turn with its calls by their order."""
    ordered: list[Message] = []
    earlier: dict[str, Call] = {}
    calls: list[Call] = []
    replies: list[Message] = []
    for message in messages:
        if message.role != "assistant":
            replies.append(message)
            continue
        if replies:
            ordered += _paired(calls, replies, earlier)
            calls = []
            replies = []
        ordered.append(message)
        calls += message.calls
        earlier.update((call.id, copy(call)) for call in message.calls if call.id)
    return ordered + _paired(calls, replies, earlier)


def _paired(calls: list[Call], replies: list[Message], earlier: dict[str, Call]) -> list[Message]:
    """The messages between two of the assistant's turns, with each result in its call's place."""
    results = [message for message in replies if message.role == "tool"]
    if [result.call_id for result in results] == [call.id for call in calls[: len(results)]]:
        return replies
    open_places: dict[str | None, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        open_places[call.id].append(place)
    placed: dict[int, Message] = {}
    unknown: list[Message] = []
    late: list[Message] = []  # For a call of an earlier turn, or one that already has a result.
    for result in results:
        if result.call_id and open_places[result.call_id]:
            placed[open_places[result.call_id].popleft()] = result
        elif result.call_id in earlier:
            late.append(msgspec.structs.replace(result, parts=[_label(earlier[result.call_id]), *result.parts]))
        else:
            unknown.append(result)
    empty = [place for place in range(len(calls)) if place not in placed]
    placed.update(zip(empty, unknown, strict=False))
    surplus = unknown[len(empty) :] + late

    def missing(call: Call) -> Message:
        return Message("tool", results[0].path, [Note("[This call has no result yet.]")], call_id=call.id)

    count = len(calls) if surplus else max(placed) + 1
    in_order = [placed.get(place) or missing(calls[place]) for place in range(count)] + surplus
    first = next(number for number, message in enumerate(replies) if message.role == "tool")
    return [*replies[:first], *in_order, *(message for message in replies[first:] if message.role != "tool")]


def _label(call: Call) -> Note:
    if not isinstance(call.arguments, str):
        call.arguments = msgspec.json.encode(call.arguments).decode()  # Once, however many results it has.
    return Note(f"[A result of the earlier call {call.name[: limits.NAME_CHARS]} {call.arguments[:LABEL_CHARS]}]")
