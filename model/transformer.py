"""The decoder and its MTP drafter. Each sublayer returns a `Partial`, and the next norm closes it."""

from dataclasses import replace

import torch
from torch import Tensor

from braid.comm.group import Partial
from braid.model.context import Attention, BuildContext, CachePlan, ForwardContext, Sublayer, nbytes
from braid.model.deltanet import DeltaNet
from braid.model.ffn import build_ffn
from braid.model.gqa import GQA
from braid.model.mla import MLA
from braid.model.spec import DeltaNetSpec, DraftSpec, LayerSpec, MLASpec, MoESpec
from braid.ops.deltanet import Recurrent
from braid.ops.tensors import Activation, Norm, Weight


class Stack:
    """Decoder layers, by their names on disk, and the norm that follows them."""

    def __init__(self, context: BuildContext, layers: dict[str, LayerSpec], final_norm: str) -> None:
        self.context = context
        self.attentions: list[Attention] = []
        self.recurrents: list[DeltaNet] = []
        self.sublayers: list[tuple[Norm, Sublayer]] = []
        for name, layer in layers.items():
            mixer: Sublayer
            match layer.attention:
                case DeltaNetSpec() as spec:
                    self.recurrents.append(mixer := DeltaNet(context, f"{name}.linear_attn", spec))
                case MLASpec() as spec:
                    self.attentions.append(mixer := MLA(context, f"{name}.self_attn", spec))
                case spec:
                    self.attentions.append(mixer := GQA(context, f"{name}.self_attn", spec))
            ffn = build_ffn(context, f"{name}.mlp", layer.ffn)
            self.sublayers.append((_norm(context, f"{name}.input_layernorm"), mixer))
            self.sublayers.append((_norm(context, f"{name}.post_attention_layernorm"), ffn))
        self.final_norm = _norm(context, final_norm)

    def __call__(self, update: Partial, forward: ForwardContext, rows: Tensor | None = None) -> Tensor:
        """With `rows`, the others stop once they have filled the caches, before the last layer's experts."""
        ops, tp, residual = self.context.ops, self.context.tp, None
        for norm, sublayer in self.sublayers:
            if rows is not None and residual is not None and sublayer is self.sublayers[-1][1]:
                terms, residual, at = ops.take_rows(
                    rows, [update.terms.contiguous(), residual, forward.batch.positions]
                )
                update, forward = Partial(terms), ForwardContext(replace(forward.batch, positions=at))
            x, residual = tp.add_norm(ops, update, residual, norm, sublayer.fp8)
            del update  # Unsummed expert rows are large, and must not outlive their norm.
            update = sublayer(x, forward)
        return tp.add_norm(ops, update, residual, self.final_norm, fp8=False)[0].values


class Drafter:
    """The MTP layer. Row i pairs the state at i with token i + 1, and gives a state that predicts token i + 2."""

    def __init__(self, context: BuildContext, spec: DraftSpec) -> None:
        self.context, root, hidden = context, spec.root, context.spec.hidden
        self.token_norm = _norm(context, f"{root}.{spec.token_norm}")
        self.state_norm = _norm(context, f"{root}.{spec.state_norm}")
        mix = context.by_columns(f"{root}.{spec.mix}", hidden, 2 * hidden)
        self.mix, self.columns = Weight(context.load.dense(mix)), mix.columns
        layer, router = spec.layer, context.load.checkpoint.get(f"{spec.name}.mlp.gate.weight")
        if router and isinstance(layer.ffn, MoESpec):  # Pruning may have spared this layer's experts.
            layer = replace(layer, ffn=replace(layer.ffn, experts=router.shape[0]))
        self.stack = Stack(context, {spec.name: layer}, f"{root}.{spec.final_norm}")
        context.load.skip(f"{root}.embed_tokens.", f"{root}.shared_head.head.")  # Copies of the target's.

    def __call__(self, embedded: Partial, state: Tensor, forward: ForwardContext, rows: Tensor | None) -> Tensor:
        ops = self.context.ops
        token, _ = self.context.tp.add_norm(ops, embedded, None, self.token_norm, fp8=False)
        normed, _ = ops.add_norm(state[:, None], None, self.state_norm, fp8=False)
        both = torch.cat([token.values, normed.values], -1)[:, self.columns].contiguous()
        return self.stack(Partial(ops.linear(Activation(both), self.mix)), forward, rows)


class Transformer:
    def __init__(self, context: BuildContext, drafting: bool) -> None:
        self.context, spec, load = context, context.spec, context.load
        root = "model"
        if "model.language_model.embed_tokens.weight" in load.checkpoint:  # A multimodal checkpoint, run on text alone.
            root = "model.language_model"
            load.skip("model.visual.")
        table = context.by_rows(f"{root}.embed_tokens", spec.vocab, spec.hidden)
        self.table, self.first_id = load.dense(table), table.rows.start
        if spec.tied:
            load.skip("lm_head.")
        self.head = self.table if spec.tied else load.dense(table._replace(name="lm_head"))
        self.stack = Stack(
            context, {f"{root}.layers.{i}": layer for i, layer in enumerate(spec.layers)}, f"{root}.norm"
        )
        self.drafter = Drafter(context, spec.draft) if spec.draft and drafting else None
        if spec.draft and not drafting:
            load.skip(f"{spec.draft.root}.")
        load.finish()
        self.attentions = self.stack.attentions + (self.drafter.stack.attentions if self.drafter else [])

    def allocate(self, plan: CachePlan) -> int:
        """Give every attention layer an empty cache. Returns their bytes."""
        self.stores = [store for attention in self.attentions for store in attention.allocate(plan)]
        return nbytes(*self.stores)

    def allocate_states(self, slots: int) -> None:
        """Give the recurrent layers their states. They share tensors, so that copying a slot takes few launches."""
        if layers := self.stack.recurrents:
            spec, tp = layers[0].spec, self.context.tp.size
            sizes = spec.key_heads // tp, spec.heads // tp, spec.dim
            self._states = Recurrent.allocate((len(layers), slots), *sizes, like=self.table)
            for number, layer in enumerate(layers):
                layer.state = Recurrent(*(x[number] for x in self._states))

    def copy_state(self, source: int, target: int) -> None:
        for x in self._states:
            x[:, target] = x[:, source]

    def __call__(self, ids: Tensor, forward: ForwardContext) -> Tensor:
        """Each row's state after the final norm: [rows, hidden]."""
        return self.stack(self._embed(ids), forward)

    def draft(self, next_ids: Tensor, state: Tensor, forward: ForwardContext, rows: Tensor | None = None) -> Tensor:
        """The draft layer's state for every row, or for `rows` alone. Every row fills its cache."""
        assert self.drafter is not None
        return self.drafter(self._embed(next_ids), state, forward, rows)

    def logits(self, state: Tensor) -> Tensor:
        """This rank's share of the vocabulary."""
        return self.context.ops.logits(state, self.head)

    def _embed(self, ids: Tensor) -> Partial:
        return Partial(self.context.ops.embed(ids, self.table, self.first_id))


def _norm(context: BuildContext, name: str) -> Norm:
    return context.norm(name, context.spec.hidden)
