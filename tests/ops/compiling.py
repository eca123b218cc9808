"""Compiles kernels for a GPU that is not at hand: `python -m tests.ops.compiling TARGET EXTENT`.

It prints the ops that were called, and each kernel's name, its shared memory and whether it waits in the chain.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import triton

from braid.comm.world import last_rank
from braid.config import Config
from braid.model.families import read_spec
from braid.model.outline import assumed_checkpoint
from braid.model.prefill import PrefillLayout
from braid.ops import deltanet, kda, streams
from braid.ops.gqa import KVCache
from braid.ops.kernels.launch import compiling
from braid.ops.kernels.nvrtc import Program
from braid.ops.mla import LatentCache
from braid.ops.moe import Experts, Router, Routing
from braid.ops.nvfp4 import Packed
from braid.ops.paged import Store
from braid.ops.table import Ops
from braid.ops.tensors import FP8, Activation, Batch, Norm, Selection, Weight
from braid.workers.graphs import Buckets
from braid.workers.memory import choose_sizes
from braid.workers.startup import META, ModelPlan, warm_up
from braid.workers.step import GraphKey
from tests.make_checkpoint import glm_config
from tests.ops.targets import TARGETS, compile_for

GLM_5_2 = glm_config("rank", layers=4, ranks=2)  # At TP2, a rank has the shapes that it has in the whole model at TP8.
GLM_5_3_FLASH = dict(  # Each kind of layer at its published widths.
    model_type="glm5_next", num_hidden_layers=2, layer_types=["linear_attention", "deepseek_sparse_attention"],
    mlp_layer_types=["dense", "sparse"], num_nextn_predict_layers=1, index_share_for_mtp_iteration=True,
    hidden_size=4096, vocab_size=154880, rms_norm_eps=1e-5, max_position_embeddings=1048576,
    hc_mult=4, hc_eps=1e-6, hc_sinkhorn_iters=20, swiglu_limit=10.0, intermediate_size=12288,
    moe_intermediate_size=2048, n_routed_experts=288, n_shared_experts=1, num_experts_per_tok=8,
    routed_scaling_factor=2.5, num_attention_heads=64, q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=256,
    v_head_dim=256, index_n_heads=32, index_head_dim=128, index_topk=2048, index_kpool=4,
    linear_attn_config=dict(num_heads=64, head_dim=128, short_conv_kernel_size=4, gate_lower_bound=-5.0),
    quantization_config=dict(quant_method="fp8", modules_to_not_convert=["model.layers.0.self_attn.*"]),
)  # fmt: skip
DECODE = GraphKey(requests=1, drafts=3)
MIXED = GraphKey(prefill_rows=8192, requests=1, drafts=3)


def _refuse(program, *_):
    raise AssertionError(f"{program.file} runs on Hopper alone")


class Compiler:
    """Watches the ops and Triton. Unless `every_variant` is set, an op compiles each of its kernels only once."""

    def __init__(self, gpu):
        self.ops = Ops().use_kernels(gpu)
        self.every_variant = True
        self.called, self.kernels, self._seen = [], [], set()
        self.ops.fill({name: self._watched(name, getattr(self.ops, name)) for name in Ops.names()})
        compile_for(gpu)
        if not gpu.hopper_kernels:
            Program.launch = _refuse
        triton.knobs.runtime.jit_cache_hook = self._skips
        triton.knobs.runtime.jit_post_compile_hook = self._record

    def _watched(self, name, op):
        def call(*args, **options):
            self.called.append(name)
            return op(*args, **options)

        return call

    def _skips(self, *, fn, **_):
        use = self.called[-1], fn.jit_function
        seen = use in self._seen
        self._seen.add(use)
        return seen and not self.every_variant

    def _record(self, *, key, fn, **_):
        kernel = fn.jit_function.device_caches[0][0][key]
        self.kernels.append((fn.name, kernel.metadata.shared, "griddepcontrol.wait" in kernel.asm["ptx"]))


def build(ops, fields, tp, dcp, cache_dtype=FP8):
    """One rank's step on the meta device, and its buckets."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(fields))
        spec = read_spec(folder)
        checkpoint = assumed_checkpoint(folder, spec)
    limits = dict(max_model_len=135168, max_num_seqs=64, max_num_batched_tokens=8192)
    config = Config(model="outline", tensor_parallel_size=tp, decode_context_parallel_size=dcp, **limits)
    world, sizes = last_rank(config.layout, META), choose_sizes(config, spec, META)
    layout = PrefillLayout.choose(spec, world, sizes, torch.bfloat16, cache_dtype)
    plan = ModelPlan(spec, checkpoint, world, ops, torch.bfloat16, cache_dtype, sizes, prefill=layout)
    return plan.build(META, int), Buckets(sizes, layout)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def store(*shape, dtype=torch.bfloat16):
    return Store.allocate((64, *shape), dtype, META)


def packed(channels, depth, matrices):
    return Packed(empty(168, channels, depth // 4), empty(168, channels, depth // 16), empty(168, matrices))


def four_rows():
    ints = empty(4, dtype=torch.int32)
    return ints, Batch(4, ints[:1], ints, ints, ints, empty(4, 2, 32), ints.new_empty(2, 512))


def launch_cuda_kernels(ops):
    """At published widths, through each of `attention.cu`'s GEMMs and formats. Off Hopper, Triton stands in."""
    ints, batch = four_rows()
    latents = LatentCache(store(512), store(64))
    ops.sparse_mla(empty(4, 8, 576), latents, Selection(ints.new_empty(4, 2048), ints), 1.0)
    ops.sparse_mla(empty(8, 64, 576), latents, Selection(ints.new_empty(8, 2048), ints.new_empty(8)), 1.0)
    ops.gqa(empty(4, 12, 128), KVCache(store(1, 128, dtype=FP8), store(1, 128, dtype=FP8)), batch, 1.0)
    ops.gqa(empty(4, 16, 256), KVCache(store(1, 256), store(1, 256)), batch, 1.0)
    ops.dense_mla(empty(4, 16, 576), latents, batch, 1.0)
    router = Router(empty(168, 6144), empty(168), 8, 2.5)
    ops.moe_nvfp4(empty(4, 6144), router, packed(1024, 6144, 2), packed(6144, 512, 1), None, ints)
    experts = Experts(*(Weight(empty(9, *shape, dtype=FP8), empty(1)) for shape in ((512, 6144), (6144, 256))))
    x = Activation(empty(64, 6144), empty(64, 6144, dtype=FP8), empty(48, 64, dtype=torch.float32))
    ops.run_experts(x, Routing(ints.new_empty(64, 9), empty(64, 9, dtype=torch.float32)), experts)
    few = Activation(x.values[:4], x.codes[:4], empty(48, 4, dtype=torch.float32))
    ops.moe(few, Router(empty(8, 6144), empty(8, dtype=torch.float32), 2, 2.5), experts, ints)
    weights = deltanet.DeltaWeights(empty(4, 8192), empty(32), empty(32), Norm(empty(128), 1e-6))
    state = deltanet.Recurrent.allocate((2,), 16, 32, 128, weights.taps)
    ops.delta_net(empty(4, 2, 12288), empty(4, 8, 64, dtype=torch.float32), weights, state, batch, True)
    weights = kda.KDAWeights(empty(4, 6144), empty(4096, 128), empty(16), empty(2048), -5.0, weights.norm)
    state = deltanet.Recurrent.allocate((2,), 16, 16, 128, weights.taps, channel_decays=True)
    for group in (4, 16):
        ops.kimi_delta(empty(group, 3, 6144), empty(group, 3, 272), weights, state, replace(batch, group=group), False)
    mixing = streams.MixWeights(empty(24, 16384), empty(24), empty(3), 1e-6, 20)
    ops.read_streams(empty(256, 4, 4096), mixing, Norm(empty(4096), 1e-6), True)


def launch_other_ops(ops):
    """Those that neither the steps nor `launch_cuda_kernels` reach."""
    ints, batch = four_rows()
    qkv = ops.add_bias(empty(4, 2, 14 * 128), empty(14 * 128))
    keys = KVCache(store(1, 128, dtype=FP8), store(1, 128, dtype=FP8))
    ops.gqa_query(qkv, (Norm(empty(128), 1e-6),) * 2, keys, batch, torch.bfloat16)
    ops.gate_heads(empty(4, 12 * 128), empty(4, 2, 12 * 128), True)
    routing = Routing(ints.new_empty(4, 8), empty(4, 8, dtype=torch.float32))
    ops.run_experts_nvfp4(Activation(empty(4, 6144)), routing, packed(1024, 6144, 2), packed(6144, 512, 1), None)


def compile_two_steps(compiler):
    """GLM-5.2's decode step in full, and then each kernel of every other op once.

    Its mixed step is in full too on Hopper, and on the GPU that has the least room for the widest tiles.
    """
    step, _ = build(compiler.ops, GLM_5_2, tp=2, dcp=2)
    warm_up(step, [DECODE], str)
    compiler.every_variant = compiler.ops.gpu in (TARGETS["sm_90"], TARGETS["sm_120"])
    warm_up(step, [replace(MIXED, gather_keys=True)], str)
    compiler.every_variant = False
    warm_up(build(compiler.ops, GLM_5_3_FLASH, tp=4, dcp=1)[0], [MIXED], str)


def compile_every_bucket(compiler):
    """Both models, with both kinds of KV cache. Mixed steps have the tiles of the others."""
    for fields, tp in ((GLM_5_2, 2), (GLM_5_3_FLASH, 4)):
        for dcp, cache_dtype in ((2, FP8), (1, torch.bfloat16)):
            step, buckets = build(compiler.ops, fields, tp, dcp, cache_dtype)
            warm_up(step, [*buckets.decode, *buckets.prefill, buckets.mixed[-1]], str)


if __name__ == "__main__":
    target, extent = sys.argv[1:]
    triton.knobs.compilation.disable_line_info = True  # It only slows the compiler.
    compiler = Compiler(TARGETS[target])
    with compiling():
        {"two-steps": compile_two_steps, "every-bucket": compile_every_bucket}[extent](compiler)
        launch_cuda_kernels(compiler.ops)
        launch_other_ops(compiler.ops)
    print(json.dumps([sorted(set(compiler.called)), compiler.kernels]))
