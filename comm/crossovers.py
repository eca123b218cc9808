"""The message sizes at which one route gives way to the next, by GPU and group size."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from braid.config import ConfigError

KIB, MIB = 1 << 10, 1 << 20

Limit = Annotated[int, Field(ge=0, le=128 * MIB, strict=True)]


class Crossovers(BaseModel):
    """The largest message, in bytes, for each route; 0 turns it off. A sum takes the first of the three that fits."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    gpu: str  # Part of the card's name.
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
        return Table.model_validate_json(Path(path).expanduser().read_bytes()).crossovers
    except OSError as error:
        raise ConfigError(f"communication_crossovers '{path}' cannot be read: {error.strerror}") from error
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}"
        raise ConfigError(f"communication_crossovers '{path}' is not from `braid bench comm` ({cause})") from error


def look_up(measured: list[Crossovers], gpu: str, ranks: int) -> Crossovers:
    """The measured row for this card and size, or else the default for the next size up."""
    rows = [row for row in measured if row.ranks == ranks] + [row for row in DEFAULTS if row.ranks >= ranks]
    rows = sorted((row for row in rows if row.gpu in gpu), key=lambda row: row.ranks)
    return rows[0] if rows else DEFAULTS[-1]
