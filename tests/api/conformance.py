"""Holds every body and event that a test gets to the SDKs' types, and to the specs where those are at hand."""

import copy
import json
import lzma
from functools import cache
from pathlib import Path

import anthropic.types
import anthropic.types.beta
import jsonschema
import openai.pagination
import openai.types
import openai.types.chat
import openai.types.responses
from pydantic import TypeAdapter

SUITES = Path(__file__).resolve().parents[3] / "shared/cases/suites"
SPECS = {"openai": SUITES / "openai.openapi.json.xz", "open": SUITES / "open-responses.openapi.json"}
# By route: the SDK's type and the OpenAI spec's, for a whole body and then for an event.
OPENAI_TYPES = {
    "/v1/chat/completions": [
        (openai.types.chat.ChatCompletion, "CreateChatCompletionResponse"),
        (openai.types.chat.ChatCompletionChunk, "CreateChatCompletionStreamResponse"),
    ],
    "/v1/completions": [(openai.types.Completion, "CreateCompletionResponse")] * 2,
    "/v1/responses": [
        (openai.types.responses.Response, "Response"),
        (openai.types.responses.ResponseStreamEvent, "ResponseStreamEvent"),
    ],
}
ANTHROPIC_TYPES = [
    (anthropic.types.Message, anthropic.types.beta.BetaMessage),
    (anthropic.types.RawMessageStreamEvent, anthropic.types.beta.BetaRawMessageStreamEvent),
]
# The fields whose values a type may list. Other texts and numbers do not change whether a body is valid.
_LISTED = {"type", "object", "status", "role", "code", "reason", "finish_reason", "stop_reason", "effort", "mode"}
_LISTED |= {"tool_choice", "truncation", "service_tier", "execution", "syntax", "button"}
_checked = set()


def check(path, reply):
    if not path.startswith("/v1/"):
        return
    streamed = reply.headers["content-type"].startswith("text/event-stream")
    for value in reply.events if streamed else [reply.json]:
        if value != "[DONE]" and (shape := (path, streamed, _shape(value))) not in _checked:
            (_check_anthropic if path.startswith("/v1/messages") else _check_openai)(path, streamed, value)
            _checked.add(shape)


def _shape(value, key=None):
    if isinstance(value, dict):
        return frozenset((name, _shape(item, name)) for name, item in value.items())
    if isinstance(value, list):
        return (frozenset(_shape(item) for item in value),)
    return value if key in _LISTED else type(value)


def _check_anthropic(path, streamed, value):
    if value.get("type") == "error":
        # Anthropic's API answers a 413 with this type, which its SDK does not list.
        kinds = [] if value["error"]["type"] == "request_too_large" else [anthropic.types.ErrorResponse]
    elif path.endswith("count_tokens"):
        kinds = [anthropic.types.MessageTokensCount]
    else:
        kinds = [] if value == {"type": "ping"} else ANTHROPIC_TYPES[streamed]  # The SDK skips pings unread.
    for kind in kinds:
        _adapter(kind).validate_python(value, strict=True)


def _check_openai(path, streamed, value):
    if value.keys() == {"error"}:
        value, kind, name = value["error"], openai.types.ErrorObject, "Error"
    elif path == "/v1/models":
        kind, name = openai.pagination.SyncPage[openai.types.Model], "ListModelsResponse"
    elif path.startswith("/v1/models/"):
        kind, name = openai.types.Model, "Model"
    else:
        kind, name = OPENAI_TYPES[path][streamed]
    value = _less_what_openai_itself_sends_untyped(value, streamed)
    _adapter(kind).validate_python(value, strict=True)
    if "video_" not in json.dumps(value):  # That tool is newer than the spec.
        _fits(name, value)
    if path == "/v1/responses" and name != "Error" and (shared := _where_the_specs_agree(value)):
        _fits(_event_names("open")[value["type"]] if streamed else "ResponseResource", shared, "open")


def _less_what_openai_itself_sends_untyped(value, streamed):
    """Clients rely on these four, though the types do not allow them."""
    value = copy.deepcopy(value)
    for choice in value.get("choices", ()):
        if "text" in choice and streamed:  # A completion's chunks have no finish reason until the last.
            choice["finish_reason"] = choice["finish_reason"] or "stop"
        for name in ("token_logprobs", "top_logprobs") if "text" in choice and choice["logprobs"] else ():
            scores = choice["logprobs"][name]  # The first token of an echoed prompt has no score.
            choice["logprobs"][name] = scores[1:] if scores[:1] == [None] else scores
        for call in choice.get("delta", {}).get("tool_calls", ()):
            if call.get("type") == "custom":  # A chunk's type knows only functions.
                del call["type"]
    error = value.get("response", {}).get("error")
    if error and error["code"] == "context_length_exceeded":  # Codex compacts when it sees this code.
        error["code"] = "invalid_prompt"
    return value


def _where_the_specs_agree(value):
    """Less what OpenAI's spec has and Open Responses lacks. None if nothing is left."""
    items = ("message", "reasoning", "function_call")
    if "type" in value and value["type"] not in _event_names("open"):
        return None
    if "item" in value and value["item"]["type"] not in items:
        return None
    value = copy.deepcopy(value)
    response = value.get("response", value)
    if "output" in response:
        response["output"] = [item for item in response["output"] if item["type"] in items]
        response["tools"] = [tool for tool in response["tools"] if tool["type"] == "function"]
        choice = response["tool_choice"]
        if isinstance(choice, dict) and any(one["type"] != "function" for one in choice.get("tools", [choice])):
            response["tool_choice"] = "required"
        if response["reasoning"]["effort"] in ("minimal", "max"):
            response["reasoning"]["effort"] = None
        if "schema" in response["text"]["format"]:  # One spec requires an object here, and the other null.
            response["text"]["format"]["schema"] = None
    return value


def _fits(name, value, spec="openai"):
    if SPECS[spec].exists():
        if spec == "openai" and name == "ResponseStreamEvent":
            name = _event_names(spec)[value["type"]]
        error = jsonschema.exceptions.best_match(_validator(spec, name).iter_errors(value))
        assert error is None, f"{spec} {name}: {error.json_path}: {error.message[:300]}"


@cache
def _event_names(spec):
    """Each event's schema, by its type."""
    schemas = _components(spec)["schemas"] if SPECS[spec].exists() else {}
    return {
        kind: name
        for name, schema in schemas.items()
        if name.startswith("Response") and name.endswith("Event")
        for kind in schema.get("properties", {}).get("type", {}).get("enum", ())
    }


@cache
def _components(spec):
    def nullable(schema):
        """OpenAPI 3.0's way to allow null, which is no keyword of JSON Schema."""
        return {"anyOf": [schema, {"type": "null"}]} if schema.get("nullable") is True else schema

    data = SPECS[spec].read_bytes()
    return json.loads(lzma.decompress(data) if SPECS[spec].suffix == ".xz" else data, object_hook=nullable)[
        "components"
    ]


@cache
def _validator(spec, name):
    return jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": _components(spec)})


@cache
def _adapter(kind):
    return TypeAdapter(kind)
