"""GLM-5.2 and its MTP layer as the papers write them: one sequence, no cache, no shards, and none of Braid's code.

With `emulate`, activations are rounded as FP8 inference rounds them: to bfloat16 between ops, and to FP8 before an
FP8 weight, in the indexer and in the KV cache.
"""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from torch.nn import functional


class PlainGLM:
    def __init__(self, folder, device="cpu", emulate=False):
        self.c, self.device, self.emulate = json.loads((Path(folder) / "config.json").read_text()), device, emulate
        self.tensors = {}
        for path in Path(folder).glob("*.safetensors"):
            file = safe_open(path, "pt", device=device)
            self.tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    def states(self, ids):
        """The target's output after its final norm."""
        x, allowed = self.embed(ids), None
        for layer, kind in enumerate(self.c["indexer_types"]):
            x, allowed = self.layer(layer, x, None if kind == "full" else allowed)
        return self.norm("model.norm", x)

    def logits(self, states):
        return states @ self.weight("lm_head").T

    def draft_logits(self, ids, drafts):
        """The logits behind each of `drafts`, which follow `ids`."""
        layer = self.c["num_hidden_layers"]
        at = f"model.layers.{layer}"
        states, tokens, allowed, logits = self.states(ids[:-1]), list(ids[1:]), None, []
        for draft in drafts:
            both = torch.cat([self.norm(f"{at}.enorm", self.embed(tokens)), self.norm(f"{at}.hnorm", states)], -1)
            x, allowed = self.layer(layer, self.linear(f"{at}.eh_proj", both), allowed)
            state = self.norm(f"{at}.shared_head.norm", x[-1:])
            logits.append(self.logits(state)[0])
            states, tokens = torch.cat([states, state]), [*tokens, draft]
            allowed = functional.pad(torch.cat([allowed, allowed[-1:]]), (0, 1))  # Later passes reuse the first's keys.
        return torch.stack(logits)

    def layer(self, layer, x, allowed):
        at = f"model.layers.{layer}"
        update, allowed = self.attention(f"{at}.self_attn", self.norm(f"{at}.input_layernorm", x), allowed)
        x = self.half(x + update)
        ffn = self.mlp if layer < self.c["first_k_dense_replace"] else self.moe
        return self.half(x + ffn(f"{at}.mlp", self.norm(f"{at}.post_attention_layernorm", x))), allowed

    def attention(self, at, x, allowed):
        heads, nope, rank = self.c["num_attention_heads"], self.c["qk_nope_head_dim"], self.c["kv_lora_rank"]
        q_latent = self.norm(f"{at}.q_a_layernorm", self.linear(f"{at}.q_a_proj", x))
        q = self.linear(f"{at}.q_b_proj", q_latent).view(len(x), heads, -1)
        kv = self.linear(f"{at}.kv_a_proj_with_mqa", x)
        latent = self.fp8(self.norm(f"{at}.kv_a_layernorm", kv[:, :rank]), rank)
        expanded = (latent @ self.half(self.weight(f"{at}.kv_b_proj")).T).view(len(x), heads, -1)
        q = torch.cat([q[..., :nope], self.rope(q[..., nope:])], -1)
        k = torch.cat([expanded[..., :nope], self.rope(kv[:, None, rank:]).expand(-1, heads, -1)], -1)
        if allowed is None:
            allowed = self.select(f"{at}.indexer", x, q_latent)
        scores = torch.einsum("thd,shd->hts", q, k) * q.shape[-1] ** -0.5
        out = torch.einsum("hts,shd->thd", scores.masked_fill(~allowed, -torch.inf).softmax(-1), expanded[..., nope:])
        return self.linear(f"{at}.o_proj", self.half(out.flatten(1))), allowed

    def select(self, at, x, q_latent):
        dim = self.c["index_head_dim"]
        q = self.linear(f"{at}.wq_b", q_latent).view(len(x), -1, dim)
        affine = (self.tensors[f"{at}.k_norm.{part}"].float() for part in ("weight", "bias"))
        k = functional.layer_norm(self.linear(f"{at}.wk", x), (dim,), *affine, eps=1e-6)
        q, k = self.fp8(self.rope(q), dim), self.fp8(self.rope(k[:, None]), dim)[:, 0]
        weights = x @ self.weight(f"{at}.weights_proj").T
        scores = sum(weights[:, head, None] * (q[:, head] @ k.T).relu() for head in range(q.shape[1]))
        causal = torch.ones_like(scores, dtype=torch.bool).tril()
        best = scores.masked_fill(~causal, -torch.inf).topk(min(len(x), self.c["index_topk"])).indices
        return torch.zeros_like(causal).scatter(1, best, True) & causal

    def moe(self, at, x):
        scores = (x @ self.weight(f"{at}.gate").T).sigmoid()
        chosen = (
            (scores + self.tensors[f"{at}.gate.e_score_correction_bias"]).topk(self.c["num_experts_per_tok"]).indices
        )
        weights = functional.normalize(scores.gather(1, chosen), p=1) * self.c["routed_scaling_factor"]
        out = self.mlp(f"{at}.shared_experts", x)
        for expert in chosen.unique().tolist():
            rows, place = (chosen == expert).nonzero().T
            out[rows] += weights[rows, place, None] * self.mlp(f"{at}.experts.{expert}", x[rows])
        return out

    def mlp(self, at, x):
        inner = functional.silu(self.linear(f"{at}.gate_proj", x)) * self.linear(f"{at}.up_proj", x)
        return self.linear(f"{at}.down_proj", self.half(inner))

    def rope(self, x):
        width = self.c["qk_rope_head_dim"]
        frequencies = self.c["rope_parameters"]["rope_theta"] ** -(torch.arange(0, width, 2, device=x.device) / width)
        angles = torch.arange(len(x), device=x.device)[:, None, None] * frequencies
        turned = torch.complex(x[..., 0:width:2], x[..., 1:width:2]) * torch.complex(angles.cos(), angles.sin())
        return self.half(torch.cat([torch.view_as_real(turned).flatten(-2), x[..., width:]], -1))

    def embed(self, ids):
        return self.tensors["model.embed_tokens.weight"][torch.tensor(ids, device=self.device)].float()

    def norm(self, name, x):
        return self.half(x * (x.square().mean(-1, keepdim=True) + self.c["rms_norm_eps"]).rsqrt() * self.weight(name))

    def linear(self, name, x):
        quantized = f"{name}.weight_scale_inv" in self.tensors
        return self.half((self.fp8(x, 128) if quantized else x) @ self.weight(name).T)

    def weight(self, name):
        weight, scales = self.tensors[f"{name}.weight"].float(), self.tensors.get(f"{name}.weight_scale_inv")
        if scales is None:
            return weight
        return weight * scales.repeat_interleave(128, 0)[: len(weight)].repeat_interleave(128, 1)

    def half(self, x):
        return x.bfloat16().float() if self.emulate else x

    def fp8(self, x, block):
        if not self.emulate:
            return x
        blocks = x.unflatten(-1, (-1, block))
        scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)
