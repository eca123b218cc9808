"""Reading config.json, and refusing by name what it asks for that is not built."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from braid.config import ConfigError
from braid.files import read_json_object
from braid.ops.tensors import BLOCK

Fields = dict[str, Any]

# Fields that change the maths in a way that is not built, with what to call it.
UNSUPPORTED = {
    "alibi": "ALiBi",
    "use_alibi": "ALiBi",
    "blocksparse_block_size": "block-sparse attention",
    "block_sparse": "block-sparse attention",
    "use_sliding_window": "sliding-window attention",
    "mlp_bias": "a bias in the MLP",
}
# The fields that the families read, by what they must hold.
KINDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "a positive whole number": (
        lambda x: type(x) is int and x > 0,
        """head_dim hidden_size index_head_dim index_n_heads index_topk index_topk_freq intermediate_size kv_lora_rank
        linear_key_head_dim linear_num_key_heads linear_num_value_heads max_position_embeddings moe_intermediate_size
        n_group n_routed_experts num_attention_heads num_experts num_experts_per_tok num_hidden_layers
        num_key_value_heads num_local_experts original_max_position_embeddings qk_nope_head_dim qk_rope_head_dim
        topk_group v_head_dim vocab_size hc_mult hc_sinkhorn_iters index_kpool num_heads""",
    ),
    "a whole number": (
        lambda x: type(x) is int and x >= 0,
        """first_k_dense_replace index_skip_topk_offset mtp_num_hidden_layers n_shared_experts num_mtp_layers
        num_nextn_predict_layers q_lora_rank""",
    ),
    "a positive number": (
        lambda x: type(x) in (int, float) and 0 < x < math.inf,
        """attention_factor beta_fast beta_slow factor high_freq_factor low_freq_factor partial_rotary_factor
        rms_norm_eps rope_theta routed_scaling_factor hc_eps swiglu_limit""",
    ),
    "a number": (lambda x: type(x) in (int, float) and math.isfinite(x), "gate_lower_bound mscale mscale_all_dim"),
    "true or false": (
        lambda x: type(x) is bool,
        "attention_bias index_share_for_mtp_iteration indexer_rope_interleave tie_word_embeddings use_qk_norm",
    ),
    "a list of names": (
        lambda x: isinstance(x, list | str) and all(isinstance(name, str) for name in x),
        "index_topk_pattern indexer_types layer_types mlp_layer_types",
    ),
    "an object": (
        lambda x: isinstance(x, dict),
        "linear_attn_config quantization_config rope_parameters rope_scaling text_config",
    ),
}
ROPE_WIDTHS = "head_dim", "qk_rope_head_dim"
FORMATS: dict[str, tuple[object, ...]] = {
    "quant_method": ("fp8", "modelopt", "compressed-tensors"),
    "quant_algo": ("NVFP4", "FP8", "MIXED_PRECISION"),
    "weight_block_size": ([BLOCK, BLOCK],),
}
COMPRESSED_TENSORS: dict[str, tuple[object, ...]] = {
    "type": ("float",),
    "num_bits": (8,),
    "strategy": ("tensor", "channel", "block"),
    "block_structure": ([BLOCK, BLOCK],),
    "symmetric": (True,),
}


def read_fields(folder: Path, overrides: Fields | None = None) -> Fields:
    """The language model's fields, which a multimodal checkpoint nests. `overrides` are `hf_overrides`."""
    if not (folder / "config.json").exists() and any(folder.glob("*.gguf")):
        raise ConfigError(f"{folder} holds GGUF weights, which are not supported")
    outer = typed(read_json_object(folder / "config.json"))
    fields = outer | typed(outer.get("text_config", {}))
    fields |= {name: outer[name] for name in ("model_type", "tie_word_embeddings") if name in outer}
    if overrides:
        fields = typed(fields | overrides | typed(overrides).get("text_config", {}))
    for field, feature in UNSUPPORTED.items():
        if fields.get(field):
            raise ConfigError(f"config.json asks for {feature} ('{field}'), which is not supported")
    if fields.get("position_embedding_type") == "alibi":
        raise ConfigError("config.json asks for ALiBi ('position_embedding_type'), which is not supported")
    require(fields, hidden_act="silu")
    _check_quantization("config.json", fields.get("quantization_config") or {})
    if (modelopt := folder / "hf_quant_config.json").exists():  # Some exports declare their format only here.
        _check_quantization(modelopt.name, read_object(modelopt, "quantization"))
    return fields


def read_object(path: Path, name: str) -> Fields:
    """One field of a JSON file, which must be an object if it is there."""
    if not isinstance(found := read_json_object(path).get(name) or {}, dict):
        raise ConfigError(f"{path.name} has a {name} that is not an object")
    return found


def typed(fields: Fields) -> Fields:
    """The fields that are not null, once each has been found to hold what it must."""
    fields = {name: value for name, value in fields.items() if value is not None}
    if str(fields.get("model_type")).startswith("glm5_next"):  # It has no RoPE, and says so with widths of 0.
        fields = {name: value for name, value in fields.items() if name not in ROPE_WIDTHS or value != 0}
    for kind, (holds, names) in KINDS.items():
        for name in names.split():
            if name in fields and not holds(fields[name]):
                raise ConfigError(f"config.json has {name} {fields[name]!r}, which must be {kind}")
    return fields


def require(fields: Fields, **supported: object) -> None:
    """Each of these fields must be absent or have this value."""
    for name, value in supported.items():
        if fields.get(name) not in (None, value):
            raise ConfigError(f"config.json has {name} {fields[name]!r}, and only {value!r} is supported")


def _check_quantization(file: str, declared: Fields) -> None:
    """Only for a quick refusal: each module's format is decided later, from its stored tensors."""
    for name, values in FORMATS.items():
        if declared.get(name) not in (None, *values):
            choices = ", ".join(map(repr, values))
            raise ConfigError(f"{file} has {name} {declared[name]!r}, which is not supported; use one of {choices}")
    if declared.get("quant_method") == "compressed-tensors":
        _check_compressed_tensors(file, declared)


def weight_schemes(declared: Fields) -> list[Fields]:
    """How each group of a compressed-tensors config stores its weights."""
    groups = declared.get("config_groups") or {}
    if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
        raise ConfigError("config.json has config_groups that are not objects")
    schemes = [group["weights"] for group in groups.values() if group.get("weights")]
    if not all(isinstance(scheme, dict) for scheme in schemes):
        raise ConfigError("config.json has config_groups whose weights are not objects")
    return schemes


def _check_compressed_tensors(file: str, declared: Fields) -> None:
    if declared.get("transform_config"):  # It would rotate activations on their way into the weights.
        raise ConfigError(f"{file} has a compressed-tensors transform_config, which is not supported")
    for scheme in weight_schemes(declared):
        for name, values in COMPRESSED_TENSORS.items():
            if scheme.get(name) not in (None, *values):
                raise ConfigError(
                    f"{file} has compressed-tensors weights with {name} {scheme[name]!r}, which is not supported; "
                    f"only FP8 by tensor, by channel or in blocks of {BLOCK} is"
                )
