"""The gated MLP and the mixture of experts.

The ranks form `expert_parallel_size` groups of neighbours. Each group holds a run of the routed experts, and each of
its ranks a slice of their width. Every rank sees every row, so one all-reduce serves both splits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from braid.comm.group import Partial
from braid.config import ConfigError
from braid.model.context import BuildContext, ForwardContext, Sublayer
from braid.model.formats import Format
from braid.model.loader import Matrix
from braid.model.spec import MLPSpec, MoESpec
from braid.ops.moe import Experts, ExpertShard, Router, Routing
from braid.ops.tensors import BLOCK, Activation


class WidthShare(NamedTuple):
    """One of `parts` equal slices of an MLP's width."""

    part: int
    parts: int


class Projections(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix


def _matrices(context: BuildContext, name: str, width: int, share: WidthShare) -> Projections:
    """A share of one stored MLP."""
    hidden = context.spec.hidden
    return Projections(
        gate=Matrix.whole(f"{name}.gate_proj", width, hidden).row_share(*share),
        up=Matrix.whole(f"{name}.up_proj", width, hidden).row_share(*share),
        down=Matrix.whole(f"{name}.down_proj", hidden, width).column_share(*share),
    )


class MLP:
    def __init__(self, context: BuildContext, name: str, spec: MLPSpec) -> None:
        gate, up, down = _matrices(context, name, spec.width, WidthShare(context.tp.rank, context.tp.size))
        self.ops = context.ops
        self.gate_up = context.load.fused(gate, up)
        self.down = context.load.fused(down)
        self.limit = context.spec.swiglu_limit
        self.fp8 = self.gate_up.quantized

    def __call__(self, x: Activation, forward: ForwardContext) -> Partial:
        return Partial(self.ops.mlp(x, self.gate_up, self.down, self.limit))


def _router(context: BuildContext, name: str, spec: MoESpec) -> Router:
    load = context.load
    rows = {"gate": spec.experts} | ({"shared_expert_gate": 1} if spec.shared_gate else {})
    weight = load.dense(*(Matrix.whole(f"{name}.{part}", count, context.spec.hidden) for part, count in rows.items()))
    if spec.softmax:
        bias = torch.zeros(spec.experts, dtype=torch.float32, device=load.device)
    else:
        bias = load.tensor(f"{name}.gate.e_score_correction_bias", spec.experts, dtype=torch.float32)
    return Router(weight, bias, spec.top_k, spec.scale, spec.softmax, (spec.groups, spec.top_groups))


def _first_gate(context: BuildContext, name: str, spec: MoESpec) -> Matrix:
    """A matrix whose format stands for that of the layer's routed experts."""
    return Matrix.whole(f"{name}.experts.0.gate_proj", spec.width, context.spec.hidden)


def _expert_parallel_size(context: BuildContext, name: str, spec: MoESpec) -> int:
    """By default the smallest that works, since splitting every expert's width keeps the ranks equally busy."""
    tp, asked = context.tp.size, context.expert_parallel_size
    if asked != "auto" and spec.experts % asked:
        raise ConfigError(f"expert_parallel_size ({asked}) does not divide the {spec.experts} experts of {name}")
    if not context.load.becomes_fp8(_first_gate(context, name, spec)):
        return 1 if asked == "auto" else asked
    sizes = [size for size in range(1, tp + 1) if tp % size == 0 and spec.experts % size == 0]
    whole = [size for size in sizes if spec.width % (BLOCK * tp // size) == 0]
    if asked == "auto":
        return min(whole, default=1)  # Where none works, the loader names the matrix that does not split.
    if whole and asked not in whole:
        raise ConfigError(
            f"with expert_parallel_size {asked}, a rank's share of an expert of {name} is {spec.width * asked // tp} "
            f"wide, which is not whole FP8 blocks of {BLOCK}. Set it to {whole[0]}, or to auto"
        )
    return asked


def _shared(name: str, spec: MoESpec) -> str:
    return f"{name}.shared_expert" if spec.shared_gate else f"{name}.shared_experts"


class MoE:
    """The shared experts are stacked with the routed ones, so that one kernel runs them all."""

    def __init__(self, context: BuildContext, name: str, spec: MoESpec) -> None:
        self.ops = context.ops
        self.router = _router(context, name, spec)
        load = context.load
        groups = _expert_parallel_size(context, name, spec)
        group_size = context.tp.size // groups
        group, place = divmod(context.tp.rank, group_size)
        self.shard = ExpertShard(group, groups, routed=spec.experts // groups)
        mlps = []
        for expert in range(spec.experts):
            if expert // self.shard.routed == group:
                mlps.append(_matrices(context, f"{name}.experts.{expert}", spec.width, WidthShare(place, group_size)))
            else:
                load.check_only(*_matrices(context, f"{name}.experts.{expert}", spec.width, WidthShare(0, 1)))
        for expert in range(spec.shared):  # They are stored as one wide MLP.
            share = WidthShare(expert * group_size + place, spec.shared * group_size)
            mlps.append(_matrices(context, _shared(name, spec), spec.shared * spec.width, share))
        gate_up = load.stacked([[mlp.gate, mlp.up] for mlp in mlps])
        down = load.stacked([[mlp.down] for mlp in mlps])
        self.experts = Experts(gate_up, down, context.spec.swiglu_limit)
        self.shared = spec.shared
        self.fp8 = self.experts.gate_up.quantized
        if self.experts.down.quantized != self.fp8:
            raise ConfigError(f"the experts of {name} must be FP8 in all of their projections or in none")

    def __call__(self, x: Activation, forward: ForwardContext) -> Partial:
        if self.shard.size > 1:
            return self.run_routed(x, self.route(x, forward.positions))
        return Partial(self.ops.moe(x, self.router, self.experts, forward.positions))

    def route(self, x: Activation, positions: Tensor) -> Routing:
        """A row's routing depends on that row alone, so ranks may each route a share of the rows."""
        return self.ops.select_experts(x.values, self.router, self.shared, positions)

    def run_routed(self, x: Activation, routing: Routing) -> Partial:
        """This rank's share of the output. With `fp8`, only the codes and scales of x are read."""
        return Partial(self.ops.run_experts(x, routing, self.experts, self.shard))


class PackedMoE:
    """NVFP4 routed experts, beside shared ones in any format."""

    def __init__(self, context: BuildContext, name: str, spec: MoESpec) -> None:
        self.ops = context.ops
        self.router = _router(context, name, spec)
        load = context.load
        if context.spec.swiglu_limit:
            raise ConfigError(f"NVFP4 experts, such as those of {name}, are not supported with a swiglu_limit")
        if context.expert_parallel_size not in ("auto", 1):
            raise ConfigError(f"expert_parallel_size must be 1 or auto for NVFP4 experts, such as those of {name}")
        share = WidthShare(context.tp.rank, context.tp.size)
        mlps = [_matrices(context, f"{name}.experts.{expert}", spec.width, share) for expert in range(spec.experts)]
        self.gate_up = load.packed([[mlp.gate, mlp.up] for mlp in mlps])
        self.down = load.packed([[mlp.down] for mlp in mlps])
        self.shared = MLP(context, _shared(name, spec), MLPSpec(spec.shared * spec.width)) if spec.shared else None
        self.fp8 = self.shared is not None and self.shared.fp8

    def __call__(self, x: Activation, forward: ForwardContext) -> Partial:
        shared = self.shared(x, forward).terms if self.shared else None
        return Partial(self.ops.moe_nvfp4(x.values, self.router, self.gate_up, self.down, shared, forward.positions))

    def route(self, x: Activation, positions: Tensor) -> Routing:
        return self.ops.select_experts(x.values, self.router, int(self.shared is not None), positions)

    def run_routed(self, x: Activation, routing: Routing) -> Partial:
        shared = self.ops.mlp(x, self.shared.gate_up, self.shared.down) if self.shared else None
        return Partial(self.ops.run_experts_nvfp4(x, routing, self.gate_up, self.down, shared))


def build_ffn(context: BuildContext, name: str, spec: MLPSpec | MoESpec) -> Sublayer:
    if isinstance(spec, MLPSpec):
        return MLP(context, name, spec)
    stored = context.load.format(_first_gate(context, name, spec))
    return (PackedMoE if stored is Format.NVFP4 else MoE)(context, name, spec)
