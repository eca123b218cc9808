"""A checkpoint's names, dtypes and shapes without its weights: from its headers, or else from its config."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import get_safetensors_metadata

from braid.config import Config
from braid.files import checkpoint_folder
from braid.model.checkpoint import Checkpoint, Stored
from braid.model.families import read_spec
from braid.model.outline import assumed_checkpoint
from braid.model.spec import Spec

CONFIG_ALONE = "the config alone"


class Outline(NamedTuple):
    spec: Spec
    checkpoint: Checkpoint
    source: str


def read_outline(config: Config) -> Outline:
    folder = checkpoint_folder(config, weights=False)
    spec = read_spec(folder, config.hf_overrides)
    if Path(config.model).expanduser().is_dir():
        if any(folder.glob("*.safetensors")):
            return Outline(spec, Checkpoint.open(folder), "tensor headers")
    else:
        with suppress(Exception):  # The hub is out of reach, or holds no safetensors.
            checkpoint = Checkpoint()
            files = get_safetensors_metadata(config.model, revision=config.revision)
            for name, file in files.weight_map.items():
                tensor = files.files_metadata[file].tensors[name]
                checkpoint.add(name, Stored(tensor.dtype, tuple(tensor.shape)))
            return Outline(spec, checkpoint, "tensor headers")
    return Outline(spec, assumed_checkpoint(folder, spec), CONFIG_ALONE)
