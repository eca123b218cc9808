"""The tensors on disk: their names, dtypes and shapes, and slices of them read through a memory map."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from braid.config import ConfigError
from braid.model.fields import read_json

# Tensors that give away a format that does not run.
FOREIGN = {"qweight": "AWQ or GPTQ", "pre_quant_scale": "AWQ or SmoothQuant", "weight_packed": "compressed-tensors"}


class Stored(NamedTuple):
    dtype: str  # As safetensors spells it: BF16, F8_E4M3...
    shape: tuple[int, ...]
    file: Any = None


class Checkpoint(dict[str, Stored]):
    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Where there is an index it says which file holds what, since some exports store a tensor twice."""
        index = folder / "model.safetensors.index.json"
        homes: dict[str, str] = read_json(index).get("weight_map", {}) if index.exists() else {}
        files = sorted(set(homes.values())) or sorted(path.name for path in folder.glob("*.safetensors"))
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
                    checkpoint[key] = Stored(view.get_dtype(), tuple(view.get_shape()), file)
        for name in checkpoint:
            if method := FOREIGN.get(name.rpartition(".")[2]):
                raise ConfigError(f"the checkpoint is quantised with {method} (it has {name}), which is not supported")
        return checkpoint

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        file = self[name].file
        return file.get_slice(name)[part] if part else file.get_tensor(name)


def name_some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:5]) + (f" and {len(ordered) - 5} more" if len(ordered) > 5 else "")
