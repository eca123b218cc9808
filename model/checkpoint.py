"""The tensors on disk: their names, dtypes and shapes, and slices of them read through a memory map."""

from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from braid.config import ConfigError
from braid.model.fields import read_object

# Tensors that give away a format that does not run.
FOREIGN = {"qweight": "AWQ or GPTQ", "pre_quant_scale": "AWQ or SmoothQuant", "weight_packed": "compressed-tensors"}
FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Stored(NamedTuple):
    dtype: str  # As safetensors spells it: BF16, F8_E4M3...
    shape: tuple[int, ...]
    file: Any = None
    within: tuple[str, int, int] | None = None  # The tensor that this is a part of, its expert, and its first row.


class Checkpoint(dict[str, Stored]):
    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Where there is an index it says which file holds what, since some exports store a tensor twice."""
        index = folder / "model.safetensors.index.json"
        homes = read_object(index, "weight_map") if index.exists() else {}
        files = sorted(set(map(str, homes.values()))) or sorted(path.name for path in folder.glob("*.safetensors"))
        if not files:
            raise ConfigError(f"{folder} holds no .safetensors file; GGUF and pickled weights are not supported")
        checkpoint = cls()
        for name in files:
            try:
                file = safe_open(folder / name, "pt")
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"the shard {name} is missing, cut off or damaged: {error}") from None
            for key in file.keys():  # noqa: SIM118 (not a dict)
                if homes.get(key, name) == name:
                    view = file.get_slice(key)
                    checkpoint.add(key, Stored(view.get_dtype(), tuple(view.get_shape()), file))
        for name in checkpoint:
            if method := FOREIGN.get(name.rpartition(".")[2]):
                raise ConfigError(f"the checkpoint is quantised with {method} (it has {name}), which is not supported")
        return checkpoint

    def add(self, name: str, stored: Stored) -> None:
        """Experts that are stored as one tensor are listed one by one, as most checkpoints have them."""
        module, _, last = name.rpartition(".")
        if last not in FUSED or len(stored.shape) != 3:
            self[name] = stored
            return
        experts, rows, columns = stored.shape
        rows //= len(FUSED[last])
        for expert in range(experts):
            for number, part in enumerate(FUSED[last]):
                within = name, expert, number * rows
                self[f"{module}.{expert}.{part}.weight"] = stored._replace(shape=(rows, columns), within=within)

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        """The whole tensor, if `part` is empty."""
        _, _, file, within = self[name]
        if within:
            (whole, expert, first), (rows, columns) = within, part
            return file.get_slice(whole)[expert, first + rows.start : first + rows.stop, columns]
        return file.get_slice(name)[part] if part else file.get_tensor(name)
