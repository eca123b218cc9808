"""Quantised checkpoints, and quantising while loading. `test_logprobs` runs a ModelOpt export against transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from braid.config import ConfigError
from braid.model.checkpoint import Checkpoint
from braid.model.loader import Matrix
from braid.ops.tensors import FP8
from braid.protocol import Request, Sampling
from tests.checkpoints import (
    QWEN3_5_BLOCKS,
    WHOLE_BLOCKS,
    assert_within_noise,
    rewrite,
    tiny_compressed_tensors,
    tiny_model,
    tiny_modelopt,
)
from tests.model.eager_loader import EagerLoader
from tests.model.edited import edit_config, start
from tests.model.workloads import prompt
from tests.ranks import on_ranks

ONLINE = dict(dtype="bfloat16", quantization="fp8")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("plain"), "glm4_moe", **WHOLE_BLOCKS)


def built(folder, **settings):
    return on_ranks(1, lambda rank: start(rank, folder, **settings)).step.model


@pytest.mark.parametrize(("pattern", "fp8"), [("*", [True] * 4), ("*.self_attn.*", [True, False] * 2)])
def test_the_projections_that_match_become_fp8_and_routers_stay(plain, pattern, fp8):
    layers = built(plain, quantized_modules=pattern, **ONLINE).stack.layers
    sublayers = [sublayer for layer in layers for sublayer in (layer.attention, layer.ffn)]
    assert [sublayer.fp8 for sublayer in sublayers] == fp8
    assert sublayers[0].out.values.dtype == FP8 and sublayers[3].router.weight.dtype == torch.bfloat16


def test_a_routers_bias_is_not_rounded(plain):
    stored = Checkpoint.open(plain).read("model.layers.1.mlp.gate.e_score_correction_bias", ())
    assert torch.equal(built(plain, **ONLINE).stack.layers[1].ffn.router.bias, stored)
    assert not torch.equal(stored.bfloat16().float(), stored)


def test_each_block_gets_its_own_scale_whatever_the_split(tmp_path):
    torch.manual_seed(0)
    sizes = (10.0 ** torch.arange(8).view(2, 4)).repeat_interleave(128, 0).repeat_interleave(128, 1)[:192]
    weight = torch.randn(192, 512).clamp(-3, 3) * sizes
    save_file({"a.weight": weight}, tmp_path / "model.safetensors")
    load, matrix = EagerLoader(tmp_path, "a"), Matrix.whole("a", 192, 512)
    whole = load.fused(matrix).dense()
    assert ((whole - weight).abs() <= weight.abs() / 16 + 1e-5 * sizes).all()  # Half of FP8's step.
    assert torch.equal(load.fused(matrix.column_share(1, 2)).dense(), whole[:, 256:])


@pytest.mark.parametrize("recurrent", [False, pytest.param(True, marks=pytest.mark.long)])
def test_logprobs_stay_within_fp8_noise(plain, tmp_path, recurrent):
    model = tiny_model(tmp_path, "qwen3_5_moe", **QWEN3_5_BLOCKS) if recurrent else plain
    requests = [Request(str(n), prompt(9, n), 30, Sampling(seed=n), logprobs=0) for n in range(8)]
    settings = ONLINE | dict(num_speculative_tokens=0, kv_cache_tokens=1024)
    outputs = on_ranks(1, lambda rank: rank.drive(rank.runner(model, **settings), lambda rank: rank.generate(requests)))
    assert_within_noise(model, requests, outputs, fp8_inputs="*", fp8_weights="*")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(dtype="float32"), "needs dtype: bfloat16"),
        (dict(quantized_modules="*.gate"), "'\\*.gate' matches no projection"),
        (dict(quantized_modules="*.q_proj"), "k_proj, .*v_proj must be FP8, like .*q_proj"),
        (dict(quantized_modules="*experts*down_proj"), "FP8 in all of their projections or in none"),
    ],
)
def test_a_quantisation_that_cannot_run_is_refused_by_name(plain, settings, message):
    with pytest.raises(ConfigError, match=message):
        built(plain, **ONLINE | settings)


def test_modelopt_experts_stay_4_bit_and_its_fp8_stays_exact(tmp_path):
    model = built(tiny_modelopt(tmp_path), dtype="bfloat16")
    mlp, moe = (layer.ffn for layer in model.stack.layers[:2])
    assert sum(x.words.nbytes + x.scales.nbytes for x in (moe.gate_up, moe.down)) * 8 == 4.5 * 12 * 3 * 256 * 128
    want = Checkpoint.open(tmp_path / "oracle").read("model.layers.0.mlp.down_proj.weight", ())
    assert mlp.down.values.dtype == FP8 and torch.equal(mlp.down.dense(), want)


def test_compressed_tensors_stay_fp8_and_exact_in_any_split(tmp_path):
    load, oracle = EagerLoader(tiny_compressed_tensors(tmp_path)), Checkpoint.open(tmp_path / "oracle")

    def whole(name):
        values = oracle.read(f"model.layers.0.{name}_proj.weight", ())
        return Matrix.whole(f"model.layers.0.{name}_proj", *values.shape), values

    (gate, gate_values), (up, up_values) = whole("mlp.gate"), whole("mlp.up")
    by_channel = load.fused(gate.row_share(1, 2), up.row_share(1, 2))
    assert by_channel.values.dtype == FP8
    assert torch.equal(by_channel.dense(), torch.cat([gate_values[80:], up_values[80:]]))
    out, values = whole("self_attn.o")
    by_block = load.fused(out.column_share(1, 2))
    assert by_block.values.dtype == FP8 and torch.equal(by_block.dense(), values[:, 256:])
    down, values = whole("mlp.down")
    assert torch.equal(load.fused(down).values, values.bfloat16())  # Its 160 columns are not whole blocks.


def declare(file, fields):
    return lambda folder: (folder / file).write_text(json.dumps(fields))


def store(**tensors):
    named = {f"model.layers.0.mlp.up_proj.{name}": tensor for name, tensor in tensors.items()}
    return lambda folder: rewrite(folder, lambda tensors: tensors | named)


def compressed(weights, **fields):
    declared = dict(quant_method="compressed-tensors", config_groups={"all": {"weights": weights}})
    return edit_config(quantization_config=declared | fields)


def only_gguf(folder):
    (folder / "config.json").rename(folder / "model.gguf")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (edit_config(quantization_config={"quant_method": "gptq"}), "quant_method 'gptq'"),
        (compressed(dict(type="int", num_bits=8)), "compressed-tensors weights with type 'int'"),
        (compressed(dict(type="float", num_bits=4)), "num_bits 4"),
        (compressed(dict(strategy="block", block_structure=[64, 64])), r"block_structure \[64, 64\]"),
        (compressed("fp8"), "config_groups whose weights are not objects"),
        (compressed({}, transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (edit_config(quantization_config={"quant_method": "fp8", "weight_block_size": [64, 64]}), r"\[64, 64\]"),
        (declare("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}), "hf_quant_config.*W4A8_AWQ"),
        (declare("hf_quant_config.json", {"quantization": "NVFP4"}), "hf_quant_config.json has a quantization that"),
        (declare("model.safetensors.index.json", {"weight_map": ["a"]}), "index.json has a weight_map that"),
        (store(qweight=torch.ones(1)), "AWQ or GPTQ"),
        (
            store(weight=torch.ones(256, 128).to(FP8), weight_scale=torch.ones(256, 4)),
            r"weight_scale has shape \[256, 4\]",
        ),
        (
            store(weight=torch.ones(256, 64).byte(), weight_scale=torch.ones(256, 4).byte()),
            "weight_scale is stored as U8",
        ),
        (only_gguf, "GGUF"),
    ],
)
def test_a_format_that_does_not_run_is_refused_by_name(plain, tmp_path, change, message):
    change(folder := shutil.copytree(plain, tmp_path / "model"))
    with pytest.raises(ConfigError, match=message):
        built(folder)


@pytest.mark.long
def test_kda_in_fp8_keeps_its_gates_unquantised(tmp_path):
    heads = dict(num_heads=4, head_dim=32, short_conv_kernel_size=4, gate_lower_bound=-5.0)
    model = tiny_model(tmp_path, "glm5_next", hidden_size=128, linear_attn_config=heads)
    requests = [Request(str(n), prompt(9, n), 20, Sampling(seed=n), logprobs=0) for n in range(8)]
    layers = "*.layers.[01].self_attn."
    settings = ONLINE | dict(quantized_modules=f"{layers}*", num_speculative_tokens=0, kv_cache_tokens=1024)
    runner = on_ranks(1, lambda rank: rank.runner(model, **settings))
    layer = runner.step.model.stack.layers[0].attention
    assert layer.qkv.quantized and layer.out.quantized and not layer.gates.quantized
    outputs = on_ranks(1, lambda rank: rank.drive(runner, lambda rank: rank.generate(requests)))
    projections = f"{layers}[qkvo]_proj"
    assert_within_noise(model, requests, outputs, fp8_inputs=projections, fp8_weights=projections)
