"""The one renderer: a conversation as prompt text, through the checkpoint's template in a sandbox."""

import json
import re
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import msgspec
from jinja2 import TemplateSyntaxError, meta
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from pydantic_core import from_json

from braid.api.dialects.body import mended
from braid.api.dialects.schema import Called, Chat, Function, Json, Message, Part
from braid.api.errors import ApiError
from braid.api.parsing.formats import END_THINK, QWEN_3, THINK, format_of
from braid.api.prompt.escape import BREAK, Escaper, unescaped
from braid.config import ConfigError

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_OPEN_END = "braid-continue-4f1c9a"  # Marks where a final message that is to be continued ends.
_JSON = json.JSONEncoder(ensure_ascii=False)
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
    text = json.dumps(value, ensure_ascii=False, **options) if options else _JSON.encode(value)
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
        self._defaults = special_tokens | _switched(defaults)
        self._defers_tools = "defer_loading" in source and "tool_reference" in source

        user, reply = {"role": "user", "content": "probe_user"}, {"role": "assistant", "content": "probe_reply"}
        self._has_developer = "probe_rule" in self._try({"role": "developer", "content": "probe_rule"}, user)
        late = self._try(user, reply, {"role": "system", "content": "probe_rule"}, user)
        self._has_late_system = late.find("probe_rule") > late.find("probe_reply")

        def called(arguments: str | Json) -> str:
            call = {"id": "probe0000", "type": "function", "function": {"name": "probe_tool", "arguments": arguments}}
            return self._try(user, reply | {"content": "", "tool_calls": [call]})

        as_object = called({"probe_key": 1})
        self._wants_objects = "probe_key" in as_object and "'probe_key'" not in as_object
        rendered = as_object if self._wants_objects else called('{"probe_key": 1}')
        self._writes_calls = "probe_tool" in rendered
        # A template that knows nothing of tools gets them as plain text, in the commonest format.
        self.call_format = format_of(rendered, "probe_tool") if self._writes_calls else QWEN_3
        self._escape = Escaper(markup)
        # The model's own text keeps the markers that it writes, so that a replay or a prefill has its tokens.
        written = THINK + END_THINK + (self.call_format.example if self.call_format else "")
        self._escape_said = Escaper(spelling for spelling in markup if spelling not in written)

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

    def variables(self, chat: Chat) -> tuple[Json, dict[int, int]]:
        """Also, by its identity, each message's number in the request."""
        if chat.continue_final_message and chat.add_generation_prompt:
            raise ApiError("continue_final_message excludes add_generation_prompt", "continue_final_message")
        functions = {tool.function.name: tool.function for tool in chat.tools}
        numbered = self._conversation(chat.messages, functions)
        messages = list(numbered.values())
        listed = [function for function in functions.values() if self._defers_tools or not function.defer_loading]
        if listed and not self._lists_tools:
            self._announce(messages, listed)
        if chat.continue_final_message:
            if not isinstance(messages[-1]["content"], str):
                raise ApiError("The final message has no text to continue", "continue_final_message")
            messages[-1]["content"] += _OPEN_END
        effort = chat.reasoning_effort
        variables = (
            self._defaults
            | (_switched({"reasoning_effort": effort, "enable_thinking": effort != "none"}) if effort else {})
            | _switched(self._escape.value(chat.chat_template_kwargs))
            | {
                "messages": messages,
                "tools": self._escape.value([self._declared(function) for function in listed]) or None,
                "add_generation_prompt": chat.add_generation_prompt is not False and not chat.continue_final_message,
            }
        )
        return variables, {id(message): number for number, message in numbered.items()}

    def _try(self, *messages: Json) -> str:
        try:
            return self._template.render(self._defaults | {"messages": list(messages), "add_generation_prompt": False})
        except Exception:
            return ""

    def _conversation(self, given: list[Message], functions: dict[str, Function]) -> dict[int, Json]:
        messages, more_system = dict[int, Json](), list[Any]()
        for number, message in enumerate(given):
            role = "system" if message.role == "developer" and not self._has_developer else message.role
            content, thought = self._content(message, functions)
            escape = self._escape_said if role == "assistant" else self._escape
            content = escape.text(content) if isinstance(content, str) else escape.value(content)
            if role == "system" and messages and not self._has_late_system:
                if len(messages) == 1 and messages[0]["role"] == "system":
                    more_system.append(content)
                    continue
                role = "user"  # In place: moving it to the top would change every cached token after it.
            entry: Json = {"role": role, "content": content}
            thought = escape.text(message.reasoning or message.reasoning_content or thought)
            # Without the field, templates cut the content at any end marker. That is right only after a start marker.
            if role == "assistant" and (thought or not str(content).lstrip().startswith(THINK)):
                entry |= {"reasoning_content": thought, "reasoning": thought}
            if role == "assistant" and message.tool_calls:
                calls = [
                    {"id": call.id or "", "type": "function", "function": self._called(call.function)}
                    for call in message.tool_calls
                ]
                entry["tool_calls"] = self._escape.value(calls)
            if message.tool_call_id:
                entry["tool_call_id"] = self._escape.text(message.tool_call_id)
            if message.name:
                entry["name"] = self._escape.text(message.name)
            messages[number] = entry if self._writes_calls else _as_plain_text(entry)
        if more_system:
            messages[0]["content"] = "\n\n".join([messages[0]["content"], *more_system])
        return messages

    def _content(self, message: Message, functions: dict[str, Function]) -> tuple[str | list[Json], str]:
        """A message's content for the template, and any reasoning that was sent among its parts."""
        if not isinstance(message.content, list):
            return message.content or "", ""
        parts = [Part("text", part) if isinstance(part, str) else part for part in message.content]
        loaded = [{"type": part.type, "name": part.name} for part in parts if part.type == "tool_reference"]
        if self._defers_tools and message.role == "tool" and loaded and len(loaded) == len(parts):
            return loaded, ""
        texts, thoughts = [], []
        for part in parts:
            if part.type in _TEXT_PARTS:
                texts.append(part.text or part.refusal or "")
            elif part.type in ("thinking", "reasoning"):
                thoughts.append(part.thinking or part.reasoning or part.text or "")
            elif part.type == "tool_reference":
                function = functions.get(part.name or "")
                texts.append(f"<tools>\n{_to_json(_definition(function))}\n</tools>" if function else part.name or "")
            elif part.type != "redacted_thinking":
                raise ApiError(f"This model takes only text, not content of type {part.type[:40]!r}", "messages")
        return "\n".join(texts), "\n".join(thoughts)

    def _called(self, called: Called) -> Json:
        arguments = called.arguments or "{}"
        if not self._wants_objects:
            return {"name": called.name, "arguments": arguments if isinstance(arguments, str) else _to_json(arguments)}
        if isinstance(arguments, str):
            try:  # A call that was cut short comes back in every later turn, and must not end the conversation.
                arguments = from_json(mended(arguments.encode()), allow_partial="trailing-strings")
            except ValueError:
                arguments = {}
        return {"name": called.name, "arguments": arguments if isinstance(arguments, dict) else {}}

    def _declared(self, function: Function) -> Json:
        deferred = {"defer_loading": True} if function.defer_loading else {}
        return {"type": "function", "function": _definition(function) | deferred}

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


def _as_plain_text(message: Json) -> Json:
    """Calls and results for a template that has only system, user and assistant text."""
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if calls := [call["function"] for call in message.pop("tool_calls", [])]:
        texts = [QWEN_3.written(call["name"], call["arguments"]) for call in calls]
        message["content"] = "\n".join(filter(None, [message["content"], *texts]))
    return message


def _switched(variables: Json) -> Json:
    """Families name the thinking switch in two ways. Either name sets both."""
    variables = {name: value for name, value in variables.items() if value is not None}
    switch = variables.get("enable_thinking", variables.get("thinking"))
    return variables if switch is None else variables | {"enable_thinking": switch, "thinking": switch}
