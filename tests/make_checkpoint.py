"""Write a random-weight GLM-5.2 checkpoint in the publisher's on-disk layout, MTP layer included.

tiny  A few MB in FP32, with 16 selected keys, so that short prompts already attend sparsely.
rank  Block-FP8 at the shapes that one rank of TP8 holds (1.25 GB a layer). Served on one GPU,
      it costs what that rank's step costs, less the collectives. Make it on a GPU, in /dev/shm.
      With --ranks N it holds N such shares, and so splits at TP N into whole FP8 blocks.

Plain random weights reject every draft. With --draftable the layers only nudge the embedding, so
the MTP layer agrees with the model most of the time: use it for speculation and timing, and
plain weights, where every layer matters, for numerics.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

GLM = dict(
    architectures=["GlmMoeDsaForCausalLM"], model_type="glm_moe_dsa", dtype="bfloat16", hidden_act="silu",
    hidden_size=6144, rms_norm_eps=1e-5, tie_word_embeddings=False, attention_bias=False,
    q_lora_rank=2048, kv_lora_rank=512, qk_nope_head_dim=192, qk_rope_head_dim=64, qk_head_dim=256, v_head_dim=256,
    head_dim=192, max_position_embeddings=1048576, rope_parameters=dict(rope_theta=8000000, rope_type="default"),
    rope_interleave=True, indexer_rope_interleave=True, index_n_heads=32, index_head_dim=128, index_topk=2048,
    index_share_for_mtp_iteration=True, num_nextn_predict_layers=1, first_k_dense_replace=3,
    indexer_types=["full" if layer < 3 or layer % 4 == 2 else "shared" for layer in range(78)],
    mlp_layer_types=["dense"] * 3 + ["sparse"] * 75, n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8,
    n_group=1, topk_group=1, scoring_func="sigmoid", norm_topk_prob=True, routed_scaling_factor=2.5,
)  # fmt: skip
TEMPLATE = (
    "[gMASK]<sop>{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|><think></think>{% endif %}"
)
SIZES = {
    "tiny": dict(
        num_hidden_layers=8, hidden_size=128, vocab_size=512, num_attention_heads=8, num_key_value_heads=8,
        q_lora_rank=96, kv_lora_rank=64, qk_nope_head_dim=24, qk_rope_head_dim=16, qk_head_dim=40, v_head_dim=32,
        index_n_heads=32, index_head_dim=32, index_topk=16, intermediate_size=192, moe_intermediate_size=64,
        n_routed_experts=12, num_experts_per_tok=3, max_position_embeddings=4096, dtype="float32",
    ),
    "rank": dict(
        num_hidden_layers=26, vocab_size=19360, num_attention_heads=8, num_key_value_heads=8,
        intermediate_size=1536, moe_intermediate_size=256,
        quantization_config=dict(
            quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128]
        ),
    ),
}  # fmt: skip
STOPS = ["<|endoftext|>", "<|user|>", "<|observation|>"]
SPECIAL = [*STOPS, "[gMASK]", "<sop>", "<|system|>", "<|assistant|>"]
MARKERS = [f"<{s}{t}>" for t in ("think", "tool_call", "tool_response", "arg_key", "arg_value") for s in ("", "/")]
Tensors = Iterator[tuple[str, torch.Tensor]]


class Weights:
    def __init__(self, config: dict, draftable: bool) -> None:
        self.config, self.draftable = config, draftable
        self.device = "cuda" if torch.cuda.is_available() and "quantization_config" in config else "cpu"
        self.dtype = getattr(torch, config["dtype"])
        nudge = 0.12 if config["vocab_size"] < 4096 else 0.06
        self.gain = nudge / config["num_hidden_layers"] ** 0.5 if draftable else 1.0

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device)

    def norm(self, name: str, width: int) -> Tensors:
        yield f"{name}.weight", (1 + (0.01 if self.draftable else 0.2) * self.normal(width)).to(self.dtype)

    def plain(self, name: str, rows: int, columns: int, gain: float = 1.0) -> Tensors:
        yield f"{name}.weight", (self.normal(rows, columns) * gain / columns**0.5).to(self.dtype)

    def linear(self, name: str, rows: int, columns: int, gain: float = 1.0) -> Tensors:
        if "quantization_config" not in self.config:
            yield from self.plain(name, rows, columns, gain)
            return
        scales = 0.5 + torch.rand(-(-rows // 128), -(-columns // 128), device=self.device)
        yield f"{name}.weight", (self.normal(rows, columns) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
        yield f"{name}.weight_scale_inv", scales * gain / 64 / columns**0.5

    def mlp(self, name: str, width: int) -> Tensors:
        hidden = self.config["hidden_size"]
        yield from self.linear(f"{name}.gate_proj", width, hidden)
        yield from self.linear(f"{name}.up_proj", width, hidden)
        yield from self.linear(f"{name}.down_proj", hidden, width, self.gain)

    def layer(self, index: int) -> Tensors:
        c, at = self.config, f"model.layers.{index}"
        hidden, heads, q_rank, kv_rank = c["hidden_size"], c["num_attention_heads"], c["q_lora_rank"], c["kv_lora_rank"]
        is_mtp, attn = index == c["num_hidden_layers"], f"{at}.self_attn"
        yield from self.norm(f"{at}.input_layernorm", hidden)
        yield from self.norm(f"{at}.post_attention_layernorm", hidden)
        yield from self.norm(f"{attn}.q_a_layernorm", q_rank)
        yield from self.norm(f"{attn}.kv_a_layernorm", kv_rank)
        yield from self.linear(f"{attn}.q_a_proj", q_rank, hidden)
        yield from self.linear(f"{attn}.q_b_proj", heads * c["qk_head_dim"], q_rank)
        yield from self.linear(f"{attn}.kv_a_proj_with_mqa", kv_rank + c["qk_rope_head_dim"], hidden)
        yield from self.linear(f"{attn}.kv_b_proj", heads * (c["qk_nope_head_dim"] + c["v_head_dim"]), kv_rank)
        yield from self.linear(f"{attn}.o_proj", hidden, heads * c["v_head_dim"], self.gain)
        if is_mtp or c["indexer_types"][index] == "full":
            width = c["index_head_dim"]
            yield from self.linear(f"{attn}.indexer.wq_b", c["index_n_heads"] * width, q_rank)
            yield from self.linear(f"{attn}.indexer.wk", width, hidden)
            yield from self.norm(f"{attn}.indexer.k_norm", width)
            yield f"{attn}.indexer.k_norm.bias", (0.1 * self.normal(width)).to(self.dtype)
            yield from self.plain(f"{attn}.indexer.weights_proj", c["index_n_heads"], hidden)
        if index < c["first_k_dense_replace"] and not is_mtp:
            yield from self.mlp(f"{at}.mlp", c["intermediate_size"])
        else:
            yield from self.plain(f"{at}.mlp.gate", c["n_routed_experts"], hidden)
            yield f"{at}.mlp.gate.e_score_correction_bias", 0.005 * self.normal(c["n_routed_experts"])
            yield from self.mlp(f"{at}.mlp.shared_experts", c["moe_intermediate_size"])
            for expert in range(c["n_routed_experts"]):
                yield from self.mlp(f"{at}.mlp.experts.{expert}", c["moe_intermediate_size"])
        if is_mtp:
            for name in ("enorm", "hnorm", "shared_head.norm"):
                yield from self.norm(f"{at}.{name}", hidden)
            mix = self.normal(hidden, 2 * hidden) * self.gain / (2 * hidden) ** 0.5
            if self.draftable:
                mix[:, :hidden] += torch.eye(hidden, device=self.device)
            yield f"{at}.eh_proj.weight", mix.to(self.dtype)

    def ends(self) -> Tensors:
        vocab, hidden = self.config["vocab_size"], self.config["hidden_size"]
        yield "model.embed_tokens.weight", self.normal(vocab, hidden).to(self.dtype)
        yield from self.norm("model.norm", hidden)
        yield from self.plain("lm_head", vocab, hidden, 20.0 if self.draftable else 2.0)


def write_tokenizer(out: Path, size: int) -> list[int]:
    """Bytes, then filler words, then GLM's control tokens. Returns the stop ids."""
    words = sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"Ġw{i}" for i in range(size - len(words) - len(SPECIAL) - len(MARKERS))]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(MARKERS)
    tokenizer.save(str(out / "tokenizer.json"))
    settings = dict(tokenizer_class="PreTrainedTokenizerFast", eos_token=STOPS[0], pad_token=STOPS[0])
    (out / "tokenizer_config.json").write_text(json.dumps(settings))
    (out / "chat_template.jinja").write_text(TEMPLATE)
    return [tokenizer.token_to_id(stop) for stop in STOPS]


def glm_config(size, layers=None, ranks=1):
    config = GLM | SIZES[size]
    layers = config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    for key in (
        "num_attention_heads",
        "num_key_value_heads",
        "intermediate_size",
        "moe_intermediate_size",
        "vocab_size",
    ):
        config[key] *= ranks
    for key in ("indexer_types", "mlp_layer_types"):
        config[key] = config[key][:layers]
    return config


def write_checkpoint(size, out, layers=None, ranks=1, draftable=False, seed=0):
    out.mkdir(parents=True, exist_ok=True)
    config = glm_config(size, layers, ranks)
    stops = write_tokenizer(out, config["vocab_size"])
    config |= dict(eos_token_id=stops, pad_token_id=stops[0])
    (out / "config.json").write_text(json.dumps(config, indent=1))
    generation = dict(eos_token_id=stops, pad_token_id=stops[0], temperature=1.0, top_p=0.95)
    (out / "generation_config.json").write_text(json.dumps(generation))

    torch.manual_seed(seed)
    weights, files, total = Weights(config, draftable), {}, 0
    shards = [weights.ends(), *(weights.layer(i) for i in range(config["num_hidden_layers"] + 1))]
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {name: tensor.cpu() for name, tensor in shard}
        save_file(tensors, out / file, metadata={"format": "pt"})
        files |= dict.fromkeys(tensors, file)
        total += sum(tensor.nbytes for tensor in tensors.values())
    index = dict(metadata=dict(total_size=total), weight_map=files)
    (out / "model.safetensors.index.json").write_text(json.dumps(index))
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, help="at most 78 (default: 8 for tiny, 26 for rank)")
    parser.add_argument("--ranks", type=int, default=1, help="multiplies heads, MLP widths and vocabulary")
    parser.add_argument("--draftable", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    print(write_checkpoint(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
