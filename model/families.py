"""From a publisher's config.json to a `Spec`. A family is one function here."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from braid.config import ConfigError
from braid.model.spec import GQASpec, IndexerSpec, LayerSpec, MLASpec, MLPSpec, MoESpec, Spec
from braid.ops.tensors import BLOCK

Fields = dict[str, Any]

# Fields that change the maths in a way that is not built, with what to call it.
UNSUPPORTED = {
    "alibi": "ALiBi",
    "use_alibi": "ALiBi",
    "blocksparse_block_size": "block-sparse attention",
    "block_sparse": "block-sparse attention",
    "use_sliding_window": "sliding-window attention",
    "attention_bias": "a bias in the attention projections",
    "mlp_bias": "a bias in the MLP",
}


def read_spec(folder: Path) -> Spec:
    fields = read_json(folder / "config.json")
    for field, feature in UNSUPPORTED.items():
        if fields.get(field):
            raise ConfigError(f"config.json asks for {feature} ('{field}'), which is not supported")
    if fields.get("position_embedding_type") == "alibi":
        raise ConfigError("config.json asks for ALiBi ('position_embedding_type'), which is not supported")
    family = FAMILIES.get(str(fields.get("model_type")))
    if family is None:
        raise ConfigError(f"model_type '{fields.get('model_type')}' is not supported; use one of {', '.join(FAMILIES)}")
    _require(fields, hidden_act="silu")
    _require(fields.get("quantization_config") or {}, quant_method="fp8", weight_block_size=[BLOCK, BLOCK])
    try:
        return family(fields)
    except KeyError as error:
        raise ConfigError(f"config.json has no {error}") from None


def read_json(path: Path) -> Fields:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(fields, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return fields


def _require(fields: Fields, **supported: object) -> None:
    for name, value in supported.items():
        if fields.get(name) not in (None, value):
            raise ConfigError(f"config.json has {name} {fields[name]!r}, and only {value!r} is supported")


def _frequencies(c: Fields, dim: int) -> tuple[float, ...]:
    rope = c.get("rope_parameters") or c.get("rope_scaling") or {}
    theta = rope.get("rope_theta") or c.get("rope_theta", 10000)
    plain = tuple(theta ** (-i / dim) for i in range(0, dim, 2))
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return plain
    if kind != "llama3":
        raise ConfigError(f"config.json asks for RoPE scaling '{kind}', which is not supported")
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    turns = (f * rope["original_max_position_embeddings"] / math.tau for f in plain)
    kept = (min(1, max(0, (turn - low) / (high - low))) for turn in turns)
    return tuple(f * (share + (1 - share) / rope["factor"]) for f, share in zip(plain, kept, strict=True))


def _decoder(c: Fields, rope_dim: int, layers: list[LayerSpec]) -> Spec:
    return Spec(
        vocab=c["vocab_size"],
        hidden=c["hidden_size"],
        eps=c["rms_norm_eps"],
        max_positions=c["max_position_embeddings"],
        frequencies=_frequencies(c, rope_dim),
        tied=c.get("tie_word_embeddings", False),
        layers=tuple(layers),
    )


def llama(c: Fields, qk_norm: bool = False) -> Spec:
    heads = c["num_attention_heads"]
    dim = c.get("head_dim") or c["hidden_size"] // heads
    layer = LayerSpec(
        GQASpec(heads, c.get("num_key_value_heads") or heads, dim, qk_norm), MLPSpec(c["intermediate_size"])
    )
    return _decoder(c, dim, [layer] * c["num_hidden_layers"])


def qwen3(c: Fields) -> Spec:
    return llama(c, qk_norm=True)


def _has_indexer(c: Fields, layer: int) -> bool:
    if kinds := c.get("indexer_types") or c.get("index_topk_pattern"):
        if len(kinds) < c["num_hidden_layers"] or kinds[0] not in ("full", "F"):
            raise ConfigError("config.json's indexer_types must cover every layer and start with a full one")
        return kinds[layer] in ("full", "F")
    return max(layer - c.get("index_skip_topk_offset", 2) + 1, 0) % c.get("index_topk_freq", 1) == 0


def glm_moe_dsa(c: Fields) -> Spec:
    _require(c, n_group=1, scoring_func="sigmoid", norm_topk_prob=True, rope_interleave=True, moe_layer_freq=1)
    indexer = IndexerSpec(
        c["index_n_heads"], c["index_head_dim"], c["index_topk"], c.get("indexer_rope_interleave", True)
    )
    mla = MLASpec(
        heads=c["num_attention_heads"],
        q_rank=c["q_lora_rank"],
        kv_rank=c["kv_lora_rank"],
        nope_dim=c["qk_nope_head_dim"],
        rope_dim=c["qk_rope_head_dim"],  # `head_dim` is something else in this family.
        v_dim=c["v_head_dim"],
        indexer=indexer,
    )
    moe = MoESpec(
        width=c["moe_intermediate_size"],
        experts=c["n_routed_experts"],
        shared=c["n_shared_experts"],
        top_k=c["num_experts_per_tok"],
        scale=c["routed_scaling_factor"],
    )
    layers = [
        LayerSpec(
            mla if _has_indexer(c, layer) else replace(mla, indexer=None),
            MLPSpec(c["intermediate_size"]) if layer < c["first_k_dense_replace"] else moe,
        )
        for layer in range(c["num_hidden_layers"])
    ]
    return replace(
        _decoder(c, mla.rope_dim, layers),
        draft=LayerSpec(mla, moe) if c.get("num_nextn_predict_layers") else None,
        drafts_share_keys=c.get("index_share_for_mtp_iteration", False),
    )


FAMILIES: dict[str, Callable[[Fields], Spec]] = {"glm_moe_dsa": glm_moe_dsa, "llama": llama, "qwen3": qwen3}
