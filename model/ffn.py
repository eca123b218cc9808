"""The gated MLP and the mixture of experts. Every rank holds a slice of every expert's width."""

import torch
from torch import Tensor

from braid.comm.group import Partial
from braid.config import ConfigError
from braid.model.context import BuildContext, ForwardContext, Sublayer
from braid.model.formats import Format
from braid.model.loader import Matrix
from braid.model.spec import MLPSpec, MoESpec
from braid.ops.moe import Experts, Router, Routing
from braid.ops.tensors import Activation


def _matrices(context: BuildContext, name: str, width: int, part: int = 0, parts: int = 1) -> list[Matrix]:
    """This rank's gate, up and down projections of one MLP, in a stored one that is `parts` of them wide."""
    hidden, share = context.spec.hidden, (part * context.tp.size + context.tp.rank, parts * context.tp.size)
    return [
        Matrix.whole(f"{name}.gate_proj", parts * width, hidden).row_share(*share),
        Matrix.whole(f"{name}.up_proj", parts * width, hidden).row_share(*share),
        Matrix.whole(f"{name}.down_proj", hidden, parts * width).column_share(*share),
    ]


class MLP:
    def __init__(self, context: BuildContext, name: str, spec: MLPSpec) -> None:
        gate, up, down = _matrices(context, name, spec.width)
        self.ops, self.gate_up, self.down = context.ops, context.load.fused(gate, up), context.load.fused(down)
        self.fp8 = self.gate_up.quantized

    def __call__(self, x: Activation, forward: ForwardContext) -> Partial:
        return Partial(self.ops.mlp(x, self.gate_up, self.down))


def _router(context: BuildContext, name: str, spec: MoESpec) -> Router:
    load = context.load
    rows = {"gate": spec.experts} | ({"shared_expert_gate": 1} if spec.shared_gate else {})
    weight = load.dense(*(Matrix.whole(f"{name}.{part}", count, context.spec.hidden) for part, count in rows.items()))
    if spec.softmax:
        bias = torch.zeros(spec.experts, dtype=torch.float32, device=load.device)
    else:
        bias = load.tensor(f"{name}.gate.e_score_correction_bias", spec.experts, dtype=torch.float32)
    return Router(weight, bias, spec.top_k, spec.scale, spec.softmax, spec.groups)


def _routed(context: BuildContext, name: str, spec: MoESpec) -> list[list[Matrix]]:
    return [_matrices(context, f"{name}.experts.{expert}", spec.width) for expert in range(spec.experts)]


def _shared(name: str, spec: MoESpec) -> str:
    return f"{name}.shared_expert" if spec.shared_gate else f"{name}.shared_experts"


class MoE:
    """The shared experts are stacked with the routed ones, so that one kernel runs them all."""

    def __init__(self, context: BuildContext, name: str, spec: MoESpec) -> None:
        self.ops, self.router, load = context.ops, _router(context, name, spec), context.load
        mlps = _routed(context, name, spec)
        mlps += [_matrices(context, _shared(name, spec), spec.width, i, spec.shared) for i in range(spec.shared)]
        self.experts = Experts(load.stacked([mlp[:2] for mlp in mlps]), load.stacked([mlp[2:] for mlp in mlps]))
        self.shared = spec.shared
        self.fp8 = self.experts.gate_up.quantized
        if self.experts.down.quantized != self.fp8:
            raise ConfigError(f"the experts of {name} must be FP8 in all of their projections or in none")

    def __call__(self, x: Activation, forward: ForwardContext) -> Partial:
        return Partial(self.ops.moe(x, self.router, self.experts, forward.batch.positions))

    def route(self, x: Activation, positions: Tensor) -> Routing:
        """A row's routing depends on that row alone, so ranks may each route a share of the rows."""
        return self.ops.select_experts(x.values, self.router, self.shared, positions)

    def run_routed(self, x: Activation, routing: Routing) -> Partial:
        """This rank's share of the output, as one part. With `fp8`, only the codes and scales of x are read."""
        return Partial(self.ops.run_experts(x, routing, self.experts))


class PackedMoE:
    """NVFP4 routed experts, beside shared ones in any format."""

    def __init__(self, context: BuildContext, name: str, spec: MoESpec) -> None:
        self.ops, self.router, load = context.ops, _router(context, name, spec), context.load
        mlps = _routed(context, name, spec)
        self.gate_up, self.down = load.packed([mlp[:2] for mlp in mlps]), load.packed([mlp[2:] for mlp in mlps])
        self.shared = MLP(context, _shared(name, spec), MLPSpec(spec.shared * spec.width)) if spec.shared else None
        self.fp8 = self.shared is not None and self.shared.fp8

    def __call__(self, x: Activation, forward: ForwardContext) -> Partial:
        shared = self.shared(x, forward).terms if self.shared else None
        return Partial(
            self.ops.moe_nvfp4(x.values, self.router, self.gate_up, self.down, shared, forward.batch.positions)
        )

    def route(self, x: Activation, positions: Tensor) -> Routing:
        return self.ops.select_experts(x.values, self.router, int(self.shared is not None), positions)

    def run_routed(self, x: Activation, routing: Routing) -> Partial:
        shared = self.ops.mlp(x, self.shared.gate_up, self.shared.down) if self.shared else None
        return Partial(self.ops.run_experts_nvfp4(x, routing, self.gate_up, self.down, shared))


def build_ffn(context: BuildContext, name: str, spec: MLPSpec | MoESpec) -> Sublayer:
    if isinstance(spec, MLPSpec):
        return MLP(context, name, spec)
    stored = context.load.format(_matrices(context, f"{name}.experts.0", spec.width)[0])
    return (PackedMoE if stored is Format.NVFP4 else MoE)(context, name, spec)
