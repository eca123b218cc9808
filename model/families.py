"""From a publisher's config.json to a `Spec`. A family is one function here, and `c` is that file's fields."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from braid.config import ConfigError
from braid.model.fields import Fields, read_fields, require, typed
from braid.model.rope import Rope, read_rope
from braid.model.spec import (
    DeltaNetSpec,
    DraftSpec,
    GQASpec,
    HyperConnectionSpec,
    IndexerSpec,
    KDASpec,
    LayerSpec,
    MLASpec,
    MLPSpec,
    MoESpec,
    PooledMLASpec,
    Spec,
)
from braid.ops.kda import LOWEST_DECAY


def read_spec(folder: Path, overrides: Fields | None = None) -> Spec:
    fields = read_fields(folder, overrides)
    family = FAMILIES.get(str(fields.get("model_type")))
    if family is None:
        raise ConfigError(f"model_type '{fields.get('model_type')}' is not supported; use one of {', '.join(FAMILIES)}")
    try:
        return family(fields)
    except KeyError as error:
        raise ConfigError(f"config.json has no {error}") from None


def llama(c: Fields, qk_norm: bool = False) -> Spec:
    require(c, attention_bias=False)
    gqa, rope = _gqa(c, qk_norm)
    return _decoder(c, rope, [LayerSpec(gqa, MLPSpec(c["intermediate_size"]))] * c["num_hidden_layers"])


def qwen2(c: Fields) -> Spec:
    """Llama with a bias on the queries, keys and values, which no field announces."""
    gqa, rope = _gqa(c, qk_norm=False)
    layer = LayerSpec(replace(gqa, bias=True), MLPSpec(c["intermediate_size"]))
    return _decoder(c, rope, [layer] * c["num_hidden_layers"])


def qwen3(c: Fields) -> Spec:
    return llama(c, qk_norm=True)


def qwen3_moe(c: Fields) -> Spec:
    require({"norm_topk_prob": False} | c, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])
    dense = qwen3(c)
    moe = _softmax_moe(c)
    return replace(dense, layers=tuple(replace(layer, ffn=moe) for layer in dense.layers))


def qwen3_5(c: Fields, ffn: MoESpec | None = None) -> Spec:
    require(c, attention_bias=False, attn_output_gate=True, mtp_use_dedicated_embeddings=False)
    dim = c["linear_key_head_dim"]
    count = c["num_hidden_layers"]
    require(c, linear_value_head_dim=dim, linear_conv_kernel_dim=4)
    gqa, rope = _gqa({"partial_rotary_factor": 0.25} | c, qk_norm=True)
    full = LayerSpec(replace(gqa, gated=True), ffn or MLPSpec(c["intermediate_size"]))
    linear = replace(full, attention=DeltaNetSpec(c["linear_num_value_heads"], c["linear_num_key_heads"], dim, taps=4))
    kinds = c["layer_types"]
    if len(kinds) != count or set(kinds) - {"linear_attention"} != {"full_attention"}:
        raise ConfigError("config.json's layer_types must call each layer linear or full, and at least one full")
    spec = _decoder(c, rope, [full if kind == "full_attention" else linear for kind in kinds])
    draft = DraftSpec(
        layer=full,
        name="mtp.layers.0",
        root="mtp",
        token_norm="pre_fc_norm_embedding",
        hidden_norm="pre_fc_norm_hidden",
        input_proj="fc",
        final_norm="norm",
    )
    return replace(spec, draft=draft if c.get("mtp_num_hidden_layers") else None, norms_add_one=True)


def qwen3_5_moe(c: Fields) -> Spec:
    require(c, shared_expert_intermediate_size=c["moe_intermediate_size"], mlp_only_layers=[])
    return qwen3_5(c, replace(_softmax_moe(c), shared=1, shared_gate=True))


def glm4_moe(c: Fields) -> Spec:
    gqa, rope = _gqa({"partial_rotary_factor": 0.5} | c, c.get("use_qk_norm", False))
    gqa = replace(gqa, bias=c.get("attention_bias", False))
    return _deepseek_stack(c, rope, lambda layer: gqa)


def deepseek_v3(c: Fields) -> Spec:
    mla, rope = _mla(c)
    return _deepseek_stack(c, rope, lambda layer: mla)


def glm4_moe_lite(c: Fields) -> Spec:
    """DeepSeek-V3, whose dense layers transformers lists in `mlp_layer_types`."""
    kinds = c.get("mlp_layer_types")
    dense = kinds.count("dense") if kinds else c.get("first_k_dense_replace", 1)
    require(c, mlp_layer_types=["dense"] * dense + ["sparse"] * (c["num_hidden_layers"] - dense))
    return deepseek_v3(c | {"first_k_dense_replace": dense})


def deepseek_v32(c: Fields, interleaved: bool = False) -> Spec:
    mla, rope = _mla(c)
    interleaved = c.get("indexer_rope_interleave", interleaved)
    indexer = IndexerSpec(c["index_n_heads"], c["index_head_dim"], c["index_topk"], interleaved)
    spec = _deepseek_stack(c, rope, lambda layer: replace(mla, indexer=_indexer_of(c, layer, indexer)))
    return replace(spec, drafts_share_keys=c.get("index_share_for_mtp_iteration", False))


def glm_moe_dsa(c: Fields) -> Spec:
    return deepseek_v32(c, interleaved=True)


def glm5_next(c: Fields) -> Spec:
    """KDA and pooled sparse MLA, on hyper-connections. Its MTP layer has a plain residual."""
    count = c["num_hidden_layers"]
    kinds = [str(kind).replace("indexed_attention", "deepseek_sparse_attention") for kind in c["layer_types"]]
    if len(kinds) != count or set(kinds) - {"linear_attention"} != {"deepseek_sparse_attention"}:
        raise ConfigError("config.json's layer_types must call each layer linear or sparse, and at least one sparse")
    dense = c["mlp_layer_types"].count("dense")
    require(c, mlp_layer_types=["dense"] * dense + ["sparse"] * (count - dense), mhc=True)
    if c["hc_mult"] not in (2, 4, 8):
        raise ConfigError(f"config.json has hc_mult {c['hc_mult']}, and only 2, 4 and 8 are supported")
    connections = HyperConnectionSpec(c["hc_mult"], c["hc_eps"], c["hc_sinkhorn_iters"])
    sparse = _pooled_mla(c)
    linear = _kda(c)
    spec = _deepseek_stack(
        c | {"first_k_dense_replace": dense},
        Rope(frequencies=()),
        lambda layer: linear if layer < count and kinds[layer] == "linear_attention" else sparse,
    )
    draft_name = f"model.language_model.layers.{count}"
    return replace(
        spec,
        layers=tuple(replace(layer, hyper_connections=connections) for layer in spec.layers),
        draft=replace(spec.draft, name=draft_name, root=draft_name) if spec.draft else None,
        drafts_share_keys=c.get("index_share_for_mtp_iteration", False),
        swiglu_limit=float(c["swiglu_limit"]),
        multimodal=True,
    )


FAMILIES: dict[str, Callable[[Fields], Spec]] = {
    "deepseek_v3": deepseek_v3,
    "deepseek_v32": deepseek_v32,
    "glm4_moe": glm4_moe,
    "glm4_moe_lite": glm4_moe_lite,
    "glm5_next": glm5_next,
    "glm_moe_dsa": glm_moe_dsa,
    "llama": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "qwen3_5": qwen3_5,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5_moe,
}


def _decoder(c: Fields, rope: Rope, layers: list[LayerSpec]) -> Spec:
    return Spec(
        vocab=c["vocab_size"],
        hidden=c["hidden_size"],
        eps=c["rms_norm_eps"],
        max_positions=max(c["max_position_embeddings"], rope.positions),
        frequencies=rope.frequencies,
        rope_amplitude=rope.amplitude,
        tied=c.get("tie_word_embeddings", False),
        layers=tuple(layers),
    )


def _gqa(c: Fields, qk_norm: bool) -> tuple[GQASpec, Rope]:
    heads = c["num_attention_heads"]
    dim = c.get("head_dim") or c["hidden_size"] // heads
    rope = read_rope(c, dim)
    kv_heads = c.get("num_key_value_heads") or heads
    return GQASpec(heads, kv_heads, dim, scale=dim**-0.5, qk_norm=qk_norm), rope


def _mla(c: Fields) -> tuple[MLASpec, Rope]:
    require(c, rope_interleave=True, attention_bias=False)
    rope_dim = c["qk_rope_head_dim"]  # `head_dim` is something else here.
    rope = read_rope(c, rope_dim, latent=True)
    return _mla_sizes(c, rope_dim, rope.gain), rope


def _mla_sizes(c: Fields, rope_dim: int, gain: float = 1.0) -> MLASpec:
    if not c.get("q_lora_rank"):
        raise ConfigError("config.json asks for MLA without a query latent ('q_lora_rank'), which is not supported")
    nope_dim = c["qk_nope_head_dim"]
    return MLASpec(
        heads=c["num_attention_heads"],
        q_rank=c["q_lora_rank"],
        kv_rank=c["kv_lora_rank"],
        nope_dim=nope_dim,
        rope_dim=rope_dim,
        v_dim=c["v_head_dim"],
        scale=gain * (nope_dim + rope_dim) ** -0.5,
    )


def _pooled_mla(c: Fields) -> PooledMLASpec:
    require(c, attention_bias=False, qk_rope_head_dim=0, mla_use_nope=True)
    require(c, index_kpool_compress=True, index_kpool_always_select_tail=True)
    require(c, indexer_types=["full"] * c["num_hidden_layers"])
    pool = c["index_kpool"]
    top_k = c["index_topk"]
    if pool not in (2, 4, 8) or top_k % pool:
        raise ConfigError(f"config.json has index_kpool {pool}, which must be 2, 4 or 8 and divide index_topk")
    indexer = IndexerSpec(c["index_n_heads"], c["index_head_dim"], top_k, interleaved=True)
    return PooledMLASpec(_mla_sizes(c, rope_dim=0), indexer, pool)


def _kda(c: Fields) -> KDASpec:
    """transformers saves these fields flat, and the publisher nests them."""
    flat = {"num_heads": c.get("linear_num_heads"), "head_dim": c.get("linear_head_dim")}
    flat |= {"short_conv_kernel_size": c.get("linear_conv_kernel_dim"), "gate_lower_bound": c.get("linear_lower_bound")}
    linear = typed(flat | c.get("linear_attn_config", {}))
    require(linear, short_conv_kernel_size=4)
    bound = linear["gate_lower_bound"]
    if not LOWEST_DECAY <= bound < 0:
        raise ConfigError(f"config.json has gate_lower_bound {bound}, which is outside [{LOWEST_DECAY}, 0)")
    return KDASpec(linear["num_heads"], linear["head_dim"], taps=4, lower_bound=float(bound))


def _indexer_of(c: Fields, layer: int, indexer: IndexerSpec) -> IndexerSpec | None:
    """None if the layer reuses the selection of one below. The MTP layer counts as the one after the last."""
    count = c["num_hidden_layers"]
    kinds = c.get("indexer_types") or c.get("index_topk_pattern")
    if kinds and (len(kinds) < count or kinds[0] not in ("full", "F")):
        raise ConfigError("config.json's indexer_types must cover every layer and start with a full one")
    if layer in (0, count):
        return indexer
    if kinds:
        return indexer if kinds[layer] in ("full", "F") else None
    if period := c.get("index_topk_freq"):
        past_offset = max(0, layer + 1 - c.get("index_skip_topk_offset", 2))
        return indexer if past_offset % period == 0 else None
    return replace(indexer, optional=c["model_type"] == "glm_moe_dsa")


def _softmax_moe(c: Fields) -> MoESpec:
    experts = c.get("num_local_experts") or c["num_experts"]
    if c["num_experts_per_tok"] > experts:
        raise ConfigError(f"config.json has num_experts_per_tok {c['num_experts_per_tok']}, but {experts} experts")
    return MoESpec(c["moe_intermediate_size"], experts, c["num_experts_per_tok"], softmax=True)


def _deepseek_stack(
    c: Fields, rope: Rope, attention: Callable[[int], MLASpec | GQASpec | PooledMLASpec | KDASpec]
) -> Spec:
    """Dense layers, then sigmoid-routed ones, then an MTP layer that is stored as one more."""
    require(c, scoring_func="sigmoid", topk_method="noaux_tc", norm_topk_prob=True, moe_layer_freq=1)
    moe = MoESpec(
        width=c["moe_intermediate_size"],
        experts=c["n_routed_experts"],
        top_k=c["num_experts_per_tok"],
        shared=c.get("n_shared_experts", 0),
        scale=c["routed_scaling_factor"],
        groups=c.get("n_group") or 1,
        top_groups=c.get("topk_group") or 1,
    )
    group_size = moe.experts // moe.groups
    if moe.experts % moe.groups or group_size < 2 or not moe.top_k <= moe.top_groups * group_size <= moe.experts:
        raise ConfigError(
            f"config.json's n_group ({moe.groups}) and topk_group ({moe.top_groups}) "
            f"do not fit its {moe.experts} experts"
        )
    count = c["num_hidden_layers"]
    dense = MLPSpec(c["intermediate_size"])
    layers = [LayerSpec(attention(i), dense if i < c["first_k_dense_replace"] else moe) for i in range(count)]
    name = f"model.layers.{count}"
    draft = DraftSpec(
        layer=LayerSpec(attention(count), moe),
        name=name,
        root=name,
        token_norm="enorm",
        hidden_norm="hnorm",
        input_proj="eh_proj",
        final_norm="shared_head.norm",
    )
    drafting = c.get("num_nextn_predict_layers") or c.get("num_mtp_layers")
    return replace(_decoder(c, rope, layers), draft=draft if drafting else None)
