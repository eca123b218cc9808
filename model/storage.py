"""What a layer keeps between steps, described so that the cache can move it without knowing the layer."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from braid.ops.paged import Store


class Storage(NamedTuple):
    """One tensor of a layer's cache. A paged one grows with a sequence; any other has one row for each slot."""

    tensor: Tensor  # [rows, ...]
    paged: bool
    tokens_per_row: int = 1  # If it is paged. It must divide a page.
    holders: int = 1  # How many neighbouring DCP groups hold the same rows.


def paged(stores: Iterable[Store], holders: int) -> list[Storage]:
    """The values and scales of stores that have a row for each token."""
    return [Storage(tensor, paged=True, holders=holders) for store in stores for tensor in store if tensor is not None]
