"""The one request type. It is OpenAI's chat request, and the other dialects translate into it."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from braid.api import limits
from braid.api.errors import ApiError
from braid.protocol import MAX_TOP_LOGPROBS

T = TypeVar("T")
Json = dict[str, Any]
TOOL_NAME = rf"[\w.:/-]{{1,{limits.NAME_CHARS}}}"
_SURROGATES = re.compile(rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")
# Fields that would change the answer elsewhere. They are refused, rather than ignored, unless they are empty.
_NOT_SERVED = (
    "use_beam_search", "best_of", "suffix", "functions", "chat_template", "documents", "prompt_embeds",
    "logits_processors", "repetition_detection", "guided_whitespace_pattern", "structural_tag", "audio", "mcp_servers",
)  # fmt: skip

Count = Annotated[int, Meta(ge=0, lt=2**63 - 1)]
Positive = Annotated[int, Meta(ge=1, lt=2**63 - 1)]
CountOrOff = Annotated[int, Meta(ge=-1, lt=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Label = Annotated[str, Meta(min_length=1, max_length=1024)]
Stop = Annotated[str, Meta(min_length=1, max_length=limits.STOP_CHARS)]
Stops = Annotated[list[Stop], Meta(max_length=limits.STOPS)]
ToolName = Annotated[str, Meta(pattern=rf"^{TOOL_NAME}\Z")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Constraint(Struct):
    """`structured_outputs`: exactly one field is set."""

    json: Json | str | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Json | str | None = None

    # Named so that they are refused rather than ignored.
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: Label | None = None


class Options(Struct, kw_only=True):
    """Sampling and stopping. Every dialect takes these; None falls back on the server's defaults."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] = 1
    max_tokens: Count | None = None
    max_completion_tokens: Positive | None = None
    min_tokens: Count = 0

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_k: CountOrOff | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    logit_bias: Annotated[dict[str, float], Meta(max_length=limits.LOGIT_BIASES)] = {}
    allowed_token_ids: Annotated[list[Count], Meta(min_length=1)] | None = None
    bad_words: Annotated[list[Stop], Meta(max_length=limits.BAD_WORDS)] = []
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None

    stop: Stop | Stops = []
    stop_token_ids: Annotated[list[Count], Meta(max_length=limits.STOPS)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: CountOrOff | None = None
    truncation_side: Literal["left", "right"] = "left"

    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | None = None
    cache_salt: Label | None = None
    session_id: Label | None = None
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    response_format: Json | None = None
    structured_outputs: Constraint | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    guided_grammar: str | None = None

    def __post_init__(self) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    @property
    def repeats_prompt(self) -> bool:
        return self.return_token_ids or self.prompt_logprobs is not None


class Conversing(Options, kw_only=True):
    """What the three chat dialects share beyond sampling."""

    chat_template_kwargs: Json = {}
    reasoning_effort: Effort | None = None
    thinking_token_budget: CountOrOff | None = None
    include_reasoning: bool = True
    parallel_tool_calls: bool = True


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    reasoning: str | None = None
    name: str | None = None  # Of the deferred tool that a `tool_reference` loads.


class Called(Struct):
    name: str
    arguments: str | Json | None = None


class Call(Struct):
    function: Called
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part | str] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    function_call: None = None  # The form before `tool_calls`: refused rather than left out of the prompt.


class Translated(Message):
    """A message of another dialect."""

    path: str = ""  # Where it starts in that dialect's body.


class Function(Struct, omit_defaults=True):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] | None = None


class Named(Struct):
    function: Called


class Chat(Conversing, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Named = "auto"
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    return_prompt_text: bool = False
    echo: bool = False  # Named so that it is refused rather than ignored.


class Completion(Options, kw_only=True):
    prompt: str | Annotated[list[Count | str | list[Count]], Meta(min_length=1)]
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: TopCount | None = None

    @property
    def repeats_prompt(self) -> bool:
        return self.echo or super().repeats_prompt

    @property
    def prompts(self) -> list[Any]:
        """Each is text or a list of ids, unless the request is malformed."""
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt


def parse(body: bytes) -> Json:
    """A request's JSON object, without its nulls, which mean "unset"."""
    try:
        try:
            value = msgspec.json.decode(body)
        except msgspec.DecodeError:
            value = msgspec.json.decode(mended(body))
    except ValueError as error:
        reason = error if isinstance(error, msgspec.DecodeError) else "it is not UTF-8"
        raise ApiError(f"The body is not valid JSON: {reason}") from None
    except RecursionError:
        raise ApiError(f"The body nests deeper than {limits.JSON_DEPTH} levels") from None
    if not isinstance(value, dict):
        raise ApiError("The body must be a JSON object")
    flat = "prompt" in value and body.count(b"[") + body.count(b"{") <= limits.JSON_DEPTH  # Spares long lists of ids.
    if not flat and too_deep(value):
        raise ApiError(f"The body nests deeper than {limits.JSON_DEPTH} levels")
    return {key: item for key, item in value.items() if item is not None}


def refuse_unserved(fields: Json) -> None:
    for name in _NOT_SERVED:
        if fields.get(name) and (name, fields[name]) != ("best_of", 1):
            raise ApiError(f"{name} is not supported", name)


def mended(text: bytes) -> bytes:
    """JSON with U+FFFD for each lone surrogate. JavaScript clients write one when they cut a string inside an emoji."""
    return _SURROGATES.sub(lambda found: rb"\ufffd" if found[1] else found[0], text)


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.JSON_DEPTH):
        level = [
            child
            for node in level
            for child in (node.values() if type(node) is dict else node)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True


def convert(value: Any, kind: type[T], path: str = "") -> T:
    """`value` as a `kind`, or a 400 that names the field. `path` is where it sits in the body."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, at, place = str(error).rpartition(" - at `$")
        problem, place = (problem, place.rstrip("`")) if at else (place, "")
        param = (path + place).lstrip(".") or None
        problem = re.sub(r"^(Invalid (?:enum )?value) .*", r"\1", problem, flags=re.S)  # It may be any text.
        raise ApiError(f"{param}: {problem}" if param else problem, param) from None


def as_chat(body: Conversing, **fields: Any) -> Chat:
    """Another dialect's request as a `Chat`: the fields that they share, under those it translated."""
    shared = {name: getattr(body, name) for name in Conversing.__struct_fields__}
    if body.n != 1:
        raise ApiError("n must be 1 on this route", "n")
    shared |= {"stream_options": None, "prompt_logprobs": None}
    return Chat(**shared | {name: value for name, value in fields.items() if value is not None})
