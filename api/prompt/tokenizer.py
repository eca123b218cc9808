"""Text to token ids, reusing the work of earlier requests, and token ids to bytes."""

import re
import threading
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import tokenizers
from cachetools import LRUCache
from llguidance import LLTokenizer

from braid.api import limits
from braid.api.errors import Overflow
from braid.api.prompt.checkpoint import end_tokens, read_tokenizer, special_tokens
from braid.api.prompt.escape import BREAK, unescaped
from braid.config import ConfigError
from braid.protocol import Ids, packed

CACHE_CHARS = 64 << 20  # About 16M tokens of history, in about 180 MB.
ENTRY_CHARS = 64  # What an entry's bookkeeping is counted as.
PIECE_CHARS = 1024
BATCH_CHARS = 256 << 10  # Bounds the memory that the tokenizer uses for a long prompt.
WORD_GAP = r" (?<=[A-Za-z] )[A-Za-z]"  # The space comes first, which makes the search twice as fast.


class _Cached(NamedTuple):
    ids: Ids
    chars: int  # What the entry is counted as, its key included.


class Tokenizer:
    """Cuts text only where no token can span the cut, and remembers each piece's ids.

    The ids are those of one full pass, and a conversation's next turn costs only its new text.
    """

    def __init__(self, folder: Path) -> None:
        end_text = special_tokens(folder).get("eos_token")
        self._inner = read_tokenizer(folder)
        try:
            own_end = self._inner.token_to_id(end_text) if end_text else None
            guidance = LLTokenizer(self._inner.to_str(), slices=[], eos_token=own_end)
        except Exception as error:
            raise ConfigError(f"cannot use tokenizer.json of '{folder}': {error}") from error
        self.end_ids = end_tokens(folder, self._inner)
        added = self._inner.get_added_tokens_decoder()
        self.added = {token.content: number for number, token in added.items()}
        self.special = frozenset(number for number, token in added.items() if token.special)
        # The added tokens that a grammar matches only by id, never as text.
        self.opaque = {text: token for text, token in self.added.items() if guidance.is_special_token(token)}
        # Those that structure a prompt. Some vocabularies also add ordinary words, or runs of spaces.
        self.markup = [
            text for text, token in self.added.items() if text[1:] and (token in self.special or text[0] in "<[|｜")
        ]
        self._any_added = re.compile(
            f"({'|'.join(map(re.escape, sorted(self.added, key=len, reverse=True))) or '(?!)'})"
        )
        self._plain = tokenizers.Tokenizer(self._inner.model)  # It knows no added tokens.
        self._plain.normalizer, self._plain.pre_tokenizer = self._inner.normalizer, self._inner.pre_tokenizer
        self._bytes = [guidance.decode_bytes([number]) for number in range(guidance.vocab_size)]
        if last_byte := self._inner.token_to_id("<0xFF>") or self._inner.token_to_id("ÿ"):
            self._bytes[last_byte] = b"\xff"  # llguidance hides it, since it marks special tokens with that byte.
        cuts = _safe_markers(list(added.values())) + ([WORD_GAP] if self._words_are_independent() else [])
        self._cut = re.compile("|".join(cuts) or "(?!)")
        self._cache = LRUCache[tuple[str, str], _Cached](CACHE_CHARS, lambda entry: entry.chars)  # By salt and text.
        self._lock = threading.Lock()

        framed = self._inner.encode("a")
        own = [index for index, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        self._before, self._after = packed(framed.ids[: own[0]]), packed(framed.ids[own[-1] + 1 :])

    def encode(self, text: str, *, add_special_tokens: bool = False, salt: str = "") -> Ids:
        """Requests with different salts share nothing, so that timing tells one nothing of another's text."""
        pieces = list(self._pieces(text))
        if max(map(len, pieces)) > limits.UNBROKEN_CHARS:
            raise Overflow.of_unbroken_text(limits.UNBROKEN_CHARS)
        with self._lock:
            known = {piece: entry.ids for piece in pieces if (entry := self._cache.get((salt, piece)))}
        missing = list(dict.fromkeys(piece for piece in pieces if piece not in known))
        known |= {piece: self._encode_escaped(piece) for piece in missing if BREAK in piece}
        for batch in _batches(piece for piece in missing if BREAK not in piece):
            encodings = self._inner.encode_batch_fast(batch, add_special_tokens=False)
            for piece, encoded in zip(batch, encodings, strict=True):
                known[piece] = packed(encoded.ids)
        with self._lock:
            for piece in missing:
                self._cache[salt, piece] = _Cached(known[piece], len(salt) + len(piece) + ENTRY_CHARS)
        tokens = packed()
        for piece in pieces:
            tokens += known[piece]
        return self._before + tokens + self._after if add_special_tokens else tokens

    def bytes_of(self, token: int) -> bytes:
        """Empty for the rows by which an embedding table outgrows its tokenizer."""
        return self._bytes[token] if token < len(self._bytes) else b""

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def name_of(self, token: int) -> str:
        """The token as the vocabulary spells it."""
        return self._inner.id_to_token(token) or ""

    def _encode_escaped(self, piece: str) -> Ids:
        """Whole spellings become their tokens, and broken ones are text like that around them."""
        parts, ids = self._any_added.split(piece), list[int]()
        texts = self._plain.encode_batch_fast(list(map(unescaped, parts[::2])), add_special_tokens=False)
        for text, spelling in zip_longest(texts, parts[1::2]):
            ids += text.ids if spelling is None else [*text.ids, self.added[spelling]]
        return packed(ids)

    def _pieces(self, text: str) -> Iterator[str]:
        """A cut depends only on the text up to it, so a longer text begins with the same pieces."""
        start = 0
        while cut := self._cut.search(text, start + PIECE_CHARS):
            yield text[start : cut.start()]
            start = cut.start()
        yield text[start:]

    def _words_are_independent(self) -> bool:
        """Whether the pre-tokenizer always splits before the space between two words, as the GPT family's do."""
        splitter, normalizer = self._inner.pre_tokenizer, self._inner.normalizer
        if splitter is None or any(re.search(WORD_GAP, f"a{text}a") for text in self.added):
            return False

        def words(text: str) -> list[str]:
            return [
                word for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text) if normalizer else text)
            ]

        probes = [("one", " two"), ("It's", " A"), ("X", " y.\n"), ("1 a", " B2")]
        strips = any(token.rstrip for token in self._inner.get_added_tokens_decoder().values())
        return not strips and all(words(left + right) == words(left) + words(right) for left, right in probes)


def _batches(pieces: Iterable[str]) -> Iterator[list[str]]:
    batch, chars = list[str](), 0
    for piece in pieces:
        batch.append(piece)
        if (chars := chars + len(piece)) >= BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _safe_markers(added: list[tokenizers.AddedToken]) -> list[str]:
    """Patterns of the added tokens before which text can be cut: those matched first, whatever stands before them."""
    unsafe = {char for token in added for char in token.content[1:]}  # Such a start may lie inside another token.
    unsafe |= {token.content[0] for token in added if token.lstrip or token.single_word}
    rests = [re.escape(token.content[1:]) for token in added if not token.normalized and token.content[0] == "<"]
    return [f"<(?:{'|'.join(rests)})"] if rests and "<" not in unsafe else []
