"""The fields that the dialects share."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from braid.api import limits
from braid.api.errors import ApiError
from braid.protocol import MAX_TOP_LOGPROBS

Json = dict[str, Any]
TOOL_NAME = rf"[\w.:/-]{{1,{limits.NAME_CHARS}}}"

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**63 - 1)]
CountOrOff = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Label = Annotated[str, Meta(min_length=1, max_length=1024)]
Stop = Annotated[str, Meta(min_length=1, max_length=limits.STOP_CHARS)]
Stops = Annotated[list[Stop], Meta(max_length=limits.STOPS)]
ToolName = Annotated[str, Meta(pattern=rf"^{TOOL_NAME}\Z")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class StructuredOutputs(Struct):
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
    best_of: Any = 1  # Or `n`, which returns them all.
    compaction: Any = None
    container: Any = None
    mcp_servers: Any = None
    moderation: Any = None
    suffix: Any = None

    # vLLM.
    chat_template: Any = None
    documents: Any = None
    ec_transfer_params: Any = None
    guided_whitespace_pattern: Any = None
    kv_transfer_params: Any = None
    logits_processors: Any = None
    logprob_token_ids: Any = None
    prompt_embeds: Any = None
    repetition_detection: Any = None
    structural_tag: Any = None
    use_beam_search: Any = None
    vllm_xargs: Any = None
    watermarking: Any = None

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
    task: Any = None

    # The APIs of model publishers and gateways.
    enable_code_interpreter: Any = None
    enable_search: Any = None
    guardrails: Any = None
    plugins: Any = None
    prompt_mode: Any = None
    safe_prompt: Any = None
    search_parameters: Any = None
    top_a: Any = None
    translation_options: Any = None
    typical_p: Any = 1


class RequestOptions(Unserved, kw_only=True):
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
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    logit_bias: Annotated[dict[str, float], Meta(max_length=limits.LOGIT_BIASES)] = {}
    allowed_token_ids: Annotated[list[Count], Meta(min_length=1)] | None = None
    bad_words: Annotated[list[Stop], Meta(max_length=limits.BAD_WORDS)] = []
    seed: int | None = None  # Taken modulo 2**64.

    stop: Stop | Stops = []
    stop_token_ids: Annotated[list[Count], Meta(max_length=limits.STOPS)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: CountOrOff | None = None
    truncation_side: Literal["left", "right"] = "left"

    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    cache_salt: Label | None = None
    session_id: Label | None = None
    prompt_cache_key: str | None = None
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    response_format: Json | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    guided_grammar: str | None = None

    # The names that SGLang, LMDeploy and model publishers give to some of those.
    max_new_tokens: Count | None = None
    min_new_tokens: Count = 0
    random_seed: int | None = None
    do_sample: bool = True
    no_stop_trim: bool = False
    extra_key: Label | None = None  # One more salt.
    json_schema: Json | str | None = None
    regex: str | None = None
    ebnf: str | None = None

    def __post_init__(self) -> None:
        """Folds the other names into the main ones. Doing so twice changes nothing."""
        self.max_tokens = _first(self.max_completion_tokens, self.max_tokens, self.max_new_tokens)
        self.min_tokens = self.min_tokens or self.min_new_tokens
        self.seed = _first(self.seed, self.random_seed)
        self.include_stop_str_in_output |= self.no_stop_trim
        self.session_id = self.session_id or (self.prompt_cache_key or "")[:1024] or None
        if not self.do_sample:
            self.temperature = 0.0
        if self.extra_key:
            self.cache_salt = msgspec.json.encode([self.cache_salt, self.extra_key]).decode()
            self.extra_key = None

    @property
    def repeats_prompt(self) -> bool:
        return self.return_token_ids or self.prompt_logprobs is not None


class ThinkingOptions(Struct):
    """`thinking`, as Anthropic and the publishers of GLM, DeepSeek and Kimi take it."""

    type: Literal["enabled", "adaptive", "between_tools", "auto", "disabled"] | None = None
    budget_tokens: Count | None = None
    clear_thinking: bool | None = None
    keep: str | None = None


class ReasoningOptions(Struct):
    """`reasoning`, as Responses and gateways take it."""

    effort: Effort | None = None
    context: str | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None
    exclude: bool | None = None
    mode: str | None = None


class ConversationOptions(RequestOptions, kw_only=True):
    """What the three chat dialects share beyond sampling."""

    chat_template_kwargs: Json = {}
    parallel_tool_calls: bool = True
    enable_thinking: bool | None = None
    clear_thinking: bool | None = None  # Whether the prompt drops the reasoning before the last user message.
    reasoning_effort: Effort | None = None
    thinking_token_budget: CountOrOff | None = None
    include_reasoning: bool = True
    verbosity: Verbosity | None = None

    # Other spellings of those.
    thinking: ThinkingOptions | bool | None = None
    reasoning: ReasoningOptions | None = None
    thinking_budget: CountOrOff | None = None
    preserve_thinking: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        thinking = self.thinking if isinstance(self.thinking, ThinkingOptions) else ThinkingOptions()
        reasoning = self.reasoning or ReasoningOptions()
        self.reasoning_effort = self.reasoning_effort or reasoning.effort
        self.include_reasoning &= not reasoning.exclude
        self.enable_thinking = _first(
            self.enable_thinking,
            self.thinking if isinstance(self.thinking, bool) else None,
            thinking.type and thinking.type != "disabled",
            reasoning.enabled,
        )
        self.thinking_token_budget = _first(
            self.thinking_token_budget, thinking.budget_tokens, self.thinking_budget, reasoning.max_tokens
        )
        self.clear_thinking = _first(
            self.clear_thinking,
            thinking.clear_thinking,
            None if self.preserve_thinking is None else not self.preserve_thinking,
            False if thinking.keep == "all" else None,
            {"all_turns": False, "current_turn": True}.get(reasoning.context or ""),
        )


class ChatOptions(ConversationOptions, kw_only=True):
    """What chat completions take besides."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    return_prompt_text: bool = False


class Function(Struct, omit_defaults=True):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class CompletionRequest(RequestOptions, kw_only=True):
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


def refuse_unserved(body: RequestOptions) -> None:
    for name, neutral in msgspec.structs.asdict(Unserved()).items():
        value = getattr(body, name)
        if value != neutral and (value or neutral is True) and (name, value) != ("best_of", body.n):
            raise ApiError.unsupported(name)
    if isinstance(body, ConversationOptions) and body.reasoning and body.reasoning.mode not in (None, "standard"):
        raise ApiError.unsupported("reasoning.mode")


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
