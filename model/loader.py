"""Gives a model's parts their weights, which are this rank's slices alone: first declared, and then filled.

Building a model declares them. That checks every name, dtype and shape, and gives empty tensors, so a bad checkpoint
fails before anything is read. `fill` then reads them all, in the order of the files. On the meta device nothing is
read, and the bytes are only counted.
"""

import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from braid.config import ConfigError
from braid.model.checkpoint import Checkpoint, Read
from braid.model.formats import PLAIN, Format, LinearReader, StoredLinear, blocks
from braid.model.reader import Band, Poll, read_windows
from braid.ops import nvfp4
from braid.ops.tensors import BLOCK, FP8, Norm, Weight

# Leftovers, and scales for static activations.
UNUSED = ("rotary_emb.inv_freq", ".k_scale", ".v_scale", ".input_scale")
BAND_BYTES = 32 << 20  # A larger matrix is read in bands of rows, so that host memory is bounded.
COPY_THREADS = 4
HUGE_PAGE_BYTES = 2 << 20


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


class Fill(NamedTuple):
    """What one band of the checkpoint gives to one declared tensor."""

    copy: Callable[[Read], object]
    nbytes: int


class WeightKind(NamedTuple):
    """All that decides which kernel multiplies by a weight."""

    shape: torch.Size
    dtype: torch.dtype
    channel_scales: bool = False


class Loader:
    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, to_fp8: str | None = None
    ) -> None:
        """Projections that match `to_fp8` become block FP8."""
        if to_fp8 and dtype == torch.float32:
            raise ConfigError("quantization: fp8 needs dtype: bfloat16, since nothing is quantised in float32")
        self.checkpoint = checkpoint
        self.dtype = dtype
        self.device = torch.empty(0, device=device).device  # With its index: the copying threads have no current one.
        self.nbytes = 0  # Of the weights declared so far, without their block scales.
        self.kinds: list[WeightKind] = []  # Of the GEMMs' weights declared so far, in order.
        self._to_fp8 = to_fp8
        self._matched = False  # Whether `to_fp8` has matched a projection.
        self._unexpected = set(checkpoint)
        self._missing: set[str] = set()
        self._fills = defaultdict[Band, list[Fill]](list)
        self._derivations: list[Callable[[], object]] = []

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Room for a weight. On a CPU it asks for huge pages, which are several times quicker to touch first."""
        size = math.prod(shape) * dtype.itemsize
        if self.device.type != "cpu" or size < HUGE_PAGE_BYTES:
            return torch.empty(shape, dtype=dtype, device=self.device)
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # The kernel has none.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        out = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self._require(name, shape, PLAIN)
        self.nbytes += out.nbytes
        if self._will_fill:
            whole = Band(name, 0, self.checkpoint[name].rows)
            self._fills[whole].append(Fill(lambda read: out.copy_(read(name, ())), out.nbytes))
        return out

    def derived(self, compute: Callable[..., Tensor], *weights: Tensor) -> Tensor:
        """A tensor that holds `compute(*weights)` once they are filled.

        Until then a weight is empty, so whatever is more than a view of one must come from here.
        """
        out = compute(*weights)
        if self._will_fill:
            self._derivations.append(lambda: out.copy_(compute(*weights)))
        return out

    def norm(self, name: str, width: int, eps: float, bias: bool = False) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width), eps, self.tensor(f"{name}.bias", width) if bias else None)

    def bias(self, *matrices: Matrix) -> Tensor:
        """The bias that goes with `fused`."""
        parts = [self.tensor(f"{matrix.name}.bias", matrix.shape[0])[matrix.rows] for matrix in matrices]
        return self.derived(lambda *parts: torch.cat(parts), *parts)

    def dense(self, *matrices: Matrix) -> Tensor:
        """As `fused`, but in the model's dtype, however they are stored."""
        return self._stack([matrices], fp8=False).values[0]

    def dense_into(self, out: Tensor, matrix: Matrix) -> None:
        """As `dense`, into a view of the caller's tensor, which may lay the values out in any order."""
        self._require_matrix(matrix)
        self.nbytes += out.nbytes
        if self._will_fill:
            self._add_fills(Weight(out), matrix)

    def fused(self, *matrices: Matrix) -> Weight:
        """One weight with the matrices' rows, one after another."""
        return self.stacked([matrices]).select(0)

    def stacked(self, experts: Sequence[Sequence[Matrix]]) -> Weight:
        """One fused weight for each expert, in one tensor. FP8 stays FP8, unless the model runs in float32."""
        fp8 = {matrix.name: self.becomes_fp8(matrix) for expert in experts for matrix in expert}
        quantized = [name for name in fp8 if fp8[name]]
        rest = [name for name in fp8 if not fp8[name] and f"{name}.weight" in self.checkpoint]
        if quantized and rest:
            raise ConfigError(
                f"{_name_some(rest)} must be FP8, like {quantized[0]}, which is in the same GEMM. "
                "Set quantization: fp8, with quantized_modules that match them"
            )
        return self._stack(experts, fp8=bool(quantized))

    def packed(self, experts: Sequence[Sequence[Matrix]]) -> nvfp4.Packed:
        """As `stacked`, for matrices of one size that are stored as NVFP4 and stay so."""
        for matrix in (matrix for expert in experts for matrix in expert):
            self._require_matrix(matrix)
            if (stored := self.format(matrix)) is not Format.NVFP4 and f"{matrix.name}.weight" in self.checkpoint:
                raise ConfigError(f"{matrix.name} is {stored.value}, but other experts of its layer are NVFP4")
        first = experts[0][0]
        count = len(experts)
        parts = len(experts[0])
        rows, columns = first.size
        if columns % nvfp4.STEP:
            raise ConfigError(
                f"{first.name} has {columns} columns on each rank; NVFP4 needs a multiple of {nvfp4.STEP}"
            )
        words = self.empty(count, parts, rows, columns // 4, dtype=torch.int16)
        scales = words.new_empty(count, parts, rows, columns // nvfp4.GROUP, dtype=FP8)
        factors = words.new_empty(count, parts, dtype=torch.float32)

        self.nbytes += words.nbytes + scales.nbytes
        self.kinds.append(WeightKind(words.shape, words.dtype))

        def copy(matrix: Matrix, place: tuple[int, int], read: Read) -> None:
            codes, scale, factor = self._reader(matrix, read).nvfp4(matrix.rows, matrix.columns)
            words[place], scales[place] = nvfp4.pack(codes, scale)
            factors[place] = factor

        size = (words.nbytes + scales.nbytes) // (count * parts)
        for number, expert in enumerate(self._experts_to_read(experts, words, scales, factors)):
            for part, matrix in enumerate(expert):
                whole = Band(f"{matrix.name}.weight", 0, matrix.shape[0])
                self._fills[whole].append(Fill(partial(copy, matrix, (number, part)), size))
        return nvfp4.Packed(words.flatten(1, 2), scales.flatten(1, 2), factors)

    def format(self, matrix: Matrix) -> Format:
        return self._stored(matrix).format

    def check_only(self, *matrices: Matrix) -> None:
        """Check matrices that only other ranks hold."""
        for matrix in matrices:
            self._require_matrix(matrix)

    def skip(self, *prefixes: str) -> None:
        """The checkpoint may have tensors whose names start so, though the model does not use them."""
        self._unexpected = {name for name in self._unexpected if not name.startswith(prefixes)}

    def finish(self) -> None:
        """Once a whole model is declared, it must match the checkpoint."""
        unexpected = {name for name in self._unexpected if not name.endswith(UNUSED)}
        faults = {"lacks these tensors": self._missing, "has tensors that the model does not use": unexpected}
        if found := [f"{fault}: {_name_some(names)}" for fault, names in faults.items() if names]:
            raise ConfigError("the checkpoint " + "; and it ".join(found))
        if self._to_fp8 and not self._matched:
            raise ConfigError(f"quantized_modules '{self._to_fp8}' matches no projection that can be quantised")

    def fill(self, poll: Poll = lambda value: [value], loaded: Callable[[int], None] = lambda _: None) -> None:
        """Gives all that was declared its values. The ranks that `poll` reaches must do so together.

        `loaded` hears how many more of `nbytes` are done.
        """
        if self.device.type == "meta":
            return loaded(self.nbytes)
        if self._missing:
            raise ConfigError(f"the checkpoint lacks these tensors: {_name_some(self._missing)}")
        if self.checkpoint.on_disk:
            with ThreadPoolExecutor(COPY_THREADS, "braid-copy") as threads:
                for bands, read in read_windows(self.checkpoint, list(self._fills), poll):
                    loaded(sum(threads.map(partial(self._fill_band, read), bands)))
        else:
            for band in list(self._fills):
                loaded(self._fill_band(self.checkpoint.read, band))
        for derive in self._derivations:
            derive()
        self._derivations.clear()

    @property
    def _will_fill(self) -> bool:
        return self.device.type != "meta" and not self._missing

    def _fill_band(self, read: Read, band: Band) -> int:
        fills = self._fills.pop(band, [])
        for fill in fills:
            fill.copy(read)
        return sum(fill.nbytes for fill in fills)

    def _stored(self, matrix: Matrix) -> StoredLinear:
        self.checkpoint.declare_matrix(matrix.name, matrix.shape)
        return StoredLinear(self.checkpoint, matrix.name)

    def _reader(self, matrix: Matrix, read: Read) -> LinearReader:
        return LinearReader(StoredLinear(self.checkpoint, matrix.name), read, self.device)

    def becomes_fp8(self, matrix: Matrix) -> bool:
        asked = self._to_fp8 is not None and fnmatchcase(matrix.name, self._to_fp8)
        self._matched |= asked
        if self.format(matrix) is Format.CHANNEL_FP8 and matrix.size[1] % BLOCK:
            return False  # Its input cannot be quantised in whole blocks, so it is widened.
        return self.dtype != torch.float32 and (asked or self.format(matrix).fp8)

    def _require(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
        self._unexpected.discard(name)
        self.checkpoint.declare(name, shape, dtypes)
        stored = self.checkpoint.get(name)
        if stored is None:
            self._missing.add(name)
        elif stored.dtype not in dtypes:
            raise ConfigError(f"{name} is stored as {stored.dtype}, which is not supported")
        elif (stored.shape or (1,)) != (shape or (1,)):  # Exporters differ on the shape of a scalar.
            raise ConfigError(f"{name} has shape {list(stored.shape)}, but config.json implies {list(shape)}")

    def _require_matrix(self, matrix: Matrix) -> None:
        for tensor, (shape, dtypes) in self._stored(matrix).layout(*matrix.shape).items():
            self._require(f"{matrix.name}.{tensor}", shape, dtypes)

    def _stack(self, experts: Sequence[Sequence[Matrix]], fp8: bool) -> Weight:
        for matrix in (matrix for expert in experts for matrix in expert):
            self._require_matrix(matrix)
        rows = sum(matrix.size[0] for matrix in experts[0])
        columns = experts[0][0].size[1]
        values = self.empty(len(experts), rows, columns, dtype=FP8 if fp8 else self.dtype)
        scales = channel_scales = None
        if fp8:
            formats = {self.format(matrix) for expert in experts for matrix in expert}
            if formats != {Format.CHANNEL_FP8}:  # Those alone may be cut between any two rows.
                _check_whole_blocks(experts[0])
            if Format.CHANNEL_FP8 in formats:
                channel_scales = values.new_ones(len(experts), rows, dtype=torch.float32)
            scales = values.new_ones(len(experts), -(-rows // BLOCK), columns // BLOCK, dtype=torch.float32)

        self.nbytes += values.nbytes
        self.kinds.append(WeightKind(values.shape, values.dtype, channel_scales is not None))
        stack = Weight(values, scales, channel_scales)
        for number, expert in enumerate(self._experts_to_read(experts, *stack)):
            weight = stack.select(number)
            first_row = 0
            for matrix in expert:
                self._add_fills(weight, matrix, first_row)
                first_row += matrix.size[0]
        return stack

    def _experts_to_read(
        self, experts: Sequence[Sequence[Matrix]], *stacks: Tensor | None
    ) -> Sequence[Sequence[Matrix]]:
        """All of them, unless the checkpoint lets the first few be repeated through `stacks`."""
        if not self._will_fill:
            return ()
        distinct = experts[: self.checkpoint.distinct_experts]
        if len(distinct) < len(experts):
            self._derivations += [partial(_repeat_first, len(distinct), stack) for stack in stacks if stack is not None]
        return distinct

    def _add_fills(self, weight: Weight, matrix: Matrix, first_row: int = 0) -> None:
        """The matrix's slice goes to the rows of `weight` from `first_row` on."""
        shift = first_row - matrix.rows.start
        row_bytes = matrix.size[1] * weight.values.element_size()
        for band in self._bands(matrix):
            start = max(band.start, matrix.rows.start)
            stop = min(band.stop, matrix.rows.stop)
            copy = partial(
                self._copy, matrix._replace(rows=slice(start, stop)), weight, slice(start + shift, stop + shift)
            )
            self._fills[band].append(Fill(copy, (stop - start) * row_bytes))

    def _bands(self, matrix: Matrix) -> Iterator[Band]:
        """Those that the slice touches. They are whole FP8 blocks, and depend on the stored tensor alone."""
        name = f"{matrix.name}.weight"
        stored = self.checkpoint[name]
        height = BLOCK * max(1, BAND_BYTES // (BLOCK * stored.row_bytes))
        if matrix.size[0]:
            for start in range(matrix.rows.start // height * height, matrix.rows.stop, height):
                yield Band(name, start, min(start + height, stored.rows))

    def _copy(self, matrix: Matrix, weight: Weight, rows: slice, read: Read) -> None:
        source = self._reader(matrix, read)
        if weight.scales is None:
            weight.values[rows] = source.dense(matrix.rows, matrix.columns)
        elif weight.channel_scales is not None and source.format is Format.CHANNEL_FP8:
            _copy_codes(weight.values[rows], source.codes(matrix.rows, matrix.columns))
            weight.channel_scales[rows] = source.channel_scales(matrix.rows)
        else:
            codes, scales = source.fp8(matrix.rows, matrix.columns)
            weight.scales[blocks(rows, BLOCK)] = scales
            _copy_codes(weight.values[rows], codes)


def _copy_codes(out: Tensor, codes: Tensor) -> None:
    """As bytes: a CPU gathers a slice of FP8 columns one value at a time, on their way to a GPU too."""
    out.view(torch.uint8).copy_(codes.view(torch.uint8))


def _repeat_first(count: int, stack: Tensor) -> None:
    while count < len(stack):
        more = min(count, len(stack) - count)
        stack[count : count + more] = stack[:more]
        count += more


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
