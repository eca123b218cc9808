"""Small checkpoints, and transformers as the oracle for them."""

import copy
import functools
import json
import math
import shutil
from fnmatch import fnmatchcase
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

from tests.make_checkpoint import GLM, write_checkpoint

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
SIZES = dict(
    num_hidden_layers=2, hidden_size=96, intermediate_size=160, vocab_size=512, num_attention_heads=8,
    max_position_embeddings=4096,
)  # fmt: skip
GQA = dict(num_key_value_heads=2, head_dim=32)  # TP4 holds each KV head twice.
EXPERTS = dict(moe_intermediate_size=32, num_experts_per_tok=3, norm_topk_prob=True)
DEEPSEEK = EXPERTS | dict(
    n_routed_experts=12, n_shared_experts=1, n_group=4, topk_group=2, routed_scaling_factor=2.5,
    first_k_dense_replace=1, num_nextn_predict_layers=1,
)  # fmt: skip
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=8.0, original_max_position_embeddings=512)
MLA = dict(
    num_key_value_heads=8, q_lora_rank=48, kv_lora_rank=64, qk_nope_head_dim=24, qk_rope_head_dim=16, v_head_dim=32,
    rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=1.0),
)  # fmt: skip
QWEN3_5 = GQA | dict(
    layer_types=["linear_attention", "full_attention"], linear_num_key_heads=4, linear_num_value_heads=8,
    linear_key_head_dim=16, linear_value_head_dim=16, mtp_num_hidden_layers=1,
    rope_parameters=dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5, mrope_section=[3, 3, 2]),
)  # fmt: skip
WHOLE_BLOCKS = dict(hidden_size=128, intermediate_size=256, moe_intermediate_size=128, head_dim=64)  # For FP8.
PROJECTIONS = ("_proj", "in_proj_qkv", "in_proj_z")  # The oracle's modules that FP8 applies to.
FAMILIES = {
    "llama": GQA | dict(rope_parameters=YARN | dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
    "qwen2": dict(num_key_value_heads=2, sliding_window=8, use_sliding_window=False, hidden_size=128),
    "qwen3": GQA | dict(tie_word_embeddings=True, rope_parameters=YARN),
    "qwen3_moe": GQA | EXPERTS | dict(num_experts=10),
    "glm4_moe": GQA | DEEPSEEK | dict(
        attention_bias=True, use_qk_norm=True, n_group=1, topk_group=1,
        rope_parameters=YARN | dict(partial_rotary_factor=0.5),
    ),
    "glm4_moe_lite": MLA | DEEPSEEK | dict(n_group=1, topk_group=1, rope_parameters=YARN),
    "deepseek_v3": MLA | DEEPSEEK | dict(n_shared_experts=2),
    "deepseek_v32": MLA | DEEPSEEK | dict(index_n_heads=32, index_head_dim=32, index_topk=16),
    "qwen3_5_text": QWEN3_5 | dict(
        num_hidden_layers=3, layer_types=["linear_attention"] * 2 + ["full_attention"],
        rope_parameters=QWEN3_5["rope_parameters"] | YARN,
    ),
    "glm5_next": DEEPSEEK | dict(
        num_hidden_layers=3, layer_types=["linear_attention"] * 2 + ["deepseek_sparse_attention"],
        mlp_layer_types=["dense", "sparse", "sparse"], n_group=1, topk_group=1, swiglu_limit=1.0, pad_token_id=0,
        num_key_value_heads=8, q_lora_rank=48, kv_lora_rank=64, qk_nope_head_dim=24, v_head_dim=32,
        index_n_heads=32, index_head_dim=32, index_topk=16, index_kpool=4,
        hc_mult=4, hc_eps=1e-6, hc_sinkhorn_iters=20,
        linear_attn_config=dict(num_heads=4, head_dim=16, short_conv_kernel_size=4, gate_lower_bound=-5.0),
    ),
    "qwen3_5_moe": QWEN3_5 | EXPERTS | dict(num_experts=10, shared_expert_intermediate_size=32),
}  # fmt: skip
QWEN3_5_BLOCKS = WHOLE_BLOCKS | dict(
    head_dim=128, shared_expert_intermediate_size=128, linear_key_head_dim=32, linear_value_head_dim=32,
    rope_parameters=dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25, mrope_section=[6, 5, 5]),
)  # fmt: skip
GLM5_NEXT_HEADS = dict(
    q_lora_rank=256, kv_lora_rank=512, qk_nope_head_dim=256, v_head_dim=256, index_head_dim=128, index_topk=64,
    linear_attn_config=dict(num_heads=4, head_dim=128, short_conv_kernel_size=4, gate_lower_bound=-5.0),
)  # fmt: skip
# Qwen3.5's other two layouts. Only names differ, so these rows need not run everywhere.
RELAID = {"qwen3_5": FAMILIES["qwen3_5_text"], "qwen3_5_moe_text": FAMILIES["qwen3_5_moe"]}
MULTIMODAL = ("qwen3_5", "qwen3_5_moe", "glm5_next")
VISION = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=96, num_position_embeddings=4)
DRAFTING = [
    name for name, row in FAMILIES.items() if row.keys() & {"num_nextn_predict_layers", "mtp_num_hidden_layers"}
]


def tiny_glm(folder, draftable=False):
    return write_checkpoint("tiny", Path(folder), draftable=draftable)


def short_glm(folder):
    """Each kind of GLM layer in half of `tiny_glm`'s depth, for tests that start many ranks."""
    kinds = dict(indexer_types=["full", "shared"] * 2, mlp_layer_types=["dense"] + ["sparse"] * 3)
    with patch.dict(GLM, first_k_dense_replace=1, **kinds):
        return write_checkpoint("tiny", Path(folder), layers=4)


def tiny_model(folder, family, draftable=False, **fields):
    """A row of FAMILIES as `save_pretrained` writes it, with an MTP layer added where the family has one.

    Every parameter and buffer is random, since fresh norms and biases would hide mistakes. With `draftable` the layers
    only nudge the embedding, so that the MTP layer is often right.
    """
    from transformers import AutoConfig

    torch.manual_seed(0)
    folder, fields = Path(folder), copy.deepcopy(SIZES | (FAMILIES | RELAID)[family] | fields)
    config = AutoConfig.for_model(
        family, **dict(text_config=fields, vision_config=VISION) if family in MULTIMODAL else fields
    )
    model = auto_class(config).from_config(config)
    for name, tensor in model.state_dict().items():
        tensor.copy_(_random(name, tensor.shape, draftable, stored_less_one=family.startswith("qwen3_5")))
    model.save_pretrained(folder, save_original_format=family not in ("qwen3_5", "qwen3_5_moe"))  # Those fuse experts.
    if family in (*DRAFTING, *RELAID):
        _add_mtp_layer(folder, family, fields["num_hidden_layers"], draftable)
    return folder


def tiny_modelopt(folder, draftable=False):
    """Every mix that ModelOpt's exports have: NVFP4 experts and dense linears, FP8 MLPs, and a plain MTP layer.

    transformers cannot load that, so it gets the same weights, dequantised, in a folder of their own.
    """
    sizes = dict(hidden_size=128, intermediate_size=512, moe_intermediate_size=256, n_shared_experts=1)
    folder, stored = tiny_model(folder, "deepseek_v3", draftable, **sizes), {}

    def dequantised(name, weight):
        module = name.removesuffix(".weight")
        if "layers.0.mlp" in name:
            scale = weight.abs().max() / 448
            stored.update({name: (weight / scale).to(FP8), f"{module}.weight_scale": scale.reshape(1)})
            weight = stored[name].float() * scale
        elif "layers.1." in name and ("experts" in name or "o_proj" in name):
            groups, factor = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
            scales = (groups.abs().amax(2, keepdim=True) / 6 / factor).to(FP8)
            codes = ((groups / scales.float() / factor)[..., None] - E2M1).abs().argmin(-1)
            stored[name] = (codes[..., 0::2] + 16 * codes[..., 1::2]).flatten(1).byte()
            stored.update({f"{module}.weight_scale": scales[..., 0], f"{module}.weight_scale_2": factor})
            weight = (E2M1[codes] * scales.float() * factor).flatten(1)
        if name in stored:
            stored[f"{module}.input_scale"] = torch.tensor(7.0)
        return weight

    rewrite(folder, lambda tensors: {name: dequantised(name, weight) for name, weight in tensors.items()})
    shutil.copytree(folder, folder / "oracle")
    rewrite(folder, lambda tensors: tensors | stored)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "MIXED_PRECISION"}}')
    return folder


def tiny_compressed_tensors(folder, draftable=False):
    """FP8 by block in the attention layers, and by channel in the MLPs and experts. The oracle's is dequantised.

    As in GLM-4.5-Air, the dense MLP's width is not whole blocks.
    """
    sizes = WHOLE_BLOCKS | dict(intermediate_size=160, n_routed_experts=4)
    folder, stored = tiny_model(folder, "glm4_moe", draftable, **sizes), {}

    def dequantised(name, weight):
        if not name.endswith("_proj.weight") or "eh_proj" in name:
            return weight
        height, width = (128, 128) if "self_attn" in name else (1, weight.shape[1])
        blocks = weight.view(-1, height, weight.shape[1] // width, width)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        scales = (scales * (1.01 + 3 * torch.rand_like(scales))).bfloat16()  # Unequal, so that a wrong one shows.
        codes = (blocks / scales).to(FP8)
        stored.update({name: codes.view(weight.shape), f"{name}_scale": scales[:, 0, :, 0]})
        return (codes.float() * scales).view(weight.shape)

    rewrite(folder, lambda tensors: {name: dequantised(name, weight) for name, weight in tensors.items()})
    shutil.copytree(folder, folder / "oracle")
    rewrite(folder, lambda tensors: tensors | stored)
    schemes = dict(block=dict(block_structure=[128, 128]), channel={})
    groups = {
        name: dict(weights=dict(type="float", num_bits=8, strategy=name) | more) for name, more in schemes.items()
    }
    declared = dict(quantization_config=dict(quant_method="compressed-tensors", config_groups=groups))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | declared))
    return folder


MODELS = {family: functools.partial(tiny_model, family=family) for family in FAMILIES}
MODELS |= {"modelopt": tiny_modelopt, "compressed-tensors": tiny_compressed_tensors}


def rewrite(folder, change):
    """Replace a one-file checkpoint's tensors with `change(tensors)`."""
    path = folder / "model.safetensors"
    tensors = change(load_file(path))
    path.unlink()  # The old tensors are still mapped.
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})


def _random(name, shape, draftable, stored_less_one):
    noise = torch.randn(shape)
    if name.endswith("A_log"):
        return torch.linspace(
            -6, 1, len(noise)
        )  # From heads that remember a whole prompt to those that forget at once.
    if "forget_gate.dt_bias" in name or name.endswith("self_attn.dt_bias"):
        return noise - 3  # So that KDA's states last.
    if "_hc." in name or ".hc_" in name:
        return noise / shape[-1] ** 0.5 if len(shape) == 2 else noise
    if "bias" in name:
        return 0.2 * noise
    if len(shape) == 1:
        return (0 if stored_less_one and "linear_attn" not in name else 1) + (0.01 if draftable else 0.2) * noise
    if draftable and "embed_tokens" in name:
        return noise
    quiet = draftable and any(part in name for part in ("o_proj", "out_proj", "down_proj", "eh_proj", "mtp.fc"))
    return noise * (0.15 if quiet else 1.5) / shape[-1] ** 0.5


def mtp_names(family, layers):
    """The layer, its two input norms, its input projection and its final norm."""
    if family.startswith("qwen3_5"):
        return ["mtp.layers.0", *(f"mtp.{n}" for n in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"))]
    root = f"model.language_model.layers.{layers}" if family in MULTIMODAL else f"model.layers.{layers}"
    return [root, *(f"{root}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))]


def _add_mtp_layer(folder, family, layers, draftable):
    """transformers has no MTP layer, so it is a copy of the last layer's layout, drawn anew.

    The folder `mtp` gets a model that transformers can run as that layer: its earlier layers add nothing.
    """
    root, tensors = "model.language_model" if family in MULTIMODAL else "model", load_file(folder / "model.safetensors")
    last, (layer, *ends) = f"{root}.layers.{layers - 1}", mtp_names(family, layers)
    draw = functools.partial(_random, draftable=draftable, stored_less_one=family.startswith("qwen3_5"))
    drawn = {name: draw(name, tensor.shape) for name, tensor in tensors.items() if name.startswith(last)}
    drawn = {name: _plain_residual(name, x) if ".hc_" in name else x for name, x in drawn.items()}
    hidden, added = len(tensors[f"{root}.norm.weight"]), {}
    for name, shape in zip(ends, [(hidden,), (hidden,), (hidden, 2 * hidden), (hidden,)], strict=True):
        added[f"{name}.weight"] = draw(name, shape) + (draftable * torch.eye(*shape) if len(shape) == 2 else 0)
    for name, tensor in drawn.items():
        module, _, fused = (name := name.replace(last, layer)).rpartition(".")
        if ".hc_" in name:
            continue
        if tensor.dim() < 3:
            added[name] = tensor
            continue
        parts = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)  # Qwen3.5 never fuses these experts.
        for expert, weights in enumerate(tensor):
            added |= {
                f"{module}.{expert}.{p}.weight": w.clone()
                for p, w in zip(parts, weights.chunk(len(parts)), strict=True)
            }
    if family in ("deepseek_v3", "glm4_moe_lite"):  # Their releases have copies, which a loader must leave alone.
        added |= {f"{layer}.{name}.weight": torch.ones(512, hidden) for name in ("embed_tokens", "shared_head.head")}
    silent = {name: 0 * x for name, x in tensors.items() if any(p in name for p in ("o_proj", "out_proj", "down_proj"))}
    shutil.copytree(folder, folder / "mtp")
    rewrite(folder / "mtp", lambda _: tensors | silent | drawn | {f"{root}.norm.weight": added[f"{ends[-1]}.weight"]})
    rewrite(folder, lambda _: tensors | added)


def _plain_residual(name, tensor):
    """Hyper-connection weights under which four equal streams act as one plain residual."""
    plain = torch.zeros_like(tensor)
    if name.endswith("_base"):
        plain[:4] = -math.log(3)  # Each stream gives a quarter of the input.
    return plain


def auto_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if config.model_type in MULTIMODAL else AutoModelForCausalLM


def _as_fp8(x, height, width=128):
    """x rounded to FP8, with one scale for each block of `height` rows and `width` columns."""
    blocks = x.float().reshape(-1, height, x.shape[-1] // width, width)
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-10) / 448
    return ((blocks / scales).to(FP8).float() * scales).view(x.shape).to(x.dtype)


@functools.lru_cache(maxsize=16)
def _oracle(folder, dtype=torch.float32, fp8_inputs="", fp8_weights="", fp8_kv=False):
    from transformers import AutoConfig

    source = folder / "oracle" if (folder / "oracle").exists() else folder
    model = auto_class(AutoConfig.from_pretrained(source)).from_pretrained(
        source, dtype=dtype, attn_implementation="eager"
    )
    config = model.config.get_text_config()
    for name, module in model.named_modules():
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):  # transformers fixes these; the publisher does not.
            module.variance_epsilon = config.rms_norm_eps
        in_blocks = getattr(module, "in_features", 128) % 128 == 0
        if name.endswith((*PROJECTIONS, ".experts")) and fnmatchcase(name, fp8_inputs) and in_blocks:
            module.register_forward_pre_hook(lambda _, inputs: (_as_fp8(inputs[0], 1), *inputs[1:]))
        if name.endswith(("indexer.wq_b", "indexer.k_norm")) and dtype == torch.bfloat16:  # As served, it is FP8.
            module.register_forward_hook(lambda _, inputs, out: _as_fp8(out, 1, config.index_head_dim))
        if fp8_kv and name.endswith(("self_attn.k_norm", "v_proj", "kv_a_layernorm")):  # Keys, short of their rotation.
            module.register_forward_hook(lambda _, inputs, out: _as_fp8(out, 1))
    for name, weight in model.named_parameters():
        if name.removesuffix(".weight").endswith(PROJECTIONS) and fnmatchcase(name, fp8_weights):
            weight.data = _as_fp8(weight.data, 128)
    return model


@torch.no_grad()
def oracle_logprobs(folder, ids, **precision):
    """[len(ids), vocabulary]: row i is the distribution of the token after ids[i]."""
    return _oracle(Path(folder), **precision)(torch.tensor([ids])).logits[0].float().log_softmax(-1)


@torch.no_grad()
def oracle_draft_logits(folder, ids, drafts):
    """The logits behind each of `drafts`, which follow `ids`. Every draft recomputes the whole sequence."""
    target, layer, tensors = _oracle(folder), _oracle(folder / "mtp"), load_file(folder / "model.safetensors")
    family, config = target.config.model_type, target.config.get_text_config()
    token_gain, state_gain, mix, _ = (tensors[f"{n}.weight"] for n in mtp_names(family, config.num_hidden_layers)[1:])

    def norm(x, gain):
        return torch.rms_norm(x, gain.shape, gain + family.startswith("qwen3_5"), config.rms_norm_eps)

    def share_keys(indexer, inputs, chosen):
        chosen[:, len(ids) - 1 :] = chosen[:, len(ids) - 2 : len(ids) - 1]

    sharing = getattr(config, "index_share_for_mtp_iteration", False)  # Later drafts attend to the first one's keys.
    indexers = [module for name, module in layer.named_modules() if sharing and name.endswith(".indexer")]
    hooks = [indexer.register_forward_hook(share_keys) for indexer in indexers]
    states, tokens = target.model(torch.tensor([ids[:-1]])).last_hidden_state, list(ids[1:])
    for draft in drafts:
        both = [norm(target.get_input_embeddings()(torch.tensor([tokens])), token_gain), norm(states, state_gain)]
        state = layer.model(inputs_embeds=torch.cat(both, -1) @ mix.T).last_hidden_state[:, -1:]
        states, tokens = torch.cat([states, state], 1), [*tokens, draft]
    for hook in hooks:
        hook.remove()
    return target.lm_head(states[0, -len(drafts) :])


def assert_within_noise(folder, requests, outputs, **fp8):
    """The outputs' mean logprob error is at most 1.5 times that of transformers itself in bfloat16.

    The patterns `fp8_inputs` and `fp8_weights` name the projections where transformers rounds to FP8 as well, and
    `fp8_kv` rounds its cache.
    """
    ours, theirs = 0.0, 0.0
    for request, output in zip(requests, outputs, strict=True):
        ids, first = request.prompt + output.tokens, len(request.prompt)
        exact, rounded = (
            oracle_logprobs(folder, ids, **precision)[range(first - 1, len(ids) - 1), output.tokens]
            for precision in ({}, dict(dtype=torch.bfloat16, **fp8))
        )
        ours += (torch.tensor([logprob.value for logprob in output.logprobs]) - exact).abs().sum()
        theirs += (rounded - exact).abs().sum()
    print(f"error over that of transformers: {ours / theirs:.2f}")
    assert ours <= 1.5 * theirs
