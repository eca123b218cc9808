"""Gives a model's parts their weights: this rank's slices alone, copied straight to its device.

A model is built twice. On the meta device nothing is read, but every name, dtype and shape is checked and
the bytes are counted, so a bad checkpoint fails at once. The second build reads.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor

from braid.config import ConfigError
from braid.model.checkpoint import Checkpoint
from braid.model.formats import PLAIN, Format, Source, blocks
from braid.ops import nvfp4
from braid.ops.tensors import BLOCK, FP8, Norm, Weight

# Leftovers, and scales for static activations.
UNUSED = ("rotary_emb.inv_freq", ".k_scale", ".v_scale", ".input_scale")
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


class Loader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        device: torch.device,
        loaded: Callable[[int], None],
        to_fp8: str | None = None,
    ) -> None:
        """`loaded` hears the bytes of each finished weight. Projections that match `to_fp8` become block FP8."""
        if to_fp8 and dtype == torch.float32:
            raise ConfigError("quantization: fp8 needs dtype: bfloat16, since nothing is quantised in float32")
        self.checkpoint, self.dtype, self._loaded = checkpoint, dtype, loaded
        self.device = torch.empty(0, device=device).device  # With its index: the reader threads have no current one.
        self._to_fp8, self._matched = to_fp8, False
        self._unread = set(checkpoint)
        self._missing: set[str] = set()

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        out = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self._claim(name, shape, PLAIN)
        if not out.is_meta:
            out.copy_(self.checkpoint.read(name, ()))
        self._loaded(out.nbytes)
        return out

    def norm(self, name: str, width: int, eps: float, bias: bool = False) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width), eps, self.tensor(f"{name}.bias", width) if bias else None)

    def bias(self, *matrices: Matrix) -> Tensor:
        """The bias that goes with `fused`."""
        return torch.cat([self.tensor(f"{matrix.name}.bias", matrix.shape[0])[matrix.rows] for matrix in matrices])

    def dense(self, *matrices: Matrix) -> Tensor:
        """As `fused`, but in the model's dtype, however they are stored."""
        return self._stack([matrices], fp8=False).values[0]

    def fused(self, *matrices: Matrix) -> Weight:
        """The matrices' rows, one after another."""
        return self.stacked([matrices]).select(0)

    def stacked(self, experts: Sequence[Sequence[Matrix]]) -> Weight:
        """One fused weight for each expert, in one tensor. FP8 stays FP8, unless the model runs in float32."""
        fp8 = {matrix.name: self.becomes_fp8(matrix) for expert in experts for matrix in expert}
        if any(fp8.values()) and (
            rest := [name for name in fp8 if not fp8[name] and f"{name}.weight" in self.checkpoint]
        ):
            raise ConfigError(
                f"{_name_some(rest)} must be FP8, like {max(fp8, key=fp8.__getitem__)}, which is in the same product. "
                "Set quantization: fp8, with quantized_modules that match them"
            )
        return self._stack(experts, any(fp8.values()))

    def packed(self, experts: Sequence[Sequence[Matrix]]) -> nvfp4.Packed:
        """As `stacked`, for matrices of one size that are stored as NVFP4 and stay so."""
        for matrix in (matrix for expert in experts for matrix in expert):
            self._claim_matrix(matrix)
            if (stored := self.format(matrix)) is not Format.NVFP4 and f"{matrix.name}.weight" in self.checkpoint:
                raise ConfigError(f"{matrix.name} is {stored.value}, but other experts of its layer are NVFP4")
        first, count, parts = experts[0][0], len(experts), len(experts[0])
        rows, columns = first.size
        if columns % nvfp4.STEP:
            raise ConfigError(
                f"{first.name} has {columns} columns on each rank; NVFP4 needs a multiple of {nvfp4.STEP}"
            )
        words = torch.empty(count, parts, rows, columns // 4, dtype=torch.int16, device=self.device)
        scales = words.new_empty(count, parts, rows, columns // nvfp4.GROUP, dtype=FP8)
        factors = words.new_empty(count, parts, dtype=torch.float32)

        def fill(number: int) -> None:
            for part, matrix in enumerate(experts[number]):
                codes, scale, factor = self._source(matrix).nvfp4(matrix.rows, matrix.columns, self.device)
                words[number, part], scales[number, part] = nvfp4.pack(codes, scale)
                factors[number, part] = factor

        self._fill(fill, count, words.nbytes + scales.nbytes)
        return nvfp4.Packed(words.flatten(1, 2), scales.flatten(1, 2), factors)

    def format(self, matrix: Matrix) -> Format:
        return self._source(matrix).format

    def leave(self, *matrices: Matrix) -> None:
        """Check matrices that only other ranks hold."""
        for matrix in matrices:
            self._claim_matrix(matrix)

    def skip(self, *prefixes: str) -> None:
        self._unread = {name for name in self._unread if not name.startswith(prefixes)}

    def finish(self) -> None:
        unexpected = {name for name in self._unread if not name.endswith(UNUSED)}
        faults = {"lacks these tensors": self._missing, "has tensors that the model does not use": unexpected}
        if found := [f"{fault}: {_name_some(names)}" for fault, names in faults.items() if names]:
            raise ConfigError("the checkpoint " + "; and it ".join(found))
        if self._to_fp8 and not self._matched:
            raise ConfigError(f"quantized_modules '{self._to_fp8}' matches no projection that can be quantised")

    def _source(self, matrix: Matrix) -> Source:
        return Source(self.checkpoint, matrix.name)

    def becomes_fp8(self, matrix: Matrix) -> bool:
        asked = self._to_fp8 is not None and fnmatchcase(matrix.name, self._to_fp8)
        self._matched |= asked
        if self.format(matrix) is Format.CHANNEL_FP8 and matrix.size[1] % BLOCK:
            return False  # Its input cannot be quantised in whole blocks, so it is widened.
        return self.dtype != torch.float32 and (asked or self.format(matrix).fp8)

    def _claim(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
        self._unread.discard(name)
        stored = self.checkpoint.get(name)
        if stored is None:
            self._missing.add(name)
        elif stored.dtype not in dtypes:
            raise ConfigError(f"{name} is stored as {stored.dtype}, which is not supported")
        elif (stored.shape or (1,)) != (shape or (1,)):  # Exporters differ on the shape of a scalar.
            raise ConfigError(f"{name} has shape {list(stored.shape)}, but config.json implies {list(shape)}")

    def _claim_matrix(self, matrix: Matrix) -> None:
        for tensor, (shape, dtypes) in self._source(matrix).layout(*matrix.shape).items():
            self._claim(f"{matrix.name}.{tensor}", shape, dtypes)

    def _stack(self, experts: Sequence[Sequence[Matrix]], fp8: bool) -> Weight:
        for matrix in (matrix for expert in experts for matrix in expert):
            self._claim_matrix(matrix)
        rows, columns = sum(matrix.size[0] for matrix in experts[0]), experts[0][0].size[1]
        values = torch.empty(len(experts), rows, columns, dtype=FP8 if fp8 else self.dtype, device=self.device)
        scales = channel_scales = None
        if fp8:
            formats = {self.format(matrix) for expert in experts for matrix in expert}
            if formats != {Format.CHANNEL_FP8}:  # Those alone may be cut between any two rows.
                _check_whole_blocks(experts[0])
            if Format.CHANNEL_FP8 in formats:
                channel_scales = values.new_ones(len(experts), rows, dtype=torch.float32)
            scales = values.new_ones(len(experts), -(-rows // BLOCK), columns // BLOCK, dtype=torch.float32)

        def fill(number: int) -> None:
            start = 0
            for matrix in experts[number]:
                span, source = slice(start, start := start + matrix.size[0]), self._source(matrix)
                if scales is None:
                    values[number, span] = source.dense(matrix.rows, matrix.columns, self.device)
                elif channel_scales is not None and source.format is Format.CHANNEL_FP8:
                    values[number, span] = source.codes(matrix.rows, matrix.columns)
                    channel_scales[number, span] = source.channel_scales(matrix.rows)
                else:
                    stored = source.fp8(matrix.rows, matrix.columns, self.device)
                    values[number, span], scales[number, blocks(span, BLOCK)] = stored

        self._fill(fill, len(experts), values.nbytes)
        return Weight(values, scales, channel_scales)

    def _fill(self, fill: Callable[[int], None], count: int, size: int) -> None:
        if self.device.type != "meta":
            with ThreadPoolExecutor(READERS) as pool:
                list(pool.map(fill, range(count)))
        self._loaded(size)


def _check_whole_blocks(matrices: Sequence[Matrix]) -> None:
    for matrix in matrices:
        cuts = [matrix.rows.start, matrix.columns.start, matrix.columns.stop]
        if matrix is not matrices[-1] or matrix.rows.stop < matrix.shape[0]:
            cuts.append(matrix.rows.stop)
        if any(cut % BLOCK for cut in cuts):
            raise ConfigError(
                f"each rank's part of {matrix.name} {list(matrix.shape)} is {list(matrix.size)}, which is not whole "
                f"FP8 blocks of {BLOCK}. Lower tensor_parallel_size, or leave it out of quantized_modules"
            )


def _name_some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:5]) + (f" and {len(ordered) - 5} more" if len(ordered) > 5 else "")
