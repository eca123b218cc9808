"""Kimi Delta Attention, split by head. It keeps a state of fixed size for each sequence, and no KV."""

from functools import reduce

import torch
from torch import Tensor

from braid.comm.group import Partial
from braid.model.context import BuildContext, ForwardContext, Segment
from braid.model.loader import Matrix
from braid.model.spec import KDASpec
from braid.model.storage import Storage
from braid.ops.deltanet import Recurrent
from braid.ops.kda import KDAWeights
from braid.ops.tensors import Activation, Terms, Weight


class KDA:
    state: Recurrent  # Given by `Transformer.allocate_states`.

    def __init__(self, context: BuildContext, name: str, spec: KDASpec) -> None:
        self.ops = context.ops
        self.spec = spec
        self._own_heads = spec.heads // context.tp.size
        load = context.load
        hidden = context.spec.hidden
        width = spec.heads * spec.dim
        qkv = [context.by_rows(f"{name}.{part}_proj", width, hidden) for part in "qkv"]
        beta = context.by_rows(f"{name}.b_proj", spec.heads, hidden)
        self.qkv = load.fused(*qkv)
        self.fp8 = self.qkv.quantized

        # The decay and the output gate each pass through `dim` channels, which every rank computes.
        narrow = [Matrix.whole(f"{name}.{part}_a_proj", spec.dim, hidden) for part in "fg"]
        self.down = Weight(load.dense(*narrow, beta))
        self.forget_up = Weight(load.dense(context.by_rows(f"{name}.f_b_proj", width, spec.dim)))
        self.gate_up = Weight(load.dense(context.by_rows(f"{name}.g_b_proj", width, spec.dim)))

        channels = qkv[0].rows
        taps = [load.tensor(f"{name}.{part}_conv1d.weight", width, 1, spec.taps)[channels, 0] for part in "qkv"]
        log_rate = load.tensor(f"{name}.A_log", spec.heads, dtype=torch.float32)[beta.rows]
        shift = load.tensor(f"{name}.dt_bias", width, dtype=torch.float32)[channels]
        self.weights = KDAWeights(
            taps=load.derived(lambda *taps: torch.cat(taps).T.contiguous(), *taps),
            rate=load.derived(torch.exp, log_rate),
            shift=load.derived(torch.clone, shift),
            lower_bound=spec.lower_bound,
            norm=load.norm(f"{name}.o_norm", spec.dim, context.spec.eps),
        )
        self.out = load.fused(context.by_columns(f"{name}.o_proj", hidden, width))

    def empty_states(self, *lead: int) -> Recurrent:
        heads = self._own_heads
        return Recurrent.allocate(lead, heads, heads, self.spec.dim, like=self.weights.taps, channel_decays=True)

    def storage(self) -> list[Storage]:
        return [Storage(tensor, paged=False) for tensor in self.state]

    def __call__(self, x: Activation, forward: ForwardContext) -> Partial:
        ops, dim = self.ops, self.spec.dim
        qkv = ops.linear(x, self.qkv)
        forget, gate, beta = ops.linear(x, self.down).tensor_split([dim, 2 * dim], -1)
        forget = ops.linear(Activation(ops.sum_terms(forget, x.values.dtype)), self.forget_up)
        gate = ops.linear(Activation(ops.sum_terms(gate, x.values.dtype)), self.gate_up)
        by_segment = [Activation(self._recur(segment, qkv, forget, beta)) for segment in forward.segments]
        heads = ops.gate_heads(reduce(ops.join_rows, by_segment).values, gate, self.out.quantized)
        return Partial(ops.linear(heads, self.out))

    def _recur(self, segment: Segment, qkv: Terms, forget: Terms, beta: Terms) -> Tensor:
        """The heads' outputs for one segment. The other arguments hold every row of the pass."""
        rows = segment.rows
        return self.ops.kimi_delta(qkv[rows], forget[rows], beta[rows], self.weights, self.state, segment.batch)
