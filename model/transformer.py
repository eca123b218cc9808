"""The decoder and its MTP drafter."""

from copy import copy
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from braid.comm.group import Partial
from braid.comm.keys import KeyGather, KeyWorkspace
from braid.comm.workspace import Workspace
from braid.model.context import Attention, BuildContext, ForwardContext, nbytes
from braid.model.deltanet import DeltaNet
from braid.model.ffn import build_ffn
from braid.model.gqa import GQA
from braid.model.hyper_connections import HyperConnection, HyperResidual
from braid.model.kda import KDA
from braid.model.loader import WeightKind
from braid.model.mla import MLA
from braid.model.pooled_mla import PooledMLA
from braid.model.prefill import PrefillLayout
from braid.model.residual import Residual
from braid.model.spec import DeltaNetSpec, DraftSpec, KDASpec, LayerSpec, MLASpec, MoESpec, PooledMLASpec
from braid.model.split import SplitPass, workspace_bytes
from braid.model.storage import Storage
from braid.ops.deltanet import Recurrent
from braid.ops.tensors import Activation, Batch, Norm, Weight


class LayerKind(NamedTuple):
    """Layers of one kind launch the same kernels. Those of one spec may still differ, as in which weights are FP8."""

    spec: LayerSpec
    weights: tuple[WeightKind, ...]


class DecoderLayer:
    """Attention, or a recurrent layer in its place, and then an MLP or experts."""

    def __init__(self, context: BuildContext, name: str, spec: LayerSpec) -> None:
        first_weight = len(context.load.kinds)
        self.attention: Attention | PooledMLA | DeltaNet | KDA
        match spec.attention:
            case DeltaNetSpec():
                self.attention = DeltaNet(context, f"{name}.linear_attn", spec.attention)
            case KDASpec():
                self.attention = KDA(context, f"{name}.self_attn", spec.attention)
            case PooledMLASpec():
                self.attention = PooledMLA(context, f"{name}.self_attn", spec.attention)
            case MLASpec():
                self.attention = MLA(context, f"{name}.self_attn", spec.attention)
            case _:
                self.attention = GQA(context, f"{name}.self_attn", spec.attention)
        self.ffn = build_ffn(context, f"{name}.mlp", spec.ffn)
        self.attention_norm = _norm(context, f"{name}.input_layernorm")
        self.ffn_norm = _norm(context, f"{name}.post_attention_layernorm")
        self.connections: list[HyperConnection] = []
        if hyper := spec.hyper_connections:
            self.connections = [HyperConnection(context, f"{name}.hc_{part}", hyper) for part in ("attn", "ffn")]
        self.kind = LayerKind(spec, tuple(context.load.kinds[first_weight:]))

    def __call__(self, residual: Residual, forward: ForwardContext, rows: Tensor | None = None) -> None:
        """With `rows`, the others stop once they have filled the cache, and leave the residual."""
        residual.defer(self.attention(residual.normed(self.attention_norm, self.attention.fp8), forward))
        if rows is not None:
            positions = residual.keep_rows(rows, forward.positions)
            forward = ForwardContext(replace(forward.batch, positions=positions))
        x = residual.normed(self.ffn_norm, self.ffn.fp8)
        if forward.prefill and forward.prefill.keys:
            forward.prefill.keys.prefetch()
        residual.defer(self.ffn(x, forward))


class Stack:
    """Decoder layers, and the norm that follows them."""

    def __init__(self, context: BuildContext, layers: list[DecoderLayer], final_norm: Norm) -> None:
        self.context = context
        self.layers = layers
        self.final_norm = final_norm
        self.connections = [connection for layer in self.layers for connection in layer.connections]
        sublayers = [layer.attention for layer in self.layers]
        self.attentions = [each for each in sublayers if not isinstance(each, DeltaNet | KDA)]
        self.recurrents = [each for each in sublayers if isinstance(each, DeltaNet | KDA)]

    @property
    def gatherable(self) -> list[Attention]:
        """The attention layers whose keys a prefill may gather: all of a model's, or none."""
        return [attention for attention in self.attentions if not isinstance(attention, PooledMLA)]

    def __call__(self, embedded: Partial, forward: ForwardContext, rows: Tensor | None = None) -> Tensor:
        """The hidden states after the final norm, for every row or for `rows` alone. Every row fills the caches."""
        residual = self._residual(embedded)
        del embedded
        for layer in self.layers[:-1]:
            layer(residual, forward)
        self.layers[-1](residual, forward, rows)
        return residual.normed(self.final_norm).values

    def _residual(self, embedded: Partial) -> Residual:
        if self.connections:
            return HyperResidual(self.context, embedded, self.connections)
        return Residual(self.context, embedded)

    def run_split(self, split: SplitPass) -> Tensor:
        for layer in self.layers:
            assert isinstance(layer.attention, MLA)
            split.attend(layer.attention, layer.attention_norm)
            split.feed_forward(layer.ffn, layer.ffn_norm)
        return split.hidden_states(self.final_norm)


class Drafter:
    """The MTP layer. Row i pairs the hidden state at i with token i + 1, and gives one that predicts token i + 2."""

    def __init__(self, context: BuildContext, spec: DraftSpec) -> None:
        self.context = context
        root, hidden = spec.root, context.spec.hidden
        self.token_norm = _norm(context, f"{root}.{spec.token_norm}")
        self.hidden_norm = _norm(context, f"{root}.{spec.hidden_norm}")
        input_proj = context.row_parallel(f"{root}.{spec.input_proj}", hidden, 2 * hidden)
        self.input_proj = Weight(context.load.dense(input_proj))
        self.input_columns = input_proj.columns
        layer = spec.layer
        router = context.load.checkpoint.get(f"{spec.name}.mlp.gate.weight")
        if router and isinstance(layer.ffn, MoESpec):  # Pruning may have spared this layer's experts.
            layer = replace(layer, ffn=replace(layer.ffn, experts=router.shape[0]))
        layers = [DecoderLayer(context, spec.name, layer)]
        self.stack = Stack(context, layers, _norm(context, f"{root}.{spec.final_norm}"))
        context.load.skip(f"{root}.embed_tokens.", f"{root}.shared_head.head.")  # Copies of the target's.

    def __call__(
        self, embedded: Partial, hidden_states: Tensor, forward: ForwardContext, rows: Tensor | None
    ) -> Tensor:
        return self.stack(self._project_inputs(embedded, hidden_states), forward, rows)

    def fill_cache(self, embedded: Partial, hidden_states: Tensor, batch: Batch) -> None:
        """With one layer, a row's keys depend on its inputs alone."""
        [layer] = self.stack.layers
        [attention] = self.stack.attentions
        residual = Residual(self.context, self._project_inputs(embedded, hidden_states))
        attention.fill_cache(residual.normed(layer.attention_norm, attention.fp8), batch)

    def _project_inputs(self, embedded: Partial, hidden_states: Tensor) -> Partial:
        ops = self.context.ops
        token, _ = self.context.tp.add_norm(ops, embedded, None, self.token_norm, fp8=False)
        normed, _ = ops.add_norm(hidden_states[:, None], None, self.hidden_norm, fp8=False)
        both = torch.cat([token.values, normed.values], -1)[:, self.input_columns].contiguous()
        return Partial(ops.linear(Activation(both), self.input_proj))


class Transformer:
    def __init__(self, context: BuildContext, drafting: bool, layers: range | None = None) -> None:
        """With `layers`, only those decoder layers are built and loaded."""
        self.context = context
        spec, load = context.spec, context.load
        root = "model"
        if spec.multimodal or "model.language_model.embed_tokens.weight" in load.checkpoint:  # It runs on text alone.
            root = "model.language_model"
            load.skip("model.visual.")
        embedding = context.column_parallel(f"{root}.embed_tokens", spec.vocab, spec.hidden)
        self.embedding = load.dense(embedding)
        self.first_id = embedding.rows.start  # Of this rank's share of the vocabulary.
        if spec.tied:
            load.skip("lm_head.")
        self.lm_head = self.embedding if spec.tied else load.dense(embedding._replace(name="lm_head"))
        built = []
        left_out = []
        for number, layer in enumerate(spec.layers):
            if layers is None or number in layers:
                built.append(DecoderLayer(context, f"{root}.layers.{number}", layer))
            else:
                left_out.append(f"{root}.layers.{number}.")
        load.skip(*left_out)
        self.stack = Stack(context, built, _norm(context, f"{root}.norm"))
        self.drafter = Drafter(context, spec.draft) if spec.draft and drafting else None
        if spec.draft and not drafting:
            load.skip(f"{spec.draft.root}.")
        load.finish()
        self.attentions = self.stack.attentions + (self.drafter.stack.attentions if self.drafter else [])
        self._layout = PrefillLayout()
        self._split_workspace: Workspace | None = None
        self._key_workspace: KeyWorkspace | None = None

    def first_layers(self, count: int) -> Self:
        """A view that runs only so many layers, with this model's weights, caches and workspaces."""
        view = copy(self)
        view.stack = Stack(self.context, self.stack.layers[:count], self.stack.final_norm)
        return view

    def allocate(self, tokens: int, dtype: torch.dtype) -> int:
        """Give every attention layer an empty cache, for so many of this rank's tokens. Returns their bytes."""
        self.stores = [store for attention in self.attentions for store in attention.allocate(tokens, dtype)]
        return nbytes(*self.stores)

    def allocate_states(self, slots: int) -> None:
        """Give the recurrent layers their states. They share tensors, so that copying a slot takes few launches."""
        for attention in self.attentions:
            if isinstance(attention, PooledMLA):
                attention.indexer.allocate_slots(slots)
        if layers := self.stack.recurrents:
            self._states = layers[0].empty_states(len(layers), slots)
            for number, layer in enumerate(layers):
                layer.state = Recurrent(*(x[number] for x in self._states))

    def storage(self) -> list[Storage]:
        """All that the layers keep between steps."""
        layers: list[Attention | PooledMLA | DeltaNet | KDA] = [*self.attentions, *self.stack.recurrents]
        return [storage for layer in layers for storage in layer.storage()]

    def copy_state(self, source: int, target: int) -> None:
        """From one slot to another, in every recurrent layer."""
        for x in self._states:
            x[:, target] = x[:, source]

    def reserve_workspaces(self, layout: PrefillLayout, rows: int) -> None:
        """For the exchanges of prefills, in passes of up to `rows`. All ranks call it together, with caches."""
        context, device = self.context, self.context.load.device
        self._layout = layout
        if layout.split_ranks > 1:
            size = workspace_bytes(context.spec, context.tp.size, rows, context.load.dtype)
            self._split_workspace = Workspace(context.tp, size, device, context.ops)
        if layout.max_pieces:
            like = self.stack.gatherable[0].keys
            self._key_workspace = KeyWorkspace(context.dcp, like, layout.piece_keys, layout.max_pieces, context.ops)

    @property
    def workspaces(self) -> list[Workspace]:
        keys = self._key_workspace.workspace if self._key_workspace else None
        return [workspace for workspace in (self._split_workspace, keys) if workspace]

    def __call__(self, ids: Tensor, forward: ForwardContext, gather_keys: bool = False) -> Tensor:
        """The hidden states after the final norm: [rows, hidden]. `gather_keys` is as `PrefillLayout` decides."""
        context, prompt = self.context, forward.prefill
        rows = len(prompt.batch.positions) if prompt else 0
        split = self._layout.splits(rows) and (gather_keys or context.dcp.size == 1)
        if prompt and gather_keys:
            assert self._key_workspace is not None
            layers = [attention.keys for attention in self.stack.gatherable]
            pieces = self._layout.pieces(rows)
            prompt.keys = KeyGather(context.ops, self._key_workspace, prompt.batch, layers, pieces, split)
            prompt.keys.prefetch()
        if split:
            assert self._split_workspace is not None
            return self.stack.run_split(SplitPass(context, self._split_workspace, self._embed(ids), forward))
        return self.stack(self._embed(ids), forward)

    def fill_draft_cache(self, next_ids: Tensor, hidden_states: Tensor, batch: Batch) -> None:
        assert self.drafter is not None
        self.drafter.fill_cache(self._embed(next_ids), hidden_states, batch)

    def draft(
        self, next_ids: Tensor, hidden_states: Tensor, forward: ForwardContext, rows: Tensor | None = None
    ) -> Tensor:
        """The draft layer's hidden states, for every row or for `rows` alone. Every row fills its cache."""
        assert self.drafter is not None
        return self.drafter(self._embed(next_ids), hidden_states, forward, rows)

    def logits(self, hidden_states: Tensor) -> Tensor:
        """This rank's share of the vocabulary."""
        return self.context.ops.logits(hidden_states, self.lm_head)

    def _embed(self, ids: Tensor) -> Partial:
        return Partial(self.context.ops.embed(ids, self.embedding, self.first_id))


def _norm(context: BuildContext, name: str) -> Norm:
    return context.norm(name, context.spec.hidden)
