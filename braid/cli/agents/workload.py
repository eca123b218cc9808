"""What a benchmark sends: turns, from a seed or from a recording, and messages of the lengths that they ask for."""

import random
from dataclasses import dataclass

from braid.recording import BLOCK_TOKENS, Record

# Common and equally long, so that each takes as many tokens as the next, in a trained vocabulary and in one of bytes.
_WORDS = (
    "act add age air all and any arm art ask bad bag bar bed big bit box boy bus but buy can car cat cup cut day did "
    "dog dry eat egg end eye far few fit fly for fun gas get got had has her him his hit hot how ice its job key law "
    "lay leg let lie lot low man map may men mix net new nor not now off oil old one our out own pay per put ran raw "
    "red row run sat saw say sea see set she sit six sky son sun tax tea ten the tie too top try two use war was way"
)
WORDS = [f" {word}" for word in _WORDS.split()]
WORD_CHARS = 4
FRESH_WORDS = 4


@dataclass(frozen=True)
class Turn:
    prompt_tokens: int
    output_tokens: int
    parent: int | None = None  # An earlier turn, whose prompt this one starts with,
    shared_tokens: int = 0  # as far as this.
    delay_s: float = 0.0  # After the parent's end; without a parent, after the start of the run.
    overlaps: bool = False  # The delay counts from when the parent was sent.
    opening: bool = False  # It only fills the cache. These come first, and end before any other is sent.

    @property
    def new_tokens(self) -> int:
        return self.prompt_tokens - self.shared_tokens


@dataclass(frozen=True)
class TokenCosts:
    """The tokens that one server's tokenizer and template make of a prompt."""

    word: float
    message: float
    prompt: float

    def of(self, messages: list[str]) -> float:
        return self.prompt + self.message * len(messages) + self.word * sum(map(len, messages)) / WORD_CHARS


def generated(
    agents: int, turns: int, context: int, shared: int, new: int, output: int, pause: float, seed: int
) -> list[Turn]:
    """Agents in mid-session. New tokens, output and pauses are each from half to one and a half times their mean."""
    rng = random.Random(seed)
    made = [Turn(shared, 1, opening=True)] if shared else []
    made += [Turn(context, 1, 0 if shared else None, shared, opening=True)] * agents
    for _ in range(turns):
        for parent, last in enumerate(made[-agents:], len(made) - agents):
            added, asked, delay_s = (mean * rng.uniform(0.5, 1.5) for mean in (new, output, pause))
            prompt_tokens = last.prompt_tokens + last.output_tokens + round(added)
            made.append(Turn(prompt_tokens, max(round(asked), 1), parent, last.prompt_tokens, delay_s))
    return made


def replayed(records: list[Record]) -> list[Turn]:
    """A request that came after its parent had ended waits as long again, so a faster server finishes sooner."""
    previous: dict[str, str | None] = {}
    for record in records:
        for before, block_hash in zip([record.after, *record.blocks], record.blocks, strict=False):
            previous[block_hash] = before
    owners: dict[str, int] = {}  # The request that first had each block, or the latest that ended with it.
    made = []
    for index, record in enumerate(records):
        at = last = record.blocks[-1] if record.blocks else record.after
        depth = record.prompt_tokens // BLOCK_TOKENS
        unseen = list[str]()
        while at and at not in owners and len(unseen) < depth:
            unseen.append(at)
            at = previous.get(at)
        lengths = record.prompt_tokens, max(record.output_tokens, 1)
        if at and at in owners:
            parent = records[owners[at]]
            gap_s = record.at - parent.at
            overlaps = gap_s < parent.duration_s
            delay_s = gap_s if overlaps else gap_s - parent.duration_s
            shared = (depth - len(unseen)) * BLOCK_TOKENS + BLOCK_TOKENS // 2  # They part somewhere in the next block.
            made.append(Turn(*lengths, owners[at], min(shared, record.prompt_tokens), delay_s, overlaps))
        else:
            made.append(Turn(*lengths, delay_s=record.at - records[0].at))
        owners |= dict.fromkeys([*unseen, last] if last else [], index)
    return made


def waiting_s(turns: list[Turn]) -> float:
    """How long a run takes against a server that answers at once."""
    ends: list[float] = []
    for turn in turns:
        ends.append(turn.delay_s + (0 if turn.parent is None else ends[turn.parent]))
    return max(ends)


def words(rng: random.Random, count: float) -> str:
    return "".join(rng.choices(WORDS, k=round(count)))


def conversations(turns: list[Turn], costs: TokenCosts, seed: int) -> list[list[str]]:
    """Each turn's messages."""
    rng = random.Random(seed)
    made: list[list[str]] = []
    for turn in turns:
        if turn.parent is None:
            made.append(conversation(turn, None, [], costs, rng))
        else:
            made.append(conversation(turn, turns[turn.parent], made[turn.parent], costs, rng))
    return made


def conversation(
    turn: Turn, parent: Turn | None, inherited: list[str], costs: TokenCosts, rng: random.Random
) -> list[str]:
    """The user's and the assistant's messages in turn. They share their start with the parent's, `inherited`.

    Answers are made up too, so that every server gets the same lengths. Only the first few words differ from
    one call to the next, which keeps a run from finding an earlier run's prompts in the cache.
    """
    messages = []
    room = turn.shared_tokens - costs.prompt
    for text in inherited:
        room -= costs.message
        if room >= costs.word:
            messages.append(text[: WORD_CHARS * round(room / costs.word)])
            room -= costs.word * len(text) / WORD_CHARS
    messages = messages or [words(random.Random(), FRESH_WORDS)]
    if len(messages) % 2 == 0:
        messages.append(words(rng, 1))
    elif parent and not (turn.overlaps or turn.opening):
        answer = words(rng, max(parent.output_tokens / costs.word, 1))
        longer = [*messages, answer, words(rng, 1)]
        if costs.of(longer) <= turn.prompt_tokens:
            messages = longer
    messages[-1] += words(rng, (turn.prompt_tokens - costs.of(messages)) / costs.word)
    return messages
