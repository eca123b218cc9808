import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from braid.comm.world import World
from braid.config import Config, ConfigError
from braid.model.checkpoint import Checkpoint
from braid.model.families import read_spec
from braid.model.loader import Matrix
from braid.ops.tensors import FP8, Weight
from braid.parallel import ParallelLayout
from braid.workers.startup import plan_model
from tests.checkpoints import EXPERTS, SIZES, YARN, tiny_model
from tests.model.eager_loader import EagerLoader
from tests.model.edited import edit_config, start
from tests.ranks import on_ranks


def edit_tensors(change):
    def edit(folder):
        (folder / "model.safetensors.index.json").unlink()
        path = min(folder.glob("*.safetensors"))
        tensors = load_file(path) | change
        path.unlink()
        save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)

    return edit


def cut_shard(folder):
    path = folder / "model-00003-of-00010.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_tensors({"model.norm.weight": None}), "lacks these tensors: model.norm.weight"),
        (edit_tensors({"model.extra": torch.ones(1)}), "does not use: model.extra"),
        (edit_tensors({"lm_head.weight": torch.ones(512, 64)}), r"lm_head.weight has shape \[512, 64\].*\[512, 128\]"),
        (edit_tensors({"lm_head.weight": torch.ones(512, 128).int()}), "lm_head.weight is stored as I32"),
        (lambda folder: min(folder.glob("*.safetensors")).write_text("version https://git-lfs"), "Git LFS pointer"),
        (cut_shard, "model-00003-of-00010.safetensors is missing, cut off"),
        (lambda folder: max(folder.glob("*.safetensors")).unlink(), "model-00010-of-00010.safetensors is missing"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot read .*config.json"),
        (edit_config(model_type="mamba"), "model_type 'mamba' is not supported"),
        (edit_config(quantization_config={"quant_method": "awq"}), "quant_method 'awq'"),
        (edit_config(n_group=5), r"n_group \(5\) and topk_group \(1\) do not fit"),
        (edit_config(q_lora_rank=None), "without a query latent"),
        (edit_config(attention_bias=True), "attention_bias"),
        (edit_config(num_attention_heads=None), "has no 'num_attention_heads'"),
        (edit_config(num_hidden_layers=0), "num_hidden_layers 0, which must be a positive whole number"),
        (edit_config(rms_norm_eps="1e-5"), "rms_norm_eps '1e-5', which must be a positive number"),
        (edit_config(tie_word_embeddings="false"), "tie_word_embeddings 'false', which must be true or false"),
        (edit_config(indexer_types=3), "indexer_types 3, which must be a list"),
        (edit_config(rope_parameters=[1]), "rope_parameters .* must be an object"),
        (edit_config(rope_parameters={"rope_theta": "big"}), "rope_theta 'big'"),
        (edit_config(alibi=True), "ALiBi"),
        (edit_config(blocksparse_block_size=64), "block-sparse attention"),
        (edit_config(rope_parameters={"rope_type": "longrope"}), "RoPE scaling 'longrope'"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(tiny, tmp_path, damage, message):
    damage(folder := shutil.copytree(tiny, tmp_path / "model"))
    with pytest.raises(ConfigError, match=message):
        on_ranks(1, start, folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(max_model_len=5000), "exceeds the model's 4096 positions"),
        (dict(max_model_len=1000), r"max_model_len \(1000\) does not fit in a KV pool of 256 tokens"),
        (dict(num_speculative_tokens=2), "no MTP layer"),
    ],
)
def test_impossible_settings_are_refused_by_name(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        on_ranks(1, lambda rank: start(rank, tiny_model(tmp_path, "llama"), **settings))


@pytest.mark.parametrize(
    ("tp", "dcp", "message"),
    [(3, 1, "KV heads"), (2, 2, "same KV head"), (4, 4, "same KV head"), (16, 1, "attention heads")],
)
def test_sizes_that_do_not_divide_are_refused_by_name(tmp_path, tp, dcp, message):
    with pytest.raises(ConfigError, match=message):
        read_spec(tiny_model(tmp_path, "llama")).check_split(ParallelLayout(tp, dcp))


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_text"])
def test_an_mtp_layer_that_is_declared_but_not_stored_means_no_drafts(tmp_path, family):
    unstored = tiny_model(tmp_path, family) / "mtp"  # As transformers would save it.
    assert read_spec(unstored).draft and on_ranks(1, start, unstored).info.drafts == 0
    with pytest.raises(ConfigError, match="num_speculative_tokens is 2, but the checkpoint has no MTP layer"):
        on_ranks(1, lambda rank: start(rank, unstored, num_speculative_tokens=2))


def test_the_index_says_which_copy_of_a_tensor_counts(tmp_path):
    for value, file in enumerate("abc"):
        save_file({"twice": torch.tensor(float(value)), file: torch.tensor(0)}, tmp_path / f"{file}.safetensors")
    homes = {name: f"{name}.safetensors" for name in "abc"} | {"twice": "b.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert Checkpoint.open(tmp_path).read("twice", ()) == 1


def spec_of(folder, **fields):
    (folder / "config.json").write_text(json.dumps(SIZES | dict(model_type="qwen3", rms_norm_eps=1e-6) | fields))
    return read_spec(folder)


def test_yarn_that_a_user_adds_applies_in_either_dialect_and_lengthens_the_context(tmp_path):
    yarn, plain = dict(factor=4.0, original_max_position_embeddings=4096), dict(rope_type="default", rope_theta=1e6)
    want = spec_of(tmp_path, rope_parameters=plain | yarn | dict(rope_type="yarn"))
    assert want.max_positions == 4 * 4096 and want.frequencies != spec_of(tmp_path, rope_parameters=plain).frequencies
    for given in (dict(rope_theta=1e6), dict(rope_parameters=plain)):
        assert spec_of(tmp_path, **given, rope_scaling=yarn | dict(type="yarn")) == want


def test_a_token_cannot_choose_more_experts_than_there_are(tmp_path):
    with pytest.raises(ConfigError, match="num_experts_per_tok 3, but 2 experts"):
        spec_of(tmp_path, model_type="qwen3_moe", num_experts=2, **EXPERTS)


def test_fp8_slices_keep_their_scales(tmp_path):
    torch.manual_seed(0)
    weights = {
        name: Weight(torch.randn(rows, 512).to(FP8), torch.rand(-(-rows // 128), 4))
        for name, rows in [("a", 512), ("b", 192)]
    }
    stored = {f"{name}.weight": weight.values for name, weight in weights.items()}
    save_file(
        stored | {f"{name}.weight_scale_inv": w.scales for name, w in weights.items()}, tmp_path / "m.safetensors"
    )
    load = EagerLoader(tmp_path)
    a, b = Matrix.whole("a", 512, 512), Matrix.whole("b", 192, 512)
    dense_a, dense_b = weights["a"].dense(), weights["b"].dense()

    fused = load.fused(a.row_share(1, 2), b)
    assert fused.values.dtype == FP8 and torch.equal(fused.dense(), torch.cat([dense_a[256:], dense_b]))
    assert torch.equal(load.fused(b.column_share(3, 4)).dense(), dense_b[:, 384:])
    assert torch.equal(load.dense(b.row_share(1, 2).column_share(1, 3)), dense_b[96:, 170:341].bfloat16())
    for cut in ([a.row_share(0, 8)], [a.column_share(0, 8)], [b, a]):
        with pytest.raises(ConfigError, match="not whole FP8 blocks"):
            load.fused(*cut)


def test_hf_overrides_act_as_an_edit_of_config_json(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    yarn = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    edit_config(rope_scaling=yarn)(tmp_path)
    assert read_spec(tiny, {"rope_scaling": yarn}) == read_spec(tmp_path) != read_spec(tiny)
    assert read_spec(tmp_path, {"text_config": {"rope_scaling": None}}) == read_spec(tiny)
    with pytest.raises(ConfigError, match="hidden_size 'wide'"):
        read_spec(tiny, {"hidden_size": "wide"})


def test_a_range_of_layers_loads_those_layers_alone(tiny):
    config, cpu = Config(model=str(tiny)), torch.device("cpu")
    plan = plan_model(config, read_spec(tiny), Checkpoint.open(tiny), World(cpu))
    whole = plan.build(cpu, int).model
    some = replace(plan, layers=range(1, 3)).build(cpu, int).model
    assert len(whole.stack.layers) > 3 and some.context.load.nbytes < whole.context.load.nbytes
    for built, wanted in zip(some.stack.layers, whole.stack.layers[1:3], strict=True):
        assert torch.equal(built.attention.out.values, wanted.attention.out.values)
