"""The tools that OpenAI and Anthropic define and that clients run.

A request names only their type, since those companies' models know them. Here they get a description and a schema.
"""

from typing import Any

from braid.api.dialects.schema import Function, Json

STRING: Json = {"type": "string"}
INTEGER: Json = {"type": "integer"}
NUMBER: Json = {"type": "number"}


def _object(required: Json | None = None, **optional: Json) -> Json:
    required = required or {}
    schema = {"type": "object", "properties": required | optional}
    return schema | {"required": list(required), "additionalProperties": False}


def _array(items: Json, about: str = "") -> Json:
    return {"type": "array", "items": items} | ({"description": about} if about else {})


def _one_of(*words: str) -> Json:
    return {"type": "string", "enum": list(words)}


def _tagged(name: str, required: Json | None = None, **optional: Json) -> Json:
    return _object({"type": _one_of(name)} | (required or {}), **optional)


def _about(schema: Json, description: str) -> Json:
    return schema | {"description": description}


# OpenAI's. A call's arguments are the fields of its item, so they are strict.

_XY = {"x": INTEGER, "y": INTEGER}
_KEYS = _array(STRING)
_ACTION = {
    "anyOf": [
        _tagged("click", {"button": _one_of("left", "right", "wheel", "back", "forward"), **_XY}, keys=_KEYS),
        _tagged("double_click", {**_XY, "keys": _KEYS}),
        _tagged("drag", {"path": _array(_object(_XY))}, keys=_KEYS),
        _tagged("keypress", {"keys": _KEYS}),
        _tagged("move", _XY, keys=_KEYS),
        _tagged("screenshot"),
        _tagged("scroll", {**_XY, "scroll_x": INTEGER, "scroll_y": INTEGER}, keys=_KEYS),
        _tagged("type", {"text": STRING}),
        _tagged("wait"),
    ]
}
_DIFF = (
    "For update_file, hunks that each start with a line '@@', followed by lines that start with ' ' (context), "
    "'-' or '+'. For create_file, every line starts with '+'. For delete_file, empty."
)
SHELL = Function(
    "shell",
    "Runs shell commands in order, and returns the output of each.",
    _object({"commands": _array(STRING)}, timeout_ms=INTEGER, max_output_length=INTEGER),
    strict=True,
)
LOCAL_SHELL = Function(
    "local_shell",
    "Runs one program, and returns its output.",
    _object(
        {"command": _array(STRING, "The program and its arguments.")},
        env={"type": "object", "additionalProperties": STRING},
        timeout_ms=INTEGER,
        user=STRING,
        working_directory=STRING,
    ),
    strict=True,
)
APPLY_PATCH = Function(
    "apply_patch",
    "Creates, changes or deletes one file.",
    _object(
        {"type": _one_of("create_file", "update_file", "delete_file"), "path": STRING, "diff": _about(STRING, _DIFF)}
    ),
    strict=True,
)
COMPUTER = Function(
    "computer",
    "Uses the mouse and keyboard. Positions are in pixels.",
    _object({"actions": _array(_ACTION)}),
    strict=True,
)
COMPUTER_PREVIEW = Function("computer", COMPUTER.description, _object({"action": _ACTION}), strict=True)
VIDEO_METADATA = Function(
    "video_metadata", "Gives a video's length and size.", _object({"video_id": STRING}), strict=True
)
VIDEO_READ = Function(
    "video_read",
    "Reads a part of a video.",
    _object(
        {
            "video_id": STRING,
            "start_seconds": NUMBER,
            "end_seconds": NUMBER,
            "modalities": _array(_one_of("frames", "audio")),
        },
        frames=_object({"fps": NUMBER}),
    ),
    strict=True,
)
TOOL_SEARCH = Function("tool_search", "Finds more tools, and makes them available.", _object({"query": STRING}))


# Anthropic's.

_POINT = _array(INTEGER, "[x, y] in pixels.")
_REGION = _array(INTEGER, "[left, top, right, bottom] in pixels.")
_DIRECTION = _one_of("up", "down", "left", "right")
_CHORD = _about(STRING, "A key, or keys joined by '+'.")
_CLICKS = ("left_click", "right_click", "middle_click", "double_click", "triple_click")
_VIEW_RANGE = _array(INTEGER, "For view: the first and last line, counted from 1.")

_COMPUTER_ACTIONS = {
    **{name: _object(coordinate=_POINT, text=_about(STRING, "Keys to hold meanwhile.")) for name in _CLICKS},
    **{name: _object() for name in ("screenshot", "cursor_position", "left_mouse_down", "left_mouse_up")},
    "left_click_drag": _object({"start_coordinate": _POINT, "coordinate": _POINT}, text=STRING),
    "mouse_move": _object({"coordinate": _POINT}),
    "scroll": _object({"scroll_direction": _DIRECTION, "scroll_amount": INTEGER}, coordinate=_POINT, text=STRING),
    "key": _object({"text": _CHORD}, repeat=INTEGER),
    "hold_key": _object({"text": _CHORD, "duration": _about(INTEGER, "Seconds.")}),
    "type": _object({"text": STRING}),
    "wait": _object({"duration": _about(INTEGER, "Seconds.")}),
    "zoom": _object({"region": _REGION}),
}
_FIRST_COMPUTER_ACTIONS = [
    "key",
    "type",
    "mouse_move",
    "left_click_drag",
    "screenshot",
    "cursor_position",
    *_CLICKS[:4],
]

_AT = _tagged("coordinate", _XY)
_ELEMENT = _tagged("ref", {"ref": _about(STRING, "From read_page or find.")})
_TARGET = {"anyOf": [_AT, _ELEMENT]}


def _in_tab(required: Json | None = None, **optional: Json) -> Json:
    return _object(required, **optional, tab_id=STRING)


_BROWSER_ACTIONS = {
    **{name: _in_tab({"target": _TARGET}, modifiers=STRING) for name in _CLICKS},
    **{name: _in_tab({"target": _AT}) for name in ("mouse_move", "left_mouse_down", "left_mouse_up")},
    **{name: _in_tab() for name in ("screenshot", "get_page_text", "read_console", "read_network")},
    **{name: _object() for name in ("list_tabs", "new_tab")},
    **{name: _object({"tab_id": STRING}) for name in ("switch_tab", "close_tab")},
    "navigate": _in_tab({"url": _about(STRING, "A URL, or back, forward or reload.")}),
    "read_page": _in_tab(filter=_one_of("all", "interactive"), depth=INTEGER, ref=STRING),
    "find": _in_tab({"query": _about(STRING, "The elements to find, in plain words.")}),
    "hover": _in_tab({"target": _TARGET}),
    "left_click_drag": _in_tab({"from": _AT, "target": _AT}),
    "scroll": _in_tab({"target": _AT, "scroll_direction": _DIRECTION}, scroll_amount=INTEGER),
    "scroll_to": _in_tab({"target": _ELEMENT}),
    "form_input": _in_tab({"target": _ELEMENT, "value": {"type": ["string", "number", "boolean"]}}),
    "file_upload": _in_tab({"target": _ELEMENT}, paths=_array(STRING), document_ids=_array(STRING)),
    "key": _in_tab({"text": _CHORD}, repeat=INTEGER),
    "hold_key": _in_tab({"text": _CHORD, "duration": _about(NUMBER, "Seconds.")}),
    "type": _in_tab({"text": STRING}),
    "javascript_exec": _in_tab({"text": _about(STRING, "The code to run in the page.")}),
    "wait": _in_tab({"duration": _about(NUMBER, "Seconds.")}),
    "zoom": _in_tab({"region": _REGION}),
}
TOOLSETS = {"browser": _BROWSER_ACTIONS, "computer": _COMPUTER_ACTIONS}
OFF_BY_DEFAULT = frozenset({"file_upload", "read_console", "read_network", "javascript_exec"})


def anthropic_tool(family: str, version: str, fields: dict[str, Any]) -> tuple[str, Json] | None:
    """A description and a schema, for a type such as `bash_20250124`. None for a tool that clients do not run."""
    if family == "bash":
        schema = _object(command=STRING, restart=_about({"type": "boolean"}, "Starts a new session instead."))
        return "Runs a command in a bash session that keeps its state between calls.", schema
    if family == "text_editor":
        # Later versions have no undo, and take the text to insert under a name of its own.
        undo = ["undo_edit"] if version < "20250429" else []
        insert = {"insert_text": STRING} if version >= "20250728" else {}
        command = _one_of("view", "create", "str_replace", "insert", *undo)
        edits = {"file_text": STRING, "old_str": STRING, "new_str": STRING, "insert_line": INTEGER, **insert}
        schema = _object({"command": command, "path": STRING}, view_range=_VIEW_RANGE, **edits)
        return "Views, creates and edits files. old_str must occur exactly once. insert adds after insert_line.", schema
    if family == "memory":
        command = _one_of("view", "create", "str_replace", "insert", "delete", "rename")
        texts = dict.fromkeys(
            ("path", "file_text", "old_str", "new_str", "insert_text", "old_path", "new_path"), STRING
        )
        schema = _object({"command": command}, **texts, insert_line=INTEGER, view_range=_VIEW_RANGE)
        return "Keeps files under /memories between conversations. View that folder before you start a task.", schema
    if family == "computer":
        actions = _FIRST_COMPUTER_ACTIONS if version < "20250124" else list(_COMPUTER_ACTIONS)
        actions = [action for action in actions if action != "zoom" or fields.get("enable_zoom")]
        arguments = {key: one for action in actions for key, one in _COMPUTER_ACTIONS[action]["properties"].items()}
        screen = f"{fields.get('display_width_px')} x {fields.get('display_height_px')}"
        schema = _object({"action": _one_of(*actions)}, **arguments | {"text": STRING})
        return f"Uses the mouse and keyboard, on a screen of {screen} pixels.", schema
    if family == "wait":
        limit = f" A wait lasts at most {most} seconds." if (most := fields.get("max_wait_seconds")) else ""
        return f"Waits until a call that is still running has a result.{limit}", _object(timeout_seconds=INTEGER)
    return None
