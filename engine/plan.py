"""What the scheduler tells the ranks to do in one step, and what they answer."""

from typing import NamedTuple

from msgspec import Struct

from braid.protocol import Logprob, Request


class Admission(Struct, frozen=True, array_like=True):
    """A request that takes over a slot in this step."""

    slot: int
    request: Request


class NewBlocks(Struct, frozen=True, array_like=True):
    """Blocks that join a slot's page table, from index `start`."""

    slot: int
    start: int
    blocks: list[int]


class Chunk(Struct, frozen=True, array_like=True):
    """Known tokens to compute, from position `start`."""

    slot: int
    start: int
    tokens: list[int]
    next_token: int | None  # None after the last known token: sample one.
    score: int | None = None  # Report the logprob of each row's next token, with this many of the likeliest.


class StateCopy(NamedTuple):
    """Of all that the layers keep for one slot."""

    source: int
    target: int


class StepPlan(Struct, frozen=True):
    """A prefill step has `chunks`, a decode step `decoding`, and a mixed step both."""

    admissions: list[Admission] = []
    new_blocks: list[NewBlocks] = []
    chunks: list[Chunk] = []
    decoding: list[int] = []  # Slots. The ranks hold their positions, tokens and drafts.
    copies: list[StateCopy] = []  # To make first, in this order.
    constrained: bool = False  # Sampling must wait for grammar masks.
    drafts: int = 0  # That each decoding request verifies, and makes.

    @property
    def slots(self) -> list[int]:
        return self.decoding + [chunk.slot for chunk in self.chunks]


class StepResult(Struct):
    """What a step gave for one of its slots."""

    tokens: list[int]  # The accepted drafts and one more; none for a chunk that is not the last.
    drafts: list[int] = []  # What the next step will verify.
    logprobs: list[Logprob] = []
    prompt_logprobs: list[Logprob] = []  # For a chunk with `score`.
    error: str | None = None  # The tokens mean nothing, and the request must end.
