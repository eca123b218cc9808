"""How many prefill rows fit between two steps of the streams that decode. Deeper rows attend to more, and cost more."""

from collections.abc import Sequence

from braid.engine.plan import Chunk

STALL_S = 0.1  # While others decode, a prefill step is sized to take about this long.
LEAST_ROWS = 256  # Fewer make little progress, and their time says little about a row's.
SHALLOW = 8192  # The first band of depths ends here, and each further one at twice the depth.


class ChunkSizer:
    def __init__(self) -> None:
        self._rows: dict[int, float] = {}  # By band, from its latest step.

    def observe(self, chunks: Sequence[Chunk], seconds: float) -> None:
        if (rows := sum(len(chunk.tokens) for chunk in chunks)) >= LEAST_ROWS:
            depth = sum(chunk.start * len(chunk.tokens) for chunk in chunks) // rows
            self._rows[_band(depth)] = rows * STALL_S / seconds

    def rows_at(self, depth: int) -> int:
        """An untimed band goes by the others: a row costs no more than a deeper one, nor twice one half as deep."""
        band = _band(depth)
        bounds = (rows / 2 ** max(0, band - timed) for timed, rows in self._rows.items())
        return max(LEAST_ROWS, int(self._rows.get(band) or max(bounds, default=0)))


def _band(depth: int) -> int:
    return (depth // SHALLOW).bit_length()
