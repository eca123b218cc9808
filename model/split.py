"""A pass whose prompt rows are split by token, for models with sparse attention.

Each rank owns a share of the prompt rows. It keeps their residual, and runs their norms, their replicated projections,
their routing and their attention, over all heads. The weights that are sharded still see every row. So a sum across
ranks becomes two exchanges with the work of one rank between them, and the second carries FP8 codes or latents.

Decoding rows are few. Every rank keeps them all, as in any other pass, and they join the prompt's for the experts.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from braid.comm.group import Partial
from braid.comm.split import GatherInput, RowSplit, codes_alone
from braid.comm.workspace import ALIGNMENT, Workspace
from braid.model.context import BuildContext, ForwardContext, OwnRows, Sublayer
from braid.model.ffn import MLP, MoE, PackedMoE
from braid.model.mla import MLA
from braid.model.residual import Residual
from braid.model.spec import MLASpec, MoESpec, Spec
from braid.ops.moe import Routing
from braid.ops.tensors import Activation, Norm, Terms


def workspace_bytes(spec: Spec, ranks: int, rows: int, dtype: torch.dtype) -> int:
    """For passes of up to `rows`. Each half holds the largest exchange."""
    row_bytes = spec.hidden * dtype.itemsize
    for layer in spec.layers:
        mla = layer.attention
        assert isinstance(mla, MLASpec)
        heads = mla.heads // ranks * max(mla.nope_dim + mla.rope_dim, mla.v_dim)
        latents = mla.q_rank + mla.kv_rank + mla.rope_dim + (mla.indexer.dim if mla.indexer else 0)
        row_bytes = max(row_bytes, max(heads, latents) * dtype.itemsize + 8)  # Two of the keys have a scale.
    moes = [layer.ffn for layer in spec.layers if isinstance(layer.ffn, MoESpec)]
    routing = 8 * max((moe.top_k + moe.shared for moe in moes), default=0)  # An id and a weight for each expert.
    codes = spec.hidden + spec.hidden // 32  # Packed experts read values, and the shared ones beside them codes.
    half = rows * (row_bytes + routing + codes) + 8 * ALIGNMENT
    return 2 * (half + -half % ALIGNMENT)


class DecodePass(NamedTuple):
    """The decoding rows of a split pass, which go through the layers as in a pass of their own."""

    residual: Residual
    forward: ForwardContext


class SplitPass:
    def __init__(self, context: BuildContext, workspace: Workspace, embedded: Partial, forward: ForwardContext) -> None:
        assert forward.prefill is not None
        self._ops = context.ops
        self._dtype = context.load.dtype
        self._forward = forward
        self._prompt = forward.prefill
        self._split = RowSplit(workspace, self._prompt.batch)
        self._own = OwnRows.of(self._split, self._prompt)
        self._pending: Terms | None = embedded.terms[self._prompt.rows]
        self._sum: Tensor | None = None
        self._decode: DecodePass | None = None
        if forward.decode:
            residual = Residual(context, Partial(embedded.terms[forward.decode.rows]))
            self._decode = DecodePass(residual, ForwardContext.of(decode=forward.decode.batch))

    def attend(self, attention: MLA, norm: Norm) -> None:
        self._pending = attention.attend_split(self._normed(norm, attention.fp8), self._prompt, self._own).terms
        if self._decode:
            residual, forward = self._decode
            residual.defer(attention(residual.normed(norm, attention.fp8), forward))

    def feed_forward(self, ffn: Sublayer, norm: Norm) -> None:
        own = self._normed(norm, ffn.fp8)
        decode = self._decode.residual.normed(norm, ffn.fp8) if self._decode else None
        inputs = _activation_rows(own, decode, values=not ffn.fp8 or isinstance(ffn, PackedMoE))
        if isinstance(ffn, MoE | PackedMoE):
            inputs |= self._routing_rows(ffn, own, decode)
        gathered = dict(zip(inputs, self._split.all_gather(list(inputs.values())), strict=True))
        if self._prompt.keys:
            self._prompt.keys.prefetch()

        if "values" in gathered:
            x = Activation(gathered["values"], gathered.get("codes"), gathered.get("scales"))
        else:
            x = codes_alone(gathered["codes"], gathered["scales"], self._dtype)
        if isinstance(ffn, MoE | PackedMoE):
            terms = ffn.run_routed(x, Routing(gathered["ids"], gathered["weights"])).terms
        else:
            assert isinstance(ffn, MLP)
            terms = ffn(x, self._forward).terms
        self._pending = terms[self._prompt.rows]
        if self._decode:
            self._decode.residual.defer(Partial(terms[self._prompt.rows.stop :]))

    def hidden_states(self, norm: Norm) -> Tensor:
        """Every row's, after the final norm. They lie in the workspace, so the next split pass overwrites them."""
        own = self._normed(norm, fp8=False).values
        decode = self._decode.residual.normed(norm).values if self._decode else None
        return self._split.all_gather([GatherInput(own, decode, activations=True)])[0]

    def _normed(self, norm: Norm, fp8: bool) -> Activation:
        assert self._pending is not None
        terms = self._split.scatter_terms(self._ops, self._pending, self._dtype)
        self._pending = None
        x, self._sum = self._ops.add_norm(terms, self._sum, norm, fp8)
        return x

    def _routing_rows(self, moe: MoE | PackedMoE, own: Activation, decode: Activation | None) -> dict[str, GatherInput]:
        routing = moe.route(own, self._own.batch.positions)
        decode_ids = decode_weights = None
        if decode and self._forward.decode:
            decode_ids, decode_weights = moe.route(decode, self._forward.decode.batch.positions)
        return {
            "ids": GatherInput(routing.ids, decode_ids, experts=len(moe.router.bias)),
            "weights": GatherInput(routing.weights, decode_weights),
        }


def _activation_rows(own: Activation, decode: Activation | None, values: bool) -> dict[str, GatherInput]:
    rows = {}
    if values:
        rows["values"] = GatherInput(own.values, decode.values if decode else None, activations=True)
    if own.codes is not None and own.scales is not None:
        rows["codes"] = GatherInput(own.codes, decode.codes if decode else None, activations=True)
        rows["scales"] = GatherInput(own.scales, decode.scales if decode else None, transposed=True)
    return rows
