"""Requests in the Messages and Responses dialects, each sent both whole and streamed."""

import json

USER = {"role": "user", "content": "Hello"}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"name": "read", "input_schema": SCHEMA}
CODEX_TOOLS = [
    {"type": "function", "name": "read", "parameters": SCHEMA, "strict": False},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: DIFF"}},
    {"type": "namespace", "name": "mcp__fs", "description": "", "tools": [{"type": "function", "name": "read"}]},
    {"type": "web_search"},
]


def without_ids(value):
    if isinstance(value, dict):
        return {
            key: without_ids(item)
            for key, item in value.items()
            if key not in ("id", "call_id", "created_at", "completed_at")
        }
    return [without_ids(item) for item in value] if isinstance(value, list) else value


def message(api, **fields):
    """The whole message, after checking that the stream builds the same one."""
    body = {"messages": [USER], "max_tokens": 500} | fields
    whole = api.send("/v1/messages", body).json
    events = api.send("/v1/messages", body | {"stream": True}).events
    start, *middle, closing, stop = events
    assert [start["type"], closing["type"], stop["type"]] == ["message_start", "message_delta", "message_stop"]
    built, block, arguments = start["message"], None, ""
    for event in middle:
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            built["content"].append(block := event["content_block"])
        elif event["type"] == "content_block_stop":
            if arguments.endswith("}"):
                block["input"] = json.loads(arguments)
            block, arguments = None, ""
        elif (name := event["delta"]["type"].removesuffix("_delta")) == "input_json":
            arguments += event["delta"]["partial_json"]
        else:
            block[name] += event["delta"][name]
        assert event["index"] == len(built["content"]) - 1
    assert block is None and built["usage"]["input_tokens"] == whole["usage"]["input_tokens"]
    assert without_ids(built | closing["delta"] | {"usage": closing["usage"]}) == without_ids(whole)
    return whole


def response(api, **fields):
    """The whole response, after checking that the stream's deltas, items and last event all say the same."""
    body = {"input": "Hello"} | fields
    whole = api.send("/v1/responses", body).json
    events = api.send("/v1/responses", body | {"stream": True}).events
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert kinds[:2] + kinds[-1:] == ["created", "in_progress", whole["status"]]
    assert without_ids(events[-1]["response"]) == without_ids(whole)
    items = events[-1]["response"]["output"]
    for index, item in enumerate(items):
        own = [event for event in events if event.get("output_index") == index]
        assert own[0]["type"] == "response.output_item.added" and all(
            e.get("item_id", item["id"]) == item["id"] for e in own
        )
        text = (
            item["content"][0]["text"]
            if "content" in item
            else item.get("arguments", item.get("input"))
            if "name" in item
            else ""
        )
        assert "".join(event.get("delta", "") for event in own) == text
        withheld = (item["type"], item["status"]) == ("custom_tool_call", "incomplete")
        assert [event["item"] for event in own if event["type"].endswith("item.done")] == ([] if withheld else [item])
    return whole
