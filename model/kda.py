"""Kimi Delta Attention, split by head. It keeps a state of fixed size for each sequence, and no KV."""

from functools import reduce

import torch

from braid.comm.group import Partial
from braid.model.context import BuildContext, ForwardContext, Segment
from braid.model.loader import Matrix
from braid.model.spec import KDASpec
from braid.model.storage import Storage
from braid.ops.deltanet import Recurrent
from braid.ops.kda import KDAWeights
from braid.ops.tensors import Activation, Terms, Weight

ALIGNMENT = 16  # The projections are padded to a multiple of this width, so that kernels load whole vectors.


class KDA:
    state: Recurrent  # Given by `Transformer.allocate_states`.

    def __init__(self, context: BuildContext, name: str, spec: KDASpec) -> None:
        self.ops = context.ops
        self.spec = spec
        self._own_heads = spec.heads // context.tp.size
        load = context.load
        hidden = context.spec.hidden
        width = spec.heads * spec.dim
        qkv = [context.column_parallel(f"{name}.{part}_proj", width, hidden) for part in "qkv"]
        beta = context.column_parallel(f"{name}.b_proj", spec.heads, hidden)

        # The forget gate and the output gate each pass through `dim` channels, which every rank computes.
        forget, gate = (Matrix.whole(f"{name}.{part}_a_proj", spec.dim, hidden) for part in "fg")
        padding = forget._replace(rows=slice(0, -self._own_heads % ALIGNMENT))
        gates = forget, gate, beta, padding
        self.fp8 = any(map(load.becomes_fp8, qkv))
        self.qkv = load.fused(*qkv) if self.fp8 else Weight(load.dense(*qkv, *gates))
        self.gates = Weight(load.dense(*gates)) if self.fp8 else None  # They are never quantised.

        channels = qkv[0].rows
        taps = [load.tensor(f"{name}.{part}_conv1d.weight", width, 1, spec.taps)[channels, 0] for part in "qkv"]
        log_rate = load.tensor(f"{name}.A_log", spec.heads, dtype=torch.float32)[beta.rows]
        shift = load.tensor(f"{name}.dt_bias", width, dtype=torch.float32)[channels]
        self.weights = KDAWeights(
            taps=load.derived(lambda *taps: torch.cat(taps).T.contiguous(), *taps),
            up=load.dense(*(context.column_parallel(f"{name}.{part}_b_proj", width, spec.dim) for part in "fg")),
            rate=load.derived(torch.exp, log_rate),
            shift=load.derived(torch.clone, shift),
            lower_bound=spec.lower_bound,
            norm=load.norm(f"{name}.o_norm", spec.dim, context.spec.eps),
        )
        self.out = load.fused(context.row_parallel(f"{name}.o_proj", hidden, width))

    def empty_states(self, *lead: int) -> Recurrent:
        heads = self._own_heads
        return Recurrent.allocate(lead, heads, heads, self.spec.dim, like=self.weights.taps, channel_decays=True)

    def storage(self) -> list[Storage]:
        return [Storage(tensor, paged=False) for tensor in self.state]

    def __call__(self, x: Activation, forward: ForwardContext) -> Partial:
        ops = self.ops
        qkv = ops.linear(x, self.qkv)
        if self.gates is None:
            qkv, gates = qkv.tensor_split([self.weights.taps.shape[1]], -1)
        else:
            gates = ops.linear(x, self.gates)
        heads = reduce(ops.join_rows, [self._recur(segment, qkv, gates) for segment in forward.segments])
        return Partial(ops.linear(heads, self.out))

    def _recur(self, segment: Segment, qkv: Terms, gates: Terms) -> Activation:
        """The heads' outputs for one segment. `qkv` and `gates` hold every row of the pass."""
        rows = segment.rows
        return self.ops.kimi_delta(qkv[rows], gates[rows], self.weights, self.state, segment.batch, self.out.quantized)
