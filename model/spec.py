"""What a model is made of, with no weights. `families.py` fills these in from config.json."""

from dataclasses import dataclass

from braid.config import ConfigError
from braid.parallel import ParallelLayout


@dataclass(frozen=True)
class IndexerSpec:
    heads: int
    dim: int
    top_k: int
    interleaved: bool  # RoPE's style
    optional: bool = False  # config.json does not say which layers have one, so their tensors do.


@dataclass(frozen=True)
class MLASpec:
    heads: int
    q_rank: int
    kv_rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    scale: float  # On the scores.
    indexer: IndexerSpec | None = None  # None takes the keys of the nearest indexer below, or else all keys.


@dataclass(frozen=True)
class GQASpec:
    heads: int
    kv_heads: int
    dim: int
    scale: float  # On the scores.
    qk_norm: bool
    bias: bool = False  # On the queries, keys and values.
    gated: bool = False  # Each head of the query projection also holds a gate for that head's output.


@dataclass(frozen=True)
class DeltaNetSpec:
    heads: int  # Of values. Neighbours share a head of queries and keys.
    key_heads: int
    dim: int
    taps: int  # The short convolution's kernel size.


@dataclass(frozen=True)
class KDASpec:
    heads: int
    dim: int
    taps: int  # The short convolution's kernel size.
    lower_bound: float  # Of a decay's logarithm.


@dataclass(frozen=True)
class PooledMLASpec:
    """Sparse MLA whose indexer scores pools of consecutive tokens (`index_kpool`) rather than single ones."""

    mla: MLASpec  # With no RoPE and no indexer.
    indexer: IndexerSpec  # Its `top_k` counts tokens.
    pool: int  # Tokens that share one of the indexer's keys.

    @property
    def heads(self) -> int:
        return self.mla.heads


@dataclass(frozen=True)
class HyperConnectionSpec:
    streams: int  # Of the residual.
    eps: float
    iterations: int  # Of Sinkhorn's algorithm.


@dataclass(frozen=True)
class MLPSpec:
    width: int


@dataclass(frozen=True)
class MoESpec:
    width: int
    experts: int
    top_k: int
    shared: int = 0
    scale: float = 1.0
    softmax: bool = False  # Otherwise the scores are sigmoids, and a stored bias moves the choice.
    groups: int = 1  # The experts form so many groups,
    top_groups: int = 1  # and a token chooses from the best so many.
    shared_gate: bool = False  # A sigmoid weighs the shared expert.


@dataclass(frozen=True)
class LayerSpec:
    attention: MLASpec | PooledMLASpec | GQASpec | DeltaNetSpec | KDASpec
    ffn: MLPSpec | MoESpec
    hyper_connections: HyperConnectionSpec | None = None  # None is the plain residual.


@dataclass(frozen=True)
class DraftSpec:
    """The MTP layer, and its names on disk. The last four are under `root`."""

    layer: LayerSpec
    name: str
    root: str
    token_norm: str
    hidden_norm: str
    input_proj: str
    final_norm: str


@dataclass(frozen=True)
class Spec:
    vocab: int
    hidden: int
    eps: float
    max_positions: int
    frequencies: tuple[float, ...]  # RoPE, in radians for each position
    tied: bool  # The head is the embedding.
    layers: tuple[LayerSpec, ...]
    draft: DraftSpec | None = None
    drafts_share_keys: bool = False  # Draft passes after the first reuse its choice of keys.
    norms_add_one: bool = False  # RMSNorm weights are stored less one.
    swiglu_limit: float | None = None  # Clamps the gate and the up projection in every MLP and expert.
    multimodal: bool = False  # Every checkpoint of the family nests the text model's tensors.
    rope_amplitude: float = 1.0  # On RoPE's cosines and sines.

    @property
    def state_bytes(self) -> int:
        """One sequence's recurrent matrices, over all ranks."""
        recurrent = (layer.attention for layer in self.layers if isinstance(layer.attention, DeltaNetSpec | KDASpec))
        return sum(4 * each.heads * each.dim**2 for each in recurrent)  # They are float32.

    @property
    def typical_layers(self) -> int:
        """How many of the first layers it takes to have one of each kind. At least two, so that one follows another."""
        last_new_kind = max(map(self.layers.index, set(self.layers)))
        return min(len(self.layers), max(2, last_new_kind + 1))

    def check_split(self, layout: ParallelLayout) -> None:
        tp, dcp = layout.tp, layout.dcp
        sizes = {"vocabulary": self.vocab}
        for layer in self.layers:
            if isinstance(layer.attention, DeltaNetSpec):
                sizes["linear attention key heads"] = layer.attention.key_heads
            elif isinstance(layer.attention, KDASpec):
                sizes["linear attention heads"] = layer.attention.heads
            else:
                sizes["attention heads"] = layer.attention.heads
            sizes["expert width" if isinstance(layer.ffn, MoESpec) else "MLP width"] = layer.ffn.width
            if isinstance(layer.attention, GQASpec):
                _check_kv_heads(layer.attention.kv_heads, tp, dcp)
        for name, size in sizes.items():
            if size % tp:
                raise ConfigError(f"tensor_parallel_size ({tp}) does not divide the model's {name} ({size})")


def _check_kv_heads(kv_heads: int, tp: int, dcp: int) -> None:
    if kv_heads % tp and tp % kv_heads:
        raise ConfigError(
            f"tensor_parallel_size ({tp}) must divide the model's KV heads ({kv_heads}) or be a multiple of them"
        )
    copies = max(1, tp // kv_heads)
    if copies % dcp:
        raise ConfigError(
            f"decode_context_parallel_size ({dcp}) must divide the number of ranks that hold the same KV head, "
            f"which is {copies} with {kv_heads} KV heads and tensor_parallel_size {tp}"
        )
