"""The one renderer: a conversation as prompt text, through the checkpoint's template in a sandbox."""

import json
import re
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from types import BuiltinMethodType
from typing import Any, NoReturn, get_args

import msgspec
from jinja2 import TemplateSyntaxError, meta
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from pydantic_core import from_json

from braid.api import limits
from braid.api.dialects.body import check_counts, replace_lone_surrogates
from braid.api.dialects.conversation import Call, Chat, Message, one_call_a_turn
from braid.api.dialects.parts import Loaded, Media, MediaKind, Note, Reasoning
from braid.api.dialects.schema import Function, Json
from braid.api.errors import ApiError
from braid.api.parsing.formats import END_THINK, QWEN_3, THINK, format_of
from braid.api.prompt import numbers
from braid.api.prompt.escape import BREAK, Escaper, unescaped
from braid.config import ConfigError

_OPEN_END = "braid-continue-4f1c9a"  # Marks where a final message that is to be continued ends.
_FRACTION = re.compile(r"[0-9][.eE][-+0-9]")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS = {(str, "strip"), (dict, "items"), *((LoopContext, name) for name in ("index0", "first", "last"))}


class _Sandbox(ImmutableSandboxedEnvironment):
    """Takes short cuts to what the sandbox always allows. Its checks are most of what a long history costs."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        harmless = (kind, attribute) in _HARMLESS or (kind is Namespace and not attribute.startswith("_"))
        if harmless and (value := getattr(obj, attribute, None)) is not None:
            return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, _loop_vars: Any = None, **kwargs: Any) -> Any:
        if type(obj) in (Macro, BuiltinMethodType) and not kwargs:
            return obj(*args)
        return super().call(context, obj, *args, _loop_vars=_loop_vars, **kwargs)


def _refuse(message: str) -> NoReturn:
    raise ApiError(f"The chat template refused the messages: {unescaped(str(message))[:200]}", "messages")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    text = numbers.dumps(value, **options)
    return re.sub(f"[^\0-~{BREAK}]+", lambda found: json.dumps(found[0])[1:-1], text) if ensure_ascii else text


class Template:
    """What a template can do is found by trying it once, so no family needs a flag."""

    def __init__(self, source: str, special_tokens: dict[str, str], defaults: Json, markup: list[str]) -> None:
        """`markup`: the spellings of the tokens that only the template may write."""
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)  # A training mask, no more.
        source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
        try:
            self._lists_tools = "tools" in meta.find_undeclared_variables(tree := sandbox.parse(source))
            self._template = sandbox.from_string(tree)
        except TemplateSyntaxError as error:
            raise ConfigError(f"the chat template is not valid Jinja: line {error.lineno}: {error}") from error
        self.sandbox = sandbox
        self.source = source
        self._defaults = special_tokens | _with_both_names(defaults)

        user = {"role": "user", "content": "probe_user"}
        reply = {"role": "assistant", "content": "probe_reply"}
        self._has_developer = "probe_rule" in self._try({"role": "developer", "content": "probe_rule"}, user)
        late = self._try(user, reply, {"role": "system", "content": "probe_rule"}, user)
        self._has_late_system = late.find("probe_rule") > late.find("probe_reply")

        tool = {"type": "function", "function": {"name": "probe_tool", "description": "", "parameters": {}}}
        rule = {"role": "system", "content": "probe_rule"}
        self._needs_user = bool(self._try(user, tools=[tool])) and not self._try(rule, tools=[tool])
        unthinking = self._try(user, add_generation_prompt=True, **_with_both_names({"enable_thinking": False}))
        self._always_thinks = unthinking.rstrip().endswith(THINK)
        self._media_notes = {kind: self._media_note(kind) for kind in get_args(MediaKind)}

        def called(arguments: str | Json, count: int = 1) -> str:
            call = {"id": "probe0000", "type": "function", "function": {"name": "probe_tool", "arguments": arguments}}
            return self._try(user, reply | {"content": "", "tool_calls": [call] * count})

        as_object = called({"probe_key": 1})
        self._wants_objects = "probe_key" in as_object and "'probe_key'" not in as_object
        rendered = as_object if self._wants_objects else called('{"probe_key": 1}')
        self._writes_calls = "probe_tool" in rendered
        self._one_call_a_turn = self._writes_calls and not called({} if self._wants_objects else "{}", 2)
        # A template that knows nothing of tools gets them as plain text, in the commonest format.
        self.call_format = format_of(rendered, "probe_tool") if self._writes_calls else QWEN_3
        self._escape = Escaper(markup)
        # The model's own text keeps the markers that it writes, so that a replay or a prefill has its tokens.
        written = THINK + END_THINK + (self.call_format.example if self.call_format else "")
        self._escape_assistant = Escaper(spelling for spelling in markup if spelling not in written)

    def render(self, chat: Chat) -> str:
        """The caller's text comes out escaped."""
        variables, _ = self.variables(chat)
        try:
            text = self._template.render(variables)
        except ApiError:
            raise
        except Exception as error:  # A template is a program, and its input is the caller's.
            raise ApiError(f"The chat template failed on these messages ({type(error).__name__})", "messages") from None
        if chat.continue_final_message:
            text, found, _ = text.rpartition(_OPEN_END)
            if not found:
                raise ApiError("The chat template leaves out the final message", "continue_final_message")
        return text

    def variables(self, chat: Chat) -> tuple[Json, dict[int, str]]:
        """What the template is given, and by each message's identity, where it is in the request."""
        if chat.continue_final_message and chat.add_generation_prompt:
            raise ApiError("continue_final_message excludes add_generation_prompt", "continue_final_message")
        if self._wants_objects:
            given = (call.arguments for message in chat.messages for call in message.calls)
            texts = [text.encode() for text in given if isinstance(text, str)]
            check_counts(texts, "The arguments of the calls", limits.JSON_VALUES)
        messages, paths = self._conversation(chat.messages)
        listed = chat.tools.listed
        if listed and not self._lists_tools:
            self._announce(messages, listed)
        if self._needs_user and not any(map(_is_question, messages)):
            messages.insert(int(messages[0]["role"] == "system"), {"role": "user", "content": ""})
        if chat.continue_final_message:
            messages[-1]["content"] += _OPEN_END
        effort = chat.reasoning_effort
        tools = [{"type": "function", "function": _definition(function)} for function in listed]
        variables = (
            self._defaults
            | _with_both_names({"reasoning_effort": effort, "enable_thinking": effort and effort != "none"})
            | _with_both_names({"enable_thinking": chat.enable_thinking, "clear_thinking": chat.clear_thinking})
            | _with_both_names(self._escape.value(chat.chat_template_kwargs))
            | {
                "messages": messages,
                "tools": self._escape.value(tools) or None,
                "add_generation_prompt": chat.add_generation_prompt is not False and not chat.continue_final_message,
            }
        )
        wants_least = variables.get("enable_thinking") is False or variables.get("reasoning_effort") == "minimal"
        if self._always_thinks and wants_least:  # GLM-5.3 knows neither request, and would think its hardest.
            variables["reasoning_effort"] = "low"
        return variables, paths

    def _try(self, *messages: Json, **variables: Any) -> str:
        variables = {"messages": list(messages), "add_generation_prompt": False} | variables
        try:
            return self._template.render(self._defaults | variables)
        except Exception:
            return ""

    def _media_note(self, kind: MediaKind) -> str:
        """The template's own words for what the model cannot take, if it writes words rather than placeholders."""
        parts = [{"type": "text", "text": "probe_start"}, {"type": kind}, {"type": "text", "text": "probe_end"}]
        rendered = self._try({"role": "user", "content": parts})
        own = rendered.partition("probe_start")[2].partition("probe_end")[0].strip()
        if len(own.split()) > 3 and "{" not in own:
            return own
        return f"[The {kind} was left out: you can read only text.]"

    def _conversation(self, given: list[Message]) -> tuple[list[Json], dict[int, str]]:
        messages: list[Json] = []
        paths: dict[int, str] = {}
        more_system: list[str] = []
        for message in one_call_a_turn(given) if self._one_call_a_turn else given:
            entry = self._entry(message)
            if entry["role"] == "system" and messages and not self._has_late_system:
                if len(messages) == 1 and messages[0]["role"] == "system":
                    more_system.append(entry["content"])
                    continue
                entry["role"] = "user"  # In place: moving it to the top would change every cached token after it.
            messages.append(entry if self._writes_calls else _as_plain_text(entry))
            paths[id(messages[-1])] = message.path
        if more_system:
            messages[0]["content"] = "\n\n".join([messages[0]["content"], *more_system])
        return messages, paths

    def _entry(self, message: Message) -> Json:
        role = "system" if message.role == "developer" and not self._has_developer else message.role
        content = self._content(message)
        entry: Json = {"role": role, "content": content}
        if role == "assistant":
            thoughts = [part.text for part in message.parts if isinstance(part, Reasoning)]
            thought = self._escape_assistant.text("\n".join(thoughts))
            # Without the field, templates cut the content at any end marker. That is right only after a start marker.
            if thought or not content.lstrip().startswith(THINK):
                entry |= {"reasoning_content": thought, "reasoning": thought}
            if message.calls:
                entry["tool_calls"] = self._escape.value([self._call(call) for call in message.calls])
        if message.call_id:
            entry["tool_call_id"] = self._escape.text(message.call_id)
        if message.name:
            entry["name"] = self._escape.text(message.name)
        return entry

    def _content(self, message: Message) -> str:
        """Its parts, escaped and on lines of their own. Tools that are loaded together share one list."""
        by_assistant = message.role == "assistant"
        lines = []
        for loading, parts in groupby(message.parts, lambda part: isinstance(part, Loaded)):
            texts = []
            for part in parts:
                if isinstance(part, str):
                    texts.append((self._escape_assistant if by_assistant else self._escape).text(part))
                elif isinstance(part, Media):
                    texts.append(self._media_notes[part.kind])
                elif isinstance(part, Loaded):
                    texts.append(self._escape.text(_to_json(_definition(part.function))))
                elif isinstance(part, Note) or not by_assistant:
                    texts.append(self._escape.text(part.text))
            lines += ["<tools>", *texts, "</tools>"] if loading else texts
        return "\n".join(lines)

    def _call(self, call: Call) -> Json:
        arguments = call.arguments or "{}"
        if self._wants_objects and isinstance(arguments, str):
            arguments = _as_object(arguments)
        elif not self._wants_objects and not isinstance(arguments, str):
            arguments = _to_json(arguments)
        return {"id": call.id or "", "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _announce(self, messages: list[Json], functions: list[Function]) -> None:
        """Lists the tools after the system text, for a template that does not."""
        if (form := self.call_format) is None:
            raise ApiError("The chat template has no place for tools", "tools")
        tools = self._escape.text("\n".join(_to_json(_definition(function)) for function in functions))
        text = f"You can call these tools:\n{tools}\n\nTo call one, write:\n{form.example}"
        if messages[0]["role"] == "system":
            messages[0]["content"] += f"\n\n{text}"
        else:
            messages.insert(0, {"role": "system", "content": text})


def _definition(function: Function) -> Json:
    return msgspec.to_builtins(Function(function.name, function.description, function.parameters))


def _as_object(arguments: str) -> Json:
    """A call that was cut short or is malformed comes back in every later turn, and must not end the conversation."""
    text = replace_lone_surrogates(arguments.encode())
    try:
        value = from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        return {"arguments": arguments} if arguments.strip() not in ("", "null") else {}
    if _FRACTION.search(arguments):
        with suppress(ValueError):
            return numbers.loads(text.decode())
    return value


def _is_question(message: Json) -> bool:
    return message["role"] == "user" and not message["content"].lstrip().startswith("<tool_response>")


def _as_plain_text(message: Json) -> Json:
    """Calls and results for a template that has only system, user and assistant text."""
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if calls := [call["function"] for call in message.pop("tool_calls", [])]:
        texts = [QWEN_3.written(call["name"], call["arguments"]) for call in calls]
        message["content"] = "\n".join(filter(None, [message["content"], *texts]))
    return message


def _with_both_names(variables: Json) -> Json:
    """Families name their two switches for thinking differently. Either name of one sets both."""
    variables = {name: value for name, value in variables.items() if value is not None}
    if (switch := variables.get("enable_thinking", variables.get("thinking"))) is not None:
        variables |= {"enable_thinking": switch, "thinking": switch}
    if "clear_thinking" in variables:
        variables.setdefault("preserve_thinking", not variables["clear_thinking"])
    elif "preserve_thinking" in variables:
        variables["clear_thinking"] = not variables["preserve_thinking"]
    return variables
