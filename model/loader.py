"""Gives a model's parts their weights: this rank's slices alone, copied straight to its device.

A model is built twice. On the meta device nothing is read, but every name, dtype and shape is checked and
the bytes are counted, so a bad checkpoint fails at once. The second build reads.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from braid.config import ConfigError
from braid.model.checkpoint import Checkpoint, name_some
from braid.ops.tensors import BLOCK, FP8, Norm, Weight

PLAIN = ("BF16", "F16", "F32")
STORED_FP8 = "F8_E4M3"
UNUSED = ("rotary_emb.inv_freq", ".k_scale", ".v_scale")  # Harmless leftovers in some exports.
READERS = 8


class Matrix(NamedTuple):
    """A stored linear layer, and the part of it that this rank takes."""

    name: str
    shape: tuple[int, int]
    rows: slice
    columns: slice

    @classmethod
    def whole(cls, name: str, rows: int, columns: int) -> "Matrix":
        return cls(name, (rows, columns), slice(0, rows), slice(0, columns))

    def row_share(self, index: int, count: int) -> "Matrix":
        return self._replace(rows=_share(self.rows, index, count))

    def column_share(self, index: int, count: int) -> "Matrix":
        return self._replace(columns=_share(self.columns, index, count))

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start


def _share(span: slice, index: int, count: int) -> slice:
    size = span.stop - span.start
    return slice(span.start + size * index // count, span.start + size * (index + 1) // count)


def _blocks(span: slice) -> slice:
    return slice(span.start // BLOCK, -(-span.stop // BLOCK))


class Loader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        device: torch.device,
        loaded: Callable[[int], None],
        to_fp8: str | None = None,
    ) -> None:
        """`loaded` hears the bytes of each finished weight."""
        self.checkpoint, self.dtype, self.device, self._loaded = checkpoint, dtype, device, loaded
        self._unread = set(checkpoint)
        self._missing: set[str] = set()

    def tensor(self, name: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        out = torch.empty(width, dtype=dtype or self.dtype, device=self.device)
        self._claim(name, (width,), PLAIN)
        if not out.is_meta:
            out.copy_(self.checkpoint.read(name, (slice(None),)))
        self._loaded(out.nbytes)
        return out

    def norm(self, name: str, width: int, eps: float, bias: bool = False) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width), eps, self.tensor(f"{name}.bias", width) if bias else None)

    def dense(self, matrix: Matrix) -> Tensor:
        """In the model's dtype, however it is stored."""
        return self._stack([[matrix]], keep_fp8=False).values[0]

    def fused(self, *matrices: Matrix) -> Weight:
        """The matrices' rows, one after another."""
        values, scales = self.stacked([matrices])
        return Weight(values[0], None if scales is None else scales[0])

    def stacked(self, experts: Sequence[Sequence[Matrix]]) -> Weight:
        """One fused weight for each expert, in one tensor. FP8 stays FP8, unless the model runs in float32."""
        return self._stack(experts, keep_fp8=self.dtype != torch.float32)

    def skip(self, *prefixes: str) -> None:
        self._unread = {name for name in self._unread if not name.startswith(prefixes)}

    def finish(self) -> None:
        unexpected = {name for name in self._unread if not name.endswith(UNUSED)}
        faults = {"lacks these tensors": self._missing, "has tensors that the model does not use": unexpected}
        if found := [f"{fault}: {name_some(names)}" for fault, names in faults.items() if names]:
            raise ConfigError("the checkpoint " + "; and it ".join(found))

    def _claim(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> str | None:
        """The tensor's stored dtype, or None if it is missing."""
        self._unread.discard(name)
        stored = self.checkpoint.get(name)
        if stored is None:
            self._missing.add(name)
            return None
        if stored.dtype not in dtypes:
            raise ConfigError(f"{name} is stored as {stored.dtype}; supported are {', '.join(dtypes)}")
        if stored.shape != shape:
            raise ConfigError(f"{name} has shape {list(stored.shape)}, but config.json implies {list(shape)}")
        return stored.dtype

    def _claim_matrix(self, matrix: Matrix) -> str | None:
        dtype = self._claim(f"{matrix.name}.weight", matrix.shape, (*PLAIN, STORED_FP8))
        if dtype == STORED_FP8:
            self._claim(f"{matrix.name}.weight_scale_inv", tuple(-(-n // BLOCK) for n in matrix.shape), PLAIN)
        return dtype

    def _stack(self, experts: Sequence[Sequence[Matrix]], keep_fp8: bool) -> Weight:
        dtypes = {matrix.name: self._claim_matrix(matrix) for expert in experts for matrix in expert}
        fp8 = keep_fp8 and STORED_FP8 in dtypes.values()
        if fp8 and (plain := [name for name, dtype in dtypes.items() if dtype in PLAIN]):
            raise ConfigError(f"{name_some(plain)} must be FP8, like the weights that it is fused with")
        rows, columns = sum(matrix.size[0] for matrix in experts[0]), experts[0][0].size[1]
        values = torch.empty(len(experts), rows, columns, dtype=FP8 if fp8 else self.dtype, device=self.device)
        scales = None
        if fp8:
            _check_whole_blocks(experts[0])
            scales = values.new_empty(len(experts), -(-rows // BLOCK), columns // BLOCK, dtype=torch.float32)

        def fill(number: int) -> None:
            start = 0
            for matrix in experts[number]:
                span = slice(start, start := start + matrix.size[0])
                self._copy(matrix, values[number, span], None if scales is None else scales[number, _blocks(span)])

        if not values.is_meta:
            with ThreadPoolExecutor(READERS) as pool:
                list(pool.map(fill, range(len(experts))))
        self._loaded(values.nbytes)
        return Weight(values, scales)

    def _copy(self, matrix: Matrix, values: Tensor, scales: Tensor | None) -> None:
        rows, columns = matrix.rows, matrix.columns
        stored = self.checkpoint.read(f"{matrix.name}.weight", (rows, columns))
        if stored.dtype == FP8:
            blocks = self.checkpoint.read(f"{matrix.name}.weight_scale_inv", (_blocks(rows), _blocks(columns)))
            if scales is not None:
                scales.copy_(blocks)
            else:  # The slice may start inside a block.
                each = blocks.to(self.device).repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
                each = each[rows.start % BLOCK :, columns.start % BLOCK :][: len(values), : values.shape[1]]
                stored = stored.to(self.device).float() * each
        values.copy_(stored)


def _check_whole_blocks(matrices: Sequence[Matrix]) -> None:
    for matrix in matrices:
        cuts = [matrix.rows.start, matrix.columns.start, matrix.columns.stop]
        if matrix is not matrices[-1] or matrix.rows.stop < matrix.shape[0]:
            cuts.append(matrix.rows.stop)
        if any(cut % BLOCK for cut in cuts):
            raise ConfigError(
                f"tensor_parallel_size cuts {matrix.name} {list(matrix.shape)} into parts of {list(matrix.size)}, "
                f"which are not whole FP8 blocks of {BLOCK}"
            )
