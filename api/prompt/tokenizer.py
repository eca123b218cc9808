"""Text to token ids, reusing the work of earlier requests, and token ids to bytes."""

import io
import math
import re
import string
import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import tokenizers
from cachetools import LRUCache
from llguidance import LLTokenizer

from braid.api import limits
from braid.api.errors import ContextOverflow
from braid.api.prompt.checkpoint import end_tokens, read_tokenizer, special_tokens
from braid.api.prompt.escape import BREAK, unescaped
from braid.api.threads import stop_if_abandoned
from braid.config import ConfigError
from braid.protocol import Ids, packed

CACHE_CHARS = 64 << 20  # About 16M tokens of history, in about 180 MB.
ENTRY_CHARS = 64  # What an entry's bookkeeping is counted as.
PIECE_CHARS = 1024
BATCH_CHARS = 64 << 10  # Bounds the memory that the tokenizer uses for a long prompt.
COUNTED_EXCESS = 32 << 10  # A prompt that is too long by fewer tokens than this is told its exact length.
WORD_CHARS = 6  # Text with fewer characters than this for each token of room seldom has too many words.
LETTERS_AS_A = bytes.maketrans(string.ascii_letters.encode(), b"a" * 52)


class _Boundary(NamedTuple):
    """A kind of place where text might be cut. A pattern starts with its rarest character, which is faster to find."""

    pattern: str
    probes: list[tuple[str, str]]  # Texts that meet at such a place.


# Before the space between two words, in any script.
WORD_BOUNDARY = _Boundary(
    r" (?<=[^\W\d_] )[^\W\d_]",
    [("one", " two"), ("It's", " A"), ("X", " y.\n"), ("1 a", " B2"), ("да", " нет"), ("中", " 文")],
)
# Before the punctuation that ends a clause of Chinese or Japanese.
CLAUSE_BOUNDARY = _Boundary(
    r"[，。、](?<=[\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5].)",
    [("中文", "，好"), ("です", "。\n"), ("1中", "、a"), ("ア", "。。 ")],
)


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
        self._boundaries = [
            boundary for boundary in (WORD_BOUNDARY, CLAUSE_BOUNDARY) if self._always_splits_at(boundary)
        ]
        cuts = _safe_markers(list(added.values())) + [boundary.pattern for boundary in self._boundaries]
        self._cut = re.compile("|".join(cuts) or "(?!)")
        self._cache = LRUCache[tuple[str, str], _Cached](CACHE_CHARS, lambda entry: entry.chars)  # By salt and text.
        self._lock = threading.Lock()
        self._unbroken_lock = threading.Lock()  # A long piece takes hundreds of times its size, so they take turns.

        framed = self._inner.encode("a")
        own = [index for index, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        self._before = packed(framed.ids[: own[0]])
        self._after = packed(framed.ids[own[-1] + 1 :])

    def encode(
        self, text: str, *, add_special_tokens: bool = False, salt: str = "", max_model_len: int | None = None
    ) -> Ids:
        """Requests with different salts share nothing, so that timing tells one nothing of another's text.

        Raises `ContextOverflow` as soon as the text is far beyond `max_model_len`, without tokenising the rest.
        """
        tokens = packed()
        done_chars = 0
        most = max_model_len + COUNTED_EXCESS if max_model_len else math.inf
        fewest = self._count_words(text) if len(text) > WORD_CHARS * most else 0

        def give_up_if_hopeless(count: int, chars: int) -> None:
            stop_if_abandoned()
            if max_model_len and chars and max(count, fewest) > most:
                raise ContextOverflow.of_tokens(max(count * len(text) // chars, fewest), max_model_len, estimated=True)

        for batch in _batches(self._pieces(text)):
            give_up_if_hopeless(len(tokens), done_chars)
            with self._lock:
                known = {piece: entry.ids for piece in batch if (entry := self._cache.get((salt, piece)))}
            missing = list(dict.fromkeys(piece for piece in batch if piece not in known))
            unbroken = next((piece for piece in missing if len(piece) > BATCH_CHARS), "")
            if max_model_len and unbroken:
                # Cutting it anywhere changes its count by a few tokens, and takes a fraction of the memory.
                count = len(tokens)
                for start in range(0, len(unbroken), BATCH_CHARS):
                    window = unbroken[start : start + BATCH_CHARS]
                    count += len(self._encode_pieces([window])[window])
                    give_up_if_hopeless(count, done_chars + start + len(window))
            with self._unbroken_lock if unbroken else nullcontext():
                stop_if_abandoned()
                known |= self._encode_pieces(missing)
            with self._lock:
                for piece in missing:
                    self._cache[salt, piece] = _Cached(known[piece], len(salt) + len(piece) + ENTRY_CHARS)
            for piece in batch:
                tokens += known[piece]
                done_chars += len(piece)
        return self._before + tokens + self._after if add_special_tokens else tokens

    def bytes_of(self, token: int) -> bytes:
        """Empty for the rows by which an embedding table outgrows its tokenizer."""
        return self._bytes[token] if token < len(self._bytes) else b""

    def decode(self, tokens: Iterable[int]) -> str:
        text = io.BytesIO()  # `join` would take 88 bytes more for each token.
        text.writelines(map(self.bytes_of, tokens))
        return text.getvalue().decode(errors="replace")

    def name_of(self, token: int) -> str:
        """The token as the vocabulary spells it."""
        return self._inner.id_to_token(token) or ""

    def _encode_escaped(self, piece: str) -> Ids:
        """Whole spellings become their tokens, and broken ones are text like that around them."""
        parts = self._any_added.split(piece)
        ids = list[int]()
        texts = self._plain.encode_batch_fast(list(map(unescaped, parts[::2])), add_special_tokens=False)
        for text, spelling in zip_longest(texts, parts[1::2]):
            ids += text.ids if spelling is None else [*text.ids, self.added[spelling]]
        return packed(ids)

    def _count_words(self, text: str) -> int:
        """No more than the text has tokens, and found a hundred times faster."""
        if WORD_BOUNDARY not in self._boundaries:
            return 0
        windows = (text[start : start + BATCH_CHARS] for start in range(0, len(text), BATCH_CHARS))
        return sum(window.encode("ascii", "replace").translate(LETTERS_AS_A).count(b"a a") for window in windows)

    def _encode_pieces(self, pieces: list[str]) -> dict[str, Ids]:
        ids = {piece: self._encode_escaped(piece) for piece in pieces if BREAK in piece}
        if plain := [piece for piece in pieces if BREAK not in piece]:
            encodings = self._inner.encode_batch_fast(plain, add_special_tokens=False)
            ids |= {piece: packed(encoded.ids) for piece, encoded in zip(plain, encodings, strict=True)}
        return ids

    def _pieces(self, text: str) -> Iterator[str]:
        """A cut depends only on the text up to it, so a longer text begins with the same pieces."""
        start, most = 0, limits.UNBROKEN_BYTES
        while start < len(text):
            cut = self._cut.search(text, start + PIECE_CHARS, start + most)
            piece = text[start : cut.start() if cut else start + most + 1]
            if 4 * len(piece) > most and len(piece.encode(errors="surrogatepass")) > most:
                raise ContextOverflow.of_unbroken_text(most)
            yield piece
            start += len(piece)

    def _always_splits_at(self, boundary: _Boundary) -> bool:
        """Whether the pre-tokenizer splits there whatever stands around, as the GPT family's do."""
        splitter, normalizer = self._inner.pre_tokenizer, self._inner.normalizer
        letter = boundary.probes[0][0][-1]
        if splitter is None or any(re.search(boundary.pattern, letter + text + letter) for text in self.added):
            return False

        def words(text: str) -> list[str]:
            return [
                word for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text) if normalizer else text)
            ]

        strips = any(token.rstrip for token in self._inner.get_added_tokens_decoder().values())
        return not strips and all(words(left + right) == words(left) + words(right) for left, right in boundary.probes)


def _batches(pieces: Iterable[str]) -> Iterator[list[str]]:
    batch = list[str]()
    chars = 0
    for piece in pieces:
        batch.append(piece)
        if (chars := chars + len(piece)) >= BATCH_CHARS:
            yield batch
            batch = []
            chars = 0
    if batch:
        yield batch


def _safe_markers(added: list[tokenizers.AddedToken]) -> list[str]:
    """Patterns of the added tokens before which text can be cut: those matched first, whatever stands before them."""
    unsafe = {char for token in added for char in token.content[1:]}  # Such a start may lie inside another token.
    unsafe |= {token.content[0] for token in added if token.lstrip or token.single_word}
    rests = [re.escape(token.content[1:]) for token in added if not token.normalized and token.content[0] == "<"]
    return [f"<(?:{'|'.join(rests)})"] if rests and "<" not in unsafe else []
