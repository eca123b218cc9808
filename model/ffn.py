"""The gated MLP and the mixture of experts. Every rank holds a slice of every expert's width."""

import torch

from braid.comm.group import Partial
from braid.model.context import Context, Pass
from braid.model.loader import Matrix
from braid.model.spec import MLPSpec, MoESpec
from braid.ops.moe import Experts, Router
from braid.ops.tensors import Activation


def _matrices(context: Context, name: str, width: int, part: int = 0, parts: int = 1) -> list[Matrix]:
    """This rank's gate, up and down projections of one MLP, in a stored one that is `parts` of them wide."""
    hidden, share = context.spec.hidden, (part * context.tp.size + context.tp.rank, parts * context.tp.size)
    return [
        Matrix.whole(f"{name}.gate_proj", parts * width, hidden).row_share(*share),
        Matrix.whole(f"{name}.up_proj", parts * width, hidden).row_share(*share),
        Matrix.whole(f"{name}.down_proj", hidden, parts * width).column_share(*share),
    ]


class MLP:
    def __init__(self, context: Context, name: str, spec: MLPSpec) -> None:
        gate, up, down = _matrices(context, name, spec.width)
        self.ops, self.gate_up, self.down = context.ops, context.load.fused(gate, up), context.load.fused(down)
        self.fp8 = self.gate_up.quantized

    def __call__(self, x: Activation, step: Pass) -> Partial:
        return Partial(self.ops.mlp(x, self.gate_up, self.down))


class MoE:
    def __init__(self, context: Context, name: str, spec: MoESpec) -> None:
        self.ops, load = context.ops, context.load
        self.router = Router(
            weight=load.dense(Matrix.whole(f"{name}.gate", spec.experts, context.spec.hidden)),
            bias=load.tensor(f"{name}.gate.e_score_correction_bias", spec.experts, torch.float32),
            top_k=spec.top_k,
            scale=spec.scale,
        )
        mlps = [_matrices(context, f"{name}.experts.{expert}", spec.width) for expert in range(spec.experts)]
        mlps += [_matrices(context, f"{name}.shared_experts", spec.width, i, spec.shared) for i in range(spec.shared)]
        self.experts = Experts(load.stacked([mlp[:2] for mlp in mlps]), load.stacked([mlp[2:] for mlp in mlps]))
        self.fp8 = self.experts.gate_up.quantized

    def __call__(self, x: Activation, step: Pass) -> Partial:
        return Partial(self.ops.moe(x, self.router, self.experts, step.batch.positions))
