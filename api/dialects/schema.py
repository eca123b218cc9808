"""The one request type. It is OpenAI's chat request, and the other dialects translate into it."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from braid.api import limits
from braid.api.errors import ApiError
from braid.protocol import MAX_TOP_LOGPROBS

Json = dict[str, Any]
TOOL_NAME = rf"[\w.:/-]{{1,{limits.NAME_CHARS}}}"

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


class Unserved(Struct, kw_only=True):
    """Fields that change the answer on other servers. Each is refused unless it is empty or has its neutral value."""

    # OpenAI and Anthropic.
    audio: Any = None
    best_of: Any = 1
    compaction: Any = None
    container: Any = None
    functions: Any = None
    mcp_servers: Any = None
    moderation: Any = None
    suffix: Any = None

    # vLLM.
    chat_template: Any = None
    documents: Any = None
    guided_whitespace_pattern: Any = None
    kv_transfer_params: Any = None
    logits_processors: Any = None
    prompt_embeds: Any = None
    repetition_detection: Any = None
    structural_tag: Any = None
    use_beam_search: Any = None
    vllm_xargs: Any = None

    # SGLang and LMDeploy.
    custom_logit_processor: Any = None
    custom_params: Any = None
    do_preprocess: Any = True
    image_data: Any = None
    input_ids: Any = None
    lora_path: Any = None
    repetition_ngram_size: Any = None
    return_hidden_states: Any = None
    return_routed_experts: Any = None
    separate_reasoning: Any = True
    session_params: Any = None
    stop_regex: Any = None

    # The APIs of model publishers and gateways.
    enable_code_interpreter: Any = None
    enable_search: Any = None
    top_a: Any = None
    translation_options: Any = None
    typical_p: Any = 1


class Options(Unserved, kw_only=True):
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
    prompt_cache_key: str | None = None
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
        self.session_id = self.session_id or (self.prompt_cache_key or "")[:1024] or None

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


def refuse_unserved(body: Unserved) -> None:
    for name, neutral in msgspec.structs.asdict(Unserved()).items():
        value = getattr(body, name)
        if value != neutral and (value or neutral):
            raise ApiError(f"{name} is not supported", name)


def as_chat(body: Conversing, **fields: Any) -> Chat:
    """Another dialect's request as a `Chat`: the fields that they share, under those it translated."""
    shared = {name: getattr(body, name) for name in Conversing.__struct_fields__}
    if body.n != 1:
        raise ApiError("n must be 1 on this route", "n")
    shared |= {"stream_options": None, "prompt_logprobs": None}
    return Chat(**shared | {name: value for name, value in fields.items() if value is not None})
