"""The tensors of a checkpoint: their names, dtypes and shapes, and where in its files each one lies."""

import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from braid.config import ConfigError
from braid.model.fields import read_object

# Tensors that give away a format that does not run.
FOREIGN = {"qweight": "AWQ or GPTQ", "pre_quant_scale": "AWQ or SmoothQuant", "weight_packed": "compressed-tensors"}
FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
DTYPES = {  # Those that a model can use, as safetensors spells them.
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
}
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.

# Gives a stored tensor's slice of rows and columns, or with no slices all of it. It may be a view of a passing buffer.
Read = Callable[[str, tuple[slice, ...]], Tensor]


class Extent(NamedTuple):
    """A range of a file's bytes."""

    file: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def read_into(self, buffer: memoryview) -> None:
        try:
            with open(self.file, "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
                done = 0
                while done < self.size:
                    count = os.preadv(file.fileno(), [buffer[done : self.size]], self.start + done)
                    if not count:
                        raise ConfigError(f"the shard {self.file} was cut off while it was being read")
                    done += count
        except OSError as error:
            raise ConfigError(f"the shard {self.file} cannot be read: {error.strerror}") from None


class Stored(NamedTuple):
    dtype: str  # As safetensors spells it: BF16, F8_E4M3...
    shape: tuple[int, ...]
    file: str = ""
    offset: int = 0

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * DTYPES[self.dtype].itemsize

    def extent(self, part: tuple[slice, ...] = ()) -> Extent:
        """The whole rows that `part` lies in."""
        rows = part[0] if part else slice(0, self.rows)
        return Extent(self.file, self.offset + rows.start * self.row_bytes, self.offset + rows.stop * self.row_bytes)

    def view(self, buffer: memoryview, part: tuple[slice, ...]) -> Tensor:
        """`part`, in a buffer that holds exactly its `extent`."""
        values = torch.frombuffer(buffer, dtype=DTYPES[self.dtype])
        if not part:
            return values.view(self.shape)
        return values.view(-1, *self.shape[1:])[(slice(None), *part[1:])]


class Checkpoint(dict[str, Stored]):
    on_disk = False  # Otherwise it is an outline, or a subclass makes up its values in `read`.
    distinct_experts: int | None = None  # Where values are made up, later experts may repeat the first so many.

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Reads only the headers. An index says which file holds what, since some exports store a tensor twice."""
        index = folder / "model.safetensors.index.json"
        homes = read_object(index, "weight_map") if index.exists() else {}
        files = sorted(set(map(str, homes.values()))) or sorted(path.name for path in folder.glob("*.safetensors"))
        if not files:
            raise ConfigError(f"{folder} holds no .safetensors file; GGUF and pickled weights are not supported")
        checkpoint = cls()
        checkpoint.on_disk = True
        for file in files:
            try:
                tensors = _read_header(folder / file)
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                raise ConfigError(f"the shard {file} is missing, cut off or damaged: {error}") from None
            for name, stored in tensors.items():
                if homes.get(name, file) == file:
                    checkpoint.add(name, stored)
        for name in checkpoint:
            if method := FOREIGN.get(name.rpartition(".")[2]):
                raise ConfigError(f"the checkpoint is quantised with {method} (it has {name}), which is not supported")
        return checkpoint

    def add(self, name: str, stored: Stored) -> None:
        """Experts that are stored as one tensor are listed one by one, as most checkpoints have them."""
        module, _, last = name.rpartition(".")
        if last not in FUSED or len(stored.shape) != 3 or stored.dtype not in DTYPES:
            self[name] = stored
            return
        experts, rows, columns = stored.shape
        matrix = stored._replace(shape=(rows // len(FUSED[last]), columns))
        for expert in range(experts):
            for number, part in enumerate(FUSED[last]):
                offset = stored.offset + (expert * rows + number * matrix.rows) * matrix.row_bytes
                self[f"{module}.{expert}.{part}.weight"] = matrix._replace(offset=offset)

    def declare(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
        """A model needs this tensor. Only a checkpoint that has no tensors of its own yet takes notice."""

    def declare_matrix(self, module: str, shape: tuple[int, int]) -> None:
        """Likewise for a linear layer, whose format then decides which tensors it has."""

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        """A `Read`, for one tensor. A whole model goes through `reader.read_windows`."""
        stored = self[name]
        extent = stored.extent(part)
        buffer = memoryview(bytearray(extent.size))
        extent.read_into(buffer)
        return stored.view(buffer, part)


def _read_header(path: Path) -> dict[str, Stored]:
    """The safetensors library does not say where a tensor lies. A header is 8 bytes of length, and that much JSON."""
    with path.open("rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        header_size = int.from_bytes(file.read(8), "little")
        data_start = 8 + header_size
        if header_size > MAX_HEADER_BYTES or data_start > file_size:
            raise ValueError("it does not begin with a safetensors header. Is it a Git LFS pointer?")
        entries: dict[str, Any] = json.loads(file.read(header_size))
    entries.pop("__metadata__", None)
    tensors = {}
    file_name = str(path)
    for name, entry in entries.items():
        start, stop = (data_start + offset for offset in entry["data_offsets"])
        stored = tensors[name] = Stored(entry["dtype"], tuple(entry["shape"]), file_name, start)
        if not data_start <= start <= stop <= file_size:
            raise ValueError(f"it has {file_size} bytes, but {name} ends at {stop}")
        if stored.dtype in DTYPES and stored.extent().stop != stop:
            raise ValueError(f"the size of {name} does not fit its shape")
    return tensors
