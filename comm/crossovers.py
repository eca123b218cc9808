"""The message sizes at which one route gives way to the next, by GPU and group size."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from braid.config import ConfigError
from braid.files import read_saved_text

KIB = 1 << 10
MIB = 1 << 20

Limit = Annotated[int, Field(ge=0, le=128 * MIB, strict=True)]


class Crossovers(BaseModel):
    """The largest message, in bytes, for each route; 0 turns it off. A sum takes the first of the three that fits."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    gpu: str  # The card's name. In a default, any part of it.
    ranks: int = Field(ge=2)
    flashinfer: Limit
    one_shot: Limit
    two_shot: Limit
    swap: Limit  # Gathers and exchanges, by what one rank receives.


class Table(BaseModel):
    """The file that `braid bench comm` writes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1]
    crossovers: list[Crossovers]


# Estimates from other projects' published times on NVLink. None was measured with our kernels.
DEFAULTS = [
    Crossovers(gpu="H200", ranks=4, flashinfer=512 * KIB, one_shot=512 * KIB, two_shot=14 * MIB, swap=16 * MIB),
    Crossovers(gpu="", ranks=2, flashinfer=2 * MIB, one_shot=4 * MIB, two_shot=8 * MIB, swap=16 * MIB),
    Crossovers(gpu="", ranks=4, flashinfer=512 * KIB, one_shot=512 * KIB, two_shot=8 * MIB, swap=16 * MIB),
    Crossovers(gpu="", ranks=8, flashinfer=128 * KIB, one_shot=256 * KIB, two_shot=8 * MIB, swap=16 * MIB),
]


def read_table(path: str | Path) -> list[Crossovers]:
    try:
        return Table.model_validate_json(read_saved_text(Path(path).expanduser())).crossovers
    except OSError as error:
        raise ConfigError(f"communication_crossovers '{path}' cannot be read: {error.strerror}") from error
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}"
        raise ConfigError(f"communication_crossovers '{path}' is not from `braid bench comm` ({cause})") from error


def write_row(path: Path, row: Crossovers) -> None:
    """Keeps the file's rows for other cards and sizes."""
    rows = [old for old in (read_table(path) if path.exists() else []) if (old.gpu, old.ranks) != (row.gpu, row.ranks)]
    path.write_text(Table(version=1, crossovers=[*rows, row]).model_dump_json(indent=2) + "\n")


def look_up(measured: list[Crossovers], gpu: str, ranks: int) -> Crossovers:
    """The measured row for this card and size, or else the default for the next size up."""
    own = [row for row in measured if (row.gpu, row.ranks) == (gpu, ranks)]
    defaults = [row for row in DEFAULTS if row.gpu in gpu and row.ranks >= ranks]
    return min(own or defaults or DEFAULTS[-1:], key=lambda row: row.ranks)


def choose_sum_limits(sizes: Sequence[int], times: Mapping[str, Sequence[float]]) -> dict[str, int]:
    """Our routes' limits ignore FlashInfer, since sums of open terms take them even where it wins a plain sum."""
    ours = {name: column for name, column in times.items() if name != "flashinfer"}
    limits = choose_limits(sizes, ours)
    taken = [next(ours[name][i] for name in ours if size <= limits.get(name, size)) for i, size in enumerate(sizes)]
    return limits | choose_limits(sizes, {"flashinfer": times["flashinfer"], "ours": taken})


def choose_limits(sizes: Sequence[int], times: Mapping[str, Sequence[float]]) -> dict[str, int]:
    """Give the routes bands of the rising `sizes`, in their order, that lose least against the best time at each.

    The last route has no limit. A time is infinite where a route could not run.
    """
    best = [min(column) for column in zip(*times.values(), strict=True)]

    def bands(cuts: Sequence[int]) -> list[tuple[str, range]]:
        return list(zip(times, map(range, (0, *cuts), (*cuts, len(sizes))), strict=True))

    def loss(cuts: Sequence[int]) -> float:
        return sum(math.log(times[name][i] / best[i]) for name, band in bands(cuts) for i in band)

    cuts = min(combinations_with_replacement(range(len(sizes) + 1), len(times) - 1), key=loss)
    return {name: sizes[band[-1]] if band else 0 for name, band in bands(cuts)[:-1]}


def fit_limits(limits: Crossovers, backend: str, row_bytes: int, rows: int) -> Crossovers:
    """Sums come in whole rows, and no more than a pass has. FlashInfer, if named, takes all that any route would."""
    sums = {name: getattr(limits, name) for name in ("flashinfer", "one_shot", "two_shot")}
    if backend == "flashinfer":
        sums["flashinfer"] = max(row_bytes, *sums.values())
    sums = {name: min(rows, size // row_bytes) * row_bytes for name, size in sums.items()}
    return limits.model_copy(update=sums | {"swap": limits.swap // KIB * KIB})
