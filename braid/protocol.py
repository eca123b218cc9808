"""What goes into an engine and what comes out. Token ids only: text stays in the ingress."""

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct, msgpack

MAX_TOP_LOGPROBS = 20
MAX_BAD_WORDS = 256
MAX_BAD_WORD_TOKENS = 32

Finish = Literal["stop", "length", "abort", "error"]

# A prompt is one buffer from the tokenizer to the ranks. As a list, each hop would cost a millisecond per 100k tokens.
if TYPE_CHECKING:
    Ids = array[int]
else:
    Ids = array


def packed(ids: Iterable[int] = ()) -> Ids:
    """Raises ValueError for what no vocabulary holds."""
    try:
        return array("I", ids)
    except (TypeError, OverflowError):
        raise ValueError("a token id is outside the vocabulary") from None


def encode(message: object) -> bytes:
    """MessagePack, for a message that may hold a `Request`."""
    return msgpack.encode(message, enc_hook=array.tobytes)


def decoder_of(kind: Any) -> "msgpack.Decoder[Any]":
    return msgpack.Decoder(kind, dec_hook=lambda _, ids: packed(ids))


class Thinking(Struct, frozen=True):
    """Where a request's reasoning opens and closes, and how long it may run."""

    start_token: int
    end_token: int
    open: bool  # Whether the prompt ends inside the reasoning.
    budget: int | None = None  # Reasoning tokens allowed before `end_token` is forced.


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How a token is chosen. It depends only on these values, the text before it and its position."""

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # Signed, 64 bits. An engine picks one where it is missing.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()  # The last token of each is barred once the rest has appeared.
    min_tokens: int = 0  # Until this many are generated, the request's stop tokens are barred.
    thinking: Thinking | None = None
    grammar: str | None = None  # In llguidance's form. With `thinking`, it applies once the reasoning has closed.


class Request(Struct, frozen=True, omit_defaults=True, tag=True):
    """One sequence to continue. Carrying `generated` apart from `prompt` lets it resume on any replica."""

    id: str
    prompt: Ids
    max_tokens: int  # Counts `generated` too. Cut to what `max_model_len` leaves.
    sampling: Sampling = Sampling()
    generated: list[int] = []
    stop_token_ids: tuple[int, ...] = ()  # The model's end tokens too, unless the caller ignores them.
    logprobs: int | None = None  # Report each token's logprob, and this many of the likeliest.
    prompt_logprobs: int | None = None  # The same for the prompt, which then bypasses the prefix cache.
    priority: int = 0  # Lower is served earlier.
    cache_salt: str = ""
    session_id: str | None = None  # A routing hint.


class Abort(Struct, frozen=True, tag=True):
    id: str


class ResetPrefixCache(Struct, frozen=True, tag=True):
    pass


class Profile(Struct, frozen=True, tag=True):
    """Start tracing on every rank, or stop and write the traces. Saying either twice does nothing."""

    on: bool


Command = Request | Abort | ResetPrefixCache | Profile


class Logprob(Struct, frozen=True, array_like=True):
    """One token's standing under the raw logits, before penalties and temperature."""

    value: float
    rank: int  # 1 is the likeliest.
    top_ids: list[int]
    top_values: list[float]


class Output(Struct, omit_defaults=True):
    """What is new for one request. The last one has `finish`; an aborted request gets no last one."""

    id: str
    tokens: list[int] = []  # Includes the stop token that ends a request.
    logprobs: list[Logprob] = []  # One for each token, if asked for.
    prompt_logprobs: list[Logprob] = []  # For prompt[1:], whole, on the first output.
    cached_tokens: int = 0  # Prompt tokens reused at first admission. The same on every output.
    queued_s: float = 0.0  # From arrival to first admission. On the first output.
    finish: Finish | None = None
    error: str | None = None  # With finish "error": why the engine refused or dropped the request.
    fault: bool = False  # The error may be the engine's, not the request's.
    replica: str = ""  # Which one made it. Set by the ingress.


class Stats(Struct):
    """An engine's gauges, and its counters since it started."""

    running: int = 0
    waiting: int = 0
    waiting_tokens: int = 0  # Prompt tokens that wait to be computed. Cached ones do not count.
    blocked: int = 0  # Waiting requests for which the cache has no room yet,
    blocked_short: int = 0  # and the short turns among them that have waited for more than a moment.
    kv_usage: float = 0.0  # Evictable cached blocks count as free.
    context_usage: float = 0.0  # Of the cache's larger tier. Conversations between turns count as using it.
    steps: int = 0
    step_tokens: int = 0  # Rows computed, over all steps.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafts: int = 0  # Verifications: one for each request in each speculative step.
    draft_tokens: int = 0
    accepted_by_position: list[int] = []
    offloaded_tokens: int = 0  # Copied to host memory.
    restored_tokens: int = 0  # Copied back.


class Update(Struct, frozen=True, tag=True):
    """Sent after each step or command, and whenever else a gauge has changed."""

    outputs: list[Output]
    stats: Stats


class EngineInfo(Struct, frozen=True, tag=True):
    """The sizes that an engine settled on at start-up."""

    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_tokens: int
    blocks: int
    drafts: int  # The most in a step.
    saved_states: int = 0  # Snapshots of recurrent state that the prefix cache may keep.
    fewer_drafts: tuple[int, ...] = ()  # Other counts that a step may take, rising.
    host_blocks: int = 0  # What `kv_offload_gb` holds.
    host_states: int = 0

    @property
    def draft_counts(self) -> tuple[int, ...]:
        return (*self.fewer_drafts, self.drafts)

    @property
    def mixed_drafts(self) -> int:
        """Requests that decode beside prompt rows or a grammar always take the middle count, which keeps graphs few."""
        return self.draft_counts[len(self.draft_counts) // 2]
