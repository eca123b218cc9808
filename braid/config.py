"""Every setting, validated once. `docs/settings.md` explains them."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from braid.parallel import ParallelLayout

PAGE_TOKENS = 64  # Positions in one rank's page. A scheduler block spans this many times the DCP size.
PREFILL_GROUP = 16  # A prefill chunk is padded to a multiple of this many rows.
MAX_DRAFTS = 7
TARGET_STEP_MS = 135
SAMPLING_KEYS = "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"
GENERATION_KEYS = *SAMPLING_KEYS, "max_new_tokens"  # Those of generation_config.json that count.


class ConfigError(ValueError):
    """The settings or the checkpoint cannot be served. The message names the cause."""


def count_tokens(value: object) -> object:
    """`128k` is 131,072, and `1m` is 1,048,576. Anything else is left for pydantic to judge."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([km])\s*", value, re.IGNORECASE) if isinstance(value, str) else None
    if not found:
        return value
    number, unit = found.groups()
    return int(float(number) * (1 << 20 if unit in "mM" else 1 << 10))


Tokens = Annotated[int, BeforeValidator(count_tokens)]


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @field_validator("*", mode="before")
    @classmethod
    def _not_a_boolean(cls, value: object, field: ValidationInfo) -> object:
        """YAML reads `on` as true, which pydantic would take for the number 1."""
        if value is True and cls.model_fields[str(field.field_name)].annotation is not bool:
            raise ValueError("it is not a switch, so it cannot be true, on or yes")
        return value


class Autoscaling(_Settings):
    min_replicas: int = Field(default=1, ge=0)
    max_replicas: int = Field(default=1, ge=1)
    target_kv_usage: float = Field(default=0.7, gt=0, le=1)
    target_waiting_tokens: Tokens = Field(default=65536, ge=1)
    upscale_delay_s: float = Field(default=10, ge=0)
    downscale_delay_s: float = Field(default=600, ge=0)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError(f"min_replicas ({self.min_replicas}) exceeds max_replicas ({self.max_replicas})")
        return self


class Config(_Settings):
    model: str = Field(min_length=1)
    revision: str = "main"
    hf_overrides: dict[str, Any] = {}
    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    quantization: Literal["fp8"] | None = None
    quantized_modules: str = Field(default="*", min_length=1)  # A shell pattern over module names.

    tensor_parallel_size: int = Field(default=1, ge=1)
    decode_context_parallel_size: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    expert_parallel_size: int | Literal["auto"] = "auto"
    communication_backend: Literal["auto", "nccl", "symm_mem", "flashinfer"] = "auto"
    communication_crossovers: str | None = None  # A file written by `braid bench comm`.
    accelerator_type: str | None = Field(default=None, min_length=1)  # As Ray names it, such as H200.
    ranks_per_gpu: int = Field(default=1, ge=1)  # For tests: ranks that share a card take turns, so it is slow.

    num_speculative_tokens: int | Literal["auto"] = "auto"
    max_model_len: Tokens | None = Field(default=None, ge=2)
    max_num_seqs: int | None = Field(default=None, ge=1)
    max_num_batched_tokens: Tokens | None = Field(default=None, ge=PREFILL_GROUP)
    gpu_memory_utilization: float = Field(default=0.9, gt=0, le=1)
    kv_cache_tokens: Tokens | None = Field(default=None, ge=PAGE_TOKENS)
    enable_prefix_caching: bool = True
    kv_offload_gb: Annotated[float, Field(ge=0, allow_inf_nan=False)] | Literal["auto"] = "auto"
    target_step_ms: float = Field(default=TARGET_STEP_MS, gt=0, allow_inf_nan=False)
    enforce_eager: bool = False
    kernel_backend: Literal["auto", "portable"] = "auto"
    kernel_cache_dir: str | None = Field(default=None, min_length=1)
    benchmark_accepted_length: int | None = Field(default=None, ge=1, le=MAX_DRAFTS + 1)
    benchmark_simulated_node: bool = False

    step_timeout_s: float = Field(default=60, gt=0)
    startup_timeout_s: float = Field(default=600, gt=0)
    resume_timeout_s: float | None = Field(default=None, ge=0)
    max_queued_requests: int = Field(default=1024, ge=1)
    autoscaling: Autoscaling = Autoscaling()

    served_model_name: str | tuple[str, ...] | None = None
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] = {}
    override_generation_config: dict[str, Any] = {}
    thinking_token_budget: Tokens | None = Field(default=None, ge=0)
    reasoning_field: Literal["both", "reasoning", "reasoning_content"] = "both"
    strict_tools: bool = False
    allowed_origins: tuple[str, ...] = ()
    enable_control_routes: bool = False
    profile_dir: str | None = Field(default=None, min_length=1)
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    otlp_traces_endpoint: str | None = None
    recording_dir: str | None = Field(default=None, min_length=1)
    api_key_file: str | None = Field(default=None, exclude_if=lambda file: file is None)

    @field_validator("otlp_traces_endpoint")
    @classmethod
    def _is_collector(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"grpc://[^/\s]+/?|https?://[^/\s]+\S*", url):
            raise ValueError("write grpc://HOST:4317, or http://HOST:4318/v1/traces")
        return url

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _are_origins(cls, origins: object) -> object:
        """A browser's `Origin` has no path and no capitals, so an entry with either would match nothing."""
        origins = [origins] if isinstance(origins, str) else origins
        for origin in origins if isinstance(origins, list | tuple) else ():
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", str(origin)):
                raise ValueError(f"write scheme://host[:port] in lower case and without a path, or '*', not {origin!r}")
        return origins

    @field_validator("api_key_file")
    @classmethod
    def _not_blank(cls, file: str | None) -> str:
        """YAML reads a blank value as null, as when the variable that should have filled it is unset."""
        if not file:
            raise ValueError("it is blank. Name a file of keys, or remove the setting to serve without keys")
        return file

    @model_validator(mode="before")
    @classmethod
    def _no_inline_key(cls, settings: object) -> object:
        if isinstance(settings, dict) and "api_key" in settings:
            raise ValueError("api_key is refused, since Ray logs it. Put a new key in a file, and set api_key_file")
        return settings

    @model_validator(mode="after")
    def _possible(self) -> Self:
        self.layout  # noqa: B018 (it refuses sizes that do not fit together)
        drafts = self.num_speculative_tokens
        if drafts != "auto" and not 0 <= drafts <= MAX_DRAFTS:
            raise ValueError(f"num_speculative_tokens must be 'auto' or from 0 to {MAX_DRAFTS}, not {drafts}")
        if self.benchmark_accepted_length and (drafts == "auto" or self.benchmark_accepted_length > drafts + 1):
            least = self.benchmark_accepted_length - 1
            raise ValueError(f"benchmark_accepted_length needs num_speculative_tokens set to {least} or more")
        if self.device == "cpu" and self.communication_backend != "auto":
            raise ValueError(f"communication_backend '{self.communication_backend}' needs GPUs, but device is 'cpu'")
        if self.device == "cpu" and self.accelerator_type:
            raise ValueError(f"accelerator_type '{self.accelerator_type}' needs GPUs, but device is 'cpu'")
        if self.quantized_modules != "*" and not self.quantization:
            raise ValueError("quantized_modules needs quantization: fp8")
        if self.kv_offload_gb not in (0, "auto") and not self.enable_prefix_caching:
            raise ValueError("kv_offload_gb needs enable_prefix_caching")
        if unknown := ", ".join(sorted(self.override_generation_config.keys() - GENERATION_KEYS)):
            raise ValueError(f"override_generation_config takes {', '.join(GENERATION_KEYS)}, not {unknown}")
        if "eos_token_id" in self.hf_overrides:
            raise ValueError("hf_overrides cannot set eos_token_id. Edit generation_config.json")
        if self.served_model_name in ("", ()):
            raise ValueError("served_model_name is empty")
        return self

    @classmethod
    def checked(cls, /, **settings: object) -> Self:
        """A refusal is a `ConfigError` that names each setting at fault. pydantic's own would quote the API key."""
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            faults = (": ".join([*_setting_at(fault["loc"]), fault["msg"]]) for fault in error.errors())
            raise ConfigError("; ".join(faults).replace("Value error, ", "")) from None

    @property
    def layout(self) -> ParallelLayout:
        """A DCP size of `auto` counts as 1 here. Ranks replace it with their choice once they have seen their cards."""
        dcp = self.decode_context_parallel_size
        return ParallelLayout(self.tensor_parallel_size, dcp=1 if dcp == "auto" else dcp, ep=self.expert_parallel_size)

    @property
    def rank_processes(self) -> int:
        """How many of a replica's ranks really run."""
        return 1 if self.benchmark_simulated_node else self.layout.world_size

    @property
    def random_weights(self) -> bool:
        return self.benchmark_simulated_node

    @property
    def model_names(self) -> tuple[str, ...]:
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else names


def _setting_at(place: tuple[int | str, ...]) -> list[str]:
    """Only `autoscaling` nests. Under any other key, the rest is pydantic's name for a branch of a union."""
    return [str(part) for part in place[: 2 if place[:1] == ("autoscaling",) else 1]]
