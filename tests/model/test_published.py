"""The publishers' configs, built on the meta device from the names, dtypes and shapes of their tensors."""

import json
import math
import re

import pytest
import torch
import yaml

from braid.config import Config, ConfigError
from braid.model.checkpoint import Checkpoint, Stored
from braid.model.context import nbytes
from braid.model.families import read_spec
from braid.model.outline import assumed_checkpoint
from braid.ops.nvfp4 import Packed
from braid.ops.tensors import FP8
from braid.workers.memory import GIB
from braid.workers.startup import META
from tests.checkpoints import mtp_names
from tests.model.published import H200, PUBLISHED, ROOT, listed_layout, planned

BYTES = {"BF16": 2, "F32": 4, "F8_E4M3": 1, "U8": 1}
PROJECTIONS = r"_proj(_with_mqa)?$|\.(wk|wq_b)$"
COPIES = ("embed_tokens", "shared_head.head")  # Of the target's, in some MTP layers.
# Derived from descriptions of the model: not the publisher's file.
DERIVED_GLM_4_5 = dict(
    model_type="glm4_moe", num_hidden_layers=92, num_nextn_predict_layers=1, hidden_size=5120, vocab_size=151552,
    num_attention_heads=96, num_key_value_heads=8, head_dim=128, attention_bias=True, use_qk_norm=True,
    rope_theta=1e6, partial_rotary_factor=0.5, max_position_embeddings=131072, rms_norm_eps=1e-5,
    first_k_dense_replace=3, intermediate_size=12288, moe_intermediate_size=1536, n_routed_experts=160,
    n_shared_experts=1, num_experts_per_tok=8, routed_scaling_factor=2.5,
)  # fmt: skip

pytestmark = pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the publishers' configs")


def derived_layout(folder, fp8, nvfp4):
    """transformers' tensors, an MTP layer shaped like the last layer, and quantised modules chosen by pattern."""
    import transformers

    config, fields = transformers.AutoConfig.from_pretrained(folder), json.loads((folder / "config.json").read_text())
    text, nested = fields.get("text_config", fields), "text_config" in fields
    with META:
        model = (transformers.AutoModelForImageTextToText if nested else transformers.AutoModelForCausalLM).from_config(
            config
        )
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if text.get("num_nextn_predict_layers") or text.get("mtp_num_hidden_layers"):
        count, hidden = text["num_hidden_layers"], text["hidden_size"]
        last, (layer, *ends) = (
            f"model{'.language_model' * nested}.layers.{count - 1}",
            mtp_names(config.model_type, count),
        )
        shapes |= {name.replace(last, layer): shape for name, shape in shapes.items() if name.startswith(last)}
        shapes |= {f"{name}.weight": (hidden,) for name in ends} | {f"{ends[2]}.weight": (hidden, 2 * hidden)}
        if config.model_type.startswith(("deepseek", "glm4_moe")):
            shapes |= {f"{layer}.{copy}.weight": shapes["lm_head.weight"] for copy in COPIES}
    checkpoint = Checkpoint()
    for name, shape in shapes.items():
        checkpoint.add(name, Stored("BF16", shape))
    for name, (_, shape, *_) in list(checkpoint.items()):
        module = name.removesuffix(".weight")
        if nvfp4 and re.search(nvfp4, module):
            checkpoint[name] = Stored("U8", (shape[0], shape[1] // 2))
            checkpoint[f"{name}_scale"] = Stored("F8_E4M3", (shape[0], shape[1] // 16))
            checkpoint[f"{name}_scale_2"] = checkpoint[f"{module}.input_scale"] = Stored("F32", ())
        elif fp8 and re.search(PROJECTIONS, module) and not module.endswith(("eh_proj", "weights_proj")):
            checkpoint[name] = Stored("F8_E4M3", shape)
            checkpoint[f"{name}_scale_inv"] = Stored("F32", tuple(-(-size // 128) for size in shape))
    return checkpoint


def check(folder, checkpoint, tp, dcp):
    """The loader refuses tensors that it lacks or does not use. The MTP layer, which it may skip, must be built."""
    config = Config(model="outline", tensor_parallel_size=tp, decode_context_parallel_size=dcp)
    model, _, weights = planned(config, read_spec(folder), checkpoint, memory=2 * H200)
    skipped = ("model.visual.", "lm_head." if model.context.spec.tied else "-")
    skipped += tuple(f"model.layers.{len(model.context.spec.layers)}.{copy}" for copy in COPIES)
    stored = sum(math.prod(x.shape) * BYTES[x.dtype] for name, x in checkpoint.items() if not name.startswith(skipped))
    assert (model.drafter is not None) == any(name.endswith(("enorm.weight", "mtp.fc.weight")) for name in checkpoint)
    assert 0.999 * stored < tp * weights < 1.1 * stored
    return model


@pytest.mark.parametrize(
    ("name", "tensors", "size"),
    [
        ("GLM-5.2", 59_585, 1_506_659_919_872),
        ("GLM-5.2-FP8", 118_629, 755_617_140_416),
        ("GLM-5.2-NVFP4", 232_385, 464_795_267_072),
    ],
)
def test_glm_5_2_builds_from_layouts_with_the_real_totals(name, tensors, size):
    checkpoint = listed_layout(PUBLISHED / name)
    assert len(checkpoint) == tensors
    assert sum(math.prod(stored.shape) * BYTES[stored.dtype] for stored in checkpoint.values()) == size
    assert sum(mla.indexer is not None for mla in check(PUBLISHED / name, checkpoint, 8, 4).stack.attentions) == 21


@pytest.mark.long
@pytest.mark.parametrize(("tp", "gib"), [(4, 76.5), (8, 38.5)])
def test_glm_5_3_flash_builds_from_its_listed_layout(tp, gib):
    folder = PUBLISHED / "GLM-5.3-Flash"
    checkpoint, spec = listed_layout(folder), read_spec(folder)
    assert len(checkpoint) == 75_761
    config = Config(model="outline", tensor_parallel_size=tp, kv_cache_dtype="fp8")
    model, sizes, weights = planned(config, spec, checkpoint)
    assert weights / 2**30 == pytest.approx(gib, abs=0.1) and model.drafter is not None
    assert nbytes(*model.stores) == 6588 * sizes.block_tokens
    assumed = assumed_checkpoint(folder, spec)
    assert {name: (x.shape, x.dtype == "F8_E4M3") for name, x in assumed.items()} == {
        name: (x.shape, x.dtype == "F8_E4M3") for name, x in checkpoint.items()
    }


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "tp", "dcp", "fp8", "nvfp4"),
    [
        ("DeepSeek-V3", 8, 8, True, None),
        ("DeepSeek-V3.2", 8, 4, True, None),
        ("DeepSeek-V3.2-NVFP4", 4, 4, False, r"layers\.(?!61)\d+\.(mlp\..*_proj|self_attn\.o_proj)$"),
        ("GLM-4.7-Flash", 4, 4, False, None),
        ("GLM-5.1", 16, 4, False, None),
        ("Qwen3-0.6B", 1, 1, False, None),
        ("Qwen3-30B-A3B", 8, 2, False, None),
        ("Qwen3-30B-A3B-FP8", 2, 1, True, None),
        ("Qwen3-Coder-480B-FP8", 8, 1, True, None),
        ("Qwen3.5-27B", 2, 1, False, None),
        ("Qwen3.5-35B-A3B", 4, 2, False, None),
        ("Qwen3.5-397B-A17B", 8, 4, False, None),
        ("Qwen3.5-397B-A17B-NVFP4", 4, 2, False, r"language_model.*\.experts\."),
    ],
)
def test_the_other_configs_build_from_derived_layouts(name, tp, dcp, fp8, nvfp4):
    check(PUBLISHED / name, derived_layout(PUBLISHED / name, fp8, nvfp4), tp, dcp)


@pytest.mark.long
def test_quantising_glm_5_2_nvfp4_leaves_its_experts_routers_and_head_weights():
    folder, config = PUBLISHED / "GLM-5.2-NVFP4", Config(model="outline", tensor_parallel_size=8, quantization="fp8")
    model = planned(config, read_spec(folder), listed_layout(folder))[0]
    mla, moe = model.stack.layers[6].attention, model.stack.layers[6].ffn
    assert {x.values.dtype for x in (mla.down, mla.up, mla.out, moe.shared.gate_up, moe.shared.down)} == {FP8}
    assert {x.dtype for x in (mla.indexer.head_weights.values, moe.router.weight, mla.absorb)} == {torch.bfloat16}
    assert isinstance(moe.down, Packed) and model.drafter.stack.layers[0].ffn.experts.down.quantized


def test_a_derived_glm_4_5_config_builds(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DERIVED_GLM_4_5))
    check(tmp_path, derived_layout(tmp_path, False, None), 8, 1)


def test_deepseeks_yarn_gives_the_published_softmax_scale():
    assert read_spec(PUBLISHED / "DeepSeek-V3").layers[0].attention.scale == pytest.approx(0.135234, abs=1e-6)


def test_the_504b_example_holds_ten_agents_of_140k_tokens_and_needs_dcp_for_it(tmp_path):
    """Its config is derived: NVIDIA's, with 168 experts. In the worst case the MTP layer keeps all 256, and the
    fields on sharing indexers are gone. Scratch and the CUDA context get 12 GiB, which is an allowance."""
    fields = json.loads((PUBLISHED / "GLM-5.2-NVFP4/config.json").read_text()) | dict(n_routed_experts=168)
    del fields["indexer_types"], fields["index_topk_freq"]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    checkpoint = listed_layout(PUBLISHED / "GLM-5.2-NVFP4")
    for name in [name for name in checkpoint if not name.startswith("model.layers.78.")]:
        if ".experts." in name and int(name.split(".")[5]) >= 168:
            del checkpoint[name]
        elif ".mlp.gate." in name:
            checkpoint[name] = Stored(checkpoint[name].dtype, (168, *checkpoint[name].shape[1:]))
    [application] = yaml.safe_load((ROOT / "examples/glm-5.2-504b-tp4.yaml").read_text())["applications"]
    settings = application["args"] | dict(kv_cache_tokens=10 * 141_000)  # Each with the scheduler's headroom.

    def plan(**changes):
        return planned(Config(**settings | changes), read_spec(tmp_path), checkpoint, scratch=12 * GIB)

    model, sizes, _ = plan()
    assert sizes.max_model_len > 140_000 and sum(mla.indexer is not None for mla in model.stack.attentions) == 21
    with pytest.raises(ConfigError, match="kv_cache_tokens is too high"):
        plan(decode_context_parallel_size=1)
