"""What becomes of the flags in vLLM's recipes that are not settings here. docs/from-vllm.md lists them."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from braid.config import ConfigError

Settings = dict[str, Any]

SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    **{f"-O{level}": f"--optimization-level={level}" for level in range(4)},
}
SEVERAL_VALUES = "cudagraph_capture_sizes", "lora_modules"
# vLLM's other names for a setting's values. None leaves the setting at its default.
SYNONYMS: dict[str, dict[str, str | None]] = {
    "kv_cache_dtype": {"fp8_e4m3": "fp8", "fp8_ds_mla": "fp8", "bfloat16": "auto"},
    "dtype": {"float": "float32"},
    "max_model_len": {"auto": None, "-1": None},
    "quantization": {"modelopt": None, "modelopt_fp4": None},  # The stored tensors decide the format.
}


@dataclass(frozen=True)
class Rule:
    """A flag is translated, or ignored for a `reason`, or refused with `advice` unless its value is `harmless`."""

    takes_value: bool
    negatable: bool = False
    translate: Callable[[str, Settings], None] | None = None
    reason: str = ""
    advice: str = ""
    harmless: tuple[str, ...] = ()


def _ignored(reason: str, *, valued: str = "", switches: str = "") -> dict[str, Rule]:
    with_value = dict.fromkeys(valued.split(), Rule(takes_value=True, reason=reason))
    return with_value | dict.fromkeys(switches.split(), Rule(takes_value=False, negatable=True, reason=reason))


def _refused(advice: str, *, valued: str = "", switches: str = "", harmless: tuple[str, ...] = ()) -> dict[str, Rule]:
    with_value = dict.fromkeys(valued.split(), Rule(takes_value=True, advice=advice, harmless=harmless))
    return with_value | dict.fromkeys(switches.split(), Rule(takes_value=False, advice=advice))


def _speculative_config(text: str, settings: Settings) -> None:
    try:
        wanted = dict(json.loads(text))
    except (TypeError, ValueError):
        raise ConfigError("--speculative-config must be a JSON object") from None
    if "model" in wanted or not str(wanted.get("method", "mtp")).endswith("mtp"):
        raise ConfigError(
            "--speculative-config: Braid drafts only with the checkpoint's own MTP layer. "
            "Set the method to mtp, or leave the flag out, and Braid uses that layer if there is one"
        )
    if other := sorted(wanted.keys() - {"method", "num_speculative_tokens"}):
        raise ConfigError(f"--speculative-config takes method and num_speculative_tokens. Leave out {', '.join(other)}")
    if "num_speculative_tokens" in wanted:
        settings["num_speculative_tokens"] = wanted["num_speculative_tokens"]


def _renamed(name: str) -> Rule:
    return Rule(takes_value=True, translate=lambda text, settings: settings.update({name: text}))


def _use_nccl(_: str, settings: Settings) -> None:
    settings.setdefault("communication_backend", "nccl")


RULES: dict[str, Rule] = {
    "speculative_config": Rule(takes_value=True, translate=_speculative_config),
    "kv_offloading_size": _renamed("kv_offload_gb"),
    "disable_custom_all_reduce": Rule(takes_value=False, translate=_use_nccl),
    **_ignored(
        "Braid works out the formats of tool calls and reasoning from the chat template",
        valued="tool_call_parser reasoning_parser chat_template_content_format",
        switches="enable_auto_tool_choice",
    ),
    **_ignored(
        "Braid reads tokenizer.json, and never runs a checkpoint's code",
        valued="tokenizer_mode",
        switches="trust_remote_code",
    ),
    **_ignored(
        "Braid chooses its own kernels, graphs, pages and schedule",
        valued="""all2all_backend attention_backend attention_config block_size compilation_config
        cudagraph_capture_sizes distributed_executor_backend kv_offloading_backend linear_backend mamba_cache_mode
        max_cudagraph_capture_size model_loader_extra_config moe_backend optimization_level safetensors_load_strategy
        scheduling_policy swap_space""",
        switches="""async_scheduling calculate_kv_scales disable_hybrid_kv_cache_manager enable_chunked_prefill
        enable_flashinfer_autotune""",
    ),
    **_ignored(
        "Braid serves text only",
        valued="""allowed_local_media_path limit_mm_per_prompt mm_encoder_tp_mode mm_processor_cache_gb
        mm_processor_cache_type mm_processor_kwargs""",
        switches="language_model_only",
    ),
    **_ignored("usage always has cached_tokens", switches="enable_prompt_tokens_details"),
    **_ignored("every answer has x-request-id", switches="enable_request_id_headers"),
    **_ignored(
        "--log-level decides what is logged, which is never a request's text",
        valued="max_log_len uvicorn_log_level",
        switches="disable_log_requests disable_log_stats disable_uvicorn_access_log enable_log_requests",
    ),
    **_ignored(
        "Braid chooses how experts are split, unless --expert-parallel-size does", switches="enable_expert_parallel"
    ),
    **_refused("Use --tensor-parallel-size, which may span nodes", valued="pipeline_parallel_size", harmless=("1",)),
    **_refused(
        "Give --tensor-parallel-size the GPUs of one copy of the weights, and ask for more copies with "
        "--autoscaling.min_replicas N --autoscaling.max_replicas N",
        valued="data_parallel_size",
        harmless=("1",),
    ),
    **_refused(
        "Start Ray on each node, and give --address",
        valued="""data_parallel_address data_parallel_rpc_port data_parallel_size_local data_parallel_start_rank
        master_addr master_port nnodes node_rank""",
        switches="data_parallel_hybrid_lb headless",
    ),
    **_refused("Use --kv-cache-tokens", valued="kv_cache_memory_bytes num_gpu_blocks_override"),
    **_refused(
        "Braid reads real weights from .safetensors files",
        valued="load_format",
        harmless=("auto", "safetensors", "fastsafetensors", "runai_streamer"),
    ),
    **_refused("Use --override-generation-config", valued="generation_config", harmless=("auto",)),
    **_refused("Use --hf-overrides", valued="rope_scaling rope_theta"),
    **_refused("Set the variable HF_HUB_CACHE", valued="download_dir"),
    **_refused("Set the variable HF_TOKEN, or run `hf auth login`", valued="hf_token"),
    **_refused("Give the Ingress num_replicas in a Serve config", valued="api_server_count", harmless=("1",)),
    **_refused("Put tokenizer.json in the model's folder", valued="tokenizer"),
    **_refused("Give each request its own seed", valued="seed"),
    **_refused("Merge the adapter into the weights", valued="lora_modules max_lora_rank", switches="enable_lora"),
    **_refused(
        "Weights stay on the GPUs. `braid plan` finds a layout that fits", valued="cpu_offload_gb", harmless=("0",)
    ),
    **_refused("To keep prefixes in host memory, use --kv-offload-gb", valued="kv_transfer_config"),
    **_refused("Put a proxy that does so in front", valued="root_path ssl_certfile ssl_keyfile"),
}


def translate(recipe: dict[str, str], settings: Settings) -> list[str]:
    """Changes `settings` to what `recipe`, vLLM's own flags, asks for. Returns notes on the flags that do nothing."""
    ignored, refused = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for name, text in recipe.items():
        rule, flag = RULES[name], "--" + name.replace("_", "-")
        if rule.translate:
            rule.translate(text, settings)
        elif rule.reason:
            ignored[rule.reason].append(flag)
        elif text not in rule.harmless:
            refused[rule.advice].append(flag)
    if refused:
        lines = (f"Braid has no equivalent of {', '.join(flags)}. {advice}" for advice, flags in refused.items())
        raise ConfigError("\n".join(lines))
    for name, synonyms in SYNONYMS.items():
        if settings.get(name) in synonyms:
            value = synonyms[settings.pop(name)]
            if value is not None:
                settings[name] = value
    return [f"Ignoring {', '.join(names)}: {reason}" for reason, names in ignored.items()]
