"""Small checkpoints, and transformers as the oracle for them."""

import copy
import functools
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.make_checkpoint import write_checkpoint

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
WHOLE_BLOCKS = dict(hidden_size=128, intermediate_size=256, moe_intermediate_size=128, head_dim=64)  # For FP8.
FAMILIES = {
    "llama": GQA | dict(rope_parameters=YARN | dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
    "qwen3": GQA | dict(tie_word_embeddings=True, rope_parameters=YARN),
    "qwen3_moe": GQA | EXPERTS | dict(num_experts=10),
    "glm4_moe": GQA | DEEPSEEK | dict(attention_bias=True, use_qk_norm=True, n_group=1, topk_group=1),
    "deepseek_v3": MLA | DEEPSEEK | dict(n_shared_experts=2),
    "deepseek_v32": MLA | DEEPSEEK | dict(index_n_heads=32, index_head_dim=32, index_topk=16),
}


def tiny_glm(folder, draftable=False):
    return write_checkpoint("tiny", Path(folder), draftable=draftable)


def tiny_model(folder, family, draftable=False, **fields):
    """A row of FAMILIES as `save_pretrained` writes it, with an MTP layer added where the family has one.

    Every parameter and buffer is random, since fresh norms and biases would hide mistakes. With `draftable` the layers
    only nudge the embedding, so that the MTP layer is often right.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    folder, fields = Path(folder), copy.deepcopy(SIZES | FAMILIES[family] | fields)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields))
    for name, tensor in model.state_dict().items():
        tensor.copy_(_random(name, tensor.shape, draftable))
    model.save_pretrained(folder)
    if fields.get("num_nextn_predict_layers"):
        rewrite(folder, lambda tensors: tensors | _mtp_layer(tensors, fields, draftable))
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


MODELS = {family: functools.partial(tiny_model, family=family) for family in FAMILIES} | {"modelopt": tiny_modelopt}


def rewrite(folder, change):
    """Replace a one-file checkpoint's tensors with `change(tensors)`."""
    path = folder / "model.safetensors"
    tensors = change(load_file(path))
    path.unlink()  # The old tensors are still mapped.
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})


def _random(name, shape, draftable):
    noise = torch.randn(shape)
    if "bias" in name:
        return 0.2 * noise
    if len(shape) == 1:
        return 1 + (0.01 if draftable else 0.2) * noise
    if draftable and "embed_tokens" in name:
        return noise
    quiet = draftable and any(part in name for part in ("o_proj", "down_proj", "eh_proj"))
    return noise * (0.06 if quiet else 1.5) / shape[-1] ** 0.5


def _mtp_layer(tensors, fields, draftable):
    """The tensors of the last layer, drawn anew under the next number, and those that only MTP has."""
    count, hidden = fields["num_hidden_layers"], fields["hidden_size"]
    last, root = f"model.layers.{count - 1}.", f"model.layers.{count}."
    shapes = {name.replace(last, root): tensor.shape for name, tensor in tensors.items() if name.startswith(last)}
    shapes |= {f"{root}{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
    shapes[mix := f"{root}eh_proj.weight"] = hidden, 2 * hidden
    added = {name: _random(name, shape, draftable) for name, shape in shapes.items()}
    added[mix] += draftable * torch.eye(*shapes[mix])
    return added


def _as_fp8(x, height):
    """x rounded to FP8, with one scale for each block of `height` rows and 128 columns."""
    blocks = x.float().reshape(-1, height, x.shape[-1] // 128, 128)
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-10) / 448
    return ((blocks / scales).to(FP8).float() * scales).view(x.shape).to(x.dtype)


@functools.lru_cache(maxsize=16)
def _oracle(folder, dtype=torch.float32, fp8_inputs="", fp8_weights=""):
    from transformers import AutoModelForCausalLM

    source = folder / "oracle" if (folder / "oracle").exists() else folder
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, attn_implementation="eager")
    for name, module in model.named_modules():
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):  # transformers fixes these; the publisher does not.
            module.variance_epsilon = model.config.rms_norm_eps
        if name.endswith(("_proj", ".experts")) and fnmatchcase(name, fp8_inputs):
            module.register_forward_pre_hook(lambda _, inputs: (_as_fp8(inputs[0], 1), *inputs[1:]))
    for name, weight in model.named_parameters():
        if name.endswith(("_proj", "_proj.weight")) and fnmatchcase(name, fp8_weights):
            weight.data = _as_fp8(weight.data, 128)
    return model


@torch.no_grad()
def oracle_logprobs(folder, ids, **precision):
    """[len(ids), vocabulary]: row i is the distribution of the token after ids[i]."""
    return _oracle(Path(folder), **precision)(torch.tensor([ids])).logits[0].float().log_softmax(-1)


def assert_within_noise(folder, requests, outputs, **fp8):
    """The outputs' mean logprob error is at most 1.5 times that of transformers itself in bfloat16.

    The patterns `fp8_inputs` and `fp8_weights` name the projections where transformers rounds to FP8 as well.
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
