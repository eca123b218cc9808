"""Gated DeltaNet, split by head. It keeps a state of fixed size for each sequence, and no KV."""

from functools import reduce

import torch

from braid.comm.group import Partial
from braid.model.context import BuildContext, ForwardContext, Segment
from braid.model.loader import Matrix
from braid.model.spec import DeltaNetSpec
from braid.model.storage import Storage
from braid.ops.deltanet import DeltaWeights, Recurrent
from braid.ops.tensors import Activation, Terms, Weight


class DeltaNet:
    state: Recurrent  # Given by `Transformer.allocate_states`.

    def __init__(self, context: BuildContext, name: str, spec: DeltaNetSpec) -> None:
        self.ops, self.spec = context.ops, spec
        load, tp, hidden = context.load, context.tp, context.spec.hidden
        self._ranks = tp.size
        keys = spec.key_heads * spec.dim
        width = spec.heads * spec.dim
        stored = Matrix.whole(f"{name}.in_proj_qkv", 2 * keys + width, hidden)
        sections = slice(0, keys), slice(keys, 2 * keys), slice(2 * keys, 2 * keys + width)
        qkv = [stored._replace(rows=rows).row_share(tp.rank, tp.size) for rows in sections]
        a, b = (context.column_parallel(f"{name}.in_proj_{part}", spec.heads, hidden) for part in "ab")
        self.qkvz = load.fused(*qkv, context.column_parallel(f"{name}.in_proj_z", width, hidden))
        self.ab = Weight(load.dense(a, b))
        taps = load.tensor(f"{name}.conv1d.weight", 2 * keys + width, 1, spec.taps)
        log_rate = load.tensor(f"{name}.A_log", spec.heads, dtype=torch.float32)[a.rows]
        shift = load.tensor(f"{name}.dt_bias", spec.heads, dtype=torch.float32)[a.rows]
        self.weights = DeltaWeights(
            taps=load.derived(lambda taps: torch.cat([taps[part.rows, 0] for part in qkv]).T.contiguous(), taps),
            rate=load.derived(lambda log_rate: -log_rate.exp(), log_rate),
            shift=load.derived(torch.clone, shift),
            norm=load.norm(f"{name}.norm", spec.dim, context.spec.eps),
        )
        self.out = load.fused(context.row_parallel(f"{name}.out_proj", hidden, width))
        self.fp8 = self.qkvz.quantized

    def empty_states(self, *lead: int) -> Recurrent:
        spec, ranks = self.spec, self._ranks
        return Recurrent.allocate(lead, spec.key_heads // ranks, spec.heads // ranks, spec.dim, like=self.weights.taps)

    def storage(self) -> list[Storage]:
        return [Storage(tensor, paged=False) for tensor in self.state]

    def __call__(self, x: Activation, forward: ForwardContext) -> Partial:
        ops = self.ops
        qkvz = ops.linear(x, self.qkvz)
        ab = ops.linear(x, self.ab)
        heads = reduce(ops.join_rows, [self._recur(segment, qkvz, ab) for segment in forward.segments])
        return Partial(ops.linear(heads, self.out))

    def _recur(self, segment: Segment, qkvz: Terms, ab: Terms) -> Activation:
        """The heads' outputs for one segment. `qkvz` and `ab` hold every row of the pass."""
        rows = segment.rows
        return self.ops.delta_net(qkvz[rows], ab[rows], self.weights, self.state, segment.batch, self.out.quantized)
